"""Small jobs for the launcher's tests. The first argument names the scene."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

import amp
import amp.distributed as dist


def listening_addresses():
    """The local addresses, in /proc's hex, on which this process, its keeper and their supervisor listen."""
    links = set()
    is_launched = "PADDLE_LOG_DIR" in os.environ  # otherwise its parents are no part of the job
    family = [os.getpid(), *(each.pid for each in psutil.Process().parents()[:2] if is_launched)]
    for descriptor in (each for pid in family for each in Path(f"/proc/{pid}/fd").glob("*")):
        links.add(os.path.basename(os.path.realpath(descriptor)))
    rows = [
        line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()
    ]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]


def report(rank):
    groups = [
        dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2]) if max(ranks) < dist.get_world_size()
    ]
    names = ("PADDLE_", "FLAGS_", "LOCAL_", "ASCEND_")
    facts = {
        "total": dist.all_reduce(10**rank),
        "groups": [dist.all_reduce(10**rank, group=each) if each.is_member() else None for each in groups],
        "last": [dist.broadcast(rank, each.ranks[-1], each) if each.is_member() else None for each in groups],
        "device": (amp.get_device(), dist.ParallelEnv().device_id),
        "backend": dist.get_backend(),
        "arguments": sys.argv[2:],
        "listens": listening_addresses(),
        "variables": {name: value for name, value in os.environ.items() if name.startswith(names)},
    }
    Path(f"report.{rank}").write_text(json.dumps(facts))
    print(f"stdout of {rank}")
    print(f"stderr of {rank}", file=sys.stderr)
    dist.barrier()


def fail(rank, how):
    if rank == dist.get_world_size() - 1:
        print("my last words")
        how()
    dist.barrier()
    time.sleep(600)


def start_family(rank):
    """A child, and a daemon that has left both its session and its parent. All ignore SIGTERM."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"])
    daemon = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, start_new_session=True)
    Path(f"pid.{rank}.tmp").write_text(f"{os.getpid()} {child.pid} {int(daemon)}")
    Path(f"pid.{rank}.tmp").rename(f"pid.{rank}")


def sleep(rank):
    start_family(rank)
    while True:
        ctypes.PyDLL(None).sleep(600)  # with the GIL held


def orphan(rank):
    start_family(rank)
    dist.barrier()
    fail(rank, lambda: os.kill(os.getpid(), signal.SIGKILL))


SCENES = {
    "report": report,
    "killed": lambda rank: fail(rank, lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "exits": lambda rank: fail(rank, lambda: sys.exit(7)),
    "raises": lambda rank: fail(rank, lambda: 1 / 0),
    "vanishes": lambda rank: fail(rank, lambda: os._exit(0)),
    "hangs": lambda rank: fail(rank, lambda: time.sleep(600)),
    "sleeps": sleep,
    "orphans": orphan,
}


def spawned(factor):
    rank = dist.init_parallel_env().rank
    return dist.all_reduce(rank + 1) // factor, amp.get_device(), amp.get_num_threads()


if __name__ == "__main__":
    SCENES[sys.argv[1]](dist.init_parallel_env().rank)
