"""Writing a text embedding model as a directory that sentence-transformers loads, with its adapters merged."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nntrainer_cli.data.tokenizer import TOKENIZER_FILES, read_bytes, read_json
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.atomic import atomic_write, remove_file, transaction, write_file
from nntrainer_cli.formats.safetensors import write_safetensors
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.interchange.export import ExportRequest, ExportResult
from nntrainer_cli.interchange.huggingface.directory import read_config
from nntrainer_cli.interchange.huggingface.family import PREPROCESSING, Config, any_family_of
from nntrainer_cli.interchange.huggingface.merging import MergedWeights, compare_layers
from nntrainer_cli.interchange.huggingface.sentence_modules import create_module_files
from nntrainer_cli.interchange.huggingface.sentences import restore_tables
from nntrainer_cli.interchange.ir.result import compile_sections
from nntrainer_cli.interchange.ir.tensors import ExternalTensor
from nntrainer_cli.jobs.persistence.previous import retire_weights
from nntrainer_cli.ops.tensor import Array

_WEIGHTS = "model.safetensors"
#: Without these layers, the first segment's vector is part of the positions' vectors.
_SEGMENT_LAYERS = ("embeddings.token_type_embeddings", "embeddings.sum")


def _get_source(graph: NetworkGraph, node: LayerNode, index: int = 0) -> LayerNode:
    """Return the layer that computes an input of `node`."""
    source = graph.by_name[node.inputs[index].name]
    return _get_source(graph, source) if source.type in ("multiout", "select_text") else source


def _describe_pooling(
    graph: NetworkGraph, max_length: int, lowercases: bool
) -> tuple[dict[str, Any], list[LayerNode]]:
    """Return the files of the modules that follow the encoder, and the `token_pooling` layers among them."""
    node, truncate_dim = graph.outputs[0], None
    if node.layer.compares_inputs and _get_source(graph, node, 1) is (source := _get_source(graph, node)):
        node = source
    if node.type == "slice" and getattr(node.layer, "start_index", 0) == 1:
        node, truncate_dim = _get_source(graph, node), node.output_dims[0].width
    if normalizes := node.type == "preprocess_l2norm":
        node = _get_source(graph, node)
    poolings = (
        [_get_source(graph, node, n) for n in range(len(node.inputs))] if node.type == "concat" else [node]
    )
    modes = [
        getattr(each.layer, "pooling", "none") if each.layer.pools_tokens else "none" for each in poolings
    ]
    if "none" in modes or len(graph.outputs) > 1:
        raise InputError(
            f"--format hf is for language models and text embedding models, such as those of 'init --task similarity'; "
            f"sentence-transformers has no module for [{node.origin or node.name}]. Export an .onnx file"
        )
    width = poolings[0].output_dims[0].width
    return create_module_files(modes, width, normalizes, max_length, lowercases, truncate_dim), poolings


def _match_layers(graph: NetworkGraph, config: Config, poolings: list[LayerNode]) -> dict[str, str]:
    """Return the checkpoint's name of each layer of the encoder. Raises InputError unless `config` describes them."""
    sections = any_family_of(config).describe(config)
    del sections[PREPROCESSING]
    sections["Model"] = {"max_length": 2}
    described = compile_sections(sections, config.origin).graph
    assert graph.text_stream and described.text_stream
    names = {node.name: name for each in graph.pretrained for name, node in each.nodes.items()}

    def list_layers(own: NetworkGraph, members: frozenset[str]) -> dict[str, LayerNode]:
        written = (
            node
            for node in own.nodes
            if node.name in members and not (node.origin or node.layer.pools_tokens)
        )
        return {
            name: node for node in written if (name := names.get(node.name, node.name)) not in _SEGMENT_LAYERS
        }

    ours, theirs = (
        list_layers(graph, graph.text_stream.members),
        list_layers(described, described.text_stream.members),
    )
    changes = [f"the layer [{name}]" for name in sorted(ours.keys() ^ theirs.keys())] or [
        f"the {key} of [{name}]"
        for name in ours
        if (key := compare_layers(ours[name], theirs[name], ("input_layers", "shared_from")))
    ]
    last = list(ours.values())[-1]
    changes += [f"the input of [{each.name}]" for each in poolings if _get_source(graph, each) is not last]
    if changes:
        raise InputError(f"{changes[0]} is not as in {config.origin}, which other programs go by")
    return names


def _name_tensors(model: MergedWeights, names: Mapping[str, str]) -> dict[str, ExternalTensor]:
    """Return the tensors under Transformers' names, which are the layers' but for their case."""
    tensors = {}
    for name, (weight, tensor) in model.tensors().items():
        module = names.get(weight.owner, weight.owner).replace(".layernorm", ".LayerNorm")
        tensors[f"{module}.{name.rpartition('.')[2]}"] = tensor
    return tensors


def _read_base_config(directory: Path) -> Config:
    """Return the imported model's config, as that of its encoder without any head."""
    if not (directory / "config.json").exists():
        raise InputError(
            f"{directory}: has no config.json; --format hf needs an encoder that was imported from Hugging Face. "
            "Export an .onnx file"
        )
    config = read_config(directory)
    classes = [re.sub(r"For[A-Z].*", "Model", str(name)) for name in config.get("architectures", list, [])]
    values = {key: value for key, value in config.values.items() if key != "torch_dtype"}
    return Config(values | {"architectures": classes, "dtype": "float32"}, config.origin, directory)


def _prepends_lowercase(directory: Path) -> bool:
    """Whether the import applied `do_lower_case` of sentence-transformers, which Transformers would undo."""
    normalizer = read_json(directory / "tokenizer.json").get("normalizer") or {}
    return any(step.get("type") == "Lowercase" for step in normalizer.get("normalizers", [normalizer]))


def export_sentence_encoder(request: ExportRequest, quantize: str | None = None) -> ExportResult:
    request, signature = request.resolve_weights(), request.model.signature
    if quantize not in (None, "FP32") or not (sentences := signature.sentences):
        raise InputError("--format hf writes an encoder in float32, and needs 'tokenizer' in [Model]")
    graph, directory = request.model.graph, sentences.tokenizer
    length = signature.inputs[sentences.input].width
    documents, poolings = _describe_pooling(graph, length, _prepends_lowercase(directory))
    config = _read_base_config(directory)
    names = _match_layers(graph, config, poolings)
    files = {name: read_bytes(directory / name) for name in TOKENIZER_FILES if (directory / name).exists()}
    documents["config.json"] = config.values
    files |= {name: json.dumps(document, indent=2).encode() for name, document in documents.items()}
    targets = [request.output / name for name in dict.fromkeys((_WEIGHTS, *files, *TOKENIZER_FILES))]
    request.reserve_targets(targets, with_subdirectories=True)
    tensors = _name_tensors(MergedWeights(request), names)
    restore_tables(config, tensors)

    def read_chunks(name: str) -> Iterable[Array]:
        return (np.asarray(chunk, np.float32) for chunk in tensors[name].chunks())

    with transaction():
        with atomic_write(targets[0]) as file:
            entries = {name: (tensor.shape, "F32") for name, tensor in tensors.items()}
            write_safetensors(file, entries, read_chunks, "format", "pt")
        for name, content in files.items():
            write_file(request.output / name, content)
        retire_weights(targets[0])
        for path in targets[1:]:  # those of an earlier export that this one did not write
            remove_file(path)
    return ExportResult(sum(path.stat().st_size for path in targets if path.exists()))
