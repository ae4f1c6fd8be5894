"""Arithmetic with broadcasting, functions of one element, and batched matmuls."""

from nntrainer_cli.engines.native.grid import broadcast_grid
from nntrainer_cli.engines.native.routines import add_routine, implements
from nntrainer_cli.ops.arithmetic import BatchedMatMul, Binary, Power, Unary, UnaryGradient
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.tensor import Tensor

#: In the order of csrc/broadcast.c.
OPERATIONS = (
    *("add", "subtract", "multiply", "divide"),
    *("equal", "greater", "greater_equal", "less", "less_equal"),
)
FUNCTIONS = ("sqrt", "sin", "cos", "tan", "exp")  # in the order of csrc/unary.c


def binary(operation: str, a: Tensor, b: Tensor, y: Tensor) -> Launch | None:
    grid = broadcast_grid(y, a=a, b=b)
    return Launch("binary", operation=OPERATIONS.index(operation), **grid, a=a, b=b, y=y) if grid else None


@implements(Binary)
def _binary(kernel: Binary, a: Tensor, b: Tensor, y: Tensor) -> Launch | None:
    return binary(kernel.operation, a, b, y)


@implements(BatchedMatMul)
def _batched_matmul(kernel: BatchedMatMul, a: Tensor, b: Tensor, y: Tensor) -> Launch:
    operands = named("a[a_samples,a_channels,_,_] b[b_samples,b_channels,_,_] c", (a, b, y))
    return Launch("batched_matmul", **named("m n k", kernel.sizes(a, b)), **vars(kernel), **operands)


def _get_function_code(kernel: Unary | UnaryGradient) -> dict[str, int]:
    return {"function": FUNCTIONS.index(kernel.function)}


add_routine(Unary, "unary", "x[count] y", _get_function_code)
add_routine(UnaryGradient, "unary", "dy x[count] y", _get_function_code)
add_routine(Power, "power", "x[count] y")
