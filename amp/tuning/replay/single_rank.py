"""Taking a data-parallel model out of its job, so that one rank can replay steps without the others."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def single_rank(model: Any) -> Iterator[None]:
    """Within the block no data-parallel wrapper in `model` talks to another rank."""
    with ExitStack() as undos:
        for wrapper in {id(each): each for each in (model, *model.modules())}.values():
            if hasattr(type(wrapper), "no_sync"):
                undos.enter_context(wrapper.no_sync())
                if hasattr(wrapper, "reducer"):
                    # PyTorch's forward would still broadcast buffers and bucket layouts.
                    vars(wrapper)["forward"] = wrapper.module
                    undos.callback(vars(wrapper).pop, "forward")
        yield
