"""Ctrl-C at any point of a training step, caught as a notebook catches it."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("interrupted_training.py")


@pytest.mark.slow
@pytest.mark.parametrize(("level", "device"), [("O1", "cpu"), ("O2", "npu-910")])
@pytest.mark.parametrize("frontend", ["numpy", "torch"])
def test_training_goes_on_and_the_process_exits(frontend, level, device):
    if frontend == "torch":
        pytest.importorskip("torch")
    command = [sys.executable, PROGRAM, frontend, level, device, "2000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "2000 interrupts\n"
            assert process.wait(timeout=30) == 0
        finally:
            process.kill()
