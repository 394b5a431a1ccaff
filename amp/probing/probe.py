"""Running every measurement on one device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from amp.probing.results import FLOAT_DTYPES, LOW_DTYPES, PRODUCT_KINDS, Measurements, OpResult
from amp.probing.worker import Crash, Worker
from amp.support.extras import require

Progress = Callable[[str, int, int], None]  # what is being measured, how many ops are done, and of how many


def probe(location: str | None, progress: Progress) -> Measurements:
    """Measure the device that PyTorch calls `location`, or by default its accelerator or else the CPU."""
    require("torch", "torch", "amp probe")
    with Worker() as worker:
        try:
            found = Measurements(worker.ask(location))
        except Crash as crash:
            raise ValueError(str(crash)) from None
        progress("numerics", 0, len(found.device.ops))
        _measure_numerics(worker, found)
        dtypes = [dtype for dtype, is_there in found.dtypes.items() if is_there]
        for done, op in enumerate(found.device.ops):
            progress(op, done, len(found.device.ops))
            found.ops[op] = {dtype: _measure_op(worker, found.device.location, dtype, op) for dtype in dtypes}
    return found


def _measure_op(worker: Worker, location: str, dtype: str, op: str) -> OpResult:
    try:
        result: OpResult = worker.ask("ops", "measure", location, dtype, op)
    except Crash as crash:
        result = OpResult("crashed", str(crash))
    if "out of memory" in result.message.lower():  # only some backends have a class for that error
        raise ValueError(
            f"{location} ran out of memory in {op}, which tells nothing of its kernels; free some"
        )
    return result


def _measure_numerics(worker: Worker, found: Measurements) -> None:
    def record(table: dict[str, Any], function: str, dtype: str, *others: str) -> None:
        try:
            table[dtype] = worker.ask("numerics", function, found.device.location, dtype, *others)
        except Crash as crash:
            found.failures[" ".join([function.removesuffix("_of").replace("_", " "), dtype, *others])] = str(
                crash
            )

    for dtype in LOW_DTYPES:
        record(found.dtypes, "has_dtype", dtype)
    dtypes = [dtype for dtype in FLOAT_DTYPES if found.dtypes.get(dtype, dtype == "float32")]
    if len(dtypes) == 1:
        raise ValueError(
            f"{found.device.name} computes in neither fp16 nor bf16, so amp has nothing to cast to"
        )
    overflows: dict[str, Any] = {}
    record(overflows, "overflow_of", dtypes[0])
    found.overflow = overflows.get(dtypes[0])
    for dtype in dtypes:
        record(found.flushes_subnormals, "flushes_subnormals", dtype)
        record(found.finite_check, "finite_check_of", dtype)
        for kind in PRODUCT_KINDS:
            record(found.arithmetic.setdefault(kind, {}), "rounding_of", dtype, kind)
