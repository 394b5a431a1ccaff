"""The table of NumPy's functions: how each one runs on an `Array`, and how on a `Tensor`.

A function with no form for arrays runs in NumPy itself. One with no form for tensors is refused on them.
"""

from __future__ import annotations

import enum
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from amp.frontends.numpy import composites, ops, products
from amp.frontends.numpy.array import equivalents
from amp.frontends.numpy.array.equivalents import ALL, FIRST, FIRST_TWO, Equivalent, computed_by_numpy
from amp.policy import vocabulary


class Kind(enum.Enum):
    """What a function does with its operands. One that computes gets fp32, and the others take 16 bits."""

    COMPUTES = enum.auto()
    REARRANGES = enum.auto()  # gives the same values, often as a view, so a weight keeps its key path
    SELECTS = enum.auto()  # picks values for a new array
    INSPECTS = enum.auto()  # describes an array or makes others like it, so every dtype stays
    WRITES = enum.auto()  # writes to an argument, which must therefore not be copied
    SAVES = enum.auto()  # writes a file


class FunctionEntry(NamedTuple):
    """One row of the table. Both forms take NumPy's arguments."""

    kind: Kind = Kind.COMPUTES
    on_arrays: Equivalent | None = None
    on_tensors: Callable[..., Any] | None = None


# By function. A ufunc's methods, such as `reduce`, are under (ufunc, method).
TABLE: dict[Any, FunctionEntry] = {}
UNLISTED = FunctionEntry()


def _add(
    names: str,
    kind: Kind = Kind.COMPUTES,
    *,
    both: Equivalent | None = None,
    arrays: Equivalent | None = None,
    tensors: Callable[..., Any] | None = None,
    arrays_from: Callable[[Any], Equivalent] | None = None,
    tensors_from: Callable[[Any], Callable[..., Any]] | None = None,
) -> None:
    """Add a row for each name. `arrays_from` and `tensors_from` build a form from NumPy's function."""
    if both is not None:
        arrays, tensors = both, both.run
    for name in names.split():
        function = operator.attrgetter(name)(np)
        assert function not in TABLE, f"np.{name} is in the table twice"
        TABLE[function] = FunctionEntry(
            kind,
            arrays_from(function) if arrays_from else arrays,
            tensors_from(function) if tensors_from else tensors,
        )


def _reduction(run: Callable[..., Any], accumulates: bool = True) -> Equivalent:
    return Equivalent(run, FIRST, accumulates=accumulates, needs_axes=True)


def _by_numpy(op: str, count: int, accumulates: bool = False) -> Callable[[Any], Equivalent]:
    return lambda function: computed_by_numpy(op, function, count, accumulates)


def _of_sequence(run: Callable[..., Any]) -> Equivalent:
    return Equivalent(run, ALL, in_sequence=True)


# Reductions.
_add("sum", both=_reduction(composites.with_axis_and_dtype(ops.sum)))
_add("mean", both=_reduction(composites.with_axis_and_dtype(ops.mean)))
_add("prod", both=_reduction(composites.with_axis_and_dtype(ops.prod)))
_add("var", both=_reduction(composites.with_axis_and_ddof(ops.var)))
_add("std", both=_reduction(composites.with_axis_and_ddof(ops.std)))
_add("max amax", both=_reduction(composites.with_axis(ops.max), accumulates=False))
_add("min amin", both=_reduction(composites.with_axis(ops.min), accumulates=False))
_add("argmax argmin all any", tensors_from=lambda f: composites.with_axis(getattr(ops, f.__name__)))
_add("ptp", tensors=composites.with_axis(composites.peak_to_peak))
_add("cumsum", arrays_from=_by_numpy("cumsum", 1, accumulates=True), tensors=composites.cumsum)
_add("cumulative_sum", arrays_from=_by_numpy("cumsum", 1, accumulates=True))
_add("cumprod cumulative_prod", arrays_from=_by_numpy("cumprod", 1, accumulates=True))
_add("linalg.norm", arrays_from=_by_numpy("norm", 1, accumulates=True), tensors=composites.norm)
_add("linalg.vector_norm linalg.matrix_norm", arrays_from=_by_numpy("norm", 1, accumulates=True))
for _ufunc, _method, _function in (
    (np.add, "reduce", np.sum),
    (np.multiply, "reduce", np.prod),
    (np.maximum, "reduce", np.max),
    (np.minimum, "reduce", np.min),
    (np.add, "accumulate", np.cumsum),
    (np.multiply, "accumulate", np.cumprod),
):
    TABLE[_ufunc, _method] = FunctionEntry(on_arrays=equivalents.along_first_axis(TABLE[_function].on_arrays))

