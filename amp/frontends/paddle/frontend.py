"""The `Frontend` protocol for Paddle's tensors, layers and optimizers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.base import core
from paddle.distributed.fleet.meta_optimizers import HybridParallelOptimizer

from amp.frontends.events import no_interception
from amp.frontends.paddle import installation, ranks, tape, tensors, training
from amp.frontends.paddle.optimizers import OptimizerView, skip_warm_up
from amp.frontends.protocol import Backup, Frontend, Kind
from amp.frontends.weights import NORM_SUFFIXES
from amp.policy.status import FoundInf
from amp.support.dtypes import FLOAT16, NDArray

_KINDS = (
    (Tensor, Kind.TENSOR),
    (nn.Layer, Kind.MODULE),
    (paddle.optimizer.Optimizer | HybridParallelOptimizer, Kind.OPTIMIZER),
)
_NORM_LAYERS = (
    *(nn.layer.norm._BatchNormBase, nn.BatchNorm, nn.layer.norm._InstanceNormBase),
    *(nn.LayerNorm, nn.GroupNorm),
)


class PaddleFrontend(Frontend):
    name = "paddle"
    attach = staticmethod(installation.attach)
    dtype = staticmethod(tensors.dtype_of)
    location = staticmethod(tensors.location_of)
    locate = staticmethod(tensors.locate)
    to_numpy = staticmethod(no_interception(tensors.to_numpy))
    from_numpy = staticmethod(tensors.from_numpy)
    cast = staticmethod(tensors.cast)
    substitute = staticmethod(tensors.substitute)
    isolate = staticmethod(tensors.isolate)
    set_gradient_aside = staticmethod(tensors.set_gradient_aside)
    all_finite = staticmethod(training.all_finite)
    unscale = staticmethod(training.unscale)
    gradient_buffer = staticmethod(training.gradient_buffer)
    on_gradient = staticmethod(training.on_gradient)
    widen_gradients = staticmethod(training.widen_gradients)
    require_decoratable = staticmethod(training.require_decoratable)
    optimizer_view = staticmethod(OptimizerView)
    skip_warm_up = staticmethod(skip_warm_up)
    leaves_of = staticmethod(tape.leaves_of)
    is_grad_enabled = staticmethod(paddle.is_grad_enabled)
    grad_mode = staticmethod(paddle.set_grad_enabled)
    replica_peers = staticmethod(ranks.replica_peers)
    job_peers = staticmethod(ranks.job_peers)

    def kind_of(self, kind: type) -> Kind | None:
        return next((found for base, found in _KINDS if issubclass(kind, base)), None)

    def stuck_in_float16(self, given: Sequence[Tensor]) -> Iterable[NDArray]:
        return [self.to_numpy(each) for each in given if self.dtype(each) == FLOAT16]

    def backup(self, tensor: Tensor, *, is_large: bool = False) -> Backup | None:
        return tensors.Backup.of(tensor)

    def unwrap(self, module: Any) -> Any:
        while isinstance(module, paddle.DataParallel):
            module = module._layers
        return module

    def container(self, members: Mapping[str, Any]) -> Any:
        container = nn.Layer()
        container._sub_layers.update(members)
        return container

    def named_parameters(self, model: Any) -> list[tuple[str, Any]]:
        return list(self.unwrap(model).named_parameters(remove_duplicate=False))

    def own_parameters(self, module: Any) -> Iterable[Tensor]:
        return [each for each in module._parameters.values() if each is not None]

    def own_buffers(self, module: Any) -> list[Any]:
        """Paddle keeps a norm's running statistics as parameters that need no gradient."""
        statistics = [module._parameters.get(name) for name in ("_mean", "_variance")]
        return [each for each in (*module._buffers.values(), *statistics) if each is not None]

    def is_norm_layer(self, module: Any) -> bool:
        return isinstance(module, _NORM_LAYERS) or type(module).__name__.endswith(NORM_SUFFIXES)

    def decorate(self, models: Sequence[Any], *arguments: Any, **named: Any) -> None:
        installation.wrap_builtins()
        training.decorate(list(map(self.unwrap, models)), *arguments, **named)

    def load_weights(self, model: Any, state: Mapping[str, Any]) -> None:
        training.load_weights(self.unwrap(model), None, state)

    @no_interception
    def scale(self, loss: Tensor, factor: Any, on_backward: Callable[[], FoundInf]) -> Tensor:
        def begin() -> None:
            tape.current_pass().found_infs.append(on_backward())

        ranks.follow_wrappers()
        (installation.wrap_builtins if tensors.is_on_host(loss) else tape.install)()
        scaled = (loss.astype("float32") if tensors.is_low(loss) else loss) * factor
        if not scaled.stop_gradient:
            scaled.register_hook(lambda _: tape.in_hook(begin))
        return scaled

    def random_state(self) -> Any:
        states = (each.__getstate__() for each in paddle.get_rng_state())
        return [[str(each) for each in state[:3]] + [np.array(state[3], np.uint8)] for state in states]

    def set_random_state(self, state: Any) -> None:
        states = [core.GeneratorState.__new__(core.GeneratorState) for _ in state]
        for each, (*numbers, engine) in zip(states, state, strict=True):
            each.__setstate__((*map(int, numbers), engine.tolist()))
        paddle.set_rng_state(states)

    def isolate_module(self, module: Any) -> AbstractContextManager[Any]:
        return module.no_sync() if isinstance(module, paddle.DataParallel) else nullcontext()


FRONTEND: Frontend = PaddleFrontend()
