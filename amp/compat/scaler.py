"""`GradScaler`: the scaler with Paddle's and PyTorch's constructors, accessors and state-dict keys."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from amp.casting.context import as_policy
from amp.frontends.protocol import parameters_of
from amp.scaling.rule import ScaleRule, ScaleState
from amp.scaling.scaler import LossScaler
from amp.support.files import PathLike

# Each setting under its own name, then Paddle's and PyTorch's state-dict keys for it.
_STATE_KEYS: dict[str, tuple[str, ...]] = {
    "scale": ("scale",),
    "growth_factor": ("incr_ratio", "growth_factor"),
    "backoff_factor": ("decr_ratio", "backoff_factor"),
    "growth_interval": ("incr_every_n_steps", "growth_interval"),
    "clean_streak": ("incr_count", "_growth_tracker"),
    "backoff_interval": ("decr_every_n_nan_or_inf",),
    "overflow_streak": ("decr_count",),
    "dynamic": ("use_dynamic_loss_scaling",),
    "min_scale": ("min_scale",),
    "max_scale": ("max_scale",),
    "skipped_steps": ("skipped_steps",),
}
_IN_EVERY_FORMAT = ("scale", "growth_factor", "backoff_factor", "growth_interval", "clean_streak")
_FORMAT_VERSION = 1
_PADDLE_ORDER = (
    *("enable", "init_loss_scaling", "incr_ratio", "decr_ratio"),
    *("incr_every_n_steps", "decr_every_n_nan_or_inf", "use_dynamic_loss_scaling"),
)
_TORCH_ORDER = ("device", "init_scale", "growth_factor", "backoff_factor", "growth_interval", "enabled")
_ARGUMENTS = {
    **{
        key: name
        for name in ("growth_factor", "backoff_factor", "growth_interval")
        for key in _STATE_KEYS[name]
    },
    **dict.fromkeys(("enable", "enabled"), "enabled"),
    **dict.fromkeys(("init_loss_scaling", "init_scale"), "scale"),
    "decr_every_n_nan_or_inf": "backoff_interval",
    "use_dynamic_loss_scaling": "dynamic",
    **{name: name for name in ("device", "policy", "min_scale", "max_scale")},
}


def _settings(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the constructor's arguments, in Paddle's or PyTorch's form, under amp's own names."""
    names_device = bool(args) and (isinstance(args[0], str | os.PathLike) or hasattr(args[0], "type"))
    order: tuple[str, ...] = _TORCH_ORDER if names_device else _PADDLE_ORDER
    if args and isinstance(args[0], numbers.Real) and args[0] not in (False, True):
        order = _TORCH_ORDER[1:]  # that of torch.cuda.amp.GradScaler, which starts with the scale
    if len(args) > len(order):
        raise TypeError(f"GradScaler takes at most {len(order)} positional arguments: {', '.join(order)}")
    settings: dict[str, Any] = {}
    given_as: dict[str, str] = {}
    for key, value in [*zip(order, args, strict=False), *kwargs.items()]:
        if key not in _ARGUMENTS:
            raise TypeError(f"GradScaler has no argument {key!r}; it takes {', '.join(_ARGUMENTS)}")
        if (name := _ARGUMENTS[key]) in given_as:
            raise TypeError(f"GradScaler got both {given_as[name]} and {key}, which mean the same; pass one")
        given_as[name] = key
        if value is not None:
            settings[name] = value
    if "policy" in settings:
        if "scale" in settings:
            raise TypeError(
                f"GradScaler got both policy and {given_as['scale']}, and each gives the starting scale; "
                "pass one"
            )
        if (scale := as_policy(settings.pop("policy")).loss_scale) is not None:
            settings["scale"] = scale
    return settings


