"""The matmul."""

from dataclasses import dataclass, replace

import numpy as np

from nntrainer_cli.ops.bf16 import round_to_bf16
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.packed import decode
from nntrainer_cli.ops.tensor import Array, Spec, Tensor

#: The NumPy matmul with an encoded matrix expands about this many of its values at once.
_TILE = 1 << 16


def _create_dynamic_int8_matmul(encoding: Encoding | None, transposed: bool) -> Kernel:
    from nntrainer_cli.ops.dynamic_int8 import DynamicInt8MatMul

    return DynamicInt8MatMul(encoding, transposed)


@dataclass(frozen=True)
class MatMul(Kernel):
    """y[m, n] = a[m, k] @ b[k, n] + bias[n], where a and b may be stored transposed and bias may be None."""

    transpose_a: bool = False
    transpose_b: bool = False
    bf16: bool = False
    #: If not 0, b is stored in panels of so many columns. Only an engine that asks for that has such a matmul.
    panel: int = 0
    ignores_zero_rows = True

    def in_bf16(self) -> Kernel:
        return replace(self, bf16=True)

    def in_dynamic_int8(self) -> Kernel:
        return self if self.transpose_a else _create_dynamic_int8_matmul(None, self.transpose_b)

    def reading_packed(self, encoding: Encoding) -> Kernel | None:
        return None if self.transpose_a else PackedMatMul(encoding, self.transpose_b, self.transpose_b)

    @property
    def panel_axis(self) -> int | None:
        return None if self.transpose_a else 0 if self.transpose_b else 1

    def count_batch_axes(self, *inputs: Tensor | None) -> dict[int, int]:
        return {} if self.transpose_a else {0: 1}

    def sizes(self, a: Tensor, b: Tensor) -> tuple[int, int, int]:
        """m, n and k."""
        m, k = a.shape[::-1] if self.transpose_a else a.shape
        return m, b.shape[0 if self.transpose_b else 1], k

    def outputs(self, a: Tensor, b: Tensor, bias: Tensor | None) -> list[Spec]:
        return [a.like(*self.sizes(a, b)[:2])]

    def flops(self, a: Tensor, b: Tensor, bias: Tensor | None) -> int:
        m, n, k = self.sizes(a, b)
        return 2 * m * n * k

    def scratch(self, a: Tensor, b: Tensor, bias: Tensor | None) -> list[Spec]:
        return [a.spec, b.spec] if self.bf16 else []

    def run(self, a: Array, b: Array, bias: Array | None, y: Array, *rounded: Array) -> None:
        if self.bf16:
            a, b = map(round_to_bf16, (a, b), rounded, strict=True)
        np.matmul(a.T if self.transpose_a else a, b.T if self.transpose_b else b, out=y)
        if bias is not None:
            y += bias

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        a, b, bias = call.inputs
        ta, tb = self.transpose_a, self.transpose_b
        da = MatMul(tb, True)(b, dy, None) if ta else MatMul(False, not tb)(dy, b, None)
        dbias = None if bias is None else ColumnSum()(dy)
        db = MatMul(True, ta)(dy, a, None) if tb else MatMul(not ta, False)(a, dy, None)
        return da, db, dbias


@dataclass(frozen=True)
class PackedMatMul(Kernel):
    """y[m, n] = a[m, k] @ b + bias[n], where b is an encoded matrix or, if `transposed`, its transpose."""

    encoding: Encoding
    transposed: bool = False
    #: Lets an engine multiply a few rows by each stored row as it decodes that, which rounds differently.
    by_dots: bool = False
    bf16: bool = False
    ignores_zero_rows = True

    def in_bf16(self) -> PackedMatMul:
        return replace(self, bf16=True)

    def in_dynamic_int8(self) -> Kernel:
        return _create_dynamic_int8_matmul(self.encoding, self.transposed)

    def outputs(self, a: Tensor, packed: Tensor, bias: Tensor | None) -> list[Spec]:
        return [a.like(a.shape[0], self.encoding.shape[0 if self.transposed else 1])]

    def scratch(self, a: Tensor, packed: Tensor, bias: Tensor | None) -> list[Spec]:
        """Some whole rows of the matrix, and their share of the result."""
        height, width = self.encoding.shape
        rows = min(height, max(1, _TILE // width))
        share = a.like(a.shape[0] * (rows if self.transposed else width))
        return [a.like(rows, width), share, *([a.spec] if self.bf16 else [])]

    def flops(self, a: Tensor, packed: Tensor, bias: Tensor | None) -> int:
        return 2 * a.shape[0] * self.encoding.size

    def run(self, a: Array, packed: Array, bias: Array | None, y: Array, *scratch: Array) -> None:
        tile, share, *rounded = scratch
        a = round_to_bf16(a, *rounded) if self.bf16 else a
        height, width = self.encoding.shape
        y[...] = 0 if bias is None else bias
        for first in range(0, height, len(tile)):
            rows = tile[: height - first]
            span = slice(first, first + len(rows))
            decode(self.encoding, packed, first * width, rows)
            rows = round_to_bf16(rows, rows) if self.bf16 else rows
            left, right, target = (a, rows.T, y[:, span]) if self.transposed else (a[:, span], rows, y)
            target += np.matmul(left, right, out=share[: target.size].reshape(target.shape))

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        _, packed, bias = call.inputs
        da = PackedMatMul(self.encoding, not self.transposed)(dy, packed, None)
        return da, None, bias and ColumnSum()(dy)


@dataclass(frozen=True)
class ColumnSum(Kernel):
    """y[n] = the sum of the rows of x[m, n]: the gradient of a bias."""

    ignores_zero_rows = True

    def outputs(self, x: Tensor) -> list[Spec]:
        return [x.like(x.shape[1])]

    def run(self, x: Array, y: Array) -> None:
        np.sum(x, axis=0, out=y)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x[..., in] @ weight[in, out] + bias[out]."""
    return MatMul()(x.reshape(-1, x.shape[-1]), weight, bias).reshape(*x.shape[:-1], weight.shape[1])
