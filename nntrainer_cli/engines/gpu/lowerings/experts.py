"""The kernels of a mixture of experts."""

from typing import Any

from nntrainer_cli.engines.gpu.routines import divide_up, for_each, for_each_row, group_size, implements
from nntrainer_cli.engines.gpu.tiles import get_bf16_macros
from nntrainer_cli.engines.registry import temporary
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.experts import (
    ExpertActivation,
    ExpertActivationGradient,
    ExpertMatMul,
    ExpertMatrixGradient,
    Route,
    RouteGradient,
)
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.tensor import INDEX, Tensor

_TILE_ROWS, _TILE_DEPTH, _MAX_TILE_COLUMNS = 16, 32, 64


@implements(Route)
def _route(device: Device, kernel: Route, *tensors: Any) -> Launch:
    arguments = named("logits[tokens,experts] positions indices[tokens,top_k] weights", tensors)
    return for_each(
        device, arguments["tokens"], "experts.route", normalizes=int(kernel.normalize), **arguments
    )


@implements(RouteGradient)
def _route_gradient(device: Device, kernel: RouteGradient, *tensors: Tensor) -> Launch:
    arguments = named("logits[tokens,experts] indices[tokens,top_k] weights dweights dlogits", tensors)
    return for_each(
        device, arguments["tokens"], "experts.route_gradient", normalizes=int(kernel.normalize), **arguments
    )


@implements(ExpertActivation)
def _activate(device: Device, kernel: ExpertActivation, *tensors: Tensor) -> Launch:
    arguments = named("gate_up weights y[rows,width]", tensors)
    return for_each(
        device, tensors[2].size, "experts.activate", FUNCTION=f"{kernel.function}_value", **arguments
    )


@implements(ExpertActivationGradient)
def _activation_gradient(device: Device, kernel: ExpertActivationGradient, *tensors: Tensor) -> Launch:
    functions = {
        "FUNCTION": f"{kernel.function}_value",
        "DERIVATIVE": f"{kernel.function}_derivative_at_input",
    }
    arguments = named("gate_up weights dy dgate_up dweights", tensors)
    return for_each_row(device, tensors[2], "experts.activation_gradient", **functions, **arguments)


def _list_assignments(
    device: Device, first: int, count: int, indices: Tensor
) -> tuple[Launch, dict[str, Any]]:
    """Return the launch, and the arguments through which later ones read its result."""
    token_count, top_k = indices.shape
    lists: dict[str, Any] = {
        "tokens": token_count,
        "lists": temporary(count, token_count, dtype=INDEX),
        "lengths": temporary(count, dtype=INDEX),
    }
    sizes = {"groups": count, "THREADS": group_size(device), "first": first, "top_k": top_k}
    return Launch("experts.list_assignments", indices=indices, **sizes, **lists), lists


@implements(ExpertMatMul)
def _matmul(
    device: Device,
    kernel: ExpertMatMul,
    x: Tensor,
    matrices: Tensor,
    indices: Tensor,
    before: Tensor | None,
    y: Tensor,
) -> list[Launch]:
    listing, lists = _list_assignments(device, kernel.first, kernel.count, indices)
    (token_count, top_k), width = indices.shape, y.shape[2]
    products, threads = temporary(indices.size, width), group_size(device, _MAX_TILE_COLUMNS)
    multiply = Launch(
        "experts.multiply_assignments",
        groups=kernel.count * divide_up(token_count, _TILE_ROWS) * divide_up(width, threads),
        THREADS=threads,
        TILE_ROWS=_TILE_ROWS,
        TILE_DEPTH=_TILE_DEPTH,
        TRANSPOSED=kernel.transposed,
        STORAGE=kernel.encoding.storage if kernel.encoding else "FP32",
        **get_bf16_macros(kernel.bf16),
        **lists,
        n=width,
        k=x.shape[2],
        x_divisor=top_k // x.shape[1],
        x=x,
        matrices=matrices,
        products=products,
    )
    sizes = {"first": kernel.first, "count": kernel.count, "term_count": top_k // y.shape[1]}
    tensors = named("indices products before y[rows,width]", (indices, products, before, y))
    return [listing, multiply, for_each(device, y.size, "experts.add_products", **sizes, **tensors)]


@implements(ExpertMatrixGradient)
def _matrix_gradient(
    device: Device,
    kernel: ExpertMatrixGradient,
    left: Tensor,
    right: Tensor,
    indices: Tensor,
    dmatrices: Tensor,
) -> list[Launch]:
    listing, lists = _list_assignments(device, kernel.first, kernel.count, indices)
    top_k = indices.shape[1]
    divisors = {"left_divisor": top_k // left.shape[1], "right_divisor": top_k // right.shape[1]}
    tensors = named("left[_,height] right[_,width] dmatrices", (left, right, dmatrices))
    return [
        listing,
        for_each(
            device,
            dmatrices.size,
            "experts.matrix_gradient",
            count=kernel.count,
            **lists,
            **divisors,
            **tensors,
        ),
    ]
