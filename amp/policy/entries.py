"""Custom list entries: `op` or `op@module.glob`."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase

from amp.policy import vocabulary

ANY_OP = "*"


def normalise(entries: Iterable[str] | None, argument: str) -> frozenset[str]:
    """Return the entries with each alias replaced by its op's own name."""
    if entries is None:
        return frozenset()
    if isinstance(entries, str | bytes) or not isinstance(entries, Iterable):
        raise TypeError(
            f"{argument} takes a set of op names, not the bare value {entries!r}; write {{{entries!r}}}"
        )
    return frozenset(canonical for entry in entries for canonical in _canonical(entry))


def _canonical(entry: str) -> list[str]:
    """Return the entry once for each op that it names, under that op's own name."""
    if not isinstance(entry, str) or "@" not in entry:
        if entry == ANY_OP:
            raise ValueError("the entry '*' needs a module path, as in '*@lm_head'; '*@*' names every module")
        return list(vocabulary.resolve(entry))
    op, glob = (part.strip() for part in split(entry))
    if not op or not glob:
        raise ValueError(f"the entry {entry!r} needs an op and a module path, as in 'linear@encoder.*'")
    return [f"{name}@{glob}" for name in ((ANY_OP,) if op == ANY_OP else vocabulary.resolve(op))]


def split(entry: str) -> tuple[str, str]:
    """Return the op and the glob, which is empty for a bare entry."""
    op, _, glob = entry.partition("@")
    return op, glob


def covers(glob: str, module: str) -> bool:
    """Return whether the glob matches the module's path, or the path of a module that holds it."""
    # Paths leave peft's wrappers out, but an entry copied from named_modules() has their names in front.
    spellings = (glob, glob.removeprefix("base_model.model."))
    return any(fnmatchcase(module, each) or fnmatchcase(module, each + ".*") for each in spellings)


def covers_any(glob: str, modules: Iterable[str]) -> bool:
    return any(covers(glob, module) for module in modules)


def covered_whole(listed: Iterable[str], modules: Iterable[str]) -> list[str]:
    """Return the modules that a `*@` entry among these covers."""
    globs = [glob for op, glob in map(split, listed) if op == ANY_OP]
    return [module for module in modules if any(covers(glob, module) for glob in globs)]


def matches(entry: str, op: str, module: str | None) -> bool:
    """Return whether the entry applies to this op inside this module."""
    named, glob = split(entry)
    return named in (op, ANY_OP) and (not glob or (module is not None and covers(glob, module)))


def precedence(entry: str) -> tuple[int, bool]:
    """Return a key that ranks entries: the longest glob wins, so scoped beats bare, and then a named op."""
    op, glob = split(entry)
    return len(glob), op != ANY_OP
