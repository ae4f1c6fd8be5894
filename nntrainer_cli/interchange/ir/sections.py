"""From IR nodes to the sections of a model file as a person would write them."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nntrainer_cli.config.model_file import RESERVED
from nntrainer_cli.config.values import Dims
from nntrainer_cli.interchange.ir.node import ROUNDING, IrNode, Unread
from nntrainer_cli.ops.tensor import Array


@dataclass
class Written:
    #: Each names its inputs.
    sections: dict[str, dict[str, str]]
    #: By `layer:role`.
    weights: dict[str, Array | Unread]
    #: The section that gives each IR node's output.
    names: dict[IrNode, str]
    #: Of the sections with int8 weights: their scale for each output channel.
    weight_scales: dict[str, Array] = field(default_factory=dict)


def in_order(outputs: Sequence[IrNode]) -> list[IrNode]:
    """What the outputs need, each layer after its inputs, and a constant just before its first reader."""
    done: dict[IrNode, None] = {}
    path: list[tuple[IrNode | None, Iterator[IrNode]]] = [(None, iter(outputs))]
    while path:
        if waiting := next((source for source in path[-1][1] if source not in done), None):
            path.append((waiting, iter(sorted(waiting.inputs, key=lambda each: each.type == "weight"))))
        elif finished := path.pop()[0]:
            done[finished] = None
    return list(done)


def without_repeats(outputs: Sequence[IrNode]) -> tuple[list[IrNode], list[IrNode]]:
    """`in_order`, with one layer for all that compute the same, and the outputs among them.

    Each block of a transformer works out its mask anew. Inputs, outputs and weights that can be trained stay apart,
    and so do layers whose results are rounded, since each has one scale.
    """
    kept: dict[IrNode, IrNode] = {}
    alike: dict[object, IrNode] = {}
    layers = in_order(outputs)
    rounded = {layer.inputs[0] for layer in layers if layer.type == ROUNDING}
    for layer in layers:
        inputs = tuple(kept[source] for source in layer.inputs)
        shares = layer.shares and kept[layer.shares]
        new = layer if inputs == layer.inputs else replace(layer, inputs=inputs, shares=shares)
        if layer in rounded:
            pass
        elif layer.type == "weight":
            values = np.ascontiguousarray(layer.weight("weight"), np.float32)
            first = alike.setdefault((layer.dims, zlib.crc32(values.data)), new)
            new = first if np.array_equal(first.weight("weight"), values) else new
        elif not (layer.weights or layer.shares or layer.type in ("input", "identity")):
            new = alike.setdefault((layer.type, inputs, repr(layer.keys)), new)
        kept[layer] = new
    ends = [kept[layer] for layer in outputs]
    feeds = [layer for layer in in_order(ends) if layer.type == "input"]
    return in_order([*feeds, *ends]), ends


def _text(value: object) -> str:
    if isinstance(value, list | tuple) and not isinstance(value, Dims):
        return ",".join(map(str, value))
    return str(np.float32(value) if isinstance(value, float) else value).lower()


def _add_as_key(host: dict[str, str], layer: IrNode) -> bool:
    """Make `layer`, the only reader of the section `host`, a key of that section, if it can be one."""
    if layer.type == ROUNDING and "quantization" not in host:
        host["quantization"] = _text(layer.keys["quantization"])
        # A layer that computes in int8 clamps as it rounds.
        is_clamped = host.get("activation") in ("relu", "relu6") and host["type"] not in ("input", "identity")
        if is_clamped and host.get("preactivation_quantization") == host["quantization"]:
            del host["preactivation_quantization"]
        return True
    is_key = layer.type == "flatten" or (layer.type == "activation" and len(layer.keys) == 1)
    if not is_key or "flatten" in host or layer.type in host:
        return False
    if layer.type == "activation" and "quantization" in host:
        host["preactivation_quantization"] = host.pop("quantization")
    host[layer.type] = _text(layer.keys.get("activation", True))
    return True


def _rounds_float_matrix(layer: IrNode, host_name: str, written: Written) -> bool:
    """Whether `layer` rounds the output of a section with float32 weights, which its key would make int8."""
    if layer.type != ROUNDING or layer.weight_scales is not None or host_name in written.weight_scales:
        return False
    from nntrainer_cli.graph.int8 import INT8_WEIGHTS

    return written.sections[host_name]["type"] in INT8_WEIGHTS


def write_sections(layers: Sequence[IrNode]) -> Written:
    """An activation, a flatten or a rounding that is its source's only reader becomes a key of that source."""
    readers = Counter(source for layer in layers for source in layer.inputs)
    written = Written({}, {}, {})
    uses = Counter(RESERVED)
    for layer in layers:
        sources = [written.names[source] + f"({layer.reads})" * bool(layer.reads) for source in layer.inputs]
        host = written.sections.get(sources[0]) if sources and readers[layer.inputs[0]] == 1 else None
        if host and not _rounds_float_matrix(layer, sources[0], written) and _add_as_key(host, layer):
            written.names[layer] = sources[0]
            if layer.weight_scales is not None:
                written.weight_scales[sources[0]] = layer.weight_scales
            continue
        name = base = layer.name[:300]
        while uses[name]:
            uses[base] += 1
            name = f"{base}_{uses[base]}"
        uses[name] += 1
        entries = {"type": "identity" if layer.type == ROUNDING else layer.type}
        if sources:
            entries["input_layers"] = ", ".join(sources)
        if layer.shares:
            entries["shared_from"] = written.names[layer.shares]
        written.sections[name] = entries | {key: _text(value) for key, value in layer.keys.items()}
        written.names[layer] = name
        written.weights |= {f"{name}:{role}": array for role, array in layer.weights.items()}
    return written
