"""The result of `quantize`, and the comparison of two models' metrics."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from nntrainer_cli.quantizer.calibration import LayerError
from nntrainer_cli.runtime.metrics import MetricCollection, Metrics
from nntrainer_cli.tasks.metrics.metric import Scalar

_LOSS = Scalar("loss", "loss")
#: A loss is large beyond one point of a metric such as accuracy, beyond this share of an error such as MAE, or,
#: without metrics, beyond this output error.
_LARGE_DROP, _LARGE_RELATIVE_RISE, _LARGE_OUTPUT_ERROR = 0.01, 0.03, 0.1


class MetricChange(NamedTuple):
    #: Empty if the model has one head.
    head: str
    scalar: Scalar
    before: float
    after: float

    @property
    def is_decisive(self) -> bool:
        return bool(self.scalar.goal) and not self.scalar.is_secondary

    @property
    def gain(self) -> float:
        """Positive if the metric became better."""
        return self.after - self.before if self.scalar.goal == "max" else self.before - self.after


class Evaluation(NamedTuple):
    metrics: Metrics
    #: By head: the numbers in its metrics, with their titles and goals.
    scalars: Mapping[str, Sequence[Scalar]]

    @staticmethod
    def create(metrics: Metrics, collection: MetricCollection) -> Evaluation:
        items = collection.metrics.items()
        return Evaluation(metrics, {head: [s for each in own for s in each.scalars] for head, own in items})

    def compare_with(self, baseline: Evaluation) -> Iterator[MetricChange]:
        for head, scalars in self.scalars.items():
            label = head if self.metrics.heads else ""
            for scalar in (_LOSS, *scalars):
                before, after = (
                    each.metrics.get_value(f"{label}:{scalar.name}") for each in (baseline, self)
                )
                if before is not None and after is not None:
                    yield MetricChange(label, scalar, before, after)

    def is_better_than(self, baseline: Evaluation) -> bool:
        """No metric may be worse. The loss decides if all are equal."""
        gains = [change.gain for change in self.compare_with(baseline) if change.is_decisive]
        return all(gain >= 0 for gain in gains) and (any(gains) or self.metrics.loss < baseline.metrics.loss)


@dataclass(frozen=True)
class QuantizeResult:
    model: Path
    weights: Path
    #: Of all weights in float32, and of the file `weights`.
    float32_bytes: int
    int8_bytes: int
    calibration_samples: int
    #: The set of the metrics: test, else valid, else train. They are None if the model has no loss.
    split_name: str
    float32: Evaluation | None
    int8: Evaluation | None
    #: After calibration, as `LayerError.output_error` with all layers in int8, and with each alone.
    output_error: float
    layer_errors: Sequence[LayerError]
    #: The layers to keep in float32 to remove the largest of those errors.
    sensitive_layers: Sequence[str]
    #: The layers that compute in float32, each with the reason.
    float_layers: Mapping[str, str]
    #: Whether quantization-aware training gave the weights. None if there was none.
    is_trained: bool | None
    peak_rss_bytes: int

    @property
    def changes(self) -> list[MetricChange]:
        return list(self.int8.compare_with(self.float32)) if self.int8 and self.float32 else []

    @property
    def has_large_loss(self) -> bool:
        """On a small set, a drop that one sample could cause does not count."""
        ranked = [change for change in self.changes if change.is_decisive]
        if not (ranked and self.int8):
            return self.output_error > _LARGE_OUTPUT_ERROR
        max_drop = max(_LARGE_DROP, 1.5 / self.int8.metrics.samples)
        return any(
            -change.gain > (max_drop if change.scalar.goal == "max" else _LARGE_RELATIVE_RISE * change.before)
            for change in ranked
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "model": str(self.model),
            "weights": str(self.weights),
            "float32_bytes": self.float32_bytes,
            "int8_bytes": self.int8_bytes,
            "calibration_samples": self.calibration_samples,
            "split": self.split_name,
            "float32": self.float32 and self.float32.metrics.to_json(),
            "int8": self.int8 and self.int8.metrics.to_json(),
            "large_loss": self.has_large_loss,
            "output_error": self.output_error,
            "layer_errors": [vars(each) for each in self.layer_errors],
            "float_layers": dict(self.float_layers),
            "trained": self.is_trained,
            "peak_rss_bytes": self.peak_rss_bytes,
        }
