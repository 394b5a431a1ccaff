"""Taking a data-parallel model out of its job, so that one rank can replay steps without the others."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from amp.frontends.protocol import pytorch


@contextmanager
def single_rank(model: Any) -> Iterator[None]:
    """Within the block no data-parallel wrapper in `model` talks to another rank."""
    with ExitStack() as undos:
        for wrapper in {id(each): each for each in (model, *model.modules())}.values():
            if hasattr(type(wrapper), "no_sync"):
                undos.enter_context(wrapper.no_sync())
                if hasattr(wrapper, "reducer"):
                    _bypass_ddp(wrapper, undos)
        yield


def _bypass_ddp(wrapper: Any, undos: ExitStack) -> None:
    """For PyTorch's DistributedDataParallel `no_sync` is not enough. Its forward still broadcasts buffers
    and bucket layouts, and a gradient for one of its parameters sets off the averaging. So calls go straight
    to the module, and the parameters get new contents on the same memory."""
    vars(wrapper)["forward"] = wrapper.module
    undos.callback(vars(wrapper).pop, "forward")
    for parameter in wrapper.parameters():
        undos.callback(pytorch().substitute(parameter, parameter))
