"""Running amp's commands on the scripts in programs/, each in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

PROGRAMS = Path(__file__).with_name("programs")
TRAIN, GAN, SERVE, HABITS = (str(PROGRAMS / f"{name}.py") for name in ("train", "gan", "serve", "habits"))


def python(*words, **options):
    return subprocess.run(
        [sys.executable, *map(str, words)], capture_output=True, text=True, timeout=300, **options
    )


def amp(*words, **options):
    return python("-m", "amp", *words, **options)


def states(result):
    """Return what each rank of train.py has printed."""
    assert result.returncode == 0, result.stderr
    found = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    return sorted(found, key=lambda each: each["rank"])


def line_of(script, comment):
    lines = Path(script).read_text().splitlines()
    return f"{script}:{next(at for at, line in enumerate(lines, 1) if line.endswith(comment))}"
