"""Activation functions and softmax on int8 codes. Each reads a table of 256 entries, which is a derived constant."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nntrainer_cli.ops import int8_fixed_point as fixed_point
from nntrainer_cli.ops.activation import FUNCTIONS
from nntrainer_cli.ops.blocks import blocks, row_blocks
from nntrainer_cli.ops.int8 import FULL_RANGE, Bounds, Int8Kernel, Quantization, round_half_away
from nntrainer_cli.ops.int8_fixed_point import multiply_high, rescale, shift_rounding, split_multiplier
from nntrainer_cli.ops.tensor import Array, Spec

#: The quantizations that TFLite prescribes for these functions' results.
SOFTMAX_OUTPUT = SIGMOID_OUTPUT = Quantization(1 / 256, -128)
TANH_OUTPUT = Quantization(1 / 128, 0)
_TABLE_SIZE = 256
#: The upper limits of the functions that only clip, from 0.
_CLIP_LIMITS = {"relu": math.inf, "relu6": 6.0}


def _to_fixed_point(steps: Array, scale: float, integer_bits: int) -> tuple[Any, int]:
    """Return `steps` * `scale` with `integer_bits`, and the limit on abs(steps) up to which that cannot overflow."""
    multiplier, shift = split_multiplier(scale * 2 ** (31 - integer_bits))
    limit = math.floor(math.ldexp(2**integer_bits - 1, 31 - integer_bits - int(shift)))
    return rescale(steps, multiplier, shift), limit


def _split_short_multiplier(factor: float) -> tuple[int, int]:
    """Return the multiplier of `factor` with 15 fraction bits, and its shift."""
    multiplier, shift = map(int, split_multiplier(factor))
    return min((multiplier + 2**15) >> 16, 2**15 - 1), shift


@dataclass(frozen=True)
class Int8Lookup(Int8Kernel):
    """y = function(x), clamped to `bounds`, for a name in FUNCTIONS. Takes (x, table).

    "none" changes only the quantization. A function that TFLite Micro lacks, or has only for another `output`,
    gives the code that is nearest to its exact value.
    """

    function: str
    input: Quantization
    output: Quantization
    bounds: Bounds = FULL_RANGE
    #: The slope of "leaky_relu" below zero.
    alpha: float = 0.01
    in_place = ((0, 0),)

    def get_constant_specs(self) -> list[Spec]:
        return [Spec((_TABLE_SIZE,), np.int8)]

    def fill_constants(self, read_filters: None, *constants: Array) -> None:
        """Entry i of the table is the result for the code whose bits are those of the byte i."""
        codes = np.arange(_TABLE_SIZE).astype(np.int8).astype(np.int64)
        results = self._compute_steps(codes - self.input.zero_point) + self.output.zero_point
        constants[0][...] = np.clip(results, *self.bounds)

    def _compute_steps(self, x: Array) -> Any:
        """Apply the function to codes without their zero point. The result lacks its zero point too."""
        match self.function:
            case "none":
                return self._scale(x, 1)
            case "relu" | "relu6":
                highest = self.output.compute_unbounded_codes(_CLIP_LIMITS[self.function])
                return np.clip(self._scale(x, 1), 0, highest - self.output.zero_point)
            case "leaky_relu":
                return np.where(x >= 0, self._scale(x, 1), self._scale(x, float(np.float32(self.alpha))))
            case "sigmoid" if self.output == SIGMOID_OUTPUT:
                return self._saturate(x, fixed_point.compute_sigmoid, 8)
            case "tanh" if self.output == TANH_OUTPUT:
                return self._saturate(x, fixed_point.compute_tanh, 7)
            case "hard_swish" if self.input.scale < 128 * self.output.scale:
                return self._compute_hard_swish(x)
            case "elu":
                values = x.astype(np.float32) * np.float32(self.input.scale)
                powers = np.exp(np.minimum(values, 0), dtype=np.float64).astype(np.float32)
                inverse_scale = 1 / np.float32(self.output.scale)
                return round_half_away(np.where(values < 0, powers - 1, values) * inverse_scale)
        exact = FUNCTIONS[self.function].value(x * self.input.scale)
        return self.output.compute_unbounded_codes(exact) - self.output.zero_point

    def _scale(self, x: Array, factor: float) -> Any:
        magnitude = self.input.scale * abs(factor) / self.output.scale
        return rescale(x, *split_multiplier(magnitude)) * (-1 if factor < 0 else 1)

    def _saturate(self, x: Array, function: Callable[[Array], Any], fraction_bits: int) -> Any:
        """Apply `function`, from Q4 to Q0. Inputs that Q4 cannot hold give the lowest or the highest code."""
        values, limit = _to_fixed_point(x, self.input.scale, 4)
        results = shift_rounding(function(values), 31 - fraction_bits)
        return np.select([x <= -limit, x >= limit], [-_TABLE_SIZE, _TABLE_SIZE], results)

    def _compute_hard_swish(self, x: Array) -> Any:
        """x * gate in 16-bit fixed point, where the gate maps the inputs from -3 to 3 onto 0 to 1."""
        fine, fine_scale = x << 7, self.input.scale / 128
        gate_multiplier, gate_shift = _split_short_multiplier(fine_scale / (3 / 2**15))
        int16_range = -(2**15), 2**15 - 1
        ramp = multiply_high(np.clip(fine << max(gate_shift - 1, 0), *int16_range), gate_multiplier, 15)
        ramp = np.clip(ramp << 1, *int16_range) if gate_shift > 0 else shift_rounding(ramp, -gate_shift)
        multiplier, shift = _split_short_multiplier(fine_scale / self.output.scale)
        product = ((ramp + 2**15) >> 1) * multiply_high(fine, multiplier, 15)
        return shift_rounding(np.sign(product) * (np.abs(product) >> 15), -shift)

    def count_batch_axes(self, *inputs: Any) -> dict[int, int]:
        return {0: len(inputs[0].shape)}

    def run(self, x: Array, table: Array, y: Array) -> None:
        for xs, ys in blocks(x, y):
            ys[...] = table[xs.view(np.uint8)]


@dataclass(frozen=True)
class Int8Softmax(Int8Kernel):
    """The softmax along the last axis, quantized as SOFTMAX_OUTPUT. Takes (x, table)."""

    input: Quantization
    in_place = ((0, 0),)

    def get_constant_specs(self) -> list[Spec]:
        return [Spec((_TABLE_SIZE,), np.int32)]

    def fill_constants(self, read_filters: None, *constants: Array) -> None:
        """Entry i of the table is the exponential, in Q0, of a code that is i below its row's maximum."""
        distances = np.arange(_TABLE_SIZE)
        values, limit = _to_fixed_point(-distances, self.input.scale, 5)
        constants[0][...] = np.where(distances <= limit, fixed_point.compute_exponential(values, 5), 0)

    def count_batch_axes(self, *inputs: Any) -> dict[int, int]:
        return {0: len(inputs[0].shape) - 1}

    def run(self, x: Array, table: Array, y: Array) -> None:
        for xs, ys in row_blocks(x, y):
            exponentials = table[xs.max(axis=1, keepdims=True).astype(np.int64) - xs].astype(np.int64)
            # The sum is in Q12. From 512 on, every result is the lowest code.
            total = np.minimum(shift_rounding(exponentials, 12).sum(axis=1, keepdims=True), 512 << 19)
            bit_length = np.frexp(total)[1]
            reciprocal = fixed_point.compute_reciprocal((total << (32 - bit_length)) - 2**31)
            steps = shift_rounding(multiply_high(exponentials, reciprocal), bit_length + 3)
            ys[...] = np.minimum(steps + SOFTMAX_OUTPUT.zero_point, FULL_RANGE[1])
