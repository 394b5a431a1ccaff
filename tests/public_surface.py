"""What the package promises: each name in any `__all__`, with its parameters.

`python tests/public_surface.py > tests/data/public-names.json` records it at a release.
"""

import importlib
import inspect
import json
import pathlib
import re

import amp


def parameters(value):
    """As `name`, `name=` with a default, `*name` or `**name`. A `*` precedes the keyword-only ones."""
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return None
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    listed = []
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in listed:
            listed.append("*")
        listed.append(stars.get(each.kind, "") + each.name + ("" if each.default is each.empty else "="))
    return " ".join(listed)


def publishing_modules():
    """The names of those that set `__all__`, by themselves or through the lazy loader."""
    root = pathlib.Path(amp.__file__).parent
    return [
        ".".join(source.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        for source in sorted(root.rglob("*.py"))
        if re.search(r"^(\w+, )*__all__ =", source.read_text("utf-8"), re.MULTILINE)
    ]


def surface():
    modules = map(importlib.import_module, publishing_modules())
    return {
        module.__name__: {each: parameters(getattr(module, each)) for each in module.__all__}
        for module in modules
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
