"""Draws line, dot and bar charts for notebooks, without a plotting library.

The data is an SVG image, which JupyterLab's sanitiser keeps where it would remove inline SVG. The image stretches to
the pane's width. The labels are HTML around it, so they keep their size and take the theme's colour.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from . import html
from .html import Markup, tag

_WIDTH = 460  # Of the image in pixels, where the pane has room.
_MOST_POINTS = 2000  # A longer series is thinned.
_CELL = 3  # Thinning merges only points that lie within this many pixels.
_LINE_HEIGHT = 16  # Of a label, in pixels.
_DIGIT_WIDTH = 7


class Series(NamedTuple):
    """Points to draw, and how."""

    kind: Literal["line", "dots", "bars"]
    x: ArrayLike
    y: ArrayLike
    colour: str


class _Axis(NamedTuple):
    """The range of values that an axis covers."""

    low: float
    high: float

    @classmethod
    def around(cls, values: list[ArrayLike], margin: float) -> "_Axis":
        """Returns an axis that covers all values, and a share `margin` of their range on either side."""
        joined = np.concatenate(values)
        low, high = (float(joined.min()), float(joined.max())) if len(joined) else (0.0, 1.0)
        is_flat = high - low <= 1e-9 * abs(high)
        pad = (abs(high) / 2 or 1.0) if is_flat else margin * (high - low)
        return cls(low - pad, high + pad)

    def fraction(self, values: ArrayLike) -> np.ndarray:
        """Returns how far along the axis each value lies, from 0 to 1."""
        return (np.asarray(values) - self.low) / (self.high - self.low)

    def ticks(self, max_gaps: int) -> list[tuple[float, str]]:
        """Returns round numbers to label the axis with: each one's fraction of the axis, and its text."""
        span = self.high - self.low
        unit = 10 ** np.floor(np.log10(span / max_gaps))
        step = next(unit * size for size in (1, 2, 5, 10) if span / (unit * size) <= max_gaps)
        values = np.arange(np.ceil(self.low / step), np.floor(self.high / step) + 1) * step + 0.0  # Turns -0 into 0.
        for digits in range(5, 17):  # The fewest digits that tell the labels apart.
            labels = [f"{value:.{digits}g}" for value in values]
            if np.allclose(np.array(labels, float), values, rtol=0, atol=step / 100):
                break
        return list(zip(self.fraction(values), labels))


