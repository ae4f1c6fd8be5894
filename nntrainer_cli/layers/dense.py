"""The dense layers, in NNTrainer's weight layout and in PyTorch's."""

from typing import ClassVar

from nntrainer_cli.config.properties import prop
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, WeightedLayer, register
from nntrainer_cli.graph.weight import Initializer
from nntrainer_cli.ops.elementwise import Affine, add
from nntrainer_cli.ops.linear import MatMul
from nntrainer_cli.ops.tensor import Tensor


class LoraLayer(Layer):
    """A layer that can have a LoRA adapter, in the weights `loraA` and `loraB`."""

    #: Whether `lora_rank` in [Model] adapts it where there is no `lora_targets`.
    is_default_lora_target: ClassVar[bool] = True
    #: How many matrices its weights stack by rows, each with an adapter of its own. `finalize` may set it.
    matrix_count = 1

    unit: int = prop(min=1, doc="Set the width of the output.")
    lora_rank: int | None = prop(None, min=1, doc="Train a LoRA adapter of this rank instead of the weight.")
    lora_alpha: float | None = prop(
        None, above=0, doc="Scale the LoRA update by this value divided by the rank. The default is the rank."
    )

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 1.0

    def check_lora_keys(self) -> None:
        if self.lora_alpha and not self.lora_rank:
            raise self.error("lora_alpha", "has no meaning without 'lora_rank'")


class Projection(LoraLayer, WeightedLayer):
    """A matmul with a matrix, which can have a LoRA adapter."""

    is_dense = True
    #: Whether `weight` and `loraA` are stored as [out, in] rather than [in, out].
    transposed: ClassVar[bool]
    #: Of `loraA` and of `loraB`.
    lora_initializers: ClassVar[tuple[Initializer, Initializer]]

    def finalize(self, ctx: InitContext) -> None:
        self.check_lora_keys()

        def request_projection(role: str, output_width: int, **changes: object) -> None:
            shape = ctx.input.width, output_width
            if self.transposed:
                self.request_matrix(ctx, role, shape[::-1], fans=shape, **changes)
            else:  # NNTrainer's fans, which differ from the shape for an input of width 1
                self.request_matrix(ctx, role, shape, **changes)

        request_projection("weight", self.unit, trainable=not self.lora_rank)
        self.request_bias(ctx, "bias", self.unit, trainable=not self.lora_rank)
        if self.lora_rank:
            request_projection("loraA", self.lora_rank, init=self.lora_initializers[0])
            self.request_matrix(ctx, "loraB", (self.lora_rank, self.unit), init=self.lora_initializers[1])

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        rows, project = x.reshape(-1, x.shape[3]), MatMul(transpose_b=self.transposed)
        y = project(rows, ctx.weight("weight"), ctx.optional_weight("bias"))
        if self.lora_rank:
            low = project(rows, ctx.weight("loraA"), None)
            low = low if self.lora_scale == 1 else Affine(self.lora_scale)(low)
            y = add(y, MatMul()(low, ctx.weight("loraB"), None))
        return y.reshape(*x.shape[:3], self.unit)


@register("fully_connected")
class FullyConnected(Projection):
    """y = x @ weight + bias along the last axis. Weights: `weight` [in, unit], `bias` [unit].

    With `lora_rank`, those two stay fixed, and (lora_alpha / lora_rank) * x @ loraA @ loraB is added:
    `loraA` [in, rank] starts at zero and `loraB` [rank, unit] as `lecun_normal`.
    """

    transposed = False
    lora_initializers = ("zeros", "lecun_normal")


@register("linear")
class Linear(Projection):
    """y = x @ weight.T + bias along the last axis. Weights: `weight` [unit, in], as in PyTorch and GGUF, and `bias`.

    With `lora_rank`, those two stay fixed, and (lora_alpha / lora_rank) * x @ loraA.T @ loraB is added. As in PEFT,
    `loraA` [rank, in] starts as `lecun_uniform`, and `loraB` [rank, unit] at zero.
    """

    transposed = True
    lora_initializers = ("lecun_uniform", "zeros")
