"""`--from`: a pretrained model as a frozen backbone under a new head."""

from dataclasses import dataclass, replace
from pathlib import Path

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.config.model_file import read_model_file
from nntrainer_cli.config.values import Dims
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.data.pixel_scale import COMMON_SCALES
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.atomic import get_staged_path
from nntrainer_cli.formats.weights import stored_preprocessing
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.interchange.backbones import compile_with_backbones
from nntrainer_cli.interchange.registry import IMPORTERS, find_importer
from nntrainer_cli.jobs.persistence.weights import default_weights
from nntrainer_cli.scaffold.networks import Output, add_output
from nntrainer_cli.scaffold.request import Request
from nntrainer_cli.scaffold.template import ModelTemplate, Noted, listed
from nntrainer_cli.scaffold.training import add_training

#: By what trains: the first learning rate, about how many updates, and the bounds on the epochs.
_PRESETS = {"head": (0.003, 1500, (8, 30)), "lora": (0.001, 120, (2, 8)), "layers": (0.0002, 150, (2, 8))}
#: More would take more memory, and be no faster.
_TOKENS_AT_ONCE = 1024
_LORA_RANK = 8


def model_file_of(request: Request) -> Path:
    """The model file that `--from` names. A model in another format is imported beside the new one first.

    That import is part of the transaction of `init`, so the result is the path of its staged model file.
    """
    source = Path(request.pretrained or "")
    importer = IMPORTERS.get(find_importer(source) or "")
    is_project = source.is_dir() and (
        (source / "model.ini").exists() or not (source / "config.json").exists()
    )
    if importer and "model" not in importer.options and not is_project:
        staged_path = get_staged_path(request.import_directory / "model.ini")
        if not staged_path.exists():
            importer.load_converter()(source, request.import_directory, request.force)
        return staged_path
    path = source / "model.ini" if source.is_dir() else source
    if path.suffix.lower() != ".ini" or not path.is_file():
        raise InputError(
            f"--from {source}: expected an .onnx or .tflite file, hf:OWNER/NAME, a Hugging Face directory, or the "
            "model file or directory that 'nntrainer import' wrote"
        )
    if path.resolve() == request.model_path.resolve():
        raise InputError(f"--from {source}: the new model would replace it; choose another directory with -o")
    return path


