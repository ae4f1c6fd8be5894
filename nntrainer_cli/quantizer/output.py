"""The directory that `quantize` writes: the model file, its weights and its tokenizer."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.formats.atomic import get_staged_path, write_file
from nntrainer_cli.formats.sources import WeightSource, source_chunks
from nntrainer_cli.formats.weights import save_weights
from nntrainer_cli.interchange.ini_text import ini_bytes
from nntrainer_cli.jobs.persistence.previous import keep_previous_weights, retire_model, retire_weights
from nntrainer_cli.jobs.persistence.tokenizer import copy_tokenizer, list_tokenizer_copies
from nntrainer_cli.ops.int8 import Quantization
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.quantizer.editable import EditableModel
from nntrainer_cli.quantizer.markers import MarkedModel, Marker
from nntrainer_cli.quantizer.request import find_head_layers

_TRAINING_SETTINGS = (
    "epochs", "monitor", "early_stopping_patience", "early_stopping_min_delta", "early_stopping_start",
    "checkpoint_steps", "cache_features", "clip_grad_by_norm", "online_updates", "micro_batch_statistics",
)  # fmt: skip
_TRAINING_SECTIONS = ("Optimizer", "LearningRateScheduler")


@dataclass(frozen=True)
class OutputDirectory:
    """With a trainable head, `base_weights` has all weights and never changes, and `weights` has only the head's."""

    directory: Path
    has_trainable_head: bool
    #: The directory of the float32 model's tokenizer, which `init --force` may replace, so it is copied.
    tokenizer: Path | None

    @property
    def model(self) -> Path:
        return self.directory / "model.ini"

    @property
    def weights(self) -> Path:
        return self.directory / "model.safetensors"

    @property
    def base_weights(self) -> Path:
        """The file that has all the weights."""
        return self.directory / "base.safetensors" if self.has_trainable_head else self.weights

    @property
    def files(self) -> list[Path]:
        return list(
            dict.fromkeys(
                (
                    self.model,
                    self.weights,
                    self.base_weights,
                    *list_tokenizer_copies(self.tokenizer, self.directory),
                )
            )
        )

    def create_int8_model(
        self, marked: MarkedModel, quantizations: Mapping[Marker, Quantization]
    ) -> EditableModel:
        """Return the model to write, with the keys that say what trains, if anything, and where the weights are."""
        model = marked.apply(quantizations, "INT8")
        model = model.freeze_layers(
            name for name, each in model.layers.items() if "quantization" not in each.keys
        )
        if not self.has_trainable_head:
            settings = {name: keys for name, keys in model.settings.items() if name not in _TRAINING_SECTIONS}
            model = replace(model, settings=settings).without_settings(*_TRAINING_SETTINGS)
            return model.with_settings(save_path=self.weights.name)
        model = replace(
            model, settings=model.settings | {"Optimizer": model.settings.get("Optimizer", {"type": "adam"})}
        )
        model = model.unfreeze_layers(find_head_layers(model))
        return model.with_settings(save_best_path=self.weights.name, save_path="last.safetensors")

    def stage_weights(
        self, model: CompiledModel, sources: Mapping[str, WeightSource], preprocessing: Preprocessing
    ) -> Path:
        """Write all weights in the enclosing transaction, and return where they can be read until it ends."""
        _save_weights(self.base_weights, model, sources, preprocessing)
        return get_staged_path(self.base_weights)

    def stage_model(
        self,
        model: EditableModel,
        sources: Mapping[str, WeightSource],
        preprocessing: Preprocessing,
        origin: Path,
    ) -> None:
        """Write the other files, after `stage_weights`. Weights that were trained in the directory are kept aside."""
        if retire_model(self.model) and self.has_trainable_head and self.base_weights.is_file():
            keep_previous_weights(self.base_weights)  # A trained head is of no use without its base.
        retire_weights(self.weights)
        if self.has_trainable_head:
            compiled = model.with_settings(
                weights=os.path.abspath(get_staged_path(self.base_weights))
            ).compile()
            _save_weights(self.weights, compiled, sources, preprocessing, compiled.graph.weights_in_base())
            model = model.with_settings(weights=self.base_weights.name)
        copy_tokenizer(self.tokenizer, self.directory)
        if self.tokenizer:
            model = model.with_settings(tokenizer=".")
        comment = f"The int8 form of {origin.name!r}, written by 'nntrainer quantize'.\n"
        comment += "With 'quantization = SCALE, ZERO_POINT', a code stands for SCALE * (code - ZERO_POINT)."
        write_file(self.model, ini_bytes(model.to_sections(), comment))


def _save_weights(
    path: Path,
    model: CompiledModel,
    sources: Mapping[str, WeightSource],
    preprocessing: Preprocessing,
    leave_out: Collection[str] = (),
) -> None:
    def read_chunks(name: str) -> Iterable[Array]:
        return source_chunks(sources[name], model.graph.weights[name].size)

    save_weights(path, model.graph, read_chunks, preprocessing.to_record(), leave_out=leave_out)
