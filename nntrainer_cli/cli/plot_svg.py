"""Drawing a report's plot as SVG. The data is stretched to the window, and the labels keep their size."""

import math
from collections.abc import Iterable, Iterator
from itertools import cycle
from typing import NamedTuple

from nntrainer_cli.cli.page import escape_text
from nntrainer_cli.tasks.report.section import Plot, Series

_COLOURS = ("#3d6fb4", "#e08a1e", "#2a9d8f", "#d9594c", "#7d63b8", "#8c6d46", "#d068b0", "#6f8f22")
_FIXED_COLOURS = {"reference": "#7b8794", "marker": "#1c2330"}
#: The width and the height of the data's own coordinates.
_SIZE = 1000
_MAX_INTERVALS = 6


class _Axis(NamedTuple):
    """It has a tick at each multiple of `step`."""

    low: float
    high: float
    step: float

    def locate(self, value: float) -> float:
        """Return the fraction of the axis that lies before `value`."""
        return (value - self.low) / (self.high - self.low)

    def list_ticks(self) -> Iterator[tuple[float, str]]:
        for index in range(
            math.ceil(self.low / self.step - 1e-6), math.floor(self.high / self.step + 1e-6) + 1
        ):
            value, digits = index * self.step, len(str(abs(index))) + 1
            yield self.locate(value), f"{value:.{max(digits, 6 if abs(value) < 1e6 else 0)}g}"


def _fit_axis(values: Iterable[float]) -> _Axis:
    """An end is extended to the next tick if that is near."""
    finite = list(filter(math.isfinite, values)) or [0.0]
    low, high = min(finite), max(finite)
    if high - low <= 1e-9 * abs(high):
        high += abs(high) or 1.0
    power = 10.0 ** math.floor(math.log10((high - low) / _MAX_INTERVALS))
    step = next(
        each * power for each in (1, 2, 5, 10) if each * power * _MAX_INTERVALS >= 0.999 * (high - low)
    )
    return _Axis(min(low, step * round(low / step)), max(high, step * round(high / step)), step)


def _draw_series(series: Series, colour: str, x_axis: _Axis, y_axis: _Axis) -> Iterator[str]:
    points = [
        f"{_SIZE * x_axis.locate(x):.0f} {_SIZE * (1 - y_axis.locate(y)):.0f}"
        for x, y in zip(series.x, series.y, strict=True)
        if math.isfinite(x + y)
    ]
    for style in series.style.split(" with ") if points else ():
        # A point is a line of no length with round caps, so stretching leaves it round.
        path = "h0M".join(points) + "h0" if style in ("points", "marker") else "L".join(points)
        yield f'<path class="{style}" stroke="{colour}" d="M{path}"/>'


def _format_legend_item(series: Series, colour: str) -> str:
    if series.style == "marker":
        return f'<li><i class="marker" style="background: {colour}"></i>{escape_text(series.name)}'
    dashes = " reference" if series.style == "reference" else ""
    return f'<li><i class="line{dashes}" style="border-color: {colour}"></i>{escape_text(series.name)}'


def draw_plot(plot: Plot) -> Iterator[str]:
    """Yield the legend and the figure."""
    palette = cycle(_COLOURS)
    coloured = [(each, _FIXED_COLOURS.get(each.style) or next(palette)) for each in plot.series]
    x_axis = _fit_axis(value for each in plot.series for value in each.x)
    y_axis = _fit_axis(value for each in plot.series for value in each.y)
    yield f"<ul>{''.join(_format_legend_item(*pair) for pair in coloured if pair[0].name)}</ul>"
    yield f'<figure><svg role="img" aria-label="{escape_text(plot.title)}">'
    for fraction, text in y_axis.list_ticks():
        y = f"{1 - fraction:.2%}"
        yield f'<line class="grid" x1="0" x2="100%" y1="{y}" y2="{y}"/>'
        yield f'<text x="-6" y="{y}" dy="4" text-anchor="end">{text}</text>'
    for fraction, text in x_axis.list_ticks():
        yield f'<text x="{fraction:.2%}" y="100%" dy="16" text-anchor="middle">{text}</text>'
    yield f'<text x="50%" y="100%" dy="34" text-anchor="middle">{escape_text(plot.x_label)}</text>'
    yield f'<text x="-50" y="-14">{escape_text(plot.y_label)}</text>'
    yield f'<svg viewBox="0 0 {_SIZE} {_SIZE}" preserveAspectRatio="none">'
    for series, colour in coloured:
        yield from _draw_series(series, colour, x_axis, y_axis)
    yield "</svg></svg></figure>"
