"""The table of trials, as CSV, and the plot of their quality against their bytes, as SVG.

The plot is written as text, since Matplotlib's process would not fit a small budget or a short time limit.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from html import escape

from nntrainer_cli.config.values import format_size
from nntrainer_cli.formats.escapes import escape_controls, escape_csv_cell
from nntrainer_cli.tuning.request import Sizes, TuneResult

_WIDTH, _HEIGHT = 720, 440
_LEFT, _RIGHT, _TOP, _BOTTOM = 78, _WIDTH - 24, 44, _HEIGHT - 84
#: The shape of each kind of point, around the origin, by its name in the legend.
_MARKERS = {
    "stopped early (estimate)": '<circle r="3.5" fill="none" stroke="#8a8f98"/>',
    "complete": '<circle r="4" fill="#2a6fbb" fill-opacity="0.8"/>',
    "untouched file": '<rect x="-5" y="-5" width="10" height="10" fill="#d9730d"/>',
    "result": '<path d="M0 -10 10 0 0 10 -10 0Z" fill="none" stroke="#2e8540" stroke-width="2.5"/>',
}


def format_table(result: TuneResult) -> str:
    """A trial has a column for each dimension. `networks` counts its members of the result."""
    size_names = [
        name
        for name in Sizes._fields
        if any(each.sizes and getattr(each.sizes, name) for each in result.trials)
    ]
    rows: list[Sequence[object]] = [
        ("trial", "status", result.metric, "folds", "networks", *size_names, *result.dimensions, "reason")
    ]
    for trial in result.trials:
        value = None if trial.value is None else f"{trial.value:.8f}".rstrip("0").rstrip(".")
        sizes = (trial.sizes and getattr(trial.sizes, name) for name in size_names)
        settings = (trial.settings.get(name, default) for name, default in result.dimensions.items())
        counts = trial.fold_count, result.members.count(trial.index)
        rows.append((trial.index, trial.status, value, *counts, *sizes, *settings, trial.reason))
    return "".join(
        ",".join("" if cell is None else escape_csv_cell(str(cell)) for cell in row) + "\n" for row in rows
    )


def _create_scale(
    values: Sequence[float], min_padding: float, start: int, end: int
) -> tuple[Callable[[float], float], float, float]:
    """Return the function from a value to its coordinate, and the values at both ends of the axis."""
    padding = max(min_padding, 0.07 * (max(values) - min(values)))
    low, high = min(values) - padding, max(values) + padding
    return lambda value: round(start + (end - start) * (value - low) / (high - low), 1), low, high


def _list_ticks(low: float, high: float, step: float) -> list[float]:
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _list_points(result: TuneResult) -> list[tuple[str, float, float, str]]:
    """Return the kind, the log2 of the bytes, the value and the tooltip of each point, in the order of drawing."""
    points = [
        (
            "stopped early (estimate)"
            if trial.status != "complete"
            else "complete"
            if trial.index
            else "untouched file",
            math.log2(max(1, trial.sizes.weight_bytes)),
            trial.value,
            f"trial {trial.index}: " + ", ".join(f"{name} {value}" for name, value in trial.settings.items()),
        )
        for trial in result.trials
        if trial.value is not None and trial.sizes
    ]
    if result.value is not None:
        points.append(
            (
                "result",
                math.log2(max(1, result.weight_bytes)),
                result.value,
                f"{len(result.members)} network(s)",
            )
        )
    return sorted(points, key=lambda point: list(_MARKERS).index(point[0]))


def _draw_points(result: TuneResult) -> Iterator[str]:
    points = _list_points(result)
    # A trial that diverged would squeeze all others into a line, so the axis ends a few times as far as they reach.
    main = [value for kind, _, value, _ in points if kind != "stopped early (estimate)"] or [points[0][2]]
    reach = 3 * max(max(main) - min(main), 0.1 * abs(main[0]))
    points = [point for point in points if min(main) - reach <= point[2] <= max(main) + reach]
    get_x, low, high = _create_scale([point[1] for point in points], 1, _LEFT, _RIGHT)
    for tick in _list_ticks(low, high, math.ceil((high - low) / 7)):
        yield f'<path d="M{get_x(tick)} {_TOP}V{_BOTTOM}" stroke="#e4e6ea"/>'
        yield f'<text x="{get_x(tick)}" y="{_BOTTOM + 18}" text-anchor="middle">{format_size(round(2**tick))}</text>'
    get_y, low, high = _create_scale(
        [point[2] for point in points], 0.002 * abs(main[0]) + 1e-9, _BOTTOM, _TOP
    )
    unit = 10 ** math.floor(math.log10((high - low) / 4))
    for tick in _list_ticks(
        low, high, next(unit * each for each in (1, 2, 5, 10) if (high - low) / (unit * each) < 8)
    ):
        yield f'<path d="M{_LEFT} {get_y(tick)}H{_RIGHT}" stroke="#e4e6ea"/>'
        yield f'<text x="{_LEFT - 8}" y="{get_y(tick) + 4}" text-anchor="end">{tick:.6g}</text>'
    front: list[tuple[float, float]] = []
    sign = -1 if result.goal == "max" else 1
    for size, error in sorted(
        (size, sign * value) for kind, size, value, _ in points if kind != "stopped early (estimate)"
    ):
        front += [(size, error)] if not front or error < front[-1][1] else []
    if steps := "".join(f"H{get_x(size)}V{get_y(sign * error)}" for size, error in front[1:]):
        start = f"M{get_x(front[0][0])} {get_y(sign * front[0][1])}"
        yield f'<path d="{start}{steps}" fill="none" stroke="#2a6fbb" stroke-dasharray="4 3"/>'
    for kind, size, value, tooltip in points:
        title = f"<title>{escape(escape_controls(tooltip))}</title>"
        yield f'<g transform="translate({get_x(size)} {get_y(value)})">{title}{_MARKERS[kind]}</g>'


def format_plot(result: TuneResult) -> str:
    """The dashed line joins the best result at each size."""
    label = escape(
        escape_controls(f"{result.metric} ({'higher' if result.goal == 'max' else 'lower'} is better)")
    )
    validation = f"over {result.fold_count} folds" if result.fold_count > 1 else "on the validation set"
    title = f"{len(result.trials)} trials, scored {validation}"
    middle, center = (_TOP + _BOTTOM) // 2, (_LEFT + _RIGHT) // 2
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}"',
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{center}" y="26" text-anchor="middle" font-size="15">{title}</text>',
        f'<text x="{center}" y="{_BOTTOM + 40}" text-anchor="middle">size of the weights</text>',
        f'<text transform="translate(16 {middle}) rotate(-90)" text-anchor="middle">{label}</text>',
        *(_draw_points(result) if result.value is not None else ()),
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#555"/>',
    ]
    for (name, marker), x in zip(_MARKERS.items(), (110, 310, 425, 570), strict=True):
        parts.append(
            f'<g transform="translate({x} {_HEIGHT - 18})">{marker}<text x="16" y="4">{name}</text></g>'
        )
    return "\n".join([*parts, "</svg>\n"])
