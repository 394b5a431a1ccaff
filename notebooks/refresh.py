"""Run notebooks and store their outputs: `python notebooks/refresh.py [notebook ...]`, by default all."""

import os
import sys
from pathlib import Path

import nbclient
import nbformat


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(path.parent), record_timing=False, coalesce_streams=True)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [each for each in cell.outputs if "compiling kernels" not in each.get("text", "")]
    notebook.metadata.language_info = {"name": "python"}
    nbformat.write(notebook, path)


if __name__ == "__main__":
    os.environ["IPYKERNEL_CELL_NAME"] = "cell"  # a diagnosis names its line, by default in a temporary file
    for name in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        refresh(Path(name))
