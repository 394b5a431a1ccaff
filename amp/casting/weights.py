"""`decorate` and `master_weights`: 16-bit weights for O2, with fp32 master copies."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from amp.frontends.masters import warn_of_overflow
from amp.frontends.protocol import by_frontend, frontend_of
from amp.policy import Policy
from amp.policy.documents import choice
from amp.support.dtypes import BFLOAT16, CASTABLE, LOW, DType, as_float_dtype
from amp.support.foreign import refuse_paddle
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
    """At O2, store the models' weights in 16 bits, in place. Other levels change nothing.

    Norm layers stay in fp32, and so do `excluded_layers` (modules or classes) with their children.
    Unless `master_weight` is False, optimizers update fp32 copies that are made before rounding. A copy
    belongs to its parameter, so any optimizer finds it. If this raises, nothing has changed.
    With `updates="stochastic"`, bf16 weights have no copy, and each update is rounded at random.
    Returns `models`, or `(models, optimizers)`.
    """
    policy = Policy(dtype=dtype, level=level)
    updates = _how_updated(updates, policy, master_weight)
    saved_as = None if save_dtype is None else as_float_dtype(save_dtype)
    model_list = _each(models, "named_modules", "models must be a module or a list of them")
    optimizer_list = _each(optimizers, "param_groups", "optimizers must be an optimizer or a list of them")
    excluded = _each(excluded_layers, "named_modules", "excluded_layers must hold modules or module classes")
    if not model_list:
        raise ValueError("decorate got no model; pass a module or a list of them")
    optimizers_by_frontend = by_frontend(optimizer_list)
    models_by_frontend = by_frontend(model_list)

    if policy.level == "O2":
        for frontend, group in models_by_frontend.items():
            frontend.require_lowerable(group, optimizers_by_frontend.get(frontend, []), policy.dtype, updates)
        lowered = _lowered_parameters(model_list, excluded)
        changing = [each for each in lowered if frontend_of(each).dtype(each) != policy.dtype]
        refreshes = [
            each for model in model_list for each in frontend_of(model).plan_refresh(model, changing)
        ]
        with ExitStack() as undos:
            for frontend, parameters in by_frontend(lowered).items():
                undos.callback(frontend.remember_storage(parameters))
                frontend.lower_parameters(
                    parameters,
                    policy.dtype,
                    master=updates == "master",
                    master_grad=bool(master_grad),
                    stochastic=updates == "stochastic",
                )
                _warn_of_overflow(model_list, parameters, policy.dtype)
            for model in model_list:
                if updates != "nearest":
                    frontend_of(model).keep_masters(model, updates, undos)
                if saved_as is not None:
                    undos.callback(frontend_of(model).save_as(model, saved_as))
            undos.pop_all()
        for refresh in refreshes:
            refresh()
    return models if optimizers is None else (models, optimizers)


def _how_updated(updates: str, policy: Policy, master_weight: bool | None) -> str:
    if choice("updates", updates, ["master", "stochastic"]) == "master":
        return "nearest" if master_weight is False else "master"
    if master_weight:
        raise ValueError("updates='stochastic' keeps no master copy; leave master_weight out")
    if policy.level == "O2" and policy.dtype != BFLOAT16:
        raise ValueError(
            "updates='stochastic' keeps an optimizer's moments in the weights' dtype, and they would "
            "underflow in float16; pass dtype='bfloat16'"
        )
    return "stochastic"


@contextmanager
def master_weights(model: Any) -> Iterator[Any]:
    """A block in which the parameters of a model, or of a list of them, are its fp32 masters.

    Read them to average or save the model. What the block writes to them is kept, and rounded into the
    16-bit weights at its end. Ask the model for its parameters inside the block, not before it.
    """
    model_list = _each(model, "named_modules", "master_weights takes a module or a list of them")
    if not model_list:
        raise ValueError("master_weights got no model; pass a module or a list of them")
    with ExitStack() as blocks:
        for frontend, group in by_frontend(model_list).items():
            everything = {id(each): each for member in group for each in member.parameters()}
            narrow = [each for each in everything.values() if frontend.dtype(each) in LOW]
            blocks.enter_context(frontend.showing_masters(group, narrow))
        yield model


def _warn_of_overflow(models: list[Any], lowered: list[Any], dtype: DType) -> None:
    frontend = frontend_of(lowered[0])
    with_values = [each for each in lowered if not getattr(each, "is_meta", False)]
    if not frontend.all_finite(with_values):
        broken = {id(each) for each in with_values if not frontend.all_finite([each])}
        names = [name for model in models for name, each in model.named_parameters() if id(each) in broken]
        warn_of_overflow(names, dtype.name)


def _each(given: Any, attribute: str, requirement: str) -> list[Any]:
    items = list(given) if isinstance(given, set | frozenset) else list(leaves(given))
    refuse_paddle(*items)
    for item in items:
        if not hasattr(item, attribute):
            raise TypeError(f"{requirement}, not {item!r}")
    return items


def _lowered_parameters(models: list[Any], excluded: list[Any]) -> list[Any]:
    """A parameter that an fp32 layer shares stays in fp32."""
    classes = tuple(item for item in excluded if isinstance(item, type))
    instances = {id(item) for item in excluded}
    kept: set[int] = set()
    candidates: dict[int, Any] = {}
    for model in models:
        frontend = frontend_of(model)
        for module in model.modules():
            if frontend.is_norm_layer(module) or isinstance(module, classes) or id(module) in instances:
                kept.update(map(id, module.parameters()))
        candidates.update({id(each): each for each in model.parameters() if frontend.dtype(each) in CASTABLE})
    return [parameter for key, parameter in candidates.items() if key not in kept]
