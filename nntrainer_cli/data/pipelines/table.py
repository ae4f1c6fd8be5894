"""The description of a table's pipeline: which columns feed which features, and how rows become samples."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

import numpy as np

from nntrainer_cli.data.cells import column_key
from nntrainer_cli.data.columns import factorize_values
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.features.number import NumberFeature
from nntrainer_cli.data.features.table import TableFeature
from nntrainer_cli.data.limits import THREADED_BLOCK_FACTOR
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.data.sources.table import TableSource
from nntrainer_cli.ops.tensor import Array

if TYPE_CHECKING:
    from nntrainer_cli.data.clock import Clock
    from nntrainer_cli.data.features.flag import FlagFeature

#: Fewer Unix times may all read as dates with an hour by coincidence.
_MIN_STAMP_ROWS = 3


def index_groups(groups: Sequence[str] | None, row_count: int) -> tuple[list[str], Array]:
    """Return the distinct `groups`, and each row's index among them. Without `groups`, all rows are one group."""
    return factorize_values(groups) if groups else ([""], np.zeros(row_count, np.intp))


class ParsedRows(NamedTuple):
    """Consecutive rows of one file, as float64 [rows, values]."""

    rows: Array
    groups: list[str] | None
    times: Array | None
    file_index: int
    origin: Origin


class SeriesRows(NamedTuple):
    """Rows in their stored order. Each of the other arrays has a value for each row."""

    rows: Array
    starts_series: Array
    starts_group: Array
    times: Array | None = None
    is_imputed: Array | None = None


@dataclass(frozen=True)
class Sampling:
    """How the rows of a table become samples."""

    #: The rows in a sample, and from the start of one to the start of the next.
    window: int = 1
    stride: int = 1
    #: The rows from a window's last row to the row of its label.
    label_offset: int = 0
    #: The rows that have a label, which end with that row. With several, an imputed row's label is NaN.
    step_count: int = 1
    #: A column whose values no window and no split crosses.
    group: str | None = None
    #: `latest` validates on the last rows of each group or else class. `files` makes each file a group.
    split: Literal["stratified", "latest", "files"] = "stratified"
    drops_unlabelled: bool = False
    #: Whether samples with a flagged row are dropped.
    drops_flagged: bool = False

    @property
    def is_sequential(self) -> bool:
        """Whether a sample depends on the order of the rows."""
        return self.window > 1 or self.label_offset > 0

    @property
    def max_gap(self) -> int:
        """The most consecutive rows that are imputed. A longer gap ends a series."""
        return max(self.window // 2, self.label_offset, 2)


@dataclass
class TablePipeline:
    """The features that read a table, and its sampling."""

    #: By input name, in the order of their values in a stored row. A `TableFeature` comes first.
    inputs: Mapping[str, Feature]
    #: The model's order of the inputs.
    input_names: Sequence[str]
    #: Empty if labels are not read.
    labels: Sequence[Feature]
    sampling: Sampling
    #: If set, it takes the place of `labels`: the flags are the ground truth, and the inputs serve as the labels.
    flags: FlagFeature | None = None
    #: The columns that are not read, but whose exact names no other spelling may match.
    reserved_columns: Sequence[str] = ()
    #: If set, it orders the rows and the files. Without its columns, they keep their order.
    clock: Clock | None = None
    #: For the sources, if an input decodes files.
    preload_batches: Callable[[Iterator[SourceBatch]], Iterator[SourceBatch]] = iter
    #: Whether there is memory for a thread that works ahead on larger blocks. No source may be a pipe then.
    reads_ahead: bool = False
    #: The columns of dates and times, unless `date_order` is set.
    columns_without_order: Sequence[str] = ()

    @property
    def block_factor(self) -> int:
        return THREADED_BLOCK_FACTOR if self.reads_ahead else 1

    def run_stage[T](self, items: Generator[T]) -> closing[Generator[T]]:
        """Return a context with `items`, which a thread produces if the pipeline `reads_ahead`."""
        if not self.reads_ahead:
            return closing(items)
        from nntrainer_cli.data.read_ahead import read_ahead

        return closing(read_ahead(items))

    @property
    def table(self) -> TableFeature | None:
        return next((each for each in self.inputs.values() if isinstance(each, TableFeature)), None)

    def read_batches(self, source: TableSource, row_count: int) -> Generator[SourceBatch]:
        """As `source.read_batches`, with the larger batches of a pipeline that `reads_ahead`."""
        for index, batch in enumerate(source.read_batches(row_count * self.block_factor)):
            if not index and self.columns_without_order and batch.row_count >= _MIN_STAMP_ROWS:
                self._reject_stamps(batch)
            yield batch

    def _reject_stamps(self, batch: SourceBatch) -> None:
        from nntrainer_cli.data.times import are_hourly_stamps

        keys = set(map(column_key, self.columns_without_order))
        for name in batch.columns:
            if column_key(name) in keys and are_hourly_stamps(cells := cast(Sequence[str], batch[name])):
                cause = (
                    f"{cells[0].strip()!r} and the cells after it may be dates with an hour, or Unix times"
                )
                hint = "set 'date_order' to ymd for the first, or to dmy for the second"
                raise batch.locate_cell(0, name).error(f"{cause}; {hint}", "date_order")

    def select_columns(self, source: TableSource) -> None:
        """Find the pipeline's columns in `source`. Without the group's column, all rows are one group."""
        inputs = [column for each in (*self.inputs.values(), *self.labels[1:]) for column in each.columns]
        labels = self.labels[0].columns if self.labels else ()
        groups = [self.sampling.group] if self.sampling.group else []
        names = (*inputs, *labels, *groups, *self.reserved_columns)
        # A label with an offset may be an input too, also under another spelling.
        positions = source.select_columns(inputs if self.sampling.label_offset else [*inputs, *labels], names)
        source.number_positions = (
            [positions[name] for name in self.table.number_columns] if self.table else []
        )
        source.preload_batches, source.block_factor = self.preload_batches, self.block_factor
        source.label_positions = list(source.select_columns(labels, names).values())
        if labels and isinstance(self.labels[0], NumberFeature):
            source.number_positions = [*source.number_positions, *source.label_positions]
        source.select_columns(groups, names, optional=True)
        source.select_columns(self.clock.columns if self.clock else (), optional=True)
        source.select_columns(self.flags.columns if self.flags else (), names, optional=True)

    def parse_groups(self, batch: SourceBatch) -> list[str] | None:
        """Return each row's group, or None if all rows are one group.

        Independent rows with an empty cell form one group. A series cannot, since it would mix several sources.
        """
        group = self.sampling.group
        if not (group and group in batch.columns):
            return None
        groups = list(map(str.strip, batch[group]))
        if self.sampling.is_sequential and not all(groups):
            raise batch.locate_cell(groups.index(""), group).error("the group is missing")
        return groups
