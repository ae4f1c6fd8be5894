"""The matmul."""

from typing import Any

from nntrainer_cli.engines.native import bf16
from nntrainer_cli.engines.native.lowerings.activation import ACTIVATION_CODES
from nntrainer_cli.engines.native.routines import add_routine, implements
from nntrainer_cli.ops.fused import FusedMatMul
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.linear import ColumnSum, MatMul
from nntrainer_cli.ops.tensor import Tensor


def matmul_arguments(kernel: MatMul, a: Tensor, b: Tensor) -> dict[str, Any]:
    """What every C kernel around a matmul takes."""
    m, n, k = kernel.sizes(a, b)
    transposes = {"transpose_a": kernel.transpose_a, "transpose_b": kernel.transpose_b}
    return {"m": m, "n": n, "k": k, "a": a, "b": b, **transposes}


@implements(MatMul)
def _matmul(kernel: MatMul, a: Tensor, b: Tensor, bias: Tensor | None, y: Tensor) -> Launch:
    return _fused_matmul(FusedMatMul(kernel), a, b, bias, None, None, y)


@implements(FusedMatMul)
def _fused_matmul(kernel: FusedMatMul, a: Tensor, b: Tensor, *others: Tensor | None) -> Launch:
    bias, residual, gate, y = others
    launch = Launch(
        "matmul",
        **matmul_arguments(kernel.matmul, a, b),
        activation=ACTIVATION_CODES[kernel.activation],
        panel=kernel.matmul.panel,
        bias=bias,
        residual=residual,
        gate=gate,
        c=y,
    )
    return bf16.matmul(launch) if kernel.matmul.bf16 else launch


add_routine(ColumnSum, "column_sum", "x[rows,columns] y")
