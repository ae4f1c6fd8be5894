"""`export -o model.tflite` of int8 models: TFLite Micro gives our codes."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

from nntrainer_cli.interchange.tflite.file import read_tflite
from nntrainer_cli.ops.activation import FUNCTIONS
from tests.compiler.int8.support import start_run, write_model
from tests.compiler.int8.test_pass import CASES, CONV, IMAGE
from tests.interchange.tflite.int8_graphs import draw_int8_file
from tests.interchange.tflite.lite import channels_first
from tests.interchange.tflite.runtimes import (
    assert_batch_resizes,
    count_operators,
    create_litert_runner,
    create_micro_runner,
    predict,
)
from tests.interchange.tflite.test_int8_import import MLPERF_MODELS, draw_samples, run_micro
from tests.support import compiled, nntrainer

MODELS = {name: layers for name, (layers, _) in CASES.items()}
MODELS |= {
    f"{name} alone": f"{IMAGE} f activation activation={name} q=B" for name in FUNCTIONS if name != "none"
}
MODELS |= {
    "tanh at its own scale": f"{IMAGE} f activation activation=tanh q=0.0078125,0",
    "relu6 at one scale": "in input input_shape=40 q=0.1,-60; f activation activation=relu6",
    "one unit": "fc fully_connected input_shape=9 unit=1 inq=A q=B",
    "padded average": CONV + "p pooling2d pooling=average pool_size=3 stride=2 padding=1 activation=relu",
    "padded maximum": CONV + "p pooling2d pooling=max pool_size=3 stride=2 padding=1",
    "padded convolution": IMAGE + "c conv2d filters=6 groups=3 kernel_size=3 stride=2 padding=1 q=B",
    "dilated transpose": CONV + "up conv2dtranspose filters=2 kernel_size=2 stride=2 dilation=2,1 q=A",
    "float32 convolution": IMAGE + "c conv2d filters=4 kernel_size=3 activation=relu; i identity q=A;"
    "d conv2d filters=2 kernel_size=1 q=B",
    "float32 dense layer": "f fully_connected input_shape=9 unit=24; i identity q=A; g fully_connected unit=8 q=B",
    "nearest": CONV + "up upsample2d upsample=nearest kernel_size=3,2",
}


def infer_codes(ini, weights, inputs):
    overrides = {"model.compute_type": "INT8", "model.batch_size": str(len(inputs[0]))}
    program = start_run(ini, weights, overrides=overrides).program("infer", len(inputs[0]))
    for array, x in zip(program.inputs, inputs, strict=True):
        array[...] = x
    program.run()
    return [y.copy() for y in program.results.values()]


def export_and_infer(directory, layers):
    ini, weights = write_model(directory, layers)
    nntrainer("export", ini, "--weights", weights, "-o", directory / "model.tflite")
    random = np.random.default_rng(0)
    inputs = [
        random.normal(0, 2, (16, *dims)).astype(np.float32)
        for dims in compiled(ini).signature.inputs.values()
    ]
    return directory / "model.tflite", inputs, infer_codes(ini, weights, inputs)


@pytest.mark.parametrize("name", MODELS)
def test_micro_gives_our_codes_and_so_does_an_import(name, tmp_path):
    path, inputs, expected = export_and_infer(tmp_path, MODELS[name])
    is_mask = name == "pixel softmax"
    for actual, y in zip(predict(create_micro_runner, path, *inputs, is_mask=is_mask), expected, strict=True):
        np.testing.assert_array_equal(actual, y)
    for actual, y in zip(
        predict(create_litert_runner, path, *inputs, is_mask=is_mask), expected, strict=True
    ):
        np.testing.assert_allclose(actual, y, atol=0.1)
    assert_batch_resizes(path, *inputs)
    nntrainer("import", path, "-o", tmp_path / "back", "--no-verify")
    if is_mask:
        expected = [y.transpose(0, 3, 1, 2) for y in expected]
    outputs = infer_codes(tmp_path / "back/model.ini", tmp_path / "back/model.safetensors", inputs)
    for actual, y in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(actual, y)


@pytest.mark.parametrize(
    ("name", "types"), [("residual", {"int8", "int32"}), ("float layer", {"int8", "int32", "float32"})]
)
def test_inputs_and_outputs_are_codes(name, types, tmp_path):
    graph = read_tflite(export_and_infer(tmp_path, MODELS[name])[0])
    assert [each.type for each in (*graph.inputs, *graph.outputs)] == ["int8", "int8"]
    assert {x.type for operator in graph.operators for x in operator.inputs} == types


def test_a_float32_export_of_a_quantized_model_says_so(tmp_path):
    ini, weights = write_model(tmp_path, MODELS["dense"])
    options = "--weights", weights, "--set", "model.compute_type=FP32"
    assert "compute_type=INT8" in nntrainer("export", ini, "-o", tmp_path / "m.tflite", *options).err
    assert read_tflite(tmp_path / "m.tflite").inputs[0].type == "float32"


def export_again(original, directory):
    """Import the int8 file `original` and export it. Return the new file, which gives the same codes."""
    nntrainer("import", original, "-o", directory / "imported", "--no-verify")
    path = directory / "exported.tflite"
    nntrainer("export", directory / "imported/model.ini", "-o", path, "--set", "model.compute_type=INT8")
    x, expected = run_micro(original, draw_samples(original, 4))
    [dims] = compiled(directory / "imported/model.ini").signature.inputs.values()
    x = channels_first(x).reshape(-1, *dims)
    for actual, y in zip(predict(create_micro_runner, path, x), expected, strict=True):
        np.testing.assert_array_equal(actual.ravel(), channels_first(y).ravel())
    return path


@pytest.mark.filterwarnings("ignore:.*codes stand for")
@pytest.mark.parametrize("name", MLPERF_MODELS)
def test_mlperf_tiny_is_exported_with_its_own_operators(name, shared, tmp_path):
    original = shared / f"examples/mlperf-tiny/{name}.tflite"
    path = export_again(original, tmp_path)
    assert count_operators(path) == count_operators(original)
    assert path.stat().st_size <= original.stat().st_size


@pytest.mark.filterwarnings("ignore:.*codes stand for")
@pytest.mark.parametrize("example_count", [15, pytest.param(300, marks=pytest.mark.slow)])
def test_drawn_graphs_keep_their_codes(example_count, tmp_path_factory):
    @settings(
        max_examples=example_count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=HealthCheck,
    )
    @given(draw_int8_file())
    def check(content):
        directory = tmp_path_factory.mktemp("drawn")
        (directory / "original.tflite").write_bytes(content)
        export_again(directory / "original.tflite", directory)

    check()