# Products.
_add("matmul", both=Equivalent(ops.matmul, ALL))
_add("dot", both=Equivalent(products.dot, FIRST_TWO))
_add("inner", both=Equivalent(products.inner, FIRST_TWO))
_add("vdot", both=Equivalent(products.vdot, FIRST_TWO, accumulates=True))
_add("tensordot", both=Equivalent(products.tensordot, FIRST_TWO, gives_scalars=False))
_add("einsum", arrays=Equivalent(equivalents.einsum, slice(1, None)), tensors=ops.einsum)
_add("outer", arrays_from=_by_numpy("outer", 2), tensors=composites.outer)
_add("linalg.outer", arrays_from=_by_numpy("outer", 2))
_add("cross linalg.cross", arrays_from=_by_numpy("cross", 2))
_add("linalg.matmul", arrays=Equivalent(ops.matmul, FIRST_TWO))
_add("linalg.tensordot", arrays=TABLE[np.tensordot].on_arrays)
_add("linalg.multi_dot", arrays=_of_sequence(products.multi_dot))
_add("vecdot linalg.vecdot", arrays=Equivalent(products.vecdot, FIRST_TWO))
if hasattr(np, "matvec"):  # from NumPy 2.2
    _add("matvec", arrays=Equivalent(products.matvec, ALL))
    _add("vecmat", arrays=Equivalent(products.vecmat, ALL))
TABLE[np.multiply, "outer"] = FunctionEntry(on_arrays=computed_by_numpy("outer", np.multiply.outer, 2))

# Other arithmetic. Ufuncs that have an op of their name need no row: see `ufunc_entry`.
_add("where", arrays=Equivalent(equivalents.where, slice(1, 3), gives_scalars=False), tensors=ops.where)
_add(
    "clip",
    arrays=Equivalent(equivalents.clip, slice(3), in_place=equivalents.in_place_op("clip")),
    tensors=lambda a, a_min=None, a_max=None: ops.clip(a, a_min, a_max),
)
_add("pad", arrays_from=_by_numpy("pad", 1), tensors=composites.pad)
_add("sort append kron diff average trace logaddexp", tensors_from=lambda f: getattr(composites, f.__name__))
_add("sign floor ceil rint trunc", tensors_from=composites.piecewise_constant)
_add("round", tensors=lambda a, decimals=0: composites.piecewise_constant(lambda x: np.round(x, decimals))(a))
_add("exp2", tensors=lambda x: ops.pow(2.0, x))
_add("fabs", tensors=ops.abs)
_add("isfinite isnan isinf signbit bitwise_and bitwise_or", tensors_from=ops.comparison)
_add("logical_and logical_or logical_not logical_xor", tensors_from=ops.comparison)
_add(  # their results are positions, counts or truth values
    "allclose isclose array_equal array_equiv argsort argpartition argwhere nonzero flatnonzero "
    "count_nonzero searchsorted digitize isin isneginf isposinf",
    tensors_from=composites.without_gradient,
)

_rearranging = functools.partial(_add, kind=Kind.REARRANGES)
_rearranging("reshape", tensors=lambda a, shape: ops.reshape(a, shape))
_rearranging("ravel", tensors=lambda a: ops.reshape(a, -1))
_rearranging("squeeze expand_dims atleast_1d atleast_2d atleast_3d", tensors_from=composites.reshaping)
_rearranging("transpose swapaxes moveaxis", tensors_from=composites.permuting)
_rearranging("matrix_transpose", tensors=lambda x: ops.transpose(x, -1, -2))
_rearranging("broadcast_to", tensors=lambda array, shape: ops.expand(array, shape))
_rearranging("flip fliplr flipud rot90 diagonal", tensors_from=composites.selecting)
_rearranging("split array_split", tensors_from=composites.splitting)
_rearranging("hsplit vsplit", tensors_from=lambda f: getattr(composites, f.__name__))
_rearranging("copy", tensors=lambda a: ops.clone(a))
_rearranging("astype", tensors=ops.cast)
_rearranging("rollaxis real dsplit unstack linalg.diagonal linalg.matrix_transpose")
_rearranging("lib.stride_tricks.sliding_window_view")

