"""Making every run of a generation follow the text that fp32 generated."""

from __future__ import annotations

import functools
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

from amp.frontends.protocol import frontend_of
from amp.steps.outputs import Outputs, is_float, values_of
from amp.support.dtypes import NDArray


class Steering:
    """Keeps a generation on the path that fp32 took, by handing it fp32's logits at each step.

    Left alone, one near tie would change every later token, and no later op could be compared."""

    def __init__(self, path: Sequence[NDArray]) -> None:
        self.results: Outputs = []  # the model's own, call by call
        self._path, self._depth = path, 0

    def attach(self, model: Any) -> None:
        """Wrap `forward` of the model, and of its parts that generate. The sandbox undoes it."""
        for module in model.modules():
            if module is model or hasattr(type(module), "generate"):
                vars(module)["forward"] = self._around(module.forward)

    def _around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)  # generate() reads its signature
        def steered(*args: Any, **kwargs: Any) -> Any:
            self._depth += 1
            try:
                result = forward(*args, **kwargs)
            finally:
                self._depth -= 1
            return result if self._depth else self._steer(result)

        return steered

    def _steer(self, result: Any, name: str = "of each call") -> Any:
        """Record the logits in a result, and return it with those of fp32 in their place."""
        if isinstance(result, MutableMapping) and is_float(result.get("logits")):
            result["logits"] = self._steer(result["logits"], "logits")
        elif type(result) in (list, tuple) and result and is_float(result[0]):
            return type(result)([self._steer(result[0]), *result[1:]])
        elif is_float(result) and (own := values_of(result)) is not None:
            step = len(self.results)
            self.results.append((name, own))
            if step < len(self._path) and self._path[step].shape == own.shape:
                return frontend_of(result).from_numpy(self._path[step].copy(), result)
        return result
