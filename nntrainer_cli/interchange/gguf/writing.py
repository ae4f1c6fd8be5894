"""Writing a GGUF file that llama.cpp runs, with the adapters merged into the weights."""

import re
from functools import partial
from typing import Any

from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.formats.atomic import atomic_write
from nntrainer_cli.interchange.gguf.architecture import list_attention_layers, load_architecture
from nntrainer_cli.interchange.gguf.file import STORAGES
from nntrainer_cli.interchange.gguf.reading import convert_metadata
from nntrainer_cli.interchange.gguf.rope import DIVISORS
from nntrainer_cli.interchange.gguf.sampling import encode_sampling
from nntrainer_cli.interchange.gguf.tokenizer_writing import encode_tokenizer
from nntrainer_cli.interchange.huggingface.family import Config, Tensors
from nntrainer_cli.interchange.huggingface.merging import Outgoing, difference, export_language_model
from nntrainer_cli.interchange.huggingface.tensors import storage_for
from nntrainer_cli.quantization.mixtures import select_storages
from nntrainer_cli.quantization.types import MIXTURES

#: llama.cpp keeps these in float32: the table of positions, routers, and the filters of convolutions.
_FLOAT32_MATRICES = r"^position_embd|\.(ffn_gate_inp|ssm_conv1d|shortconv\.conv)\."


def _convert_model(model: Outgoing) -> tuple[dict[str, Any], Tensors]:
    """Return the metadata of the architecture, and the tensors. Reject what llama.cpp would compute differently."""
    architecture, path = load_architecture(model.family.gguf), model.request.output
    tensors = {architecture.get_tensor_name(name): tensor for name, (_, tensor) in model.tensors().items()}
    architecture.export_tensors(model.config, tensors)
    own = architecture.write_metadata(model.config, model.graph, tensors)
    # The divisors are computed from these keys, which need not be recoverable from them.
    has_divisors = DIVISORS in tensors and DIVISORS in architecture.rope_tensors
    ignored_keys = ["rope_factor", "rope_bands", "rope_divisors"] if has_divisors else []
    if architecture.ignores_windows:
        ignored_keys.append("window")
        window = min(layer.window or own["context_length"] for layer in list_attention_layers(model.graph))
        if window < own["context_length"]:
            warn(
                f"llama.cpp's {architecture.name} has no sliding window, so its context is limited to {window} tokens"
            )
            own["context_length"] = window
    metadata = {
        "general.architecture": architecture.name,
        "general.quantization_version": 2,
        **{f"{architecture.name}.{key}": value for key, value in own.items() if value is not None},
    }
    stored_config = convert_metadata(architecture, metadata, dict(tensors), str(path))
    if lost := difference(model.graph, stored_config, ignored_keys):
        raise InputError(f"{model.model.file.path}: llama.cpp's {architecture.name} has no way to say {lost}")
    return metadata, tensors


def _write_model(model: Outgoing, quantize: str | None = None) -> str:
    """By default a matrix keeps its type. One that was tuned gets FP16, unless the model was all float32."""
    path = model.request.output
    if quantize not in (None, *(choices := [*STORAGES.values(), *MIXTURES])):
        raise InputError(f"GGUF has no {quantize}; expected one of {', '.join(choices)}")
    # Parsing the tokenizer sets the peak memory, so it comes before the import of the `gguf` library.
    tokenizer_metadata = encode_tokenizer(model.tokenizer, model.vocabulary_size, path.stem)
    family, tuned = model.family, "FP32" if model.model.settings.model_tensor_type[0] == "FP32" else "FP16"
    metadata, tensors = _convert_model(model)
    metadata |= tokenizer_metadata
    generation = Config(model.tokenizer.generation, str(model.tokenizer.directory / "generation_config.json"))
    metadata |= encode_sampling(generation, metadata[f"{family.gguf}.context_length"])
    mixture = MIXTURES.get(quantize or "")
    if mixture:
        metadata["general.file_type"] = mixture.file_type
    matrices = [
        name for name in tensors if len(tensors[name].shape) > 1 and not re.search(_FLOAT32_MATRICES, name)
    ]
    requested = select_storages(quantize, matrices, model.config.values) if quantize else {}
    entries = {}
    for name, tensor in tensors.items():
        own = tensor.storage if tensor.storage != "FP32" and tensor.storage in STORAGES.values() else tuned
        stored_as = (
            storage_for(requested.get(name, own), tensor.shape[-1], tuned) if name in matrices else "FP32"
        )
        entries[name] = tensor.shape, stored_as
    from nntrainer_cli.interchange.gguf.writer import write_gguf

    with atomic_write(path) as file:
        write_gguf(file, metadata, entries, lambda name: tensors[name].chunks())
    return model.cost_of_rounding(mixture.storage if mixture else quantize)


export_gguf = partial(export_language_model, _write_model, ())
