"""`backbone = x.tflite`: the layers, with weights that stay in the file until a run loads them."""

import math
from pathlib import Path

import numpy as np

from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.sources import CHUNK, WeightSource
from nntrainer_cli.graph.external import ExternalModel
from nntrainer_cli.interchange.ir.int8 import create_weight_source, is_int8_bias, warn_of_inexact_operators
from nntrainer_cli.interchange.ir.sections import Written
from nntrainer_cli.interchange.tflite.file import Stored, read_tflite
from nntrainer_cli.interchange.tflite.model import convert, warn_of_codes
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.system import overheads
from nntrainer_cli.system.memory_estimate import MemoryOverhead

_CAUSE = "TFLite backbone"


class _Weights:
    """It holds the bytes of one tensor, until the last of them has been read."""

    def __init__(self, path: Path, written: Written) -> None:
        self._path, self._arrays, self._scales = path, written.weights, written.weight_scales
        self._open: tuple[str, Array] | None = None

    def __deepcopy__(self, memo: object) -> _Weights:
        return self  # a copy would not keep the file open

    def __call__(self, name: str) -> WeightSource:
        def read(start: int, count: int) -> Array:
            values = self._read(name, start, count)
            if not np.isfinite(values).all():
                raise InputError(f"{self._path}: '{name}' holds a NaN or an infinity")
            return values

        return create_weight_source(name, self._arrays[name].shape, self._scales, read)

    def _read(self, name: str, start: int, count: int) -> Array:
        stored = self._arrays[name]
        if not isinstance(stored, Stored):
            values = np.asarray(np.asarray(stored).flat[start : start + count])
            return values if is_int8_bias(name, self._scales) else values.astype(np.float32, copy=False)
        if not self._open or self._open[0] != name:
            self._open = None
            self._open = name, stored.codes()
        values = stored.values(self._open[1], start, count)
        if start + count >= math.prod(stored.shape):
            self._open = None
        return values


def read_backbone(path: Path, keeps_roundings: bool) -> ExternalModel:
    graph = read_tflite(path)
    converted = convert(graph, channels_first=False, keeps_roundings=keeps_roundings)
    warn_of_codes(graph)
    if keeps_roundings:
        warn_of_inexact_operators(converted.inexact_operators, path)
    written, weights = converted.written, converted.written.weights.values()
    largest_bytes = max((each.size_bytes for each in weights if isinstance(each, Stored)), default=0)
    kept_bytes = sum(each.nbytes for each in weights if isinstance(each, np.ndarray))
    own_bytes = (
        overheads.TFLITE_IMPORT_BYTES
        + overheads.BYTES_PER_TFLITE_OPERATOR * len(graph.operators)
        + kept_bytes
        + largest_bytes
        + 24 * CHUNK
    )
    layers = [graph_input.layer for graph_input in converted.graph_inputs.values()]
    return ExternalModel(
        written.sections,
        [(written.names.get(layer), layer.dims) for layer in layers],
        [written.names[layer] for _, layer in converted.outputs],
        _Weights(path, written),
        (MemoryOverhead(_CAUSE, own_bytes), MemoryOverhead(_CAUSE, graph.file.size_bytes, before_arena=True)),
    )
