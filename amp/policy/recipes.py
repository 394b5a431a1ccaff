"""Reading recipe files, and finding a recipe by its name."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path
from typing import Any

from amp.formats import recipes
from amp.formats.recipes import PRODUCTS, ROLES, TENSOR, Group, Multiples, Product, Quantiser, Recipe, Scale
from amp.formats.records import ELEMENT_FORMATS
from amp.policy import documents
from amp.support.files import PathLike, read_text
from amp.support.messages import unknown

_FORMAT_VERSION = 1
_FOLDER = Path(__file__).with_name("recipe_files")
_KEYS = ("name", "description", "multiples", "history", "margin", "sources", "all", *ROLES, *PRODUCTS)
_SETTINGS = ("format", "group", "scale", "least_amax", "rounding", "overflow", "hadamard")
_NAMED_GROUPS = {"tensor": TENSOR, "row": recipes.ROW}
_UNQUANTISED = "none"
_GROUP_STEP = 16  # a vector of the kernels never straddles two groups
_LONGEST_SIDE = 1 << 16
_LONGEST_HISTORY = 1 << 16


def _whole_number(table: dict[str, Any], key: str, default: int, allowed: range) -> int:
    value = table.get(key, default)
    if type(value) is not int or value not in allowed:
        raise ValueError(
            f"{key} must be a whole number from {allowed[0]} to {allowed[-1]}, not {value!r:.80}"
        )
    return value


def _group(value: Any) -> Group:
    if isinstance(value, str) and value.strip().lower() in _NAMED_GROUPS:
        return _NAMED_GROUPS[value.strip().lower()]
    sides = [1, value] if type(value) is int else value
    lengths = range(_GROUP_STEP, _LONGEST_SIDE + 1, _GROUP_STEP)
    is_pair = isinstance(sides, list) and [type(side) for side in sides] == [int, int]
    if is_pair and (sides[0] == 1 or sides[0] in lengths) and sides[1] in lengths:
        return Group(*sides)
    raise ValueError(
        f'group must be "tensor", "row", a length such as 32 or a block such as [128, 128], '
        f"in multiples of {_GROUP_STEP}, not {value!r:.80}"
    )


def _quantiser(settings: dict[str, Any]) -> Quantiser | None:
    def chosen(key: str, *choices: str) -> str:
        return documents.choice(key, settings.get(key, choices[0]), choices)

    if "format" not in settings:
        raise ValueError(
            f'it has no format; add one such as format = "e4m3", or "{_UNQUANTISED}" for 16 bits'
        )
    if (name := chosen("format", *ELEMENT_FORMATS, _UNQUANTISED)) == _UNQUANTISED:
        return None
    group = _group(settings.get("group", "tensor"))
    scale = Scale(documents.choice("scale", settings.get("scale", Scale.AMAX), list(Scale)))
    if scale in (Scale.NONE, Scale.DELAYED) and group != TENSOR:
        raise ValueError(f'scale = "{scale}" is for a whole tensor; set group = "tensor", or another scale')
    if scale is Scale.DELAYED and settings.get("hadamard"):
        raise ValueError(
            f'scale = "{scale}" remembers amaxes from before any rotation; drop hadamard or that'
        )
    if scale is Scale.TWO_LEVEL and group == TENSOR:
        raise ValueError(f'scale = "{scale}" needs groups under the tensor; set one, such as group = 16')
    least = settings.get("least_amax", 0.0)
    if type(least) not in (int, float) or not (math.isfinite(least) and 0 <= least <= 1):
        raise ValueError(f"least_amax must be a number from 0 to 1, not {least!r:.80}")
    return Quantiser(
        ELEMENT_FORMATS[name],
        group,
        scale,
        least_amax=float(least),
        stochastic=chosen("rounding", "nearest", "stochastic") == "stochastic",
        saturates=chosen("overflow", "saturate", "inf") == "saturate",
        rotates=documents.field(settings, "hadamard", bool, False),
    )


def _product(document: dict[str, Any], name: str) -> Product:
    """Return the quantisers of one product.

    An operand's settings are those of `all`, then its role's, then the product's, then its own there."""
    roles = PRODUCTS[name]
    own = documents.section(document, name, (*_SETTINGS, *roles))
    shared = {key: value for key, value in own.items() if key in _SETTINGS}
    quantisers = []
    for role in roles:
        try:
            merged = documents.section(document, "all", _SETTINGS)
            merged |= documents.section(document, role, _SETTINGS)
            merged |= shared | documents.section(own, role, _SETTINGS)
            quantisers.append(_quantiser(merged))
        except ValueError as error:
            raise ValueError(f"the {role} of {name}: {error}") from None
    if len({each is not None and each.rotates for each in quantisers}) > 1:
        raise ValueError(f"{name} rotates one factor alone, which changes the product; set hadamard for both")
    return Product(*quantisers)


def _multiples(document: dict[str, Any], products: list[Product]) -> Multiples:
    """Return what a layer's sizes must be multiples of, the needs of the Hadamard rotation included."""
    table = documents.section(document, "multiples", Multiples._fields)
    sizes = {key: _whole_number(table, key, 1, range(1, _LONGEST_SIDE + 1)) for key in Multiples._fields}
    for summed, (left, _) in zip(("in_features", "out_features", "tokens"), products, strict=True):
        if left is not None and left.rotates:
            sizes[summed] = math.lcm(sizes[summed], len(recipes.HADAMARD_SIGNS))
    return Multiples(**sizes)


@functools.lru_cache(maxsize=64)  # by its text, so that an edit shows
def _parse(text: str, path: Path, source: str) -> Recipe:
    with documents.parsing(text, path, "recipe file", _KEYS, _FORMAT_VERSION) as document:
        forward, input_gradient, weight_gradient = products = [_product(document, name) for name in PRODUCTS]
        sources = documents.field(document, "sources", dict, {})
        recipe = Recipe(
            name=documents.field(document, "name", str, path.stem),
            source=source,
            forward=forward,
            input_gradient=input_gradient,
            weight_gradient=weight_gradient,
            multiples=_multiples(document, products),
            history=_whole_number(document, "history", 1024, range(1, _LONGEST_HISTORY + 1)),
            margin=_whole_number(document, "margin", 0, range(33)),
            description=documents.field(document, "description", str, ""),
            sources=tuple((topic.lower(), str(source)) for topic, source in sources.items()),
        )
        if not recipe.quantisers:
            raise ValueError("it quantises nothing; give an operand a format, or use no recipe")
        if not recipe.is_delayed and (idle := sorted(document.keys() & {"history", "margin"})):
            raise ValueError(f'{idle[0]} serves only scale = "delayed"; remove it, or use that scale')
        return recipe


@functools.cache
def builtin_recipes() -> dict[str, Recipe]:
    paths = sorted(_FOLDER.glob("*.toml"))
    return {path.stem: _parse(path.read_text("utf-8"), path, path.stem) for path in paths}


def get_recipe(recipe: PathLike | Recipe) -> Recipe:
    """Return the recipe for a name such as `"mxfp8"`, or for the path of a recipe file."""
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str | os.PathLike):
        raise TypeError(
            f"recipe must be a name such as 'mxfp8' or a file's path, not {type(recipe).__name__}"
        )
    if isinstance(recipe, os.PathLike) or documents.is_path(recipe):
        path = Path(recipe).expanduser().resolve()
        return _parse(read_text(path, "recipe file"), path, str(path))
    known = builtin_recipes()
    name = recipe.strip().lower().replace("_", "-")
    if name not in known:
        raise unknown("recipe", recipe, known, "The path of a .toml recipe works too.")
    return known[name]
