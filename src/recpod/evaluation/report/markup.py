"""HTML in which text is escaped unless it was made here."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from recpod.messages import printable


class Markup(str):
    """Safe as it stands."""


def tag(name: str, *children: Any, **attributes: Any) -> Markup:
    """A child is markup, a list of children, or else text. `aria_label` gives `aria-label`."""
    named = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{named}>{''.join(map(_inner, children))}</{name}>")


def table(head: Sequence[Any], rows: Iterable[Sequence[Any]]) -> Markup:
    body = [tag("tr", [tag("td", cell) for cell in row]) for row in rows]
    heading = [tag("tr", [tag("th", cell) for cell in head])] if head else []
    return tag("div", tag("table", heading, body), class_="table")


def _inner(child: Any) -> str:
    if isinstance(child, list):
        return "".join(map(_inner, child))
    return child if isinstance(child, Markup) else _escaped(child)


def _escaped(value: Any) -> str:
    return html.escape(printable(str(value)))
