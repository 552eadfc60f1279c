"""Pieces of HTML and SVG. They take their text colour from the page, and so suit any theme.

Only `Markup` goes in as it is. All else is escaped.
"""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

BLUE, ORANGE, GREEN, RED, GREY = "#3b8bd9", "#e08a1e", "#2fa870", "#e0524d", "#8888"
_WIDTH, _LEFT, _RIGHT, _TOP = 520, 52, 14, 22


class Markup(str):
    pass


def tag(name: str, *children: Any, **attributes: Any) -> Markup:
    given = "".join(f' {key.replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    inner = "".join(child if isinstance(child, Markup) else escape(str(child)) for child in children)
    return Markup(f"<{name}{given}>" if name in ("img", "input") else f"<{name}{given}>{inner}</{name}>")


def page(*children: Any) -> Markup:
    style = "display:flex;flex-direction:column;align-items:flex-start;gap:8px;font:13px/1.45 system-ui,sans-serif"
    return tag("div", *children, style=style)


def row(*children: Any, align: str = "center") -> Markup:
    return tag("div", *children, style=f"display:flex;flex-wrap:wrap;align-items:{align};gap:8px")


def card(title: str, body: Any, colour: str = GREY) -> Markup:
    style = f"border:1px solid {GREY};border-top:3px solid {colour};border-radius:5px;padding:6px 10px;max-width:760px"
    return tag("div", tag("div", title, style="font-weight:600;margin-bottom:2px"), body, style=style)


def grid(rows: Iterable[Sequence[Any]], columns: int) -> Markup:
    """The first column is dimmed. Notebooks would restyle a table."""
    cells = [
        tag("div", cell, style=f"overflow-wrap:anywhere;{'' if i else 'opacity:.7'}")
        for each in rows
        for i, cell in enumerate(each)
    ]
    style = f"display:grid;grid-template-columns:fit-content(260px) repeat({columns - 1},auto);gap:0 12px"
    return tag("div", *cells, style=f"{style};justify-content:start")


def facts(values: Mapping[Any, Any]) -> Markup:
    return grid(values.items(), 2)


def bar(share: float) -> Markup:
    filled = tag("div", style=f"height:6px;border-radius:3px;background:{BLUE};width:{100 * share:.1f}%")
    return tag("div", filled, style="border-radius:3px;background:#8884;min-width:120px;margin:4px 0")


def _ticks(low: float, high: float, most: int) -> np.ndarray:
    unit = 10 ** np.floor(np.log10((high - low) / most))
    step = next(unit * size for size in (1, 2, 5, 10) if (high - low) / (unit * size) <= most)
    return np.arange(np.ceil(low / step), np.floor(high / step) + 1) * step + 0.0


def _range(values: list[np.ndarray], margin: float) -> tuple[float, float]:
    joined = np.concatenate(values)
    low, high = (float(joined.min()), float(joined.max())) if len(joined) else (0.0, 1.0)
    pad = margin * (high - low) if high - low > 1e-9 * abs(high) else abs(high) / 2 or 1.0
    return low - pad, high + pad


Series = tuple[str, Any, Any, str]  # "line", "dots" or "bars"; x; y; a colour.


def chart(title: str, x_label: str, series: Sequence[Series], height: int = 220, cursor: bool = False) -> Markup:
    """Points that are not finite are left out. A `cursor` is a line that a script may move along the x axis."""
    arrays = [(np.asarray(x, np.float64), np.asarray(y, np.float64)) for _, x, y, _ in series]
    arrays = [(x[kept], y[kept]) for x, y in arrays for kept in [np.isfinite(x) & np.isfinite(y)]]
    bars, bottom = series[0][0] == "bars", height - (34 if x_label else 6)
    x_range = _range([x for x, _ in arrays], 0 if cursor else 0.03)
    y_range = _range([*(y for _, y in arrays), np.zeros(int(bars))], 0.05)

    def across(x: Any) -> Any:
        return np.interp(x, x_range, (_LEFT, _WIDTH - _RIGHT)).round(1)

    def up(y: Any) -> Any:
        return np.interp(y, y_range, (bottom, _TOP)).round(1)

    def text(words: str, x: float, y: float, anchor: str, **more: Any) -> Markup:
        return tag("text", words, x=x, y=y, text_anchor=anchor, fill="currentColor", font_size=11, **more)

    parts = [text(title, _LEFT, 13, "start", font_weight=600)]
    for y in _ticks(*y_range, max(4, height // 35)):
        parts += [tag("path", d=f"M{_LEFT} {up(y)}H{_WIDTH - _RIGHT}", stroke="#8883")]
        parts += [text(f"{y:.5g}", _LEFT - 6, up(y) + 4, "end", opacity=0.7)]
    if x_label:
        parts += [text(f"{x:.6g}", across(x), bottom + 14, "middle", opacity=0.7) for x in _ticks(*x_range, 7)]
        parts += [text(x_label, (_LEFT + _WIDTH) / 2, height - 4, "middle")]
    for (kind, _, _, colour), (x, y) in zip(series, arrays):
        step = 1 + len(x) // 2000
        points = [f"{a} {b}" for a, b in zip(across(x[::step]), up(y[::step]))]
        pen: dict[str, Any]
        if kind == "line":
            path, pen = "M" + "L".join(points), {"stroke_width": 1.8}
        elif kind == "dots":
            path, pen = (
                "".join(f"M{at}h0" for at in points),
                {"stroke_width": 5, "stroke_linecap": "round", "opacity": 0.7},
            )
        else:
            path, pen = "".join(f"M{at}V{up(0)}" for at in points), {"stroke_width": min(20, 380 / len(points))}
        parts += [tag("path", d=path, stroke=colour, fill="none", **pen)] * bool(points)
    if cursor:
        line = {"d": f"M{_LEFT} {_TOP - 2}V{bottom}", "stroke": "currentColor", "data_width": _WIDTH - _LEFT - _RIGHT}
        parts.append(tag("path", **line))
    return tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {height}", width=_WIDTH, style="display:block;max-width:100%")


class View:
    """What a notebook shows as HTML, and a terminal as text."""

    def __init__(self, text: str, markup: Markup) -> None:
        self._text, self._markup = text, markup

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return str(self._markup)