_selecting = functools.partial(_add, kind=Kind.SELECTS)
_selecting("concatenate", both=_of_sequence(composites.concatenate))
_selecting("stack", both=_of_sequence(lambda arrays, axis=0: ops.stack(arrays, axis)))
_selecting("hstack", arrays=_of_sequence(equivalents.hstack), tensors_from=composites.joining)
_selecting("vstack", arrays=_of_sequence(equivalents.vstack), tensors_from=composites.joining)
_selecting("dstack column_stack", tensors_from=composites.joining)
_selecting("take", tensors=composites.take)
_selecting("take_along_axis", arrays_from=_by_numpy("gather", 1), tensors=composites.take_along_axis)
_selecting("repeat tile roll resize delete diag diagflat tril triu", tensors_from=composites.selecting)
_selecting("positive", tensors=ops.clone)
_selecting("compress extract trim_zeros block conjugate")

_inspecting = functools.partial(_add, kind=Kind.INSPECTS)
_inspecting("shape ndim size", tensors_from=lambda f: lambda a: getattr(a, f.__name__))
_inspecting("empty_like", tensors=lambda a, dtype=None: a._wrap(np.empty(a.shape, dtype or a.dtype)))
_inspecting("zeros_like", tensors=lambda a, dtype=None: composites.full_like(a, 0, dtype))
_inspecting("ones_like", tensors=lambda a, dtype=None: composites.full_like(a, 1, dtype))
_inspecting("full_like", tensors=composites.full_like)
_inspecting(
    "result_type can_cast min_scalar_type common_type iscomplexobj isrealobj imag shares_memory "
    "may_share_memory array2string array_repr array_str broadcast_arrays meshgrid tril_indices_from "
    "triu_indices_from diag_indices_from spacing nextafter"
)

_add("copyto put putmask place put_along_axis fill_diagonal", Kind.WRITES)
_add("save savez savez_compressed", Kind.SAVES)

_IN_PLACE_OPS = ("add", "sub", "mul", "div", "maximum", "minimum")
_SCIPY_NAMES = {"expit": "sigmoid", "log_expit": "logsigmoid"}


def _op_name_of(ufunc: Any) -> str | None:
    """Return the op that a ufunc of NumPy or SciPy is, by name or alias.

    Another library's ufunc has none: its "gelu" may mean anything."""
    spelling = ufunc.__name__
    if not any(getattr(home, spelling, None) is ufunc for home in (np, sys.modules.get("scipy.special"))):
        return None
    if ufunc.nin > 1 and not hasattr(np, spelling):
        return None  # SciPy's `huber` and `kl_div` are not the losses of those names
    return next(iter(vocabulary.lookup(_SCIPY_NAMES.get(spelling, spelling))), None)


@functools.lru_cache(maxsize=512)
def ufunc_entry(ufunc: Any, method: str) -> FunctionEntry:
    """Return the row of a ufunc or of one of its methods, completed by the op of the same name."""
    entry = TABLE.get(ufunc if method == "__call__" else (ufunc, method), UNLISTED)
    if method != "__call__" or entry.on_arrays or (name := _op_name_of(ufunc)) is None:
        return entry
    if name != "compare" and not hasattr(ops, name):
        computed = computed_by_numpy(name, ufunc, ufunc.nin)
        without_keywords = computed._replace(run=lambda *operands: computed.run(*operands))
        return entry._replace(on_arrays=without_keywords)
    op = ops.comparison(ufunc) if name == "compare" else getattr(ops, name)
    in_place = equivalents.in_place_op(name) if name in _IN_PLACE_OPS else None
    return FunctionEntry(entry.kind, Equivalent(op, ALL, in_place=in_place), entry.on_tensors or op)
