"""Writing a directory that Transformers loads, with the adapters merged into the weights."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nntrainer_cli.data.tokenizer import TOKENIZER_FILES, read_bytes
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.atomic import atomic_write, write_file
from nntrainer_cli.formats.encoded_safetensors import encoding_chunks
from nntrainer_cli.formats.safetensors import write_safetensors
from nntrainer_cli.formats.weight_file import Chunks
from nntrainer_cli.interchange.export import ExportRequest, ExportResult
from nntrainer_cli.interchange.huggingface.merging import Outgoing, export_language_model
from nntrainer_cli.interchange.huggingface.multimodal import MULTIMODAL_FIELD
from nntrainer_cli.interchange.huggingface.tensors import is_projection
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.tensor import Array, Shape
from nntrainer_cli.quantization.types import QUANTIZATION_TYPES

MERGED_FILES = ("model.safetensors", *TOKENIZER_FILES)
#: These describe the checkpoint that was imported: the model around it, and code that an export does not have.
_IMPORT_FIELDS = (MULTIMODAL_FIELD, "auto_map")
_TYPES = {"FP32": "float32", "BF16": "bfloat16", "FP16": "float16"}


def write_directory(
    weights: Path, tensors: Mapping[str, tuple[Shape, str]], chunks: Chunks, others: Mapping[str, bytes]
) -> None:
    with atomic_write(weights) as file:
        write_safetensors(file, tensors, chunks, "format", "pt")
    for name, content in others.items():
        write_file(weights.with_name(name), content)


def _write_merged(model: Outgoing, quantize: str | None = None) -> None:
    """By default in the matrices' own type if they have one, and else in float32, which loses nothing."""
    if quantize not in (None, *_TYPES):
        raise InputError(f"Transformers reads {', '.join(_TYPES)}; for {quantize}, export a .gguf file")
    family, merged = model.family, model.tensors()
    tensors = {name: tensor for name, (_, tensor) in merged.items()}
    family.export_tensors(model.config, tensors)
    own = {tensor.storage for tensor in tensors.values() if len(tensor.shape) > 1}
    storage = quantize or (own.pop() if len(own) == 1 and own <= _TYPES.keys() else "FP32")
    transposed = {
        name for name, (w, _) in merged.items() if family.transposed and is_projection(model.graph, w)
    }
    shapes = {name: tensor.shape[:: -1 if name in transposed else 1] for name, tensor in tensors.items()}
    offsets = {name: family.get_norm_offset(w.owner) for name, (w, _) in merged.items() if w.role == "gamma"}

    def chunks(name: str) -> Iterable[Array]:
        tensor = tensors[name]
        if offsets.get(name):
            tensor = tensor.mapped(lambda values: values - offsets[name])
        return (tensor.mapped(np.transpose) if name in transposed else tensor).chunks()

    paths = (model.directory / name for name in TOKENIZER_FILES)
    files = {path.name: read_bytes(path) for path in paths if path.exists()}
    types = {
        key: _TYPES[storage] for key in ("dtype", "torch_dtype") if key in (*model.config.values, "dtype")
    }
    fields = {key: value for key, value in model.config.values.items() if key not in _IMPORT_FIELDS}
    files["config.json"] = json.dumps(fields | types, indent=2).encode()
    encodings = {name: Encoding(storage, shape) for name, shape in shapes.items() if storage != "FP32"}
    entries = {name: (shape, QUANTIZATION_TYPES[storage].safetensors_dtype) for name, shape in shapes.items()}
    write_directory(
        model.request.output / MERGED_FILES[0], entries, encoding_chunks(chunks, encodings), files
    )


def export_merged(request: ExportRequest, **options: Any) -> ExportResult:
    if request.model.graph.text_stream:
        from nntrainer_cli.interchange.huggingface.sentence_export import export_sentence_encoder

        return export_sentence_encoder(request, **options)
    return export_language_model(_write_merged, MERGED_FILES, request, **options)
