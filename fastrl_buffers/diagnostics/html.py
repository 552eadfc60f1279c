"""Pieces of HTML. They take their text colour from the page, and so suit any theme.

Only `Markup` goes in as it is. All else is escaped. Until a notebook is trusted, JupyterLab removes inline SVG, style
sheets, event handlers and many CSS values, so a view must be readable without them.
"""

import base64
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

BLUE, ORANGE, GREEN, RED, GREY = "#3b8bd9", "#e08a1e", "#2fa870", "#e0524d", "#8888"


class Markup(str):
    pass


def tag(name: str, *children: Any, **attributes: Any) -> Markup:
    given = "".join(f' {key.replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    inner = "".join(child if isinstance(child, Markup) else escape(str(child)) for child in children)
    return Markup(f"<{name}{given}>" if name in ("img", "input") else f"<{name}{given}>{inner}</{name}>")


def image(data: bytes, media_type: str, alt: str, style: str) -> Markup:
    return tag("img", src=f"data:{media_type};base64,{base64.b64encode(data).decode()}", alt=alt, style=style)


def page(*children: Any) -> Markup:
    """A column that is never wider than its pane. The classes keep MathJax from typesetting text between dollars."""
    layout = "display:grid;grid-template-columns:minmax(0,1fr);gap:8px;min-width:0"
    text = "font:13px/1.45 system-ui,sans-serif;overflow-wrap:break-word"
    return tag("div", *children, style=f"{layout};{text}", **{"class": "tex2jax_ignore mathjax_ignore"})


def row(*children: Any, align: str = "center") -> Markup:
    return tag("div", *children, style=f"display:flex;flex-wrap:wrap;align-items:{align};gap:8px")


def card(title: str, body: Any, colour: str = GREY) -> Markup:
    border = f"border:1px solid {GREY};border-top:3px solid {colour};border-radius:5px"
    style = f"{border};padding:6px 10px;min-width:0;max-width:760px"
    return tag("div", tag("div", title, style="font-weight:600;margin-bottom:2px"), body, style=style)


def grid(rows: Iterable[Sequence[Any]], columns: int) -> Markup:
    """The first column is dimmed. Notebooks would restyle a table."""
    cells = [
        tag("div", cell, style="min-width:0" if i else "min-width:0;opacity:.7")
        for each in rows
        for i, cell in enumerate(each)
    ]
    style = f"display:grid;grid-template-columns:fit-content(260px) repeat({columns - 1},auto);gap:0 12px"
    return tag("div", *cells, style=f"{style};justify-content:start")


def facts(values: Mapping[Any, Any]) -> Markup:
    return grid(values.items(), 2)


def bar(share: float) -> Markup:
    filled = tag("div", style=f"height:6px;border-radius:3px;background:{BLUE};width:{100 * share:.1f}%")
    return tag("div", filled, style="border-radius:3px;background:#8884;margin:4px 0")


class View:
    """What a notebook shows as HTML, and a terminal as text."""

    def __init__(self, text: str, markup: Markup) -> None:
        self._text, self._markup = text, markup

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return str(self._markup)
