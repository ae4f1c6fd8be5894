"""Running an exported file in LiteRT and in TFLite Micro."""

from collections import Counter

import numpy as np

from nntrainer_cli.interchange.tflite.file import read_tflite
from nntrainer_cli.ops.int8 import Quantization
from tests.oracles import import_oracle

MICRO_ARENA_BYTES = 64 << 20


def create_micro_runner(path):
    runtime = import_oracle("tflite_micro").runtime.Interpreter.from_file(
        str(path), arena_size=MICRO_ARENA_BYTES
    )

    def run(inputs, output_count):
        for index, x in enumerate(inputs):
            runtime.set_input(x, index)
        runtime.invoke()
        return [runtime.get_output(index).copy() for index in range(output_count)]

    return run


def create_litert_runner(path):
    """With its default delegate, XNNPACK, as users run it."""
    runtime = import_oracle("ai_edge_litert.interpreter").Interpreter(str(path), num_threads=1)
    runtime.allocate_tensors()

    def run(inputs, output_count):
        for details, x in zip(runtime.get_input_details(), inputs, strict=True):
            runtime.set_tensor(details["index"], x)
        runtime.invoke()
        return [runtime.get_tensor(details["index"]) for details in runtime.get_output_details()]

    return run


RUNNERS = create_micro_runner, create_litert_runner


def get_quantization(tensor):
    return Quantization(float(tensor.scales[0]), int(tensor.zeros[0])) if tensor.type == "int8" else None


def encode(tensor, x):
    """Return the batch `x` in the order and the type of the file's input `tensor`."""
    x = np.ascontiguousarray(x.transpose(0, 2, 3, 1), np.float32).reshape(-1, *tensor.shape[1:])
    return quantization.quantize(x) if (quantization := get_quantization(tensor)) else x


def predict(create_runner, path, *inputs, is_mask=False):
    """Inputs and outputs are float32, in the model's own shapes. With `is_mask`, that of an output is H:W:C."""
    graph, run, samples = read_tflite(path), create_runner(path), []
    for sample in zip(*inputs, strict=True):
        feeds = [encode(tensor, x[None]) for tensor, x in zip(graph.inputs, sample, strict=True)]
        samples.append(run(feeds, len(graph.outputs)))
    outputs = []
    for tensor, parts in zip(graph.outputs, zip(*samples, strict=True), strict=True):
        y = np.concatenate(parts)
        y = quantization.dequantize(y) if (quantization := get_quantization(tensor)) else y
        y = y if y.ndim == 4 else y[:, None, :, None]
        outputs.append(y if is_mask else y.transpose(0, 3, 1, 2))
    return outputs


def assert_batch_resizes(path, *inputs):
    """If the file leaves its batch size open, LiteRT must give the same for `inputs` at once as one by one."""
    graph = read_tflite(path)
    if graph.inputs[0].signature[0] != -1:
        return
    runtime = import_oracle("ai_edge_litert.interpreter").Interpreter(str(path), num_threads=1)
    feeds = [encode(tensor, x) for tensor, x in zip(graph.inputs, inputs, strict=True)]
    for details, x in zip(runtime.get_input_details(), feeds, strict=True):
        runtime.resize_tensor_input(details["index"], x.shape, strict=True)
    runtime.allocate_tensors()
    for details, x in zip(runtime.get_input_details(), feeds, strict=True):
        runtime.set_tensor(details["index"], x)
    runtime.invoke()
    run = create_litert_runner(path)
    samples = [run([x[None] for x in sample], len(graph.outputs)) for sample in zip(*feeds, strict=True)]
    for details, parts in zip(runtime.get_output_details(), zip(*samples, strict=True), strict=True):
        np.testing.assert_allclose(runtime.get_tensor(details["index"]), np.concatenate(parts), 1e-5, 1e-5)


def count_operators(path):
    return Counter(operator.kind for operator in read_tflite(path).operators)
