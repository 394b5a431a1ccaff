"""How many CPUs this process can keep busy."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def _words(*paths: Path) -> list[str]:
    """Return the words in the files, or none if one cannot be read."""
    try:
        return [word for path in paths for word in path.read_text("utf-8", "replace").split()]
    except OSError:
        return []


def _quotas() -> Iterator[float]:
    """Yield the CPU quota of the process's cgroup and of each above it. A container's own is its topmost."""
    for line in _words(_MEMBERSHIP):
        controllers, _, name = line.partition(":")[2].partition(":")
        group = PurePosixPath(name.lstrip("/"))
        for each in (group, *group.parents):
            if not controllers:  # version 2
                limit = _words(_CGROUPS / each / "cpu.max")
            elif "cpu" in controllers.split(","):
                folder = _CGROUPS / "cpu" / each
                limit = _words(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
            else:
                break
            if len(limit) == 2 and all(word.isdecimal() and int(word) for word in limit):  # not max or -1
                yield int(limit[0]) / int(limit[1])


def usable_cpus() -> int:
    """Return the size of the affinity mask, or the cgroup's quota if that is less.

    More threads would spin the quota away, and then all be paused."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min([allowed, *_quotas()]))
