"""Loading and saving a model's weights, in the format that the file's name gives."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from nntrainer_cli.errors import InputError, suggest, warn
from nntrainer_cli.formats.atomic import atomic_write
from nntrainer_cli.formats.base import get_base_fingerprint
from nntrainer_cli.formats.encoded_safetensors import encoding_chunks, entries, join_entries
from nntrainer_cli.formats.nntrainer_bin import BIN_TYPES, bin_types, open_bin, write_bin
from nntrainer_cli.formats.safetensors import (
    MAX_HEADER_BYTES,
    header_bytes,
    open_safetensors,
    write_safetensors,
)
from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.formats.weight_file import Chunks, Counters, WeightFile
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.graph.weight import Weight, fits_shape
from nntrainer_cli.graph.weight_types import storage_of
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.tensor import Shape
from nntrainer_cli.quantization.types import RECORDED_TYPES

#: Of the record that goes with the weights: the metadata of a safetensors file, the file beside a `.bin`.
#: The versions differ only in `preprocessing`, which `Preprocessing.from_record` reads in either form.
FORMAT_VERSION = 2
RECORD_KEY = "nntrainer"


def is_safetensors(path: Path) -> bool:
    """Any other name means NNTrainer's format, as it does there."""
    return path.suffix.lower() == ".safetensors"


def side_file(path: Path) -> Path:
    """Where the class names and the preprocessing of a `.bin` are, so that the `.bin` stays NNTrainer's."""
    return path.with_name(f"{path.name}.json")


def weight_files(path: Path) -> list[Path]:
    """The files that weights of this name consist of."""
    return [path] if is_safetensors(path) or not path.name else [path, side_file(path)]


def open_weights(path: Path, nodes: Sequence[LayerNode], shared_position: str) -> WeightFile:
    """`nodes`, finalized and in sorted order, give a `.bin` its meaning."""
    if is_safetensors(path):
        file, metadata = open_safetensors(path)
        record = _read_record(metadata[RECORD_KEY], path) if RECORD_KEY in metadata else {}
        for name, encoding in _encodings(record, path).items():
            join_entries(file, name, encoding)
    else:
        side = side_file(path)
        record = _side_record(path)
        types = {name: encoding.storage for name, encoding in _encodings(record, side).items()}
        file = open_bin(path, nodes, shared_position, types)
        file.text_bytes = os.path.getsize(side) if record else 0
    file.preprocessing, file.base = record.get("preprocessing"), record.get("base")
    file.scales_checksum = record.get("scales_checksum")
    match record:
        case {"epoch": int(epoch), "iteration": int(iteration)} if (
            0 <= min(epoch, iteration) <= max(epoch, iteration) < 2**53
        ):
            file.counters = Counters(epoch, iteration)
    return file


def _side_record(path: Path) -> dict[str, Any]:
    side = side_file(path)
    return (
        _read_record(WeightFile(side).read_bytes(0, MAX_HEADER_BYTES), side) if os.path.exists(side) else {}
    )


def read_stored_record(path: Path) -> dict[str, Any]:
    """Return the record that goes with the weights, for which no model is needed; empty if there is none."""
    if not is_safetensors(path):
        return _side_record(path)
    text = open_safetensors(path)[1].get(RECORD_KEY)
    return _read_record(text, path) if text else {}


def stored_preprocessing(path: Path) -> dict[str, Any] | None:
    return read_stored_record(path).get("preprocessing")


