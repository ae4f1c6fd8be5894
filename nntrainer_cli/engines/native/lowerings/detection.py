"""The losses of a detector."""

from nntrainer_cli.engines.native.routines import add_routine, implements
from nntrainer_cli.ops.detection import BoxClassError, BoxLoss, BoxLossGradient, ScoreLoss, ScoreLossGradient
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.tensor import Tensor

_INPUTS = "x[samples,channels,height,width] label[_,max_boxes,_]"


@implements(ScoreLoss)
def _lower_score_loss(kernel: ScoreLoss, *tensors: Tensor) -> Launch:
    return Launch("score_loss", **named(f"{_INPUTS} total", tensors)).stopping_with(BoxClassError)


add_routine(ScoreLossGradient, "score_loss_gradient", f"{_INPUTS} dtotal dx")
add_routine(BoxLoss, "box_loss", f"{_INPUTS} total")
add_routine(BoxLossGradient, "box_loss_gradient", f"{_INPUTS} dtotal dx")
