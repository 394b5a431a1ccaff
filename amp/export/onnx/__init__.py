"""A forward pass as an ONNX graph. The `onnx` package is imported on use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from amp.casting.binding import policy_of
from amp.casting.context import as_policy, auto_cast
from amp.frontends.numpy.tape import no_grad
from amp.frontends.protocol import find_frontend
from amp.nn import Module
from amp.policy import active
from amp.policy.policy import Policy
from amp.support.extras import require
from amp.support.files import PathLike, replacing


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Put a module in evaluation mode with the tape off, and restore its modes afterwards."""
    modes = [(module, module.training) for module in model.modules()] if hasattr(model, "modules") else []
    try:
        if modes:
            model.eval()
        with no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def to_onnx(
    model: Any,
    inputs: Any,
    path: PathLike,
    policy: Policy | PathLike | None = None,
    *,
    dynamic_axes: Mapping[int, str] | Mapping[str, Mapping[int, str]] | None = None,
) -> None:
    """Write the forward pass of a module, or of a function of amp's tensors, with the policy's casts.

    `inputs` is an example array, a tuple of them, or a dict of keyword arguments; the graph has their shapes
    and dtypes. A module, of `amp.nn` or of PyTorch, is traced in evaluation mode. The default policy is the
    one that `apply` has bound to it, or else `Policy()`. A weight that the policy reads only in 16 bits is
    stored so.

    For a PyTorch model, `dynamic_axes` names the axes whose size may vary: `{0: "batch"}` for every input, or
    `{"input_ids": {0: "batch", 1: "tokens"}}` by the names of the arguments of `forward`.
    """
    require("onnx", "onnx", "amp.export.to_onnx")
    frontend = find_frontend(model)
    is_module = (
        frontend is not None and frontend.name in ("numpy", "torch") and hasattr(model, "named_modules")
    )
    if not is_module and (hasattr(model, "named_modules") or not callable(model)):
        raise TypeError(
            "to_onnx takes a module of amp.nn or PyTorch, or a function of amp tensors, "
            f"not {type(model).__name__}"
        )
    is_pytorch = is_module and not isinstance(model, Module)
    if dynamic_axes and not is_pytorch:
        raise ValueError(
            "dynamic_axes is for PyTorch models: the graph of an amp.nn module or a function has the "
            "example's shapes. Leave it out, and export once for each shape"
        )
    if policy is None:
        policy = (policy_of(model) if is_module else None) or Policy()
    casting = auto_cast(policy=as_policy(policy))
    if casting.policy.recipe is not None:
        raise ValueError(
            f"the ONNX graph would not quantise as {casting.policy.recipe} does; "
            "export dataclasses.replace(policy, recipe=None) for the 16-bit model"
        )
    with replacing(path) as scratch, _evaluating(model), active.resumed(None), casting:
        active.impose()
        if is_pytorch:
            require("onnxscript", "onnx", "amp.export.to_onnx of a PyTorch model")
            from amp.export.onnx.pytorch import export

            export(model, inputs, scratch, casting.policy, dynamic_axes or {})
        else:
            from amp.export.onnx.trace import trace

            scratch.write_bytes(trace(model, inputs))
