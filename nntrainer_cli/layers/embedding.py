"""Layers that read by index."""

from nntrainer_cli.config.properties import prop
from nntrainer_cli.errors import warn
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Operator, WeightedLayer, register
from nntrainer_cli.ops import embedding
from nntrainer_cli.ops.shape import Slice
from nntrainer_cli.ops.tensor import Tensor

_TRUNCATE_DOC = "Round an index that the model computes towards zero. Otherwise a fraction is an error."


@register("embedding")
class Embedding(WeightedLayer):
    """Turns `1:1:T` indices, counted from 0, into `1:T:out_dim`. Weight: `Embedding` [in_dim, out_dim]."""

    in_dim: int = prop(min=1, max=embedding.MAX_VOCABULARY, doc="Set the size of the vocabulary.")
    out_dim: int = prop(min=1, doc="Set the width of each row.")
    truncate: bool = prop(False, doc=_TRUNCATE_DOC)

    def finalize(self, ctx: InitContext) -> None:
        if ctx.input.channel != 1:
            raise self.error("input_layers", f"the input is {ctx.input}; expected indices of shape 1:1:steps")
        if ctx.input.height != 1:
            warn(
                self.about(None, f"reads only the first row of its {ctx.input} input; flatten it to read all")
            )
        self.request_matrix(ctx, "Embedding", (self.in_dim, self.out_dim))

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        row = x if x.shape[2] == 1 else Slice(2, 0, 1)(x)
        indices = embedding.as_indices(row, self.in_dim, self.about("in_dim", "out of range"), self.truncate)
        return embedding.Lookup(strict=True)(
            indices.reshape(x.shape[0], 1, -1), ctx.weight("Embedding"), None
        )


@register("gather")
class Gather(Operator):
    """Takes data and indices, counted from 0, and picks along one axis as PyTorch's `gather` does.

    The output has the data's shape, with the indices' size on that axis. Indices repeat along other axes of
    size 1.
    """

    arity = (2, 2)
    axis: int = prop(min=1, max=3, doc="Gather along this axis of the input.")
    truncate: bool = prop(False, doc=_TRUNCATE_DOC)

    def finalize(self, ctx: InitContext) -> None:
        data, indices = ctx.inputs
        if any(indices[axis] not in (1, data[axis]) for axis in range(3) if axis != self.axis - 1):
            raise self.error(
                "input_layers",
                f"the indices {indices} do not fit the data {data}: "
                f"on each axis but {self.axis}, expected the data's size or 1",
            )

    def forward(self, ctx: RunContext, x: Tensor, indices: Tensor) -> Tensor:
        indices = embedding.as_indices(
            indices, x.shape[self.axis], self.about("axis", "out of range"), self.truncate
        )
        return embedding.Gather(self.axis)(x, indices)
