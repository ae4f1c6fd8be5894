"""Mapping a PyTorch state dict onto a model, by the names of its layers."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

import numpy as np

from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.formats.weight_file import WeightFile
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.graph.weight import Weight, fits_shape
from nntrainer_cli.interchange.ir.tensors import TORCH_ROLES, ExternalTensor
from nntrainer_cli.ops.tensor import Array, Shape

_RECURRENT = ("rnn", "lstm", "gru", "rnncell", "lstmcell", "grucell", "zoneout_lstmcell")
_PROJECTIONS = ("query_fc", "key_fc", "value_fc")
#: What wrappers put before every name: DataParallel and torch.compile.
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")


@dataclass(frozen=True)
class _Conversion:
    """One way to make a weight: from tensors that each have `shape` in PyTorch."""

    keys: tuple[str, ...]
    shape: Shape
    make: Callable[..., Array] = lambda tensor: tensor


def _get_conversions(node: LayerNode, role: str, shape: Shape) -> list[_Conversion]:
    """The ways in which PyTorch may hold a weight, the usual one first."""
    module = node.scope
    if node.type in _RECURRENT and role.removeprefix("reverse_").startswith(("weight_", "bias_")):
        return _recurrent(node, role, shape)
    if node.type == "multi_head_attention":
        return _attention(module, role, shape)
    if node.type == "weight":
        return [_Conversion((module,), shape), _Conversion((f"{module}.{role}",), shape)]
    key = f"{module}.{TORCH_ROLES.get(role, role)}"
    if node.type == "conv2dtranspose" and role == "filter":
        return [_Conversion((key,), (shape[1], shape[0], *shape[2:]), lambda w: w.swapaxes(0, 1))]
    if node.type == "fully_connected" and role != "bias":
        key = key.replace(".loraA", ".lora_a.weight").replace(".loraB", ".lora_b.weight")
        return [_Conversion((key,), shape[::-1], np.transpose)]
    return [_Conversion((key,), shape)]


def _recurrent(node: LayerNode, role: str, shape: Shape) -> list[_Conversion]:
    """`lstm` is layer 0 of the module `lstm`, and `lstm_l1` its layer 1. PyTorch's GRU has r before z."""
    stacked = re.fullmatch(r"(.+)[._]l(\d+)", node.scope)
    reverse = "_reverse" if role.startswith("reverse_") else ""
    role = role.removeprefix("reverse_")
    places = [(node.scope, "" if node.type.endswith("cell") else "_l0")]
    places += [(stacked[1], f"_l{stacked[2]}")] if stacked else []
    parts = ("bias_ih", "bias_hh") if role == "bias_h" else (role,)
    is_gru = node.type.startswith("gru")
    if is_gru and not getattr(node.layer, "reset_after", True):
        raise node.layer.error("reset_after", "PyTorch's GRU resets after the product; expected true")
    if is_gru and role == "bias_h":
        raise node.layer.error("integrate_bias", "the two biases of PyTorch's GRU cannot be joined")

    def make(*tensors: Array) -> Array:
        rows: Array = np.sum(tensors, axis=0)
        return (rows.reshape(3, -1)[[1, 0, 2]].reshape(rows.shape) if is_gru else rows).T

    return [
        _Conversion(tuple(f"{module}.{part}{suffix}{reverse}" for part in parts), shape[::-1], make)
        for module, suffix in places
    ]


def _attention(module: str, role: str, shape: Shape) -> list[_Conversion]:
    projection, _, kind = role.rpartition("_")
    if projection == "fc":
        return [_Conversion((f"{module}.out_proj.{kind}",), shape[::-1], np.transpose)]
    position, letter = _PROJECTIONS.index(projection), projection[0]
    packed = (3 * shape[-1], *shape[:-1])
    return [
        _Conversion((f"{module}.in_proj_{kind}",), packed, lambda rows: np.split(rows, 3)[position].T),
        *(_Conversion((f"{module}.{letter}_proj{mark}{kind}",), shape[::-1], np.transpose) for mark in "_."),
    ]


