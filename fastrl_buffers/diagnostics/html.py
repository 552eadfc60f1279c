"""Builds the HTML that the views are made of. It takes its text colour from the page, and so suits any theme.

All text is escaped, unless it is `Markup`. Until a notebook is trusted, JupyterLab removes inline SVG, style sheets,
event handlers and many CSS values, so a view must be readable without them.
"""

import base64
from collections.abc import Iterable, Mapping, Sequence
from html import escape

BLUE = "#3b8bd9"
ORANGE = "#e08a1e"
GREEN = "#2fa870"
RED = "#e0524d"
GREY = "#8888"


class Markup(str):
    """A string that is already HTML, and is not escaped again."""


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """Returns an element. An underscore in an attribute's name becomes a hyphen."""
    attribute_text = "".join(f' {key.replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    inner = "".join(child if isinstance(child, Markup) else escape(str(child)) for child in children)
    opening = f"<{name}{attribute_text}>"
    return Markup(opening if name in ("img", "input") else f"{opening}{inner}</{name}>")


def image(data: bytes, media_type: str, alt: str, style: str) -> Markup:
    return tag("img", src=f"data:{media_type};base64,{base64.b64encode(data).decode()}", alt=alt, style=style)


def page(*children: object) -> Markup:
    """Stacks its children in a column that is never wider than its pane."""
    layout = "display:grid;grid-template-columns:minmax(0,1fr);gap:8px;min-width:0"
    text = "font:13px/1.45 system-ui,sans-serif;overflow-wrap:break-word"
    no_mathjax = {"class": "tex2jax_ignore mathjax_ignore"}  # MathJax would typeset any text between dollar signs.
    return tag("div", *children, style=f"{layout};{text}", **no_mathjax)


def row(*children: object, align: str = "center") -> Markup:
    """Puts its children side by side, and wraps them where the pane is too narrow."""
    return tag("div", *children, style=f"display:flex;flex-wrap:wrap;align-items:{align};gap:8px")


def card(title: str, body: object, colour: str = GREY) -> Markup:
    """Returns a box with a title and a coloured top edge."""
    border = f"border:1px solid {GREY};border-top:3px solid {colour};border-radius:5px"
    style = f"{border};padding:6px 10px;min-width:0;max-width:760px"
    return tag("div", tag("div", title, style="font-weight:600;margin-bottom:2px"), body, style=style)


def grid(rows: Iterable[Sequence[object]], columns: int) -> Markup:
    """Lays out rows of cells, with the first column dimmed. It is no `<table>`, which notebooks would restyle."""
    cells = [
        tag("div", cell, style="min-width:0" if i else "min-width:0;opacity:.7")
        for cells_of_row in rows
        for i, cell in enumerate(cells_of_row)
    ]
    style = f"display:grid;grid-template-columns:fit-content(260px) repeat({columns - 1},auto);gap:0 12px"
    return tag("div", *cells, style=f"{style};justify-content:start")


def facts(values: Mapping[str, object]) -> Markup:
    """Lists each name beside its value."""
    return grid(values.items(), 2)


def bar(share: float) -> Markup:
    """Returns a progress bar that is filled to this share."""
    filled = tag("div", style=f"height:6px;border-radius:3px;background:{BLUE};width:{100 * share:.1f}%")
    return tag("div", filled, style="border-radius:3px;background:#8884;margin:4px 0")


class View:
    """A result that a notebook shows as HTML, and a terminal as text."""

    def __init__(self, text: str, markup: Markup) -> None:
        self._text = text
        self._markup = markup

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return str(self._markup)
