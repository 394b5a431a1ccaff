"""A Paddle script's backward passes and optimizer steps. Paddle has a hook for neither."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core
from paddle.optimizer import Optimizer

from amp.frontends.events import observers
from amp.frontends.paddle import tape
from amp.frontends.protocol import parameters_of
from amp.scripts.hooks import Backward, BeforeStep
from amp.support.blocks import Undos
from amp.support.patches import patch


class Steps:
    """Stands in both, for those who are set here."""

    def __init__(self) -> None:
        self.before: BeforeStep = lambda *_: None
        self.after: Callable[[Any], None] = lambda _: None
        self.on_optimizer: Callable[[Any], None] = lambda _: None
        self._wrapped: set[type] = set()
        self._stepping: set[int] = set()  # the optimizers that are inside a step, which may call another
        self._reducers: dict[Any, list[Any]] = {}  # with the outputs that each has yet to be shown

    def follow_optimizers(self, undos: Undos) -> None:
        def new(kind: type, *_: Any, **__: Any) -> Any:  # AdamW does not call `Optimizer.__init__`
            for each in set(kind.__mro__) - self._wrapped - {object}:
                self._wrapped.add(each)
                for name in filter(vars(each).__contains__, ("step", "minimize")):
                    patch(undos, each, name, self._around(vars(each)[name]))
            optimizer: Any = object.__new__(kind)
            self.on_optimizer(optimizer)
            return optimizer

        patch(undos, Optimizer, "__new__", staticmethod(new))

    def _around(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def around(*args: Any, **kwargs: Any) -> Any:
            if id(optimizer := args[0]) in self._stepping or not paddle.in_dynamic_mode():
                return step(*args, **kwargs)
            self._stepping.add(id(optimizer))
            try:
                had_gradients = _has_gradients(optimizer)
                changed = self.before(optimizer, args, kwargs)
                # With `use_multi_tensor`, a step with no gradient at all would raise.
                is_skipped = had_gradients and not _has_gradients(optimizer)
                args, kwargs = changed or (args, kwargs)
                result: Any = (None, []) if is_skipped else step(*args, **kwargs)
            finally:
                self._stepping.remove(id(optimizer))
            self.after(optimizer)
            return None if is_skipped and step.__name__ == "step" else result

        return around

    def follow_backward(self, backward: Backward, undos: Undos) -> None:
        tape.install()
        engine: Any = core.eager.run_backward

        def run(outputs: Any, gradients: Any, *args: Any) -> Any:
            if tape.is_running():
                return engine(outputs, gradients, *args)

            def run_on(scaled: Any) -> Any:
                for reducer in list(self._reducers) if not observers.get() else ():
                    reducer.prepare_for_backward(self._reducers.pop(reducer))
                return engine(list(scaled), gradients, *args)

            given = gradients or [None] * len(outputs)
            whole = [
                paddle.ones_like(x) if each is None else each for x, each in zip(outputs, given, strict=True)
            ]
            return backward(outputs, whole, run_on)

        patch(undos, core.eager, "run_backward", run)

    def delay_reducers(self, undos: Undos) -> None:
        """Have `DataParallel` expect gradients only once the script's own pass starts.

        A replay comes before that, and its gradients must not go to the other ranks."""
        forward = paddle.DataParallel.forward

        @functools.wraps(forward)
        def delayed(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
            reduces = wrapper._strategy.nranks > 1 and paddle.is_grad_enabled() and wrapper.grad_need_sync
            with wrapper.no_sync():
                outputs = forward(wrapper, *args, **kwargs)
            if reduces:
                self._reducers[wrapper._reducer] = list(wrapper._find_tensor(outputs))
            return outputs

        patch(undos, paddle.DataParallel, "forward", delayed)


def _has_gradients(optimizer: Any) -> bool:
    return any(each.grad is not None for each in parameters_of(optimizer))
