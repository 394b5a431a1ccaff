"""Taking a data-parallel model out of its job, so that one rank can replay steps without the others."""

from __future__ import annotations

import copy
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
    and bucket layouts, and a parameter whose dtype is changed, even briefly, loses its averaging hook for
    good. So calls go straight to the module, and stand-ins on the same memory replace the parameters."""
    vars(wrapper)["forward"] = wrapper.module
    undos.callback(vars(wrapper).pop, "forward")
    stand_ins = {id(each): copy.copy(each) for each in wrapper.parameters()}
    for module in wrapper.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            stand_in = stand_ins[id(parameter)]
            pytorch().share_master(parameter, stand_in)
            setattr(module, name, stand_in)
            undos.callback(setattr, module, name, parameter)
