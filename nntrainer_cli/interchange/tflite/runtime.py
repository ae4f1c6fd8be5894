"""The interpreters that an import is compared with: LiteRT's in float32, and TFLite Micro's in int8."""

import io
import math
import subprocess
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

import numpy as np

from nntrainer_cli.interchange.ir.verify import Peer
from nntrainer_cli.interchange.tflite.file import Graph, Tensor
from nntrainer_cli.interchange.tflite.node import CHANNELS_FIRST, CHANNELS_LAST
from nntrainer_cli.ops.int8 import round_half_away
from nntrainer_cli.ops.tensor import Array

#: Bounds on TFLite Micro's arena: for each element of a result (itself, an int32 sum and its channel's parameters),
#: and for each operator.
_ARENA_BYTES_PER_ELEMENT, _ARENA_BYTES_PER_OPERATOR = 16, 4096


def _to_file_form(tensor: Tensor, x: Array) -> Array:
    """Return samples `x` of an imported model's input as the file takes them, along a new first axis."""
    x = (x.transpose(CHANNELS_LAST) if x.ndim == 4 else x).reshape(-1, *tensor.shape)
    if tensor.is_quantised:
        scale, zero_point = tensor.grid()
        x = round_half_away(x / np.float32(scale)) + zero_point
    return x.astype(tensor.dtype)


def _to_imported_form(tensor: Tensor, y: Array) -> Array:
    """Return samples `y` of a file's output, which lie along a new first axis, as the imported model gives them."""
    if tensor.is_quantised:
        scale, zero_point = tensor.grid()
        y = (y.astype(np.float32) - zero_point) * np.float32(scale)
    return np.concatenate(y).transpose(CHANNELS_FIRST) if y.ndim == 5 else y


def create_litert_peer(graph: Graph) -> Peer:
    def run(feeds: Mapping[str, Array]) -> list[Array]:
        litert = import_module("ai_edge_litert.interpreter")  # by name, as it has no type annotations
        # Its own kernels: a delegate would write to the terminal.
        kernels = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        runtime = litert.Interpreter(
            str(graph.file.path), num_threads=1, experimental_op_resolver_type=kernels
        )
        runtime.allocate_tensors()
        for tensor, details, x in zip(graph.inputs, runtime.get_input_details(), feeds.values(), strict=True):
            runtime.set_tensor(details["index"], _to_file_form(tensor, x)[0])
        runtime.invoke()
        return [
            _to_imported_form(tensor, runtime.get_tensor(details["index"])[None])
            for tensor, details in zip(graph.outputs, runtime.get_output_details(), strict=True)
        ]

    # With quantised weights alone it still rounds the input of their products.
    tensors = (each for operator in graph.operators for each in (*operator.inputs, *operator.outputs) if each)
    rounds = any(each.scales.size and "int" in each.type for each in tensors)
    return Peer("LiteRT", "ai_edge_litert", run, rounds)


def create_micro_peer(graph: Graph) -> Peer:
    def run(feeds: Mapping[str, Array]) -> list[Array]:
        inputs = io.BytesIO()
        np.savez(inputs, *map(_to_file_form, graph.inputs, feeds.values(), strict=True))
        tensors = [*graph.inputs, *(tensor for operator in graph.operators for tensor in operator.outputs)]
        arena_bytes = sum(
            _ARENA_BYTES_PER_ELEMENT * math.prod(tensor.shape) + _ARENA_BYTES_PER_OPERATOR
            for tensor in tensors
        )
        program = Path(__file__).with_name("micro_process.py")
        command = [sys.executable, "-P", str(program), str(graph.file.path), str(arena_bytes)]
        process = subprocess.run(command, input=inputs.getvalue(), capture_output=True)
        if process.returncode:
            # Its own messages come before Python's traceback, whose last line has the exception.
            messages, _, traceback = process.stderr.decode(errors="replace").partition("Traceback")
            cause = messages.strip() or traceback.strip().rpartition("\n")[2]
            raise RuntimeError(cause or f"it aborted with status {process.returncode}")
        outputs = np.load(io.BytesIO(process.stdout)).values()
        return list(map(_to_imported_form, graph.outputs, outputs, strict=True))

    return Peer("TFLite Micro", "tflite_micro", run, is_exact=True, platform="Linux on x86-64")
