"""What the tasks whose outputs are probabilities share: calibration, decision thresholds and the positive class."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.data import Dataset, Preprocessing
from nntrainer_cli.data.preprocessing import CALIBRATION_KEYS
from nntrainer_cli.errors import suggest, warn
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.system import overheads
from nntrainer_cli.tasks.head import Head, LabelSource
from nntrainer_cli.tasks.metrics.accuracy import Accuracy, DecisionAccuracy
from nntrainer_cli.tasks.metrics.classes import get_class_name
from nntrainer_cli.tasks.metrics.metric import Batch, Metric
from nntrainer_cli.tasks.metrics.ranking import Ranking
from nntrainer_cli.tasks.task import Task

if TYPE_CHECKING:
    from nntrainer_cli.tasks.calibration.rule import DecisionRule

_FITTED_KEYS = (*CALIBRATION_KEYS, "class_thresholds")


class Classifier(Task):
    """The loss layer's keys say what to fit, and the weights store the result. It changes no step of training."""

    is_multilabel: ClassVar[bool] = False

    def __init__(
        self, head: Head, preprocessing: Preprocessing, datasets: Sequence[LabelSource] = ()
    ) -> None:
        super().__init__(head, preprocessing, datasets)
        layer, width = self.head.node.layer, self.head.dims.width
        self._calibrates: bool = getattr(layer, "calibrate", False)
        self._threshold: str | float | None = getattr(layer, "decision_threshold", None)
        self._is_softmax = self.head.node.head != "sigmoid" and width > 1
        self._is_binary = not self.is_multilabel and width <= 2
        self.needs_calibration = self._calibrates or isinstance(self._threshold, str)
        self.decision_rule = self._create_rule()

    def get_positive_index(self) -> int:
        """Of two classes. A name gives 1 while no names are known, as when the model is planned."""
        layer = self.head.node.layer
        name, names = getattr(layer, "positive_class", None), self.get_stored_classes()
        if name is None or not self._is_binary or not (names or name in ("0", "1")):
            return 1
        if name not in (*names, "0", "1"):
            raise layer.error("positive_class", f"there is no such class; {suggest(name, names)}")
        return names.index(name) if name in names else int(name)

    def _expand_threshold(self, threshold: float) -> tuple[float, ...]:
        """Return the thresholds of two classes, given that of the positive one."""
        return (1 - threshold, threshold) if self.get_positive_index() else (threshold, 1 - threshold)

    def _create_rule(self) -> DecisionRule | None:
        width, state = self.head.dims.width, self.state
        thresholds = tuple(state.get("class_thresholds", ()))
        if isinstance(self._threshold, float) and (self._is_binary or self.is_multilabel):
            thresholds = (
                self._expand_threshold(self._threshold) if self._is_binary else (self._threshold,) * width
            )
        thresholds = thresholds if len(thresholds) == max(2, width) else ()
        scale, offsets, floor = (state.get(key, ()) for key in CALIBRATION_KEYS)
        is_calibrated = bool(scale and floor and len(offsets) == width)
        if not (thresholds or is_calibrated) or self.head.dims.size > width:
            return None
        from nntrainer_cli.tasks.calibration.rule import DecisionRule
        from nntrainer_cli.tasks.calibration.transform import Calibrate

        calibration = Calibrate(scale, offsets, floor, self._is_softmax) if is_calibrated else None
        positive_index = self.get_positive_index() if self._is_binary else None
        return DecisionRule(calibration, thresholds, positive_index, self.is_multilabel)

    @property
    def _has_parser_memory(self) -> bool:
        """A table's estimate includes parsing and sorting its rows, which end before any metric or fit begins."""
        section = self.head.sections.training_section
        return bool(section and section.covers_duplicate_search)

    def create_ranking(self) -> Ranking:
        return Ranking(
            self.head.dims.width, self.is_multilabel, self.get_positive_index(), self._has_parser_memory
        )

    def create_evaluation_metrics(self, open_training_set: Callable[[], Dataset | None]) -> Sequence[Metric]:
        """The graph's count of correct predictions knows no calibration and no threshold."""
        metrics = self.create_metrics()
        if not (rule := self.decision_rule):
            return metrics
        description: dict[str, Any] = {"class_thresholds": list(rule.thresholds) or None}
        if rule.thresholds and rule.positive_index is not None:
            name = get_class_name(self.get_stored_classes(), rule.positive_index)
            description = {"threshold": rule.thresholds[rule.positive_index], "positive_class": name}
        accuracy = DecisionAccuracy(self.is_multilabel, description)
        return [accuracy if isinstance(each, Accuracy) else each for each in metrics]

    def convert_outputs(self, outputs: Array, first_input: Array) -> Array:
        if self.decision_rule:
            return self.decision_rule.calibrate_outputs(outputs)
        return super().convert_outputs(outputs, first_input)

    def update_preprocessing(self, preprocessing: Preprocessing) -> Preprocessing:
        """What was fitted to the initial weights does not hold for the trained ones."""
        stale = dict.fromkeys(filter(self.state.get, _FITTED_KEYS), ())
        return self.store_state(preprocessing, **stale) if stale else preprocessing

    def check_calibration(self, sample_count: int | None, settings: ModelSettings) -> None:
        if sample_count is None:
            key = "calibrate" if self._calibrates else "decision_threshold"
            warn(self.head.node.layer.about(key, "is not fitted without a [valid_set], or 'valid_split'"))

    def calibrate(
        self, batches: Iterable[Batch], sample_count: int, preprocessing: Preprocessing
    ) -> Preprocessing:
        from nntrainer_cli.tasks.calibration import scaling, thresholds
        from nntrainer_cli.tasks.calibration.samples import ValidationSamples

        width, fitted = self.head.dims.width, Classifier(self.head, preprocessing)
        samples, calibration = ValidationSamples(batches, width, self._is_softmax), None
        fields: dict[str, Any] = {}
        if self._calibrates:
            # The step of the outputs: int8's, float32's near 1, or for a softmax nearly none.
            resolution = 2**-8 if self.head.node.quantization else 2**-72 if self._is_softmax else 2**-24
            calibration = scaling.fit_calibration(samples, resolution / (2 * len(samples.class_counts)))
            values = calibration.scale, calibration.offsets, calibration.floor
            fields |= zip(CALIBRATION_KEYS, values, strict=True)
        if isinstance(objective := self._threshold, str):
            if fitted.state.get("multi_label"):
                found = tuple(thresholds.fit_binary_thresholds(samples, calibration, objective, 1).tolist())
            elif width == 1 or (width == 2 and self._is_softmax):
                index = fitted.get_positive_index()
                found = fitted._expand_threshold(
                    thresholds.fit_binary_thresholds(samples, calibration, objective, index).item()
                )
            else:
                found = (
                    tuple(thresholds.fit_class_thresholds(samples, calibration, objective).tolist())
                    if self._is_softmax
                    else ()
                )
            fields["class_thresholds"] = found
        return self.store_state(preprocessing, **fields)

    def estimate_memory(self, batch_size: int) -> int:
        """A batch is calibrated in float64, and each label has a histogram of candidate thresholds."""
        if not (self._calibrates or self._threshold):
            return 0
        bytes_per_output = 48 * batch_size + (1024 if self._is_softmax else 32768)
        fit_bytes = 0 if self._has_parser_memory else overheads.CALIBRATION_BYTES
        return fit_bytes + bytes_per_output * self.head.dims.width
