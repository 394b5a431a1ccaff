"""From call sites to list entries, with siblings merged into globs."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from amp.policy import Policy, entries
from amp.tuning.comparison import Site


def entry_for(site: Site) -> str:
    """An op of the outermost module, or of none, has no path and takes a bare entry."""
    return site.op + "@" + re.sub(r"[*?[]", r"[\g<0>]", site.module) if site.module else site.op


def covered(entry: str, sites: Iterable[Site]) -> list[Site]:
    return [site for site in sites if entries.matches(entry, *site)]


def family(site: Site) -> str:
    """The entry that names the site in every numbered sibling of its module."""
    return re.sub(r"(?<=[@.])\d+(?=\.|$)", "*", entry_for(site))


def _glob(members: list[Site], digits: bool) -> str | None:
    """One entry for siblings: where their paths differ, `*` or else a class such as `[357]`."""
    columns = zip(*(entry_for(site).partition("@")[2].split(".") for site in members), strict=True)
    parts = [sorted(set(column)) for column in columns]
    if digits and any(len(part) > 1 and max(map(len, part)) > 1 for part in parts):
        return None
    spelt = [part[0] if len(part) == 1 else f"[{''.join(part)}]" if digits else "*" for part in parts]
    return f"{members[0].op}@{'.'.join(spelt)}"


def merged(chosen: Collection[Site], everywhere: Collection[Site]) -> dict[str, list[Site]]:
    """Entries for the chosen sites. A glob is used only where it reaches no other site of the step."""
    families: dict[str, list[Site]] = {}
    for site in chosen:
        families.setdefault(family(site), []).append(site)
    found: dict[str, list[Site]] = {}
    for members in families.values():
        others = [site for site in everywhere if site.op == members[0].op and site not in chosen]
        if not others and sum(site.op == members[0].op for site in chosen) > len(members):
            found.setdefault(members[0].op, []).extend(members)
            continue
        globs = (_glob(members, digits) for digits in (False, True) if len(members) > 1 and members[0].module)
        if glob := next((each for each in globs if each and not covered(each, others)), None):
            found[glob] = members
        else:
            for site in members:
                found.setdefault(entry_for(site), []).append(site)
    return found


def with_black(
    base: Policy, reasons: Mapping[Site, str], sites: Mapping[Site, bool]
) -> tuple[Policy, dict[str, str]]:
    """`base` with these sites in fp32, and each new entry's reason.

    `sites` holds every 16-bit site of the step, with whether a list lowers it."""
    black = merged(reasons, sites)
    notes = {
        entry: reasons[members[0]] + f" (and {len(members) - 1} more like it)" * (len(members) > 1)
        for entry, members in black.items()
    }
    # An entry reaches into child modules, so those that may stay in 16 bits are named again.
    free = [site for site, lowered in sites.items() if lowered and site.module and site not in reasons]
    caught = {site: None for entry in black for site in covered(entry, free)}
    white = {
        entry_for(site): "safe in 16 bits, unlike the same op in the module around it" for site in caught
    }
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
    )
    return policy, {**white, **notes}
