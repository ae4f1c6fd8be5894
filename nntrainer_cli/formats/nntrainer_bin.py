"""NNTrainer's `.bin`: bare weights, then perhaps the tag `adam`, Adam's moments and two counters."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.sources import source_chunks, zeros
from nntrainer_cli.formats.weight_file import Chunks, Counters, StoredTensor, WeightFile
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.graph.weight import Weight
from nntrainer_cli.graph.weight_types import is_held_fixed, storage_of
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.quantization.types import QUANTIZATION_TYPES

_TAG = b"adam"
_TRAILER = struct.Struct("<II")
_MOMENTS = ("m", "v")
#: The bits of any ordinary float exceed this, so a longer model's last weights do not pass as counters.
_MAX_EPOCH = 1 << 28
#: What precedes the codes of QINT8: whether one scale follows them, or one for each last index.
_PER_TENSOR, _PER_CHANNEL = b"\0\0", b"\1\0"

#: A weight of any other type is written as FP32, which holds its values exactly.
BIN_TYPES = [name for name, each in QUANTIZATION_TYPES.items() if each.in_nntrainer]
#: The type of each weight that is not FP32, by name.
Types = Mapping[str, str]


def stored_order(nodes: Sequence[LayerNode], shared_position: str) -> list[Weight]:
    """A shared weight that trains stands at its last trainable user (`last`) or, like all others, at its first.

    NNTrainer 0.6.0 stores it at both if the first user is frozen.
    """
    order, trains = [], _trainers(nodes)
    for node in (node for node in nodes if not node.is_external):
        for weight in (weight for weight in node.weights.values() if weight.saved):
            trainers = trains[weight] if shared_position == "last" else []
            if trainers[-1:] == [node.name] or (weight.owner == node.name and node.name not in trainers):
                order.append(weight)
    return order


def _trainers(nodes: Sequence[LayerNode]) -> dict[Weight, list[str]]:
    """For each weight, the layers in which NNTrainer would train it."""
    trainers: dict[Weight, list[str]] = {}
    for node in nodes:
        for weight in node.weights.values():
            names = trainers.setdefault(weight, [])
            if weight.users[node.name] or (node.layer.trainable and is_held_fixed(weight)):
                names.append(node.name)
    return trainers


def _with_moments(nodes: Sequence[LayerNode], shared_position: str, types: Types) -> list[Weight]:
    """NNTrainer 0.6.0 stores no moments for a shared weight."""
    trainers = _trainers(nodes)
    return [
        weight
        for weight in stored_order(nodes, shared_position)
        if trainers[weight]
        and not QUANTIZATION_TYPES[types.get(weight.name, "FP32")].is_quantized
        and (len(weight.users) == 1 or shared_position == "first")
    ]


def bin_types(nodes: Sequence[LayerNode], storage: str | None = None) -> dict[str, str]:
    """As the model declares them, or with `storage` for all layers. Here FP16 covers every weight of a layer."""
    types = {
        weight.name: "FP16" if (storage or weight.storage) == "FP16" else storage_of(weight, storage)
        for node in nodes
        for weight in node.weights.values()
        if weight.saved and not node.is_external
    }
    return {name: stored for name, stored in types.items() if stored in BIN_TYPES and stored != "FP32"}


def open_bin(
    path: Path, nodes: Sequence[LayerNode], shared_position: str, recorded: Types | None = None
) -> WeightFile:
    """Only the model gives the bytes a meaning, so the size must fit one of the known layouts exactly.

    The types are those `recorded` beside the file, or those that the model declares, or all FP32.
    """
    file, declared = WeightFile(path), bin_types(nodes)
    for types in (recorded or declared, declared, {}):
        if _fits(file, nodes, shared_position, types):
            return file
    # The file may be from before the layers were given adapters.
    bare = [replace(n, weights={role: w for role, w in n.weights.items() if not w.is_adapter}) for n in nodes]
    if any(_fits(file, bare, shared_position, types) for types in (recorded or declared, declared, {})):
        return file
    for storage in BIN_TYPES:
        if _fits(file, nodes, shared_position, bin_types(nodes, storage)):
            raise InputError(
                f"{path}: its {file.size_bytes} bytes do not fit this model's weights as declared, but would "
                f"fit them as {storage}; if that is what it holds, set 'model_tensor_type = {storage}-FP32' in [Model]"
            )
    raise _misfit(file, stored_order(nodes, shared_position), recorded or declared)


def _place(file: WeightFile, order: Sequence[Weight], types: Types) -> Iterator[tuple[Weight, int]]:
    """Enter the weights into `file.tensors`, and give each with the offset of its end."""
    end = 0
    for weight in order:
        storage, start = types.get(weight.name, "FP32"), end
        encoding = Encoding(storage, weight.shape)
        end += encoding.code_bytes
        stored = StoredTensor(weight.shape, encoding.type.file_dtype, start)
        if encoding.scale_count:
            scheme = file.read_bytes(start, 2)
            count = 1 if scheme == _PER_TENSOR else weight.shape[-1]
            dtype = storage if scheme in (_PER_TENSOR, _PER_CHANNEL) else f"{storage} of an unknown scheme"
            stored = StoredTensor(weight.shape, dtype, start + 2, (end + 2, count))
            end += 2 + 4 * count
        file.tensors[weight.name] = stored
        yield weight, end


def _fits(file: WeightFile, nodes: Sequence[LayerNode], shared_position: str, types: Types) -> bool:
    """Whether the file can have these types. If so, its tensors and counters have been found."""
    file.tensors, file.counters = {}, None
    order = stored_order(nodes, shared_position)
    end = max((end for _, end in _place(file, order, types)), default=0)
    tagged = file.read_bytes(end, len(_TAG)) == _TAG
    rest = file.size_bytes - end - len(_TAG) * tagged
    if rest == 0:
        return True
    moment_bytes = rest - _TRAILER.size
    trained = _with_moments(nodes, shared_position, types)
    if tagged and moment_bytes == 8 * sum(weight.size for weight in trained):
        offset = end + len(_TAG)
        for weight in trained:
            for moment in _MOMENTS:
                file.tensors[f"{weight.name}:{moment}"] = StoredTensor(weight.shape, "F32", offset)
                offset += 4 * weight.size
    elif moment_bytes != 0 and not (tagged and _moments_of_some_layers(order, moment_bytes)):
        return False
    trailer = file.read_bytes(file.size_bytes - _TRAILER.size, _TRAILER.size)
    file.counters = Counters(*_TRAILER.unpack(trailer))
    return file.counters.epoch < _MAX_EPOCH


def _moments_of_some_layers(order: Sequence[Weight], moment_bytes: int) -> bool:
    """Whether a run with other layers frozen could have left so many bytes of moments: a subset sum."""
    sizes: dict[tuple[str, bool], int] = {}
    for weight in order:
        key = weight.owner, weight.learnable
        sizes[key] = sizes.get(key, 0) + 8 * weight.size
    if not 0 < moment_bytes <= sum(sizes.values()):
        return False
    unit = math.gcd(*sizes.values())
    target = min(moment_bytes, sum(sizes.values()) - moment_bytes)
    reachable = 1
    for size in sizes.values():
        if size <= target:
            reachable |= (reachable & ((1 << ((target - size) // unit + 1)) - 1)) << (size // unit)
    return target % unit == 0 and bool(reachable >> (target // unit) & 1)


def _misfit(file: WeightFile, order: Sequence[Weight], types: Types) -> InputError:
    ends = list(_place(file, order, types))
    message = (
        f"{file.path}: the file has {file.size_bytes} bytes, but this model's weights take "
        f"{ends[-1][1] if ends else 0}{f' ({4 * sum(w.size for w in order)} as FP32)' if types else ''} "
        "(after which only 'adam', Adam's moments and 8 bytes of counters may follow)"
    )
    if weight := next((weight for weight, end in ends if end > file.size_bytes), None):
        return InputError(
            f"{message}; it ends inside '{weight.name}' {weight.shape}: it is cut short or of another model"
        )
    return InputError(
        f"{message}; it is corrupt or of another model. A .bin has no names: to take some of its layers, "
        "export it as .safetensors with the model that it belongs to, and load that with --skip-weights"
    )


def write_bin(
    file: BinaryIO,
    nodes: Sequence[LayerNode],
    shared_position: str,
    chunks: Chunks,
    counters: Counters | None = None,
    moments: bool = False,
    types: Types | None = None,
) -> None:
    """Without `counters`, the weights alone."""
    types = types or {}
    for weight in stored_order(nodes, shared_position):
        if weight.name not in types:
            file.writelines(chunk.astype("<f4", copy=False).data for chunk in chunks(weight.name))
            continue
        encoding = Encoding(types[weight.name], weight.shape)
        scales, codes = encoding.encode(partial(chunks, weight.name), f"'{weight.name}'")
        file.write(_PER_CHANNEL if scales.size else b"")
        file.writelines(chunk.data for chunk in codes)
        file.write(scales.tobytes())
    if counters is None:
        return
    if moments:
        file.write(_TAG)
        for weight in _with_moments(nodes, shared_position, types):
            for name in (f"{weight.name}:{moment}" for moment in _MOMENTS):
                values = chunks(name) if weight.trainable else source_chunks(zeros, weight.size)
                file.writelines(chunk.astype("<f4", copy=False).data for chunk in values)
    file.write(_TRAILER.pack(counters.epoch, counters.iteration % 2**32))
