"""The interface of a layer, built-in or plug-in, and the keys that layers share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, get_args

from nntrainer_cli.config.limits import MAX_CONNECTIONS
from nntrainer_cli.config.properties import Configurable, choice, prop
from nntrainer_cli.config.registry import Registry
from nntrainer_cli.config.settings import Storage
from nntrainer_cli.config.values import Connection, Dims, Name, ScaleAndZeroPoint, ValueType, parse_float
from nntrainer_cli.graph.context import InitContext
from nntrainer_cli.graph.weight import Initializer
from nntrainer_cli.ops.activation import ACTIVATIONS
from nntrainer_cli.ops.tensor import Array, Shape, Tensor

if TYPE_CHECKING:
    from nntrainer_cli.ops.ridge import SampleReader

ActivationName = Annotated[str, choice(*ACTIVATIONS)]
#: The upper end of `Layer.arity` for a layer that takes any number of inputs.
MANY = MAX_CONNECTIONS
_INITIALIZER_NAMES = choice(*get_args(Initializer))


def _parse_bias_initializer(text: str) -> Any:
    return _INITIALIZER_NAMES.parse(text) if text[:1].isalpha() else parse_float(text)


BiasInitializer = Annotated[
    Initializer | float, ValueType(f"{_INITIALIZER_NAMES.description}, or float", _parse_bias_initializer)
]


class Layer(Configurable):
    """A layer states its keys, its weights and its mathematics; gradients and memory are derived.

    Report a mistake with `raise self.error(key, message)`.
    """

    #: The fewest and the most inputs.
    arity: ClassVar[tuple[int, int]] = (1, 1)
    #: Whether it needs a label. `get_label_dims` gives its shape.
    takes_label: ClassVar[bool] = False
    #: Whether that label may instead be an int32 class id for each row, with a last axis of size 1.
    takes_class_ids: ClassVar[bool] = False
    #: Whether a NaN in that label stands for a missing value, which has no loss.
    skips_missing_labels: ClassVar[bool] = False
    #: Whether its forward pass updates its weights from the label, so that the learning rate does not apply.
    learns_without_gradients: ClassVar[bool] = False
    #: The registered task of its head. By default that follows from the other members, and from the data.
    task_name: ClassVar[str | None] = None
    #: Whether its label is the next token. That makes a language model, in which each token is a sample.
    predicts_tokens: ClassVar[bool] = False
    #: Whether its input is padded texts, which then run as one stream of tokens; and whether it ends that stream.
    takes_text: ClassVar[bool] = False
    pools_tokens: ClassVar[bool] = False
    #: Whether it finds the texts in that stream through `RunContext.tokens`, so that it may mix a text's tokens.
    reads_token_layout: ClassVar[bool] = False
    #: Whether its label identifies the two texts of a pair, so that the data needs no label column.
    takes_text_ids: ClassVar[bool] = False
    #: Whether it is a head that compares two embeddings. The first of them is then the model's features.
    compares_inputs: ClassVar[bool] = False
    #: Whether each row of a label is a pixel of an image, or a token of a text.
    labels_pixels: ClassVar[bool] = False
    labels_tokens: ClassVar[bool] = False
    #: Whether each row of a label is a box in an image. The first input then has a channel for each class.
    labels_boxes: ClassVar[bool] = False
    #: Whether an input that it returns unchanged is so in training too, whatever its type. Indices may then pass.
    only_routes: ClassVar[bool] = False
    #: Whether it mirrors or shifts its input in training. A label of the image's shape then goes through it too.
    moves_pixels: ClassVar[bool] = False
    #: Whether it is a dense layer. The last one of a model is its head, and reads its features.
    is_dense: ClassVar[bool] = False
    #: Whether the `activation` key is the layer's own function, rather than one more layer after it.
    owns_activation: ClassVar[bool] = False

    name: str | None = prop(None, doc="This key has no effect: the section names the layer.")
    input_layers: tuple[Connection, ...] = prop(
        (),
        doc="List the inputs, each as `name`, or as `name(i)` for output i. The default is the previous section.",
    )
    input_shape: tuple[Dims, ...] = prop(
        (),
        doc="Make the layer a model input of this shape. With `input_layers`, the shape is only checked "
        "against them.",
    )
    activation: ActivationName = prop("none", doc="Add an activation after the layer.")
    flatten: bool = prop(False, doc="Add a flatten layer after the activation.")
    trainable: bool = prop(True, doc="The value `false` freezes the weights.")
    distribute: bool = prop(False, doc="Apply the layer to each row of a `1:T:W` input.")
    shared_from: Name | None = prop(
        None, doc="Share the weights of this layer, or of all layers with this tag."
    )
    clip_grad_by_norm: float | None = prop(None, min=0, doc="Clip the layer's gradients by the global norm.")
    loss_scale: float = prop(1.0, doc="This key has no effect: the value in [Model] applies.")
    packed: bool = prop(True, doc="The value `false` stores the weights in the type of the activations.")
    weight_dtype: Storage | None = prop(
        None, doc="Select the storage type of the layer's weights. The default is that of the model."
    )
    quantization: ScaleAndZeroPoint | None = prop(
        None,
        doc="Under `compute_type = INT8`, hold the first output, after `activation`, as int8 codes: "
        "value = scale * (code - zero point).",
    )
    preactivation_quantization: ScaleAndZeroPoint | None = prop(
        None, doc="Quantize the input of `activation` likewise. `relu` and `relu6` do not need it."
    )
    input_quantization: ScaleAndZeroPoint | None = prop(
        None, doc="Quantize the model input that the layer receives through `input_shape` likewise."
    )
    engine: Literal["cpu", "gpu", "qnn"] = prop(
        "cpu",
        doc="The value `gpu` on any layer runs the whole model on the `opencl` engine. `qnn` is rejected.",
    )

    def finalize(self, ctx: InitContext) -> None:
        """Check the input shapes and request weights. Called again if the model's input size changes."""

    def forward(self, ctx: Any, *inputs: Any, **_: Any) -> Tensor | Sequence[Tensor]:
        """Trace the layer: `(ctx: RunContext, *inputs: Tensor)`, all tensors batch:channel:height:width."""
        raise NotImplementedError

    @property
    def spans_samples(self) -> str | None:
        """The setting, in words, that makes it compute over the batch axis, if its kernels do not show that."""
        return None

    @property
    def long_text_threshold(self) -> int:
        """If not 0, all tokens of a text that is longer than this get other outputs, so a KV cache must be refilled."""
        return 0

    def get_label_dims(self, output: Dims) -> Dims:
        """For a layer that takes a label: its shape for one sample, given that of the first `output`."""
        return output

    def estimate_fit_bytes(self) -> int:
        """For a layer that has `fit_weights`: a bound on its memory. Otherwise 0."""
        return 0

    def fit_weights(self, read_samples: SampleReader, sample_count: int, label_size: int) -> dict[str, Array]:
        """Return weights by role, computed from the training samples before the first update."""
        raise NotImplementedError

    def get_sample_rate(self) -> int | None:
        """The sample rate, in hertz, of a layer that takes its input for audio."""
        return None

    def get_text_index(self) -> int | None:
        """For a layer that selects one text of a pair, which one. The layers before it run on both."""
        return None

    def obstacle(self, inputs: tuple[Dims, ...], samples: int) -> str | None:
        """What keeps the model from learning through it in batches of so many samples, and the hint."""
        return None

    def classifies(self, input_activation: str, output: Dims) -> bool:
        """For a layer that takes a label: whether accuracy means something, given what it reads."""
        return False

    def gives_probabilities(self, input_activation: str) -> bool:
        """For a layer that `classifies`: whether each output stands alone, so that a row may have several classes."""
        return False