@dataclass(frozen=True)
class Backbone:
    request: Request
    model: CompiledModel
    weights: Path
    #: What the weights record about their input.
    preprocessing: Preprocessing
    #: Whether adapters train unless `--set` says what does.
    prefers_lora: bool = False
    #: Multiplies the usual number of updates.
    update_factor: int = 1

    @staticmethod
    def of(request: Request) -> Backbone | None:
        if not request.pretrained:
            return None
        model = compile_with_backbones(read_model_file(model_file_of(request)))
        try:
            weights = default_weights(model)
        except InputError:
            weights = None
        if weights and model.graph.base:
            raise InputError(
                f"--from {request.pretrained}: {weights} holds only the layers that were tuned; start from the model "
                "that it was tuned from"
            )
        weights = weights or model.settings.weights
        if not weights or len(model.graph.inputs) > 1:
            raise InputError(
                f"--from {request.pretrained}: expected a model with one input, whose 'save_path' holds its "
                "weights, as after 'nntrainer import' or 'nntrainer train'"
            )
        stored = Preprocessing.from_record(stored_preprocessing(weights), str(weights))
        return Backbone(request, model, weights, stored)

    @property
    def input_dims(self) -> Dims:
        return next(iter(self.model.signature.inputs.values()))

    @property
    def tokens(self) -> int:
        """Of a sample, if it is a transformer; else 0."""
        attention = (node for node in self.model.graph.nodes if node.type == "self_attention")
        return max((node.output_dims[0].height for node in attention), default=0)

    @property
    def tuning(self) -> str:
        """What trains beside the new head, as a key of _PRESETS."""
        model, own = self.request.overridden("model"), self.request.overridden("pretrained")
        if "lora_rank" in model:
            return "lora"
        if "unfreeze" in model or own.keys() & {"unfreeze", "trainable"}:
            return "layers"
        return "lora" if self.prefers_lora and "cache_features" not in model else "head"

    def list_tunings(self) -> list[Backbone]:
        """Return this backbone with adapters, which are more accurate, and then frozen, which needs less memory."""
        adapted = replace(self, prefers_lora=bool(self.tokens))
        return [self] if adapted.tuning == self.tuning else [adapted, self]

    def get_pixel_keys(self, prefix: str = "") -> dict[str, object]:
        """Return `mean` and `std`, each after `prefix`, for pixels from 0 to 1.

        The result is empty if the backbone's training or `--set` settles them. Raises InputError if nothing does.
        """
        mean_key, std_key, stored = f"{prefix}mean", f"{prefix}std", self.preprocessing.keys
        if "scale" in stored or self.request.overridden("train_set").keys() & {
            f"{prefix}scale",
            mean_key,
            std_key,
        }:
            return {}
        if not isinstance(stored.get("pixel_scale"), tuple):
            raise InputError(
                f"--from {self.request.pretrained}: the model does not state the scale of its pixels. Add "
                f"--set train_set.{mean_key}=MEAN --set train_set.{std_key}=STD, which apply to pixels from 0 to 1: "
                f"{COMMON_SCALES}"
            )
        mean, std = (listed(f"{value:.9g}" for value in values) for values in stored["pixel_scale"])
        return {mean_key: Noted(mean, "the backbone's, for pixels from 0 to 1"), std_key: std}

    def get_framing_keys(self) -> dict[str, object]:
        """Return the keys that replace the backbone's centre crop, which would hide a subject near an edge."""
        stored, size = self.preprocessing.keys, self.input_dims[1:]
        if stored.get("fit", "stretch") == "stretch" and (stored.get("resize") or size) == size:
            return {}
        if self.request.overridden("train_set").keys() & {"fit", "resize", "crop"}:
            return {}
        return {
            "fit": Noted("stretch", "the whole image, without the backbone's crop"),
            "resize": listed(size),
        }

    def add_training(
        self,
        template: ModelTemplate,
        samples: int,
        batch_size: int,
        divisor: int,
        loss: str,
        sample_tokens: int = 0,
    ) -> None:
        """Pretrained layers that `--set` has train get a lower rate than a head alone, for fewer epochs.

        `divisor` saves memory. It divides the batch or, for a transformer, the part of it that is run at once.
        `sample_tokens` replaces the backbone's own number of tokens in a sample.
        """
        rate, updates, epochs = _PRESETS[self.tuning]
        updates *= self.update_factor
        if (asked := self.request.overridden("model").get("epochs", "")).isdecimal() and int(asked):
            epochs = int(asked), int(asked)
        if not self.tokens:
            add_training(template, samples, max(1, batch_size // divisor), loss, rate, updates, epochs)
            return
        rate = min(rate, _PRESETS["lora"][0])
        part = max(1, round(_TOKENS_AT_ONCE / (sample_tokens or self.tokens)) // divisor)
        add_training(template, samples, batch_size, loss, rate, updates, epochs)
        template.add(
            "Model", micro_batch=Noted(part < batch_size and part, "samples at once, to save memory")
        )
        if self.tuning != "layers":
            remark = f"use {_PRESETS['layers'][0]} with unfrozen blocks"
            template.add("LearningRateScheduler", max_learning_rate=Noted(rate, remark))

    def add_section(self, template: ModelTemplate, last: LayerNode) -> str:
        """Add its layers up to `last`, and the keys that say what trains. Returns the section's name."""
        request, graph, tuning = self.request, self.model.graph, self.tuning
        storage, _ = self.model.settings.model_tensor_type
        name = template.add(
            "pretrained",
            backbone=request.written(self.model.file.path),
            weights=request.written(self.weights),
            keep_apart=Noted(self.model.graph.base is not None, "saved files hold only what trains"),
            output_layer=Noted(
                last.origin or last.name, "leaves out its own head" * (last is not graph.outputs[0])
            ),
            trainable=Noted("false", "'unfreeze = PATTERN' trains some layers too"),
        )
        if tuning == "lora" and not self.tokens:
            raise InputError(
                f"--set model.lora_rank: {request.pretrained} is no transformer; train some of its layers with "
                "--set pretrained.unfreeze=PATTERN"
            )
        if tuning == "lora":
            template.add(
                "Model", lora_rank=Noted(_LORA_RANK, "of the adapters; without them only the head trains")
            )
        caches = tuning == "head" or (tuning == "layers" and not graph.text_stream)
        template.add(
            "Model",
            cache_features=Noted(caches, "the frozen layers run once, not once an epoch"),
            model_tensor_type=f"{storage}-FP32" * (storage != "FP32"),
        )
        others = {
            "head": "the frozen layers",
            "lora": "adapters in the blocks",
            "layers": "partly frozen layers",
        }
        template.decided["model"] = f"a new head on {others[tuning]} of {request.pretrained}"
        return name

    def add_layers(self, template: ModelTemplate) -> str:
        """All its layers up to its own head, if it ends in a dense one. Returns the section that gives a vector."""
        last = self.model.graph.features()
        name = self.add_section(template, last)
        if last.output_dims[0].channel > 1:
            name = template.add("pooled", type="pooling2d", pooling="global_average", flatten=True)
        elif last.output_dims[0].height > 1:
            name = template.add("pooled", type="reduce_mean", axis=2)
        elif last.type == "preprocess_l2norm":
            remark = "a vector of length 1 has values too small for a head to learn from quickly"
            name = template.add(
                "scaled", type=Noted("rms_normalization", remark), epsilon=1e-12, trainable="false"
            )
        return name

    def finish(self, template: ModelTemplate) -> None:
        """The new dense layers train whatever else does, and are in float32 however the backbone is stored."""
        new = [name for name, keys in template.sections.items() if keys.get("type") == "fully_connected"]
        for name in new if "model_tensor_type" in template.sections["Model"] else ():
            template.add(name, weight_dtype="FP32")
        if self.tokens:
            template.add("Model", unfreeze=Noted(listed(new), "trains also with 'lora_rank'"))

    def add_to(self, template: ModelTemplate, output: Output) -> None:
        self.add_layers(template)
        add_output(template, output, weight_initializer="zeros")
        self.finish(template)