def _part(kind: type, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that are fields of the dataclass `kind`."""
    return {field.name: settings[field.name] for field in fields(kind) if field.name in settings}


class GradScaler(LossScaler):
    """Dynamic loss scaling, for tensors and optimizers of any front end and for plain arrays.

    Paddle's form: `GradScaler(enable=True, init_loss_scaling=65536.0, incr_ratio=2.0, decr_ratio=0.5,
    incr_every_n_steps=2000, decr_every_n_nan_or_inf=1, use_dynamic_loss_scaling=True)`.

    PyTorch's form: `GradScaler(device, init_scale=65536.0, growth_factor=2.0, backoff_factor=0.5,
    growth_interval=2000, enabled=True)`, or the same without `device`.

    Both take `min_scale=1.0`, `max_scale` and `device`, whose check applies to plain arrays. In place of a
    starting scale they take `policy`, a `Policy` or its file, and start from its `loss_scale` if it has one.
    """

    _defaults: Mapping[str, Any] = {}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = _settings(args, kwargs)
        settings = {**self._defaults, **given}
        enabled = settings.get("enabled", True)
        if enabled not in (True, False):
            raise TypeError(f"enable must be True or False, not {enabled!r}; pass a scale as init_scale=")
        state = ScaleState(**_part(ScaleState, settings))
        rule = ScaleRule(**_part(ScaleRule, settings))
        if "scale" not in given:
            least = rule.min_scale if "min_scale" in given else state.scale
            state = ScaleState(min(max(state.scale, least), rule.max_scale))
        elif state.scale > rule.max_scale or ("min_scale" in given and state.scale < rule.min_scale):
            raise ValueError(
                f"the initial scale {state.scale:g} is outside min_scale {rule.min_scale:g} "
                f"and max_scale {rule.max_scale:g}; move it between them"
            )
        device: PathLike | None = settings.get("device")
        super().__init__(state, rule, enabled=bool(enabled), device=device)
        self._initial_scale = state.scale

    def minimize(self, optimizer: Any, *args: Any, **kwargs: Any) -> tuple[None, list[tuple[Any, Any]]]:
        """Call `step` and `update`.

        As in Paddle it runs no backward, and returns `(None, params_and_grads)`."""
        self.step(optimizer)
        self.update()
        return None, [(each, each.grad) for each in parameters_of(optimizer) if each.grad is not None]

    def state_dict(self) -> dict[str, Any]:
        """Return plain numbers under both Paddle's and PyTorch's keys, or nothing while disabled."""
        if not self._enabled:
            return {}
        values = {**vars(self._rule), **vars(self._state)}
        stored = {key: values[name] for name, keys in _STATE_KEYS.items() for key in keys}
        return {**stored, "format_version": _FORMAT_VERSION}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Read this scaler's, Paddle's or PyTorch's state. A bad one changes nothing."""
        if not self._enabled:
            return
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"expected what a scaler's state_dict() returns, not {type(state_dict).__name__}")
        if not state_dict:
            raise RuntimeError("the scaler state is empty, so it came from a disabled scaler; do not load it")
        if state_dict.get("format_version", 1) not in range(1, _FORMAT_VERSION + 1):
            raise ValueError(
                f"scaler state of format version {state_dict['format_version']!r} needs a newer amp"
            )
        values: dict[str, Any] = {"overflow_streak": 0, "skipped_steps": 0}
        for name, keys in _STATE_KEYS.items():
            found = [state_dict[key] for key in keys if key in state_dict]
            if found:
                values[name] = found[0]
                if len(found) > 1 and found[0] != found[1]:
                    raise ValueError(f"the scaler state has {' and '.join(keys)} as {found}; make them equal")
            elif name in _IN_EVERY_FORMAT:
                raise ValueError(f"the scaler state lacks {' or '.join(keys)}; load a whole state_dict()")
        self._state, self._rule = (
            ScaleState(**_part(ScaleState, values)),
            replace(self._rule, **_part(ScaleRule, values)),
        )

    def is_enabled(self) -> bool:
        """Return whether the scaler scales and checks at all."""
        return self._enabled

    def is_use_dynamic_loss_scaling(self) -> bool:
        """Return whether `update` moves the scale."""
        return self._rule.dynamic

    def get_init_loss_scaling(self) -> float:
        """Return the scale that it started from. `get_scale` gives the current one."""
        return self._initial_scale

    def set_init_loss_scaling(self, new_init_loss_scaling: float) -> None:
        """Set the initial scale and, as in Paddle, the current one too."""
        self._state = replace(self._state, scale=new_init_loss_scaling)
        self._initial_scale = self._state.scale

    def get_growth_factor(self) -> float:
        """Return what the scale is multiplied by after enough clean steps."""
        return self._rule.growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        """Set what the scale is multiplied by after enough clean steps, above 1."""
        self._rule = replace(self._rule, growth_factor=new_factor)

    def get_backoff_factor(self) -> float:
        """Return what the scale is multiplied by after overflow."""
        return self._rule.backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        """Set what the scale is multiplied by after overflow, between 0 and 1."""
        self._rule = replace(self._rule, backoff_factor=new_factor)

    def get_growth_interval(self) -> int:
        """Return how many clean steps in a row make the scale grow."""
        return self._rule.growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        """Set how many clean steps in a row make the scale grow."""
        self._rule = replace(self._rule, growth_interval=new_interval)

    def get_decr_every_n_nan_or_inf(self) -> int:
        """Return how many overflows in a row make the scale shrink."""
        return self._rule.backoff_interval

    def set_decr_every_n_nan_or_inf(self, new_decr_every_n_nan_or_inf: int) -> None:
        """Set how many overflows in a row make the scale shrink."""
        self._rule = replace(self._rule, backoff_interval=new_decr_every_n_nan_or_inf)

    def set_incr_ratio(self, new_incr_ratio: float) -> None:
        """Paddle's name for `set_growth_factor`."""
        self.set_growth_factor(new_incr_ratio)

    def set_decr_ratio(self, new_decr_ratio: float) -> None:
        """Paddle's name for `set_backoff_factor`."""
        self.set_backoff_factor(new_decr_ratio)

    def set_incr_every_n_steps(self, new_incr_every_n_steps: int) -> None:
        """Paddle's name for `set_growth_interval`."""
        self.set_growth_interval(new_incr_every_n_steps)

    is_enable = is_enabled
    get_incr_ratio = get_growth_factor
    get_decr_ratio = get_backoff_factor
    get_incr_every_n_steps = get_growth_interval


class AmpScaler(GradScaler):
    """Paddle's older scaler: the same, starting at 32768 and growing every 1000 steps."""

    _defaults: Mapping[str, Any] = {"scale": 2.0**15, "growth_interval": 1000}
