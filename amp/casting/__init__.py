"""`auto_cast` and `decorate`."""

from amp.casting.context import auto_cast
from amp.casting.weights import decorate

__all__ = ["auto_cast", "decorate"]
