"""A linear layer under a recipe, on PyTorch's tape."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp.formats.recipes import Recipe
from amp.frontends.torch import private
from amp.frontends.torch.plan.invocation import Invocation
from amp.frontends.torch.plan.planner import Plan
from amp.frontends.torch.run.tensor_unit import TensorUnit
from amp.frontends.torch.run.zero_copy import array_of, can_share_memory, on_pytorch_runtime, tensor_of
from amp.frontends.torch.tensors import TORCH_FLOATS
from amp.kernels.settings import Saturation
from amp.policy.decision import Decision, for_shapes, without_recipe
from amp.primitives.histories import History, forget, history_or_warn
from amp.primitives.matrix_unit import Kernels
from amp.primitives.quantised import QuantisedLinear, Tally
from amp.support.dtypes import DType
from amp.support.warnings import NotCastWarning, warn_once


def _factors(call: Invocation) -> tuple[Any, Any]:
    """Return the input and the weight as the op takes it, or two Nones if it cannot be a linear layer."""
    spelling, argument = call.op.spelling, call.argument
    if spelling == "linear":
        return argument(0, "input"), argument(1, "weight")
    if spelling == "addmm":
        return argument(1, "mat1"), argument(2, "mat2")
    if spelling not in ("matmul", "linalg_matmul", "mm"):
        return None, None
    first, second = argument(0, "input"), argument(1, "mat2" if spelling == "mm" else "other")
    return (second, first) if call.function is Tensor.__rmatmul__ else (first, second)


def fit_recipe(call: Invocation, decision: Decision) -> Decision:
    """Return the decision for this very call, which keeps its recipe only if the layer can take it."""
    if decision.recipe is None:
        return decision
    x, weight = _factors(call)
    if (
        not all(isinstance(each, Tensor) and each.is_floating_point() for each in (x, weight))
        or weight.ndim > 2
    ):
        if any(isinstance(private.owner_of(each), torch.nn.Parameter) for each in call.operands):
            warn_once(
                f"{decision.recipe.name} does not cover {call.op.spelling}, so the weights that it "
                "multiplies stay in 16 bits; put their layers on keep_16bit to say so",
                NotCastWarning,
            )
        return for_shapes(decision, call.op.name, (), ())
    if any(each.is_nested or each.layout is not torch.strided for each in (x, weight)):
        cause = f"{decision.recipe.name} takes no sparse or nested tensor, so the product stays in 16 bits"
        warn_once(cause, NotCastWarning)
        return without_recipe(decision, cause)
    fitted = for_shapes(decision, call.op.name, x.shape, weight.shape, warns=True)
    in_features = weight.shape[-1 if call.op.name == "linear" else 0] if fitted.recipe else None
    if fitted.recipe and (x.shape[-1] != in_features or (x.ndim != 2 and call.op.spelling.endswith("mm"))):
        return without_recipe(decision, "the shapes do not fit")  # which PyTorch reports in its own words
    return fitted


class _LayerSetup(NamedTuple):
    """What both passes of a layer under a recipe need, besides its tensors."""

    recipe: Recipe
    dtype: DType
    history: History | None
    tally: Tally | None
    saturation: Saturation | None

    @contextmanager
    def layer(self, on_kernels: bool) -> Iterator[QuantisedLinear]:
        """Yield the quantised layer, on amp's kernels or on PyTorch's ops, hidden from function modes."""
        counting = self.tally is not None
        tally = self.tally or Tally()
        if on_kernels:
            with private.without_function_modes(), on_pytorch_runtime(), self.saturation or nullcontext():
                yield QuantisedLinear(
                    self.recipe, Kernels(self.dtype, _draw_key, counting), tally, self.history
                )
        else:
            with private.without_function_modes(), private.without_native_autocast():
                unit = TensorUnit(TORCH_FLOATS[self.dtype], self.recipe.name, counting)
                yield QuantisedLinear(self.recipe, unit, tally, self.history)


def _draw_key() -> int:
    """Draw a key for stochastic rounding from PyTorch's generator."""
    return int(torch.randint(1 << 62, (), device="cpu"))


