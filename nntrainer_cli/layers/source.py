"""Layers that a graph starts from."""

from typing import Annotated, Literal

from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import Name, ValueType, parse_shape
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, WeightedLayer, register
from nntrainer_cli.ops.tensor import Shape, Tensor

TensorType = Literal[
    "FP32", "FP16", "QINT4", "QINT8", "QINT16", "UINT4", "UINT8", "UINT16", "BCQ", "Q4_0", "Q4_K", "Q6_K"
]


@register("input")
class Input(Layer):
    """Passes the model's input on, after the scalings that are switched on, in training and inference."""

    only_routes = True
    normalization: bool = prop(
        False,
        doc="Compute (x - min) / (max - min) over the whole batch, so that a sample's result depends on the "
        "other samples.",
    )
    standardization: bool = prop(
        False,
        doc="For each sample of N values, compute N d / norm(d) with d = x - mean. This is sqrt(N) times the "
        "z-score.",
    )

    @property
    def spans_samples(self) -> str | None:
        return "'normalization'" if self.normalization else None

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        if not (self.normalization or self.standardization):
            return x
        from nntrainer_cli.ops.preprocess import MinMaxScale, standardize

        if self.normalization:
            x = MinMaxScale()(x)
        return standardize(x) if self.standardization else x


@register("weight")
class WeightSource(WeightedLayer):
    """Has no input. Its output is one weight, the same for every sample."""

    arity = (0, 0)
    dim: Annotated[Shape, ValueType("shape", parse_shape)] = prop(doc="Set the shape of the weight.")
    weight_name: Name = prop("weight", doc="Store the weight under this name in weight files.")
    tensor_dtype: TensorType = prop("FP32", doc="Only `FP32` is supported; see `weight_dtype`.")
    constant: bool = prop(False, doc="Never train this weight, regardless of `trainable` and `unfreeze`.")

    def finalize(self, ctx: InitContext) -> None:
        if self.dim[0] != 1:
            raise self.error("dim", "a weight cannot depend on the batch size; expected channel:height:width")
        if self.tensor_dtype != "FP32":
            raise self.error("tensor_dtype", "expected FP32; 'weight_dtype' sets how a weight is stored")
        self.request_matrix(ctx, self.weight_name, self.dim, trainable=not self.constant)

    def forward(self, ctx: RunContext) -> Tensor:
        from nntrainer_cli.ops.arithmetic import Broadcast

        return Broadcast((ctx.batch_size, *self.dim[1:]))(ctx.weight(self.weight_name))
