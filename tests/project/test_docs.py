"""The manual's examples run, its links resolve, and its reference is complete."""

import ast
import importlib
import inspect
import re
import shlex
import subprocess
import sys

import pytest
from helpers import ROOT, run_python
from public_surface import PUBLIC_MODULES

import amp

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES_PAGES = sorted((ROOT / "examples").rglob("*.md"))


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


def run_command(words, folder):
    result = subprocess.run([sys.executable, "-m", *words], cwd=folder, capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    return result


def needs_a_download(words):
    return any(word.startswith("hf:") or word == "fp8.toml" for word in words)


@pytest.mark.slow
def test_the_commands_run(tmp_path):
    """In a reader's order. The other pages' commands need CANN's files, or a policy of the reader's."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for name in ("README.md", "scripts.md", "diagnose.md", "policy.md", "distributed.md", "paddle.md"):
        assert commands(name)
        for words in commands(name):
            if not needs_a_download(words):
                result = run_command(words, tmp_path)
                finds_harm = words[1] == "diagnose" and "--policy" not in words
                assert result.returncode == finds_harm, (words, result.stderr)


@pytest.mark.download
def test_the_readme_takes_a_hub_model_to_fp8(tmp_path):
    for words in filter(needs_a_download, commands("README.md")):
        result = run_command(words, tmp_path)
        assert result.returncode == 0, (words, result.stderr)
    assert amp.Policy.load(tmp_path / "fp8.toml").recipe is not None


@pytest.mark.parametrize("page", PAGES + EXAMPLES_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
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


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_the_reference_names_the_whole_public_surface(module):
    documented = set(
        re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", (ROOT / "docs/api.md").read_text("utf-8"))))
    )
    imported = importlib.import_module(module)
    assert all(hasattr(imported, name) for name in imported.__all__)
    assert set(imported.__all__) - documented == set()


def test_the_signatures_in_the_reference_are_true():
    found = re.findall(r"`(\w+)\(([^`]*)\)`", (ROOT / "docs/api.md").read_text("utf-8"))
    signatures = [(name, text) for name, text in found if name in amp.__all__ and "..." not in text]
    assert len(signatures) > 20
    for name, text in signatures:
        listed = ast.parse(f"def _({text}): pass").body[0].args
        actual = inspect.signature(getattr(amp, name)).parameters
        positional = [each.arg for each in listed.args]
        assert positional == list(actual)[: len(positional)], name
        defaults = [
            *zip(listed.args[::-1], listed.defaults[::-1], strict=False),
            *zip(listed.kwonlyargs, listed.kw_defaults, strict=True),
        ]
        for argument, default in defaults:
            assert actual[argument.arg].default == ast.literal_eval(default), (name, argument.arg)
