"""Starting jobs from tests, and running many checks in one job."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
LAUNCH = [sys.executable, "-m", "amp.distributed.launch"]


@contextlib.contextmanager
def started(folder, *arguments, command=LAUNCH, **options):
    words = [*command, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(words, cwd=folder, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    output = process.communicate(timeout=240)[0]
    return process.returncode, output


def launch(folder, *arguments, **options):
    with started(folder, *arguments, **options) as process:
        return finish(process)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def checks_in(namespace):
    return {
        name.removeprefix("check_"): each for name, each in namespace.items() if name.startswith("check_")
    }


def run_checks(namespace, rank):
    """On each rank. A failed check ends the job, as the ranks' calls would no longer line up."""
    for name, check in checks_in(namespace).items():
        check(rank)
        Path(f"passed.{name}.{rank}").touch()


def assert_passed(folder, output, name):
    assert all((folder / f"passed.{name}.{rank}").exists() for rank in (0, 1)), output
