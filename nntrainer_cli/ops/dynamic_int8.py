"""The matmul of a language model under `compute_type = INT8`: block-quantized weights times int8 activations.

The activations are quantized dynamically: each group of 32 values gets its own scale when it is multiplied.
"""

from dataclasses import dataclass

import numpy as np

from nntrainer_cli.ops.blocks import row_blocks
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.kernel import Kernel
from nntrainer_cli.ops.linear import MatMul, PackedMatMul
from nntrainer_cli.ops.tensor import Array, Spec, Tensor

_GROUP_SIZE = 32
_MIN_MAGNITUDE = np.float32(1e-30)


def round_to_int8(x: Array, y: Array) -> Array:
    """Set y = scale * code and return it. A group's largest magnitude gets the code 127, and ties go to even."""
    for groups, rounded in row_blocks(x.reshape(-1, _GROUP_SIZE), y.reshape(-1, _GROUP_SIZE)):
        magnitudes = np.maximum(np.abs(groups).max(axis=1, keepdims=True), _MIN_MAGNITUDE)
        rounded[...] = np.rint(groups * (127 / magnitudes)) * (magnitudes / 127)
    return y


@dataclass(frozen=True)
class DynamicInt8MatMul(Kernel):
    """y[m, n] = a[m, k] @ b + bias[n], where b is a matrix or, if `transposed`, its transpose.

    `a` is rounded to int8 if b is stored as [n, k], in rows of whole blocks, and is otherwise used as it is.
    Either way, a compiled engine gives a row of y the same bits whatever the other rows are, because the next layer's
    rounding would amplify a difference.
    """

    #: None for a float32 matrix.
    encoding: Encoding | None
    transposed: bool
    #: False keeps an engine from the processor's dot product, so that tests reach both paths.
    allows_dot_product: bool = True
    differentiable = False

    @property
    def rounds_inputs(self) -> bool:
        return self.transposed and self.encoding is not None and self.encoding.has_rows_of_blocks

    def _create_float_matmul(self) -> MatMul | PackedMatMul:
        if self.encoding:
            return PackedMatMul(self.encoding, self.transposed)
        return MatMul(transpose_b=self.transposed)

    def outputs(self, a: Tensor, b: Tensor, bias: Tensor | None) -> list[Spec]:
        return self._create_float_matmul().outputs(a, b, bias)

    def flops(self, a: Tensor, b: Tensor, bias: Tensor | None) -> int:
        return self._create_float_matmul().flops(a, b, bias)

    def scratch(self, a: Tensor, b: Tensor, bias: Tensor | None) -> list[Spec]:
        return [*self._create_float_matmul().scratch(a, b, bias), *([a.spec] if self.rounds_inputs else [])]

    def run(self, a: Array, b: Array, bias: Array | None, y: Array, *scratch: Array) -> None:
        if self.rounds_inputs:
            a, scratch = round_to_int8(a, scratch[-1]), scratch[:-1]
        self._create_float_matmul().run(a, b, bias, y, *scratch)
