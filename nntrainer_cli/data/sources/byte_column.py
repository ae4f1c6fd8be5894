"""A column of text cells that stay in the bytes of their file, so that no Python object is needed for each."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, repeat
from typing import Any

import numpy as np

from nntrainer_cli.ops.tensor import Array

#: The bytes that a buffer has before its first cell and after its last. Up to so many are read around any cell.
PADDING_BYTES = 64
#: The window that starts n bytes before its middle keeps the first n bytes of a cell.
_MASK = b"\xff" * PADDING_BYTES + bytes(PADDING_BYTES)
#: Fewer cells are sliced faster than a matrix of them is built.
_MIN_MATRIX_CELLS = 64


def decode_cell(cell: bytes) -> str:
    """A byte that is not UTF-8 becomes a surrogate, which is an error only where the cell is used."""
    return cell.decode(errors="surrogateescape")


@dataclass(eq=False, slots=True)
class ByteColumn(Sequence[str]):
    """Cell i is `buffer[starts[i] : ends[i]]`, in UTF-8. The buffer is padded by `PADDING_BYTES` at each end."""

    buffer: bytes
    starts: Array
    ends: Array

    @staticmethod
    def from_bytes(cells: Sequence[bytes]) -> ByteColumn:
        lengths, padding = np.fromiter(map(len, cells), np.intp, len(cells)), b"\n" * PADDING_BYTES
        ends = lengths.cumsum() + PADDING_BYTES
        return ByteColumn(b"".join((padding, *cells, padding)), ends - lengths, ends)

    @staticmethod
    def from_cells(cells: Iterable[str]) -> ByteColumn:
        """Return `cells` itself if it is a `ByteColumn`."""
        if isinstance(cells, ByteColumn):
            return cells
        return ByteColumn.from_bytes(list(map(str.encode, cells, repeat("utf-8"), repeat("surrogatepass"))))

    @staticmethod
    def concatenate(columns: Sequence[ByteColumn]) -> ByteColumn:
        """Join `columns` along their last axis. A buffer that several of them share is copied once, or not at all."""
        buffers = {id(column.buffer): column.buffer for column in columns}
        starts, ends = zip(*((column.starts, column.ends) for column in columns), strict=True)
        cells = ByteColumn(b"".join(buffers.values()), np.concatenate(starts, -1), np.concatenate(ends, -1))
        if len(buffers) > 1:
            offsets = dict(zip(buffers, accumulate(map(len, buffers.values()), initial=0), strict=False))
            shifts = np.repeat(
                [offsets[id(column.buffer)] for column in columns], [each.shape[-1] for each in starts]
            )
            cells.starts += shifts
            cells.ends += shifts
        return cells

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        """A slice or an array of indices gives a `ByteColumn`."""
        if isinstance(index, slice | np.ndarray):
            return ByteColumn(self.buffer, self.starts[index], self.ends[index])
        return decode_cell(self.buffer[self.starts[index] : self.ends[index]])

    def __iter__(self) -> Iterator[str]:
        return map(bytes.decode, self.to_bytes(), repeat("utf-8"), repeat("surrogateescape"))

    def to_matrix(self, width: int) -> Array:
        """Return uint8 [cells, width]: the first `width` bytes of each cell, at most `PADDING_BYTES`, then zeros."""
        windows = np.ndarray((len(self.buffer) - width + 1,), f"V{width}", self.buffer, strides=(1,))
        matrix: Array = windows[self.starts].view(np.uint8).reshape(-1, width)
        lengths = self.ends - self.starts
        if len(self) and lengths.min() < width:
            masks = np.ndarray((width + 1,), windows.dtype, _MASK, PADDING_BYTES, (-1,))
            matrix &= masks.take(lengths, mode="clip").view(np.uint8).reshape(-1, width)
        return matrix

    def to_bytes(self) -> list[bytes]:
        lengths = self.ends - self.starts
        if len(self) >= _MIN_MATRIX_CELLS and (width := int(lengths.max(initial=1))) <= PADDING_BYTES:
            matrix = self.to_matrix(width)
            if np.count_nonzero(matrix) == lengths.sum():  # NumPy's strings lose their trailing zeros.
                cells: list[bytes] = matrix.view(f"S{width}").ravel().tolist()
                return cells
        slices = map(slice, self.starts.tolist(), self.ends.tolist(), strict=True)
        return list(map(self.buffer.__getitem__, slices))


@dataclass(eq=False, slots=True)
class ByteTable(Mapping[str, ByteColumn]):
    """Columns that share a buffer. A `ByteColumn` is created on access, since a wide block has few rows of each."""

    #: The index in `cells` of each column, by name.
    indices: Mapping[str, int]
    #: Its offsets are [columns, rows].
    cells: ByteColumn

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[str]:
        return iter(self.indices)

    def __getitem__(self, name: str) -> ByteColumn:
        index = self.indices[name]
        return ByteColumn(self.cells.buffer, self.cells.starts[index], self.cells.ends[index])

    def concatenate_columns(self, names: Sequence[str]) -> ByteColumn:
        """Return the cells of the columns `names`, a column after another. The offsets may be views."""
        indices = list(map(self.indices.__getitem__, names))
        first, stop = indices[0], indices[0] + len(indices)
        cells = self.cells[slice(first, stop) if indices == list(range(first, stop)) else np.array(indices)]
        return ByteColumn(cells.buffer, cells.starts.ravel(), cells.ends.ravel())

    def slice_rows(self, start: int, stop: int) -> ByteTable:
        starts, ends = self.cells.starts[:, start:stop], self.cells.ends[:, start:stop]
        return ByteTable(self.indices, ByteColumn(self.cells.buffer, starts, ends))
