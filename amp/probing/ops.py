"""Measuring one op in 16 bits: its kernels, what PyTorch's autocast does with it, its error and its speed."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from amp.casting.context import auto_cast
from amp.frontends.torch import private
from amp.frontends.torch.tensors import LOW, tensors_in
from amp.policy.policy import Policy
from amp.probing.cases import CASES, FEWEST_ROWS, Case, Operands
from amp.probing.numerics import REFUSALS
from amp.probing.results import OpResult
from amp.support.messages import first_line

# Operands grow until a call takes so long that launching it is no longer most of the time.
_ENOUGH_SECONDS, _MOST_ROWS = 0.002, 1 << 16
_HEAD_START = 1 << 24  # cycles, or about 8 ms, in which the host queues a whole call
_LONGEST_MESSAGE = 200
_MOST_ROUNDS, _ALIKE = 5, 0.02  # two rounds are enough if they are so close


def _leaves(operands: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x for x in operands]


def _forward(case: Case, operands: Sequence[Tensor]) -> Tensor:
    return tensors_in(case.function(*operands))[0]


def _backward(result: Tensor, operands: Sequence[Tensor], seed: Tensor) -> list[Tensor]:
    wanted = [each for each in operands if each.requires_grad]
    return [x for x in torch.autograd.grad(result, wanted, seed, allow_unused=True) if x is not None]


def _seed(result: Tensor) -> Tensor:
    """Return a gradient for the result that varies, since that of a softmax vanishes under a constant."""
    values = torch.rand(result.shape, generator=torch.Generator().manual_seed(1)) + 0.5
    return values.to(result.dtype).to(result.device)


def _error(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    pairs = [[x.detach().cpu().double() for x in pair] for pair in zip(found, exact, strict=True)]
    return max(float((ours - theirs).norm() / theirs.norm().clamp(min=1e-300)) for ours, theirs in pairs)


def measure(device: torch.device, dtype: torch.dtype, op: str) -> OpResult:
    """Return all that there is to say of an op in a 16-bit dtype."""
    case = CASES[op]
    operands = Operands(device, FEWEST_ROWS).of(case)
    try:
        exact = _forward(case, wide := _leaves(operands, torch.float32))
    except REFUSALS as error:
        return OpResult("not in fp32", first_line(error, _LONGEST_MESSAGE))
    try:
        result = _forward(case, narrow := _leaves(operands, dtype))
        errors = [
            _error([result], [each]) for each in (exact, _forward(case, _leaves(narrow, torch.float32)))
        ]
    except REFUSALS as error:
        return OpResult(
            "none", first_line(error, _LONGEST_MESSAGE), _autocast(case, operands, dtype, has_kernel=False)
        )
    found = OpResult("both", "", _autocast(case, operands, dtype, has_kernel=True), *errors)
    try:
        exact_gradients = _backward(exact, wide, _seed(exact))
    except REFUSALS as error:
        return replace(found, kernels="no backward in fp32", message=first_line(error, _LONGEST_MESSAGE))
    try:
        gradient_error = _error(_backward(result, narrow, _seed(result)), exact_gradients)
    except REFUSALS as error:
        return replace(found, kernels="forward only", message=first_line(error, _LONGEST_MESSAGE))
    return replace(found, gradient_error=gradient_error, speed=_speed(device, dtype, op))


def _autocast(case: Case, operands: Sequence[Tensor], dtype: torch.dtype, *, has_kernel: bool) -> Any:
    """Return what `torch.autocast` does with the op, by what it gives for fp32 and for 16-bit operands.

    Where the kernel is missing, an error shows that the op was to run in 16 bits."""

    def dtype_from(given: torch.dtype) -> torch.dtype | None:
        with suppress(*REFUSALS), torch.autocast(operands[0].device.type, dtype):
            return _forward(case, _leaves(operands, given)).dtype
        return None if has_kernel else dtype

    try:
        torch.autocast(operands[0].device.type, dtype)
    except REFUSALS:  # the backend has none
        return None
    from_wide, from_narrow = dtype_from(torch.float32), dtype_from(dtype)
    if from_wide is None:
        return "refuses"
    return "lowers" if from_wide in LOW else "widens" if from_narrow is torch.float32 else "follows"


def _seconds(device: torch.device, function: Callable[[], object], *, by_host: bool = False) -> float:
    """Return how long a call takes, by the device's own clock if it has one.

    A device that can be kept busy starts late, so that it never waits for the host between two kernels."""
    backend = torch.get_device_module(device)
    backend.synchronize()
    if by_host or device.type == "cpu" or not hasattr(backend, "Event"):
        before = time.perf_counter()
        function()
        backend.synchronize()
        return time.perf_counter() - before
    start, end = (backend.Event(enable_timing=True) for _ in range(2))
    if (keep_busy := private.busy_loop_of(backend)) is not None:
        keep_busy(_HEAD_START)
    start.record()
    function()
    end.record()
    backend.synchronize()
    return float(start.elapsed_time(end)) / 1000


def _both_passes(
    case: Case, leaves: list[Tensor], block: AbstractContextManager[Any]
) -> Callable[[], object]:
    """Return a function, which has run once, that runs the op in a block and then its backward."""
    with block:
        seed = torch.ones_like(_forward(case, leaves))

    def run() -> object:
        with block:
            result = _forward(case, leaves)
        return _backward(result, leaves, seed)

    run()
    return run


@functools.lru_cache(maxsize=1)
def _large_operands(device: torch.device, op: str) -> list[Tensor]:
    case, rows = CASES[op], FEWEST_ROWS
    by_host = private.busy_loop_of(torch.get_device_module(device)) is None
    while True:
        leaves = _leaves(Operands(device, rows).of(case), torch.float32)
        seconds = _seconds(device, _both_passes(case, leaves, nullcontext()), by_host=by_host)
        if seconds >= _ENOUGH_SECONDS or rows >= _MOST_ROWS:
            return leaves
        rows *= 2


def _speed(device: torch.device, dtype: torch.dtype, op: str) -> float | None:
    """Return the op's speed on amp's white list over that on the black one, or None if that fails."""
    try:
        leaves = _large_operands(device, op)
        policies = Policy("cpu", dtype, custom_white_list=[op]), Policy("cpu", dtype, custom_black_list=[op])
        white, black = (_both_passes(CASES[op], leaves, auto_cast(policy=each)) for each in policies)
        speeds: list[float] = []
        while len(speeds) < _MOST_ROUNDS and not (len(speeds) == 2 and math.isclose(*speeds, rel_tol=_ALIKE)):
            speeds.append(_seconds(device, black) / _seconds(device, white))
        return statistics.median(speeds)
    except REFUSALS:  # as for lack of memory
        return None
