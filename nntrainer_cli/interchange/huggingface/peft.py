"""LoRA adapters as PEFT saves them."""

import json
import math
import os
from collections.abc import Collection
from functools import partial
from pathlib import Path

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.data.tokenizer import TOKENIZER_FILES, checksum_of, read_bytes, read_json
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.weights import stored_preprocessing
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.files import check_targets
from nntrainer_cli.interchange.huggingface import peft_experts
from nntrainer_cli.interchange.huggingface.directory import open_tensors, read_config
from nntrainer_cli.interchange.huggingface.exporting import write_directory
from nntrainer_cli.interchange.huggingface.family import COMMIT_FIELD, Config
from nntrainer_cli.interchange.huggingface.merging import Outgoing, export_language_model
from nntrainer_cli.interchange.huggingface.multimodal import (
    get_nested_name,
    has_nested_names,
    select_text_tensors,
)
from nntrainer_cli.interchange.huggingface.tokenizer_config import (
    list_tokenizer_changes,
    read_tokenizer_files,
)
from nntrainer_cli.interchange.ini_text import ini_bytes
from nntrainer_cli.interchange.ir.result import (
    ImportResult,
    compile_sections,
    model_and_weights,
    save_imported,
)
from nntrainer_cli.interchange.ir.tensors import ExternalTensor
from nntrainer_cli.jobs.persistence.weights import trained_weights

ADAPTER_FILES = WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
_TOKENIZER_NAMES = tuple(name for name in TOKENIZER_FILES if name != "config.json")
_PREFIX = "base_model.model."
#: These say how an adapter was made. Which layers have one shows in its tensors.
_HISTORY = """
    base_model_name_or_path revision peft_version auto_mapping inference_mode task_type lora_dropout fan_in_fan_out
    target_modules exclude_modules layers_to_transform layers_pattern megatron_core qalora_group_size
    target_parameters
"""


def _tensor_name(layer: str, factor: str) -> str:
    return f"{_PREFIX}{layer}.lora_{factor}.weight"


def _targets(graph: NetworkGraph, layers: Collection[str]) -> list[str]:
    """The names' last parts, if those match no other layer."""
    suffixes = dict.fromkeys(name.rpartition(".")[2] for name in layers)
    matched = {name for name in graph.by_name if name.rpartition(".")[2] in suffixes}
    return list(suffixes if matched == set(layers) else layers)


def _write_adapter(model: Outgoing) -> None:
    directory, weights = model.request.output, model.request.weights
    changed = trained_weights(model.model, weights).sources if weights else {}
    if not model.adapted:
        raise InputError(
            f"{model.model.file.path}: the model has no adapter; set 'lora_rank', or use --format hf"
        )
    if others := [name for name in changed if not model.graph.weights[name].is_adapter]:
        raise InputError(f"'{others[0]}' was trained too, which an adapter cannot hold; use --format hf")
    ranks = {name: layer.lora_rank for name, layer in model.adapted.items()}
    alphas = {name: layer.lora_alpha or layer.lora_rank for name, layer in model.adapted.items()}
    rank, alpha = next(iter(ranks.values())), next(iter(alphas.values()))
    parameters = {layer: peft_experts.get_parameter_name(model.graph, layer) for layer in model.adapted}
    modules = [layer for layer, name in parameters.items() if not name]
    # In a multimodal model, the last part of a name would match the modules of its other encoders too.
    is_nested = has_nested_names(model.config)
    rename = get_nested_name if is_nested else str
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.config.values.get("_name_or_path"),
        "revision": model.config.values.get(COMMIT_FIELD),
        "target_modules": list(map(rename, modules)) if is_nested else _targets(model.graph, modules),
        "target_parameters": [rename(name) for name in parameters.values() if name] or None,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": peft_experts.build_pattern({rename(name): own for name, own in ranks.items()}, rank),
        "alpha_pattern": peft_experts.build_pattern(
            {rename(name): own for name, own in alphas.items()}, alpha
        ),
        "fan_in_fan_out": model.family.transposed,
    }
    arrays = {
        _tensor_name(rename(peft_experts.get_module_name(layer, model.adapted)), factor): array
        for layer in model.adapted
        for factor, array in zip("AB", model.factors(layer), strict=True)
    }
    entries = {name: (array.shape, "F32") for name, array in arrays.items()}
    files = {CONFIG: json.dumps(config, indent=2).encode()}
    base_weights = model.model.settings.weights
    if base_weights and not model.directory.samefile(base_weights.parent):  # It has another chat template.
        paths = (model.directory / name for name in _TOKENIZER_NAMES)
        files |= {path.name: read_bytes(path) for path in paths if path.exists()}
    write_directory(directory / WEIGHTS, entries, lambda name: [arrays[name]], files)


export_adapter = partial(export_language_model, _write_adapter, (*ADAPTER_FILES, *_TOKENIZER_NAMES))


def _read_ranks_and_alphas(config: Config) -> list[tuple[int, float]]:
    """Return those of all layers but the experts' gate_up_proj, and those of that."""
    config.get_choice("peft_type", ["LORA"], cause="only LORA is supported")
    config.get_choice("bias", ["none"], "none", "trained biases are not supported")
    if config.values.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        raise config.error(
            "init_lora_weights", "this method changes the base model too, which is not supported"
        )
    rank, alpha = config.get("r", int, 8), config.get("lora_alpha", float, 8)
    gate_up_rank, gate_up_alpha = peft_experts.read_gate_up_patterns(config)
    pairs = [(rank, alpha), (gate_up_rank or rank, gate_up_alpha or alpha)]
    if config.get("use_rslora", bool, False):
        pairs = [(own_rank, own_alpha * math.sqrt(own_rank)) for own_rank, own_alpha in pairs]
    config.skip("init_lora_weights", *_HISTORY.split())
    config.finish()
    return pairs


