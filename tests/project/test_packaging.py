"""Installs as a user makes them: in a fresh environment outside the checkout, with few extras."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
import venv

import pytest
from helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's paths")]


def run(*command, check=True, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not check or result.returncode == 0, result.stderr
    return result


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, ROOT)
    (built,) = folder.glob("amp_toolkit-*-py3-none-any.whl")
    return built


def git_url(folder):
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}".replace("://", "://localhost", 1)  # an older pip wants a host after `@`


def data_files(package):
    files = (
        path
        for suffix in ("typed", "pyi", "toml", "css", "template")
        for path in package.rglob(f"*.{suffix}")
    )
    return {path.relative_to(package).as_posix() for path in files}


def first_example_of_the_readme():
    """With a check: 16 bits move its weights a little from those of the same loop in float64."""
    code = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"), re.S | re.M)[1]
    return f"""{code}
plain = np.zeros((100, 10))
for _ in range(100):
    plain -= 0.1 * x.T @ (x @ plain - y) / len(x)
assert 1e-5 < np.linalg.norm(w - plain) < 0.01 * np.linalg.norm(plain)
"""


@pytest.mark.parametrize("source", [wheel, git_url])
def test_a_read_only_install_runs_the_demo_with_no_framework_and_paddle_without_torch(source, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    tools = tmp_path / "env" / "bin"
    run(tools / "pip", "install", "--no-compile", location := source(tmp_path))
    (package,) = (tmp_path / "env").glob("lib/python*/site-packages/amp")
    assert data_files(package) == data_files(ROOT / "amp") >= {"py.typed", "__init__.pyi", "policy/ops.toml"}
    assert not {"torch", "paddle"} & set(os.listdir(package.parent))
    # Permissions do not stop root, but a file in the place of each cache folder stops everyone.
    for folder in {path.parent for path in package.rglob("*.py")}:
        (folder / "__pycache__").touch()
    env = {key: value for key, value in os.environ.items() if key not in ("NUMBA_CACHE_DIR", "PYTHONPATH")}
    options = {"cwd": tmp_path, "env": {**env, "XDG_CACHE_HOME": str(tmp_path / "cache")}}
    run("chmod", "-R", "a-w", package)
    try:
        report = json.loads(run(tools / "amp", "demo", "--steps", "20", "--json", **options).stdout)
        assert report["held_out_loss"] < 3.5
        assert list((tmp_path / "cache").rglob("*.nbc"))
        run(tools / "python", "-c", first_example_of_the_readme(), **options)
        run(tools / "python", ROOT / "examples/numpy_char_rnn.py", "--steps", "3", **options)

        (tmp_path / "script.py").touch()
        launch = run(tools / "amp", "launch", "--nproc_per_node", "2", "script.py", check=False, **options)
        assert (launch.returncode, "[distributed]" in launch.stderr) == (2, True)
        code = "import amp, numpy as np; amp.export.to_onnx(amp.nn.ReLU(), np.ones(1, 'f'), 'model.onnx')"
        assert "[onnx]" in run(tools / "python", "-c", code, check=False, **options).stderr
    finally:
        run("chmod", "-R", "u+w", package)

    url = location.as_uri() if source is wheel else location
    run(tools / "pip", "install", "--no-compile", f"amp-toolkit[paddle] @ {url}")
    assert not (package.parent / "torch").exists()
    printed = run(tools / "python", ROOT / "examples/paddle_nan_to_policy.py", **options).stdout
    stock, tuned, exact = map(float, re.findall(r"goes from \S+ to (\S+)", printed))
    assert math.isnan(stock) and "['linear@readings']" in printed and tuned == pytest.approx(exact, rel=0.05)
