"""A GGUF file in the terms of Transformers, from which it is imported like any checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nntrainer_cli.errors import InputError
from nntrainer_cli.interchange.gguf.architecture import Architecture, list_architectures, load_architecture
from nntrainer_cli.interchange.gguf.file import open_gguf
from nntrainer_cli.interchange.gguf.sampling import decode_sampling
from nntrainer_cli.interchange.gguf.tokenizer_reading import decode_tokenizer
from nntrainer_cli.interchange.huggingface.family import Config, Tensors, family_of
from nntrainer_cli.interchange.huggingface.importing import Checkpoint, import_checkpoint
from nntrainer_cli.interchange.ir.result import ImportResult
from nntrainer_cli.interchange.ir.tensors import ExternalTensor


def _select_architecture(metadata: Config) -> Architecture:
    known = list_architectures()
    cause = f"this architecture is not supported; expected one of {', '.join(known)}"
    name = metadata.get_choice("general.architecture", known, cause=cause)
    if metadata.get("split.count", int, 1) > 1:
        raise metadata.error("split.count", "join the parts first, with llama-gguf-split --merge")
    return load_architecture(name)


def convert_metadata(
    architecture: Architecture, metadata: Mapping[str, Any], tensors: Tensors, origin: str
) -> Config:
    """Return the config of a GGUF file, and remove the `tensors` that stand for its fields."""
    prefix = f"{architecture.name}."
    own = Config({k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}, origin)
    if "token_embd.weight" not in tensors:
        raise InputError(f"{origin}: has no tensor 'token_embd.weight'")
    own.skip("vocab_size")
    if not own.get("attention.causal", bool, True):
        raise own.error("attention.causal", "expected a causal language model")
    fields = {
        "model_type": architecture.model_type,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        **architecture.read_config(own, tensors),
    }
    own.finish()
    return Config({"architectures": [family_of(Config(fields, origin)).architecture], **fields}, origin)


def import_gguf(path: Path, target: Path, force: bool, quantize: str | None = None) -> ImportResult:
    file, metadata = open_gguf(path)
    tensors = {name: ExternalTensor(stored.shape, file.source(name)) for name, stored in file.tensors.items()}
    architecture = _select_architecture(Config(metadata, str(path)))
    config = convert_metadata(architecture, metadata, tensors, str(path))
    architecture.import_tensors(config, tensors)
    sampling = decode_sampling(metadata, str(path), metadata[f"{architecture.name}.context_length"])
    files = decode_tokenizer(metadata, str(path), sampling)
    del metadata  # the heap of its vocabulary is reused for the import of `gguf`
    checkpoint = Checkpoint(str(path), config, tensors, files, [path], architecture.get_tensor_name)
    return import_checkpoint(checkpoint, target, quantize, force)
