"""An imported int8 file gives TFLite Micro's codes under `compute_type = INT8`, or the import says why it cannot."""

import importlib.util
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

from nntrainer_cli import Model
from nntrainer_cli.config.ini import read_ini
from nntrainer_cli.interchange.tflite.file import read_tflite
from nntrainer_cli.ops import int8_arithmetic
from tests.interchange.tflite.int8_graphs import draw_int8_file
from tests.interchange.tflite.lite import Lite, channels_first, mobilenet
from tests.oracles import import_oracle
from tests.support import at_minimum, needs_native, nntrainer, write_ini

micro = import_oracle("tflite_micro.python.tflite_micro.runtime")
pytestmark = [needs_native, pytest.mark.filterwarnings("ignore:.*codes stand for")]

INT8 = {"model.compute_type": "INT8"}
ADD_FACTOR = int8_arithmetic.Int8Add.output_factor.fget
MLPERF_MODELS = ("kws_ref_model", "pretrainedResnet_quant", "vww_96_int8", "ad01_int8")


def to_values(tensor, codes):
    scale, zero_point = tensor.grid() if tensor.is_quantised else (1, 0)
    return (codes.astype(np.float32) - zero_point) * np.float32(scale)


def run_micro(path, codes):
    """Return the values that the input's `codes` stand for, and those of each output."""
    graph, results = read_tflite(path), []
    interpreter = micro.Interpreter.from_file(str(path), arena_size=1 << 24)
    for sample in codes:
        interpreter.set_input(sample[None], 0)
        interpreter.invoke()
        results.append([to_values(y, interpreter.get_output(index)) for index, y in enumerate(graph.outputs)])
    return to_values(graph.inputs[0], codes), [np.concatenate(parts) for parts in zip(*results, strict=True)]


def draw_samples(path, sample_count):
    (x,), random = read_tflite(path).inputs, np.random.default_rng(0)
    shape = (sample_count, *x.shape[1:])
    return (
        random.normal(0, 3, shape).astype("f")
        if x.type == "float32"
        else random.integers(256, size=shape).astype(x.type)
    )


def infer(ini, x, overrides, engine="native"):
    model = Model.load(ini, overrides | {"model.batch_size": min(len(x), 16)}, engine=engine, threads=1)
    model.compile(training=False)
    if (weights := ini.with_suffix(".safetensors")).exists():
        model.load_weights(weights)
    outputs = model.infer(x.reshape(-1, *next(iter(model.input_shapes.values()))))
    return outputs if isinstance(outputs, list) else [outputs]


def assert_equal(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours.reshape(theirs.shape), theirs)


def import_model(path, *options, status=0):
    return nntrainer("import", path, "-o", path.parent / "out", *options, status=status)


def check_drawn_file(directory, content):
    path = directory / "m.tflite"
    path.write_bytes(content)
    x, expected = run_micro(path, draw_samples(path, 3))
    assert "exactly" not in import_model(path, "--no-verify").err
    ini, backbone = directory / "out/model.ini", write_ini(directory, "[Model]\n[net]\nbackbone = m.tflite")
    for engine in ("numpy", "native"):
        assert_equal(infer(ini, channels_first(x), INT8, engine), map(channels_first, expected))
    assert_equal(infer(backbone, x, INT8), expected)
    # In float32 a backbone is converted without its roundings. That matters only where it takes a range for relu6's.
    results = [y for operator in read_tflite(path).operators for y in operator.outputs]
    if any(6.01 < y.bounds()[1] < 6.03 for y in results):
        return
    for ours, theirs, output in zip(
        infer(ini, channels_first(x), {}), infer(backbone, x, {}), expected, strict=True
    ):
        theirs = channels_first(theirs.reshape(output.shape))
        np.testing.assert_allclose(
            ours.reshape(theirs.shape), theirs, atol=1e-4 * max(1, np.abs(theirs).max())
        )


@pytest.mark.parametrize("example_count", [25, pytest.param(500, marks=pytest.mark.slow)])
def test_drawn_graphs_give_tflite_micros_codes(example_count, tmp_path_factory):
    @settings(
        max_examples=example_count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=HealthCheck,
    )
    @given(draw_int8_file())
    def check(content):
        check_drawn_file(tmp_path_factory.mktemp("drawn"), content)

    check()


