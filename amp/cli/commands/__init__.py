"""One module per command. Each has a `register(app)`."""