def _converted(convert: Any, values: Sequence[Any]) -> list[Any]:
    """Apply `convert` to each value that is not None."""
    return [None if each is None else convert(each) for each in values]


def _can_share_memory(tensors: Sequence[Tensor | None]) -> bool:
    return can_share_memory([each for each in tensors if each is not None])


class RecipeLinear(torch.autograd.Function):
    """A quantised linear layer. Its input goes on the tape as bytes, and its weight as the same tensor."""

    @staticmethod
    def forward(
        ctx: Any, setup: _LayerSetup, records: bool, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        needs = [records and each for each in ctx.needs_input_grad[2:]]
        on_kernels = _can_share_memory((x, weight, bias))
        with setup.layer(on_kernels) as layer:
            operands = _converted(array_of, (x, weight, bias)) if on_kernels else (x, weight, bias)
            out, (values, scales, _, ctx.notes) = layer.forward(needs, *operands)
            if on_kernels and needs[1] and setup.recipe.weight_gradient.right is None:
                out = tensor_of(out)
                values = x.to(TORCH_FLOATS[setup.dtype]).T
            elif on_kernels:
                out, values, scales = _converted(tensor_of, (out, values, scales))
            ctx.setup, ctx.on_kernels = setup, on_kernels
            ctx.save_for_backward(values, scales, weight if needs[0] else None)
            return out  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        setup = ctx.setup
        needs = ctx.needs_input_grad[2:]
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"a layer under {setup.recipe.name} keeps only quantised values, so it has no second "
                "derivative; put it on keep_16bit, or drop create_graph=True"
            )
        on_kernels = ctx.on_kernels and _can_share_memory((gradient, *saved))
        with setup.layer(on_kernels) as layer:
            if not on_kernels:
                return None, None, *layer.backward(needs, (*saved, ctx.notes), gradient)
            found = layer.backward(needs, (*_converted(array_of, saved), ctx.notes), array_of(gradient))
            return None, None, *_converted(tensor_of, found)


def _forget_histories(module: torch.nn.Module, _: object) -> None:
    forget(module.parameters())


def forget_histories_on_loading(module: torch.nn.Module) -> None:
    """Make `load_state_dict` clear the amax histories of the module's parameters."""
    if _forget_histories not in private.hooks_after_loading(module).values():
        module.register_load_state_dict_post_hook(_forget_histories)  # type: ignore[no-untyped-call]


def run_recipe(plan: Plan, call: Invocation, tally: Tally | None, saturation: Saturation | None) -> Tensor:
    """Run a linear layer under its plan's recipe. With a `tally`, both passes fill it."""
    recipe, dtype = plan.recipe, plan.precision.result
    assert recipe is not None
    if private.in_function_transform() or private.is_jit_tracing():
        raise RuntimeError(
            f"a layer under {recipe.name} cannot run inside vmap, torch.func or torch.jit.trace; "
            "put it on keep_16bit, or call it outside them"
        )
    x, weight = _factors(call)
    owner = private.owner_of(weight)
    history = history_or_warn(owner if owner.is_leaf else None) if recipe.is_delayed else None
    setup = _LayerSetup(recipe, dtype, history, tally, saturation)
    alpha = call.kwargs.get("alpha", 1)
    beta = call.kwargs.get("beta", 1)
    if call.op.name == "linear":
        addend = call.argument(2, "bias")
    else:
        weight = weight.T
        addend = call.argument(0, "input") if call.op.spelling == "addmm" else None
    is_bias = addend is not None and addend.shape == weight.shape[:1] and alpha == beta == 1
    rows = x.reshape(-1, x.shape[-1])
    out: Tensor = RecipeLinear.apply(
        setup, torch.is_grad_enabled(), rows, weight, addend if is_bias else None
    )  # type: ignore[no-untyped-call]
    out = out.view(*x.shape[:-1], -1) if x.ndim != 2 else out
    if is_bias or addend is None:
        return out
    return torch.add(addend.to(out.dtype) * beta, out, alpha=alpha) if beta else out * alpha
