"""From a config and its tensors to a model file, its weights and its tokenizer, in one directory."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import accumulate
from pathlib import Path

import numpy as np

from nntrainer_cli.config.repeat import copy_name
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.data.tokenizer import checksum_of
from nntrainer_cli.errors import InputError, suggest, warn
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.files import check_targets
from nntrainer_cli.interchange.huggingface.directory import open_tensors, read_config, weight_paths
from nntrainer_cli.interchange.huggingface.family import (
    COMMIT_FIELD,
    PREPROCESSING,
    Config,
    Encoder,
    Family,
    Sections,
    Tensors,
    any_family_of,
    each_copy,
)
from nntrainer_cli.interchange.huggingface.multimodal import select_text_tensors
from nntrainer_cli.interchange.huggingface.tensors import by_tensor, is_projection, storage_for, whole_shape
from nntrainer_cli.interchange.huggingface.tied_weights import resolve_tied_head
from nntrainer_cli.interchange.huggingface.tokenizer_config import (
    list_tokenizer_changes,
    read_tokenizer_files,
)
from nntrainer_cli.interchange.ir.result import (
    ImportResult,
    Makers,
    compile_sections,
    model_and_weights,
    save_imported,
)
from nntrainer_cli.interchange.ir.tensors import ExternalTensor
from nntrainer_cli.quantization.mixtures import select_storages

#: A model's own limit is often beyond any small machine.
_USUAL_MAX_LENGTH = 1024
#: An encoder's batch has room for about so many.
_BATCH_TOKENS = 2048
#: Of a language model: a second copy of a tied table, and buffers that follow from the config.
_SPARE = ("lm_head.weight", "*.attn.bias", "*.attn.masked_bias", "*.rotary_emb.inv_freq")
#: The types of the layers whose weights `--quantize` leaves as they are.
_UNQUANTIZED_TYPES = ("position_embedding", "weight", "expert_router", "causal_convolution")
_OTHER_ROLES = {"gamma": "weight", "beta": "bias", "lambda1": "weight"}


@dataclass(frozen=True)
class Checkpoint:
    """A model in the terms of Transformers."""

    name: str
    config: Config
    tensors: Mapping[str, ExternalTensor]
    #: The contents of those of TOKENIZER_FILES that it has.
    files: Mapping[str, bytes]
    inputs: list[Path]
    #: For a file of another program, whose tensors are as the layers want them: its name for each.
    renamed: Callable[[str], str] | None = None
    #: The commit of the repository that it was downloaded from.
    commit: str | None = None


def read_directory(directory: Path, name: str) -> Checkpoint:
    config = read_config(directory)
    family = any_family_of(config)
    paths = weight_paths(directory)
    files = read_tokenizer_files(directory, config)
    tensors = open_tensors(paths)
    if isinstance(family, Family):
        config, tensors = resolve_tied_head(family, config, select_text_tensors(tensors))
        family.import_tensors(config, tensors)
    return Checkpoint(name, config, tensors, files, [*paths, *(directory / each for each in files)])


def _copies(checkpoint: Checkpoint, model: Path, needs_tokenizer: bool) -> dict[Path, bytes | None]:
    """The tokenizer's files and the config, beside the model file."""
    name = checkpoint.name
    if "tokenizer.json" not in checkpoint.files:
        cause = f"{name}: has no tokenizer.json; Transformers' save_pretrained writes one"
        if needs_tokenizer:
            raise InputError(cause)
        warn(f"{cause}. Without it, the model takes only token numbers")
        return {}
    origin = name.removeprefix("hf:") if name.startswith("hf:") else os.path.abspath(name)
    values = {key: value for key, value in checkpoint.config.values.items() if key != COMMIT_FIELD}
    values |= {"_name_or_path": origin} | ({COMMIT_FIELD: checkpoint.commit} if checkpoint.commit else {})
    config = json.dumps(values, indent=2).encode()
    return list_tokenizer_changes(model, {**checkpoint.files, "config.json": config})


@dataclass(frozen=True)
class Conversion:
    """What an import writes. No tensor has been read yet."""

    model: Path
    weights: Path
    graph: NetworkGraph
    makers: Makers
    #: The model file and the tokenizer's files. None marks a stale file.
    files: Mapping[Path, bytes | None]
    preprocessing: Preprocessing

    def save(self) -> ImportResult:
        parameter_count = save_imported(self.weights, self.graph, self.makers, self.files, self.preprocessing)
        return ImportResult(self.model, self.weights, parameter_count)


def import_checkpoint(checkpoint: Checkpoint, target: Path, storage: str | None, force: bool) -> ImportResult:
    return convert_checkpoint(checkpoint, target, storage, force).save()


