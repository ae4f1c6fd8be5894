"""The end of an ONNX or TFLite import: compiling, verifying and saving the converted graph."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from nntrainer_cli.compiler.model import compile_model
from nntrainer_cli.config.model_file import ModelFile
from nntrainer_cli.errors import InputError, InternalError, warn
from nntrainer_cli.formats.sources import WeightSource, array_source
from nntrainer_cli.graph.int8 import mark_int8_weights
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.ir.converted import Converted
from nntrainer_cli.interchange.ir.int8 import create_weight_source, is_int8_bias, warn_of_inexact_operators
from nntrainer_cli.interchange.ir.node import ROUNDING
from nntrainer_cli.interchange.ir.result import Described, ImportResult, compile_sections, save_imported
from nntrainer_cli.interchange.ir.shortening import with_repeats, without_default_inputs
from nntrainer_cli.interchange.ir.tensors import ExternalTensor
from nntrainer_cli.interchange.ir.verify import Peer, compare
from nntrainer_cli.ops.tensor import Array

_INT8_NOTE = "It computes in float32. With 'compute_type = INT8' in [Model], it computes in integers, as the file does."
_MAX_NAMED_LAYERS = 8


def save_converted(
    converted: Converted,
    source: Path,
    model: Path,
    weights: Path,
    peer: Peer | None,
    required: bool,
    int8_peer: Peer | None = None,
) -> ImportResult:
    """Compare the model with `peer`, if there is one, and write it. With `required`, it must be comparable.

    A model that is exact under `compute_type = INT8` is compared with `int8_peer` instead, where that can run it.
    """
    for name, graph_input in converted.graph_inputs.items():
        if graph_input.layer not in converted.written.names:
            warn(f"{source}: no output depends on the input '{name}', so it is left out")
    int8_file = _compile_exact_int8(converted, source, weights)
    content, file, graph = _compile_converted(converted, source, weights, [_INT8_NOTE] if int8_file else [])
    sources = _collect_weights(converted, graph, source)
    result = ImportResult(model, weights, 0)
    for runtime, own_file, is_required in ((int8_peer, int8_file, False), (peer, file, required)):
        if runtime and own_file and result.max_difference is None:
            result.max_difference = compare(runtime, source, converted, own_file, sources, is_required)
            if result.max_difference is not None:
                result.peer_name, result.compared_compute_type = runtime.name, own_file.settings.compute_type
    mark_int8_weights(graph)
    makers = {
        name: partial(ExternalTensor, graph.weights[name].shape, each) for name, each in sources.items()
    }
    result.parameters = save_imported(weights, graph, makers, {model: content}, converted.preprocessing)
    return result


def _compile_exact_int8(converted: Converted, source: Path, weights: Path) -> ModelFile | None:
    """Return the model under `compute_type = INT8`, if that gives the external model's codes. Else warn of why not."""
    causes, file = list(converted.inexact_operators), None
    if any(layer.type == ROUNDING for layer in converted.written.names):
        from nntrainer_cli.compiler.int8 import find_float_layers

        file = _compile_converted(converted, source, weights, [], compute_type="INT8").file
        if names := list(find_float_layers(compile_model(file))):
            others = f" and {len(names) - _MAX_NAMED_LAYERS} more" if len(names) > _MAX_NAMED_LAYERS else ""
            causes.append(f"these layers stay in float32: {', '.join(names[:_MAX_NAMED_LAYERS])}{others}")
    warn_of_inexact_operators(causes, source)
    return None if causes else file


def _compile_converted(
    converted: Converted, source: Path, weights: Path, notes: Sequence[str], **settings: str
) -> Described:
    written = converted.written
    settings["save_path"] = weights.name
    layers = (graph_input.layer for graph_input in converted.graph_inputs.values())
    inputs = [written.names[layer] for layer in layers if layer in written.names]
    if len(inputs) > 1:
        settings["input_layers"] = ", ".join(inputs)
    comment = [
        f"Imported from {source.name!r}. 'infer' and 'export' find the weights through save_path.",
        "To train on them, name this file as a backbone, or add a loss and pass them as --weights.",
        *converted.notes,
        *notes,
    ]
    sections = without_default_inputs(with_repeats(written.sections))
    return compile_sections({"Model": settings} | sections, source, "\n".join(comment))


def _collect_weights(converted: Converted, graph: NetworkGraph, source: Path) -> dict[str, WeightSource]:
    if graph.weights.keys() != converted.written.weights.keys():
        raise InternalError(f"the import gave {list(converted.written.weights)} for {list(graph.weights)}")
    sources, scales = {}, converted.written.weight_scales
    for name, array in converted.written.weights.items():
        shape = graph.weights[name].shape
        if math.prod(array.shape) != math.prod(shape):
            raise InputError(f"{source}: '{name}' has shape {array.shape}, but its input needs {shape}")
        with np.errstate(over="ignore", invalid="ignore"):
            values: Array = np.ascontiguousarray(
                array, np.float64 if is_int8_bias(name, scales) else np.float32
            )
        if not np.isfinite(values).all():
            raise InputError(f"{source}: '{name}' holds a NaN or an infinity")
        sources[name] = create_weight_source(name, shape, scales, array_source(values))
    return sources
