"""One small call of each op that a list can name, in PyTorch's spelling."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FEWEST_ROWS = 64
_WIDTH = 512


class Case(NamedTuple):
    """A function, and the kinds of its operands: the names of `Operands`' methods, between spaces."""

    function: Callable[..., Any]
    operands: str = "matrix"


class Operands:
    """Seeded fp32 operands. Most hold `rows` times 512 values, and all suit the range of fp16."""

    def __init__(self, device: torch.device, rows: int) -> None:
        self._device, self._rows = device, rows
        self._generator = torch.Generator().manual_seed(0)

    def of(self, case: Case) -> list[Tensor]:
        return [getattr(self, kind)() for kind in case.operands.split()]

    def _uniform(self, low: float, high: float, *shape: int, grows: bool = False) -> Tensor:
        """Return random values. If they grow with the rows, the device repeats them, which is quicker."""
        values = (low + (high - low) * torch.rand(shape, generator=self._generator)).to(self._device)
        return torch.cat([values] * (self._rows // FEWEST_ROWS)) if grows else values

    def _batch(self, *shape: int) -> Tensor:
        return self._uniform(-1, 1, *shape, grows=True)

    def matrix(self) -> Tensor:
        return self._batch(FEWEST_ROWS, _WIDTH)

    def positive(self) -> Tensor:
        return self._uniform(0.1, 0.9, FEWEST_ROWS, _WIDTH, grows=True)

    def near_one(self) -> Tensor:
        return self._uniform(0.9, 1.1, FEWEST_ROWS * _WIDTH // 16, 16, grows=True)

    def vector(self) -> Tensor:
        return self.matrix().flatten() / 16

    def column(self) -> Tensor:
        return self._batch(FEWEST_ROWS)

    def narrow(self) -> Tensor:
        return self._batch(FEWEST_ROWS, 32)

    def signals(self) -> Tensor:
        return self._batch(2, 64, 256)

    def images(self) -> Tensor:
        return self._batch(2, 64, 16, 16)

    def volumes(self) -> Tensor:
        return self._batch(2, 64, 4, 8, 8)

    def heads(self) -> Tensor:
        return self._batch(1, 4, 128, 64)

    def sequences(self) -> Tensor:
        return self._batch(16, 8, 256)

    def triples(self) -> Tensor:
        return self._batch(FEWEST_ROWS * 128, 3)

    def grid(self) -> Tensor:
        return self._batch(2, 16, 16, 2)

    def points(self) -> Tensor:
        return self._uniform(-1, 1, 64, 32)

    def gain(self) -> Tensor:
        return self._uniform(0.5, 1.5, _WIDTH)

    def channel_gain(self) -> Tensor:
        return self._uniform(0.5, 1.5, 64)

    def _weight(self, *shape: int) -> Tensor:
        return self._uniform(-0.1, 0.1, *shape)

    weight = functools.partialmethod(_weight, _WIDTH, _WIDTH)
    filters1d = functools.partialmethod(_weight, 64, 64, 3)
    filters2d = functools.partialmethod(_weight, 64, 64, 3, 3)
    filters3d = functools.partialmethod(_weight, 64, 64, 1, 3, 3)
    gates = functools.partialmethod(_weight, 4 * 256, 256)
    forms = functools.partialmethod(_weight, 4, 32, 32)

    def state(self) -> Tensor:
        return self._batch(16, 256)[None]

    def labels(self) -> Tensor:
        return self._uniform(0, _WIDTH - 1, FEWEST_ROWS, grows=True).long()

    def several_labels(self) -> Tensor:
        return torch.where(torch.arange(32, device=self._device) < 4, self.narrow().abs().mul(31).long(), -1)

    def places(self) -> Tensor:
        return torch.arange(_WIDTH, device=self._device).flip(0).expand(self._rows, -1)

    def row_numbers(self) -> Tensor:
        return torch.arange(self._rows, device=self._device)

    def mask(self) -> Tensor:
        return self.matrix() > 0

    def signs(self) -> Tensor:
        return self.column().sign().detach()

    def frames(self) -> Tensor:
        return self._batch(FEWEST_ROWS, 16, 32).log_softmax(-1).transpose(0, 1).contiguous()

    def words(self) -> Tensor:
        return self._uniform(1, 31, FEWEST_ROWS, 4, grows=True).long()


def _lstm(x: Tensor, hidden: Tensor, cell: Tensor, *weights: Tensor) -> Tensor:
    return torch.lstm(x, (hidden, cell), weights, False, 1, 0.0, True, False, True)[0]


def _ctc(frames: Tensor, words: Tensor) -> Tensor:
    lengths = [torch.full([len(words)], each) for each in (len(frames), words.shape[1])]
    return F.ctc_loss(frames, words, lengths[0], lengths[1])


def _named(owner: Any, names: str, operands: str = "matrix", **options: Any) -> dict[str, Case]:
    """Return a case for each op that PyTorch spells as the vocabulary does."""
    return {
        name: Case(functools.partial(getattr(owner, name), **options), operands) for name in names.split()
    }


def _unreduced(function: Callable[..., Tensor], operands: str) -> Case:
    """Return the case of a loss whose target is the last operand, and takes no gradient."""
    return Case(lambda *given: function(*given[:-1], given[-1].detach(), reduction="none"), operands)


CASES: dict[str, Case] = {
    "matmul": Case(torch.matmul, "matrix weight"),
    "linear": Case(F.linear, "matrix weight gain"),
    "einsum": Case(functools.partial(torch.einsum, "ij,jk->ik"), "matrix weight"),
    "tensordot": Case(functools.partial(torch.tensordot, dims=1), "matrix weight"),
    "dot": Case(torch.dot, "vector vector"),
    "outer": Case(torch.outer, "column gain"),
    "bilinear": Case(F.bilinear, "narrow narrow forms"),
    **_named(F, "conv1d", "signals filters1d", padding=1),
    **_named(F, "conv2d", "images filters2d", padding=1),
    **_named(F, "conv3d", "volumes filters3d", padding=(0, 1, 1)),
    "conv_transpose": Case(functools.partial(F.conv_transpose2d, padding=1), "images filters2d"),
    "attention": Case(F.scaled_dot_product_attention, "heads heads heads"),
    "rnn": Case(_lstm, "sequences state state gates gates"),
    **_named(torch, "square exp expm1 sin cos tan tanh sinh cosh erf sigmoid neg abs"),
    **_named(F, "relu leaky_relu gelu silu softplus tanhshrink logsigmoid"),
    **_named(torch, "sqrt rsqrt reciprocal log log1p log2 log10 acos asin atanh erfinv", "positive"),
    **_named(torch, "add sub mul div maximum minimum atan2", "matrix positive"),
    **_named(torch, "addcmul addcdiv", "matrix matrix positive"),
    **_named(torch, "pow", "positive", exponent=2.5),
    **_named(F, "softmax log_softmax softmin normalize", dim=-1),
    **_named(torch, "logsumexp sum mean var std cumsum max min", dim=-1),
    **_named(torch, "prod cumprod", "near_one", dim=-1),
    "norm": Case(functools.partial(torch.linalg.vector_norm, dim=-1)),
    **_named(torch, "renorm", p=2, dim=0, maxnorm=1.0),
    **_named(torch, "dist cosine_similarity", "matrix matrix"),
    **_named(torch, "cdist", "narrow points", p=1.0),
    **_named(torch, "pdist", "points"),
    "cross": Case(torch.linalg.cross, "triples triples"),
    **_named(F, "prelu", "images channel_gain"),
    "layer_norm": Case(lambda x, *affine: F.layer_norm(x, x.shape[-1:], *affine), "matrix gain gain"),
    "rms_norm": Case(lambda x, gain: F.rms_norm(x, x.shape[-1:], gain, 1e-6), "matrix gain"),
    "group_norm": Case(lambda x, *affine: F.group_norm(x, 8, *affine), "images channel_gain channel_gain"),
    "batch_norm": Case(
        lambda x, gain: F.batch_norm(x, None, None, gain, training=True), "images channel_gain"
    ),
    **_named(F, "instance_norm", "images"),
    **_named(F, "max_pool2d avg_pool2d", "images", kernel_size=2),
    **_named(F, "adaptive_avg_pool2d adaptive_max_pool2d", "images", output_size=5),
    **_named(F, "interpolate", "images", scale_factor=2.0, mode="bilinear"),
    **_named(F, "grid_sample", "images grid", align_corners=False),
    **_named(F, "pad", "images", pad=(1, 1)),
    **_named(F, "dropout", p=1e-12),  # its kernel runs, and the masks cannot differ
    **_named(torch, "clip", min=-0.5, max=0.5),
    **_named(torch, "where", "mask matrix matrix"),
    **_named(torch, "masked_fill", "matrix mask", value=0.0),
    "concat": Case(lambda *parts: torch.cat(parts), "matrix matrix"),
    "stack": Case(lambda *parts: torch.stack(parts), "matrix matrix"),
    **_named(F, "embedding", "labels weight"),
    "gather": Case(lambda x, places: torch.gather(x, 1, places), "matrix places"),
    "scatter": Case(lambda x, *rest: torch.scatter(x, 1, *rest), "matrix places matrix"),
    "scatter_add": Case(lambda x, *rest: torch.scatter_add(x, 1, *rest), "matrix places matrix"),
    "index_put": Case(
        lambda x, rows, values: torch.index_put(x, (rows,), values), "matrix row_numbers matrix"
    ),
    **{name: _unreduced(getattr(F, name), "matrix labels") for name in ("cross_entropy", "nll_loss")},
    "multi_margin_loss": _unreduced(F.multi_margin_loss, "matrix labels"),
    "multilabel_margin_loss": _unreduced(F.multilabel_margin_loss, "narrow several_labels"),
    "bce": _unreduced(F.binary_cross_entropy, "positive positive"),
    "bce_with_logits": _unreduced(F.binary_cross_entropy_with_logits, "matrix positive"),
    "smooth_l1": _unreduced(F.smooth_l1_loss, "matrix positive"),
    **{
        name: _unreduced(getattr(F, name), "matrix positive")
        for name in ("mse_loss", "l1_loss", "kl_div", "poisson_nll_loss")
    },
    **{
        name: _unreduced(getattr(F, name), "column signs")
        for name in ("hinge_embedding_loss", "soft_margin_loss")
    },
    "margin_ranking_loss": _unreduced(F.margin_ranking_loss, "column column signs"),
    "cosine_embedding_loss": _unreduced(F.cosine_embedding_loss, "matrix matrix signs"),
    "triplet_margin_loss": _unreduced(F.triplet_margin_loss, "matrix matrix matrix"),
    "ctc_loss": Case(_ctc, "frames words"),
}
