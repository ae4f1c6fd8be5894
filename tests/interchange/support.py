"""Small ONNX graphs, and running a model on both sides."""

from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from nntrainer_cli import Model
from tests.oracles import import_oracle

#: The option of `import` for a test that also has assertions of its own, and so runs without ONNX Runtime.
VERIFY = "--verify" if find_spec("onnxruntime") else "--no-verify"
needs_onnx_runtime = pytest.mark.usefixtures("onnx_runtime")


class Graph:
    """`graph.Relu(x)` adds a node and gives its output. An array or a list among the inputs is a constant."""

    def __init__(self, *shapes, opset=17, batch="batch", element=TensorProto.FLOAT):
        self.opset, self.nodes, self.constants = opset, [], []
        self.inputs = [
            helper.make_tensor_value_info(f"x{i}", element, [batch, *s]) for i, s in enumerate(shapes)
        ]
        self._random = np.random.default_rng(0)

    def random(self, *shape, low=-0.6, high=0.6):
        return self._random.uniform(low, high, shape).astype(np.float32)

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand)
        name = f"constant{len(self.constants)}"
        self.constants.append(
            numpy_helper.from_array(array.astype("f" if array.dtype.kind == "f" else "q"), name)
        )
        return name

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, name="", **attributes):
            names = [f"value{len(self.nodes)}_{i}" for i in range(outputs)]
            self.nodes.append(
                helper.make_node(operator, [*map(self._name, inputs)], names, name, **attributes)
            )
            return names[0] if outputs == 1 else names

        return add

    def conv(self, x, channels, filters, size, group=1, **attributes):
        attributes.setdefault("pads", None if "auto_pad" in attributes else [size // 2] * 4)
        return self.Conv(x, self.random(filters, channels // group, size, size), group=group, **attributes)

    def norm(self, x, channels):
        statistics = self.random(channels), self.random(channels, low=0.5, high=2)
        return self.BatchNormalization(x, self.random(channels), self.random(channels), *statistics)

    def model(self, *outputs):
        infos = [helper.make_tensor_value_info(name, TensorProto.FLOAT, []) for name in outputs]
        graph = helper.make_graph(self.nodes, "graph", self.inputs, infos, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def save(self, path, *outputs, **options):
        onnx.save(self.model(*outputs), path, **options)
        return path


def resnet(g):
    x = g.Relu(g.norm(g.conv("x0", 3, 4, 3, strides=[2, 2], name="/conv1/Conv"), 4))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = g.norm(g.conv(g.Relu(g.conv(x, 4, 4, 3, name="/layer1/layer1.0/conv1/Conv")), 4, 4, 3), 4)
    x = g.Relu(g.Add(y, x, name="/layer1/layer1.0/Add"))
    x = g.Flatten(g.GlobalAveragePool(x, name="/avgpool/GlobalAveragePool"))
    return g.Gemm(x, g.random(5, 4), g.random(5), transB=1, name="/fc/Gemm")


def mobilenet(g):
    """With the ways in which exporters spell out padding, hard swish, squeeze-and-excitation and flattening."""
    x = g.conv(g.Pad("x0", [0, 0, 0, 0, 0, 0, 1, 1]), 3, 4, 3, pads=[0] * 4, strides=[2, 2])
    x = g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0)
    x = g.Clip(g.norm(g.conv(x, 4, 4, 3, group=4), 4), 0.0, 6.0)
    squeezed = g.Relu(g.conv(g.ReduceMean(x, axes=[2, 3]), 4, 2, 1))
    x = g.Mul(g.HardSigmoid(g.conv(squeezed, 2, 4, 1), alpha=1 / 6), x)
    x = g.HardSwish(g.Add(g.conv(x, 4, 6, 1), g.random(6, 1, 1)))
    x = g.Mul(x, g.HardSigmoid(x, alpha=1 / 6))
    rows = g.Unsqueeze(g.Gather(g.Shape(x), 0), [0])
    x = g.Reshape(x, g.Concat(rows, [-1], axis=0))
    return g.Softmax(g.Add(g.MatMul(x, g.random(6 * 16, 3)), g.random(3)))


def runtime_of(path):
    onnxruntime = import_oracle("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    # Its rewrites have had faults of their own, such as taking zeros for the padding of a maximum.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    runtime = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in runtime.get_inputs()]
    return lambda *inputs: runtime.run(None, dict(zip(names, inputs, strict=True)))


def infer(ini, weights, *inputs):
    """A list of outputs, all samples in one batch."""
    model = Model.load(ini, {"model.batch_size": len(inputs[0])}, threads=1).compile(training=False)
    if weights:
        model.load_weights(weights)
    # `infer` rejects these, but the layers must still treat them rightly.
    if not all(np.isfinite(x).all() for x in inputs):
        program = model._run.program("infer", len(inputs[0]))
        for feed, x in zip(program.inputs, inputs, strict=True):
            feed[...] = x.reshape(feed.shape)
        program.run()
        return list(program.results.values())
    outputs = model.infer(
        [x.reshape(-1, *s) for x, s in zip(inputs, model.input_shapes.values(), strict=True)]
    )
    return outputs if isinstance(outputs, list) else [outputs]


def random_weights(ini, path, seed=0):
    """Write a weight file in which nothing is zero, and return its values."""
    model, random = Model.load(ini, threads=1).compile(training=False), np.random.default_rng(seed)
    values = {
        name: random.uniform(0.5 if "variance" in name else -1, 1, array.shape).astype(np.float32)
        for name, array in model.get_weights().items()
    }
    model.set_weights(values).save(path)
    return values


def assert_same(found, expected, tolerance=1e-4):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.reshape(theirs.shape), theirs, rtol=tolerance, atol=tolerance)
