"""Layers that compare, choose and clip."""

import math

from nntrainer_cli.config.properties import prop
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, register
from nntrainer_cli.layers.arithmetic import Broadcasting
from nntrainer_cli.ops import selection
from nntrainer_cli.ops.tensor import Tensor


@register("compare")
class Compare(Broadcasting):
    """1 where the relation holds between a and b, else 0. An input is repeated along its axes of size 1."""

    arity = (2, 2)
    relation: selection.Relation = prop(
        doc="Select the comparison operator. For example, `greater` computes a > b."
    )

    def forward(self, ctx: RunContext, a: Tensor, b: Tensor) -> Tensor:
        return selection.Compare(self.relation)(a, b)


@register("where")
class Where(Broadcasting):
    """Takes a condition, a and b. Gives a where the condition is not 0, else b.

    An input is repeated along its axes of size 1.
    """

    arity = (3, 3)

    def forward(self, ctx: RunContext, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return selection.Where()(condition, a, b)


@register("clip")
class Clip(Layer):
    """Raises each element to `min` and lowers it to `max`. The gradient passes where it changes nothing."""

    min: float = prop(-math.inf, doc="Set the lower bound of the output.")
    max: float = prop(math.inf, doc="Set the upper bound of the output.")

    def finalize(self, ctx: InitContext) -> None:
        if self.min > self.max:
            raise self.error("min", f"expected at most 'max', {self.max:g}")

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        return selection.Clip(self.min, self.max)(x)
