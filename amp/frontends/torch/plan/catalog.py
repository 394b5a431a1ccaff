"""What each PyTorch function is, in the terms of the op vocabulary."""

from __future__ import annotations

import enum
import functools
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from amp.frontends.torch import private
from amp.policy import vocabulary


class Role(enum.Enum):
    """What a function does with its operands, which says whether the policy may cast them."""

    COMPUTE = enum.auto()  # the policy chooses its dtype
    IN_PLACE = enum.auto()
    VIEW = enum.auto()
    CAST = enum.auto()  # written by the model
    COMPOSITE = enum.auto()  # Python code, which is opened so that the policy sees the ops inside


@dataclass(frozen=True, slots=True)
class TorchOp:
    """What amp knows of one PyTorch function."""

    name: str  # in the vocabulary, or else PyTorch's own
    spelling: str  # PyTorch's, without underscores around it
    role: Role
    kind: str | None = None
    facts: frozenset[str] = frozenset()  # the lists of kernels.toml that it is on

    @property
    def is_product(self) -> bool:
        """Return True for an op that runs on a matrix unit: a product, a convolution, attention or an RNN."""
        return self.kind in ("matmul", "conv")

    @property
    def computes(self) -> bool:
        """Return True if the op makes new values. One that only picks among its inputs cannot overflow."""
        return self.role is not Role.VIEW and self.kind != "view" and self.name not in _SELECTS


_KERNEL_FACTS = tomllib.loads(Path(__file__).with_name("kernels.toml").read_text("utf-8"))
_SELECTS = vocabulary.having("selects")
# `1 / x` is a reciprocal and a product in PyTorch, and the reciprocal is what needs fp32.
_COMPOSITES = frozenset({"multi_head_attention_forward", "linear_cross_entropy", "__rdiv__", "__rtruediv__"})
_CASTS = frozenset({"to", "type", "type_as", "half", "bfloat16", "float", "double", "cpu", "cuda"})
_OPERATORS = {
    "__getitem__": "getitem",
    "__setitem__": "index_put_",
    "__rsub__": "rsub",
    "__rpow__": "pow",
    "__ipow__": "pow_",
    "__idiv__": "div_",
    "__rmatmul__": "matmul",
    "__floordiv__": "floor_divide",
    "__rfloordiv__": "floor_divide",
    "__rmod__": "remainder",
    "__eq__": "eq",
    "_sparse_mm": "mm",
    "_sparse_addmm": "addmm",
    "_grouped_mm": "grouped_mm",
    "_scaled_mm": "scaled_mm",
    "_scaled_mm_v2": "scaled_mm",
    "_scaled_grouped_mm": "scaled_grouped_mm",
    "_scaled_grouped_mm_v2": "scaled_grouped_mm",
    "_lu_with_info": "lu",
    "_lu_no_infos": "lu",
    "_native_batch_norm_legit": "batch_norm",
    **{f"native_{name}": name for name in ("batch_norm", "group_norm", "layer_norm")},
    **{f"_upsample_{name}2d_aa": "interpolate" for name in ("bilinear", "bicubic")},
    **{f"_{name}_backward_data": "softmax_backward" for name in ("softmax", "log_softmax")},
}
# Strict export hands over Python's own operators.
_PYTHON_OPERATORS = {"truediv": "div", "iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_"}
_PYTHON_OPERATORS |= {
    "setitem": "index_put_",
    **{name: name for name in ("add", "sub", "mul", "pow", "matmul", "getitem")},
}
# These read only a tensor's shape and dtype, or its place in memory or on the tape.
_NOT_OPS = frozenset({"detach", "data", "requires_grad", "resize", "resize_as", "set", "pin_memory", "zero"})
_NOT_OPS |= {"fill", "uniform", "normal", "random", "bernoulli", "exponential", "grad"}
_NOT_OPS |= {"tensor", "full", "arange", "linspace", "logspace", "scalar_tensor", "sparse_coo_tensor"}
# Factories, and backend kernels, which expect mixed dtypes or update statistics in place.
_NOT_OP_PREFIXES = ("_", "new_", "native_", "batch_norm_", "cudnn_", "miopen_", "mkldnn_", "fused_moving_")
# Elsewhere a name means something else: `torch.distributed.scatter` fills the tensor that it is given.
_OP_MODULES = frozenset(
    {"torch", "torch._tensor", "torch.functional", "torch.nn.functional", "torch._ops.aten", "torch._lowrank"}
)
# These copy values unchanged, though their schemas do not show it.
_MOVES = frozenset({"repeat", "tile", "repeat_interleave", "flip", "roll", "tril", "triu", "masked_select"})
_MOVES |= {"isnan", "isinf", "isfinite", "isneginf", "isposinf", "isclose", "argmax", "argmin", "argsort"}
_MOVES |= {"any", "all", "nonzero", "broadcast_tensors", "meshgrid", "to_dense", "to_sparse", "unique"}
_MOVES |= {"logical_and", "logical_or", "logical_not", "logical_xor", "isin", "signbit", "count_nonzero"}
_MOVES |= {"searchsorted", "bucketize", "argwhere", "allclose", "softmax_backward"}
_MOVES |= {"atleast_1d", "atleast_2d", "atleast_3d", "sort", "topk"}


@functools.lru_cache(maxsize=4096)
def describe(function: Callable[..., object]) -> TorchOp | None:
    """Return the op that a function is, or None if it is none.

    Attributes, factories, private functions and other libraries' kernels are not ops."""
    name = getattr(function, "__name__", "").partition(".")[0]
    module = getattr(function, "__module__", None) or "torch"
    if isinstance(function, private.HigherOrderOp):
        if name != "flex_attention":
            return None
    elif module == "_operator":
        name = _PYTHON_OPERATORS.get(name, "_")
    elif module not in _OP_MODULES and not module.startswith("torch._C"):
        return None
    if name in _COMPOSITES:
        return TorchOp(name, name, Role.COMPOSITE)
    if name in _CASTS:
        return TorchOp("cast", name, Role.CAST)
    name = _OPERATORS.get(name, name)
    spelling = name.removesuffix("_").removeprefix("special_")
    if spelling in _NOT_OPS or name.startswith(_NOT_OP_PREFIXES) or name.endswith("_like"):
        return None
    if known := vocabulary.lookup(spelling.removesuffix("_with_indices")):
        op = known[0]
        kind = vocabulary.OPS[known[0]].kind
        role: Role | None = Role.VIEW if kind == "view" else Role.COMPUTE
    else:
        op, kind = spelling, None
        role = Role.VIEW if spelling in _MOVES else _role_by_schema(name.removesuffix("_"), module)
    facts = frozenset(
        fact for fact, globs in _KERNEL_FACTS.items() if any(fnmatchcase(spelling, glob) for glob in globs)
    )
    if "views_in_float32" in facts:
        role = Role.COMPUTE
        facts = facts | {"float32_only"}
    elif known or role is Role.VIEW:
        facts -= {"float32_only"}
    if role is None:
        return None
    return TorchOp(op, spelling, Role.IN_PLACE if name.endswith("_") else role, kind, facts)


def _role_by_schema(name: str, module: str) -> Role | None:
    """Return the role of a function outside the vocabulary, or None if it returns no tensor."""
    schemas = private.schemas_of(f"aten::{name}")
    if not schemas:
        return Role.COMPUTE if module == "torch.nn.functional" else None
    results = [result for schema in schemas for result in schema.returns if "Tensor" in str(result.type)]
    if not results:
        return None
    aliases = any(result.alias_info is not None and not result.alias_info.is_write for result in results)
    return Role.VIEW if aliases else Role.COMPUTE
