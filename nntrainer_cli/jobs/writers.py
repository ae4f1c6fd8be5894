"""Writing predictions a column at a time, in small chunks: what all formats share, and JSON."""

import json
from collections.abc import Callable, Iterable, Iterator
from json.encoder import encode_basestring_ascii
from typing import BinaryIO

import numpy as np

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data.columns import Column
from nntrainer_cli.formats.float_text import format_floats, format_rows
from nntrainer_cli.formats.text_fields import (
    Field,
    format_optional,
    iterate_chunks,
    join_rows,
)
from nntrainer_cli.jobs.predictions import MAX_CHUNK_VALUES, OutputSchema, Predictions, to_json_value
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.system import overheads
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.tasks.outputs import NamedValues

#: The indices, the names and the scores of the classes of one rank, with an item for each sample.
type Rank = tuple[list[int], list[str], list[str]]

#: With more values in a sample, joining their texts takes longer than formatting its score again.
_MAX_SHARED_VALUES = 8


def writing_overhead(model: CompiledModel, top: int | None = None) -> MemoryOverhead:
    """This module's imports, a chunk as texts, and a row's copy, indices and buffer while it is ranked."""
    width = model.graph.outputs[0].output_dims[0].width
    # A table's estimate has the temporary arrays of a block. They are freed before writing, which reuses their memory.
    reads_table = hasattr(model.data.training_section, "dialect")
    chunk_bytes = MAX_CHUNK_VALUES * (256 if reads_table else 1024)
    ranking_bytes = 20 * width + 512 * min(top or 1, width)
    return MemoryOverhead("writing results", overheads.PREDICTION_WRITER_BYTES + chunk_bytes + ranking_bytes)


def format_outputs(batch: Predictions, separator: str) -> Iterator[list[str]]:
    """Yield the fields of all values of each sample, with `separator` between them."""
    is_first = True
    for output in batch.outputs:
        values = output.reshape(len(output), -1)
        for start in range(0, values.shape[1], MAX_CHUNK_VALUES):
            if not is_first:
                yield [separator] * len(output)
            yield format_rows(values[:, start : start + MAX_CHUNK_VALUES], separator)
            is_first = False


def split_values(texts: list[str], value_count: int, separator: str) -> Iterator[Field]:
    """As `format_outputs`, from the `texts` of all values of samples that have `value_count` each."""
    for index in range(value_count):
        yield from (separator if index else "", texts[index::value_count])


def format_array(column: Column, format_values: Callable[[Array], list[str]]) -> list[str] | None:
    """Format a task's column if it is an array of numbers or bools."""
    if not (
        isinstance(column, np.ndarray)
        and column.ndim == 1
        and (column.dtype.kind in "biu" or column.dtype == np.float32)
    ):
        return None
    if column.dtype.kind == "b":
        return list(map(("false", "true").__getitem__, column.tolist()))
    return format_values(column) if column.dtype.kind == "f" else list(map(repr, column.tolist()))


class Writer:
    """Nothing is written before the first sample, so that input which is rejected leaves no output."""

    #: Whether what it has written is of use without the rest.
    streams = True

    def __init__(self, file: BinaryIO, schema: OutputSchema) -> None:
        self.file, self.schema = file, schema
        self.samples = 0

    def write(self, batch: Predictions) -> None:
        raise NotImplementedError

    def finish(self, summary: dict[str, object]) -> None:
        """After the last sample."""


class TextWriter(Writer):
    def __init__(self, file: BinaryIO, schema: OutputSchema) -> None:
        super().__init__(file, schema)
        ranking = schema.find_column("ranking")
        self._position_count, self._rank_count = ranking.shape if ranking else (1, 0)
        self._values = schema.find_column("values")

    def _format_batch(self, batch: Predictions) -> Iterator[Field]:
        raise NotImplementedError

    def _format_scored_values(
        self, batch: Predictions, format_values: Callable[[Array], list[str]]
    ) -> list[str] | None:
        """Return the text of each value if they are a few scores, which the ranks then repeat. Else return None."""
        is_scored = self._values and self._rank_count and self._position_count == len(batch.outputs) == 1
        if is_scored and 1 < self.schema.value_count <= _MAX_SHARED_VALUES:
            return format_values(batch.outputs[0].ravel())
        return None

    def _format_ranks(
        self,
        batch: Predictions,
        escape: Callable[[list[str]], list[str]],
        format_scores: Callable[[Array], list[str]],
        value_texts: list[str] | None = None,
    ) -> Iterator[list[Rank]]:
        """Yield the ranks of each position. Names and scores are formatted for many positions at once.

        `value_texts` is the result of `_format_scored_values`.
        """
        count = self._rank_count
        for indices, scores in self.schema.rank_classes(batch):
            flat_indices = indices.ravel().tolist()
            names = escape(self.schema.get_class_names(flat_indices))
            if value_texts:
                row_starts = np.arange(0, len(value_texts), self.schema.value_count)[:, None]
                texts = list(map(value_texts.__getitem__, (indices + row_starts).ravel().tolist()))
            else:
                texts = format_scores(scores.ravel())
            step = len(flat_indices) // batch.row_count
            for first in range(0, step, count):
                offsets = range(first, first + count)
                yield [(flat_indices[n::step], names[n::step], texts[n::step]) for n in offsets]

    def write(self, batch: Predictions) -> None:
        self._write_text(iterate_chunks(self._format_batch(batch), batch.row_count))
        self.samples += batch.row_count

    def _write_text(self, chunks: Iterable[str]) -> None:
        for chunk in chunks:
            self.file.write(chunk.encode(errors="backslashreplace"))
        self.file.flush()


