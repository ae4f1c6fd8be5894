"""Few-shot classification by the nearest class mean."""

from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import Dims
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, register
from nntrainer_cli.ops.knn import CentroidScores, ClassSums, UpdateCentroids
from nntrainer_cli.ops.tensor import Tensor


@register("centroid_knn")
class CentroidKnn(Layer):
    """Scores each class by minus the distance from the flattened sample to the mean of that class's samples.

    It ends the model and takes the label itself. Training adds each batch to the means, whatever `trainable`
    says, and needs no loss and no optimizer. Weights: `map` [num_class, size], `num_samples` [num_class].
    """

    takes_label = True
    learns_without_gradients = True
    num_class: int = prop(min=1, doc="Set the number of classes.")

    def finalize(self, ctx: InitContext) -> None:
        ctx.request_weight("map", (self.num_class, ctx.input.size), "zeros", trainable=False)
        ctx.request_weight("num_samples", (self.num_class,), "zeros", trainable=False)

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        shape = (x.shape[0], 1, 1, self.num_class)
        samples = x.reshape(x.shape[0], -1)
        centroids, seen = ctx.weight("map"), ctx.weight("num_samples")
        labels = ctx.label(shape).reshape(-1, self.num_class)
        if ctx.training:
            UpdateCentroids().emit(*ClassSums().emit(samples, labels), centroids, seen)
        return CentroidScores()(samples, centroids, seen).reshape(*shape)

    def classifies(self, input_activation: str, output: Dims) -> bool:
        return True
