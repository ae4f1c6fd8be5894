"""The output is the cosine similarity of a pair, and the label is a score that it should rank alike."""

from collections.abc import Mapping, Sequence

from nntrainer_cli.data.columns import Column
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.metrics.metric import Metric
from nntrainer_cli.tasks.outputs import OutputColumn
from nntrainer_cli.tasks.task import Task


class Similarity(Task):
    def create_metrics(self) -> Sequence[Metric]:
        from nntrainer_cli.tasks.metrics.spearman import Spearman

        return (Spearman(),)

    def convert_outputs(self, outputs: Array, first_input: Array) -> Array:
        """A cosine is not in the units of the labels."""
        return outputs

    def get_output_columns(self) -> Sequence[OutputColumn]:
        return (OutputColumn("similarity"),)

    def decode_outputs(self, outputs: Array) -> Mapping[str, Column]:
        return {"similarity": outputs.reshape(-1)}
