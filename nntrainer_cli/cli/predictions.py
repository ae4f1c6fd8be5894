"""The formats that `infer` writes, apart from JSON."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from nntrainer_cli.formats.escapes import escape_controls, escape_csv_cell
from nntrainer_cli.formats.float_text import format_floats
from nntrainer_cli.formats.text_fields import (
    Field,
    escape_csv_column,
    escape_plain_column,
    format_optional,
    iterate_chunks,
    join_rows,
)
from nntrainer_cli.jobs.predictions import OutputSchema, Predictions
from nntrainer_cli.jobs.writers import (
    JsonLinesWriter,
    TextWriter,
    Writer,
    format_array,
    format_outputs,
    split_values,
)
from nntrainer_cli.ops.tensor import Array


class NpyWriter(Writer):
    """float32 [samples, values]: a row holds all outputs of a sample, one after the other."""

    def _write_header(self) -> None:
        # NumPy pads the header so that its length does not depend on the number of rows.
        shape = (self.samples, self.schema.value_count)
        npy.write_array_header_1_0(self.file, {"descr": "<f4", "fortran_order": False, "shape": shape})

    def write(self, batch: Predictions) -> None:
        if not self.samples:
            self._write_header()
        arrays = [output.reshape(batch.row_count, -1) for output in batch.outputs]
        for values in [np.hstack(arrays)] if batch.row_count > 1 else arrays:
            self.file.write(np.ascontiguousarray(values, "<f4").data)
        self.samples += batch.row_count

    def finish(self, summary: dict[str, object]) -> None:
        self.file.seek(0)
        self._write_header()


def _round_scores(scores: Array) -> list[str]:
    """Round the decimals that the other formats print, as opposed to the binary values."""
    return list(map("{:.4f}".format, map(float, format_floats(scores))))


class PlainWriter(TextWriter):
    """The task's line for a sample; else `photo.jpg: cat 0.9312, dog 0.0551`; else the values."""

    def _format_prefix(self, batch: Predictions) -> Iterator[Field]:
        locations = batch.locations
        if "text" in locations.fields:
            yield escape_plain_column(list(map(str, locations)))
        else:
            for name, cells in locations.get_present_fields().items():
                yield from format_optional("" if name == "file" else f", {name} ", cells, escape_plain_column)
        for name in filter(locations.kept.__contains__, self.schema.kept):
            cells = [cell or None for cell in locations.kept[name]]
            yield from format_optional(escape_controls(f", {name} "), cells, escape_plain_column)

    def _format_default(self, batch: Predictions, prefix: list[Field]) -> Iterator[Field]:
        if not self._rank_count:
            yield from (*prefix, ": ")
            yield from format_outputs(batch, " ")
            yield "\n"
        for position, ranks in enumerate(self._format_ranks(batch, escape_plain_column, _round_scores)):
            yield from (*prefix, f", position {position}: " if self._position_count > 1 else ": ")
            for rank, (_, names, scores) in enumerate(ranks):
                yield from (", " if rank else "", names, " ", scores)
            yield "\n"

    def _format_batch(self, batch: Predictions) -> Iterator[Field]:
        prefix, count = list(self._format_prefix(batch)), batch.row_count
        (_, lines), *further_heads = self.schema.format_lines(batch)
        if (missing_count := lines.count(None)) == count:
            yield from self._format_default(batch, prefix)
        elif missing_count:
            defaults = join_rows(self._format_default(batch, prefix), count)
            pairs = zip(self._format_lines(prefix, lines), defaults, strict=True)
            yield [line or default for line, default in pairs]
        else:
            yield from (*prefix, *format_optional(": ", lines, escape_plain_column), "\n")
        for head, lines in further_heads:
            yield self._format_lines([*prefix, escape_controls(f", {head}")], lines)

    def _format_lines(self, prefix: list[Field], lines: list[str | None]) -> list[str]:
        """Return each of `lines` after `prefix`, and no text for None."""
        texts = join_rows([*prefix, *format_optional(": ", lines, escape_plain_column), "\n"], len(lines))
        return ["" if line is None else text for line, text in zip(lines, texts, strict=True)]


