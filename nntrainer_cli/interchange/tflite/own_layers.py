"""Layers that `export` spells out in several operators. Each is recognised as a whole, and becomes one operator.

The name of its last tensor describes it. It is written again from that description, and compared with the file, so
whatever differs from an export is left as it is.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.interchange.ir.node import IrNode, UnsupportedError, Value, require
from nntrainer_cli.interchange.tflite.file import CORRUPTION_ERRORS, Graph, Operator, Tensor
from nntrainer_cli.interchange.tflite.node import ANY, Bounds, Node, converts
from nntrainer_cli.interchange.tflite.writing import node as writing
from nntrainer_cli.interchange.tflite.writing.activations import FORMULAS, activate, write_power
from nntrainer_cli.interchange.tflite.writing.audio import write_log_mel
from nntrainer_cli.interchange.tflite.writing.flatbuffer import OPTION_TABLES
from nntrainer_cli.ops.audio import LogMel

#: The kind of the operator that replaces a layer's operators. Its `table` is a `_Layer`.
OWN_LAYER = "a layer of nntrainer"
#: The limits of the layer `log_mel`, which bound the work on a description.
_MAX_FRAME_SIZE, _MAX_BAND_COUNT = 8192, 4096


class _Layer(NamedTuple):
    type: str
    keys: Mapping[str, object]
    #: Writes it, given its input.
    write: Callable[[writing.Node], writing.Node]
    input_shape: tuple[int, ...]
    clamp: Bounds = ANY


def _describe_log_mel(words: list[str], y: Tensor, file_bytes: int) -> _Layer:
    signal_count, sample_count, size, window_length, hop, bands = map(int, words[:6])
    low, high, corner, epsilon = map(float, words[6:])
    kernel = LogMel(size, window_length, hop, bands, low, high, corner, epsilon)
    require(size <= _MAX_FRAME_SIZE and bands <= _MAX_BAND_COUNT and min(size, hop, bands) > 0, "")
    require(y.shape == (signal_count, kernel.frames(sample_count), bands), "")
    require(
        y.shape[1] * size // math.gcd(size, hop) < 8 * file_bytes, ""
    )  # The file holds a chunk's indices.
    keys: dict[str, object] = {
        "sample_rate": round(700 * size / corner),
        "n_fft": size,
        "win_length": window_length,
    }
    f_min, f_max = (float(f"{700 * math.expm1(mel):.12g}") for mel in (low, high))
    keys |= {"hop_length": hop, "n_mels": bands, "f_min": f_min, "f_max": f_max, "epsilon": epsilon}
    return _Layer("log_mel", keys, lambda x: write_log_mel(kernel, x), (signal_count, sample_count))


def _describe_table(words: list[str], y: Tensor, producers: Mapping[Tensor, Operator]) -> _Layer:
    from nntrainer_cli.interchange.tflite.writing.int8 import write_table
    from nntrainer_cli.ops.int8 import FULL_RANGE, Quantization
    from nntrainer_cli.ops.int8_activation import Int8Lookup

    x: Any = producers[y].inputs[1]
    for _ in ("ADD", "CAST"):
        x = producers[x].inputs[0]
    require(x.type == y.type == "int8", "")
    function, low, high = words
    kernel = Int8Lookup(function, Quantization(*x.grid()), Quantization(*y.grid()), (int(low), int(high)))
    first, last = (
        limit if code == extreme else float(kernel.output.dequantize(np.array(code)))
        for code, extreme, limit in zip(kernel.bounds, FULL_RANGE, ANY, strict=True)
    )
    return _Layer(
        "activation", {"activation": function}, lambda x: write_table(kernel, x), y.shape, (first, last)
    )


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._producers = {y: operator for operator in graph.operators for y in operator.outputs}
        self._tensors: dict[writing.Node, Tensor] = {}

    def _describe(self, y: Tensor) -> _Layer | None:
        match y.name.rpartition("/")[2].replace(";", " ").split():
            case [function] if function in FORMULAS:
                return _Layer(
                    "activation", {"activation": function}, lambda x: activate(function, x), y.shape
                )
            case ["pow", exponent] if float(exponent) % 1:
                return _Layer(
                    "pow", {"exponent": float(exponent)}, lambda x: write_power(x, float(exponent)), y.shape
                )
            case ["log_mel", *words]:
                return _describe_log_mel(words, y, self._graph.file.size_bytes)
            case ["table", *words]:
                return _describe_table(words, y, self._producers)
        return None

    def _require_equal(self, node: writing.Node, tensor: Tensor | None) -> None:
        """Raise `UnsupportedError` unless the file computes `tensor` as `node` is computed."""
        require(tensor is not None, "")
        assert tensor is not None
        if node in self._tensors:
            require(self._tensors[node] is tensor, "")
            return
        self._tensors[node] = tensor
        require((tensor.shape, tensor.dtype) == (node.shape, node.dtype), "")
        if node.data is not None:
            require(np.allclose(tensor.stored(self._graph.file).codes(), node.data, 1e-5, 1e-12), "")
        elif node.kind:
            operator = self._producers[tensor]
            require(operator.kind == node.kind, "")
            if node.kind in OPTION_TABLES:
                options = Node(operator, []).options(OPTION_TABLES[node.kind])
                defaults = {writing.FUSED_ACTIVATION: 0} if hasattr(options, writing.FUSED_ACTIVATION) else {}
                require(
                    all(
                        getattr(options, name)() == value
                        for name, value in {**defaults, **node.options}.items()
                    ),
                    "",
                )
            for each, operand in zip(node.inputs, operator.inputs, strict=True):
                self._require_equal(each, operand)

    def replace_operator(self, operator: Operator) -> Operator:
        """Return the operator for the whole layer that ends in `operator`, or else `operator`."""
        with suppress(UnsupportedError, *CORRUPTION_ERRORS), np.errstate(all="ignore"):
            (y,) = operator.outputs
            if layer := self._describe(y):
                x, self._tensors = writing.Node(layer.input_shape, y.dtype), {}
                self._require_equal(layer.write(x), y)
                return Operator(OWN_LAYER, [self._tensors[x]], [y], layer)
        return operator


def merge_own_layers(graph: Graph) -> Graph:
    """The other operators of each layer stay, but no output needs them any more."""
    return replace(graph, operators=[*map(_Matcher(graph).replace_operator, graph.operators)])


@converts(OWN_LAYER)
def _convert_layer(node: Node) -> Value:
    x, layer = node.value(), node.operator.table
    node.clamp = layer.clamp
    if layer.type != "log_mel":
        return x.then(node.name, layer.type, **layer.keys)
    dims = Dims(*node.operator.outputs[0].shape)
    return Value.of(
        IrNode(node.name, layer.type, (x.layer_as(Dims(dims.channel, 1, x.shape[1])),), dims, layer.keys),
        dims,
    )
