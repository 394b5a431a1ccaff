"""Making runs on an accelerator comparable: the same random masks in any dtype, and an fp32 that is exact."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from amp.frontends.torch import accelerator, private
from amp.frontends.torch.plan.catalog import TorchOp
from amp.support.blocks import assigned

draws_alike: ContextVar[bool] = ContextVar("amp_draws_alike", default=False)

# What lets each kind of op round fp32 operands, under `torch`, with the value that forbids it. A setting of
# PyTorch's older kind comes first: it overwrites the newer ones, and cannot be read while they disagree.
_ROUNDING = {
    "matmul": [
        ("float32_matmul_precision", "highest"),
        *((f"backends.{each}.matmul.fp32_precision", "ieee") for each in ("cuda", "mkldnn")),
        ("npu.matmul.allow_hf32", False),
    ],
    "conv": [
        ("backends.cudnn.allow_tf32", False),
        *((f"backends.{x}.{y}.fp32_precision", "ieee") for x in ("cudnn", "mkldnn") for y in ("conv", "rnn")),
        ("npu.conv.allow_hf32", False),
    ],
}


@contextmanager
def comparable(exact: bool, rounding: Iterable[str]) -> Iterator[None]:
    """Run the block as `Eager.comparable` describes. PyTorch's settings hold for the whole process."""
    with ExitStack() as undos:
        undos.enter_context(assigned(draws_alike, accelerator.started_backend() is not None))
        for kind in _ROUNDING.keys() - set(rounding) if exact else ():
            _forbid(undos, kind)
        yield


def _setting(path: str) -> tuple[Any, Callable[[Any], None]]:
    """Return a setting's value, and the function that sets it."""
    *owners, name = path.split(".")
    if not owners:
        return getattr(torch, f"get_{name}")(), getattr(torch, f"set_{name}")
    owner = functools.reduce(getattr, owners, torch)
    return getattr(owner, name), functools.partial(setattr, owner, name)


def _forbid(undos: ExitStack, kind: str) -> None:
    """Keep one kind of op from rounding, until `undos` is closed."""
    found = []
    for path, forbidding in _ROUNDING[kind]:
        if "cudnn" in path and accelerator.started_backend() is None:  # its default cannot be set again
            continue
        with suppress(AttributeError, RuntimeError):
            found.append((*_setting(path), forbidding))
    if any(value not in (forbidding, "none") for value, _, forbidding in found):
        inherited = _setting("backends.fp32_precision")[0]
        for value, assign, _ in reversed(found):
            undos.callback(assign, "none" if value == inherited else value)
        for _, assign, forbidding in found:
            assign(forbidding)


class _MasksAsInFloat32(private.DispatchMode):  # type: ignore[misc]
    """Draws dropout's mask on fresh fp32 memory. CUDA's depends on the dtype, layout and alignment."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not torch.ops.aten.native_dropout.default:
            return op(*args, **(kwargs or {}))
        x, *settings = args
        wide = torch.promote_types(x.dtype, torch.float32)
        result, mask = op(x.to(wide, memory_format=torch.contiguous_format, copy=True), *settings)
        return torch.empty_like(x).copy_(result), mask


def drawing_alike(op: TorchOp, args: Any, kwargs: dict[str, Any]) -> AbstractContextManager[Any]:
    """Return a block for one call in a replay, in which its dropout draws the same masks in every dtype."""
    first = args[0] if args else next(iter(kwargs.values()), None)
    if op.name not in ("dropout", "attention", "rnn") or not isinstance(first, Tensor) or first.is_cpu:
        return nullcontext()
    if op.name != "dropout" and not any(isinstance(x, float) and x for x in (*args, kwargs.get("dropout_p"))):
        return nullcontext()
    block = ExitStack()
    if op.name == "attention":  # each fused kernel has masks of its own, and only 16 bits get some of them
        block.enter_context(sdpa_kernel(SDPBackend.MATH))
    if op.name == "rnn":  # cuDNN's generator is out of reach
        block.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
    block.enter_context(_MasksAsInFloat32())
    return block
