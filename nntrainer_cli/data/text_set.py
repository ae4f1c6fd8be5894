"""Tokenised samples of different lengths."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.data.disk_arrays import DiskArray
from nntrainer_cli.ops.tensor import INDEX, Array


@dataclass(kw_only=True)
class TextSet(Dataset):
    #: Of all samples, back to back. One that is not supervised is stored as its complement, which is negative.
    tokens: DiskArray
    #: For each sample: where it starts, its length, and how many of its tokens are supervised.
    spans: DiskArray
    #: No sample has more tokens.
    longest: int
    _length_column: ClassVar[int] = 1

    @property
    def samples(self) -> int:
        return self.spans.samples

    def stored(self, start: int, length: int) -> Array:
        tokens = np.empty(length, INDEX)
        self.tokens.read_into(np.arange(start, start + length), tokens)
        return tokens

    def read_sequences(self) -> Iterator[Array]:
        """Yield the stored tokens of each sample; of a pair, those of the chosen sequence."""
        for _, spans in self.spans.chunks():
            yield from (self.stored(span[0], span[self._length_column]) for span in spans.tolist())

    def dense_labels(self) -> list[bool]:
        return [False]

    def hash_inputs(self) -> Iterator[Array]:
        from nntrainer_cli.data.hashing import hash_bytes

        for _, spans in self.spans.chunks():
            samples = (self.stored(start, length) for start, length, _ in spans.tolist())
            yield np.array([hash_bytes(each.tobytes()) for each in samples])

    def fingerprint(self) -> dict[str, str]:
        checksum = 0
        for _, spans in self.spans.chunks():
            checksum = zlib.crc32(spans.data, checksum)
        return super().fingerprint() | {"selection": f"{checksum:08x}"}


class PairSet(TextSet):
    """A sample is a chosen sequence and then a rejected one. The last number of a span is the length of the first."""

    _length_column = 2
