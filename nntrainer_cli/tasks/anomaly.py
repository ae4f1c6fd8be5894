"""Anomaly detection: the model reconstructs its input, and a sample's score is the error. A high one is an anomaly."""

import struct
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.config.values import Dims
from nntrainer_cli.data import Dataset, Preprocessing
from nntrainer_cli.data.columns import Column
from nntrainer_cli.data.disk_arrays import Origin, Spool
from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.system import overheads
from nntrainer_cli.tasks.head import Head, LabelSource
from nntrainer_cli.tasks.metrics.metric import Batch, Metric, Scalar, Totals
from nntrainer_cli.tasks.outputs import OutputColumn, OutputOptions
from nntrainer_cli.tasks.task import Task

if TYPE_CHECKING:
    from nntrainer_cli.tasks.report.section import Section


def _compute_scores(outputs: Array, inputs: Array) -> Array:
    """Return each sample's mean squared difference, as float32 [samples, 1]."""
    errors = np.subtract(outputs, inputs, dtype=np.float64).reshape(len(inputs), -1)
    scores: Array = np.square(errors, out=errors).mean(axis=1, keepdims=True)
    return np.minimum(scores, np.finfo(np.float32).max).astype(np.float32)


def _sort_by_score(chunks: Iterable[Array]) -> Iterator[tuple[float, ...]]:
    """Yield the rows of float32 `chunks` by their first column, the lowest first, in a fixed amount of memory.

    Scores are never negative, so written big-endian they sort correctly as plain bytes.
    """
    from nntrainer_cli.data.on_disk import sorted_on_disk

    rows = (row.tobytes() for chunk in chunks for row in chunk.astype(">f4"))
    for score, rest in sorted_on_disk((row[:4], row[4:]) for row in rows):
        yield struct.unpack(f">{1 + len(rest) // 4}f", score + rest)


class AlarmRates(Metric):
    """The shares of all samples, of the normal ones and of the anomalies that score above the threshold.

    ROC AUC is the chance that an anomaly scores above a normal sample, with ties counting half.
    A validation set need hold no anomalies, so none of these ranks epochs, and the metric is never merged.
    """

    scalars = (
        Scalar("threshold", "threshold"),
        Scalar("alarm_rate", "alarms", ".2%"),
        Scalar("false_alarm_rate", "false alarms", ".2%"),
        Scalar("detection_rate", "anomalies found", ".2%"),
        Scalar("roc_auc", "ROC AUC", ".4f"),
    )

    def __init__(self, task: Anomaly) -> None:
        self._task = task
        self._sample_count = 0

    @cached_property
    def _spool(self) -> Spool:
        """Each sample's score and ground truth."""
        files = ExitStack()
        weakref.finalize(self, files.close)
        return Spool(files)

    def update(self, batch: Batch) -> None:
        rows = self._task.score_batch(batch)
        if self._task.labels_are_inputs and isinstance(dataset := self._task.datasets[0], Dataset):
            rows[:, 1] = dataset.ground_truths(self._sample_count + np.arange(len(rows)))
        self._spool.write(rows.data)
        self._sample_count += len(rows)

    def read_rows(self) -> Iterator[Array]:
        return (rows for _, rows in self._spool.array(Origin("the scores"), np.float32, (2,)).chunks())

    def compute(self, totals: Totals) -> dict[str, Any]:
        threshold = self._task.get_threshold()
        assert threshold is not None
        score_sum = ordered_pairs = 0.0
        alarms = normal = anomalies = false_alarms = detections = 0
        for score, ties in groupby(_sort_by_score(self.read_rows()), key=lambda row: row[0]):
            counts = [0, 0, 0]  # normal, anomalous, unknown
            for _, ground_truth in ties:
                counts[2 if np.isnan(ground_truth) else int(ground_truth)] += 1
            score_sum += score * sum(counts)
            ordered_pairs += counts[1] * (normal + counts[0] / 2)
            normal += counts[0]
            anomalies += counts[1]
            if score > threshold:
                alarms += sum(counts)
                false_alarms += counts[0]
                detections += counts[1]
        return {
            "loss": score_sum / totals.sample_count,
            "threshold": threshold,
            "alarm_rate": alarms / totals.sample_count,
            "false_alarm_rate": false_alarms / normal if normal else None,
            "detection_rate": detections / anomalies if anomalies else None,
            "roc_auc": ordered_pairs / (normal * anomalies) if normal and anomalies else None,
        }

    def get_note(self, result: Mapping[str, Any]) -> str | None:
        if "roc_auc" in result:
            return None
        return (
            "ROC AUC needs both normal samples and anomalies; see the keys 'normal' and, for a table, 'truth'"
        )


