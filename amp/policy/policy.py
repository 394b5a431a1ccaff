"""`Policy`: a device, a dtype, a level, custom lists and a recipe, as one frozen value."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from amp.formats.recipes import Recipe
from amp.policy import devices, documents, entries, recipes, vocabulary
from amp.policy.decision import Decision, decide, for_shapes
from amp.policy.profile_files import Profile, builtin_profiles
from amp.policy.vocabulary import OPS
from amp.support.dtypes import FLOAT16, FLOAT32, LOW, DType, as_dtype, as_float_dtype, as_low_dtype
from amp.support.files import PathLike, read_text, write_text
from amp.support.messages import printable
from amp.support.scales import as_scale

LEVELS = ("O0", "OD", "O1", "O2")
_LISTS = ("custom_white_list", "custom_black_list", "keep_16bit")
_FORMAT_VERSION = 3  # 2 added recipes, and 3 the loss scale


@dataclass(frozen=True, init=False, repr=False)
class Policy:
    """What runs in which precision. Without a device it takes the default one when it is used."""

    device: str | None
    dtype: DType
    level: str
    custom_white_list: frozenset[str]
    custom_black_list: frozenset[str]
    use_promote: bool
    recipe: str | None = None  # the name of a built-in recipe, or the absolute path of a user's file
    keep_16bit: frozenset[str] = frozenset()
    loss_scale: float | None = field(default=None, compare=False)  # what a `GradScaler` starts from
    quantisation: Recipe | None = field(default=None, init=False)  # what `recipe` said when it was read

    def __init__(
        self,
        device: PathLike | None = None,
        dtype: object = "float16",
        level: str = "O1",
        custom_white_list: Iterable[str] | None = None,
        custom_black_list: Iterable[str] | None = None,
        use_promote: bool = True,
        *,
        recipe: PathLike | Recipe | None = None,
        keep_16bit: Iterable[str] | None = None,
        loss_scale: float | None = None,
    ) -> None:
        white = entries.normalise(custom_white_list, "custom_white_list")
        black = entries.normalise(custom_black_list, "custom_black_list")
        if both := sorted(white & black):
            raise ValueError(f"{both[0]!r} is on both the custom white and black list; remove it from one")
        kept = entries.normalise(keep_16bit, "keep_16bit")
        if both := sorted(kept & black):
            raise ValueError(
                f"{both[0]!r} is on both keep_16bit and the custom black list, which means fp32; "
                "remove it from one"
            )
        quantisation = None if recipe is None else recipes.get_recipe(recipe)
        if use_promote not in (True, False):
            raise TypeError(f"use_promote must be True or False, not {use_promote!r}")
        level = documents.choice("level", level, LEVELS)
        if level == "O0" and as_float_dtype(dtype) not in LOW:
            dtype = FLOAT16  # nothing is cast, so any float will do
        profile = None if device is None else devices.get_profile(device)
        vars(self).update(
            device=profile and profile.source,
            dtype=as_low_dtype(dtype),
            level=level,
            custom_white_list=white,
            custom_black_list=black,
            use_promote=bool(use_promote),
            recipe=quantisation and quantisation.source,
            keep_16bit=kept,
            loss_scale=None if loss_scale is None else as_scale(loss_scale, "loss_scale"),
            quantisation=quantisation,
        )
        if profile is not None:
            self.require_support(profile)

    def __repr__(self) -> str:
        settings = {**self._settings(), "loss_scale": self.loss_scale}
        shown = {key: value for key, value in settings.items() if value not in (None, [])}
        return f"Policy({', '.join(f'{key}={value!r}' for key, value in shown.items())})"

    def _settings(self) -> dict[str, Any]:
        """Return, as plain data, the arguments that decide what runs in which precision."""
        lists = {key: sorted(getattr(self, key)) for key in _LISTS}
        plain = {"device": self.device, "dtype": self.dtype.name, "level": self.level}
        return {**plain, "use_promote": self.use_promote, "recipe": self.recipe, **lists}

    @property
    def profile(self) -> Profile:
        """Return the profile that applies to data on the CPU."""
        return devices.get_profile(self.device or devices.get_device())

    @property
    def scoped_entries(self) -> frozenset[str]:
        """Return the entries of the three lists that name modules, such as `linear@lm_head`."""
        listed = self.custom_white_list | self.custom_black_list | self.keep_16bit
        return frozenset(entry for entry in listed if "@" in entry)

    def require_support(self, profile: Profile) -> None:
        """Raise ValueError if the device lacks the policy's dtype or recipe."""
        if self.level != "O0" and self.dtype not in profile.dtypes:
            others = [other.name for other in builtin_profiles() if self.dtype in other.dtypes]
            raise ValueError(
                f"{profile.name} has no {self.dtype.name}; use dtype={profile.dtypes[0].name!r}, "
                f"or a device that has it: {', '.join(others)}"
            )
        if self.level != "O0" and (recipe := self.quantisation) and not profile.runs(recipe):
            others = [other.name for other in builtin_profiles() if other.runs(recipe)]
            own = ", ".join(each.name for each in profile.recipes)
            raise ValueError(
                f"{profile.name} lacks the recipe {recipe.name}; "
                + (f"use one of its own ({own}), or " if own else "it has none, so use ")
                + f"a device that has it: {', '.join(others)}"
            )

    def explain(
        self,
        op: str,
        *input_dtypes: object,
        module: str | None = None,
        shapes: Sequence[Sequence[int]] | None = None,
    ) -> Decision:
        """Return the dtype that `op` runs in on these inputs (float32 if none is given), and the reason.

        With the `shapes` of its input and its weight, it also says whether the recipe can take them."""
        profile = self.profile
        self.require_support(profile)
        dtypes = tuple(map(as_dtype, input_dtypes)) or (FLOAT32,)
        name = vocabulary.resolve(op)[0]
        decision = decide(self, profile, name, dtypes, () if module is None else (module,))
        if shapes is None:
            return decision
        if len(shapes) < 2 or not all(isinstance(shape, Sequence) for shape in shapes):
            raise ValueError(
                f"shapes takes those of the input and the weight, as in [(32, 64), (16, 64)], not {shapes!r}"
            )
        return for_shapes(decision, name, shapes[0], shapes[1])

    def save(self, path: PathLike, *, reasons: Mapping[str, str] | None = None, header: str = "") -> None:
        """Write a TOML file. `reasons` gives entries a comment, and `header` the file."""
        import tomlkit  # 30 ms that a run which never saves need not pay

        document = tomlkit.document()
        for line in header.splitlines():
            document.add(tomlkit.comment(printable(line)))
        settings = {**self._settings(), "loss_scale": self.loss_scale}
        has_recipe = self.recipe is not None or bool(self.keep_16bit)
        oldest_that_holds_it = 3 if self.loss_scale is not None else 2 if has_recipe else 1
        document["format_version"] = oldest_that_holds_it
        if not has_recipe:
            del settings["keep_16bit"]
        for key in ("device", "recipe"):
            if settings[key] and Path(settings[key]).parent == Path(path).resolve().parent:
                settings[key] = f"./{Path(settings[key]).name}"  # so that the files can move together
            if settings[key]:
                settings[key] = documents.toml_string(settings[key])
        for key in settings.keys() & _LISTS:
            listed = tomlkit.array()
            for entry in settings[key]:
                reason = (reasons or {}).get(entry)
                listed.add_line(documents.toml_string(entry), comment=printable(reason) if reason else None)
            if settings[key]:
                listed.add_line(indent="")
            settings[key] = listed
        document.update({key: value for key, value in settings.items() if value is not None})
        write_text(path, tomlkit.dumps(document))

    @staticmethod
    def load(path: PathLike) -> Policy:
        """Read a file that `save` or a person wrote. The paths in it are relative to that file."""
        policy = _parse(read_text(path, "policy file"), os.fspath(path), Path(path).resolve().parent)
        return replace(policy) if documents.is_path(policy.recipe or "") else policy  # which may be edited


@functools.lru_cache(maxsize=32)  # a training loop names the same file on every step
def _parse(text: str, path: str, folder: Path) -> Policy:
    keys = [each.name for each in fields(Policy) if each.init]
    with documents.parsing(text, path, "policy file", keys, _FORMAT_VERSION) as document:
        device, recipe = (documents.field(document, key, str, None) for key in ("device", "recipe"))
        return Policy(
            device and documents.beside(folder, device),
            documents.field(document, "dtype", str, "float16"),
            documents.field(document, "level", str, "O1"),
            documents.field(document, "custom_white_list", list, None),
            documents.field(document, "custom_black_list", list, None),
            documents.field(document, "use_promote", bool, True),
            recipe=recipe and documents.beside(folder, recipe),
            keep_16bit=documents.field(document, "keep_16bit", list, None),
            loss_scale=document.get("loss_scale"),
        )


def all_in_fp32(policy: Policy) -> Policy:
    """Return a policy that runs every op in fp32. Unlike O0, it keeps the device's own arithmetic."""
    white = [op for op, info in OPS.items() if op in policy.profile.white or info.default_list == "white"]
    return Policy(policy.device, policy.dtype, "O1", custom_black_list=white)
