"""The interface of a task, built-in or plug-in."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.config.values import Dims
from nntrainer_cli.data import Dataset, Preprocessing
from nntrainer_cli.data.columns import Column
from nntrainer_cli.data.preprocessing import FIRST_HEAD
from nntrainer_cli.ops.tensor import Array, Tensor
from nntrainer_cli.tasks.head import Head, LabelSource
from nntrainer_cli.tasks.metrics.metric import Batch, Metric
from nntrainer_cli.tasks.outputs import OutputColumn, OutputOptions

if TYPE_CHECKING:
    from nntrainer_cli.tasks.calibration.rule import DecisionRule
    from nntrainer_cli.tasks.report.section import Section


class TracedLoss(NamedTuple):
    #: A float64 sum over the batch.
    total: Tensor
    #: Further input buffers, which the batcher fills.
    labels: Sequence[Tensor]
    #: Counters as in `Task.trace_counters`, and `scored` for a tensor that the batcher reads.
    results: Mapping[str, Tensor]


class Task:
    """What one head is for. The defaults describe a head that has only a loss, and whose outputs are plain values.

    `preprocessing` is the one stored with the weights, and `datasets` are those being trained or evaluated on. Both are
    empty while the model is planned.
    """

    #: Whether each row of the output is one of several classes.
    has_exclusive_classes: ClassVar[bool] = False
    #: Whether the label is the first input, and the prediction is each sample's mean squared difference from it.
    labels_are_inputs = False
    #: Whether the prediction is one score, which is an alarm above `get_threshold`.
    raises_alarms: ClassVar[bool] = False
    #: Whether the outputs are quantities, which may exceed the range of the training labels.
    predicts_quantities: ClassVar[bool] = False
    #: Whether training calls `calibrate` before each save.
    needs_calibration = False
    #: The roles of the factors among its layer's weights that `calibrate_weights` fits, in place of `calibrate`.
    calibrated_weights: ClassVar[Sequence[str]] = ()
    #: A classifier's calibration and thresholds, if it has any.
    decision_rule: DecisionRule | None = None
    #: Whether `infer` lists all converted outputs beside the task's columns.
    reports_values = True
    #: Set by the built-in tasks, whose documented columns describe the first head. Others need `decode_heads`.
    decodes_first_head_only: ClassVar[bool] = False
    #: Whether several samples may make one prediction, as the windows of a long text do. See `select_final_samples`.
    joins_samples: ClassVar[bool] = False
    #: Whether `trace_loss` replaces its layer's loss.
    replaces_loss: ClassVar[bool] = False

    def __init__(
        self, head: Head, preprocessing: Preprocessing, datasets: Sequence[LabelSource] = ()
    ) -> None:
        self.head, self.preprocessing, self.datasets = head, preprocessing, datasets
        #: The stored state of the head's label feature and task.
        self.state = preprocessing.get_head(head.label_index, head.name)

    def store_state(self, preprocessing: Preprocessing, **fields: Any) -> Preprocessing:
        """Return `preprocessing` with the JSON values `fields` in this head's state."""
        return preprocessing.update_head(self.head.name if self.head.label_index else FIRST_HEAD, fields)

    # Training and evaluation

    def create_metrics(self) -> Sequence[Metric]:
        """Return new metrics, in the order in which `eval` prints them."""
        return ()

    def create_validation_metrics(self) -> Sequence[Metric]:
        """Return the metrics that `monitor` may name."""
        return self.create_metrics()

    def create_evaluation_metrics(self, open_training_set: Callable[[], Dataset | None]) -> Sequence[Metric]:
        """As `create_metrics`, for `eval`, where baselines may be fitted to the training set if it can be opened."""
        return self.create_metrics()

    def estimate_baseline_memory(self) -> int:
        """Return a bound in bytes on what `create_evaluation_metrics` holds."""
        return 0

    def trace_scored(self, output: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """Return what the metrics get as `Batch.outputs`, given the head's first `output` and its `inputs`."""
        return output

    def trace_counters(self, output: Tensor, label: Tensor) -> dict[str, Tensor]:
        """Return float64 sums over the batch for the graph to compute in every step. Metrics find them in `Totals`."""
        return {}

    def trace_loss(self, inputs: Sequence[Tensor], settings: ModelSettings) -> TracedLoss:
        """With `replaces_loss`: trace the head's loss, given the `inputs` of the call that sums its layer's own."""
        raise NotImplementedError

    def create_report_sections(self, metrics: Sequence[Metric]) -> Iterable[Section]:
        """Return what `eval --report` shows beside the summary and the tables of the evaluation's `metrics`."""
        return ()

    def diagnose_labels(self, dataset: LabelSource) -> str | None:
        """Return a warning if the labels of the training `dataset` would keep the head from learning."""
        return None

    def update_preprocessing(self, preprocessing: Preprocessing) -> Preprocessing:
        """Return `preprocessing` with what training found out about the head, to be stored with the weights."""
        return preprocessing

    def check_calibration(self, sample_count: int | None, settings: ModelSettings) -> None:
        """Raise InputError if `sample_count` validation samples, None without a set, cannot calibrate the head."""
        if sample_count is None:
            raise self.head.node.layer.error(
                None, "its task is calibrated on a [valid_set], or on 'valid_split'"
            )

    def calibrate(
        self, batches: Iterable[Batch], sample_count: int, preprocessing: Preprocessing
    ) -> Preprocessing:
        """Return `preprocessing` with values fitted to the `sample_count` samples of the validation `batches`."""
        return preprocessing

    def calibrate_weights(self, batches: Iterable[Batch], sample_count: int) -> Mapping[str, Array]:
        """Return the `calibrated_weights` by role, given the validation `batches` while they are all 1."""
        return {}

    def estimate_memory(self, batch_size: int) -> int:
        """Return a bound in bytes on what calibrating, evaluating or decoding a batch holds, beside the metrics."""
        return 0

    # Units

    def get_label_scale(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return the mean and the standard deviation that the labels were scaled by. Both are empty if they were not.

        The preprocessing scales the first label alone, and never a caller's arrays.
        """
        if self.head.label_index or not all(isinstance(dataset, Dataset) for dataset in self.datasets):
            return (), ()
        return self.state.get("label_mean", ()), self.state.get("label_std", ())

    def has_standardized_labels(self) -> bool:
        return bool(self.get_label_scale()[1])

    def get_threshold(self) -> float | None:
        """Return the calibrated value above which a prediction is an alarm."""
        return None

    # Inference

    def check_options(self, options: OutputOptions) -> None:
        """Raise InputError if the head cannot give what `options` ask for."""

    def get_class_names(self) -> Sequence[str]:
        """Return the names of the classes along the output's width. Empty if they are not known."""
        return ()

    def get_stored_classes(self) -> Sequence[str]:
        """Return the names that the data gave to the head's classes, or else to its several label columns."""
        columns = self.state.get("label", ())
        return self.state.get("classes") or (columns if len(columns) > 1 else ())

    def get_value_names(self) -> Sequence[str]:
        """Return a name for each value of a sample's prediction. Empty if they have none."""
        return ()

    def get_prediction_dims(self) -> Dims:
        """Return the shape of one sample in `convert_outputs`."""
        return self.head.dims

    def convert_outputs(self, outputs: Array, first_input: Array) -> Array:
        """Return the values to report for a batch, as float32. By default they are in the units of the labels."""
        mean, std = self.get_label_scale()
        if not std:
            return outputs
        from nntrainer_cli.data.features.transforms import Destandardize

        return Destandardize(mean, std).apply(outputs)

    def get_output_columns(self) -> Sequence[OutputColumn]:
        """Return the columns of `decode_outputs`."""
        return ()

    def decode_outputs(self, outputs: Array) -> Mapping[str, Column]:
        """Return each column's values for a batch of converted `outputs`."""
        return {}

    def decode_samples(self, outputs: Array, metadata: Sequence[Any]) -> Mapping[str, Column]:
        """As `decode_outputs`, for a task that also needs `LocationColumns.metadata`. It is empty for arrays."""
        return self.decode_outputs(outputs)

    def select_final_samples(self, metadata: Sequence[Any]) -> Sequence[int]:
        """With `joins_samples`: return the indices of the samples that end a prediction, and have a decoded row."""
        raise NotImplementedError

    def format_prediction(self, row: Mapping[str, Any]) -> str | None:
        """Return one sample's columns as a line of text, or None to print its ranking or its values instead."""
        return (
            ", ".join(f"{column.name} {row[column.name]!s}" for column in self.get_output_columns()) or None
        )
