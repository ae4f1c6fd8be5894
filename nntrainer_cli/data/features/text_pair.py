"""Two columns of text that are a pair: in one sequence for a cross-encoder, or separate for a bi-encoder."""

import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.features.text import TextFeature
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.tensor import INDEX, Array


class TextPairFeature(TextFeature):
    """The tokenizer's pair template joins the two cells. The longer one is truncated first."""

    text_count = 2

    @cached_property
    def _lacks_segment_embeddings(self) -> bool:
        """Whether the pretrained model has them, and the model file does not."""
        config = self._tokenizer.optional("config.json")
        segment_count = config.get("type_vocab_size", 2 if config.get("model_type") == "bert" else 1)
        return segment_count != 1 and not self._settings.separator

    def _tokenize(self, cells: Sequence[str]) -> tuple[list[int], bool]:
        first, second = (cell[: self._max_characters] for cell in cells)
        tokens, segments, is_truncated = self._tokenizer.encode_pair(first, second, self.dims.width)
        if len(tokens) > self.dims.width:
            raise InputError(f"'max_length' in [Model] is {self.dims.width}; a text pair needs more tokens")
        if 1 in segments and self._lacks_segment_embeddings:
            raise InputError(
                f"{self._settings.tokenizer}: a text pair needs segment embeddings, which this import of the model "
                "does not have; import it again"
            )
        is_truncated |= max(map(len, cells)) > self._max_characters
        return self._escape_separators(tokens, segments.count(0)), is_truncated


class SeparateTextsFeature(TextFeature):
    """Each cell is a text of its own, in one row of `1:2:length`. A text that no output needs is left empty."""

    def parse(self, batch: SourceBatch) -> Array:
        ids = np.full((batch.row_count, 2, self.dims.width), self._settings.padding, INDEX)
        for index, column in enumerate(self.columns[: self._settings.separate_text_count]):
            ids[:, index] = self._parse_columns(batch, [column])
        return ids.reshape(batch.row_count, -1)


def _hash_text(cell: str) -> int:
    """Return 46 bits that ignore case and spacing."""
    content = " ".join(cell.casefold().split()).encode(errors="replace")
    return (zlib.crc32(content) << 14) ^ (zlib.crc32(content[::-1]) >> 18)


class TextIdsFeature(Feature):
    """The label of matching pairs: a hash of each of the two `columns`, as two positive numbers of 23 bits."""

    is_tabular = True

    def __init__(self, columns: Sequence[str]) -> None:
        super().__init__(Dims(1, 1, 4))
        self.columns = tuple(columns)

    def parse(self, batch: SourceBatch) -> Array:
        return np.array([batch.map_cells(column, _hash_text) for column in self.columns], np.float64).T

    def encode(self, values: Array, out: Array, augmentation: Sequence[Any] | None = None) -> None:
        out[...] = np.stack(np.divmod(values, 1 << 23), axis=-1).reshape(out.shape) + 1
