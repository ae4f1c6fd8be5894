"""A sample of a table's rows in fixed memory, taken in one pass over an input of unknown length."""

from nntrainer_cli.scaffold.profiling.row_chunks import RowChunk

_MAX_ROWS, _MAX_BYTES = 16_384, 6 << 20
#: The bytes of a cell's two offsets.
_OFFSET_BYTES = 16
#: The consecutive rows that are kept together, unless fewer than `_MIN_SEGMENTS` such segments would fit.
_SEGMENT_ROWS, _MIN_SEGMENTS = 128, 16


def _measure_bytes(chunk: RowChunk) -> int:
    return len(chunk.table.cells.buffer) + _OFFSET_BYTES * chunk.table.cells.starts.size


class RowSampler:
    """Keeps every `stride`-th segment of consecutive rows, and doubles the stride whenever the sample is full."""

    def __init__(self) -> None:
        self._segments: list[RowChunk] = []
        self._segment_rows, self._stride = 0, 1

    def add_chunk(self, chunk: RowChunk) -> None:
        if not self._segment_rows:
            capacity = _MAX_BYTES * len(chunk) // _measure_bytes(chunk)
            self._segment_rows = max(1, min(_SEGMENT_ROWS, capacity // _MIN_SEGMENTS))
        period = self._stride * self._segment_rows
        for start in range(-(int(chunk.row_indices[0]) % period), len(chunk), period):
            if (stop := start + self._segment_rows) > 0:
                self._segments.append(chunk.copy_rows(slice(max(start, 0), stop)))
        while self._is_full():
            self._stride *= 2
            self._segments = [each for each in self._segments if not self._get_index(each) % self._stride]

    def _get_index(self, segment: RowChunk) -> int:
        return int(segment.row_indices[0]) // self._segment_rows

    def _is_full(self) -> bool:
        if not self._get_index(self._segments[-1]):  # Only the first segment's rows can be dropped.
            while len(self._segments) > 1 and sum(map(_measure_bytes, self._segments)) > _MAX_BYTES:
                self._segments.pop()
            return False
        return (
            sum(map(len, self._segments)) > _MAX_ROWS or sum(map(_measure_bytes, self._segments)) > _MAX_BYTES
        )

    def get_sample(self) -> RowChunk:
        return RowChunk.concatenate(self._segments)
