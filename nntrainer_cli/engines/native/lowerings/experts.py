"""The kernels of a mixture of experts."""

from nntrainer_cli.engines.native.lowerings.activation import ACTIVATION_CODES
from nntrainer_cli.engines.native.lowerings.precision import matrix_arguments
from nntrainer_cli.engines.native.routines import add_routine, implements
from nntrainer_cli.ops.experts import (
    ExpertActivation,
    ExpertActivationGradient,
    ExpertMatMul,
    ExpertMatrixGradient,
    Route,
    RouteGradient,
)
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.tensor import Tensor


@implements(ExpertMatMul)
def _expert_matmul(kernel: ExpertMatMul, x: Tensor, matrices: Tensor, *others: Tensor | None) -> Launch:
    arguments = matrix_arguments(kernel.encoding, matrices) | named("indices[tokens,top_k] before y", others)
    settings = {
        "first": kernel.first,
        "count": kernel.count,
        "transposed": kernel.transposed,
        "bf16": kernel.bf16,
        "int8": kernel.int8,
    }
    return Launch(
        "expert_matmul", **arguments, **settings, x=x, x_per_token=x.shape[1] == 1, sums=kernel.sums
    )


@implements(ExpertMatrixGradient)
def _expert_matrix_gradient(
    kernel: ExpertMatrixGradient, left: Tensor, right: Tensor, *others: Tensor
) -> Launch:
    return Launch(
        "expert_matrix_gradient",
        **named("indices[tokens,top_k] dmatrices", others),
        first=kernel.first,
        count=kernel.count,
        left=left,
        right=right,
        height=left.shape[2],
        width=right.shape[2],
        left_per_token=left.shape[1] == 1,
        right_per_token=right.shape[1] == 1,
    )


@implements(ExpertActivation, ExpertActivationGradient)
def _expert_activation(kernel: ExpertActivation | ExpertActivationGradient, *tensors: Tensor) -> Launch:
    function = ACTIVATION_CODES[kernel.function]
    if isinstance(kernel, ExpertActivation):
        return Launch(
            "expert_activation", function=function, **named("gate_up weights y[rows,width]", tensors)
        )
    arguments = named("gate_up weights dy[rows,width] dgate_up dweights", tensors)
    return Launch("expert_activation_gradient", function=function, **arguments)


add_routine(Route, "route", "logits[tokens,experts] positions indices weights")
add_routine(
    RouteGradient, "route_gradient", "logits[tokens,experts] indices[tokens,top_k] weights dweights dlogits"
)
