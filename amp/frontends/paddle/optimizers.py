"""The state of Paddle's optimizers: in the layout that amp reads, and from checkpoints with masters."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from paddle import Tensor
from paddle.optimizer.lr import LRScheduler

from amp.frontends.masters import restore_masters
from amp.frontends.paddle import tensors
from amp.frontends.protocol import parameters_of

_OF_MASTER = re.compile(r"_fp32_master_\d+")  # in the names of a master's moments
_BY_DTYPE = "FP32_DenseTensor"  # a key of the tables in which `use_multi_tensor` lists the state


def taking_masters(load: Callable[..., None]) -> Callable[..., None]:
    """Wrap `set_state_dict`, so that a checkpoint of Paddle's own O2 gives its masters to fp32 parameters."""

    @functools.wraps(load)
    def set_state_dict(optimizer: Any, state_dict: Mapping[str, Any]) -> None:
        stored, parameters = state_dict.get("master_weights", {}), parameters_of(optimizer)
        wide = {at: each.name for at, each in enumerate(parameters) if not tensors.is_low(each)}
        if masters := {position: stored[name] for position, name in wide.items() if name in stored}:
            restore_masters(masters, parameters)
            state_dict = {_OF_MASTER.sub("", key): value for key, value in state_dict.items()}
            del state_dict["master_weights"]
        load(optimizer, state_dict)

    return set_state_dict


def skip_warm_up(optimizer: Any) -> None:
    scheduler = optimizer._learning_rate
    if isinstance(scheduler, LRScheduler) and not (optimizer._accumulators and scheduler.last_lr):
        scheduler.last_lr = max(
            getattr(scheduler, key, 0.0) for key in ("last_lr", "base_lr", "end_lr", "max_lr")
        )


class OptimizerView:
    """Its state goes by position. Paddle's own goes by names, which depend on what the process has made."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = getattr(optimizer, "_inner_opt", optimizer)  # inside one of fleet's
        groups = self._optimizer._param_groups or []
        self.param_groups = groups if groups and isinstance(groups[0], dict) else [{"params": groups}]
        self._parameters = [each for group in self.param_groups for each in group["params"]]

    @property
    def state(self) -> dict[int, dict[str, Tensor]]:
        tables = self._optimizer._accumulators.items()
        found = ({key: by[each.name] for key, by in tables if each.name in by} for each in self._parameters)
        return {position: each for position, each in enumerate(found) if each}

    def state_dict(self) -> dict[str, Any]:
        rate = self._optimizer._learning_rate
        group = {
            "params": list(range(len(self._parameters))),
            "optimizer": type(self._optimizer).__name__,
            "learning_rate": rate.state_dict() if isinstance(rate, LRScheduler) else rate,
        }
        # What `set_state_dict` has loaded waits by name for the next step.
        return {"state": self.state, "param_groups": [group], "pending": self._optimizer._accumulators_holder}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        optimizer, group = self._optimizer, saved["param_groups"][0]
        if group.get("optimizer") != type(optimizer).__name__:
            raise ValueError(f"the state is not that of Paddle's {type(optimizer).__name__}")
        rate, scheduler = group["learning_rate"], optimizer._learning_rate
        if isinstance(rate, Mapping) != isinstance(scheduler, LRScheduler):
            raise ValueError("only one of the two optimizers has a scheduler for its learning rate")
        loaded: dict[str, dict[str, Tensor]] = {}
        for position, state in saved["state"].items():
            parameter = self._parameters[position]
            for key, values in state.items():
                if values.size != 1 and values.shape != parameter.shape:
                    raise ValueError(f"{key} of parameter {position} has shape {tuple(values.shape)}")
                copy = tensors.from_numpy(tensors.to_numpy(values).copy(), parameter)
                copy.name, copy.persistable = f"{parameter.name}_{key}_0", True
                loaded.setdefault(key, {})[parameter.name] = copy
        (scheduler.set_state_dict if isinstance(rate, Mapping) else optimizer.set_lr)(rate)
        optimizer._accumulators.clear()
        optimizer._accumulators.update(loaded)
        optimizer._accumulators_holder = dict(saved["pending"])
        optimizer._already_create_accumulator.clear()
        for name, value in vars(optimizer).items():
            if isinstance(value, dict) and _BY_DTYPE in value:
                fresh = optimizer._create_multi_tensor_dict()
                vars(optimizer)[name] = {key: value[key] and lists for key, lists in fresh.items()}
