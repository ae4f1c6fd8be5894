"""The compiled model as one model file that stands alone."""

import os
from pathlib import Path

from nntrainer_cli.config.model_file import DATA_SECTIONS, ModelFile
from nntrainer_cli.config.properties import Configurable
from nntrainer_cli.config.section import Entry, Section
from nntrainer_cli.config.values import format_quantization
from nntrainer_cli.data.sections.registry import SECTIONS
from nntrainer_cli.errors import warn
from nntrainer_cli.formats.atomic import write_file
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.interchange.export import ExportRequest, ExportResult
from nntrainer_cli.interchange.ini_text import ini_bytes
from nntrainer_cli.optimizers.rates import RATE_SCHEDULES
from nntrainer_cli.optimizers.rules import OPTIMIZERS
from nntrainer_cli.quantization.mixtures import reject_mixture

#: Keys whose effect is spelt out anew from the node, or by the layers that were generated for them.
_RESOLVED = ("type", "name", "input_layers", "input_shape", "trainable", "shared_from", "flatten")
_QUANTIZATION_KEYS = ("quantization", "preactivation_quantization")


def compiled_sections(file: ModelFile, graph: NetworkGraph, directory: Path) -> dict[str, dict[str, str]]:
    """The sections of a file in `directory` that has the same nodes in the same order, and so the same `.bin`.

    Values keep the text that they were written in, so no digit is lost.
    """
    settings = file.settings
    model = rebase_entries(settings.section.without("freeze", "unfreeze"), type(settings), directory)
    if settings.input_layers:
        model["input_layers"] = ", ".join(node.name for node in graph.inputs)
    if settings.label_layers:
        model["label_layers"] = ", ".join(node.name for node in graph.labels)
    sections = {"Model": model}
    if file.optimizer:
        optimizer = OPTIMIZERS.find(file.optimizer.text("type", "adam"))
        sections["Optimizer"] = {"type": "adam"} | rebase_entries(file.optimizer, optimizer, directory)
    if file.scheduler:
        schedule = RATE_SCHEDULES.find(file.scheduler.text("type"))
        sections["LearningRateScheduler"] = rebase_entries(file.scheduler, schedule, directory)
    for name, split_name in DATA_SECTIONS.items():
        if section := file.data.get(split_name):
            sections[name] = rebase_entries(
                section, SECTIONS.find(section.text("type")), directory, is_data=True
            )
    return sections | {node.name: _layer(node, directory) for node in graph.written}


def _layer(node: LayerNode, directory: Path) -> dict[str, str]:
    layer = node.layer
    entries = {"type": node.type}
    if node.inputs:
        entries["input_layers"] = ", ".join(map(str, node.inputs))
    if node.model_input_dims:
        entries["input_shape"] = str(node.model_input_dims)
    resolved = _RESOLVED if layer.owns_activation else (*_RESOLVED, "activation")
    entries |= rebase_entries(layer.section.without(*resolved, *_QUANTIZATION_KEYS), type(layer), directory)
    # A clamp that becomes a section of its own has the scale of the layer before it.
    is_clamped = layer.activation in ("relu", "relu6")
    if quantization := node.quantization or (layer.quantization if is_clamped else None):
        entries["quantization"] = format_quantization(*quantization)
    if not layer.trainable:
        entries["trainable"] = "false"
    if node.scope != node.name:
        entries["shared_from"] = node.scope
    return entries


def rebase_entries(
    section: Section, reader: type[Configurable] | None, directory: Path, is_data: bool = False
) -> dict[str, str]:
    """Return the texts of `section`, with those that `reader` declares as paths relative to `directory`."""
    paths = {
        name
        for key, declared in (reader.properties() if reader else {}).items()
        if declared.type.description == "path"
        for name in (key, *declared.aliases)
    }
    return {
        key: _path_from(directory, entry, is_data) if key in paths else entry.text
        for key, entry in section.entries.items()
    }


def _path_from(directory: Path, entry: Entry, is_data: bool) -> str:
    typed, file = Path(os.path.expanduser(entry.text)), entry.location.file
    if typed.is_absolute():
        return entry.text
    target = file.resolve().parent / typed
    if is_data and not os.path.exists(target) and os.path.exists(typed):
        target = typed
    # The operating system follows links before it goes up, so `..` has to start from real places.
    return os.path.relpath(Path(os.path.realpath(target.parent), target.name), os.path.realpath(directory))


def export_model_file(request: ExportRequest, quantize: str | None = None) -> ExportResult:
    """`quantize` replaces the type of the weights in `model_tensor_type`."""
    reject_mixture(quantize)
    model, target, weights = request.model, request.output, request.weights
    request.reserve_targets([target])
    if weights and model.graph.base and not model.settings.weights:
        warn(
            f"{target} holds no weights; export a .safetensors file too, since {weights} lacks the backbone's"
        )
    elif weights and not model.graph.external_weights():
        warn(f"{target} holds no weights; {weights} fits it as it is")
    sections = compiled_sections(model.file, model.graph, target.resolve().parent)
    if quantize:
        sections["Model"]["model_tensor_type"] = f"{quantize}-{model.settings.model_tensor_type[1]}"
    write_file(target, ini_bytes(sections, f"Compiled from {model.file.path.name} by 'nntrainer export'."))
    advice = ""
    if model.graph.external_weights():
        advice = "a .tflite backbone is written out as layers; 'export -o NAME.safetensors' gives the weights that fit"
    elif any(backbone.path != model.file.path for backbone in model.graph.pretrained):
        advice = (
            "the backbones are written out without their weight files: pass the whole model's as --weights"
        )
    return ExportResult(target.stat().st_size, advice)
