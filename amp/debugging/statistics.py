"""Calls and FLOPs by op, module and dtype."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from amp.frontends.events import Event, observe
from amp.support.dtypes import LOW, SHORT_NAMES
from amp.support.messages import printable, unknown

_COLUMNS = ("fp16", "bf16", "fp32", "other")
_LOW_NAMES = {SHORT_NAMES[dtype] for dtype in LOW}


class Key(NamedTuple):
    op: str
    module: str | None
    dtype: str  # "fp16", "bf16", "fp32" or "other"
    phase: str


class OperatorStats:
    """An observer that counts `calls` and `flops` by `(op, module, dtype, phase)`."""

    def __init__(self) -> None:
        self.calls: Counter[Key] = Counter()
        self.flops: Counter[Key] = Counter()
        self.unseen_flops: Counter[str] = Counter()  # inside ops that amp cannot see into, by op

    def __call__(self, event: Event) -> None:
        dtype = event.decision.dtype
        name = "other" if dtype is None else SHORT_NAMES.get(dtype, "other")
        key = Key(event.op, event.module, name if name in _COLUMNS else "other", event.phase)
        self.calls[key] += 1
        self.flops[key] += event.flops
        if event.unseen_flops:
            self.unseen_flops[event.op] += event.unseen_flops

    @property
    def low_precision_share(self) -> float:
        """Return the share of matrix FLOPs that ran in 16 bits; 0 if there were none."""
        low = sum(flops for key, flops in self.flops.items() if key.dtype in _LOW_NAMES)
        return low / (self.flops.total() + self.unseen_flops.total() or 1)

    def table(self, by: str = "op") -> str:
        """Return a table of forward calls by dtype, and of matrix FLOPs, for each `"op"` or `"module"`."""
        if by not in ("op", "module"):
            raise unknown("grouping", by, ("op", "module"))
        rows: dict[str, Counter[str]] = {}
        for key, calls in self.calls.items():
            row = rows.setdefault(printable(getattr(key, by) or "(top level)"), Counter())
            row[key.dtype] += calls * (key.phase == "forward")
            row["FLOPs"] += self.flops[key]
        width = max(map(len, [by, *rows]))
        lines = [f"{by:<{width}}" + "".join(f"{name:>8}" for name in _COLUMNS) + f"{'FLOPs':>20}"]
        for name, row in sorted(rows.items()):
            counts = "".join(f"{row[column]:>8}" for column in _COLUMNS)
            lines.append(f"{name:<{width}}{counts}{row['FLOPs']:>20,}")
        lines.append(f"{self.low_precision_share:.1%} of matrix FLOPs ran in 16 bits")
        if unseen := self.unseen_flops.total():
            names = printable(", ".join(sorted(self.unseen_flops)))
            lines.append(f"{unseen:,} FLOPs ran unseen, inside {names}, and count as not cast")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.table()


@contextmanager
def collect_operator_stats(*, show: bool = True) -> Iterator[OperatorStats]:
    """Count the block's ops, and print the table at its end unless `show` is False."""
    statistics = OperatorStats()
    with observe(statistics):
        yield statistics
    if show:
        print(statistics)


_collecting: ContextVar[tuple[ExitStack, OperatorStats] | None] = ContextVar("amp_statistics", default=None)


def enable_operator_stats_collection() -> None:
    """Count this thread's ops until `disable_operator_stats_collection()`."""
    if _collecting.get() is None:
        stack = ExitStack()
        _collecting.set((stack, stack.enter_context(collect_operator_stats())))


def disable_operator_stats_collection() -> OperatorStats | None:
    """Print the table and return the counts; None if nothing was being collected."""
    if (collecting := _collecting.get()) is None:
        return None
    _collecting.set(None)
    collecting[0].close()
    return collecting[1]
