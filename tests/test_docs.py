"""The manual's examples run, its links resolve, and its reference is complete."""

import ast
import importlib
import pathlib
import re
import shlex
import subprocess
import sys

import pytest
from helpers import run_python

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_python("\n".join([*examples(page), "print('reached the end')"])).stdout.endswith(
        "reached the end\n"
    )


def commands(name):
    (page,) = (page for page in PAGES if page.name == name)
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    lines = (shlex.split(line, comments=True) for line in "".join(blocks).splitlines())
    return [words for words in lines if words[0] == "amp"]


@pytest.mark.slow
def test_the_commands_run(tmp_path):
    """In a reader's order. The other pages' commands need a data set or CANN's files."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for name in ("README.md", "diagnose.md", "policy.md", "distributed.md"):
        assert commands(name)
        for words in commands(name):
            result = subprocess.run(
                [sys.executable, "-m", *words], cwd=tmp_path, capture_output=True, text=True
            )
            finds_harm = words[1] == "diagnose" and "--policy" not in words
            assert result.returncode == finds_harm, (words, result.stderr)
            assert "Traceback" not in result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text("utf-8")] == []


@pytest.mark.parametrize(
    "module",
    [
        "amp",
        *(
            f"amp.{name}"
            for name in ("nn", "nn.functional", "optim", "debugging", "distributed", "export", "memory")
        ),
    ],
)
def test_the_reference_names_the_whole_public_surface(module):
    documented = set(
        re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", (ROOT / "docs/api.md").read_text("utf-8"))))
    )
    imported = importlib.import_module(module)
    assert all(hasattr(imported, name) for name in imported.__all__)
    assert set(imported.__all__) - documented == set()


def test_each_name_that_loads_on_first_use_is_the_one_that_type_checkers_see():
    import amp

    declared = ast.parse(pathlib.Path(amp.__file__).read_text("utf-8"))
    imports = [
        node
        for node in ast.walk(declared)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("amp.")
    ]
    assert imports
    for node in imports:
        for alias in node.names:
            assert getattr(amp, alias.name) is getattr(importlib.import_module(node.module), alias.name)
