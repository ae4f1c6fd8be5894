"""Loss layers. Each takes a label of its input's shape; those with a softmax also take class ids."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, ClassVar

import numpy as np

from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import Dims, ValueType, parse_float, split_list
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, register
from nntrainer_cli.layers.activation import softmax_obstacle
from nntrainer_cli.ops.activation import activate
from nntrainer_cli.ops.arithmetic import combine, sum_to
from nntrainer_cli.ops.elementwise import Affine, Permute
from nntrainer_cli.ops.loss import ConstantLoss, Loss, RowWeights
from nntrainer_cli.ops.tensor import INDEX, Array, Tensor


def _parse_class_weights(text: str) -> str | tuple[float, ...]:
    if text.lower() == "balanced":
        return "balanced"
    try:
        weights = tuple(map(parse_float, split_list(text)))
    except ValueError:
        weights = (-1,)
    if min(weights) < 0:
        raise ValueError("expected 'balanced', or a number of at least 0 for each class")
    return weights


ClassWeights = Annotated[
    str | tuple[float, ...], ValueType("balanced, or list of float", _parse_class_weights)
]


_THRESHOLD_OBJECTIVES = ("f1", "macro_f1", "balanced_accuracy", "accuracy")


def _parse_threshold(text: str) -> str | float:
    if text.lower() in _THRESHOLD_OBJECTIVES:
        return text.lower()
    with suppress(ValueError):
        if 0 < (threshold := float(parse_float(text))) < 1:
            return threshold
    raise ValueError(
        f"expected a probability above 0 and below 1, or one of {', '.join(_THRESHOLD_OBJECTIVES)}"
    )


DecisionThreshold = Annotated[
    str | float, ValueType(f"{', '.join(_THRESHOLD_OBJECTIVES)}, or float", _parse_threshold)
]


class FormulaLoss(Layer):
    """A loss whose terms are one of `ops.loss.FORMULAS`."""

    takes_label = True
    formula: ClassVar[str]
    #: Turns the input into the layer's output.
    output_activation: ClassVar[str] = "none"
    #: Whether a row is one distribution. Its terms are then summed; otherwise all terms are averaged.
    row_is_distribution: ClassVar[bool] = False

    label_smoothing: float = prop(
        0.0,
        min=0,
        below=1,
        doc="Move this fraction of each label to the uniform distribution over the classes.",
    )
    class_weights: ClassWeights | None = prop(
        None,
        doc="Multiply the loss of each training sample by the weight of its class. `balanced` weights classes "
        "by their inverse frequency.",
    )

    loss_weight: float = prop(
        1.0, min=1e-30, doc="Multiply this loss by a weight, relative to the model's other losses."
    )

    def finalize(self, ctx: InitContext) -> None:
        self._request_class_weights(ctx, max(2, ctx.input.width))

    def _request_class_weights(self, ctx: InitContext, classes: int) -> None:
        if isinstance(self.class_weights, tuple) and len(self.class_weights) != classes:
            raise self.error("class_weights", f"{len(self.class_weights)} weights for {classes} classes")
        if self.class_weights:
            ctx.request_state("class_weights", (classes,), "ones")

    def class_weight_values(self, class_counts: Callable[[], Array]) -> Array:
        """What the `class_weights` state should hold. Balanced weights average 1 over the training set."""
        if self.class_weights != "balanced":
            return np.array(self.class_weights)
        counts = class_counts()
        weights: Array = counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))
        return weights

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        label = ctx.label(x.shape)
        weighted = self.class_weights and ctx.training
        row_weights = RowWeights()(label, ctx.weight("class_weights")) if weighted else None
        loss = Loss(self.formula, self.label_smoothing if label.dtype == INDEX else 0.0)
        if self.label_smoothing and label.dtype != INDEX:
            label = self.smooth_label(label)
        ctx.add_loss(loss(x, label, row_weights), self.divisor(x) / self.loss_weight)
        return activate(x, self.output_activation)

    def smooth_label(self, label: Tensor) -> Tensor:
        classes = label.shape[3] if self.row_is_distribution else 2
        return Affine(1 - self.label_smoothing, self.label_smoothing / classes)(label)

    def divisor(self, x: Tensor) -> int:
        """Of the sum of one sample's terms."""
        return 1 if self.row_is_distribution else x.size // x.shape[0]

    def obstacle(self, inputs: tuple[Dims, ...], samples: int) -> str | None:
        return softmax_obstacle(inputs[0]) if self.output_activation == "softmax" else None

    def classifies(self, input_activation: str, output: Dims) -> bool:
        if self.row_is_distribution or input_activation == "softmax":
            return True
        return self.gives_probabilities(input_activation) and output.size == output.width

    def gives_probabilities(self, input_activation: str) -> bool:
        return "sigmoid" in (input_activation, self.output_activation) and not self.row_is_distribution


