"""Sums, differences and products of int8 tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nntrainer_cli.ops.blocks import BLOCK
from nntrainer_cli.ops.int8 import FULL_RANGE, Bounds, Int8Kernel, Quantization
from nntrainer_cli.ops.int8_fixed_point import get_multiplier_arguments, rescale, split_multiplier
from nntrainer_cli.ops.tensor import Array, Spec, Tensor

#: The fraction bits with which the terms of a sum are brought to a common scale, as in csrc/int8.h.
SUM_FRACTION_BITS = 20


@dataclass(frozen=True)
class Int8Binary(Int8Kernel):
    """Either operand is repeated along its axes of size 1."""

    a: Quantization
    b: Quantization
    output: Quantization
    bounds: Bounds = FULL_RANGE
    in_place = ((0, 0), (0, 1))
    element_wise = True

    @property
    def output_factor(self) -> float:
        """The size of a unit of `_combine`'s result, in output codes."""
        raise NotImplementedError

    def _combine(self, a: Array, b: Array) -> Any:
        """Apply the operation to int64 codes without their zero points."""
        raise NotImplementedError

    def compute_codes(self, a: Array, b: Array) -> Any:
        result = self._combine(a.astype(np.int64) - self.a.zero_point, b.astype(np.int64) - self.b.zero_point)
        return np.clip(
            rescale(result, *split_multiplier(self.output_factor)) + self.output.zero_point, *self.bounds
        )

    def get_arguments(self) -> dict[str, int]:
        """Return the settings under the names that launches give them."""
        return {
            "a_zero_point": self.a.zero_point,
            "b_zero_point": self.b.zero_point,
            "y_zero_point": self.output.zero_point,
            **get_multiplier_arguments(self.output_factor, "y_"),
            "y_low": self.bounds[0],
            "y_high": self.bounds[1],
        }

    def outputs(self, a: Tensor, b: Tensor) -> list[Spec]:
        return [a.like(*map(max, a.shape, b.shape, strict=True))]

    def run(self, a: Array, b: Array, y: Array) -> None:
        with np.nditer(
            (a, b, y),
            ("external_loop", "buffered"),
            [["readonly"], ["readonly"], ["writeonly"]],
            buffersize=BLOCK,
        ) as chunks:
            for a_chunk, b_chunk, y_chunk in chunks:
                y_chunk[...] = self.compute_codes(a_chunk, b_chunk)


@dataclass(frozen=True)
class Int8Add(Int8Binary):
    """y = a + b, or a - b with `subtract`."""

    subtract: bool = False

    @property
    def _common_scale(self) -> float:
        return 2 * max(self.a.scale, self.b.scale)

    @property
    def output_factor(self) -> float:
        return self._common_scale / ((1 << SUM_FRACTION_BITS) * self.output.scale)

    def _combine(self, a: Array, b: Array) -> Any:
        a = rescale(a << SUM_FRACTION_BITS, *split_multiplier(self.a.scale / self._common_scale))
        b = rescale(b << SUM_FRACTION_BITS, *split_multiplier(self.b.scale / self._common_scale))
        return a - b if self.subtract else a + b

    def get_arguments(self) -> dict[str, int]:
        return {
            **super().get_arguments(),
            **get_multiplier_arguments(self.a.scale / self._common_scale, "a_"),
            **get_multiplier_arguments(self.b.scale / self._common_scale, "b_"),
            "subtract": self.subtract,
        }


class Int8Multiply(Int8Binary):
    """y = a * b."""

    @property
    def output_factor(self) -> float:
        return self.a.scale * self.b.scale / self.output.scale

    def _combine(self, a: Array, b: Array) -> Any:
        return a * b
