"""Layers without weights: activations, dropout, pooling and losses."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from amp.frontends.numpy import ops
from amp.frontends.numpy.ops.pointwise import require_probability
from amp.nn.module import Module


class _FunctionLayer(Module):
    """A function as a layer. The constructor takes the function's arguments after its inputs."""

    _function: Callable[..., Any]
    __signature__: inspect.Signature

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, inputs: int = 1) -> None:
        if function is not None:
            cls._function = staticmethod(function)
            cls.__signature__ = inspect.Signature(
                list(inspect.signature(function).parameters.values())[inputs:]
            )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        settings = self.__signature__.bind(*args, **kwargs)
        settings.apply_defaults()
        vars(self).update(settings.arguments)

    def forward(self, *inputs: Any) -> Any:
        return self._function(
            *inputs, **{name: getattr(self, name) for name in self.__signature__.parameters}
        )


class Identity(Module):
    """Returns its input."""

    def __init__(self, *_: Any, **__: Any) -> None:
        """Ignore any arguments, so that this class can stand in for another layer's."""

    def forward(self, x: Any) -> Any:
        return x


class Dropout(Module):
    """In training mode, zeroes each element with probability `p`, and divides the others by `1 - p`."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = require_probability(p)

    def forward(self, x: Any) -> Any:
        return ops.dropout(x, self.p, self.training)


# `inplace` is accepted as in PyTorch, and changes nothing: the input's buffer is reused once it is dead.
class ReLU(_FunctionLayer, function=lambda x, inplace=False: ops.relu(x)):
    """`amp.nn.functional.relu` as a layer."""


class SiLU(_FunctionLayer, function=lambda x, inplace=False: ops.silu(x)):
    """`amp.nn.functional.silu` as a layer."""


class LeakyReLU(
    _FunctionLayer, function=lambda x, negative_slope=0.01, inplace=False: ops.leaky_relu(x, negative_slope)
):
    """`amp.nn.functional.leaky_relu` as a layer."""


class Flatten(_FunctionLayer, function=lambda x, start_dim=1, end_dim=-1: ops.flatten(x, start_dim, end_dim)):
    """Merges the axes from `start_dim` to `end_dim`: by default all but the batch's."""


class GELU(_FunctionLayer, function=ops.gelu):
    """`amp.nn.functional.gelu` as a layer."""


class Sigmoid(_FunctionLayer, function=ops.sigmoid):
    """`amp.nn.functional.sigmoid` as a layer."""


class Tanh(_FunctionLayer, function=ops.tanh):
    """`amp.nn.functional.tanh` as a layer."""


class Softplus(_FunctionLayer, function=ops.softplus):
    """`amp.nn.functional.softplus` as a layer."""


class Softmax(_FunctionLayer, function=ops.softmax):
    """`amp.nn.functional.softmax` as a layer."""


class LogSoftmax(_FunctionLayer, function=ops.log_softmax):
    """`amp.nn.functional.log_softmax` as a layer."""


class MaxPool2d(_FunctionLayer, function=ops.max_pool2d):
    """`amp.nn.functional.max_pool2d` as a layer."""


class AvgPool2d(_FunctionLayer, function=ops.avg_pool2d):
    """`amp.nn.functional.avg_pool2d` as a layer."""


class AdaptiveAvgPool2d(_FunctionLayer, function=ops.adaptive_avg_pool2d):
    """`amp.nn.functional.adaptive_avg_pool2d` as a layer."""


class AdaptiveMaxPool2d(_FunctionLayer, function=ops.adaptive_max_pool2d):
    """`amp.nn.functional.adaptive_max_pool2d` as a layer."""


class Upsample(_FunctionLayer, function=ops.interpolate):
    """`amp.nn.functional.interpolate` as a layer."""


class CrossEntropyLoss(_FunctionLayer, function=ops.cross_entropy, inputs=2):
    """`amp.nn.functional.cross_entropy` as a layer."""


class NLLLoss(_FunctionLayer, function=ops.nll_loss, inputs=2):
    """`amp.nn.functional.nll_loss` as a layer."""


class MSELoss(_FunctionLayer, function=ops.mse_loss, inputs=2):
    """`amp.nn.functional.mse_loss` as a layer."""


class L1Loss(_FunctionLayer, function=ops.l1_loss, inputs=2):
    """`amp.nn.functional.l1_loss` as a layer."""


class SmoothL1Loss(_FunctionLayer, function=ops.smooth_l1_loss, inputs=2):
    """`amp.nn.functional.smooth_l1_loss` as a layer."""


class KLDivLoss(_FunctionLayer, function=ops.kl_div, inputs=2):
    """`amp.nn.functional.kl_div` as a layer."""


class BCELoss(_FunctionLayer, function=ops.binary_cross_entropy, inputs=2):
    """`amp.nn.functional.binary_cross_entropy` as a layer."""


class BCEWithLogitsLoss(_FunctionLayer, function=ops.binary_cross_entropy_with_logits, inputs=2):
    """`amp.nn.functional.binary_cross_entropy_with_logits` as a layer."""
