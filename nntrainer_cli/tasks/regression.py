"""The outputs are values, in the units of the labels."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from nntrainer_cli.data.columns import Column
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.head import LabelSource, read_dense_labels
from nntrainer_cli.tasks.metrics.errors import Errors
from nntrainer_cli.tasks.metrics.metric import Metric
from nntrainer_cli.tasks.metrics.variance import MeanBaseline, RSquared
from nntrainer_cli.tasks.outputs import NamedValues, OutputColumn
from nntrainer_cli.tasks.task import Task

if TYPE_CHECKING:
    from nntrainer_cli.tasks.report.section import Section

#: The values that an output can take after each of these activations.
_RANGES = {"relu": (0, math.inf), "softplus": (0, math.inf), "tanh": (-1, 1), "sigmoid": (0, 1)}


class Regression(Task):
    predicts_quantities = True
    decodes_first_head_only = True

    def _get_label_columns(self) -> Sequence[str]:
        columns = self.state.get("label", ())
        return columns if len(columns) == self.head.dims.size else ()

    def create_metrics(self) -> Sequence[Metric]:
        std, r_squared = self.get_label_scale()[1], RSquared(self.head.dims.size)
        baseline = MeanBaseline(r_squared, std, partial(read_dense_labels, self.head, *self.datasets))
        return Errors(self._get_label_columns(), std), r_squared, baseline

    def create_report_sections(self, metrics: Sequence[Metric]) -> Iterable[Section]:
        from nntrainer_cli.tasks.report.values import LabelUnits, create_value_sections

        return create_value_sections(LabelUnits(self._get_label_columns(), *self.get_label_scale()))

    def diagnose_labels(self, dataset: LabelSource) -> str | None:
        activation = self.head.input_activation
        if self.head.node.head != "values" or activation not in _RANGES:
            return None
        low, high = _RANGES[activation]
        for labels in read_dense_labels(self.head, dataset):
            if (outside := labels[(labels < low - 1e-3) | (labels > high + 1e-3)]).size:
                return f"a label is {outside[0]:g}, which a {activation} cannot give; remove it, or scale the labels"
        return None

    def get_value_names(self) -> Sequence[str]:
        return self._get_label_columns() if self.has_standardized_labels() else ()

    def get_output_columns(self) -> Sequence[OutputColumn]:
        return (OutputColumn("labels", "object"),) if self.get_value_names() else ()

    def decode_outputs(self, outputs: Array) -> Mapping[str, Column]:
        if not (names := self.get_value_names()):
            return {}
        return {"labels": NamedValues(names, outputs)}

    def format_prediction(self, row: Mapping[str, Any]) -> str | None:
        return ", ".join(f"{name} {value!s}" for name, value in row.get("labels", {}).items()) or None
