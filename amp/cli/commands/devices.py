"""`amp devices`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from amp.cli import options
from amp.cli.terminal import console, print_json, print_table
from amp.policy.devices import get_profile
from amp.policy.profile_files import Profile, builtin_profiles
from amp.policy.recipes import builtin_recipes
from amp.support.dtypes import SHORT_NAMES
from amp.support.messages import printable


def _describe(profile: Profile) -> dict[str, Any]:
    recipes = builtin_recipes().values() if profile.emulates_recipes else profile.recipes
    return {
        "name": profile.name,
        "aliases": list(profile.aliases),
        "description": profile.description,
        "dtypes": [dtype.name for dtype in profile.dtypes],
        "overflow": profile.overflow,
        "arithmetic": {
            f"{SHORT_NAMES[dtype]} {kind}": mode for (kind, dtype), mode in profile.arithmetic.items()
        },
        "flushed_subnormals": sorted(dtype.name for dtype in profile.flushed_subnormals),
        "recipes": [each.name for each in recipes],
        "file": str(profile.path),
        "sources": dict(profile.sources),
    }


def _arithmetic(described: dict[str, Any]) -> str:
    by_mode: dict[str, list[str]] = {}
    for product, mode in described["arithmetic"].items():
        by_mode.setdefault(mode, []).append(product)
    modes = "; ".join(f"{mode} for {', '.join(products)}" for mode, products in by_mode.items()) or "exact"
    flushed = ", ".join(described["flushed_subnormals"])
    return f"{modes}; no subnormals in {flushed}" if flushed else modes


def _print_recipes(profiles: Sequence[Profile]) -> None:
    own = {recipe for profile in profiles for recipe in profile.recipes}
    rows = [
        (recipe.name, ", ".join(each.name for each in profiles if recipe in each.recipes), recipe.description)
        for recipe in sorted(own, key=str)
    ]
    if rows:
        print_table(("recipe", "runs on", "factors"), rows)
    if emulating := [profile.name for profile in profiles if profile.emulates_recipes]:
        console().print(printable(f"Any recipe is emulated on: {', '.join(emulating)}."))


def devices(
    name: Annotated[
        str | None, typer.Argument(help="Show this profile alone, with its file and sources.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the device profiles and their recipes."""
    chosen = builtin_profiles() if name is None else (get_profile(name),)
    profiles = list(map(_describe, chosen))
    if as_json:
        print_json(profiles)
        return
    names = [(each["name"], ", ".join(each["aliases"]), each["description"]) for each in profiles]
    print_table(("profile", "also", "device"), names)
    numerics = [
        (each["name"], ", ".join(each["dtypes"]), each["overflow"], _arithmetic(each)) for each in profiles
    ]
    print_table(("profile", "dtypes", "overflow", "matrix arithmetic"), numerics)
    _print_recipes(chosen)
    if name is not None:
        print_table(("fact", "source"), [*profiles[0]["sources"].items(), ("file", profiles[0]["file"])])
    console().print(
        "On a CPU, a device's profile is an emulation. `amp probe` holds one against real hardware."
    )
