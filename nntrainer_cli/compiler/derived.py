"""Derived constants: persistent tensors whose size the plan knows, and that are computed when weights are loaded."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from nntrainer_cli.errors import InputError
from nntrainer_cli.graph.int8 import QUANTIZE_HINT
from nntrainer_cli.graph.weight import Weight
from nntrainer_cli.ops.blocks import BLOCK
from nntrainer_cli.ops.elementwise import Permute
from nntrainer_cli.ops.encoding import Encoded
from nntrainer_cli.ops.int8 import FULL_RANGE, Filters, Int8Kernel, Quantization
from nntrainer_cli.ops.tensor import Array, Shape, Spec, Tensor
from nntrainer_cli.quantization.codecs import encode_int8

#: Returns the `WeightSource` of a weight, by its name.
type SourceGetter = Callable[[str], Callable[[int, int], Array]]

#: A matrix [inputs, outputs] is transposed in this many passes over its file at most, a block of columns in each.
_MAX_PASS_COUNT = 16
_MIN_BLOCK_BYTES = 1 << 17
#: Packings read whole vectors of filters, of at most this many, and convert them to wider types.
_MAX_PACKED_FILTERS, _BYTES_PER_PACKED_CODE = 64, 6
#: The parameters of one output channel, while they are computed.
_BYTES_PER_CHANNEL = 64
#: The largest factor from a sum to an output code. Rescaling shifts a sum left by its bits.
_MAX_RESCALING_FACTOR = 2.0**30
_INITIAL_SCALE = 2.0**-8


class FilterSource(NamedTuple):
    """The weights of a convolution or a dense layer, and the order in which its kernel reads an output channel."""

    weight: Weight
    bias: Weight | None
    input: Quantization
    output: Quantization
    #: One output channel's codes, seen as `shape`, are transposed by `axes` and then seen as `kernel_shape`.
    shape: Shape
    axes: tuple[int, ...]
    kernel_shape: Shape

    @property
    def channel_size(self) -> int:
        return math.prod(self.shape)

    @property
    def block_channel_count(self) -> int:
        """How many output channels are read from the file at once, if they are its columns."""
        block_bytes = max(_MIN_BLOCK_BYTES, self.weight.size // _MAX_PASS_COUNT)
        return math.ceil(block_bytes / self.channel_size)

    def estimate_memory(self) -> int:
        """Return the bytes that reading and packing these filters take outside the arena."""
        channel_count = self.weight.size // self.channel_size
        packed_size = min(channel_count, _MAX_PACKED_FILTERS) * self.channel_size
        size_bytes = _BYTES_PER_PACKED_CODE * packed_size + _BYTES_PER_CHANNEL * channel_count
        if self.weight.file_type == "QINT8":
            size_bytes += min(channel_count, self.block_channel_count) * self.channel_size
        return size_bytes


class FilterFileReader:
    """A `FilterReader` over the sources of a layer's weights. It rejects values that int32 sums cannot hold."""

    def __init__(self, filters: FilterSource, get_source: SourceGetter) -> None:
        weight, source = filters.weight, get_source(filters.weight.name)
        if not (isinstance(source, Encoded) and source.encoding.storage == weight.file_type):
            raise InputError(
                f"'{weight.name}' holds no int8 codes for each output channel", hint=QUANTIZE_HINT
            )
        self._filters, self._source = filters, source
        self._origin = source.origin or f"'{weight.name}'"
        self._read_bias = get_source(filters.bias.name) if filters.bias else None
        self._scales = source.checked_scales()
        factors = self._scales.astype(np.float64) * filters.input.scale / filters.output.scale
        self._require(
            (factors > 0) & (factors < _MAX_RESCALING_FACTOR), 0, "a scale of 0, below 0, or too large"
        )
        self._block, self._block_start = np.empty((0, filters.channel_size), np.int8), 0

    def __call__(self, start: int, stop: int) -> Filters:
        filters, scales = self._filters, self._scales[start:stop]
        codes = self._read_codes(start, stop)
        bias = np.zeros(stop - start)
        if self._read_bias:
            bias = np.rint(
                self._read_bias(start, stop - start) / (filters.input.scale * scales.astype(np.float64))
            )
        self._check_sums(codes, bias, start)
        ordered = codes.reshape(-1, *filters.shape).transpose(0, *(1 + axis for axis in filters.axes))
        return Filters(ordered.reshape(-1, *filters.kernel_shape), bias.astype(np.int32), scales)

    def _read_codes(self, start: int, stop: int) -> Array:
        """Return a row for each output channel."""
        size = self._filters.channel_size
        if self._source.encoding.type.scale_axis == 0:
            return self._source.codes(start * size, (stop - start) * size).view(np.int8).reshape(-1, size)
        if not self._block_start <= start <= stop <= self._block_start + len(self._block):
            self._read_columns(
                start, min(max(stop, start + self._filters.block_channel_count), len(self._scales))
            )
        return self._block[start - self._block_start : stop - self._block_start]

    def _read_columns(self, start: int, stop: int) -> None:
        height, width = self._filters.channel_size, len(self._scales)
        self._block = self._block[:0].copy()  # frees the previous block before the next is allocated
        self._block, self._block_start = np.empty((stop - start, height), np.int8), start
        step = math.ceil(_MIN_BLOCK_BYTES / 2 / width)
        for row in range(0, height, step):
            rows = self._source.codes(row * width, min(step, height - row) * width).view(np.int8)
            self._block[:, row : row + step] = rows.reshape(-1, width)[:, start:stop].T

    def _check_sums(self, codes: Array, bias: Array, start: int) -> None:
        low, high = (code - self._filters.input.zero_point for code in FULL_RANGE)
        positive = np.maximum(codes, 0).sum(axis=1, dtype=np.int64)
        negative = codes.sum(axis=1, dtype=np.int64) - positive
        limits = np.iinfo(np.int32)
        fits = (bias + positive * high + negative * low <= limits.max) & (
            bias + positive * low + negative * high >= limits.min
        )
        self._require(fits, start, "a bias or weights so large that their sum can overflow int32")

    def _require(self, is_valid: Array, start: int, cause: str) -> None:
        if not is_valid.all():
            raise InputError(
                f"{self._origin}: output channel {start + int(is_valid.argmin())} has {cause}",
                hint="Check the 'quantization' keys of this layer and of its input, or run 'nntrainer quantize' again",
            )


