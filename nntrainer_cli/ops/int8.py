"""Int8 codes: what they stand for, conversion from and to floats, and the base of the kernels that compute on them.

The NumPy bodies in the `int8` modules give TFLite Micro's codes, and the C routines give the same.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nntrainer_cli.ops.blocks import blocks
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.tensor import Array, Spec, Tensor

#: The lowest and the highest code of a result, both included.
Bounds = tuple[int, int]
FULL_RANGE: Bounds = (-128, 127)


def round_half_away(x: Array) -> Any:
    """Round float32 values, halves away from zero. The result is float64, in which adding 0.5 is exact."""
    return np.trunc(x + np.copysign(0.5, x, dtype=np.float64))


class Quantization(NamedTuple):
    """A code stands for the value scale * (code - zero_point). The scale is a float32 number."""

    scale: float
    zero_point: int

    def compute_unbounded_codes(self, values: Any) -> Any:
        """Return the nearest codes as floats, also where they exceed the range of int8."""
        with np.errstate(over="ignore"):
            return round_half_away(np.asarray(values, np.float32) / np.float32(self.scale)) + self.zero_point

    def quantize(self, values: Any) -> Any:
        """Return the nearest int8 codes. NaN gives the zero point."""
        codes = np.clip(self.compute_unbounded_codes(values), *FULL_RANGE)
        return np.where(np.isnan(codes), self.zero_point, codes).astype(np.int8)

    def dequantize(self, codes: Array) -> Any:
        return (codes.astype(np.float32) - self.zero_point) * np.float32(self.scale)

    def compute_bounds(self, low: float, high: float) -> Bounds:
        """Return the codes that clip values to the range from `low` to `high`, either of which may be infinite."""
        return int(self.quantize(low)), int(self.quantize(high))


class Filters(NamedTuple):
    """The weights of consecutive output channels of a convolution or a dense layer."""

    #: int8, (output channels, rows, columns, input channels of a group). Their zero point is 0.
    codes: Array
    #: int32, one for each output channel, at the product of the input's scale and that channel's.
    bias: Array
    #: float32, one for each output channel.
    scales: Array


#: Reads the output channels from `start` up to but not including `stop`.
FilterReader = Callable[[int, int], Filters]


class Int8Kernel(Kernel):
    """A kernel that gives int8 codes. Its last inputs are its derived constants, if it has any."""

    differentiable = False

    def get_constant_specs(self) -> Sequence[Spec]:
        """Return the shapes and types of the derived constants, which depend on no weight's value and no batch size."""
        return []

    def fill_constants(self, read_filters: Any, *constants: Array) -> None:
        """Write the derived constants. `read_filters` is a `FilterReader`, or None for a kernel without weights."""


@dataclass(frozen=True)
class Quantize(Int8Kernel):
    output: Quantization
    element_wise = True

    def outputs(self, x: Tensor) -> list[Spec]:
        return [Spec(x.shape, np.int8)]

    def run(self, x: Array, y: Array) -> None:
        for xs, ys in blocks(x, y):
            ys[...] = self.output.quantize(xs)


@dataclass(frozen=True)
class Dequantize(Kernel):
    input: Quantization
    differentiable = False
    element_wise = True

    def outputs(self, x: Tensor) -> list[Spec]:
        return [Spec(x.shape, np.float32)]

    def run(self, x: Array, y: Array) -> None:
        for xs, ys in blocks(x, y):
            ys[...] = self.input.dequantize(xs)


@dataclass(frozen=True)
class _Rounding(Kernel):
    scale: float
    zero_point: int

    @property
    def quantization(self) -> Quantization:
        return Quantization(self.scale, self.zero_point)


class FakeQuantize(_Rounding):
    """y = the value of the code that is nearest to x. NaN stays NaN, so that a diverged run is detected.

    The gradient passes unchanged (straight through) except where the code was clamped.
    """

    in_place = ((0, 0),)
    element_wise = True

    def run(self, x: Array, y: Array) -> None:
        for xs, ys in blocks(x, y):
            codes = np.clip(self.quantization.compute_unbounded_codes(xs), *FULL_RANGE)
            ys[...] = self.quantization.dequantize(codes)

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return [FakeQuantizeGradient(self.scale, self.zero_point)(dy, call.inputs[0])]


class FakeQuantizeGradient(_Rounding):
    in_place = ((0, 0), (0, 1))

    def run(self, dy: Array, x: Array, dx: Array) -> None:
        low, high = FULL_RANGE
        for dys, xs, dxs in blocks(dy, x, dx):
            codes = self.quantization.compute_unbounded_codes(xs)
            dxs[...] = np.where((low <= codes) & (codes <= high), dys, 0)