def _quote_json_column(cells: list[str]) -> list[str]:
    return list(map(encode_basestring_ascii, cells))


def _replace_infinities(texts: list[str]) -> list[str]:
    """JSON has no infinity."""
    if "inf" not in "".join(texts):
        return texts
    return [text.replace("-inf", "inf").replace("inf", "null") for text in texts]


def _format_json_scores(scores: Array) -> list[str]:
    return _replace_infinities(format_floats(scores))


def _format_json_floats(values: Array) -> list[str]:
    """Return what `json` writes. It changes to scientific notation at other magnitudes than NumPy does."""
    texts, magnitudes = format_floats(values), np.abs(values)
    for index in np.flatnonzero(~((magnitudes > 2e-4) & (magnitudes < 9e5))).tolist():
        texts[index] = json.dumps(to_json_value(values[index]))
    return texts


def _format_json_column(column: Column) -> Iterator[Field]:
    if isinstance(column, NamedValues):
        texts, step = _format_json_floats(column.values.ravel()), len(column.names)
        for index, name in enumerate(column.names):
            yield from (f"{', ' if index else '{'}{json.dumps(name)}: ", texts[index::step])
        yield "}"
    else:
        yield format_array(column, _format_json_floats) or list(map(json.dumps, map(to_json_value, column)))


def _format_json_ranks(ranks: list[Rank]) -> Iterator[Field]:
    entries = [
        ('"class": ', names, ', "index": ', list(map(repr, indices)), ', "score": ', scores)
        for indices, names, scores in ranks
    ]
    yield from entries[0]
    if len(entries) > 1:
        for rank, entry in enumerate(entries):
            yield from ("}, {" if rank else ', "top": [{', *entry)
        yield "}]"


class JsonLinesWriter(TextWriter):
    """An object for each sample. With several positions, `class`, `score` and `top` are under `positions`."""

    def _format_kept(self, batch: Predictions) -> Iterator[Field]:
        fields: list[Field] = []
        for name in dict.fromkeys(self.schema.kept):
            if cells := batch.locations.kept.get(name):
                fields += format_optional(f", {json.dumps(name)}: ", cells, _quote_json_column)
        if fields:
            yield [text and f', "kept": {{{text[2:]}}}' for text in join_rows(fields, batch.row_count)]

    def _format_objects(self, batch: Predictions) -> Iterator[Field]:
        for name, cells in batch.locations.get_present_fields().items():
            prefix = '{"file": ' if name == "file" else f', "{name}": '
            yield from format_optional(prefix, cells, _quote_json_column)
        yield from self._format_kept(batch)
        for name in self.schema.json_names:
            yield f", {json.dumps(name)}: "
            yield from _format_json_column(batch[name])
        has_positions = self._position_count > 1
        texts = self._format_scored_values(batch, _format_json_scores)
        for position, ranks in enumerate(
            self._format_ranks(batch, _quote_json_column, _format_json_scores, texts)
        ):
            yield ("}, {" if position else ', "positions": [{') if has_positions else ", "
            yield from _format_json_ranks(ranks)
        if has_positions:
            yield "}]"
        if self._values:
            yield ', "outputs": ['
            if texts:
                yield from split_values(texts, self.schema.value_count, ", ")
            else:
                yield from map(_replace_infinities, format_outputs(batch, ", "))
            yield "]"
        yield "}"

    def _format_batch(self, batch: Predictions) -> Iterator[Field]:
        yield from self._format_objects(batch)
        yield "\n"


class JsonWriter(JsonLinesWriter):
    """One object: the same records under `predictions`, and the summary."""

    streams = False

    def _format_batch(self, batch: Predictions) -> Iterator[Field]:
        yield ", " if self.samples else ['{"predictions": [', *[", "] * (batch.row_count - 1)]
        yield from self._format_objects(batch)

    def finish(self, summary: dict[str, object]) -> None:
        self._write_text([f"], {json.dumps(summary)[1:]}\n"])
