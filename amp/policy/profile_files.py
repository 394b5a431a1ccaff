"""Device profiles: what one holds, and reading it from a user's file or a built-in one."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from amp.formats.recipes import Recipe
from amp.policy import documents, recipes, vocabulary
from amp.support.dtypes import CASTABLE, FLOAT16, DType, as_float_dtype, as_low_dtype
from amp.support.files import read_text
from amp.support.messages import unknown

FORMAT_VERSION = 3  # 2 added recipes and `extends`, and 3 the other facts that a probe finds
_KEYS = (
    *("name", "description", "aliases", "extends", "hardware", "dtypes", "overflow", "recipes"),
    *("lists", "missing_kernels", "missing_backward_kernels", "arithmetic", "flushed_subnormals"),
    *("blind_finite_check", "sources"),
)
_FOLDER = Path(__file__).with_name("profiles")
_LISTS = ("white", "black", "black_at_o2")
_ANY_RECIPE = "*"
UNKNOWN_DEVICE = "pytorch"  # the profile for hardware that has none of its own
_OTHER_DEVICE_TYPES = ("xla", "hpu", "meta", "mtia", "maia", "ipu", "privateuseone")  # of PyTorch
ARITHMETICS = ("exact", "float16", "bfloat16", "tf32", "hf32", "int16")
_SHORT_SPELLINGS = {"fp16": "float16", "half": "float16", "bf16": "bfloat16"}
# The topics of `sources`, each with the fields that it vouches for.
_TOPICS = {
    **{name: (name,) for name in ("dtypes", "arithmetic", "missing_kernels", "missing_backward_kernels")},
    **{name: (name,) for name in ("flushed_subnormals", "blind_finite_check")},
    "lists": _LISTS,
    "overflow": ("saturates",),
    "recipes": ("recipes", "emulates_recipes"),
}


class Hardware(NamedTuple):
    """The real devices that a profile describes."""

    device_type: str = ""  # as PyTorch calls it
    patterns: tuple[str, ...] = ()  # globs, over a CUDA capability such as "8.9" or else the device's name


@dataclass(frozen=True, eq=False)
class Profile:
    """What one device does, as its data file says."""

    name: str
    source: str  # the name of a built-in profile, or the absolute path of a user's file
    path: Path = field(repr=False)
    description: str = field(repr=False)
    aliases: tuple[str, ...] = field(repr=False)
    dtypes: tuple[DType, ...] = field(repr=False)
    saturates: bool = field(repr=False)
    white: frozenset[str] = field(repr=False)
    black: frozenset[str] = field(repr=False)
    black_at_o2: frozenset[str] = field(repr=False)
    missing_kernels: Mapping[DType, frozenset[str]] = field(repr=False)
    arithmetic: Mapping[tuple[str | None, DType], str] = field(repr=False)  # by op kind and dtype
    sources: Mapping[str, str] = field(repr=False)
    recipes: tuple[Recipe, ...] = field(default=(), repr=False)
    emulates_recipes: bool = field(default=False, repr=False)  # any of them, a user's included
    hardware: Hardware = field(default=Hardware(), repr=False)
    missing_backward_kernels: Mapping[DType, frozenset[str]] = field(default_factory=dict, repr=False)
    flushed_subnormals: frozenset[DType] = field(default=frozenset(), repr=False)
    blind_finite_check: frozenset[DType] = field(default=frozenset(), repr=False)  # of the fused kernel
    lineage: tuple[Path, ...] = field(default=(), repr=False)  # its own file, and those that it extends

    @property
    def overflow(self) -> str:
        """Return how the device overflows, as a profile file spells it."""
        return "saturate" if self.saturates else "inf_nan"

    @property
    def changes_stored_values(self) -> bool:
        """Return whether a preview must go over each result, to clamp it or to flush its subnormals."""
        return self.saturates or bool(self.flushed_subnormals)

    @property
    def describes_cpu(self) -> bool:
        """Return whether it is `cpu`, or extends that and keeps its numerics: then nothing is emulated."""
        return _FOLDER / "cpu.toml" in self.lineage and not (self.changes_stored_values or self.arithmetic)

    def runs(self, recipe: Recipe) -> bool:
        """Return whether the device can run the recipe.

        A user's recipe runs where the device's own multiply the same elements in the same groups."""
        if self.emulates_recipes or recipe in self.recipes:
            return True
        known = {(each.element, each.group) for own in self.recipes for each in own.quantisers}
        needed = {(each.element, each.group) for each in recipe.quantisers}
        return documents.is_path(recipe.source) and needed <= known


_BLANK = Profile("", "", Path(), "", (), (), False, frozenset(), frozenset(), frozenset(), {}, {}, {})


def _ops(document: dict[str, Any], key: str, inherited: frozenset[str] = frozenset()) -> frozenset[str]:
    """Return the ops under `key`.

    A list replaces the inherited ones; a table of `add` and `remove` edits them."""
    if key not in document:
        return inherited
    if not isinstance(document[key], dict):
        names = documents.field(document, key, list, [])
        return frozenset(op for name in names for op in vocabulary.resolve(name))
    edits = documents.table(document[key], ("add", "remove"))
    added, removed = _ops(edits, "add"), _ops(edits, "remove")
    if stray := sorted(removed - inherited):
        raise ValueError(f"{key} cannot remove {stray[0]!r}, which it does not inherit; delete that name")
    if both := sorted(added & removed):
        raise ValueError(f"{key} both adds and removes {both[0]!r}; delete one")
    return (inherited | added) - removed


def _spellings(table: dict[str, Any]) -> dict[DType, str]:
    """Return the keys of a table, by the dtype that each spells."""
    keys: dict[DType, str] = {}
    for key in table:
        if (dtype := as_float_dtype(key)) not in CASTABLE:
            raise ValueError(f"{key!r} always runs exactly, on any device; remove that key")
        if keys.setdefault(dtype, key) != key:
            raise ValueError(f"the keys {keys[dtype]!r} and {key!r} name the same dtype; remove one")
    return keys


def _arithmetic(document: dict[str, Any], base: Profile) -> dict[tuple[str | None, DType], str]:
    by_kind = documents.section(document, "arithmetic", ("matmul", "conv"))
    modes = dict(base.arithmetic)
    for kind in by_kind:
        by_dtype = documents.field(by_kind, kind, dict, {})
        for dtype, key in _spellings(by_dtype).items():
            spelling = _SHORT_SPELLINGS.get(str(by_dtype[key]).strip().lower(), by_dtype[key])
            modes[kind, dtype] = documents.choice("matrix arithmetic", spelling, ARITHMETICS)
            if modes[kind, dtype] == "bfloat16" and dtype == FLOAT16:
                raise ValueError(f"only fp32 operands can be rounded to bfloat16; remove {kind}.{key}")
    return {product: mode for product, mode in modes.items() if mode != "exact"}


def _missing_kernels(document: dict[str, Any], name: str, base: Profile) -> dict[DType, frozenset[str]]:
    table = documents.field(document, name, dict, {})
    missing = dict(getattr(base, name))
    for key in _spellings(table).values():
        dtype = as_low_dtype(key)
        missing[dtype] = _ops(table, key, missing.get(dtype, frozenset()))
    return missing


def _dtypes(document: dict[str, Any], name: str, base: Profile) -> frozenset[DType]:
    named = documents.field(document, name, list, getattr(base, name))
    return frozenset(_spellings(dict.fromkeys(map(str, named))))


def _with_sources(profile: Profile, base: Profile, own: dict[str, Any]) -> Profile:
    """Return the profile with its sources. A fact that it changes no longer has the inherited one."""
    changed = {
        topic: f"Changed by {profile.name}, which gives no source. The rest is as in {base.name}."
        for topic, names in _TOPICS.items()
        if base is not _BLANK and any(getattr(profile, name) != getattr(base, name) for name in names)
    }
    given = {topic.lower(): str(source) for topic, source in own.items()}
    return replace(profile, sources={**base.sources, **changed, **given})


def _hardware(document: dict[str, Any]) -> Hardware:
    table = documents.section(document, "hardware", Hardware._fields)
    patterns = documents.field(table, "patterns", list, [])
    return Hardware(documents.field(table, "device_type", str, ""), tuple(map(str, patterns)))


def read_profile(path: Path, source: str, heirs: tuple[Path, ...] = ()) -> Profile:
    """Read a profile file and those that it extends.

    `heirs` are the files being read that extend this one."""
    text = read_text(path, "profile file")
    parent, recipe_names = _named_files(text, path)
    if parent is None and not recipe_names:
        return _parse(text, path, source, _BLANK, ())
    with documents.naming_file("profile file", path):
        if path in heirs:
            raise ValueError("it extends itself; remove one `extends` of that circle")
        base = _BLANK if parent is None else _base(parent, (*heirs, path))
        own = tuple(recipes.get_recipe(name) for name in recipe_names if name != _ANY_RECIPE)
    return _parse(text, path, source, base, own)


def _base(name: str, heirs: tuple[Path, ...]) -> Profile:
    """Return the profile that an `extends` key names."""
    if documents.is_path(name):
        path = Path(name).resolve()
        return read_profile(path, str(path), heirs)
    return builtin_profile(name) if heirs[-1].parent == _FOLDER else profile_named(name)


@functools.lru_cache(maxsize=64)
def _named_files(text: str, path: Path) -> tuple[str | None, tuple[str, ...]]:
    """Return the profile that this one extends, and its recipes.

    Those may change while this text does not."""
    with documents.parsing(text, path, "profile file", _KEYS, FORMAT_VERSION) as document:
        parent = documents.field(document, "extends", str, None)
        names = documents.field(document, "recipes", list, [])
        return (
            parent and documents.beside(path.parent, parent),
            tuple(documents.beside(path.parent, str(name)) for name in names),
        )


@functools.lru_cache(maxsize=64)  # by its text: two saves can share a size and a timestamp
def _parse(text: str, path: Path, source: str, base: Profile, own_recipes: tuple[Recipe, ...]) -> Profile:
    with documents.parsing(text, path, "profile file", _KEYS, FORMAT_VERSION) as document:
        lists = documents.section(document, "lists", _LISTS)
        white, black, black_at_o2 = (_ops(lists, key, getattr(base, key)) for key in _LISTS)
        if both := sorted(white & (black | black_at_o2)):
            raise ValueError(f"{both[0]!r} is on both the white and a black list; remove it from one")
        dtypes = tuple(
            dict.fromkeys(map(as_low_dtype, documents.field(document, "dtypes", list, base.dtypes)))
        )
        if not dtypes:
            raise ValueError('it names no 16-bit dtype; add dtypes = ["float16"]')
        overflow = document.get("overflow", base.overflow)
        sources = documents.field(document, "sources", dict, {})
        inherits_recipes = "recipes" not in document
        emulates = base.emulates_recipes if inherits_recipes else _ANY_RECIPE in document["recipes"]
        profile = Profile(
            name=documents.field(document, "name", str, path.stem),
            source=source,
            path=path,
            description=documents.field(document, "description", str, ""),
            aliases=tuple(map(str, documents.field(document, "aliases", list, []))),
            dtypes=dtypes,
            saturates=documents.choice("overflow", overflow, ("inf_nan", "saturate")) == "saturate",
            white=white,
            black=black,
            black_at_o2=black_at_o2,
            missing_kernels=_missing_kernels(document, "missing_kernels", base),
            arithmetic=_arithmetic(document, base),
            sources={},
            recipes=base.recipes if inherits_recipes else own_recipes,
            emulates_recipes=emulates,
            hardware=_hardware(document),
            lineage=(path, *base.lineage),
            missing_backward_kernels=_missing_kernels(document, "missing_backward_kernels", base),
            flushed_subnormals=_dtypes(document, "flushed_subnormals", base),
            blind_finite_check=_dtypes(document, "blind_finite_check", base),
        )
        return _with_sources(profile, base, sources)


@functools.cache
def builtin_profile(name: str) -> Profile:
    return read_profile(_FOLDER / f"{name}.toml", name)


@functools.cache
def builtin_profiles() -> tuple[Profile, ...]:
    """Return the device profiles that come with amp, in order of name."""
    return tuple(builtin_profile(path.stem) for path in sorted(_FOLDER.glob("*.toml")))


@functools.cache
def _by_name() -> dict[str, Profile]:
    return {name: profile for profile in builtin_profiles() for name in (profile.name, *profile.aliases)}


def profile_named(device: object) -> Profile:
    """Return the built-in profile for a name or an alias, such as `"npu"` or `"gpu:0"`."""
    name = re.sub(r":\d+$", "", str(device).strip().lower()).replace("_", "-")
    if name in _OTHER_DEVICE_TYPES:
        return builtin_profile(UNKNOWN_DEVICE)
    if name not in _by_name():
        raise unknown("device", device, _by_name(), "The path of a .toml profile works too.")
    return _by_name()[name]
