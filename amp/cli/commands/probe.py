"""`amp probe`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from amp.cli import options, subjects
from amp.cli.terminal import console, print_json, print_table, progress
from amp.policy import devices
from amp.policy.profile_files import Profile
from amp.probing.differences import Difference, differences
from amp.probing.results import Measurements, OpResult, short_name
from amp.support.messages import printable

_WORDS = {"inf": "inf", "nan": "NaN", "overflow": "an overflow"}


def _print_numerics(found: Measurements) -> None:
    def rounding(kind: str, dtype: str) -> str:
        if (each := found.arithmetic.get(kind, {}).get(dtype)) is None:
            return "not measured"
        return f"{each.mode or 'unknown'}{', toward zero' if each.toward_zero else ''}"

    def check(dtype: str) -> str:
        seen = found.finite_check.get(dtype)
        return "no kernel" if seen is None else ", ".join(_WORDS[x] for x in seen if seen[x]) or "nothing"

    rows = [
        (
            short_name(x),
            rounding("matmul", x),
            rounding("conv", x),
            "flushed" if flushes else "kept",
            check(x),
        )
        for x, flushes in found.flushes_subnormals.items()
    ]
    print_table(("dtype", "matmul operands", "conv operands", "subnormals", "the fused check sees"), rows)


def _cells(result: OpResult) -> tuple[str, str]:
    """Return an op's speed and error in one dtype, or what keeps it from having them."""
    if result.kernels != "both":
        return {"none": "no kernel", "forward only": "no backward"}.get(result.kernels, result.kernels), ""
    return "" if result.speed is None else f"{result.speed:.2f}", f"{result.error:.1e}"


def _print_ops(found: Measurements) -> None:
    dtypes = [dtype for dtype, is_there in found.dtypes.items() if is_there]
    rows = [
        (
            op,
            next((each.autocast for each in by_dtype.values() if each.autocast), ""),
            *(cell for dtype in dtypes for cell in _cells(by_dtype[dtype])),
        )
        for op, by_dtype in found.ops.items()
    ]
    columns = (f"{short_name(dtype)} {what}" for dtype in dtypes for what in ("speed", "error"))
    print_table(("op", "torch.autocast", *columns), rows)


def _print_differences(found: Sequence[Difference], profile: Profile, crashed: set[str]) -> None:
    """Print the differences, with the ops that differ in one way in one row."""
    groups: dict[tuple[str, str, str, str, bool], list[str]] = {}
    for each in found:
        is_refusal = (
            each.key.startswith("missing_") and each.measured == "yes" and each.subject not in crashed
        )
        key = (
            each.key,
            each.profile,
            each.measured,
            "it raised" if is_refusal else each.reason,
            each.is_adopted,
        )
        groups.setdefault(key, []).append(each.subject)
    rows = [
        (key, ", ".join(names), said, measured, reason, "changes it" if is_adopted else "keeps it")
        for (key, said, measured, reason, is_adopted), names in groups.items()
    ]
    print_table(("key", "of", profile.name, "measured", "since", "-o"), rows)


def _print_report(found: Measurements, profile: Profile, disagreements: Sequence[Difference]) -> None:
    def say(text: str) -> None:
        console().print(printable(text), soft_wrap=True)

    device = found.device
    _print_ops(found)
    say("Speed is over fp32's, for both passes with their casts. Error is the result's, relative to fp32's.")
    overflow = {"saturate": " Overflow saturates.", "inf_nan": " Overflow gives inf.", None: ""}[
        found.overflow
    ]
    console().line()
    say(f"Measured {device.name} ({device.location}) with {device.framework}.{overflow}")
    _print_numerics(found)
    for what, why in found.failures.items():
        say(f"Could not measure {what}: {why}")
    if disagreements:
        crashed = {op for op, each in found.ops.items() if any(x.kernels == "crashed" for x in each.values())}
        _print_differences(disagreements, profile, crashed)
    changes = sum(each.is_adopted for each in disagreements)
    say(f"{profile.name} needs {changes or 'no'} change{'' if changes == 1 else 's'} for this device.")


def probe(
    device: Annotated[
        str | None,
        typer.Argument(
            help="A real device, such as cuda:0 or cpu. By default the accelerator, or else the CPU."
        ),
    ] = None,
    profile: Annotated[
        str | None,
        typer.Option(
            "--profile", help="The profile, or its file, to compare with. By default the device's own."
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="Write a profile that extends that one.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Measure a real device, and show where its profile disagrees."""
    from amp.probing.probe import probe as measure
    from amp.probing.profile_writer import write_profile

    named = profile or devices.chosen_device()
    base = None if named is None else devices.get_profile(named)
    if output is not None:
        subjects.require_writable(output)
        if output.suffix.lower() != ".toml":
            raise ValueError(f"a profile file's name ends in .toml, which {output} does not; add that")
        if base is not None and output.resolve() in base.lineage:
            raise ValueError(
                f"the new profile extends {output}, so it cannot replace it; choose another name"
            )
    with progress() as bars:
        task = bars.add_task("starting the device", total=None)
        found = measure(
            device, lambda what, done, total: bars.update(task, description=what, completed=done, total=total)
        )
    base = base or devices.get_profile(found.device.profile)
    disagreements = differences(found, base)
    if output is not None:
        write_profile(output, found, base, disagreements)
    if as_json:
        print_json({**asdict(found), "profile": base.source, "differences": list(map(asdict, disagreements))})
        return
    _print_report(found, base, disagreements)
    if output is not None:
        console().print(printable(f"Wrote {output}. Name it wherever a device is named."), soft_wrap=True)
    elif any(each.is_adopted for each in disagreements):
        console().print("Add -o FILE.toml to write a profile with them.")
