"""Layers that route, view, reorder, join and cut tensors."""

import math
from typing import Annotated

from nntrainer_cli.config.limits import MAX_CONNECTIONS
from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import Dims, ValueType, parse_dims
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import MANY, Layer, Operator, register
from nntrainer_cli.ops import elementwise, shape
from nntrainer_cli.ops.tensor import Tensor

_AXES = "Axis 1 is the channel, 2 the height, and 3 the width."


def _parse_target(text: str) -> Dims:
    """A shape, where a width of -1 stands for all the elements."""
    sizes = [size.strip() for size in text.strip("[]").split(":")]
    if "-1" not in sizes:
        return parse_dims(text)
    if len(sizes) > 4 or [size for size in sizes if size != "1"] != ["-1"]:
        raise ValueError("-1 flattens fully and is no wildcard; expected -1 alone, or all three sizes")
    return Dims(1, 1, -1)


TargetShape = Annotated[Dims, ValueType("shape, or -1", _parse_target)]


@register("identity")
class Identity(Layer):
    """n inputs give the same n outputs."""

    only_routes = True
    arity = (1, MANY)

    def forward(self, ctx: RunContext, *inputs: Tensor) -> tuple[Tensor, ...]:
        return inputs


@register("multiout", "output")
class Multiout(Layer):
    """Gives its input on every output, without a copy. Inserted wherever a connection is used twice."""

    only_routes = True

    def finalize(self, ctx: InitContext) -> None:
        self.count = max(1, min(ctx.outputs_used, MAX_CONNECTIONS))

    def forward(self, ctx: RunContext, x: Tensor) -> list[Tensor]:
        return [x] * self.count


@register("flatten")
class Flatten(Layer):
    """Merges a range of axes into the last of them; the others become 1. The order is unchanged."""

    only_routes = True
    start_dimension: int = prop(1, min=1, max=3, doc=f"Merge the axes from this one on. {_AXES}")
    end_dimension: int = prop(3, min=1, max=3, doc="Merge the axes up to and including this one.")
    target_shape: TargetShape | None = prop(None, doc="This key has no effect.")

    def finalize(self, ctx: InitContext) -> None:
        if self.start_dimension > self.end_dimension:
            raise self.error("start_dimension", f"expected at most 'end_dimension', {self.end_dimension}")

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        first, last = self.start_dimension, self.end_dimension
        merged = math.prod(x.shape[first : last + 1])
        return x.reshape(*x.shape[:first], *[1] * (last - first), merged, *x.shape[last + 1 :])


@register("reshape")
class Reshape(Layer):
    """The same elements in the same order, under another shape."""

    only_routes = True
    target_shape: TargetShape = prop(doc="Set the output shape `C:H:W`. The value -1 gives `1:1:all`.")

    def finalize(self, ctx: InitContext) -> None:
        if self.target_shape.size not in (-1, ctx.input.size):
            raise self.error(
                "target_shape",
                f"holds {self.target_shape.size} values, but the input {ctx.input} has {ctx.input.size}",
            )

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], *self.target_shape)


@register("permute")
class Permute(Layer):
    """Reorders the axes: `2,3,1` turns `C:H:W` into `H:W:C`."""

    direction: tuple[int, ...] = prop(doc=f"List the input axis of each output axis. {_AXES}")

    def finalize(self, ctx: InitContext) -> None:
        if sorted(self.direction) != [1, 2, 3]:
            raise self.error("direction", "expected 1, 2 and 3 in some order, such as 2,3,1")

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        permute = elementwise.Permute((0, *self.direction))
        return x.reshape(*permute.outputs(x)[0].shape) if permute.is_reshape(x.shape) else permute(x)


@register("concat")
class Concat(Layer):
    """Joins the inputs in order along one axis."""

    arity = (1, MANY)
    axis: int | None = prop(
        None,
        min=1,
        max=3,
        doc=f"Concatenate along this axis. {_AXES} "
        "The default is 3 if the first input has several channels, and otherwise 1.",
    )

    def joined_axis(self, channels: int) -> int:
        return self.axis or (3 if channels > 1 else 1)

    def finalize(self, ctx: InitContext) -> None:
        axis = self.joined_axis(ctx.input.channel)
        if len({dims[: axis - 1] + dims[axis:] for dims in ctx.inputs}) > 1:
            shapes = ", ".join(map(str, ctx.inputs))
            raise self.error(
                "axis", f"cannot join {shapes} along axis {axis}: the other axes must agree ({_AXES})"
            )

    def forward(self, ctx: RunContext, *inputs: Tensor) -> Tensor:
        return shape.concat(inputs, self.joined_axis(inputs[0].shape[1]))


@register("split")
class Split(Layer):
    """Cuts an axis into equal consecutive parts, one for each output."""

    axis: int = prop(min=1, max=3, doc=f"Divide the input along this axis. {_AXES}")
    split_number: int | None = prop(
        None, min=1, doc="Split the input into this many parts. The default is the size of the axis."
    )

    def finalize(self, ctx: InitContext) -> None:
        size = ctx.input[self.axis - 1]
        parts = self.split_number or size
        if size % parts:
            raise self.error(
                "split_number", f"must divide {size}, the size of axis {self.axis} of {ctx.input}"
            )
        if parts > MAX_CONNECTIONS:
            raise self.error("split_number", f"{parts} parts; a layer has at most {MAX_CONNECTIONS} outputs")

    def forward(self, ctx: RunContext, x: Tensor) -> list[Tensor]:
        parts = self.split_number or x.shape[self.axis]
        return shape.split(x, self.axis, [x.shape[self.axis] // parts] * parts)


@register("slice")
class Slice(Operator):
    """A range of one axis. Positions count from 1 and the end is excluded: Python's [start - 1 : end - 1]."""

    axis: int = prop(min=1, max=3, doc=f"Divide the input along this axis. {_AXES}")
    start_index: int = prop(min=1, doc="Start the slice at this index, counting from 1.")
    end_index: int = prop(min=1, doc="End the slice before this index.")

    def finalize(self, ctx: InitContext) -> None:
        size = ctx.input[self.axis - 1]
        about = f"axis {self.axis} of {ctx.input} has the positions 1 to {size}"
        if self.start_index > size:
            raise self.error("start_index", about)
        if not self.start_index < self.end_index <= size + 1:
            raise self.error(
                "end_index",
                f"expected {self.start_index + 1} to {size + 1}: {about}, and the end is excluded",
            )

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        return shape.Slice(self.axis, self.start_index - 1, self.end_index - 1)(x)
