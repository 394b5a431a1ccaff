"""The step speeds as a bar chart in SVG."""

from __future__ import annotations

from typing import Any

_ROW, _LABELS, _PANEL, _TOP = 22, 150, 220, 58
_NAMES = {
    "torch+amp fp16": "amp on torch fp16",
    "torch+amp bf16": "amp on torch bf16",
    "torch fp16": "torch autocast fp16",
    "torch bf16": "torch autocast bf16",
}


def draw(steps: dict[str, dict[str, Any]]) -> str:
    """One panel per workload. The first contender is the baseline."""
    races = list(steps.values())
    labels = sorted(
        (label for label in races[0] if "scaled" not in label),
        key=lambda each: -sum(race[each]["speed"] for race in races),
    )
    unit = (_PANEL - 50) / max(race[label]["speed"] for race in races for label in labels)
    width, height = _LABELS + _PANEL * len(races), _TOP + _ROW * len(labels) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="10" y="20" font-weight="bold">Training step speed, '
        f"relative to {next(iter(races[0]))} (higher is better)</text>",
    ]
    for row, label in enumerate(labels):
        y = _TOP + row * _ROW
        parts.append(
            f'<text x="{_LABELS - 8}" y="{y + 13}" text-anchor="end">{_NAMES.get(label, label)}</text>'
        )
        for panel, race in enumerate(races):
            x, speed = _LABELS + panel * _PANEL, race[label]["speed"]
            colour = "#1f6feb" if "amp" in label else "#9aa4af"
            parts.append(
                f'<rect x="{x}" y="{y}" width="{speed * unit:.1f}" height="{_ROW - 5}" fill="{colour}"/>'
            )
            parts.append(f'<text x="{x + speed * unit + 4:.1f}" y="{y + 13}">{speed:.2f}</text>')
    parts += [
        f'<text x="{_LABELS + panel * _PANEL}" y="{_TOP - 10}" font-weight="bold">{name}</text>'
        for panel, name in enumerate(steps)
    ]
    return "\n".join([*parts, "</svg>\n"])
