"""Matching pairs: each first text should be nearer to its own second text than to those of other pairs."""

from collections.abc import Sequence

from nntrainer_cli.ops.shape import concat
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.tasks.metrics.metric import Metric
from nntrainer_cli.tasks.similarity import Similarity


class Retrieval(Similarity):
    def create_metrics(self) -> Sequence[Metric]:
        from nntrainer_cli.tasks.metrics.recall import Recall

        return (Recall(self.head.node.input_dims[0].width),)

    def trace_scored(self, output: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        return concat(inputs, 3)