@pytest.mark.parametrize("sample_count", [4, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MLPERF_MODELS)
def test_mlperf_tiny_gives_tflite_micros_codes(name, sample_count, shared, tmp_path):
    """Noise saturates a softmax, so half of the samples are smooth, with a contrast that varies."""
    path = shared / f"examples/mlperf-tiny/{name}.tflite"
    nntrainer("import", path, "-o", tmp_path, "--no-verify")
    codes = draw_samples(path, sample_count)
    smooth = np.random.default_rng(1).normal(size=codes[::2].shape)
    for axis in range(1, max(2, codes.ndim - 1)):
        smooth = smooth.cumsum(axis) / np.sqrt(codes.shape[axis])
    zero_point = read_tflite(path).inputs[0].grid()[1]
    contrast = np.linspace(10, 100, len(smooth)).reshape(-1, *[1] * (codes.ndim - 1))
    codes[::2] = np.clip(smooth * contrast + max(zero_point, 0), -128, 127)
    x, expected = run_micro(path, codes)
    for engine in ("numpy", "native"):
        assert_equal(infer(tmp_path / "model.ini", channels_first(x), INT8, engine), expected)


@pytest.fixture
def net(tmp_path):
    t = Lite((8, 8, 3))
    return t.save(tmp_path / "net.tflite", mobilenet(t), kind="int8")


def test_verification_is_exact(net, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            int8_arithmetic.Int8Add, "output_factor", property(lambda kernel: 1.01 * ADD_FACTOR(kernel))
        )
        assert "differs from TFLite Micro's" in import_model(net, status=1).err
    assert not (net.parent / "out").exists()
    result = import_model(net, "--json").json
    assert (result["max_difference"], result["compared_compute_type"]) == (0, "INT8")


def test_without_tflite_micro_only_float32_is_said_to_be_verified(net, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "tflite_micro" and find_spec(name))
    result = import_model(net, "--verify")
    assert "not compared with TFLite Micro" in result.err and "only for Linux on x86-64" in result.err
    assert "differ from LiteRT's by at most" in result.out and "INT8" not in result.out


def write_operator(path, build, dtype="int8", output=(0.05, 0), shape=(4, 4, 2)):
    t = Lite(shape)
    y = build(t)
    t.grid(0, dtype, 0.05, 0)
    t.grid(y, dtype, *output)
    t.tensors[y].shape = [1, *shape]
    path.write_bytes(t.content(y))
    return path


def test_an_abort_of_tflite_micro_is_a_warning(tmp_path):
    """It aborts where the sum of a softmax's exponentials reaches 512."""
    softmax = {"Softmax": {"beta": 1.0}}
    path = write_operator(
        tmp_path / "m.tflite", lambda t: t.SOFTMAX(0, **softmax), "int8", (1 / 256, -128), (9000,)
    )
    assert "TFLite Micro cannot run it" in import_model(path).err


@pytest.mark.parametrize(
    ("build", "dtype", "output", "cause"),
    [
        (lambda t: t.ADD(0, 0, Add={}, name="sum"), "uint8", (0.1, 0), "ADD: arithmetic in uint8 ('sum')"),
        (lambda t: t.ADD(0, 0, Add={}), "int16", (0.1, 0), "ADD: arithmetic in int16"),
        (lambda t: t.RELU6(0), "int8", (6 / 255, -128), "RELU6: a change of scale"),
        (lambda t: t.TANH(0), "int8", (0.01, 0), "TANH: a result whose scale"),
        (lambda t: t.conv(0, 2, 2, 1), "int8", (0.05, 0), "CONV_2D: weights other than int8"),
        (lambda t: t.SQUARE(0, name="net/power/Square"), "int8", (0.2, 0), "stay in float32: power"),
    ],
)
def test_what_cannot_be_exact_is_named(build, dtype, output, cause, tmp_path):
    result = import_model(write_operator(tmp_path / "m.tflite", build, dtype, output))
    assert "compute_type = INT8 cannot give this file's codes exactly" in result.err and cause in result.err
    assert "INT8" not in result.out + (tmp_path / "out/model.ini").read_text()


def test_a_bin_file_gets_the_float32_numbers(net, tmp_path):
    nntrainer("import", net, "-o", tmp_path / "m.bin", "--no-verify")
    assert "quantization" not in (tmp_path / "m.ini").read_text() and (tmp_path / "m.bin").exists()


def test_a_float_file_gets_no_quantization(tmp_path):
    t = Lite((8, 8, 3))
    result = import_model(t.save(tmp_path / "m.tflite", mobilenet(t)))
    assert "INT8" not in result.err and "quantization" not in (tmp_path / "out/model.ini").read_text()


@pytest.mark.parametrize("compute_type", ["FP32", "INT8"])
def test_init_puts_a_trainable_head_on_an_int8_file(compute_type, net, tmp_path):
    x = np.random.default_rng(0).uniform(-1, 1, (20, 3, 8, 8)).astype("f")
    np.savez(tmp_path / "data.npz", x=x, y=np.arange(20) % 2)
    nntrainer("init", tmp_path / "data.npz", "--from", net, "-o", run := tmp_path / "run")
    assert read_ini(run / "model.ini")["pretrained"].text("output_layer") == "mean_range"
    keys = "--set", f"model.compute_type={compute_type}"
    if compute_type == "FP32":
        keys += "--set", "pretrained.unfreeze=stem", "--set", "model.cache_features=false"
    nntrainer("train", run / "model.ini", "--epochs", 2, "--threads", 1, *keys)
    assert nntrainer("eval", run / "model.ini", "--json", *keys).json["loss"] < 2


@pytest.mark.slow
def test_a_head_on_an_int8_backbone_keeps_to_its_budget(shared, tmp_path):
    np.random.default_rng(0).random((16, 640 + 2), "f").tofile(tmp_path / "train.dat")
    shutil.copy(shared / "examples/mlperf-tiny/ad01_int8.tflite", tmp_path)
    text = """
        [Model]
        compute_type = INT8
        loss = mse
        batch_size = 4
        [Optimizer]
        type = sgd
        learning_rate = 1e-7
        [net]
        backbone = ad01_int8.tflite
        [head]
        type = fully_connected
        unit = 2
        [train_set]
        type = file
        path = train.dat
    """
    at_minimum("train", write_ini(tmp_path, text), "--threads", 1)


def test_a_channel_whose_scale_is_zero_gives_the_zero_point(tmp_path):
    def build(t):
        y = t.conv(0, 2, 2, 1)
        _, filters, bias = t.operators[0][1].inputs
        t.grid(filters, "int8", [0.01, 0.01], 0)
        t.grid(bias, "int32", [5e-4, 5e-4], 0)
        t.tensors[filters].quantization.scale[0] = 0
        return y

    result = import_model(write_operator(tmp_path / "m.tflite", build, output=(0.05, 7)))
    assert "equal TFLite Micro's" in result.out
