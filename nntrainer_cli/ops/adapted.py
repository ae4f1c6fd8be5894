"""A frozen projection with its adapter as one call in each direction, which halves the calls of a tuning step.

Planning takes time for each call, and each bound call takes memory. Like all fusions, these have no NumPy body.
"""

from dataclasses import dataclass, replace

from nntrainer_cli.ops.elementwise import Affine
from nntrainer_cli.ops.fused import FusedMatMul
from nntrainer_cli.ops.kernel import Call, Composite, Gradients, Kernel, Steps
from nntrainer_cli.ops.linear import MatMul, PackedMatMul
from nntrainer_cli.ops.tensor import Spec, Tensor


@dataclass(frozen=True)
class _Adapted(Composite):
    #: With the transpose of a weight [out, in]. `a` is [rank, in] and `b` [rank, out].
    matmul: PackedMatMul
    scale: float
    ignores_zero_rows = True

    def in_bf16(self) -> Kernel:
        return replace(self, matmul=self.matmul.in_bf16())

    def plain(self, transpose_a: bool = False, transpose_b: bool = False) -> MatMul:
        return MatMul(transpose_a, transpose_b, self.matmul.bf16)

    def scaling(self, x: Tensor) -> Steps:
        return [(Affine(self.scale), (x, x))] if self.scale != 1 else []


class AdaptedMatMul(_Adapted):
    """(x, packed, bias, a, b) -> (y, low), with low = scale * x @ a.T and y = x @ weight.T + bias + low @ b."""

    def outputs(self, x: Tensor, packed: Tensor, bias: Tensor | None, a: Tensor, b: Tensor) -> list[Spec]:
        return [x.like(x.shape[0], b.shape[1]), x.like(x.shape[0], a.shape[0])]

    def flops(self, x: Tensor, packed: Tensor, bias: Tensor | None, a: Tensor, b: Tensor) -> int:
        return 2 * x.shape[0] * (self.matmul.encoding.size + a.size + b.size)

    def steps(self, *operands: Tensor) -> Steps:
        x, packed, bias, a, b, y, low = operands
        return [
            (self.plain(transpose_b=True), (x, a, None, low)),
            *self.scaling(low),
            (self.matmul, (x, packed, bias, y)),
            (FusedMatMul(self.plain()), (low, b, None, y, None, y)),
        ]

    def gradient(self, call: Call, dy: Tensor, _: None) -> Gradients:
        x, packed, _, a, b = call.inputs
        dx, da, db = AdaptedMatMulGradient(self.matmul, self.scale).emit(dy, packed, x, call.outputs[1], a, b)
        return dx, None, None, da, db


class AdaptedMatMulGradient(_Adapted):
    """(dy, packed, x, low, a, b) -> (dx, da, db)."""

    def outputs(self, dy: Tensor, packed: Tensor, x: Tensor, low: Tensor, a: Tensor, b: Tensor) -> list[Spec]:
        return [x.spec, a.spec, b.spec]

    def flops(self, dy: Tensor, packed: Tensor, x: Tensor, low: Tensor, a: Tensor, b: Tensor) -> int:
        return 2 * x.shape[0] * (self.matmul.encoding.size + 2 * a.size + 2 * b.size)

    def steps(self, *operands: Tensor) -> Steps:
        dy, packed, x, low, a, b, dx, da, db = operands
        dlow = Tensor.new("dlow", "scratch", low.spec)
        return [
            (self.plain(transpose_b=True), (dy, b, None, dlow)),
            *self.scaling(dlow),
            (self.plain(transpose_a=True), (low, dy, None, db)),
            (self.plain(transpose_a=True), (dlow, x, None, da)),
            (PackedMatMul(self.matmul.encoding, bf16=self.matmul.bf16), (dy, packed, None, dx)),
            (FusedMatMul(self.plain()), (dlow, a, None, dx, None, dx)),
        ]