def _read_record(text: str | bytes, where: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: the record of classes and preprocessing is corrupt: {error}") from None
    match record:
        case {"version": int(version)} if version > FORMAT_VERSION:
            raise InputError(f"{where}: written by a later release (format {version}); upgrade nntrainer")
        case {"version": int(), "preprocessing": dict()} if isinstance(record.get("storage", {}), dict):
            return record
    raise InputError(f"{where}: expected a record with 'version' and 'preprocessing'")


def _encodings(record: Mapping[str, Any], where: Path) -> dict[str, Encoding]:
    encodings = {}
    for name, entry in record.get("storage", {}).items():
        match entry:
            case {"type": str(storage), "shape": [*shape]} if (
                storage in RECORDED_TYPES
                and 0 < len(shape) <= 16
                and all(type(size) is int and 0 < size < 2**63 for size in shape)
            ):
                encodings[name] = Encoding(storage, tuple(shape))
            case _:
                raise InputError(
                    f"{where}: the record of '{name}' needs a shape and a type: {', '.join(RECORDED_TYPES)}"
                )
    return encodings


def matches_pattern(name: str, pattern: str) -> bool:
    """Whether `pattern` matches the tensor `name`, or its layer."""
    return any(fnmatchcase(text.lower(), pattern.lower()) for text in (name, name.partition(":")[0]))


def match_weights(
    file: WeightFile,
    weights: Mapping[str, Weight],
    skip: Collection[str] = (),
    complete: bool = True,
    replaced: Collection[str] = (),
) -> dict[str, WeightSource]:
    """A source for each weight, by the weight's name. The keys of `weights` are the names in the file.

    `skip` has patterns of layers or tensors to leave alone. With `complete`, the file may hold no others.
    An adapter that the file lacks starts afresh, so that the layer computes what it did without one.
    The caller supplies the weights that `replaced` names.
    """
    for pattern in skip:
        if not any(matches_pattern(name, pattern) for name in (*weights, *file.tensors)):
            raise InputError(f"cannot skip '{pattern}': no tensor of the model or of {file.path} matches it")
    skipped = dict.fromkeys(
        name for name in (*weights, *file.tensors) if any(matches_pattern(name, each) for each in skip)
    )
    if skipped:
        warn(f"{file.path}: not loaded, as asked: {', '.join(skipped)}")
    sources: dict[str, WeightSource] = {}
    for name, weight in weights.items():
        if name in skipped or name in replaced:
            continue
        layer = name.partition(":")[0]
        if weight.is_adapter and not {f"{layer}:loraA", f"{layer}:loraB"} & file.tensors.keys():
            sources[weight.name] = partial(weight.initial_values, 0)
            continue
        hint = f"To start that layer afresh, use --skip-weights {layer}"
        if weight.is_adapter:
            hint = f"To start its adapter afresh, use --skip-weights '{layer}:lora*'"
        elif name not in file.tensors and any(other.startswith(f"{layer}:") for other in file.tensors):
            hint = f"To start that tensor afresh, use --skip-weights {name}"
        if name not in file.tensors:
            raise InputError(f"{file.path}: has no tensor '{name}'; {suggest(name, file.tensors)}", hint=hint)
        if not fits_shape(file.tensors[name].shape, weight.shape, weight.role == "filter"):
            raise InputError(
                f"{file.path}: '{name}' has shape {file.tensors[name].shape}, "
                f"and the model needs {weight.shape}",
                hint=hint,
            )
        if file.tensors[name].dtype in ("I8", "U8"):
            raise InputError(
                f"{file.path}: '{name}' holds {file.tensors[name].dtype} codes, and the file's record does not say "
                "how they are quantised; use the float weights"
            )
        if weight.has_int8_codes and file.tensors[name].dtype != weight.file_type:
            from nntrainer_cli.graph.int8 import QUANTIZE_HINT

            raise InputError(
                f"{file.path}: '{name}' is {file.tensors[name].dtype}, and its int8 layer needs {weight.file_type}",
                hint=QUANTIZE_HINT,
            )
        sources[weight.name] = file.source(name)
    unused = [
        name
        for name in file.tensors
        if not {name, name.rpartition(":")[0]} & weights.keys() and name not in skipped
    ]
    if unused and complete:
        raise InputError(
            f"{file.path}: the model has no place for {', '.join(unused[:20])}; see --skip-weights"
        )
    return sources


def require_format(path: Path, graph: NetworkGraph) -> None:
    """Reject a `path` whose format cannot hold the weights of `graph`."""
    if not is_safetensors(path) and any(weight.file_type for weight in graph.weights.values()):
        raise InputError(f"{path}: NNTrainer's format cannot hold int8 layers; name a .safetensors file")


def require_storable(preprocessing: Mapping[str, Any]) -> None:
    """Before the work is done: reject a record that no weight file could hold."""
    header_bytes({}, RECORD_KEY, preprocessing)


def _record(
    graph: NetworkGraph, preprocessing: Mapping[str, Any] | None, types: Mapping[str, str]
) -> dict[str, Any]:
    record: dict[str, Any] = {"version": FORMAT_VERSION, "preprocessing": preprocessing or {}}
    if types:
        record["storage"] = {
            name: {"type": types[name], "shape": graph.weights[name].shape} for name in types
        }
    return record


def safetensors_contents(
    graph: NetworkGraph,
    preprocessing: Mapping[str, Any] | None,
    counters: Counters | None,
    storage: str | None,
    state: Collection[str],
    leave_out: Collection[str],
) -> tuple[dict[str, tuple[Shape, str]], dict[str, Any], dict[str, Encoding]]:
    """What `save_weights` writes: each tensor's shape and type, the record, and the weights that are encoded."""
    weights = {name: w for name, w in graph.weights.items() if w.saved and name not in leave_out}
    file_types = {name: w.file_type or storage_of(w, storage) for name, w in weights.items()}
    types = {name: kind for name, kind in file_types.items() if kind in RECORDED_TYPES}
    record = _record(graph, preprocessing, types)
    if any(weight.has_int8_codes for weight in weights.values()):
        from nntrainer_cli.graph.int8 import compute_scales_checksum

        record["scales_checksum"] = compute_scales_checksum(graph)
    if counters:
        record |= {"epoch": counters.epoch, "iteration": counters.iteration}
    if leave_out and graph.base:
        record["base"] = get_base_fingerprint(graph)
    encodings = {name: Encoding(types[name], weights[name].shape) for name in types}
    tensors: dict[str, tuple[Shape, str]] = {}
    for name, weight in weights.items():
        if name in encodings:
            tensors |= entries(name, encodings[name])
        else:
            tensors[name] = weight.shape, weight.file_type or "F32"
    tensors |= {name: (weights[name.rpartition(":")[0]].shape, "F32") for name in state}
    return tensors, record, encodings


def save_weights(
    path: Path,
    graph: NetworkGraph,
    chunks: Chunks,
    preprocessing: Mapping[str, Any] | None = None,
    counters: Counters | None = None,
    moments: bool = False,
    storage: str | None = None,
    state: Collection[str] = (),
    leave_out: Collection[str] = (),
) -> None:
    """`storage` replaces the type that the layers declare.

    `moments` adds Adam's to a `.bin`, as NNTrainer does; `state` names the optimizer's tensors to add to a
    safetensors file. `chunks` must then have them. Such a file can `leave_out` weights that are as in the file
    of the graph's `base`.
    """
    if is_safetensors(path):
        tensors, record, encodings = safetensors_contents(
            graph, preprocessing, counters, storage, state, leave_out
        )
        with atomic_write(path) as file:
            write_safetensors(file, tensors, encoding_chunks(chunks, encodings), RECORD_KEY, record)
        return
    require_format(path, graph)
    if storage not in (None, *BIN_TYPES):
        raise InputError(f"{path}: NNTrainer's format has no {storage}; name a .safetensors file")
    types = bin_types(graph.nodes, storage)
    record = _record(graph, preprocessing, types)
    with atomic_write(path) as file:
        write_bin(file, graph.nodes, graph.settings.shared_weight_position, chunks, counters, moments, types)
        if any((preprocessing or {}).values()) or types or os.path.exists(side_file(path)):
            with atomic_write(side_file(path)) as side:
                side.writelines(chunk.encode() for chunk in json.JSONEncoder(indent=1).iterencode(record))
                if side.tell() > MAX_HEADER_BYTES:
                    raise InputError(f"the record of classes and columns is past {MAX_HEADER_BYTES} bytes")