def _thin(kind: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns the indices of the points that are worth drawing, given their coordinates in pixels.

    Each narrow column keeps its lowest and its highest point, so no spike is lost. Dots also keep one in each cell.
    """
    if len(x) <= _MOST_POINTS:
        return np.arange(len(x))
    columns = (x // _CELL).astype(np.int64)
    order = np.lexsort((y, columns))
    starts = np.unique(columns[order], return_index=True)[1]
    kept = [order[starts], order[starts - 1], np.array([0, len(x) - 1])]
    if kind == "dots":
        cells = (y // _CELL).astype(np.int64) * _WIDTH + columns
        kept.append(np.unique(cells, return_index=True)[1])
    return np.unique(np.concatenate(kept))


def _path(outline: str, colour: str, width: float, opacity: float = 1) -> Markup:
    """Returns an SVG stroke that keeps its width when the image is stretched."""
    pen = {"stroke_linecap": "round", "stroke_linejoin": "round", "vector_effect": "non-scaling-stroke"}
    return tag("path", d=outline, fill="none", stroke=colour, stroke_width=width, opacity=opacity, **pen)


def _draw_series(series: Series, x: np.ndarray, y: np.ndarray, zero: float) -> Markup:
    """Returns a series as an SVG path. `x`, `y` and `zero`, the level that bars stand on, are pixels from top left."""
    if series.kind == "bars":
        tops = np.minimum(y, zero - 2)  # A bar of one row still shows beside one of a million.
        outline = "".join(f"M{left:.1f} {top:.1f}V{zero:.1f}" for left, top in zip(x[y < zero], tops[y < zero]))
        return tag("path", d=outline, stroke=series.colour, stroke_width=min(20, 0.8 * _WIDTH / len(x)))
    kept = _thin(series.kind, x, y)
    points = [f"{left:.1f} {top:.1f}" for left, top in zip(x[kept], y[kept])]
    if series.kind == "dots" or len(points) == 1:
        return _path("".join(f"M{point}h0" for point in points), series.colour, 5, opacity=0.7)
    return _path("M" + "L".join(points), series.colour, 1.8)


def _without_non_finite(series: Series) -> Series:
    x, y = np.asarray(series.x, np.float64), np.asarray(series.y, np.float64)
    finite = np.isfinite(x) & np.isfinite(y)
    return series._replace(x=x[finite], y=y[finite])


def _label(text: str, position: str) -> Markup:
    return tag("div", text, style=f"position:absolute;white-space:nowrap;opacity:.7;{position}")


def _svg(series: Sequence[Series], x_axis: _Axis, y_axis: _Axis, grid_tops: list[float], height: int) -> Markup:
    """Returns the grid lines and the data, whose points must be finite, as SVG."""
    paths = [_path(f"M0 {top:.1f}H{_WIDTH}", "#8883", 1) for top in grid_tops]
    zero = height * (1 - float(y_axis.fraction(0)))
    for points in series:
        x = _WIDTH * x_axis.fraction(points.x)
        y = height * (1 - y_axis.fraction(points.y))
        if len(x):
            paths.append(_draw_series(points, x, y, zero))
    size = {"viewBox": f"0 0 {_WIDTH} {height}", "preserveAspectRatio": "none"}
    return tag("svg", *paths, xmlns="http://www.w3.org/2000/svg", **size)


def _x_labels(x_axis: _Axis) -> list[Markup]:
    labels = []
    for fraction, text in x_axis.ticks(5):
        width = _DIGIT_WIDTH * len(text)
        centred = f"width:{width}px;margin-left:{-width / 2}px;text-align:center"
        labels.append(_label(text, f"top:100%;left:{100 * fraction:.2f}%;{centred}"))
    return labels


def chart(title: str, x_label: str, series: Sequence[Series], height: int = 170, cursor: bool = False) -> Markup:
    """Returns a chart of the series as HTML. Points that are not finite are left out.

    Args:
        x_label: The name of the x axis. If it is empty, the axis has no numbers either.
        height: The height of the plotted area, in pixels.
        cursor: Whether to add a vertical line marked `data-cursor`, whose `left` a script may set.
    """
    series = [_without_non_finite(points) for points in series]
    y_values = [points.y for points in series]
    if series[0].kind == "bars":
        y_values.append([0.0])
    x_axis = _Axis.around([points.x for points in series], 0 if cursor else 0.03)
    y_axis = _Axis.around(y_values, 0.05)
    y_ticks = [(height * (1 - fraction), text) for fraction, text in y_axis.ticks(max(4, height // 28))]

    svg = _svg(series, x_axis, y_axis, [top for top, _ in y_ticks], height)
    style = f"display:block;width:100%;height:{height}px;margin:0"
    layers = [html.image(svg.encode(), "image/svg+xml", f"A chart of {title}", style)]
    for top, text in y_ticks:
        layers.append(_label(text, f"right:100%;margin-right:6px;top:{top - _LINE_HEIGHT / 2:.1f}px"))
    if x_label:
        layers += _x_labels(x_axis)
    if cursor:
        line = "position:absolute;top:0;bottom:0;left:0;border-left:1px solid"
        layers.append(tag("div", data_cursor="", style=line))

    left = 8 + _DIGIT_WIDTH * max([4, *(len(text) for _, text in y_ticks)])
    parts = [tag("div", title, style="font-weight:600;margin:4px 0"), tag("div", *layers, style="position:relative")]
    if x_label:
        parts.append(tag("div", x_label, style=f"text-align:center;margin-top:{_LINE_HEIGHT}px"))
    box = f"box-sizing:border-box;width:{_WIDTH + 50}px;max-width:100%;padding:0 14px 0 {left}px"
    return tag("div", *parts, style=f"{box};font-size:11px;line-height:{_LINE_HEIGHT}px")