@register("mse")
class MeanSquaredError(FormulaLoss):
    """The mean of (x - label)^2. The output is the input."""

    formula = "mse"


@register("mae")
class MeanAbsoluteError(FormulaLoss):
    """The mean of |x - label|. The output is the input."""

    formula = "mae"


class CrossEntropy(FormulaLoss):
    """Its task fits and applies these keys. They change no loss."""

    calibrate: bool = prop(False, doc="Fit a calibration of the probabilities on the validation set.")
    decision_threshold: DecisionThreshold | None = prop(
        None,
        doc="Predict a label, or the positive of two classes, from this probability on; or fit the thresholds that "
        "maximize this metric on the validation set.",
    )
    positive_class: str | None = prop(
        None,
        doc="Of two classes, the one that `decision_threshold` and `average_precision` are about, by name or "
        "index. The default is the second.",
    )

    def finalize(self, ctx: InitContext) -> None:
        super().finalize(ctx)
        self._check_decision_keys(ctx.input.size == ctx.input.width)
        if self.row_is_distribution and ctx.input.width > 2 and isinstance(self.decision_threshold, float):
            raise self.error(
                "decision_threshold", f"a number is for two classes, not {ctx.input.width}; name a metric"
            )

    def _check_decision_keys(self, has_one_row: bool) -> None:
        for key in ("calibrate", "decision_threshold", "positive_class"):
            if getattr(self, key) and not has_one_row:
                raise self.error(
                    key, "needs one prediction for each sample, not one for each pixel or position"
                )


@register("cross_sigmoid")
class CrossSigmoid(CrossEntropy):
    """The mean binary cross entropy of sigmoid(x), which is the output."""

    formula = "cross_sigmoid"
    output_activation = "sigmoid"


@register("cross_softmax")
class CrossSoftmax(CrossEntropy):
    """The cross entropy of softmax(x), which is the output: summed over a sample's rows, averaged over samples."""

    formula = "cross_softmax"
    output_activation = "softmax"
    takes_class_ids = True
    row_is_distribution = True


class _IgnoresEmptyRows(CrossSoftmax):
    def smooth_label(self, label: Tensor) -> Tensor:
        """A row of zeros stays so."""
        return combine("multiply", super().smooth_label(label), sum_to(label, (*label.shape[:3], 1)))


@register("cross_token")
class CrossToken(_IgnoresEmptyRows):
    """The cross entropy of each token's softmax, for tagging: summed over a sample's tokens, averaged over samples.

    The input, the output and the label are `1:T:classes`. A token whose label is all zeros is ignored.
    """

    task_name = "tagging"
    labels_tokens = True
    takes_class_ids = False

    def finalize(self, ctx: InitContext) -> None:
        if ctx.input.channel > 1 or ctx.input.width < 2:
            raise self.error(None, f"the input is {ctx.input}; expected 1:T:classes, with at least 2 classes")
        super().finalize(ctx)


@register("cross_pixel")
class CrossPixel(_IgnoresEmptyRows):
    """The mean cross entropy of each pixel's softmax over the channels, for segmentation.

    The input is `classes:H:W`. The output, those softmaxes, and the label are `H:W:classes`. A pixel whose
    label is all zeros is ignored.
    """

    labels_pixels = True

    def finalize(self, ctx: InitContext) -> None:
        if ctx.input.channel < 2:
            raise self.error(
                None, f"the input is {ctx.input}; expected a channel for each class, so at least 2"
            )
        self._request_class_weights(ctx, ctx.input.channel)
        self._check_decision_keys(False)

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        return super().forward(ctx, Permute((0, 2, 3, 1))(x))

    def divisor(self, x: Tensor) -> int:
        return x.shape[1] * x.shape[2]

    def obstacle(self, inputs: tuple[Dims, ...], samples: int) -> str | None:
        return None


@register("kld")
class KullbackLeibler(FormulaLoss):
    """sum(label * log(label / x)) for probabilities x, averaged over samples. The output is the input."""

    formula = "kld"
    row_is_distribution = True


@register("constant_derivative")
class ConstantDerivative(Layer):
    """Reports a loss of 1 and sends back a derivative of 1 everywhere. The output is the input."""

    takes_label = True

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        ctx.add_loss(ConstantLoss()(x, ctx.step))
        return x
