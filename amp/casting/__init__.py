"""`auto_cast`, `apply`, `decorate` and `master_weights`."""
