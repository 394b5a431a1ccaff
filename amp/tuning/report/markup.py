"""HTML in which a string is text unless it was built here."""

from __future__ import annotations

import html
from collections.abc import Collection, Iterable, Sequence

from amp.support.messages import printable


class Html(str):
    """Finished markup."""


def tag(name: str, *children: object, **attributes: object) -> Html:
    """Return an HTML element. `class_` spells `class`, and `aria_label` `aria-label`."""
    spelt = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(printable(value))}"'
        for key, value in attributes.items()
    )
    inner = "".join(each if isinstance(each, Html) else html.escape(printable(each)) for each in children)
    return Html(f"<{name}{spelt}>{inner}</{name}>")


def folded(summary: str, *children: Html) -> Html:
    """Return content that shows once its summary is clicked."""
    return tag("details", tag("summary", summary), *children)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], numeric: Collection[int] = ()) -> Html:
    """Return an HTML table. The columns at the positions in `numeric` are aligned as numbers."""

    def line(cell: str, values: Sequence[object]) -> Html:
        kinds = ("number" if index in numeric else "text" for index in range(len(values)))
        return tag("tr", *(tag(cell, value, class_=kind) for value, kind in zip(values, kinds, strict=True)))

    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("div", tag("table", tag("thead", line("th", columns)), body), class_="scroll", tabindex=0)
