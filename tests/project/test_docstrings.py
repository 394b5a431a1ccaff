"""Every public name says what it is, and so does each public method of a public class."""

import functools
import importlib
import inspect

import pytest
from public_surface import PUBLIC_MODULES


def is_described(value):
    """A class must not rely on its base, nor on the list of fields that dataclasses and tuples write."""
    text = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    return bool(text and text.strip()) and not text.startswith(f"{value.__name__}(")


def bare_members(kind):
    """An override may rely on the docstring of what it overrides."""
    return {
        f"{base.__name__}.{name}"
        for base in kind.__mro__
        if base.__module__.partition(".")[0] == "amp"
        for name, member in vars(base).items()
        if not name.startswith("_")
        and (inspect.isroutine(member) or isinstance(member, property | functools.cached_property))
        and not any(
            getattr(vars(each).get(name), "__doc__", None) for each in kind.__mro__ if name in vars(each)
        )
    }


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_every_public_name_has_a_docstring(name):
    module = importlib.import_module(name)
    bare = set()
    for each in module.__all__:
        value = getattr(module, each)
        can_have_one = (
            inspect.isclass(value) or inspect.ismodule(value) or inspect.isroutine(inspect.unwrap(value))
        )
        if can_have_one and not is_described(value):
            bare.add(each)
        if inspect.isclass(value):
            bare |= bare_members(value)
    assert not bare
