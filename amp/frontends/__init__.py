"""The front ends, and the small protocol that the rest of the toolkit is written against."""

from amp.frontends.events import Event, Observer, observe
from amp.frontends.protocol import Frontend, frontend_of

__all__ = ["Event", "Frontend", "Observer", "frontend_of", "observe"]
