"""Columns of free text, which feed a model's `text_input` with token ids."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, lru_cache

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.cells import require_decoded
from nntrainer_cli.data.dataset import SentenceSettings
from nntrainer_cli.data.disk_arrays import DiskArray
from nntrainer_cli.data.features.feature import Feature, FeatureMemory
from nntrainer_cli.data.preprocessing import Preprocessing
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.data.tokenizer_memory import estimate_tokenizer_bytes
from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.ops.tensor import INDEX, Array
from nntrainer_cli.system import overheads
from nntrainer_cli.system.heap import release_freed_memory

#: At most this many characters for each token of the input are tokenized. Prose has four or five.
_CHARACTERS_PER_TOKEN = 16


@lru_cache(maxsize=1)
def _get_cached_tokenizer(settings: SentenceSettings, modified_ns: int) -> Tokenizer:
    """Predictions may come one at a time, and loading a tokenizer takes longer than a sentence does."""
    return Tokenizer(settings.tokenizer, settings.vocabulary)


def _normalize_cell(cell: str) -> str:
    require_decoded(cell.replace("\0", "\udc00"))  # UTF-16 is full of zeros
    return cell.strip().replace("\r\n", "\n").replace("\r", "\n")


class TextFeature(Feature):
    """The cells of `columns` are joined by newlines. The stored value is their token ids, padded to `length`."""

    #: The texts that are tokenized at once.
    text_count = 1

    def __init__(
        self, columns: Sequence[str], settings: SentenceSettings, length: int, stored: Preprocessing
    ) -> None:
        """`stored` has the checksum of the tokenizer that the weights were trained with."""
        super().__init__(Dims(1, 2 if settings.separate_text_count else 1, length))
        self.columns, self._settings, self._stored = tuple(columns), settings, stored
        self._has_warned = self._is_fitting = False

    def prepare_fit(self, resources: ExitStack) -> None:
        self._is_fitting = True

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        path = self._settings.tokenizer / "tokenizer.json"
        tokenizer = Tokenizer(self._settings.tokenizer, self._settings.vocabulary)
        if not self._is_fitting and os.path.exists(path):
            tokenizer = _get_cached_tokenizer(self._settings, path.stat().st_mtime_ns)
        tokenizer.require(self._stored.get_input("text").get("tokenizer"), self._stored.origin)
        return tokenizer

    def parse(self, batch: SourceBatch) -> Array:
        return self._parse_columns(batch, self.columns)

    def _parse_columns(self, batch: SourceBatch, columns: Sequence[str]) -> Array:
        """Return the ids [rows, length] of the one text that `columns` make."""
        parts = [batch.map_cells(column, _normalize_cell) for column in columns]
        settings, length = self._settings, self.dims.width
        ids = np.full((batch.row_count, length), settings.padding, INDEX)
        for row, cells in enumerate(zip(*parts, strict=True)):
            tokens, is_truncated = self._tokenize(cells)
            if is_truncated and not self._has_warned:
                self._has_warned = True
                cause = f"the end of this text is left out, as is that of any other with over {length} tokens"
                location = batch.locate_cell(row, columns[-1])
                warn(location.about(f"{cause} ('max_length' in [Model])"))
            if tokens and tokens[-1] == settings.padding:
                raise InputError(
                    f"{settings.tokenizer}: the tokenizer ends a text with token {tokens[-1]}, which is the "
                    f"'padding_token' of [{settings.input}]"
                )
            ids[row, : len(tokens)] = tokens
        return ids

    @property
    def _max_characters(self) -> int:
        return _CHARACTERS_PER_TOKEN * self.dims.width

    def _tokenize(self, cells: Sequence[str]) -> tuple[list[int], bool]:
        """Return the token ids of one row's `cells`, and whether they were truncated."""
        text = "\n".join(filter(None, cells))
        tokens, is_truncated = self._tokenizer.encode_within(text[: self._max_characters], self.dims.width)
        return self._escape_separators(tokens, len(tokens)), is_truncated or len(text) > self._max_characters

    def _escape_separators(self, tokens: list[int], segment_length: int) -> list[int]:
        """Of the first `segment_length` tokens, only the last may end the segment. A text may spell out others."""
        if not self._settings.separator:
            return tokens
        (separator, escape), inner = self._settings.separator, tokens[: segment_length - 1]
        if separator not in inner:
            return tokens
        return [escape if token == separator else token for token in inner] + tokens[len(inner) :]

    def fit(self, values: DiskArray, rows: DiskArray | None = None) -> None:
        del self._tokenizer  # The arena may need its memory.
        release_freed_memory()

    def estimate_memory(self) -> FeatureMemory:
        working_bytes = overheads.BYTES_PER_SAMPLE_CHARACTER * self._max_characters * self.text_count
        parsing_bytes = sum(estimate_tokenizer_bytes(self._settings.tokenizer)) + working_bytes
        return FeatureMemory(overheads.TOKENIZER_IMPORT_BYTES, overheads.TEXT_READER_BYTES, parsing_bytes)
