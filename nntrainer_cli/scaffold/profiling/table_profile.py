"""Reading tables through once, in fixed memory, to learn what each column holds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np

from nntrainer_cli.data.cells import Dialect
from nntrainer_cli.data.limits import BLOCK_CELLS
from nntrainer_cli.data.sections.table import TableSection
from nntrainer_cli.data.sources.byte_column import ByteColumn
from nntrainer_cli.data.sources.decimals import parse_decimals
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.scaffold.profiling.column_names import is_code_name
from nntrainer_cli.scaffold.profiling.column_profile import ColumnMetadata
from nntrainer_cli.scaffold.profiling.number_formats import (
    ColumnEvidence,
    apply_number_formats,
    examine_cells,
)
from nntrainer_cli.scaffold.profiling.row_chunks import RowChunk, hash_cells, read_chunks, strip_cells
from nntrainer_cli.scaffold.profiling.row_sample import RowSampler
from nntrainer_cli.scaffold.profiling.table_header import TableHeader, open_table_file, read_header
from nntrainer_cli.scaffold.profiling.text_cells import CellClassifier
from nntrainer_cli.scaffold.profiling.wide_numbers import WideNumbers

#: The memory for counting distinct cells: the bounds for one column, and the total that all columns share.
_MIN_COUNTER_BYTES, _MAX_COUNTER_BYTES, _TOTAL_COUNTER_BYTES = 3 << 10, 3 << 19, 10 << 20
#: With more columns, distinct numbers are counted in the sample only, unless they may be categories.
_MAX_NARROW_COLUMNS = 64
#: The groups whose latest label is remembered from one chunk to the next.
_MAX_GROUPS = 50_000
#: The cells that show how numbers are written: of one column, and of all together.
_EXAMINED_CELLS, _TOTAL_EXAMINED_CELLS = 500, 100_000


@dataclass
class TableProfile:
    columns: list[ColumnMetadata]
    rows: int
    files: int
    dialect: Dialect
    #: The columns that `required` named, in that order.
    required: list[ColumnMetadata]
    groups: int
    #: How often the first required column changes from one row of a group to the next.
    changes: int
    #: All rows of a small table. Of a large one, segments of consecutive rows that are spread evenly over it.
    sample: RowChunk
    #: The keys that the user has set.
    keys: TableSection


class _ChangeCounter:
    """Counts the rows that start a group, or whose label differs from that of their group's previous row."""

    def __init__(self, label: str | None, group: str | None) -> None:
        self._label, self._group = label, group
        self._latest: dict[int, int] = {}
        self.count = 0

    def add_chunk(self, chunk: RowChunk) -> None:
        labels, groups = (
            hash_cells(chunk[name]) if name else np.zeros(len(chunk), np.uint64)
            for name in (self._label, self._group)
        )
        if self._group:
            order = groups.argsort(kind="stable")
            labels, groups = labels[order], groups[order]
        continues = groups[1:] == groups[:-1]
        firsts = np.flatnonzero(np.concatenate([[True], ~continues]))
        keys = groups[firsts].tolist()
        unchanged = zip(keys, labels[firsts].tolist(), strict=True)
        self.count += len(keys) - sum(map(self._latest.items().__contains__, unchanged))
        self.count += int(np.count_nonzero(continues & (labels[1:] != labels[:-1])))
        if len(self._latest) > _MAX_GROUPS:
            self._latest.clear()
        self._latest.update(zip(keys, np.roll(labels[firsts - 1], -1).tolist(), strict=True))


def cells_of(paths: Sequence[Path], found: TableProfile, names: Sequence[str]) -> Iterator[list[str]]:
    """Those of some columns in each row of the tables that were surveyed."""
    for path in paths:
        with open_table_file(path, found.dialect, [metadata.name for metadata in found.columns]) as table:
            positions = table.find_columns(names)
            yield from ([cells[positions[name]] for name in names] for cells in table.read_rows())


def _read_batches(
    paths: Sequence[Path], header: TableHeader, labels: Sequence[str]
) -> Iterator[tuple[int, SourceBatch]]:
    """Yield the batches of all named columns, each after the index of its file."""
    for index, path in enumerate(paths):
        dialect = header.dialect if index else replace(header.dialect, skip_rows=header.skip_rows)
        with open_table_file(path, dialect, header.names) as table:
            positions = table.select_columns(header.names)
            table.number_positions = [positions[name] for name in header.number_names]
            table.label_positions = [positions[name] for name in labels]
            for batch in table.read_batches(BLOCK_CELLS):
                yield index, batch


def _parse_columns(
    chunk: RowChunk, columns: Sequence[ColumnMetadata], first: int, decimal_mark: str
) -> Array:
    """Strip the cells of `columns`, which start at index `first`. Return [columns, rows]: plain decimals, else NaN."""
    grid = chunk.table.cells[first : first + len(columns)]
    cells = ByteColumn(grid.buffer, grid.starts.reshape(-1, copy=False), grid.ends.reshape(-1, copy=False))
    unparsed = [each for each in columns if each.name not in chunk.float_columns]
    if all(each.texts and not each.numbers.count for each in unparsed):
        values: Array = np.full(len(cells), np.nan)  # Its classifier finds any number.
        if unparsed:
            strip_cells(cells, np.flatnonzero(cells.ends > cells.starts))
    else:
        values = parse_decimals(cells, decimal_mark)
        if len(others := np.flatnonzero(np.isnan(values))) and strip_cells(cells, others):
            values[others] = parse_decimals(cells[others], decimal_mark)
    values = values.reshape(len(columns), -1)
    for index, metadata in enumerate(columns if chunk.float_columns else ()):
        if metadata.name in chunk.float_columns:
            values[index] = chunk.float_columns[metadata.name].values
    return values


