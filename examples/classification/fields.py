"""Checked values of a config. A schema maps each key to a nested schema, or to its check and its default."""

from __future__ import annotations

import math
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from user_input import choice, unknown

Check = Callable[[Any], Any]
Schema = Mapping[str, Any]
REQUIRED = object()
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def _refuse(wanted: str, value: Any) -> ValueError:
    return ValueError(f"must be {wanted}, not {reprlib.repr(value)}")


def text(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise _refuse("text", value)
    return str(value).strip()


def flag(value: Any) -> bool:
    if not isinstance(value, str | int) or (spelling := text(value).lower()) not in _BOOLEANS:
        raise _refuse("true or false", value)
    return _BOOLEANS[spelling]


def number(value: Any) -> float:
    """Parse a number, also `1./255.`, as PaddleClas does, and `0x2A`. A leading zero changes nothing."""
    try:
        top, slash, bottom = text(value).replace("_", "").partition("/")
        has_base = top.lstrip("+-").startswith(("0x", "0b"))
        result = float(int(top, 0) if has_base else top)
        if slash:
            result /= float(bottom)
    except (ValueError, ArithmeticError):
        result = math.nan
    if not math.isfinite(result):
        raise _refuse("a number", value)
    return result


def within(least: float, most: float = math.inf, whole: bool = False) -> Check:
    def check(value: Any) -> float:
        result = number(value)
        if not least <= result <= most or (whole and not result.is_integer()):
            kind = "a whole number" if whole else "a number"
            upper = f" to {most:g}" if math.isfinite(most) else ""
            raise _refuse(f"{kind} from {least:g}{upper}", value)
        return int(result) if whole else result

    return check


count = within(1, whole=True)
whole = within(0, whole=True)
amount = within(0)


def byte_count(value: Any) -> int:
    match = re.fullmatch(r"(0x[\da-f_]+|[\d._+e]{1,30}) *([kmg]i?|)b?", text(value).lower())
    if match is None:
        raise _refuse("a size such as 300MB or 2GiB", value)
    return int(amount(match[1]) * _UNITS[match[2]])


def one_of(*names: str) -> Check:
    return lambda value: choice("value", text(value), names)


def list_of(check: Check, length: int | None = None) -> Check:
    def check_each(value: Any) -> list[Any]:
        if not isinstance(value, list | tuple) or length not in (None, len(value)):
            raise _refuse(f"a list of {length} values" if length else "a list", value)
        return [check(item) for item in value]

    return check_each


def section(given: Any, schema: Schema, prefix: str = "") -> dict[str, Any]:
    """Return every key of the schema with its checked value. An empty value means the default."""
    if not isinstance(given := {} if given is None else given, dict):
        raise ValueError(f"{prefix.rstrip('.') or 'it'} {_refuse('lines of key: value', given)}")
    for key in given:
        if key not in schema:
            raise unknown("key", f"{prefix}{key}", [prefix + each for each in schema])
    checked = {}
    for key, rule in schema.items():
        value = given.get(key)
        if isinstance(rule, Mapping):
            checked[key] = section(value, rule, f"{prefix}{key}.")
        elif value is None or value == "":
            if rule[1] is REQUIRED:
                raise ValueError(f"{prefix}{key} is missing; add it")
            checked[key] = rule[1]
        else:
            try:
                checked[key] = rule[0](value)
            except ValueError as error:
                raise ValueError(f"{prefix}{key}: {error}") from None
    return checked
