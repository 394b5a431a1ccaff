"""`decorate` and `master_weights`: weights that compute in 16 bits at O2."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from amp.frontends.groups import as_module
from amp.frontends.paths import Paths
from amp.frontends.protocol import by_frontend, frontend_of, is_optimizer, same_values
from amp.frontends.weights import WeightSettings, masters_override, warn_of_overflow
from amp.policy.documents import choice
from amp.policy.policy import Policy
from amp.support.blocks import assigned
from amp.support.dtypes import BFLOAT16, CASTABLE, FLOAT32, LOW, DType, as_float_dtype
from amp.support.messages import unknown
from amp.support.nests import leaves


def decorate(
    models: Any,
    optimizers: Any = None,
    level: str = "O1",
    dtype: object = "float16",
    master_weight: bool | None = None,
    save_dtype: object = None,
    master_grad: bool = False,
    excluded_layers: Any = None,
    *,
    updates: str = "master",
) -> Any:
    """At O2, make ops inside `auto_cast` read the models' weights in 16 bits. Other levels change nothing.

    The parameters stay in fp32, as their own master weights, and trainable 16-bit ones become fp32.
    Norm layers are left out, and so are `excluded_layers` (modules, classes or paths) with their children.
    With `master_weight=False` the weights are stored in 16 bits; with `updates="stochastic"` too, and each
    update is rounded at random. If this raises, nothing has changed.
    Returns `models`, or `(models, optimizers)`.
    """
    policy = Policy(dtype=dtype, level=level)
    saved_as = None if save_dtype is None else as_float_dtype(save_dtype)
    updates = _how_updated(updates, policy, master_weight)
    settings = WeightSettings(policy.dtype, updates, bool(master_grad), saved_as)
    model_list = _models(models, "decorate")
    optimizer_list = _each(optimizers, is_optimizer, "optimizers must be an optimizer or a list of them")
    excluded = _excluded(excluded_layers, model_list)
    optimizers_of = by_frontend(optimizer_list)
    if policy.level == "O2":
        jobs = {
            frontend: (group, optimizers_of.get(frontend, []), lowered_parameters(group, excluded), settings)
            for frontend, group in by_frontend(model_list).items()
        }
        for frontend, job in jobs.items():
            frontend.require_decoratable(*job)
            _warn_of_overflow(job[0], job[2], policy.dtype)
        for frontend, job in jobs.items():
            frontend.decorate(*job)
    return models if optimizers is None else (models, optimizers)


def _how_updated(updates: str, policy: Policy, master_weight: bool | None) -> str:
    """Return "master", "nearest" or "stochastic" for `decorate`'s arguments, or raise if they conflict."""
    if choice("updates", updates, ["master", "stochastic"]) == "master":
        return "nearest" if master_weight is False else "master"
    if master_weight:
        raise ValueError("updates='stochastic' keeps no master copy; leave master_weight out")
    if policy.level != "O2":
        raise ValueError(f"updates='stochastic' does nothing at level {policy.level}; pass level='O2'")
    if policy.dtype != BFLOAT16:
        raise ValueError(
            "updates='stochastic' keeps an optimizer's moments in the weights' dtype, and they would "
            "underflow in float16; pass dtype='bfloat16'"
        )
    return "stochastic"


@contextmanager
def master_weights(model: Any) -> Iterator[Any]:
    """Make the parameters of a model, or of a list of them, fp32 inside the block, also to `auto_cast`.

    Those that are stored in 16 bits are widened, and take the rounding of what the block writes to them."""
    everything = {id(each): each for part in _models(model, "master_weights") for each in part.parameters()}
    with assigned(masters_override, frozenset()), ExitStack() as blocks:
        for parameter in everything.values():
            frontend = frontend_of(parameter)
            if frontend.dtype(parameter) in LOW and not frontend.is_sharded(parameter):
                blocks.enter_context(_widened(parameter))
        yield model


@contextmanager
def _widened(parameter: Any) -> Iterator[None]:
    """Hold a 16-bit parameter in fp32 inside the block, and round it back afterwards."""
    frontend = frontend_of(parameter)
    undo = frontend.substitute(parameter, frontend.cast(parameter, FLOAT32))
    try:
        yield
    finally:
        edited = parameter.detach()
        undo()
        rounded = frontend.cast(edited, frontend.dtype(parameter))
        if rounded.shape != parameter.shape:
            parameter.data = rounded
        elif not same_values(rounded, parameter):  # a backward pass that is due would notice a write
            parameter.detach().copy_(rounded)


def _warn_of_overflow(models: list[Any], lowered: list[Any], dtype: DType) -> None:
    """Warn of the `lowered` parameters whose values are too large for `dtype`."""
    frontend = frontend_of(models[0])
    with_values = [each for each in lowered if not getattr(each, "is_meta", False)]
    broken = {id(each) for each in with_values if not frontend.all_finite([frontend.cast(each, dtype)])}
    names = [name for model in models for name, each in model.named_parameters() if id(each) in broken]
    warn_of_overflow(names, dtype.name)


def _models(given: Any, caller: str) -> list[Any]:
    if not isinstance(given, list | tuple | Iterator) and (module := as_module(given)) is not None:
        return [module]
    if not (models := _each(given, _is_module, f"{caller} takes a module or a list of them")):
        raise ValueError(f"{caller} got no model; pass a module or a list of them")
    return models


def _excluded(given: Any, models: list[Any]) -> list[Any]:
    """Return the modules and classes in `excluded_layers`. A path counts in each model that has it."""
    items = _items(given)
    others = [item for item in items if not isinstance(item, str)]
    found = _each(others, _is_module, "excluded_layers must hold modules, module classes or module paths")
    named = [pair for model in models for pair in (*Paths(model).modules, *model.named_modules())]
    for path in (item for item in items if isinstance(item, str)):
        if not (modules := [module for name, module in named if name == path]):
            paths = (name for name, _ in named if name)
            raise unknown("module path", path, paths, "excluded_layers takes those of named_modules().")
        found += modules
    return found


def _items(given: Any) -> list[Any]:
    return list(given) if isinstance(given, set | frozenset) else list(leaves(given))


def _is_module(value: Any) -> bool:
    return hasattr(value, "named_modules")


def _each(given: Any, is_valid: Callable[[Any], bool], requirement: str) -> list[Any]:
    """Return the items of a nest or a set, or raise `requirement` if one is not valid."""
    items = _items(given)
    for item in items:
        if not is_valid(item):
            raise TypeError(f"{requirement}, not {item!r}")
    return items


def lowered_parameters(models: list[Any], excluded: list[Any]) -> list[Any]:
    """Return the parameters that compute in 16 bits at O2.

    They are any that does already, and the fp32 ones that no norm layer or excluded layer holds."""
    frontend = frontend_of(models[0])
    classes = tuple(item for item in excluded if isinstance(item, type))
    instances = {id(item) for item in excluded}
    kept: set[int] = set()
    for module in (each for model in models for each in model.modules()):
        if frontend.is_norm_layer(module) or isinstance(module, classes) or id(module) in instances:
            kept.update(map(id, module.parameters()))
    floats = {id(each): (each, frontend.dtype(each)) for model in models for each in model.parameters()}
    return [each for key, (each, dtype) in floats.items() if dtype in (LOW if key in kept else CASTABLE)]
