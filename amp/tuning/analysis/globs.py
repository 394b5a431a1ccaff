"""From call sites to list entries, with siblings merged into globs."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from glob import escape as glob_escape
from typing import NamedTuple

from amp.policy import entries
from amp.policy.policy import Policy
from amp.tuning.replay.comparison import Site


def entry_for(site: Site) -> str:
    """Return the list entry that names one site. An op with no module path takes a bare entry."""
    return f"{site.op}@{glob_escape(site.module)}" if site.module else site.op


def covered(entry: str, sites: Iterable[Site]) -> list[Site]:
    """Return the sites that an entry matches."""
    return [site for site in sites if entries.matches(entry, *site)]


def family(site: Site) -> str:
    """Return the entry that names the site in every numbered sibling of its module."""
    return re.sub(r"(?<=[@.])\d+(?=\.|$)", "*", entry_for(site))


def by_family(sites: Iterable[Site]) -> list[list[Site]]:
    """Group the sites that differ only in the numbers of their paths, as repeated layers do."""
    families: dict[str, list[Site]] = {}
    for site in sites:
        families.setdefault(family(site), []).append(site)
    return list(families.values())


def _digit_class(numbers: list[str]) -> str:
    """Return a glob for numbers that differ in their last digit: `1[025]`, or `[2-7]` for a run."""
    last = "".join(number[-1] for number in numbers)
    is_run = len(last) > 3 and last in "0123456789"
    digits = f"{last[0]}-{last[-1]}" if is_run else last
    return f"{numbers[0][:-1]}[{digits}]"


def _glob(members: list[Site], digits: bool) -> str | None:
    """Return one entry for siblings: where their paths differ, `*` or else a class such as `[357]`."""
    columns = zip(*(entry_for(site).partition("@")[2].split(".") for site in members), strict=True)
    parts = [sorted(set(column)) for column in columns]
    if digits and any(len({(len(name), name[:-1]) for name in part}) > 1 for part in parts):
        return None
    spelt = [part[0] if len(part) == 1 else _digit_class(part) if digits else "*" for part in parts]
    return f"{members[0].op}@{'.'.join(spelt)}"


def _grouped_by_tens(members: list[Site]) -> list[list[Site]]:
    """Group the siblings whose paths differ only in the last digit of their first number."""
    groups: dict[str, list[Site]] = {}
    for site in members:
        decade = re.sub(r"(?<=[@.])(\d*)\d(?=\.|$)", r"\1#", entry_for(site), count=1)
        groups.setdefault(decade, []).append(site)
    return list(groups.values())


def _family_entries(chosen: Iterable[Site], others: list[Site]) -> dict[str, list[Site]]:
    """Return a glob for each family if it matches none of `others`, or else one for each ten siblings."""
    found: dict[str, list[Site]] = {}
    for members in by_family(chosen):
        globs = (_glob(members, digits) for digits in (False, True) if len(members) > 1 and members[0].module)
        if glob := next((each for each in globs if each and not covered(each, others)), None):
            found[glob] = members
            continue
        for group in _grouped_by_tens(members):
            glob = _glob(group, True) if len(group) > 1 else None
            for site in group:
                found.setdefault(glob or entry_for(site), []).append(site)
    return found


def _ancestors(path: str) -> list[str]:
    """Return the paths from the outermost module down to this one."""
    return list(itertools.accumulate(path.split("."), "{}.{}".format))


def _container_entries(chosen: list[Site], others: list[Site]) -> dict[str, list[Site]]:
    """Return entries for the outermost modules in which the op is chosen throughout."""
    mixed = {path for site in others if site.module for path in _ancestors(site.module)}
    within: dict[Site, list[Site]] = {}
    for site in chosen:
        clear = (path for path in _ancestors(site.module) if path not in mixed) if site.module else iter(())
        within.setdefault(Site(site.op, next(clear, site.module)), []).append(site)
    return {
        entry: [site for container in containers for site in within[container]]
        for entry, containers in _family_entries(within, others).items()
    }


def merged(chosen: Collection[Site], everywhere: Collection[Site]) -> dict[str, list[Site]]:
    """Return few entries that match the chosen sites, and no other site of the step."""
    found: dict[str, list[Site]] = {}
    for op in dict.fromkeys(site.op for site in chosen):
        members = [site for site in chosen if site.op == op]
        others = [site for site in everywhere if site.op == op and site not in chosen]
        if not others and op != entries.ANY_OP and len(set(map(family, members))) > 1:
            found[op] = members
        else:
            exact = _family_entries(members, others)
            coarse = _container_entries(members, others)
            found |= coarse if len(coarse) < len(exact) else exact
    return found


class Reason(NamedTuple):
    """Why a site needs fp32. Reasons with one template are of one kind."""

    template: str
    details: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.template.format(*self.details)


OVERFLOWS = "overflows: reaches {}"


def _summarise_reasons(reasons: list[Reason]) -> str:
    """Return one reason of each kind, overflows first, and how many more are like it."""
    if len(set(reasons)) == 1:
        return str(reasons[0])
    kinds: dict[str, list[Reason]] = {}
    for reason in sorted(reasons, key=lambda reason: reason.template != OVERFLOWS):
        kinds.setdefault(reason.template, []).append(reason)
    return "; ".join(
        f"{first} (and {len(rest)} more like it)" if rest else str(first) for first, *rest in kinds.values()
    )


def _from_any_root(entry: str, site: Site, roots: Collection[str]) -> str:
    """Rewrite an entry so that it also matches the site in a block that has no `model=`.

    There a path starts at the outermost module that was called, which may be one of `roots`."""
    op, glob = entries.split(entry)
    depths = [path.count(".") + 1 for path in _ancestors(site.module or "") if path in roots]
    return f"{op}@*{'.'.join(glob.split('.')[max(depths) :])}" if depths and glob else entry


def with_black(
    base: Policy, reasons: Mapping[Site, Reason], sites: Mapping[Site, bool], roots: Collection[str] = ()
) -> tuple[Policy, dict[str, str]]:
    """Return `base` with these sites in fp32, and each new entry's reason.

    `sites` holds every 16-bit site of the step, with whether a list or the level forces that. `roots` are
    the modules that may be called by themselves."""
    black: dict[str, list[Site]] = {}
    for entry, members in merged(reasons, sites).items():
        for site in members:
            black.setdefault(_from_any_root(entry, site, roots), []).append(site)
    notes = {
        entry: _summarise_reasons([reasons[site] for site in members]) for entry, members in black.items()
    }
    # An entry reaches into child modules, so those that may stay in 16 bits are named again.
    free = [site for site, forced in sites.items() if forced and site.module and site not in reasons]
    caught = {site: None for entry in black for site in covered(entry, free)}
    white: dict[str, str] = {}
    if roots and len(caught) > 1:  # namesakes under another root, such as a decoder's layers
        for entry, members in merged(caught, sites).items():
            if all(entries.precedence(entry) > entries.precedence(ours) for ours in black):
                white[entry] = "safe in 16 bits, unlike its namesake"
                caught = {site: None for site in caught if site not in members}
    for site in caught:
        # `op@*` leaves to the bare entry just the calls that have no path, and loses to any longer glob.
        if Site(site.op, None) in reasons and Site(site.op, "") not in reasons:
            white[f"{site.op}@*"] = "safe in 16 bits, unlike the same op where it has no path"
        else:
            white[entry_for(site)] = "safe in 16 bits, unlike the same op in the module around it"
    overruled = {
        entry
        for entry in base.custom_white_list
        for ours, members in black.items()
        if entries.precedence(entry) >= entries.precedence(ours) and covered(entry, members)
    }
    policy = replace(
        base,
        custom_white_list=(base.custom_white_list - overruled | set(white)) - set(black),
        custom_black_list=base.custom_black_list - set(white) | set(black),
        keep_16bit=base.keep_16bit - set(black),
    )
    return policy, {**white, **notes}
