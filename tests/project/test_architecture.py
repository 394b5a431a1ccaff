"""What docs/architecture.md says of the source is so."""

import ast
import itertools
import re
import sys

import pytest
from helpers import ROOT

import amp

PAGE = (ROOT / "docs" / "architecture.md").read_text("utf-8")
SOURCES = {
    ".".join(path.relative_to(ROOT / "amp").with_suffix("").parts): path.read_text("utf-8")
    for path in (ROOT / "amp").rglob("*.py")
}


def test_every_context_variable_is_listed():
    section = PAGE.partition("## Context variables")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `([\w.]+)` \| ([^|]+) \|", section, re.MULTILINE)
    listed = {(module, name) for module, names in rows for name in re.findall(r"\w+", names)}
    pattern = re.compile(r"^(\w+)(?::.*)? = (?:contextvars\.)?ContextVar\(", re.MULTILINE)
    assert listed == {(module, name) for module, text in SOURCES.items() for name in pattern.findall(text)}


def test_every_file_that_is_named_exists():
    files = [path.as_posix() for folder in ("amp", "tests") for path in (ROOT / folder).rglob("*.*")]
    named = set(re.findall(r"`([a-z_/]+\.(?:py|pyi|toml))`", PAGE))
    assert len(named) > 20
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_frames_are_read_only_for_the_users_line():
    frames = {"_getframe", "currentframe", "f_back", "f_code", "tb_frame"}
    never = {"co_names", "get_objects", "get_referrers", "get_referents", "__class__"}
    readers = set()
    for module, text in SOURCES.items():
        used = {node.attr for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute)}
        assert used.isdisjoint(never), module
        readers |= {module} if used & frames else set()
    assert readers == {"support.warnings", "support.messages", "distributed.launcher.bootstrap"}


def test_a_linear_passes_through_few_files(amp_kernels):
    torch = pytest.importorskip("torch")
    layer, x, stacks = torch.nn.Linear(24, 8), torch.ones(4, 24), []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_qualname == "LinearPrimitive.forward":
            files = []
            while frame := frame.f_back:
                files += re.findall(r"amp/frontends/torch/(.*)", frame.f_code.co_filename)
            stacks.append([file for file, _ in itertools.groupby(reversed(files))])

    with amp.auto_cast(dtype="bfloat16", custom_black_list={"cosh"}):
        sys.setprofile(note)
        try:
            layer(x), layer(x)
        finally:
            sys.setprofile(None)
    running = ["run/executor.py", "run/bound.py", "run/replay.py", "run/bound.py"]
    assert stacks == [
        ["intercept/mode.py", "intercept/dispatch.py", *running],
        running,
    ]