@dataclass(frozen=True)
class KernelConstants:
    """The tables, or the packed filters and their parameters, that `kernel` reads."""

    kernel: Int8Kernel
    filters: FilterSource | None = None

    def get_weights(self) -> list[Weight]:
        return list(filter(None, (self.filters.weight, self.filters.bias))) if self.filters else []

    def get_specs(self) -> Sequence[Spec]:
        return self.kernel.get_constant_specs()

    def estimate_memory(self) -> int:
        return self.filters.estimate_memory() if self.filters else 0

    def fill(self, get_source: SourceGetter, *constants: Array) -> None:
        self.kernel.fill_constants(self.filters and FilterFileReader(self.filters, get_source), *constants)


@dataclass(frozen=True)
class ConstantOperand:
    """The codes of a `weight` layer, seen as `shape`, with its axes stored in `order`."""

    weight: Weight
    quantization: Quantization
    shape: Shape
    order: tuple[int, ...]

    def get_weights(self) -> list[Weight]:
        return [self.weight]

    def get_specs(self) -> Sequence[Spec]:
        return [Spec(tuple(self.shape[axis] for axis in self.order), np.int8)]

    def estimate_memory(self) -> int:
        return 0

    def fill(self, get_source: SourceGetter, *constants: Array) -> None:
        source, declared = (
            get_source(self.weight.name),
            constants[0].transpose(Permute(self.order).inverse().axes),
        )
        for start in range(0, declared.size, BLOCK):
            count = min(BLOCK, declared.size - start)
            declared.flat[start : start + count] = self.quantization.quantize(source(start, count))


class Contents(Protocol):
    """What derived constants hold. Equal contents share their tensors."""

    def get_weights(self) -> list[Weight]: ...
    def get_specs(self) -> Sequence[Spec]: ...
    def estimate_memory(self) -> int: ...
    def fill(self, get_source: SourceGetter, *constants: Array) -> None: ...


class Derivation(NamedTuple):
    """Derived constants that are computed together."""

    contents: Contents
    tensors: tuple[Tensor, ...]

    @property
    def names(self) -> list[str]:
        return [tensor.buffer.name for tensor in self.tensors]

    def is_like(self, other: Derivation) -> bool:
        """Whether `other`, of another plan, has the same contents under the same names."""
        return (self.contents, self.names) == (other.contents, other.names)

    @property
    def main_tensor(self) -> Tensor:
        """The largest. Only that one is filled in place, and may be computed anew for each use under a budget."""
        return max(self.tensors, key=lambda tensor: tensor.buffer.size_bytes)

    def fill(self, get_source: SourceGetter, main_array: Array) -> dict[str, Array]:
        """Compute `main_tensor` into `main_array`, and return the other tensors as new arrays, by name."""
        main_name = self.main_tensor.buffer.name
        arrays = {t.buffer.name: np.empty(*t.spec) for t in self.tensors if t.buffer.name != main_name}
        self.contents.fill(get_source, *(arrays.get(t.buffer.name, main_array) for t in self.tensors))
        return arrays


def create_initial_codes(weights: Iterable[Weight], seed: int) -> dict[str, Encoded]:
    """Return the initial values of the int8 ones among `weights` as codes, for a run without a weight file."""

    def read_codes(weight: Weight, start: int, count: int) -> Array:
        values = weight.initial_values(seed, start, count) / _INITIAL_SCALE
        return encode_int8(values)

    sources = {}
    for weight in weights:
        if encoding := weight.get_int8_encoding():
            get_scales = partial(np.full, encoding.scale_count, _INITIAL_SCALE, np.float32)
            sources[weight.name] = Encoded(encoding, get_scales, partial(read_codes, weight))
    return sources
