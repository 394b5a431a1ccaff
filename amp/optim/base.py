"""The base of the optimizers: parameter groups, fp32 state and one kernel launch per step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.masters import forget_masters, restore_masters, split_masters
from amp.frontends.numpy import writes
from amp.frontends.numpy.frontend import Member, is_stochastic
from amp.frontends.numpy.storage import is_writable
from amp.frontends.numpy.tensor import Tensor
from amp.frontends.protocol import Kind, parameters_of, stored_array
from amp.frontends.weights import UPDATES
from amp.kernels import memory
from amp.kernels.updates import formulas
from amp.support.dtypes import BFLOAT16, FLOAT32, FLOAT64, DType, NDArray

ParamGroup = dict[str, Any]


def _state_dtype(parameter: Tensor) -> DType:
    """Return the dtype that a parameter's moments are stored in."""
    if is_stochastic(parameter):
        return BFLOAT16
    return FLOAT64 if parameter.dtype == FLOAT64 else FLOAT32


class Optimizer(Member):
    """The base of the optimizers for `amp.Tensor`s."""

    _kind = Kind.OPTIMIZER

    _kernel: str
    _moments: tuple[str, ...]

    def __init__(self, params: Iterable[Any], defaults: ParamGroup) -> None:
        if isinstance(params, Tensor | set):
            raise TypeError("params must be an ordered collection, such as model.parameters() or [tensor]")
        self.defaults = defaults
        self.param_groups: list[ParamGroup] = []
        self.state: dict[Tensor, dict[str, Any]] = {}
        given = list(params)
        if not given:
            raise ValueError("the optimizer got no parameters; pass model.parameters()")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def _validate(self, group: ParamGroup) -> None:
        """Raise if a group's settings are invalid."""
        raise NotImplementedError

    def _begin_step(self, parameter: Tensor, group: ParamGroup) -> tuple[float, ...]:
        """Count the step, and return the kernel's settings for the parameter."""
        raise NotImplementedError

    def _moments_used(self, group: ParamGroup) -> tuple[str, ...]:
        """Return the names of the moments that a group's parameters keep."""
        return self._moments

    def _count_step(self, parameter: Tensor) -> int:
        """Add one to the parameter's step count, and return it."""
        state = self.state.setdefault(parameter, {})
        step: int = state.get("step", 0) + 1
        state["step"] = step
        return step

    def _get_or_create_moment(self, parameter: Tensor, name: str) -> NDArray:
        state = self.state.setdefault(parameter, {})
        if name not in state:
            state[name] = memory.zeros(parameter.shape, _state_dtype(parameter))
        moment: NDArray = state[name]
        if moment.dtype != _state_dtype(parameter):  # the model was converted after the first step
            moment = state[name] = kernels.cast(moment, _state_dtype(parameter))
        return moment

    def state_bytes(self) -> int:
        """Return the bytes that the moments take once every parameter has had a step."""
        return sum(
            parameter.size * _state_dtype(parameter).itemsize * len(self._moments_used(group))
            for group in self.param_groups
            for parameter in group["params"]
            if parameter.requires_grad
        )

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Add a dict of `params`, with any settings that differ from the defaults."""
        given = param_group["params"]
        group = {
            **self.defaults,
            **param_group,
            "params": [given] if isinstance(given, Tensor) else list(given),
        }
        for parameter in group["params"]:
            if not isinstance(parameter, Tensor) or not parameter.is_leaf:
                raise TypeError(
                    f"amp.optim updates leaf amp.Tensors, not {type(parameter).__name__}; "
                    "PyTorch models use torch.optim, and Paddle's paddle.optimizer"
                )
        everything = [*parameters_of(self), *group["params"]]
        if len(set(map(id, everything))) < len(everything):
            raise ValueError("a parameter appears twice in the optimizer; list it once")
        self._validate(group)
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every gradient, or with `set_to_none=False` zero them in place."""
        for parameter in parameters_of(self):
            parameter.clear_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, in one pass."""
        loss = None if closure is None else closure()
        for group in self.param_groups:
            self._validate(group)
        members = [(parameter, group) for group in self.param_groups for parameter in group["params"]]
        due = [
            (parameter, gradient, group, position)
            for position, (parameter, group) in enumerate(members)
            if (gradient := parameter.grad) is not None
        ]
        for parameter, *_ in due:
            self._require_updatable(parameter)
        forget_masters(parameters_of(self))
        kernels.apply_updates(self._kernel, [self._make_update(*each) for each in due])
        return loss

    def _require_updatable(self, parameter: Tensor) -> None:
        """Raise unless the weight and its moments are writable arrays of one shape.

        The kernel checks no bounds and no permissions, and the user may have set `state`."""
        weight = parameter.numpy()
        state = self.state.get(parameter, {})
        if not is_writable(weight):
            raise ValueError("a parameter is read-only or broadcast; make it with amp.tensor, which copies")
        for name in self._moments:
            moment = state.get(name, weight)
            if type(moment) is not np.ndarray or moment.shape != weight.shape or not is_writable(moment):
                raise ValueError(f"the optimizer's {name} must be a writable array of shape {weight.shape}")

    def _make_update(
        self, parameter: Tensor, grad: Tensor, group: ParamGroup, position: int
    ) -> kernels.ParameterUpdate:
        """Return the kernel's arguments for one parameter."""
        if getattr(parameter, UPDATES, None) == "master":  # a frozen master is stored in 16 bits
            parameter._array = kernels.cast(parameter.numpy(), FLOAT32)
        weight = parameter.numpy()
        gradient = grad.numpy()
        if FLOAT64 in (weight.dtype, gradient.dtype):
            gradient = kernels.cast(gradient, _state_dtype(parameter))
        settings = self._begin_step(parameter, group)
        moments = tuple(self._get_or_create_moment(parameter, name) for name in self._moments_used(group))
        writes.record(weight)
        keys: tuple[int, ...] = ()
        if is_stochastic(parameter):
            keys = formulas.rounding_keys(group, self.state[parameter]["step"], position, vars(parameter))
        return kernels.ParameterUpdate(weight, gradient, moments, settings, keys)

    def state_dict(self) -> dict[str, Any]:
        """Return copies of the state, by each parameter's position."""
        parameters = parameters_of(self)
        state = {
            position: {name: value if name == "step" else value.copy() for name, value in own.items()}
            for position, parameter in enumerate(parameters)
            if (own := self.state.get(parameter))
        }
        positions = iter(range(len(parameters)))
        groups = [
            {**group, "params": [next(positions) for _ in group["params"]]} for group in self.param_groups
        ]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Read the state of this optimizer or of PyTorch's. A bad one changes nothing."""
        state_dict, saved_masters = split_masters(state_dict)
        saved_groups = state_dict.get("param_groups", [])
        counts = [[len(group["params"]) for group in groups] for groups in (saved_groups, self.param_groups)]
        if counts[0] != counts[1]:
            raise ValueError(
                f"the state has groups of {counts[0]} parameters, but the optimizer has {counts[1]}"
            )
        for saved in saved_groups:
            if missing := self.defaults.keys() - saved.keys():
                raise ValueError(
                    f"the state lacks {sorted(missing)}, so it is not that of {type(self).__name__}"
                )
            self._validate(saved)
        keys = (key for group in saved_groups for key in group["params"])
        states = {
            each: self._parse_state(state_dict["state"].get(key, {}), each)
            for key, each in zip(keys, parameters_of(self), strict=True)
        }
        restore_masters(saved_masters, parameters_of(self))
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            group.update(saved, params=group["params"])
        self.state = {parameter: state for parameter, state in states.items() if state}

    def _parse_state(self, saved: Mapping[str, Any], parameter: Tensor) -> dict[str, Any]:
        """Return one parameter's saved state, checked and copied in the dtype of its moments."""
        state: dict[str, Any] = {"step": int(saved["step"])} if "step" in saved else {}
        for name in self._moments:
            if saved.get(name) is not None:
                state[name] = kernels.copy(stored_array(saved[name], name), _state_dtype(parameter))
                if state[name].shape != parameter.shape:
                    raise ValueError(
                        f"{name} has shape {state[name].shape}, but its parameter has {parameter.shape}"
                    )
        return state
