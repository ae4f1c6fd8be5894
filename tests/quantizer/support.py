"""Small float32 models with drawn weights and data, and the steps of `quantize` on them."""

import textwrap

import numpy as np

from nntrainer_cli import Model
from nntrainer_cli.jobs.infer_arrays import infer_arrays
from nntrainer_cli.jobs.options import Options
from nntrainer_cli.jobs.persistence.weights import trained_weights
from nntrainer_cli.jobs.workloads import plain_workload
from nntrainer_cli.memory.plan import MemoryOptions, make_plan
from nntrainer_cli.quantizer.editable import create_editable_model
from nntrainer_cli.runtime.run import Run
from tests.support import compiled, nntrainer, write_ini

SAMPLE_COUNT = 48
DATA = "[train_set]\ntype = numpy\npath = data.npz\nvalid_split = 0.25\n"
CLASSIFIER = """
    [Model]
    loss = cross
    batch_size = 8
    [Optimizer]
    type = adam
    [in]
    type = input
    input_shape = 2:6:6
    [conv]
    type = conv2d
    filters = 6
    kernel_size = 3
    disable_bias = true
    [norm]
    type = batch_normalization
    activation = relu
    flatten = true
    [hidden]
    type = fully_connected
    unit = 12
    activation = relu
    [out]
    type = fully_connected
    unit = 3
    activation = softmax
"""


def draw_weight(name, shape, generator):
    """Normalization gets statistics far from its initial ones, so that a wrong fold shows."""
    if name.endswith(("variance", "gamma")):
        return generator.uniform(0.5, 2, shape)
    fan_in = np.prod(shape[1:]) if len(shape) == 4 else max(shape)
    return generator.normal(0, 0.3 if len(shape) == 1 else fan_in**-0.5, shape)


def create_project(directory, text, sample_count=SAMPLE_COUNT, data=DATA):
    """Write the model, drawn weights, and data whose labels are the model's own predictions. Return the model file."""
    text = textwrap.dedent(text).replace("[Model]", "[Model]\nsave_path = float.safetensors")
    directory.mkdir(exist_ok=True)
    path, generator = write_ini(directory, text + "\n" + data), np.random.default_rng(0)
    model = Model.load(path, threads=1).compile(training=False).initialize()
    model.set_weights(
        {name: draw_weight(name, w.shape, generator) for name, w in model.get_weights().items()}
    )
    model.save(directory / "float.safetensors")
    signature = compiled(path).signature
    inputs = [
        generator.integers(signature.indices[name].limit, size=(sample_count, *dims))
        if name in signature.indices
        else generator.standard_normal((sample_count, *dims), np.float32)
        for name, dims in signature.inputs.items()
    ]
    outputs = to_list(model.infer(inputs))
    labels = [
        y.argmax(axis=3).reshape(len(y), -1) if name in signature.class_labels else y
        for name, y in zip(signature.labels, outputs, strict=False)
    ]
    np.savez(directory / "data.npz", *inputs, *labels)
    return path


def to_list(outputs):
    return outputs if isinstance(outputs, list) else [outputs]


def read_inputs(path):
    arrays = np.load(path.parent / "data.npz")
    return list(arrays.values())[: len(compiled(path).signature.inputs)]


def predict(path, inputs, **options):
    return to_list(Model.load(path, threads=1, **options).compile(training=False).infer(inputs))


def quantize(path, *options, **expectations):
    """Quantize into the directory `int8` beside the model's own."""
    output = path.parent.parent / "int8"
    return nntrainer("quantize", path, "-o", output, "--threads", 1, *options, **expectations)


def measure_error(path, other_path):
    """Return the RMS difference of two models' outputs on the first one's data, over their standard deviation."""
    inputs = read_inputs(path)
    pairs = zip(predict(path, inputs), predict(other_path, inputs), strict=True)
    return max(np.sqrt(np.mean((y - expected) ** 2)) / expected.std() for expected, y in pairs)


def load_editable(path):
    model = compiled(path)
    return create_editable_model(model, trained_weights(model, None).sources, path)


def infer_editable(editable, inputs):
    model = editable.compile()
    run = Run(
        make_plan(model, plain_workload(model, "infer"), Options(threads=1).target(model), MemoryOptions())
    )
    run.write(editable.get_sources())
    return infer_arrays(run, inputs)
