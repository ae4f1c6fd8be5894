"""The matmul of a language model under `compute_type = INT8`."""

from nntrainer_cli.engines.native.lowerings.precision import matrix_arguments
from nntrainer_cli.engines.native.routines import implements
from nntrainer_cli.ops.dynamic_int8 import DynamicInt8MatMul
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.tensor import Tensor


@implements(DynamicInt8MatMul)
def _dynamic_int8_matmul(
    kernel: DynamicInt8MatMul, x: Tensor, matrix: Tensor, *others: Tensor | None
) -> Launch:
    return Launch(
        "dynamic_int8_matmul",
        **matrix_arguments(kernel.encoding, matrix),
        **named("x[m,_] bias y", (x, *others)),
        transposed=kernel.transposed,
        allows_dot_product=kernel.allows_dot_product,
    )
