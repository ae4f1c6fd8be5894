"""Arrays on disk, read a few samples at a time. Nothing is mapped: mapped pages count as resident memory."""

import math
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from nntrainer_cli.data.limits import MAX_ARRAY_BYTES, MAX_SAMPLES
from nntrainer_cli.data.progress import report_progress
from nntrainer_cli.errors import InputError, RunError
from nntrainer_cli.ops.tensor import Array, Shape
from nntrainer_cli.system.file_status import Stamp, stamp_of

#: How much is read or converted at once, unless one sample is larger.
CHUNK_BYTES = 64 << 10
#: Samples that lie within so many bytes are read in one call, unless they are further apart than one call costs.
_SPAN_BYTES, _MAX_GAP_BYTES = 256 << 10, 4096


@dataclass(frozen=True)
class Origin:
    """What a message about some data starts with: the line of the model file, the file, the array."""

    name: str
    lead: Callable[[str], str] = str

    def about(self, message: str) -> str:
        return self.lead(f"{self.name}: {message}")

    def error(self, message: str, suggested_key: str = "") -> InputError:
        return InputError(self.about(message), suggested_key=suggested_key)

    def within(self, part: str) -> Origin:
        return Origin(f"{self.name}, {part}", self.lead)


def samples_per_chunk(sample_bytes: int) -> int:
    """At most 2048, since each sample also costs an index and some Python objects."""
    return min(2048, max(1, CHUNK_BYTES // max(1, sample_bytes)))


def open_regular(path: Path, origin: Origin) -> IO[bytes]:
    """Open a file for reading. A pipe is rejected first, since opening it could wait for ever."""
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            raise origin.error(
                f"expected a file, not a {'folder' if stat.S_ISDIR(mode) else 'pipe or device'}"
            )
        return path.open("rb")
    except (OSError, ValueError) as error:
        raise origin.error(f"cannot read it: {getattr(error, 'strerror', error)}") from None


def size_bytes(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def get_spool_directory() -> str:
    """/var/tmp comes before /tmp, which is often held in memory."""
    places = (os.environ.get("TMPDIR", ""), "/var/tmp", "/tmp")
    return next((place for place in places if os.access(place, os.W_OK)), ".")


def disk_failure(reason: object) -> RunError:
    return RunError(
        f"cannot keep unpacked data in {get_spool_directory()}: {reason}; "
        "set TMPDIR to a directory with more free space"
    )


@contextmanager
def _spooling() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise disk_failure(error.strerror) from None


class Spool:
    """An unlinked temporary file that gives random access to data which was packed, or text."""

    def __init__(self, files: ExitStack) -> None:
        import tempfile

        with _spooling():
            self.file: IO[bytes] = tempfile.TemporaryFile(dir=get_spool_directory())  # noqa: SIM115
        self.size_bytes = 0
        files.callback(self._close)

    def _close(self) -> None:
        with suppress(OSError):  # Closing flushes, which fails again on a full disk.
            self.file.close()

    def write(self, data: Any) -> None:
        try:
            self.size_bytes += self.file.write(data)
        except OSError as error:
            raise disk_failure(error.strerror) from None

    def write_at(self, offset_bytes: int, data: Any) -> None:
        """Write to a range that has not been written yet."""
        with _spooling():
            self.file.seek(offset_bytes)
        self.write(data)

    def unpack(self, source: IO[bytes], expected_bytes: int, origin: Origin) -> None:
        """Copy a stream that must hold exactly `expected_bytes`."""
        disk = os.fstatvfs(self.file.fileno())
        if expected_bytes > disk.f_bavail * disk.f_frsize:
            raise origin.error(
                f"unpacks to {expected_bytes} bytes, more than is free in {get_spool_directory()}; "
                "set TMPDIR to a directory with more free space"
            )
        while self.size_bytes <= expected_bytes and (chunk := source.read(CHUNK_BYTES)):
            self.write(chunk)
            report_progress(origin.name, "bytes", self.size_bytes, expected_bytes)
        if self.size_bytes != expected_bytes:
            found = "more" if self.size_bytes > expected_bytes else self.size_bytes
            raise origin.error(f"the header promises {expected_bytes} bytes of values, but {found} follow")

    def flush(self) -> None:
        with _spooling():
            self.file.flush()

    def array(self, origin: Origin, dtype: Any, shape: Shape = ()) -> DiskArray:
        """All that was written, as samples of `shape`."""
        self.flush()
        samples = self.size_bytes // (math.prod(shape) * np.dtype(dtype).itemsize)
        return DiskArray(self.file, origin, np.dtype(dtype), samples, shape)


def checked_size_bytes(shape: Shape, dtype: np.dtype[Any], origin: Origin) -> int:
    """The size of an array whose shape comes from a file's header."""
    if not shape or min(shape) < 1:
        raise origin.error(f"holds no samples: its shape is {shape}")
    total = math.prod(shape) * dtype.itemsize
    if shape[0] > MAX_SAMPLES or total > MAX_ARRAY_BYTES:
        raise origin.error(
            f"the shape {shape} is past the limit of {MAX_SAMPLES} samples and {MAX_ARRAY_BYTES >> 40} TiB"
        )
    return total


@dataclass
class DiskArray:
    """Samples of one shape at even distances in a file. They may overlap, as windows over a series do."""

    file: IO[bytes]
    origin: Origin
    dtype: np.dtype[Any]
    samples: int
    shape: Shape  # of one sample
    offset_bytes: int = 0
    stride_bytes: int | None = None  # None: back to back
    #: Of a file that others can write to, as it was when its values were checked.
    stamp: Stamp | None = None
    _whole: Array | None = field(default=None, init=False, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sample_bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def select_values(self, first: int, count: int) -> DiskArray:
        """Return the `count` values from index `first` of each sample."""
        offset_bytes = self.offset_bytes + first * self.dtype.itemsize
        stride_bytes = self.stride_bytes or self.sample_bytes
        return replace(self, shape=(count,), offset_bytes=offset_bytes, stride_bytes=stride_bytes)

    def take_blocks(self, selection: DiskArray, row_bytes: int = 0) -> Iterator[Array]:
        """Yield the samples at the indices in `selection`, as [chunks, samples, size].

        A chunk stays within `CHUNK_BYTES` if each sample grows to `row_bytes`. Sums are taken a chunk at a time, so
        the chunks determine their last bits.
        """
        chunk_size = samples_per_chunk(max(row_bytes, self.sample_bytes))
        step = chunk_size * max(1, _SPAN_BYTES // (chunk_size * self.sample_bytes))
        for _, indices in selection.chunks():
            for start in range(0, len(indices), step):
                values = self.take(indices[start : start + step, 0])
                whole = len(values) - len(values) % chunk_size
                if whole:
                    yield values[:whole].reshape(-1, chunk_size, self.size)
                if whole < len(values):
                    yield values[None, whole:]

    def watched(self) -> DiskArray:
        """The same array, which refuses to be read once its file has changed."""
        return replace(self, stamp=stamp_of(self.file.fileno()))

    def read_into(self, indices: Array, out: Array) -> None:
        """Fill `out`, which is contiguous and has this array's type, with the samples at `indices`."""
        try:
            self._read_samples(indices, out.reshape(len(indices), -1).view(np.uint8))
            if self.stamp and self.stamp != stamp_of(self.file.fileno()):
                raise self.origin.error(
                    "the file was changed while it was in use; run again once it is complete"
                )
        except OSError as error:
            raise RunError(self.origin.about(f"reading failed: {error.strerror}")) from None

    def _read_samples(self, indices: Array, out: Array) -> None:
        count, size = out.shape
        stride, first = self.stride_bytes or size, int(indices.min())
        span_bytes = (int(indices.max()) - first) * stride + size
        if span_bytes == out.size and stride == size and (indices[1:] > indices[:-1]).all():
            self._read_bytes([first], out.reshape(1, -1))
        elif span_bytes > count * _MAX_GAP_BYTES:
            self._read_bytes(indices.tolist(), out)
        elif span_bytes <= _SPAN_BYTES:
            span = np.empty((1, span_bytes), np.uint8)
            self._read_bytes([first], span)
            samples = np.ndarray(((span_bytes - size) // stride + 1,), f"V{size}", span, strides=(stride,))
            out.view(samples.dtype)[:, 0] = samples[indices - first]
        else:
            self._read_samples(indices[: count // 2], out[: count // 2])
            self._read_samples(indices[count // 2 :], out[count // 2 :])

    def _read_bytes(self, indices: list[int], out: Array) -> None:
        """Fill each row of `out` from the start of the sample at the corresponding index."""
        target, size = out.reshape(-1).data, out.shape[1]
        descriptor, stride = self.file.fileno(), self.stride_bytes or self.sample_bytes
        for start, index in zip(range(0, out.size, size), indices, strict=True):
            part, offset = target[start : start + size], self.offset_bytes + index * stride
            while (count := os.preadv(descriptor, (part,), offset)) < len(part):
                if not count:
                    raise self.origin.error("the file became shorter while it was in use")
                part, offset = part[count:], offset + count

    def _read(self, indices: Array) -> Array:
        out = np.empty((len(indices), self.size), self.dtype)
        self.read_into(indices, out)
        return out

    def take(self, indices: Array) -> Array:
        """A new array [len(indices), size]. If all samples fit one chunk, they are kept in memory."""
        if self.samples * self.sample_bytes > CHUNK_BYTES or self.samples > CHUNK_BYTES // 4:
            return self._read(indices)
        if self._whole is None:
            self._whole = np.concatenate([values for _, values in self.chunks()])
        return self._whole.take(indices, axis=0)

    def chunks(self, reports_progress: bool = False) -> Iterator[tuple[int, Array]]:
        """All samples in order, as the number of a chunk's first sample and its values [count, size]."""
        step = samples_per_chunk(self.sample_bytes)
        for start in range(0, self.samples, step):
            if reports_progress:
                report_progress(self.origin.name, "samples", start, self.samples)
            yield start, self._read(np.arange(start, min(self.samples, start + step)))
