"""From the results of a pass's programs to its metrics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from nntrainer_cli.ops.blocks import BLOCK
from nntrainer_cli.runtime.program import Program
from nntrainer_cli.tasks.metrics.metric import Batch, Gather, Metric, Totals

#: The attributes that every result has in the Python API. They are None where its task lacks them.
_PUBLIC_NAMES = frozenset({
    "accuracy", "alarm_rate", "average_precision", "balanced_accuracy", "baseline", "classes", "confusion_matrix",
    "coverage", "detection_rate", "exact_match", "false_alarm_rate", "head", "iou", "labels", "last_value_mae",
    "last_value_rmse", "log_loss", "macro_f1", "mae", "mean_iou", "missed_classes", "perplexity", "r2",
    "rmse", "roc_auc", "threshold", "tokens",
})  # fmt: skip
#: Stands for a value that is absent, and ranks below any other. A checkpoint holds only float32's finite range.
UNDEFINED = -3e38
_JOINED_BATCHES = 16

type Converter = Callable[[Batch], Batch]


class Selection(NamedTuple):
    """How a validation result ranks, if not by its own accuracy and loss."""

    #: The value of `monitor`. Empty for the accuracy and the loss with class weights.
    monitor: str
    merit: tuple[float, float]


@dataclass(frozen=True)
class Metrics:
    """`loss` is the mean over samples or supervised tokens, regularisers included.

    Each of `values` is also an attribute. With several heads, they are the first one's, and `heads` has the metrics
    of each, by name.
    """

    loss: float
    samples: int
    values: Mapping[str, Any] = field(default_factory=dict)
    heads: Mapping[str, Metrics] | None = None
    selection: Selection | None = field(default=None, compare=False, repr=False)
    #: The rows, lines or files of the data that were left out. Only an evaluation counts them.
    skipped_rows: int | None = field(default=None, compare=False)

    def __getattr__(self, name: str) -> Any:
        values = vars(self).get("values", {})  # which unpickling has yet to set
        if name in values or name in _PUBLIC_NAMES:
            return values.get(name)
        raise AttributeError(f"there is no metric '{name}'; this result has: {', '.join(['loss', *values])}")

    def get_value(self, key: str) -> Any:
        """Return the value of `name` or `head:name`, or None if there is none."""
        head, _, name = key.rpartition(":")
        metrics = self.heads[head] if head and self.heads else self
        return metrics.loss if name == "loss" else metrics.values.get(name)

    def with_value(self, key: str, value: float | None) -> Metrics:
        head, _, name = key.rpartition(":")
        if head and self.heads:
            return replace(self, heads={**self.heads, head: self.heads[head].with_value(name, value)})
        if value is None or name == "loss":
            return self
        return replace(self, values={**self.values, name: value})

    def to_json(self) -> dict[str, Any]:
        record: dict[str, Any] = {"loss": self.loss, "samples": self.samples}
        if self.skipped_rows is not None:
            record["skipped_rows"] = self.skipped_rows
        for name, value in self.values.items():
            is_records = isinstance(value, list) and value and is_dataclass(value[0])
            record[name] = list(map(vars, value)) if is_records else value
        if self.heads:
            record["heads"] = {name: each.to_json() for name, each in self.heads.items()}
        return record

    @property
    def merit(self) -> tuple[float, float]:
        """Higher is better. By default the heads' mean accuracy if all have one, and then the lower loss."""
        return self.selection.merit if self.selection else (self.average_heads("accuracy"), -self.loss)

    @property
    def stopping_loss(self) -> float:
        """What early stopping expects to fall."""
        return -self.merit[0 if self.selection and self.selection.monitor else 1]

    def average_heads(self, *names: str) -> float:
        """Return the mean over the heads of the first of `names` that each has, or 0 if a head has none."""
        heads = self.heads.values() if self.heads else [self]
        values = [next((each.values[name] for name in names if name in each.values), None) for each in heads]
        return 0.0 if None in values else sum(filter(None, values)) / len(values)


