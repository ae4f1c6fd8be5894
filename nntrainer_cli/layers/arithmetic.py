"""Arithmetic on one or several inputs."""

from functools import partial, reduce
from typing import ClassVar

from nntrainer_cli.config.properties import prop
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import MANY, Layer, Operator, register
from nntrainer_cli.layers.source import TensorType
from nntrainer_cli.ops import arithmetic
from nntrainer_cli.ops.elementwise import Affine
from nntrainer_cli.ops.tensor import Shape, Tensor


class HintedOperator(Operator):
    inplace: bool = prop(False, doc="This key has no effect: the planner decides what is overwritten.")


class Broadcasting(Layer):
    """A layer whose inputs are repeated along their axes of size 1."""

    def finalize(self, ctx: InitContext) -> None:
        if any(len(set(sizes) - {1}) > 1 for sizes in zip(*ctx.inputs, strict=True)):
            shapes = ", ".join(map(str, ctx.inputs))
            raise self.error(
                "input_layers", f"the shapes {shapes} do not fit: on each axis, sizes must be equal or 1"
            )


@register("addition")
class Addition(Broadcasting, Operator):
    """The sum of the inputs. An input is repeated along its axes of size 1."""

    arity = (1, MANY)

    def forward(self, ctx: RunContext, *inputs: Tensor) -> Tensor:
        return reduce(partial(arithmetic.combine, "add"), inputs)


class BinaryOperator(Broadcasting, HintedOperator):
    arity = (2, 2)
    operation: ClassVar[arithmetic.Operation]
    inplace_direction: str = prop("left", doc="This key has no effect.")

    def forward(self, ctx: RunContext, a: Tensor, b: Tensor) -> Tensor:
        return arithmetic.combine(self.operation, a, b)


@register("add")
class Add(BinaryOperator):
    """a + b. An input is repeated along its axes of size 1."""

    operation = "add"


@register("subtract")
class Subtract(BinaryOperator):
    """a - b. An input is repeated along its axes of size 1."""

    operation = "subtract"


@register("multiply")
class Multiply(BinaryOperator):
    """a * b for each element. An input is repeated along its axes of size 1."""

    operation = "multiply"


@register("divide")
class Divide(BinaryOperator):
    """a / b, with no epsilon. An input is repeated along its axes of size 1."""

    operation = "divide"


@register("matmul")
class MatMulLayer(HintedOperator):
    """`C:H:K` times `C:K:N` gives `C:H:N`: a matmul per channel. An input with one channel serves all."""

    arity = (2, 2)

    def finalize(self, ctx: InitContext) -> None:
        a, b = ctx.inputs
        if a.width != b.height or len({a.channel, b.channel} - {1}) > 1:
            raise self.error("input_layers", f"cannot multiply {a} by {b}; expected C:H:K and C:K:N")

    def forward(self, ctx: RunContext, a: Tensor, b: Tensor) -> Tensor:
        return arithmetic.BatchedMatMul()(a, b)


@register("pow")
class Power(HintedOperator):
    """Raises each element to a fixed power."""

    exponent: float = prop(1.0, doc="Raise each element to this power.")

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        return arithmetic.Power(self.exponent)(x)


class Function(HintedOperator):
    function: ClassVar[str]

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        return arithmetic.Unary(self.function)(x)


@register("sqrt")
class SquareRoot(Function):
    """The square root of each element."""

    function = "sqrt"


@register("sin")
class Sine(Function):
    """The sine of each element, in radians."""

    function = "sin"


@register("cos")
class Cosine(Function):
    """The cosine of each element, in radians."""

    function = "cos"


@register("tan")
class Tangent(Function):
    """The tangent of each element, in radians."""

    function = "tan"


@register("negative")
class Negative(HintedOperator):
    """Changes the sign of each element."""

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        return Affine(-1)(x)


@register("scale")
class Scale(Operator):
    """Multiplies each element by a constant."""

    factor: float = prop(doc="Multiply the input by this factor.")

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        return Affine(self.factor)(x)


@register("cast")
class Cast(Operator):
    """Rounds each element to a floating-point type. The gradient passes unchanged."""

    tensor_dtype: TensorType = prop("FP32", doc="Only `FP32` and `FP16` are supported.")

    def finalize(self, ctx: InitContext) -> None:
        if self.tensor_dtype not in ("FP32", "FP16"):
            raise self.error("tensor_dtype", "activations cannot be quantised; expected FP32 or FP16")

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        return arithmetic.RoundToHalf()(x) if self.tensor_dtype == "FP16" else x


class Reduction(Layer):
    axis: int | None = prop(
        None,
        min=1,
        max=3,
        doc="Reduce over this axis, which remains with size 1. The default is all three axes.",
    )

    def reduced(self, shape: Shape) -> Shape:
        return (shape[0], *(1 if self.axis in (axis, None) else shape[axis] for axis in (1, 2, 3)))


@register("reduce_sum")
class ReduceSum(Reduction):
    """The sum along an axis."""

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        return arithmetic.sum_to(x, self.reduced(x.shape))


@register("reduce_mean")
class ReduceMean(Reduction):
    """The mean along an axis."""

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        return arithmetic.mean_to(x, self.reduced(x.shape))
