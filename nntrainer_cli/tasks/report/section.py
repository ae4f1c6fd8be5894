"""The interface of a report's section, and the figures that it can give."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from nntrainer_cli.tasks.metrics.metric import Metric, Table, Totals


class Series(NamedTuple):
    name: str
    x: Sequence[float]
    y: Sequence[float]
    #: A `reference` is a dashed grey line, and a `marker` one prominent point.
    style: Literal["line", "points", "line with points", "reference", "marker"] = "line"


class Plot(NamedTuple):
    title: str
    caption: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    #: Whether it takes the page's whole width.
    is_wide: bool = False


class Matrix(NamedTuple):
    """Counts by actual class (rows) and predicted class."""

    title: str
    caption: str
    names: Sequence[str]
    counts: Sequence[Sequence[int]]


class Bars(NamedTuple):
    title: str
    caption: str
    #: A name, the bar's length, and that value as text.
    rows: Sequence[tuple[str, float, str]]


class Listing(NamedTuple):
    title: str
    caption: str
    table: Table
    #: If the rows after the header are samples, their indices in the data set. The report adds their locations.
    sample_indices: Sequence[int] = ()


type Figure = Plot | Matrix | Bars | Listing


class Section(Metric):
    """Receives the batches of `eval` in order, as a metric does. It adds figures to the page, and no value."""

    joins_batches = True
    #: A metric whose tables the figures replace.
    replaced: Metric | None = None

    def compute(self, totals: Totals) -> dict[str, Any]:
        return {}

    def create_figures(self, result: Mapping[str, Any]) -> Iterable[Figure]:
        """`result` has the values of the head's metrics."""
        raise NotImplementedError
