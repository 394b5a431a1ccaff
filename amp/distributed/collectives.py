"""Collective operations on arrays, numbers and the tensors of any front end."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import numpy as np

from amp import kernels
from amp.distributed.engine import SUMMABLE
from amp.distributed.world import Group, gather_arrays, get_group
from amp.frontends.protocol import frontend_of
from amp.policy.documents import choice
from amp.support.dtypes import FLOAT32, FLOATS, LOW, NDArray

_CALL_BYTES = 256


class ReduceOp(enum.StrEnum):
    """How a collective combines the ranks' values."""

    SUM = "sum"
    AVG = "avg"
    MAX = "max"
    MIN = "min"
    PROD = "prod"


_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.generic)


def _values(value: Any) -> NDArray:
    """Return a number, an array or a tensor as a NumPy array that can be sent."""
    plain = _is_number(value) or isinstance(value, np.ndarray)
    array = np.asarray(value) if plain else frontend_of(value).to_numpy(value)
    if array.dtype.kind not in "biufc" and array.dtype not in FLOATS:
        raise TypeError(f"only numbers travel between ranks, not dtype {array.dtype}")
    return array


def _require_same_call(call: str, group: Group) -> None:
    """Raise unless every rank is making this call.

    Gloo aborts the process when sizes differ, and both engines would mix up unlike dtypes in silence."""
    own = np.frombuffer(call.encode()[:_CALL_BYTES].ljust(_CALL_BYTES), np.uint8)
    calls = [row.tobytes().decode(errors="replace").strip() for row in gather_arrays(own, group)]
    for rank, theirs in zip(group.ranks, calls, strict=True):
        if theirs != calls[0]:
            raise ValueError(
                f"rank {group.ranks[0]} calls {calls[0]}, but rank {rank} calls {theirs}; "
                "every rank must make the same calls in the same order"
            )


def _in_place(value: Any, call: str, group: Group, change: Callable[[NDArray], object]) -> Any:
    """Run the collective `change` on the value's elements, as a flat array, and write the result back."""
    array = _values(value)
    if not array.flags.writeable:
        raise ValueError("the result is written in place, and this array is read-only; pass a copy")
    _require_same_call(f"{call} on {array.dtype} of shape {array.shape}", group)
    # An engine takes a strided view for contiguous memory, and would overwrite its neighbours.
    dense = np.require(array, array.dtype.newbyteorder("="), ["C", "A"])
    if dense.size:
        change(dense.reshape(-1))
    if _is_number(value):
        return dense[()] if isinstance(value, np.generic) else dense.item()
    if not isinstance(value, np.ndarray):
        frontend = frontend_of(value)
        with frontend.grad_mode(False):  # through the tensor: it may be on a device, or kept for backward
            value.copy_(frontend.from_numpy(dense))
    elif not np.may_share_memory(dense, array):
        array[...] = dense
    return value


def all_reduce(value: Any, op: str = ReduceOp.SUM, group: Group | None = None) -> Any:
    """Combine the ranks' values in place, and return the result. An inf or NaN on any rank reaches all."""
    team = group or get_group()
    name = choice("reduction", op, [each.value for each in ReduceOp])
    if name == "avg" and (dtype := _values(value).dtype) not in FLOATS:
        raise TypeError(f"an average does not fit in {dtype}; convert to a float first")

    def reduce(flat: NDArray) -> None:
        if name == "avg":  # first, as an fp16 sum can overflow where the mean does not
            kernels.elementwise("div", flat.dtype, flat, float(team.world_size), out=flat)
        if name in ("sum", "avg") and flat.dtype in SUMMABLE:
            team.engine.start_sum(flat)()
        else:  # the engines' own max and min can lose a NaN
            rows = gather_arrays(flat, team)
            with np.errstate(all="ignore"):
                flat[...] = _UFUNCS[name].reduce(rows.astype(FLOAT32) if flat.dtype in LOW else rows)

    return _in_place(value, f"all_reduce({name})", team, reduce)


def broadcast(value: Any, src: int = 0, group: Group | None = None) -> Any:
    """Overwrite the value with that of `src`, a rank of the whole job, and return it."""
    team = group or get_group()
    if src not in team.ranks:
        raise ValueError(f"src must be one of the ranks {list(team.ranks)}, not {src!r}")
    source = team.ranks.index(src)
    return _in_place(
        value, f"broadcast({src})", team, lambda flat: team.engine.broadcast(flat.view(np.uint8), source)
    )


def all_gather(value: Any, tensor: Any = None, group: Group | None = None) -> list[Any]:
    """Return a list of every rank's value. Paddle's and PyTorch's `all_gather(a_list, tensor)` fills one."""
    if isinstance(tensor, Group):
        tensor, group = None, tensor
    gathered, own = ([], value) if tensor is None else (value, tensor)
    if not isinstance(gathered, list):
        raise TypeError("call all_gather(value), or all_gather(a_list, value) to fill a list")
    team = group or get_group()
    array = _values(own)
    _require_same_call(f"all_gather on {array.dtype} of shape {array.shape}", team)
    rows = gather_arrays(array, team)
    if _is_number(own):
        gathered[:] = rows.tolist()
    elif isinstance(own, np.ndarray):
        gathered[:] = [rows[position, ...] for position in range(len(rows))]
    else:
        tensors = [frontend_of(own).from_numpy(rows[position, ...]) for position in range(len(rows))]
        on_host = str(getattr(own, "device", "cpu")) == "cpu"
        gathered[:] = tensors if on_host else [each.to(own.device) for each in tensors]
    return gathered


def barrier(group: Group | None = None) -> None:
    """Wait until every rank has come here."""
    _require_same_call("barrier", group or get_group())
