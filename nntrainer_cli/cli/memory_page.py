"""`inspect-memory --html`: the plan as one self-contained page."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from string import Template

from nntrainer_cli.cli.options import choice_in_words
from nntrainer_cli.cli.page import escape_text, format_bar_row, read_page_file, write_html
from nntrainer_cli.config.values import format_size
from nntrainer_cli.memory.blocks import Block, live_bytes
from nntrainer_cli.memory.report import MemoryReport, PlacedTensor
from nntrainer_cli.ops.schedule import Schedule

_COLOURS = {
    "weight": "#3d6fb4",
    "optimizer": "#9db9e0",
    "state": "#7d63b8",
    "input": "#2a9d8f",
    "label": "#8fd3c8",
    "activation": "#e9a23b",
    "derivative": "#d9594c",
    "gradient": "#b05aa0",
    "scratch": "#9aa3ad",
}
#: The plot's own units. It is stretched to the window; its labels are placed in percent, and keep their size.
_WIDTH, _HEIGHT = 1200, 500
_LISTED_LAYERS = 12


def write_page(path: Path, model: Path, report: MemoryReport, schedule: Schedule) -> None:
    figures = {
        "arena": report.arena_bytes,
        "lower bound": report.lower_bound_bytes,
        "without reuse": report.no_reuse_bytes,
        "predicted process peak": report.predicted_peak_rss_bytes,
        "budget": report.budget_bytes,
        "minimum budget": report.minimum_budget_bytes,
    }
    kinds = {tensor.kind for tensor in report.tensors}
    live = live_bytes([Block(tensor.size_bytes, tensor.first, tensor.last) for tensor in report.tensors])
    choice = choice_in_words(report) if report.fits else "it does not fit the budget"
    body = Template(read_page_file("memory_page.html")).substitute(
        subtitle=report.heading(),
        figures="".join(
            f"<div><dt>{name}<dd>{format_size(size)}</div>" for name, size in figures.items() if size
        ),
        choice=f"{choice[0].upper()}{choice[1:]}.",
        legend="".join(
            f'<li><i style="background: {c}"></i>{kind}</li>' for kind, c in _COLOURS.items() if kind in kinds
        ),
        peak=escape_text(
            f"{format_size(max(live))} at step {report.peak_step}, {report.peak_phase} of {report.peak_layer}"
        ),
        axes="\n".join(_axes(report.arena_bytes, len(live))),
        width=_WIDTH,
        height=_HEIGHT,
        drawing="\n".join(_drawing(report, schedule, live)),
        by_kind=_bars(report.bytes_by_kind, _COLOURS),
        by_layer=_by_layer(report.bytes_by_layer),
        overhead=_bars({cause: size for cause, size in report.overhead_bytes.items() if size}),
    )
    write_html(path, f"Memory plan of {model.name}", [body])


def _bars(sizes: Mapping[str, int], colours: Mapping[str, str] | None = None, full_bytes: int = 0) -> str:
    full_bytes = full_bytes or max(sizes.values(), default=1)
    rows = (
        format_bar_row(name or "(model)", format_size(size), size / full_bytes, (colours or {}).get(name))
        for name, size in sorted(sizes.items(), key=lambda item: -item[1])
    )
    return f'<table class="bars">{"".join(rows)}</table>'


def _by_layer(sizes: Mapping[str, int]) -> str:
    items = list(sizes.items())
    largest, rest = dict(items[:_LISTED_LAYERS]), dict(items[_LISTED_LAYERS:])
    more = f"<details><summary>{len(rest)} more</summary>{_bars(rest, None, max(sizes.values()))}</details>"
    return _bars(largest) + more * bool(rest)


def _axes(arena_bytes: int, steps: int) -> Iterator[str]:
    for offset in range(0, arena_bytes + 1, 1 << (arena_bytes // 8).bit_length()):
        y = f"{1 - offset / arena_bytes:.2%}"
        yield f'<line class="grid" x1="0" x2="100%" y1="{y}" y2="{y}"/>'
        yield f'<text x="-6" y="{y}" dy="4" text-anchor="end">{format_size(offset)}</text>'
    apart = next(
        first * 10**power for power in count() for first in (1, 2, 5) if first * 10**power * 7 >= steps
    )
    for step in range(0, steps, apart):
        yield f'<text x="{(step + 0.5) / steps:.2%}" y="100%" dy="16" text-anchor="middle">{step}</text>'
    yield '<text x="50%" y="100%" dy="34" text-anchor="middle">schedule step</text>'


def _drawing(report: MemoryReport, schedule: Schedule, live: Sequence[int]) -> Iterator[str]:
    def x(step: float) -> float:
        return round(_WIDTH * step / len(live), 2)

    def y(offset_bytes: int) -> float:
        return round(_HEIGHT - _HEIGHT * offset_bytes / report.arena_bytes, 2)

    for tensor in report.tensors:
        left, top = x(tensor.first), y(tensor.offset_bytes + tensor.size_bytes)
        width, height = x(tensor.last + 1) - left, max(y(tensor.offset_bytes) - top, 0.3)
        yield (
            f'<rect x="{left}" y="{top}" width="{width:.2f}" height="{height:.2f}" fill="{_COLOURS[tensor.kind]}" '
            f'data-details="{escape_text(_details(tensor, schedule))}"/>'
        )
    stairs = "".join(f"V{y(size_bytes)}H{x(step + 1)}" for step, size_bytes in enumerate(live))
    yield f'<path class="live" d="M0 {y(live[0])}{stairs}"/>'
    yield f'<path class="peak" d="M{x(report.peak_step + 0.5)} 0V{_HEIGHT}"/>'


def _details(tensor: PlacedTensor, schedule: Schedule) -> str:
    lines = [tensor.name, f"{tensor.kind}, {format_size(tensor.size_bytes)} at offset {tensor.offset_bytes}"]
    for word, step in (("from", tensor.first), ("to", tensor.last)):
        for call in schedule.calls[step : step + 1]:
            lines.append(
                f"{word} step {step}: {call.phase} of {call.layer or 'the model'}, {call.kernel.name}"
            )
    return "\n".join(lines + [f"overwritten in place by {name}" for name in tensor.overwritten_by[:8]])
