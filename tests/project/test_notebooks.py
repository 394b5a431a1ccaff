"""Every notebook runs, and is stored with its outputs. Their cells assert what their prose claims."""

import json
import re
import sys

import pytest
from helpers import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """This interpreter, whatever the user's `python3` kernel points to."""
    folder = tmp_path / "jupyter" / "kernels" / "under-test"
    folder.mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (folder / "kernel.json").write_text(
        json.dumps({"argv": command, "display_name": "", "language": "python"})
    )
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    return folder.name


def kinds_of_output(cells):
    """For each cell of code. The notices of a first run, on standard error, are left out."""
    return [
        {
            kind
            for each in cell["outputs"]
            if each.get("name") != "stderr"
            for kind in each.get("data", ["text"])
        }
        for cell in cells
        if cell["cell_type"] == "code"
    ]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_outputs_of_one_clean_run_are_stored(path):
    """`python notebooks/refresh.py` stores them."""
    cells = [cell for cell in json.loads(path.read_text("utf-8"))["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in kinds for kinds in kinds_of_output(cells))
    assert not any("execution" in cell["metadata"] for cell in cells), "it holds the times of a run"
    assert path.stat().st_size < 250_000
    for output in (each for cell in cells for each in cell["outputs"]):
        assert output["output_type"] != "error" and output.get("name") != "stderr"
        text = "".join(output.get("text") or output["data"]["text/plain"])
        assert not re.search(r"[/\\]\w+[/\\]", text), "it holds a path"


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_run_shows_what_is_stored(path, kernel, tmp_path):
    import nbclient  # of the notebooks extra, which a run without slow tests does not need
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    stored = kinds_of_output(notebook.cells)

    nbclient.execute(notebook, cwd=str(tmp_path), kernel_name=kernel, timeout=600)
    assert kinds_of_output(notebook.cells) == stored
