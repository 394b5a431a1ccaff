"""The results of `diagnose` and `tune`, as text, JSON and HTML."""
