"""The `Hooks` protocol for Paddle."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.base import core

from amp.frontends import events
from amp.frontends.paddle import installation, tape, tensors, training
from amp.frontends.paddle.frontend import FRONTEND
from amp.frontends.paddle.invocation import has_16_bits
from amp.policy import active
from amp.scripts.hooks import Backward, BeforeStep, Hooks, TopLevel
from amp.scripts.paddle import alone, functions, own_amp
from amp.scripts.paddle.steps import Steps
from amp.scripts.regions import Regions
from amp.support.blocks import Block, Undos
from amp.support.patches import patch


def _hide(undos: Undos) -> None:
    undos.assign(events.observers, ())
    undos.assign(active.current, None)


def _then(method: Callable[..., Any], callback: Callable[..., None]) -> Callable[..., Any]:
    """Return the method, followed by a call of `callback` with its positional arguments."""

    @functools.wraps(method)
    def followed(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        callback(*args)
        return result

    return followed


class PaddleHooks(Hooks):
    frontend = FRONTEND
    tensor, parameter, module, data_parallel = Tensor, nn.Parameter, nn.Layer, paddle.DataParallel
    shared = core.DataType, core.VarDesc.VarType, core.Place, core.CPUPlace
    scalers = writers = ()
    is_traced = staticmethod(lambda: not paddle.in_dynamic_mode())
    alone = staticmethod(alone.alone)
    op_of = staticmethod(functions.op_of)
    written_by = staticmethod(functions.written_by)
    owner_of = staticmethod(tensors.owner_of)

    def __init__(self) -> None:
        self._steps = Steps()

    def install(self, regions: Regions, undos: Undos) -> None:
        own_amp.take_over(regions, undos)
        self._steps.follow_optimizers(undos)

    def follow_children(self, note: Callable[[Any], None], undos: Undos) -> None:
        def note_holder(layer: nn.Layer, *_: Any) -> None:
            if vars(layer).get("_sub_layers"):
                note(layer)

        def note_assignment(layer: nn.Layer, _: str, value: Any) -> None:
            if isinstance(value, nn.Layer):
                note_holder(layer)

        patch(undos, nn.Layer, "__setattr__", _then(nn.Layer.__setattr__, note_assignment))
        for name in ("add_sublayer", "__setstate__"):
            patch(undos, nn.Layer, name, _then(getattr(nn.Layer, name), note_holder))

    def follow_backward(self, backward: Backward, undos: Undos) -> None:
        self._steps.follow_backward(backward, undos)

    def before_steps(self, callback: BeforeStep, undos: Undos) -> None:
        self._steps.before = callback

    def show_functions(self, calls: TopLevel, undos: Undos) -> None:
        functions.show_builtins(calls)

    def prepare_capture(
        self,
        calls: TopLevel,
        on_optimizer: Callable[[Any], None],
        on_step: Callable[[Any], None],
        undos: Undos,
    ) -> None:
        self._steps.on_optimizer, self._steps.after = on_optimizer, on_step
        self._steps.delay_reducers(undos)
        functions.show_the_rest(calls, undos)
        # The front end learns of a weight only when an op inside a region reads it.
        noting = _then(nn.Parameter.__init__, lambda weight, *_: tape.note_leaves([weight]))
        patch(undos, nn.Parameter, "__init__", noting)

    def is_busy(self) -> bool:
        return tape.is_running() or not paddle.in_dynamic_mode() or self.is_in_worker()

    def is_in_worker(self) -> bool:
        return paddle.io.get_worker_info() is not None

    def unseen(self) -> AbstractContextManager[Any]:
        return Block(_hide)

    def is_narrow(self, value: Any) -> bool:
        return has_16_bits([value])

    def widened(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.astype("float32")
        return "float32" if isinstance(value, str) else paddle.float32

    def version_of(self, tensor: Tensor) -> int | None:
        return int(tensor.inplace_version)

    def add_weights(self, module: nn.Layer, weights: dict[str, Any]) -> None:
        module._parameters.update(weights)

    def mark_masters(self, model: nn.Layer, weights: list[Any]) -> None:
        installation.wrap_builtins()
        for each in weights:
            training.mark(each, "master")

    def default_devices(self) -> Callable[[], None]:
        return functools.partial(paddle.set_device, paddle.get_device())


HOOKS: Hooks = PaddleHooks()