def _check_layer_selection(config: Config, graph: NetworkGraph, layers: Collection[str]) -> None:
    """Reject tensors that PEFT would ignore. Regular expressions from the file are not evaluated."""
    targets = config.values.get("target_modules")
    exclusions = config.values.get("exclude_modules")
    block_indices = config.values.get("layers_to_transform")
    block_indices = [block_indices] if isinstance(block_indices, int) else block_indices

    def matches_any(layer: str, suffixes: list[object]) -> bool:
        names = layer, get_nested_name(layer)
        return any(f".{name}".endswith(f".{suffix}") for name in names for suffix in suffixes)

    for layer in layers:
        cause = f"excludes {layer}, for which {WEIGHTS} has tensors"
        if peft_experts.get_parameter_name(graph, layer):
            continue  # PEFT derives these targets from both `target_parameters` and `target_modules`
        if isinstance(exclusions, list) and matches_any(layer, exclusions):
            raise config.error("exclude_modules", cause)
        if not isinstance(targets, list) or layer in targets or get_nested_name(layer) in targets:
            continue
        if not matches_any(layer, targets):
            raise config.error("target_modules", cause)
        block_index = next((int(part) for part in layer.split(".") if part.isdecimal()), None)
        if isinstance(block_indices, list) and block_indices and block_index not in block_indices:
            raise config.error("layers_to_transform", cause)


def _read_own_tokenizer(directory: Path, base: CompiledModel) -> dict[str, bytes]:
    """Return the adapter's tokenizer files, completed with the base's, or none if `directory` has none.

    TRL saves the tokenizer, chat template and end token that the adapter was trained with.
    """
    base_directory = base.settings.tokenizer
    if not base_directory or not any((directory / name).exists() for name in _TOKENIZER_NAMES):
        return {}
    return read_tokenizer_files(directory, read_config(base_directory), base_directory)


def import_adapter(directory: Path, target: Path, force: bool, base: CompiledModel) -> ImportResult:
    """The result extends the base's model file, and its weight file holds the adapter alone."""
    config = Config(read_json(directory / CONFIG), str(directory / CONFIG))
    (rank, alpha), gate_up_settings = _read_ranks_and_alphas(config)
    model, weights = model_and_weights(target)
    if not base.settings.weights or base.settings.lora_rank or base.settings.save_best_path:
        raise InputError(
            f"{base.file.path}: expected the model file that 'nntrainer import' made of the base model"
        )
    if weights.suffix.lower() != ".safetensors":
        raise InputError(f"{target}: an adapter goes into a .safetensors file")
    tensors = select_text_tensors(open_tensors([directory / WEIGHTS]), _PREFIX)
    if peft_experts.stack_per_expert_tensors(tensors, str(directory / WEIGHTS)):
        gate_up_settings = 2 * rank, 2 * alpha
    peft_experts.name_tensors_by_layer(base.graph, tensors, _PREFIX)
    layers = [name for name in base.graph.by_name if _tensor_name(name, "A") in tensors]
    if strays := tensors.keys() - {_tensor_name(layer, factor) for layer in layers for factor in "AB"}:
        raise InputError(f"{directory / WEIGHTS}: {base.file.path} has no place for {min(strays)}")
    if not layers:
        raise InputError(f"{directory / WEIGHTS}: holds no tensor")
    _check_layer_selection(config, base.graph, layers)
    tokenizer_files = _read_own_tokenizer(directory, base)
    copies = list_tokenizer_changes(model, tokenizer_files)
    inputs = [directory / name for name in (*ADAPTER_FILES, *tokenizer_files)]
    check_targets([model, weights, *copies], base, inputs, force)
    keys = {
        "lora_rank": str(rank),
        "lora_alpha": str(alpha),
        "lora_targets": ", ".join(_targets(base.graph, layers)),
    }

    if copies:
        keys["tokenizer"] = "."

    overrides = (
        {}
        if gate_up_settings == (rank, alpha)
        else peft_experts.build_gate_up_override(base.graph, layers, *gate_up_settings)
    )

    def sections(extends: str) -> dict[str, dict[str, str]]:
        return {"Model": {"extends": extends, **keys, "save_path": weights.name}, **overrides}

    graph = compile_sections(sections(str(base.file.path.resolve())), directory).graph

    def tensor(name: str) -> ExternalTensor:
        layer, _, role = name.partition(":")
        expected = _tensor_name(layer, role[-1])
        shape = graph.weights[name].shape[:: 1 if role == "loraA" else -1]
        if expected not in tensors or tensors[expected].shape != shape:
            raise InputError(f"{directory / WEIGHTS}: the model needs a tensor '{expected}' of shape {shape}")
        if role == "loraA":
            return tensors[expected]
        matrix_count = vars(graph.by_name[layer].layer).get("matrix_count", 1)
        stack = tensors[expected].whole().reshape(shape[0], -1, matrix_count)
        return ExternalTensor.of(stack.T.reshape(shape[::-1]))

    makers = {name: partial(tensor, name) for name, weight in graph.weights.items() if weight.is_adapter}
    extends = os.path.relpath(base.file.path.resolve(), model.resolve().parent)
    files = {model: ini_bytes(sections(extends), f"The adapter of {directory.resolve().name!r}.")}
    stored = Preprocessing.from_record(
        stored_preprocessing(base.settings.weights), str(base.settings.weights)
    )
    if copies:
        stored = stored.update_input("text", {"tokenizer": checksum_of(tokenizer_files["tokenizer.json"])})
    return ImportResult(model, weights, save_imported(weights, graph, makers, copies | files, stored))
