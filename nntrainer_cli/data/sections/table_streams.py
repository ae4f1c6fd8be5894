"""Passing a table section's files and pipes to inference."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from nntrainer_cli.data.batcher import InferenceBatch
from nntrainer_cli.data.pipelines.table_stream import LiveFile, TableStream
from nntrainer_cli.data.sources import open_table
from nntrainer_cli.data.sources.table import TableSource
from nntrainer_cli.errors import InputError, quietly

if TYPE_CHECKING:
    from nntrainer_cli.data.sections.table import TableSection


def stream_files(section: TableSection, paths: Sequence[Path], batch: InferenceBatch) -> None:
    """Pass on the tables at `paths`, and in those that are directories."""
    files = []
    for path in paths:
        directory, names = section.list_files(path) if os.path.isdir(path) else (Path(), [])
        files += [directory / name for name in names] or [path]
    for indices in _find_chains(section, files, batch):
        with ExitStack() as resources:
            previous = None
            for path in map(files.__getitem__, indices):
                with _open_stream(section, path, batch, batch.skipped) as (source, is_live):
                    stream = TableStream(section.create_pipeline(source, False), source, batch, str(path))
                    stream.add_rows(resources, is_live, previous)
                previous = stream
        stream.require_samples()


def _find_chains(section: TableSection, files: Sequence[Path], batch: InferenceBatch) -> list[list[int]]:
    """Return the indices of `files`, in lists of those that continue each other in time."""
    if not (section.time and section.time_step and len(files) > 1 and all(map(os.path.isfile, files))):
        return [[index] for index in range(len(files))]
    from nntrainer_cli.data.pipelines.file_chains import find_chains, read_time_range

    ranges = []
    for path in files:
        with (
            quietly(),
            _open_stream(section, path, batch, (lambda error: None) if batch.skipped else None) as (
                source,
                _,
            ),
        ):
            pipeline = section.create_pipeline(source, False)
            ranges.append(read_time_range(pipeline, source))
    return find_chains(pipeline, ranges)


@contextmanager
def _open_stream(
    section: TableSection, path: Path, batch: InferenceBatch, on_bad_row: Callable[[InputError], None] | None
) -> Iterator[tuple[TableSource, bool]]:
    """Yield the source, and whether it is a pipe. The rows that have been read are run before any wait for more."""
    origin = section.get_origin("standard input" if str(path) == "-" else path)
    raw = LiveFile(path, origin, batch.flush)
    with (
        io.BufferedReader(raw) as file,
        open_table(
            file,
            origin,
            section.dialect,
            section.input_columns,
            format_name=section.get_format(batch),
            hint=section.get_column_hint(),
            on_bad_row=on_bad_row,
        ) as source,
    ):
        yield source, not raw.seekable()