def _add_chunk(
    chunk: RowChunk, columns: Sequence[ColumnMetadata], wide: WideNumbers, decimal_mark: str
) -> None:
    """Parse the plain decimals, those of short columns together, and pass them to their columns."""
    step = BLOCK_CELLS // len(chunk) if 8 * len(chunk) < BLOCK_CELLS else 1
    for first in range(0, len(columns), step):
        group = slice(first, first + step)
        values = _parse_columns(chunk, columns[group], first, decimal_mark)
        wide.add_values(chunk, first, values)
        for index in np.flatnonzero(~wide.is_held[group]).tolist():
            columns[first + index].add_chunk(chunk, values[index])


def _create_column(name: str, classifier: CellClassifier, column_count: int, is_key: bool) -> ColumnMetadata:
    """`is_key` is for the label and the group, whose values are always counted."""
    if is_key:
        return ColumnMetadata(name, classifier, _MAX_COUNTER_BYTES)
    capacity = min(max(_TOTAL_COUNTER_BYTES // column_count, _MIN_COUNTER_BYTES), _MAX_COUNTER_BYTES)
    is_counted = column_count <= _MAX_NARROW_COLUMNS or is_code_name(name) or bool(classifier.number_format)
    return ColumnMetadata(name, classifier, capacity, is_counted)


def profile_table(
    paths: Sequence[Path],
    keys: TableSection,
    required: Sequence[str],
    group: str | None,
    observers: Sequence[Callable[[RowChunk], None]] = (),
) -> TableProfile:
    """`keys` say how the files are written, as far as the user has. Each of `observers` is called with every chunk."""
    header = read_header(paths[0], keys, (*required, *filter(None, [group])))
    profile = _profile_rows(paths, header, keys, required, group, observers)
    evidence = {
        each.name: _examine_column(each, header.dialect, len(profile.columns)) for each in profile.columns
    }
    dialect, problems = apply_number_formats(header.dialect, evidence, keys, header.table.delimiter)
    if dialect != header.dialect:  # The first rows did not show how all numbers are written.
        del profile
        profile = _profile_rows(paths, replace(header, dialect=dialect), keys, required, group, ())
    for metadata in profile.columns:
        if metadata.name in problems:
            cell, cause = problems[metadata.name]
            index = next((index for index, each in enumerate(metadata.sample) if each.strip() == cell), None)
            location = (
                metadata.first_text if index is None else profile.sample.locate_cell(index, metadata.name)
            )
            metadata.format_error = f"{location} {cause}"
    return profile


def _examine_column(metadata: ColumnMetadata, dialect: Dialect, column_count: int) -> ColumnEvidence:
    """Examine some cells of the sample, and those that are no numbers. If they are ambiguous, examine all values."""
    step = 1 + len(metadata.sample) // min(_EXAMINED_CELLS, 1 + _TOTAL_EXAMINED_CELLS // column_count)
    cells = list(metadata.sample[::step])
    is_number = metadata.numbers.count > metadata.texts
    rare_cells = list(islice(metadata.text_values, _EXAMINED_CELLS)) if is_number else []
    evidence = examine_cells(cells, dialect, metadata.distinct_count, rare_cells)
    if evidence.ambiguous_cell or (
        metadata.texts < metadata.present and dialect.get_number_format(metadata.name)
    ):
        evidence = examine_cells(cells, dialect, metadata.distinct_count, list(metadata.values))
    return evidence


def _profile_rows(
    paths: Sequence[Path],
    header: TableHeader,
    keys: TableSection,
    required: Sequence[str],
    group: str | None,
    observers: Sequence[Callable[[RowChunk], None]],
) -> TableProfile:
    table, dialect = header.table, header.dialect
    create_classifier = cache(partial(CellClassifier, dialect))
    labels = [table.names[position] for position in table.find_columns(required).values()]
    group = table.names[table.find_columns([group])[group]] if group else None
    columns = {
        name: _create_column(
            name,
            create_classifier(dialect.get_number_format(name)),
            len(header.names),
            name in (*labels[:_MAX_NARROW_COLUMNS], group),
        )
        for name in header.names
    }
    classifier = create_classifier(None)
    wide = WideNumbers(list(columns.values()), classifier)
    sampler, changes, row_count = RowSampler(), _ChangeCounter(next(iter(labels), None), group), 0
    for chunk in read_chunks(_read_batches(paths, header, labels), list(columns), list(map(str, paths))):
        row_count += len(chunk)
        _add_chunk(chunk, list(columns.values()), wide, classifier.decimal_mark)
        for observe in (sampler.add_chunk, changes.add_chunk, *observers):
            observe(chunk)
    if not row_count:
        raise table.origin.error("has a header, but no rows")
    sample = sampler.get_sample()
    wide.release_columns()
    for metadata in columns.values():
        metadata.set_sample(sample)
    group_count = columns[group].distinct_count + len(columns[group].blank_values) if group else 1
    return TableProfile(
        list(columns.values()),
        row_count,
        len(paths),
        header.dialect,
        [columns[name] for name in labels],
        group_count,
        changes.count,
        sample,
        keys,
    )
