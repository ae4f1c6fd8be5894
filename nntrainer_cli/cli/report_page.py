"""`eval --report`: the metrics and the tasks' figures as one self-contained page, which has no script."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import assert_never

from nntrainer_cli.cli.page import escape_text, format_bar_row, read_page_file, write_html
from nntrainer_cli.cli.plot_svg import draw_plot
from nntrainer_cli.cli.summary import list_summary_rows
from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.jobs.report import Report
from nntrainer_cli.runtime.metrics import Metrics
from nntrainer_cli.tasks.metrics.metric import Metric
from nntrainer_cli.tasks.report.section import Bars, Figure, Listing, Matrix, Plot

#: A matrix with more classes takes the page's width, and one with more characters in its names has them rotated.
_MAX_NARROW_CLASSES, _MAX_UPRIGHT_CHARACTERS = 12, 30


def _format_summary(result: Metrics, metrics: Sequence[Metric]) -> Iterator[str]:
    yield "<dl>"
    for title, value, baseline in list_summary_rows(result, metrics):
        comparison = f"<dd>baseline {escape_text(baseline)}" if baseline else ""
        yield f"<div><dt>{escape_text(title)}<dd>{escape_text(value)}{comparison}</div>"
    yield "</dl>"
    for metric in metrics:
        if note := metric.get_note(result.values):
            yield f'<p class="note">{escape_text(note[0].upper() + note[1:])}.</p>'


def _format_matrix(matrix: Matrix) -> Iterator[str]:
    """A cell's shade is its share of its row, so that a rare class shows as clearly as a frequent one."""
    names = list(map(escape_text, matrix.names))
    is_rotated = sum(map(len, matrix.names)) > _MAX_UPRIGHT_CHARACTERS or len(names) > _MAX_NARROW_CLASSES
    yield f'<div class="scroll"><table class="matrix{" rotated" if is_rotated else ""}">'
    yield "<tr><th>" + "".join(f"<th><span>{name}</span>" for name in names)
    for name, counts in zip(names, matrix.counts, strict=True):
        shares = [count / max(sum(counts), 1) for count in counts]
        cells = (
            f'<td title="{share:.1%}" style="background: rgb(90 145 215 / {share:.2f})">{count}'
            for count, share in zip(counts, shares, strict=True)
        )
        yield f"<tr><th>{name}{''.join(cells)}"
    yield "</table></div>"


def _format_listing(listing: Listing) -> Iterator[str]:
    yield '<div class="scroll"><table class="listing">'
    for first, *others in listing.table:
        yield f"<tr><th>{escape_text(first)}" + "".join(f"<td>{escape_text(cell)}" for cell in others)
    yield "</table></div>"


def _format_bars(bars: Bars) -> Iterator[str]:
    lengths = [value if 0 < value < math.inf else 0.0 for _, value, _ in bars.rows]
    yield '<table class="bars">'
    for (name, _, text), length in zip(bars.rows, lengths, strict=True):
        yield format_bar_row(name, text, length / (max(lengths) or 1), "#3d6fb4")
    yield "</table>"


def _format_figure(figure: Figure) -> tuple[Iterator[str], bool]:
    """Return the figure's content, and whether it takes the page's width."""
    match figure:
        case Plot():
            return draw_plot(figure), figure.is_wide
        case Matrix():
            return _format_matrix(figure), len(figure.names) > _MAX_NARROW_CLASSES
        case Listing():
            return _format_listing(figure), len(figure.table[0]) > 6
        case Bars():
            return _format_bars(figure), False
    assert_never(figure)


def _format_figures(figures: Iterable[Figure]) -> Iterator[str]:
    yield '<div class="columns">'
    for figure in figures:
        content, is_wide = _format_figure(figure)
        yield '<section class="wide">' if is_wide else "<section>"
        yield f"<h3>{escape_text(figure.title)}</h3><p>{escape_text(figure.caption)}</p>"
        yield from content
        yield "</section>"
    yield "</div>"


def _format_body(report: Report, subtitle: str) -> Iterator[str]:
    yield read_page_file("report_page.html")
    yield f"<p>{escape_text(subtitle)}</p>"
    result, importance = report.result, [report.importance] if report.importance else []
    if not result.heads:
        ((name, metrics),) = report.collection.metrics.items()
        yield from _format_summary(result, metrics)
        yield from _format_figures([*report.figures[name], *importance])
        return
    yield from _format_summary(result, ())
    yield from _format_figures(importance)
    for name, metrics in report.collection.metrics.items():
        yield f"<h2>{escape_text(name)}</h2>"
        yield from _format_summary(result.heads[name], metrics)
        yield from _format_figures(report.figures[name])


def write_report(
    path: Path, model: CompiledModel, weights: Path | None, data: Path | None, report: Report
) -> None:
    """`weights` is None if the backbones bring them, and `data` if it is the model's own test or validation set."""
    subject = data or ("the test set" if "test" in model.data.split_names else "the validation set")
    subtitle = f"{weights.name if weights else 'The pretrained weights'}, on {subject}."
    write_html(path, f"Evaluation of {model.file.path}", _format_body(report, subtitle))
