"""The cases. Every module in this folder is loaded, and registers its own with `harmed` or `healthy`."""