@dataclass
class MetricAccumulator:
    """The sums that the graph computes, over a pass. A checkpoint stores those of the current epoch."""

    loss: float = 0.0
    samples: int = 0
    #: By the names that `trace_forward` gives them; for text, the supervised `tokens`.
    sums: dict[str, float] = field(default_factory=dict)

    def add(self, program: Program, samples: int, token_count: int | None = None) -> None:
        """Take in the results of a run on so many `samples`, and for text on `token_count` supervised tokens."""
        results = program.results
        self.samples += samples
        self.loss += results["loss"].item()
        if token_count is not None:
            self._add("tokens", token_count)
        if "penalty" in results:
            self.loss += (samples if token_count is None else token_count) * results["penalty"].item()
        for name, result in results.items():
            if name != "loss" and not name.startswith(("penalty", "scored", "row_weights")):
                self._add(name, result.item())

    def _add(self, name: str, value: float) -> None:
        self.sums[name] = self.sums.get(name, 0.0) + value

    def merge(self, other: MetricAccumulator) -> None:
        self.loss += other.loss
        self.samples += other.samples
        for name, value in other.sums.items():
            self._add(name, value)

    def average(self, total: float) -> float:
        """Return `total` over the supervised tokens, or else over the samples."""
        return total / (self.sums.get("tokens") or max(self.samples, 1))

    def get_totals(self, label_index: int, head_count: int) -> Totals:
        counters = {
            stem: value
            for name, value in self.sums.items()
            if name.removeprefix(stem := name.rstrip("0123456789")) in ("", str(label_index))
        }
        loss = counters.get("head_loss", 0.0) if head_count > 1 else self.loss
        return Totals(self.average(loss), self.samples, counters)


def get_batch(program: Program, label_index: int) -> Batch:
    """Return a head's arrays from a `program` that has just run."""
    results = program.results
    return Batch(
        results[f"scored{label_index}"], program.labels[label_index], results.get(f"row_weights{label_index}")
    )


class MetricUpdater:
    """Passes one head's batches to its metrics. Small ones are joined for those that allow it, until `flush`."""

    def __init__(self, label_index: int, metrics: Sequence[Metric], convert: Converter | None = None) -> None:
        self._label_index, self._convert = label_index, convert
        self._direct = [each for each in metrics if each.reads_outputs and not each.joins_batches]
        self._joining = [each for each in metrics if each.reads_outputs and each.joins_batches]
        self._pending: list[Batch] = []

    def update(self, program: Program) -> None:
        if not (self._direct or self._joining):
            return
        batch = get_batch(program, self._label_index)
        is_small = batch.outputs.size <= BLOCK // _JOINED_BATCHES
        self._update_metrics(self._direct if is_small else (*self._direct, *self._joining), batch)
        if is_small and self._joining:
            self._pending.append(Batch(batch.outputs.copy(), batch.labels.copy()))
            if len(self._pending) == _JOINED_BATCHES:
                self.flush()

    def flush(self) -> None:
        if self._pending:
            outputs, labels, *_ = zip(*self._pending, strict=True)
            batch, self._pending = Batch(np.concatenate(outputs), np.concatenate(labels)), []
            self._update_metrics(self._joining, batch)

    def _update_metrics(self, metrics: Sequence[Metric], batch: Batch) -> None:
        batch = self._convert(batch) if self._convert and metrics else batch
        for metric in metrics:
            metric.update(batch)


class MetricCollection(NamedTuple):
    #: By the name of each head, in the order of the labels.
    metrics: Mapping[str, Sequence[Metric]]
    #: By head name: what a batch passes through before the metrics get it.
    converters: Mapping[str, Converter] = {}

    def create_updaters(self) -> list[MetricUpdater]:
        items = enumerate(self.metrics.items())
        return [MetricUpdater(index, metrics, self.converters.get(name)) for index, (name, metrics) in items]

    def merge_ranks(self, gather: Gather) -> MetricCollection:
        """Return the metrics over the samples of all ranks."""
        return MetricCollection(
            {
                name: [each.merge_ranks(gather) if each.reads_outputs else each for each in metrics]
                for name, metrics in self.metrics.items()
            }
        )

    def compute(self, accumulator: MetricAccumulator) -> Metrics:
        """A metric may replace the loss of its head."""
        heads = {}
        for label_index, (name, metrics) in enumerate(self.metrics.items()):
            totals = accumulator.get_totals(label_index, len(self.metrics))
            results = [metric.compute(totals) for metric in metrics]
            baseline = {key: value for each in results for key, value in each.pop("baseline", {}).items()}
            results.append({"baseline": baseline or None})
            values = {key: value for each in results for key, value in each.items() if value is not None}
            heads[name] = Metrics(values.pop("loss", totals.loss), totals.sample_count, values)
        first = next(iter(heads.values()))
        if len(heads) == 1:
            return first
        return replace(first, loss=accumulator.average(accumulator.loss), heads=heads)
