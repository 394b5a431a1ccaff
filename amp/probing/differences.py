"""Where a profile disagrees with what was measured, and what a profile for that device should say."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes

from amp.policy.profile_files import UNKNOWN_DEVICE, Profile
from amp.policy.vocabulary import OPS
from amp.probing.results import Measurements, OpResult, short_name
from amp.support.dtypes import as_dtype

_MOST_ROUNDINGS = 8  # of error in one kernel, in units of its dtype's spacing at 1
_GAIN, _LOSS = 1.2, 2 / 3  # speeds over fp32's that are beyond the noise of a short timing
_LISTS_BY_AUTOCAST = {"lowers": "white", "widens": "black", "refuses": "black", "follows": "neither"}
_KERNEL_KEYS = "missing_kernels", "missing_backward_kernels"
# What each result says of those. A kernel that fp32 lacks too is no reason to fall back to fp32.
_LACKS = {
    "both": (False, False),
    "forward only": (False, True),
    "no backward in fp32": (False,),
    **dict.fromkeys(("none", "crashed"), (True, False)),
    "not in fp32": (),
}
_AUTOCAST_DOES = {
    "lowers": "runs it in 16 bits",
    "widens": "runs it in fp32",
    "refuses": "refuses it",
    "follows": "leaves it in its operands' dtype",
}


@dataclass(frozen=True)
class Difference:
    """One fact on which the profile and the device disagree."""

    key: str  # of a profile file, such as "lists" or "arithmetic.conv.float32"
    subject: str  # an op or a dtype, or "" if the key has a single value
    profile: str
    measured: str
    reason: str
    is_adopted: bool = True  # whether a written profile takes the measured value


def _yes(fact: bool) -> str:
    return "yes" if fact else "no"


def differences(found: Measurements, profile: Profile) -> list[Difference]:
    """Return all that the profile says and the device does not do."""
    candidates = (*_numerics(found, profile), *_kernels(found, profile), *_lists(found, profile))
    return [each for each in candidates if each.profile != each.measured]


def _numerics(found: Measurements, profile: Profile) -> Iterator[Difference]:
    for dtype, is_there in found.dtypes.items():
        reason = f"arithmetic in it {'works' if is_there else 'fails, or is emulated'}"
        yield Difference("dtypes", dtype, _yes(as_dtype(dtype) in profile.dtypes), _yes(is_there), reason)
    if found.overflow is not None:
        reason = f"twice the largest value is {'finite' if found.overflow == 'saturate' else 'inf'}"
        yield Difference("overflow", "", profile.overflow, found.overflow, reason)
    for kind, by_dtype in found.arithmetic.items():
        for dtype, rounding in by_dtype.items():
            said = profile.arithmetic.get((kind, as_dtype(dtype)), "exact")
            reason = "operands came back so from a product with the identity"
            key, is_known = f"arithmetic.{kind}.{dtype}", rounding.mode is not None
            yield Difference(key, "", said, rounding.mode or "another rounding", reason, is_known)
    for dtype, flushes in found.flushes_subnormals.items():
        said = _yes(as_dtype(dtype) in profile.flushed_subnormals)
        reason = f"a quarter of the least normal value is {'' if flushes else 'not '}zero"
        yield Difference("flushed_subnormals", dtype, said, _yes(flushes), reason)
    for dtype, seen in found.finite_check.items():
        needed = ["overflow"] if found.overflow == "saturate" else ["inf", "nan"]
        missed = [each for each in needed if not (seen and seen[each])]
        if dtype != "bfloat16":  # which amp never gives to that kernel
            said = _yes(as_dtype(dtype) in profile.blind_finite_check)
            reason = f"the fused check {'misses ' + ' and '.join(missed) if missed else 'works'}"
            yield Difference("blind_finite_check", dtype, said, _yes(bool(missed)), reason)


def _kernels(found: Measurements, profile: Profile) -> Iterator[Difference]:
    for op, by_dtype in found.ops.items():
        for dtype, result in by_dtype.items():
            for key, is_missing in zip(_KERNEL_KEYS, _LACKS[result.kernels], strict=False):
                said = _yes(op in getattr(profile, key).get(as_dtype(dtype), ()))
                crash = "it crashed: " if result.kernels == "crashed" else ""
                reason = f"{crash}{result.message}" if is_missing else "it ran"
                yield Difference(f"{key}.{dtype}", op, said, _yes(is_missing), reason)


def _lists(found: Measurements, profile: Profile) -> Iterator[Difference]:
    """Yield the list that each op belongs on: by its error, else by its speed, else by PyTorch's autocast.

    Small ops cannot show that one is safe in 16 bits. So an entry that autocast lacks stays, unless the
    profile is the one that only stands for autocast's lists."""
    has_autocast = any(x.autocast == "lowers" for by_dtype in found.ops.values() for x in by_dtype.values())
    gaining = [dtype for dtype, x in found.ops.get("matmul", {}).items() if (x.speed or 0) >= _GAIN]
    for op, by_dtype in found.ops.items():
        said = "white" if op in profile.white else "black" if op in profile.black else "neither"
        does = next((x.autocast for x in by_dtype.values() if x.autocast and has_autocast), None)
        if does == "refuses" and said == "white":  # it picked a kernel that is not there, as oneDNN's LSTM
            does = None
        theirs = said if does is None else _LISTS_BY_AUTOCAST[does]
        is_safer = theirs == "black" or (said == "neither" and op not in profile.black_at_o2)
        is_adopted = is_safer or (profile.source == UNKNOWN_DEVICE and op not in profile.black_at_o2)
        if reason := _inaccuracy(by_dtype):
            yield Difference("lists", op, said, "black", reason)
        elif (theirs if is_adopted else said) == "white" and (reason := _slowness(op, by_dtype, gaining)):
            yield Difference("lists", op, said, "black" if said == "black" else "neither", reason)
        elif does is not None:
            yield Difference("lists", op, said, theirs, f"torch.autocast {_AUTOCAST_DOES[does]}", is_adopted)


def _inaccuracy(by_dtype: dict[str, OpResult]) -> str | None:
    for dtype, result in by_dtype.items():
        limit = _MOST_ROUNDINGS * float(ml_dtypes.finfo(as_dtype(dtype)).eps)
        if result.kernel_error is not None and not result.kernel_error <= limit:
            kernel = f"its {short_name(dtype)} kernel"
            return f"{kernel} is {result.kernel_error:.1%} off, more than rounding explains"
    return None


def _slowness(op: str, by_dtype: dict[str, OpResult], gaining: list[str]) -> str | None:
    """Return why a product is not worth casting. Where not even `matmul` gains, 16 bits are for memory."""
    speeds = [speed for dtype in gaining if (speed := by_dtype[dtype].speed) is not None]
    if OPS[op].is_product and speeds and max(speeds) < _LOSS:
        return f"in 16 bits it has {max(speeds):.2f} of its speed in fp32, casts included"
    return None
