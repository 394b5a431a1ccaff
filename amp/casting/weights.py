"""`decorate`: 16-bit weights for O2, with fp32 master copies."""

from __future__ import annotations

from typing import Any

from amp.frontends.protocol import by_frontend, frontend_of
from amp.policy import Policy
from amp.support.dtypes import CASTABLE, as_float_dtype
from amp.support.messages import warn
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
) -> Any:
    """At O2, store the models' weights in 16 bits, in place. Other levels change nothing.

    Norm layers stay in fp32, and so do `excluded_layers` (modules or classes) with their children.
    Unless `master_weight` is False, optimizers update fp32 copies that are made before rounding.
    Returns `models`, or `(models, optimizers)`.
    """
    policy = Policy(dtype=dtype, level=level)
    saved_as = None if save_dtype is None else as_float_dtype(save_dtype)
    model_list = _each(models, "named_modules", "models must be a module or a list of them")
    optimizer_list = _each(optimizers, "param_groups", "optimizers must be an optimizer or a list of them")
    excluded = _each(excluded_layers, "named_modules", "excluded_layers must hold modules or module classes")
    if not model_list:
        raise ValueError("decorate got no model; pass a module or a list of them")
    by_frontend([*model_list, *optimizer_list])

    if policy.level == "O2":
        master = master_weight is not False
        for frontend, parameters in by_frontend(_lowered_parameters(model_list, excluded)).items():
            frontend.lower_parameters(parameters, policy.dtype, master=master, master_grad=bool(master_grad))
            with_values = [each for each in parameters if not getattr(each, "is_meta", False)]
            if not frontend.all_finite(with_values):
                _warn_of_overflow(model_list, with_values, policy.dtype.name)
        for optimizer in optimizer_list:
            frontend_of(optimizer).use_master_weights(optimizer)
        if saved_as is not None:
            for model in model_list:
                frontend_of(model).save_as(model, saved_as)
    return models if optimizers is None else (models, optimizers)


def _warn_of_overflow(models: list[Any], lowered: list[Any], dtype: str) -> None:
    broken = {id(each) for each in lowered if not frontend_of(each).all_finite([each])}
    names = [name for model in models for name, each in model.named_parameters() if id(each) in broken]
    warn(
        f"the weights {names[:5]} hold inf or NaN in {dtype}; if they outgrew its range, "
        "name their layers in excluded_layers, or use bfloat16",
        RuntimeWarning,
    )


def _each(given: Any, attribute: str, requirement: str) -> list[Any]:
    items = list(given) if isinstance(given, set | frozenset) else list(leaves(given))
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