def convert_checkpoint(checkpoint: Checkpoint, target: Path, storage: str | None, force: bool) -> Conversion:
    """`storage` is the type for the matrices; by default each keeps its own."""
    config, (model, weights) = checkpoint.config, model_and_weights(target)
    family = any_family_of(config)
    sections = family.describe(config)
    config.finish()
    if weights.suffix.lower() != ".safetensors":
        raise InputError(f"{target}: the weights of this model go into a .safetensors file")
    stored = Preprocessing.parse_keys(sections.pop(PREPROCESSING, {}), checkpoint.name)
    lengths, comment = sections["Model"], f"Imported from {checkpoint.name!r}"
    if checkpoint.commit:
        comment += f" at commit {checkpoint.commit}"
    copies = _copies(checkpoint, model, isinstance(family, Family)) if lengths else {}
    check_targets([model, weights, *copies], None, checkpoint.inputs, force)
    sections["Model"] = {"weights": weights.name}
    if lengths:
        length = min(_USUAL_MAX_LENGTH, *lengths.values())
        sections["Model"] |= {"tokenizer": "." * bool(copies), "max_length": length}
        comment += f", which was made for a max_length of up to {lengths['max_length']}"
    if copies:
        stored = stored.update_input("text", {"tokenizer": checksum_of(checkpoint.files["tokenizer.json"])})
    if lengths and isinstance(family, Encoder):
        sections["Model"]["batch_size"] = max(1, _BATCH_TOKENS // length)

    makers, types = _match(checkpoint, compile_sections(sections, checkpoint.name).graph, storage)
    _declare(sections, types)
    content, _, graph = compile_sections(sections, checkpoint.name, f"{comment}.")
    return Conversion(model, weights, graph, makers, copies | {model: content}, stored)


def _encoder_tensors(checkpoint: Checkpoint, family: Encoder) -> Tensors:
    """Under the layers' names. Older checkpoints call the weights of a norm gamma and beta."""
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        module, dot, role = name.lower().removeprefix(f"{family.prefix}.").rpartition(".")
        tensors[module + dot + _OTHER_ROLES.get(role, role)] = tensor
    family.adapt(checkpoint.config, tensors)
    return tensors


def _match(
    checkpoint: Checkpoint, graph: NetworkGraph, storage: str | None
) -> tuple[dict[str, Callable[[], ExternalTensor]], dict[str, str]]:
    """What makes each weight, and the storage type of each layer that has a matrix."""
    family = any_family_of(checkpoint.config)
    if isinstance(family, Encoder):
        left, spare, layout = _encoder_tensors(checkpoint, family), family.spare, None
    else:
        left, spare, layout = dict(checkpoint.tensors), _SPARE, None if checkpoint.renamed else family
    makers: dict[str, Callable[[], ExternalTensor]] = {}
    types, widths = {}, {}
    for name, slices in by_tensor(graph).items():
        name = checkpoint.renamed(name) if checkpoint.renamed else name
        tensor = left.pop(name, None)
        if tensor is None and isinstance(family, Family):  # saved without its head
            tensor = left.pop(name.partition(".")[2], None)
        if tensor is None:
            raise InputError(f"{checkpoint.name}: has no tensor '{name}'; {suggest(name, left)}")
        first, shape = slices[0], whole_shape(slices)
        is_transposed = layout is not None and layout.transposed and is_projection(graph, first)
        if tensor.shape != (expected := shape[::-1] if is_transposed else shape):
            raise InputError(
                f"{checkpoint.name}: '{name}' has shape {tensor.shape}, and its config says {expected}"
            )
        if len(shape) > 1:
            types[first.owner], widths[first.owner] = tensor.storage, shape[1]
        offset = layout.get_norm_offset(first.owner) if layout and first.role == "gamma" else 0.0
        for weight, end in zip(slices, accumulate(each.shape[0] for each in slices), strict=True):
            makers[weight.name] = _maker(tensor, range(end - weight.shape[0], end), is_transposed, offset)
    if unused := [name for name in left if not any(fnmatchcase(name, pattern) for pattern in spare)]:
        raise InputError(f"{checkpoint.name}: the model has no place for {', '.join(unused[:20])}")
    if storage:
        quantized = [
            owner
            for owner in types
            if graph.by_name[owner].type not in _UNQUANTIZED_TYPES
            and not owner.endswith("token_type_embeddings")
        ]
        for owner, requested in select_storages(storage, quantized, checkpoint.config.values).items():
            types[owner] = storage_for(requested, widths[owner], types[owner])
    return makers, types


def _maker(
    tensor: ExternalTensor, rows: range, transposed: bool, offset: float
) -> Callable[[], ExternalTensor]:
    if transposed:
        return lambda: tensor.mapped(np.transpose)
    return lambda: tensor.mapped(lambda values: values + offset) if offset else tensor.rows(rows)


def _declare(sections: Sections, types: Mapping[str, str]) -> None:
    """The commonest type goes into [Model], and the others to their layers."""
    usual = max(sorted(set(types.values())), key=list(types.values()).count)
    sections["Model"]["model_tensor_type"] = f"{usual}-FP32"
    block, numbers = "", range(0)
    for name, keys in sections.items():
        if "times" in keys:
            block, numbers = name, range(keys.get("first", 0), keys.get("first", 0) + keys["times"])
        copies = [name] if name in types else [copy_name(block, number, name) for number in numbers]
        own = [types.get(each, usual) for each in copies]
        if set(own) - {usual}:
            keys["weight_dtype"] = each_copy(own)
