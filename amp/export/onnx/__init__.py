"""A forward pass of the NumPy front end as an ONNX graph. The `onnx` package is imported on use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from amp.casting.context import as_policy, auto_cast
from amp.nn import Module
from amp.policy import Policy, active
from amp.support.extras import require
from amp.support.files import PathLike, replacing

__all__ = ["to_onnx"]


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()] if isinstance(model, Module) else []
    try:
        if modes:
            model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


def to_onnx(model: Any, inputs: Any, path: PathLike, policy: Policy | PathLike | None = None) -> None:
    """Write the forward pass of an `amp.nn` module, or of a function of tensors, with the policy's casts.

    `inputs` is an example array, a tuple of them, or a dict of keyword arguments; the graph has their shapes
    and dtypes. A module is traced in evaluation mode. The default policy is `Policy()`.
    """
    require("onnx", "onnx", "amp.export.to_onnx")
    from amp.export.onnx.trace import trace

    if not isinstance(model, Module) and (hasattr(model, "named_modules") or not callable(model)):
        raise TypeError(
            f"to_onnx takes an amp.nn module or a function of amp tensors, not {type(model).__name__}; "
            "a PyTorch model goes through torch.onnx.export"
        )
    casting = auto_cast(policy=Policy() if policy is None else as_policy(policy))
    with replacing(path) as scratch, _evaluating(model), active.resumed(None), casting:
        scratch.write_bytes(trace(model, inputs))