class Operator(Layer):
    """A layer that accepts NNTrainer's `print` key."""

    print: bool = prop(False, doc="This key has no effect.")


class WeightedLayer(Layer):
    """A layer with NNTrainer's keys for matrices, filters and biases."""

    weight_initializer: Initializer = prop(
        "xavier_uniform", doc="Select the initialiser of matrices and filters."
    )
    bias_initializer: BiasInitializer = prop(
        "zeros", doc="Select the initialiser of biases, or give their value."
    )
    disable_bias: bool = prop(False, doc="Omit the biases, both in memory and in weight files.")
    weight_regularizer: Literal["none", "l2norm"] = prop(
        "none", doc="The value `l2norm` adds constant / 2 times the sum of squared weights to the loss."
    )
    weight_regularizer_constant: float = prop(1.0, min=0, doc="Set the coefficient of the regulariser.")
    weight_decay: float = prop(
        0.0, min=0, doc="Apply weight decay: add this value times a matrix or filter to its gradient."
    )
    bias_decay: float = prop(
        0.0, min=0, doc="Apply weight decay: add this value times a bias to its gradient."
    )
    print: bool = prop(False, doc="This key has no effect.")

    def request_matrix(self, ctx: InitContext, role: str, shape: Shape, **changes: Any) -> None:
        """Request a weight under the layer's weight keys; `changes` go to `request_weight`."""
        l2norm = self.weight_regularizer_constant if self.weight_regularizer == "l2norm" else 0.0
        changes = {"init": self.weight_initializer, "l2norm": l2norm, "decay": self.weight_decay} | changes
        ctx.request_weight(role, shape, **changes)

    def request_bias(self, ctx: InitContext, role: str, size: int, **changes: Any) -> None:
        """Request a vector under the layer's bias keys, unless `disable_bias` is set."""
        if not self.disable_bias:
            options: dict[str, Any] = {"init": self.bias_initializer, "decay": self.bias_decay}
            ctx.request_weight(role, (size,), **(options | changes))


#: Importing the package `layers` adds the built-in types.
LAYERS: Registry[Layer] = Registry("layer")
register = LAYERS.register
