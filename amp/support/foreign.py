"""Paddle's objects, which amp cannot cast. They are recognised without importing Paddle."""

from __future__ import annotations

PADDLE_WAY_OUT = (
    "amp does not run Paddle's ops. Use paddle.amp, with the lists that "
    "`amp export policy.toml --to paddle` writes"
)


def refuse_paddle(*values: object) -> None:
    """Raise for a tensor, layer or optimizer of Paddle's, the user's own subclasses included."""
    for value in values:
        if any(str(each.__module__).partition(".")[0] == "paddle" for each in type(value).__mro__):
            raise TypeError(f"this {type(value).__name__} is Paddle's, and {PADDLE_WAY_OUT}")
