"""The head of an object detector."""

from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import Dims
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, register
from nntrainer_cli.ops.activation import activate
from nntrainer_cli.ops.detection import BOX_CHANNEL_COUNT, LABEL_WIDTH, BoxLoss, ScoreLoss
from nntrainer_cli.ops.shape import concat
from nntrainer_cli.ops.tensor import Tensor


@register("detection")
class Detection(Layer):
    """The loss of an anchor-free detector, which scores each cell of a grid as the centre of an object.

    The inputs are the scores, `classes:H:W`, and the boxes, `4:H:W`. Without the second it finds only centres. The
    output is their sigmoids, concatenated. The label is `1:max_boxes:6`: in each row a class index, the left, top,
    right and bottom as fractions of the image, and a flag, which is 0 for padding, 1 for an object, and 2 or more for a
    region in which the class has no loss.
    """

    arity = (1, 2)
    takes_label = True
    labels_boxes = True
    task_name = "detection"

    max_boxes: int = prop(
        100, min=1, max=100_000, doc="Set the maximum number of labelled boxes in an image."
    )
    box_weight: float = prop(
        1.0, min=1e-30, doc="Multiply the loss of the boxes, relative to that of the scores."
    )
    loss_weight: float = prop(
        1.0, min=1e-30, doc="Multiply this loss by a weight, relative to the model's other losses."
    )

    decision_threshold: float | None = prop(
        None,
        above=0,
        below=1,
        doc="Report objects from this score on. By default it is fitted on the validation set.",
    )

    def finalize(self, ctx: InitContext) -> None:
        expected = ctx.input._replace(channel=BOX_CHANNEL_COUNT)
        if ctx.inputs[1:] not in ((), (expected,)):
            raise self.error(
                "input_layers",
                f"the second input is {ctx.inputs[1]}; expected {expected}, a box for each cell of the scores",
            )

    def get_label_dims(self, output: Dims) -> Dims:
        return Dims(1, self.max_boxes, LABEL_WIDTH)

    def forward(self, ctx: RunContext, scores: Tensor, boxes: Tensor | None = None) -> Tensor:
        label = ctx.label((scores.shape[0], 1, self.max_boxes, LABEL_WIDTH))
        ctx.add_loss(ScoreLoss()(scores, label), 1 / self.loss_weight)
        if boxes:
            ctx.add_loss(BoxLoss()(boxes, label), 1 / (self.loss_weight * self.box_weight))
        # Each input has its own sigmoid, so that in int8 the boxes do not share the wide range of the scores.
        return concat([activate(x, "sigmoid") for x in (scores, boxes) if x], 1)