def _comparable(name: str) -> str:
    return re.sub("[/_]", ".", name.lower())


def _index(file: WeightFile) -> Mapping[str, str]:
    """The file's names, by each spelling that leads to just one of them."""
    index: dict[str, str] = {}
    for spell in (lambda name: _comparable(_WRAPPERS.sub("", name)), _comparable, str.lower):
        owners: dict[str, list[str]] = {}
        for name in file.tensors:
            owners.setdefault(spell(name), []).append(name)
        index |= {spelling: names[0] for spelling, names in owners.items() if len(names) == 1}
    return index


def _starts_right(node: LayerNode, role: str) -> bool:
    """Weights that PyTorch has no reason to hold, and whose starting values change no output."""
    return role.startswith("lora") or (node.type == "conv1d" and role == "bias" and node.layer.disable_bias)  # type: ignore[attr-defined]


@dataclass
class Mapped:
    #: What computes each weight, by its name.
    makers: dict[str, Callable[[], ExternalTensor]]
    #: Weights that keep their starting values.
    fresh: list[str]
    unused: list[str]


def map_state_dict(file: WeightFile, graph: NetworkGraph, skip: Collection[str] = ()) -> Mapped:
    """Every weight that is missing or of another shape is named in one error, unless `skip` has its layer."""
    index, mapped = _index(file), Mapped({}, [], [])
    used: set[str] = set()
    problems: dict[Weight, str] = {}
    for pattern in skip:
        if not any(fnmatchcase(node.name, pattern.lower()) for node in graph.nodes if node.weights):
            raise InputError(f"cannot skip '{pattern}': it matches no layer with weights")

    def make(conversion: _Conversion, keys: list[str]) -> ExternalTensor:
        tensors = (file.read(key, 0, math.prod(conversion.shape)).reshape(conversion.shape) for key in keys)
        return ExternalTensor.of(conversion.make(*tensors))

    for weight in (weight for weight in graph.weights.values() if weight.saved):
        node = graph.by_name[weight.owner]
        if any(fnmatchcase(user, pattern.lower()) for user in weight.users for pattern in skip):
            mapped.fresh.append(weight.name)
            continue
        conversions = _get_conversions(node, weight.role, weight.shape)
        for conversion in conversions:
            keys = [index.get(key.lower()) or index.get(_comparable(key), "") for key in conversion.keys]
            if all(keys):
                used.update(keys)
                mapped.makers[weight.name] = partial(make, conversion, keys)
                for key in keys:
                    found = file.tensors[key].shape
                    if not fits_shape(found, conversion.shape, weight.role == "filter"):
                        problems[weight] = f"'{key}' has shape {found}; expected {conversion.shape}"
                break
        else:
            if _starts_right(node, weight.role):
                mapped.fresh.append(weight.name)
            else:
                problems[weight] = f"there is no '{' and '.join(conversions[0].keys)}'"
    mapped.unused = [name for name in file.tensors if name not in used and "num_batches_tracked" not in name]
    if problems:
        lines = [f"{weight.name}: {problem}" for weight, problem in problems.items()]
        unused = f"\nNot used: {', '.join(mapped.unused)}" if mapped.unused else ""
        raise InputError(
            "\n  ".join([f"{file.path}: does not fit the model:", *lines])
            + f"{unused}\nName each layer as its PyTorch module, or start it afresh with --skip-weights LAYER"
        )
    _warn_of_epsilon(graph, mapped)
    return mapped


def _warn_of_epsilon(graph: NetworkGraph, mapped: Mapped) -> None:
    """A state dict does not hold it, and the two defaults differ."""
    layers = [
        node.name
        for node in graph.nodes
        if node.type.endswith("_normalization")
        and not node.layer.given("epsilon")
        and any(weight.name in mapped.makers for weight in node.weights.values())
    ]
    if layers:
        warn(
            "PyTorch's default is 'epsilon = 1e-5' and ours 0.001; for the same outputs, set it in: "
            + ", ".join(layers)
        )
