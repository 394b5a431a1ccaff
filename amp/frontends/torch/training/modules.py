"""Decorating PyTorch's modules for O2.

Each remembers which of its parameters to mark, since PyTorch drops a mark whenever it copies or replaces
one.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from amp.frontends.events import no_interception
from amp.frontends.masters import with_master
from amp.frontends.torch import private
from amp.frontends.torch.features import WEIGHTS, WIDE_GRADIENTS
from amp.frontends.torch.tensors import LOW, NUMPY_FLOATS, TORCH_FLOATS
from amp.frontends.torch.training import ddp, optimizers, shards, stochastic, storage
from amp.frontends.weights import (
    UPDATES,
    WeightSettings,
    require_ties_kept,
    warn_of_new_masters,
    warn_of_overflow,
)

_DECORATION = "_amp_decoration"
# Each `Decoration`, and each model or optimizer whose weights were marked without one.
_markers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_has_ever_marked = False


def has_marks() -> bool:
    """Return True if any model or optimizer that is alive has marked weights."""
    return bool(_markers)


def has_ever_marked() -> bool:
    """Return True if a marked weight may be alive: it can outlive its model."""
    return _has_ever_marked  # a weak reference to the weight itself would make `swap_tensors` refuse it


def _same(first: Any, second: Any) -> bool:
    """Return False if two state-dict entries of one shape hold different values. NaN equals NaN."""
    if first is second or first.is_meta or second.is_meta or first.shape != second.shape:
        return True  # PyTorch's own check reports a shape
    first, second = shards.local(first), shards.local(second).to(first.device)
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


class Decoration:
    """A module's record of its marked parameters, and its hook before `load_state_dict`.

    A copy or a pickle takes it along."""

    dtype = torch.float32  # that the weights compute in, if it is known

    def __init__(self, module: nn.Module, is_root: bool) -> None:
        self._module = weakref.ref(module)
        self.is_root = is_root
        self.updates: dict[str, str] = {}  # by the name of each of its own lowered parameters
        vars(module)[_DECORATION] = _markers[id(self)] = self

    def __getstate__(self) -> dict[str, Any]:
        module = self._module()
        own = private.parameters_of(module) if module is not None else {}
        described = [
            (each, {"name": name, "updates": self.updates[name], "grad_dtype": storage.grad_dtype(each)})
            for name, each in own.items()
            if each is not None and name in self.updates
        ]
        return {"module": module, "is_root": self.is_root, "dtype": self.dtype, "parameters": described}

    @no_interception
    def __setstate__(self, state: dict[str, Any]) -> None:
        Decoration.__init__(self, state["module"], state["is_root"])
        self.dtype = state.get("dtype", self.dtype)
        for parameter, description in state["parameters"]:
            _mark(parameter, description["updates"])
            self.updates[description.get("name", "")] = description["updates"]
            if description.get("master") is not None:  # in a pickle that holds the weight's rounding
                storage.convert([parameter], torch.float32)
                parameter.data = vars(parameter).pop("amp_master", description["master"])
            elif parameter.grad is None and storage.grad_dtype(parameter) != description["grad_dtype"]:
                WIDE_GRADIENTS.require()
                parameter.grad_dtype = description["grad_dtype"]

    @no_interception
    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        """Check a state dict that is about to be loaded, and keep its entries for masters in fp32."""
        if self.is_root:
            named = module.named_parameters(prefix.removesuffix("."), remove_duplicate=False)
            require_ties_kept(named, state, _same)
        for name, parameter in module.named_parameters(prefix.removesuffix("."), recurse=False):
            values = state.get(name)
            if hasattr(parameter, UPDATES) and isinstance(values, Tensor) and not values.is_meta:
                if not shards.local(values).to(self.dtype).isfinite().all():
                    warn_of_overflow([name], NUMPY_FLOATS[self.dtype].name)
                if parameter.dtype is torch.float32:  # which `assign=True` must not change
                    state[name] = with_master(parameter, values).float()


def _mark(parameter: Tensor, updates: str) -> None:
    """Record on a parameter how it is updated."""
    global _has_ever_marked
    vars(parameter)[UPDATES], _has_ever_marked = updates, True
    if updates != "master":
        optimizers.install_step_hook()


def mark_masters(model: nn.Module, parameters: Iterable[Tensor]) -> None:
    """Mark fp32 parameters of the model as masters. Unlike `decorate`, this is lost in a copy of it."""
    _markers[id(model)] = model
    for each in parameters:
        _mark(each, "master")


def update_marks(modules: Iterable[nn.Module]) -> None:
    """Mark new parameters before a forward pass, and widen a 16-bit master that is about to be trained."""
    for module in modules:
        if (decoration := vars(module).get(_DECORATION)) is None:
            continue
        for name, updates in decoration.updates.items():
            if (parameter := private.parameters_of(module).get(name)) is None:
                continue
            is_narrow_master = updates == "master" and parameter.dtype in LOW
            if UPDATES not in vars(parameter):
                if not is_narrow_master:  # which is what FSDP2 has gathered
                    _mark(parameter, updates)
            elif is_narrow_master and parameter.requires_grad and torch.is_grad_enabled():
                no_interception(storage.convert)([parameter], torch.float32)


def _changes(lowered: Sequence[Tensor], settings: WeightSettings) -> dict[torch.dtype, list[Tensor]]:
    """Return the parameters that must be stored in another dtype, by that dtype."""
    changes: dict[torch.dtype, list[Tensor]] = {}
    for each in lowered:
        dtype = TORCH_FLOATS[settings.stored_dtype(NUMPY_FLOATS[each.dtype], each.requires_grad)]
        if dtype is not each.dtype:
            changes.setdefault(dtype, []).append(each)
    return changes


def require_decoratable(
    models: Sequence[nn.Module], given: Sequence[Any], lowered: list[Tensor], settings: WeightSettings
) -> None:
    """Raise if `decorate` could not handle these models and optimizers."""
    for model in models:
        if any(map(shards.is_sharded, model.parameters())) or any(map(shards.is_fsdp, model.modules())):
            raise ValueError(
                "the fp32 shards of a sharded model are its master weights. Leave decorate out, and pass "
                f"mp_policy=MixedPrecisionPolicy(param_dtype=torch.{settings.dtype.name}) to fully_shard"
            )
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise ValueError("a lazy module has no weights to lower yet; run one batch before decorate")
    WEIGHTS.require()
    if settings.master_grad and settings.updates != "master" and any(each.requires_grad for each in lowered):
        WIDE_GRADIENTS.require()
    for changing in _changes(lowered, settings).values():
        ddp.wrappers_of(changing, models)
    for optimizer in given if settings.updates == "stochastic" else ():
        for each in optimizers.innermost(optimizer):
            stochastic.require_supported(each)


@no_interception
def decorate(
    models: Sequence[nn.Module], given: Sequence[Any], lowered: Sequence[Tensor], settings: WeightSettings
) -> None:
    """Mark the `lowered` parameters, store them as the settings say, and prepare the optimizers."""
    for dtype, changing in _changes(lowered, settings).items():
        ddp.convert(changing, dtype, models)
    for parameter in lowered:
        _mark(parameter, settings.updates)
        if settings.master_grad and parameter.dtype in LOW and not WIDE_GRADIENTS.missing:  # or it is frozen
            storage.set_grad_dtype(parameter, torch.float32)
    for model in models:
        for module in model.modules():
            _record(module, module is model, TORCH_FLOATS[settings.dtype])
        if settings.save_dtype is not None:
            hook = functools.partial(_cast_entries, TORCH_FLOATS[settings.save_dtype])
            model.register_state_dict_post_hook(hook)  # type: ignore[no-untyped-call]
    for optimizer in given:
        optimizers.prepare(optimizer)


def _record(module: nn.Module, is_root: bool, dtype: torch.dtype) -> None:
    """Note a module's marked parameters in its `Decoration`, and keep a batch norm's buffers in fp32."""
    own = {name: each for name, each in private.parameters_of(module).items() if hasattr(each, UPDATES)}
    if (own or is_root) and _DECORATION not in vars(module):
        module.register_load_state_dict_pre_hook(Decoration(module, is_root))  # type: ignore[no-untyped-call]
    if decoration := vars(module).get(_DECORATION):
        decoration.dtype = dtype
        decoration.updates = {name: getattr(each, UPDATES) for name, each in own.items()}
    if isinstance(module, private.BatchNormBase) and getattr(module.weight, "dtype", None) is torch.float32:
        storage.convert([each for each in module.buffers() if each.dtype in LOW], torch.float32)


def _cast_entries(dtype: torch.dtype, _: nn.Module, entries: dict[str, Any], prefix: str, __: object) -> None:
    """Cast a state dict's float entries to `save_dtype`."""
    for key, value in entries.items():
        if key.startswith(prefix) and isinstance(value, Tensor) and value.is_floating_point():
            entries[key] = value.to(dtype=dtype)


@no_interception
def widen_gradients(optimizer: Any, parameters: Sequence[Any]) -> None:
    """Store gradients so that unscaling keeps small values. Undecorated fp16 weights become masters.

    bf16 has the range of fp32, so such a weight that was never decorated is left alone."""
    due = []
    for each in (each for each in parameters if each.dtype in LOW):
        is_fp16 = each.dtype is torch.float16
        if is_fp16 and shards.is_sharded(each):  # FSDP2 has fixed its dtype
            _mark(each, "nearest")
        if getattr(each, UPDATES, "master" if is_fp16 else None) == "master":
            due.append(each)
        elif each.grad.dtype is torch.float16:
            storage.widen_gradient(each)
    if due:
        if not all(hasattr(each, UPDATES) for each in due):
            warn_of_new_masters()
        ddp.convert(due, torch.float32, None)
        _markers[id(optimizer)] = optimizer
        for each in due:
            _mark(each, "master")
    optimizers.widen_state(optimizer)