def _format_csv_value(value: Any) -> str:
    """Return a task's number, bool, text or list of texts as a CSV cell."""
    if isinstance(value, str | list):
        return escape_csv_cell(value if isinstance(value, str) else "|".join(value))
    return str(value).lower()


class CsvWriter(TextWriter):
    """A row for each sample or, if classes are ranked, for each of its positions.

    A column of records gives a row for each record, and one with empty cells for a sample that has none.
    """

    def __init__(self, file: BinaryIO, schema: OutputSchema) -> None:
        super().__init__(file, schema)
        self._names = [column.name for column in schema.columns if column.kind in ("scalar", "list")]
        self._records = schema.find_column("records")
        if self._position_count > 1:
            self._values = None

    def _format_header(self) -> Iterator[str]:
        schema = self.schema
        leading = ["file", "row", *schema.location_fields]
        record_keys = self._records.headers if self._records else ()
        taken = {
            *leading,
            *self._names,
            *record_keys,
            *(("position", "class", "score") if self._rank_count else ()),
        }
        yield ",".join(leading)
        yield from ("," + escape_csv_cell(f"input_{name}" if name in taken else name) for name in schema.kept)
        yield from ("," + escape_csv_cell(name) for name in self._names)
        if self._position_count > 1:
            yield ",position"
        for rank in range(1, self._rank_count + 1):
            yield ",class,score" if rank == 1 else f",class_{rank},score_{rank}"
        taken.update(schema.kept)
        for name in self._values.headers if self._values else ():
            yield "," + escape_csv_cell(f"predicted_{name}" if name in taken else name)
        yield from ("," + escape_csv_cell(key) for key in record_keys)
        yield "\n"

    def write(self, batch: Predictions) -> None:
        if not self.samples:
            self._write_text(iterate_chunks(self._format_header(), 1))
        super().write(batch)

    def _format_prefix(self, batch: Predictions) -> Iterator[Field]:
        schema, fields, kept = self.schema, batch.locations.fields, batch.locations.kept

        def format_cells(cells: list[Any] | None) -> list[Field]:
            return format_optional("", cells, escape_csv_column) if cells else []

        yield from (*format_cells(fields["file"]), ",")
        yield from (
            *format_cells(fields.get("sample")),
            *format_cells(fields.get("row")),
        )  # A sample has one.
        for cells in (*map(fields.get, schema.location_fields), *map(kept.get, schema.kept)):
            yield from (",", *format_cells(cells))
        for name in self._names:
            yield ","
            yield format_array(batch[name], format_floats) or list(map(_format_csv_value, batch[name]))

    def _format_batch(self, batch: Predictions) -> Iterator[Field]:
        if not self._records:
            yield from self._format_samples(batch)
            return
        keys, texts = self._records.headers, []
        lines = join_rows(self._format_samples(batch), batch.row_count)
        for line, records in zip(lines, batch[self._records.name], strict=True):
            rows = [[_format_csv_value(record[key]) for key in keys] for record in records] or [
                [""] * len(keys)
            ]
            texts.append("".join(f"{line[:-1]},{','.join(cells)}\n" for cells in rows))
        yield texts

    def _format_samples(self, batch: Predictions) -> Iterator[Field]:
        prefix = list(self._format_prefix(batch))
        texts = self._format_scored_values(batch, format_floats)
        positions = self._format_ranks(batch, escape_csv_column, format_floats, texts)
        for position, ranks in enumerate(positions if self._rank_count else [[]]):
            yield from prefix
            if self._position_count > 1:
                yield f",{position}"
            for _, names, scores in ranks:
                yield from (",", names, ",", scores)
            if self._values:
                yield ","
                yield from (
                    split_values(texts, self.schema.value_count, ",") if texts else format_outputs(batch, ",")
                )
            yield "\n"


FILE_WRITERS: dict[str, type[Writer]] = {".npy": NpyWriter, ".csv": CsvWriter, ".jsonl": JsonLinesWriter}
STREAM_WRITERS: dict[str, type[Writer]] = {"text": PlainWriter, "csv": CsvWriter, "jsonl": JsonLinesWriter}
