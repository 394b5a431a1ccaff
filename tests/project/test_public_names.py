"""Every released name still imports from where it did, and takes the arguments that it did."""

import enum
import importlib
import json

import pytest
from helpers import DATA, ROOT
from public_surface import PUBLIC_MODULES, parameters

RELEASED = json.loads(DATA.joinpath("public-names.json").read_text())


def accepts(now, released):
    """Positions stay, keywords may move among themselves, and whatever is new or had a default has one."""
    now, released = now.split(), released.split()
    positional = released[: released.index("*")] if "*" in released else released
    positional = [each.rstrip("=") for each in positional if not each.startswith("**")]
    return (
        [each.rstrip("=") for each in now[: len(positional)]] == positional
        and all(each in now or f"{each}=" in now for each in released if each != "*")
        and all(each in released or each.endswith("=") or each.startswith("*") for each in now)
    )


@pytest.mark.parametrize(
    ("now", "verdict"),
    [("a b= * c= d=", True), ("a= b= c=", True), ("b= a * c=", False), ("a b * c=", False), ("a b=", False)],
)
def test_the_comparison_of_signatures(now, verdict):
    assert accepts(now, "a b= * c=") == verdict


@pytest.mark.parametrize("name", RELEASED)
def test_released_names_keep_their_place_and_arguments(name):
    module = importlib.import_module(name)
    for each, released in RELEASED[name].items():
        assert each in module.__all__
        value = getattr(module, each)
        if isinstance(value, enum.EnumType):  # whose signature is Python's own, and changes with it
            assert all(value(member.value) is member for member in value)
        else:
            now = parameters(value)
            assert released is None or accepts(now, released), (each, now, released)


def test_only_the_public_modules_publish_names():
    sources = (each for each in (ROOT / "amp").rglob("*.py") if "__all__" in each.read_text("utf-8"))
    names = (".".join(each.relative_to(ROOT).with_suffix("").parts) for each in sources)
    assert sorted(name.removesuffix(".__init__") for name in names) == PUBLIC_MODULES
