"""What one column of a table holds. Counts and ranges cover all rows; only `words` is estimated from a sample."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Protocol

import numpy as np

from nntrainer_cli.data.features.feature import FLOAT32_MAX
from nntrainer_cli.data.limits import MAX_CLASS_NAME_CHARACTERS
from nntrainer_cli.data.number_format import NumberFormat
from nntrainer_cli.data.sources.byte_column import ByteColumn
from nntrainer_cli.data.sources.formatted_numbers import parse_formatted_numbers
from nntrainer_cli.data.wordpiece import IDEOGRAPHS, UNSPACED_LETTERS
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.scaffold.profiling.date_profile import DateProfile
from nntrainer_cli.scaffold.profiling.row_chunks import RowChunk, hash_cells
from nntrainer_cli.scaffold.profiling.sequence_profile import Sequenced
from nntrainer_cli.scaffold.profiling.text_cells import CellClassifier, CellKind, TextCells
from nntrainer_cli.scaffold.profiling.value_counter import CounterSummary, DistinctCells, ValueCounter

#: Fractions are counted until they fill this, which is more than any limit on classes or bins needs.
_FRACTION_CAPACITY_BYTES = 192 << 10
#: The scripts that have no spaces between words, each with the typical number of characters in a word.
_UNSPACED_SCRIPTS = ((re.compile(f"[{IDEOGRAPHS}]"), 2), (re.compile(f"[{UNSPACED_LETTERS}]"), 4))


class ColumnDetector(Protocol):
    """Tests for a column type that is written as text. It sees all such cells, a chunk at a time."""

    def add_cells(self, cells: TextCells) -> None: ...


def _count_words(text: str) -> int:
    scripts = () if text.isascii() else _UNSPACED_SCRIPTS
    return len(text.split()) + sum(script.subn("", text)[1] // length for script, length in scripts)


def _merge_counters(*counters: ValueCounter) -> Counter[str]:
    values: Counter[str] = Counter()
    for _, text, count in sorted(chain.from_iterable(counter.get_entries() for counter in counters)):
        values[text.strip()[: MAX_CLASS_NAME_CHARACTERS + 1]] += count
    return values


class ColumnMetadata:
    #: The column's cells in the table's sample, once all rows have been added.
    sample: ByteColumn
    _sample_rows: Array

    def __init__(
        self, name: str, classifier: CellClassifier, capacity_bytes: int, counts_numbers: bool = True
    ) -> None:
        """`capacity_bytes` limits the distinct numbers that are counted, and also the distinct texts.

        Without `counts_numbers`, the numbers in `values` are only those of the sample, as `blank_values` may be.
        """
        self.name, self._classifier, self.counts_numbers = name, classifier, counts_numbers
        self._number_counter, self._text_counter = ValueCounter(capacity_bytes), ValueCounter(capacity_bytes)
        self._blank_counter = ValueCounter(capacity_bytes)
        #: The cells that are missing if the column holds numbers, and those that are missing in any column.
        self.missing_count = self.blank_count = 0
        #: Booleans count as numbers.
        self.numbers = Sequenced()
        self.texts = 0
        #: The location and the text of the first cell that is no number, is not UTF-8, or exceeds float32.
        self.first_text = self._first_undecoded = self._first_overflow = ""
        #: Why the column cannot be read as numbers without a key, with the location; empty if it can.
        self.format_error = ""
        self.dates = DateProfile()
        self.detectors: Sequence[ColumnDetector] = [self.dates]

    def add_chunk(self, chunk: RowChunk, values: Array) -> None:
        """`values` has the value of each cell that is a plain decimal, and NaN for any other. It is overwritten."""
        cells, row_indices = chunk[self.name], chunk.row_indices
        if number_format := self._classifier.number_format:
            values = parse_formatted_numbers(cells, number_format)
        for number in self._classifier.dialect.missing_numbers:
            values[values == number] = np.nan
        if len(other_rows := np.flatnonzero(np.isnan(values))):
            kinds = np.full(len(chunk), CellKind.NUMBER, np.uint8)
            kinds[other_rows], values[other_rows] = self._add_other_cells(chunk, other_rows)
            if not self._first_overflow and (overflows := np.abs(values) > FLOAT32_MAX).any():
                self._first_overflow = chunk.locate_cell(int(overflows.argmax()), self.name)
            number_rows = np.flatnonzero(kinds == CellKind.NUMBER)
            cells, row_indices, values = (
                cells[number_rows],
                row_indices[number_rows],
                values[~np.isnan(values)],
            )
        self.numbers.add(values)
        counter = self._number_counter
        if not self.numbers.whole:
            counter.capacity_bytes = min(counter.capacity_bytes, _FRACTION_CAPACITY_BYTES)
        if self.counts_numbers and len(cells) and (self.numbers.whole or counter.scale == 1):
            counter.add_cells(cells, row_indices)

    def _add_other_cells(self, chunk: RowChunk, rows: Array) -> tuple[Array, Array]:
        """Count the cells at `rows` that are no numbers. Return the kind and the value of each of `rows`."""
        selection = rows if len(rows) < len(chunk) else slice(None)
        cells, row_indices = chunk[self.name][selection], chunk.row_indices[selection]
        distinct, inverse = DistinctCells.find(hash_cells(cells))
        kinds, values = self._classifier.classify_cells(cells[distinct.first_indices])
        is_blank, is_text = kinds == CellKind.BLANK, kinds == CellKind.TEXT
        self.blank_count += int(distinct.counts[is_blank].sum())
        self.missing_count += int(distinct.counts[is_blank | (kinds == CellKind.MARKER)].sum())
        self._blank_counter.add_distinct(distinct.select(is_blank), cells, row_indices)
        self._text_counter.add_distinct(
            distinct.select(~is_blank & (kinds != CellKind.NUMBER)), cells, row_indices
        )
        if len(order := np.flatnonzero(is_text)):
            order = order[distinct.first_indices[order].argsort()]
            ranks = np.empty(len(kinds), np.intp)
            ranks[order] = np.arange(len(order))
            texts, is_text = distinct.select(order), is_text[inverse]
            self._add_texts(
                TextCells(
                    chunk,
                    self.name,
                    cells[texts.first_indices],
                    texts.counts,
                    rows[is_text],
                    ranks[inverse[is_text]],
                )
            )
        return kinds[inverse], values[inverse]

    def _add_texts(self, cells: TextCells) -> None:
        self.texts += len(cells.rows)
        self.first_text = self.first_text or cells.locate(0)
        if not (self._first_undecoded or cells.chunk.is_ascii):
            try:
                b"\n".join(cells.distinct.to_bytes()).decode()
            except UnicodeDecodeError as error:
                ends = np.cumsum(cells.distinct.ends - cells.distinct.starts + 1)
                location = cells.locate(int(ends.searchsorted(error.start, "right")))
                self._first_undecoded = re.sub(r"\\ud[89a-f]\w\w", "?", location)
        for detector in self.detectors:
            detector.add_cells(cells)

    def set_sample(self, sample: RowChunk) -> None:
        self.sample, self._sample_rows = sample[self.name], sample.row_indices
        if self.non_number_count and not (self.counts_numbers or len(self._blank_counter)):
            is_blank = self._classifier.classify_cells(self.sample)[0] == CellKind.BLANK
            self._blank_counter.add_cells(self.sample[is_blank], sample.row_indices[is_blank])

    def _count_numbers(self) -> ValueCounter:
        """Without `counts_numbers`, count those of the sample anew, since a wide table has no memory to keep them."""
        if self.counts_numbers:
            return self._number_counter
        counter, rows = ValueCounter(self._number_counter.capacity_bytes), np.arange(len(self.sample))
        if self.non_number_count:
            rows = rows[~np.isnan(self._classifier.classify_cells(self.sample)[1])]
        counter.add_cells(self.sample[rows], self._sample_rows[rows])
        return counter

    @cached_property
    def _summaries(self) -> tuple[CounterSummary, CounterSummary]:
        """Of the numbers and of the texts."""
        return self._count_numbers().summarize(), self._text_counter.summarize()

    def require_decoded(self) -> None:
        """Reject a column whose text is used, unless all of it is in the table's encoding."""
        if self._first_undecoded:
            cause = "is not UTF-8 text; save the file so, or set 'encoding' (to cp1252, say)"
            raise InputError(f"{self._first_undecoded} {cause}", suggested_key="encoding")

    def require_float32(self) -> None:
        """Reject a column whose numbers are used, unless float32 can hold all of them."""
        if self._first_overflow:
            raise InputError(f"{self._first_overflow} is not a number that float32 can hold")

    @property
    def present(self) -> int:
        return self.numbers.count + self.texts

    @property
    def non_number_count(self) -> int:
        return self.missing_count + self.texts

    @cached_property
    def values(self) -> Counter[str]:
        """The count of each cell that is not blank, in order of appearance. See `scale`."""
        return _merge_counters(self._count_numbers(), self._text_counter)

    @cached_property
    def text_values(self) -> Counter[str]:
        """Those of `values` that are no numbers. However many numbers there are, a few such cells are all listed."""
        return _merge_counters(self._text_counter)

    @cached_property
    def blank_values(self) -> Counter[str]:
        """The count of each spelling of a blank cell, such as `NA`."""
        return _merge_counters(self._blank_counter)

    @property
    def scale(self) -> float:
        """1 if `values` is complete. Otherwise that is a sample, and each entry represents so many distinct cells."""
        return self.distinct_count / max(1, sum(each.entry_count for each in self._summaries))

    @property
    def distinct_count(self) -> int:
        """The number of different cells that are not blank. Past a counter's capacity it is an estimate."""
        numbers, texts = (each.entry_count * each.scale for each in self._summaries)
        return max(numbers + texts, bool(self.numbers.count) + (self.numbers.low < self.numbers.high))

    @property
    def is_unique(self) -> bool:
        """Whether no cell is blank, and none of `values` occurs twice."""
        return not self.blank_count and max(each.max_count for each in self._summaries) == 1

    @cached_property
    def words(self) -> int:
        """The number of words in all texts."""
        if not self.texts:
            return 0
        kinds, _ = self._classifier.classify_cells(self.sample)
        texts = Counter(self.sample[np.flatnonzero(kinds == CellKind.TEXT)]) or self.text_values
        return sum(_count_words(text) * count for text, count in texts.items()) * self.texts // texts.total()

    @property
    def is_free_text(self) -> bool:
        """Whether its cells have several words, and seldom recur."""
        is_varied = self.distinct_count > 0.7 * self.present
        return is_varied and 2 * self.dates.count < self.present and self.words > 3 * self.present

    @property
    def number_format(self) -> NumberFormat:
        return self._classifier.number_format or NumberFormat(
            self._classifier.dialect.decimal_comma, False, ""
        )

    def parse_sample(self) -> Array:
        """Return the number in each cell of `sample`, or NaN."""
        values = parse_formatted_numbers(self.sample, self.number_format)
        if len(others := np.flatnonzero(np.isnan(values))):
            values[others] = self._classifier.classify_cells(self.sample[others])[1]
        return values
