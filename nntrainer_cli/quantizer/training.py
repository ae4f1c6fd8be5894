"""Quantization-aware training: the ordinary training job, on a model that rounds its tensors and weights in float32."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from nntrainer_cli.formats.atomic import report_write_errors
from nntrainer_cli.formats.safetensors import open_safetensors, write_safetensors
from nntrainer_cli.formats.weights import RECORD_KEY
from nntrainer_cli.jobs.train import Sets, TrainRequest, train
from nntrainer_cli.ops.int8 import Quantization
from nntrainer_cli.quantizer.editable import EditableModel
from nntrainer_cli.quantizer.lazy_weights import LazyWeight
from nntrainer_cli.quantizer.markers import MarkedModel, Marker
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.training.loop import Checkpointer, Observer

#: Adam moves a weight by about its rate in each update, which is a fraction of the typical distance between codes.
_DEFAULT_LEARNING_RATE = 2e-4
_UNUSED_SETTINGS = (
    "cache_features",
    "checkpoint_steps",
    "early_stopping_patience",
    "early_stopping_min_delta",
    "early_stopping_start",
)


def create_trainable_model(
    marked: MarkedModel, quantizations: Mapping[Marker, Quantization], learning_rate: float | None
) -> EditableModel:
    """The int8 matrices train, also those of a frozen backbone. The scales of the tensors stay as calibrated."""
    model = marked.apply(quantizations, "FAKE_INT8").without_settings(*_UNUSED_SETTINGS)
    model = model.freeze_layers(
        [name for name, each in model.layers.items() if each.type == "batch_normalization"]
    )
    learning_rate = learning_rate or _DEFAULT_LEARNING_RATE
    rates = {"max_learning_rate": repr(learning_rate), "min_learning_rate": repr(learning_rate / 100)}
    training = {"Optimizer": {"type": "adam"}, "LearningRateScheduler": {"type": "linear"} | rates}
    return replace(model, settings=model.settings | training)


class _BestWeights(Checkpointer):
    """Keeps the trainable weights of the best epoch, or without validation of the last, in a scratch file."""

    def __init__(self, run: Run, path: Path) -> None:
        self._run, self._path, self._has_best = run, path, False

    def save(self, best: bool = False, finished: bool = False) -> None:
        if not (best or (finished and not self._has_best)):
            return
        self._has_best = True
        weights = self._run.plan.model.graph.weights
        tensors = {name: (weight.shape, "F32") for name, weight in weights.items() if weight.trainable}
        with report_write_errors(self._path), self._path.open("wb") as file:
            write_safetensors(file, tensors, self._run.weights.read, RECORD_KEY, {})


def train_quantized(
    marked: MarkedModel, run: Run, sets: Sets, epochs: int, observer: Observer, scratch: Path
) -> MarkedModel:
    """Train `run`, and return `marked` with its best weights. They are read from `scratch` whenever they are used."""
    sets = {name: samples for name, samples in sets.items() if name != "test"}
    train(run, TrainRequest(epochs), observer, sets, own_checkpointer=_BestWeights(run, scratch))
    file, owners = open_safetensors(scratch)[0], marked.model.get_owners()
    sections = []
    for section in marked.model.layers.values():
        trained = {
            role: LazyWeight(weight.shape, file.source(weight_name))
            for role, weight in section.weights.items()
            if (weight_name := f"{owners[section.scope]}:{role}") in file.tensors
        }
        sections.append(replace(section, weights=section.weights | trained))
    return replace(marked, model=marked.model.with_layers(sections))
