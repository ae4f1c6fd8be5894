"""A layer at its place in the graph."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from nntrainer_cli.config.section import Section
from nntrainer_cli.config.values import Connection, Dims
from nntrainer_cli.graph.context import RunContext
from nntrainer_cli.graph.layer import LAYERS, Layer
from nntrainer_cli.graph.pixel_grid import Grid
from nntrainer_cli.graph.weight import Weight
from nntrainer_cli.ops.embedding import ToIndices
from nntrainer_cli.ops.kernel import STEP, Trace
from nntrainer_cli.ops.tensor import Shape, Spec, Tensor

#: classes: each row is one class. sigmoid: each output is a probability of its own. values: anything else.
HeadKind = Literal["classes", "sigmoid", "values"]


@dataclass(eq=False)
class LayerNode:
    name: str
    layer: Layer
    inputs: list[Connection]
    #: The name that its weights are filed under: `shared_from`, or its own.
    scope: str
    #: The shape of the model input that it receives, if it does.
    model_input_dims: Dims | None = None
    #: For a node that a rewrite made: the written layer that it stems from.
    origin: str | None = None
    #: Whether it is part of a `.tflite` backbone. It is then never trained, and a `.bin` has nothing of it.
    is_external: bool = False
    #: The scale and the zero point of its first output, where the model's `compute_type` uses them.
    quantization: tuple[float, int] | None = None
    #: Whether it behaves in training as in inference, because it is part of a frozen int8 body.
    always_infers: bool = False
    #: The entries along the batch axis for each sample: 2 if it runs on both texts of a pair.
    text_count: int = 1

    # Set by finalize.
    input_dims: tuple[Dims, ...] = ()
    output_dims: tuple[Dims, ...] = ()
    weights: dict[str, Weight] = field(default_factory=dict)  # by role
    #: For each input, what the layer does with it: None for arithmetic; else the kernels that take it as indices,
    #: and the numbers of the outputs that are this input unchanged.
    index_uses: tuple[tuple[ToIndices | int, ...] | None, ...] = ()

    #: For a node that takes a label: what that is, and the layers that move its pixels, each with the label's grid.
    head: HeadKind = "values"
    moved_by: list[tuple[LayerNode, Grid]] = field(default_factory=list)

    @property
    def type(self) -> str:
        return self.layer.section.text("type").lower()

    @property
    def label_dims(self) -> Dims:
        return self.layer.get_label_dims(self.output_dims[0])

    @property
    def is_distributed(self) -> bool:
        """A distributed loss is the ordinary loss on the whole tensor."""
        return self.layer.distribute and not self.layer.takes_label

    def trace_forward(
        self, trace: Trace, context: RunContext, inputs: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """Record the layer's calls in `trace`, and return its outputs."""
        batch = context.batch_size
        has_members = any(x.shape[0] != batch for x in inputs) and self.layer.get_text_index() is None
        if context.training and has_members:
            from nntrainer_cli.graph.members import trace_members

            return trace_members(self, trace, context, inputs)
        rows = [inputs[0].reshape(-1, 1, 1, inputs[0].shape[3])] if self.is_distributed else inputs
        with trace.at(self.name, "forward"):
            result = self.layer.forward(context, *rows)
        outputs = (result,) if isinstance(result, Tensor) else tuple(result)
        if self.is_distributed:
            return tuple(y.reshape(batch, 1, inputs[0].shape[2], -1) for y in outputs)
        if not outputs or any(
            len(y.shape) != 4 or (y.shape[0] % batch if context.training else y.shape[0] != batch)
            for y in outputs
        ):
            raise self.layer.error(
                "type", "its forward must return tensors of shape batch:channel:height:width"
            )
        return outputs

    def trace_alone(
        self, inputs: Sequence[Tensor], batch_size: int, training: bool
    ) -> tuple[Trace, tuple[Tensor, ...]]:
        """A trace of this layer only, with placeholders for its weights and its label, and the outputs."""

        def create_placeholder(shape: Shape) -> Tensor:
            return Tensor.new(self.name, "activation", Spec(shape, "float32"))

        context = RunContext(
            self.name,
            training,
            batch_size,
            self.weights,
            lambda w: create_placeholder(w.shape),
            create_placeholder,
        )
        trace = Trace(Tensor.new("step", "state", STEP))
        return trace, self.trace_forward(trace, context, inputs)

    def derive(self, name: str, layer_type: str, source: Connection, **keys: str) -> LayerNode:
        """A generated node that reads `source`. Mistakes in it are reported at this node's section."""
        section = Section(name, self.layer.section.location)
        for key, text in {"type": layer_type, **keys}.items():
            section.set(key, text)
        return LayerNode(name, LAYERS.create(section), [source], name, origin=self.origin or self.name)
