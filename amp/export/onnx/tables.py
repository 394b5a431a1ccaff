"""Large embedding tables, which can be a third of a model. At O1 no list has an opinion on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from amp.casting.context import auto_cast
from amp.frontends.paths import Paths
from amp.frontends.torch.tensors import TORCH_FLOATS
from amp.policy import entries
from amp.policy.policy import Policy

_FEWEST_VALUES = 1 << 20
_MOST_GROWTH = 1.5  # of a result's error against fp32


def _candidates(model: nn.Module, policy: Policy) -> Iterator[nn.Module]:
    """Yield the plain fp32 lookups that are large, that the dtype holds, and that no black entry names."""
    largest = torch.finfo(TORCH_FLOATS[policy.dtype]).max
    for path, module in Paths(model).modules if policy.level != "O0" else ():
        if type(module).forward is nn.Embedding.forward and module.weight.dtype is torch.float32:
            is_black = any(entries.matches(each, "embedding", path) for each in policy.custom_black_list)
            if (
                module.weight.numel() >= _FEWEST_VALUES
                and not is_black
                and module.weight.abs().max() < largest
            ):
                yield module


def _errors(found: list[Tensor], exact: list[Tensor]) -> Tensor:
    """Return each result's distance from fp32's, which is NaN if the shapes differ."""
    pairs = zip(found, exact, strict=True)
    with auto_cast(False):
        gaps = [
            (x.double() - y.double()).nan_to_num().norm() if x.shape == y.shape else math.nan
            for x, y in pairs
        ]
    return torch.tensor(gaps)


@contextmanager
def rounding_tables(model: nn.Module, policy: Policy, run: Callable[[], list[Tensor]]) -> Iterator[None]:
    """Inside the block, round what the large tables give and widen it again, so that they can be stored so.

    That is only done if it leaves each result of `run` about as near to fp32's as the policy alone does."""
    low = TORCH_FLOATS[policy.dtype]
    with ExitStack() as hooks:
        if tables := list(_candidates(model, policy)):
            with auto_cast(False):
                exact = run()
            before = _errors(run(), exact)
            for each in tables:
                hooks.enter_context(
                    each.register_forward_hook(lambda _, __, rows: rows.to(low).to(rows.dtype))
                )
            if not (_errors(run(), exact) <= _MOST_GROWTH * before).all():
                hooks.close()
        yield