class Anomaly(Task):
    """The model's output is its reconstruction or, after a `reconstruction_error`, whose label is a flag, the score."""

    needs_calibration = raises_alarms = True
    reports_values = False
    decodes_first_head_only = True

    def __init__(
        self, head: Head, preprocessing: Preprocessing, datasets: Sequence[LabelSource] = ()
    ) -> None:
        super().__init__(head, preprocessing, datasets)
        self.labels_are_inputs = not head.node.layer.task_name

    def score_batch(self, batch: Batch) -> Array:
        """Return float32 [samples, 2]: the score, and the ground truth if the label has it, or else NaN."""
        rows = np.full((len(batch.outputs), 2), np.nan, np.float32)
        rows[:, :1] = self.convert_outputs(batch.outputs, batch.labels)
        if not self.labels_are_inputs:
            rows[:, 1] = np.where((flags := batch.labels.ravel()) < 0, np.nan, flags > 0)
        return rows

    def create_metrics(self) -> Sequence[Metric]:
        return (AlarmRates(self),)

    def create_report_sections(self, metrics: Sequence[Metric]) -> Iterable[Section]:
        from nntrainer_cli.tasks.report.scores import AnomalyScores

        return [AnomalyScores(each.read_rows) for each in metrics if isinstance(each, AlarmRates)]

    def _get_rank(self, sample_count: int) -> int:
        """A new normal sample exceeds the k-th highest of n validation scores with a chance of k / (n + 1)."""
        return int(self.state.get("false_alarm_rate", 0) * (sample_count + 1))

    def check_calibration(self, sample_count: int | None, settings: ModelSettings) -> None:
        reader = self.head.sections.training_section
        if not (reader and self.state.get("false_alarm_rate")):
            raise self.head.node.layer.error("type", "its threshold needs 'false_alarm_rate' in [train_set]")
        if sample_count is None:
            cause = "needs a [valid_set], or 'valid_split', to fit the threshold on"
            raise reader.section.error("false_alarm_rate", cause)
        if settings.checkpoint_steps:
            raise settings.error(
                "checkpoint_steps", "the threshold for anomalies is only fitted between epochs"
            )
        if not self._get_rank(sample_count):
            cause = f"{sample_count} validation samples can show no rate under {1 / (sample_count + 1):.2g}"
            warn(reader.section.about("false_alarm_rate", f"{cause}; raise it, or add data"))

    def calibrate(
        self, batches: Iterable[Batch], sample_count: int, preprocessing: Preprocessing
    ) -> Preprocessing:
        with ExitStack() as files:
            spool, origin = Spool(files), Origin("the validation set")
            for rows in map(self.score_batch, batches):
                spool.write(rows[rows[:, 1] != 1, 0].data)
            if not spool.size_bytes:
                raise origin.error("has only anomalies; the threshold is fitted on normal samples")
            normal = spool.array(origin, np.float32, (1,))
            scores = _sort_by_score(chunk for _, chunk in normal.chunks())
            (threshold,) = next(islice(scores, normal.samples - max(1, self._get_rank(normal.samples)), None))
        return self.store_state(
            preprocessing, threshold=threshold, false_alarm_rate=self.state["false_alarm_rate"]
        )

    def estimate_memory(self, batch_size: int) -> int:
        """Scores are sorted on disk, and a batch's differences and ground truths are held beside the arena."""
        return overheads.DATABASE_BYTES + 16 * batch_size * self.head.dims.size

    def has_standardized_labels(self) -> bool:
        return self.labels_are_inputs and bool(self.preprocessing.get_input("array").get("std"))

    def get_threshold(self) -> float:
        if "threshold" not in self.state:
            origin = self.preprocessing.origin or "the model"
            raise InputError(f"{origin} has no threshold for anomalies; training fits it")
        return float(self.state["threshold"])

    def check_options(self, options: OutputOptions) -> None:
        if options.embeddings:
            raise InputError("--embeddings: a model that finds anomalies has no head")
        if options.top:
            raise InputError("--top: a model that finds anomalies has no classes to rank")

    def get_prediction_dims(self) -> Dims:
        return Dims(1, 1, 1)

    def convert_outputs(self, outputs: Array, first_input: Array) -> Array:
        return _compute_scores(outputs, first_input) if self.labels_are_inputs else outputs.reshape(-1, 1)

    def get_output_columns(self) -> Sequence[OutputColumn]:
        self.get_threshold()  # It raises before any input is read.
        return OutputColumn("score"), OutputColumn("anomaly")

    def decode_outputs(self, outputs: Array) -> Mapping[str, Column]:
        scores = outputs[:, 0]
        return {"score": scores, "anomaly": scores.astype(np.float64) > self.get_threshold()}

    def format_prediction(self, row: Mapping[str, Any]) -> str | None:
        return f"{'anomaly' if row['anomaly'] else 'normal'} {row['score']!s}"
