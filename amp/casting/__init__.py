"""`auto_cast`, `apply`, `decorate` and `master_weights`."""

from amp.casting.binding import apply
from amp.casting.context import auto_cast
from amp.casting.weights import decorate, master_weights

__all__ = ["apply", "auto_cast", "decorate", "master_weights"]
