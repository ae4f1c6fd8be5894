"""Exported int8 models give the codes of `nntrainer infer`."""

import ctypes
import re

import numpy as np
import pytest

from nntrainer_cli.ops.int8 import Quantization
from tests.compiler.int8.support import write_model
from tests.interchange.c.support import QUICK, export, run, with_samples
from tests.interchange.c.test_firmware import SANITIZERS
from tests.layers.cases import section
from tests.support import needs_native, nntrainer, write_ini

pytestmark = needs_native

MODELS = {
    "pooling": "x input input_shape=3:6:5 q=A; pool pooling2d pooling=max pool_size=2,2 stride=1,1",
    "elementwise": "x input input_shape=3:6:5 q=A; y activation activation=tanh q=C",
    "two_inputs": """
        a input input_shape=2:4:4 q=A; b input input_shape=2:4:4 q=B; sum addition from=a,b q=B
        pool pooling2d pooling=average pool_size=2,2; other activation from=a activation=sigmoid q=P""",
    "dense": """
        x input input_shape=1:1:70 q=A; hidden fully_connected unit=19 activation=relu q=C
        out fully_connected unit=5 activation=softmax pre=B q=P""",
    "residual": """
        x input input_shape=3:11:9 q=A; stem conv2d filters=8 kernel_size=3,3 padding=same q=B
        depth conv2d filters=8 groups=8 kernel_size=3,3 padding=same activation=relu q=C
        point conv2d filters=8 kernel_size=1,1 q=A; sum addition from=stem,point q=B
        down conv2d filters=5 kernel_size=3,3 stride=2,2 q=A""",
    "concat": """
        x input input_shape=3:12:12 q=A; a conv2d filters=9 kernel_size=1,1 q=B
        b conv2d from=x filters=16 kernel_size=1,1 q=B; join concat from=a,b axis=1 q=B""",
    "chain": "x input input_shape=4:6:40 q=A;"
    + "".join(f"c{index} conv2d filters=4 kernel_size=3,3 padding=same q=A;" for index in range(8)),
}


def export_model(directory, layers, target="portable"):
    ini, weights = write_model(directory, layers)
    return ini, weights, export(ini, "--weights", weights, "--threads", 1, target=target)


def draw_samples(project, count=12):
    return np.random.default_rng(1).normal(0, 1.5, (count, int(project.constant("INPUT_SIZE")))).astype("<f4")


def infer_in_python(ini, weights, samples):
    """Return the outputs of `nntrainer infer`, a row for each sample."""
    samples.tofile(path := ini.with_name("inputs.dat"))
    nntrainer("infer", ini, path, "--no-labels", "--weights", weights, "-o", ini.with_name("y.npy"))
    return np.load(ini.with_name("y.npy")).reshape(len(samples), -1)


class Library:
    """The functions of a project, in this process."""

    def __init__(self, project):
        path = project.build(f"{QUICK} -fPIC", goal="libmodel.a", objects="pic").directory / "model.so"
        run(
            "cc",
            "-shared",
            "-Wl,--whole-archive",
            path.with_name("libmodel.a"),
            "-Wl,--no-whole-archive",
            "-lm",
            "-o",
            path,
        )
        self.functions, self.header = ctypes.CDLL(path), (project.directory / "include/model.h").read_text()
        memory = np.full(int(project.constant("ARENA_BYTES")) + 64, 0xA5, np.uint8)
        self.arena = memory[-memory.ctypes.data % 64 :]
        assert self.call("self_test") == 0

    def call(self, name, *arrays):
        return getattr(self.functions, f"model_{name}")(
            *(x.ctypes.data_as(ctypes.c_void_p) for x in (self.arena, *arrays))
        )

    def get_list(self, name):
        return [
            float(each)
            for each in re.findall(r"[-+.\de]+", re.search(rf"#define MODEL_{name} (.*)", self.header)[1])
        ]

    def convert_to_codes(self, side, values):
        """Return the codes of one sample's `values`, with each image channels-last."""
        shapes = np.array(self.get_list(f"{side}_SHAPES"), int).reshape(-1, 3)
        parts = np.split(values, np.cumsum(shapes.prod(axis=1))[:-1])
        settings = zip(
            parts, shapes, self.get_list(f"{side}_SCALES"), self.get_list(f"{side}_ZERO_POINTS"), strict=True
        )
        return np.concatenate(
            [
                Quantization(scale, zero_point).quantize(part).reshape(shape).transpose(1, 2, 0).ravel()
                for part, shape, scale, zero_point in settings
            ]
        )


@pytest.mark.parametrize(
    ("name", "target"),
    [*((name, "portable") for name in MODELS), pytest.param("residual", "host", marks=pytest.mark.slow)],
)
def test_floats_and_codes_equal_those_of_infer(name, target, tmp_path):
    ini, weights, project = export_model(tmp_path, MODELS[name], target)
    assert not project.metadata["trains"]
    library, samples = Library(project), draw_samples(project)
    for sample, expected in zip(samples, infer_in_python(ini, weights, samples), strict=True):
        output, codes = np.empty_like(expected), np.empty(expected.size, np.int8)
        assert library.call("predict", sample, output) == 0 and output.tobytes() == expected.tobytes()
        assert library.call("predict_int8", library.convert_to_codes("INPUT", sample), codes) == 0
        np.testing.assert_array_equal(codes, library.convert_to_codes("OUTPUT", expected))
    for position, value in ((0, np.nan), (-1, np.inf), (5, -np.inf)):
        assert (
            library.call(
                "predict", np.where(samples[0] == samples[0, position], np.float32(value), 0), output
            )
            == 2
        )


def test_the_arena_holds_the_input_codes_and_no_floats(tmp_path):
    _, _, project = export_model(tmp_path, MODELS["pooling"].replace("3:6:5", "3:40:40"))
    assert project.metadata["arena_bytes"] < 2.2 * 3 * 40 * 40
    library = Library(project)
    library.functions.model_get_int8_input.restype = ctypes.c_void_p
    inside = library.arena[library.call("get_int8_input") - library.arena.ctypes.data :]
    codes, outputs = (
        library.convert_to_codes("INPUT", draw_samples(project)[0]),
        np.empty((2, 3 * 39 * 39), np.int8),
    )
    assert library.call("predict_int8", codes, outputs[0]) == 0
    inside[: codes.size] = codes.view(np.uint8)
    assert library.call("predict_int8", inside, outputs[1]) == 0
    np.testing.assert_array_equal(*outputs)


def test_a_long_chain_of_convolutions_needs_little_more_than_one(tmp_path):
    (tmp_path / "one").mkdir()
    single = export_model(tmp_path / "one", MODELS["chain"].partition("c1")[0])[2]
    chain = export_model(tmp_path, MODELS["chain"])[2]
    assert chain.metadata["arena_bytes"] < 1.13 * single.metadata["arena_bytes"]


def test_a_concatenation_overlaps_its_largest_part(tmp_path):
    assert export_model(tmp_path, MODELS["concat"])[2].metadata["arena_bytes"] < (25 + 9 + 6) * 12 * 12


def test_the_minimum_budget_is_met_with_the_same_codes(tmp_path):
    ini, weights, project = export_model(tmp_path, MODELS["residual"])
    options = "--weights", weights, "--memory-budget"
    command = "export", ini, "-o", tmp_path / "none", "--format", "c", "--target", "portable"
    minimum = int(re.search(r"--memory-budget (\d+)", nntrainer(*command, *options, 1, status=3).err)[1])
    tight, samples = export(ini, *options, minimum, directory="tight").build(), draw_samples(project)
    assert tight.metadata["arena_bytes"] == minimum <= project.metadata["arena_bytes"]
    assert tight.infer(samples).tobytes() == infer_in_python(ini, weights, samples).tobytes()


@pytest.mark.firmware
@pytest.mark.parametrize(
    ("name", "target", "compiler", "flags", "emulator"),
    [
        ("residual", "aarch64", "aarch64-linux-gnu-gcc", "-O1 -Werror", ("qemu-aarch64",)),
        ("residual", "arm32", "arm-linux-gnueabihf-gcc", "-O1 -Werror -marm -march=armv6+fp", ("qemu-arm",)),
        *((name, "portable", "cc", SANITIZERS, ()) for name in ("residual", "concat", "chain")),
    ],
    ids=["aarch64", "arm32", "sanitized_residual", "sanitized_concat", "sanitized_chain"],
)
def test_other_builds_give_the_same_codes(name, target, compiler, flags, emulator, tmp_path):
    ini, weights, project = export_model(tmp_path, MODELS[name], target)
    project.build(flags, compiler).emulator = emulator
    project.model("test")
    samples = draw_samples(project)
    assert project.infer(samples).tobytes() == infer_in_python(ini, weights, samples).tobytes()


def train_and_quantize(ini, *options):
    nntrainer("train", ini, "--steps", 3)
    nntrainer("quantize", ini, "-o", ini.with_name("int8"), *options)
    return ini.with_name("int8") / "model.ini"


SETTINGS = section("model", "loss=mse batch_size=4 save_path=w.safetensors") + section(
    "optimizer", "type=sgd learning_rate=0.01"
)


@pytest.mark.slow
def test_scaled_images_round_as_in_infer_at_the_boundaries_between_codes(tmp_path):
    layers = "x input input_shape=3:9:9 q=A; pool pooling2d pooling=max pool_size=1,2 stride=1,2"
    ini, weights = write_model(tmp_path, layers)
    scale, mean, std = 1 / 255, np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    keys = (
        f"type=file path=data.dat scale={scale} mean={','.join(map(str, mean))} std={','.join(map(str, std))}"
    )
    ini.write_text(ini.read_text() + section("train_set", keys))
    halves = np.random.default_rng(0).integers(-100, 100, (20, 3, 81)) + 0.5
    samples = ((halves * 0.03 * std[:, None] + mean[:, None]) / scale).astype("<f4").reshape(20, -1)
    project = export(ini, "--weights", weights, "--threads", 1, target="host").build(
        "-Werror"
    )  # with fused multiply-adds
    assert project.infer(samples).tobytes() == infer_in_python(ini, weights, samples).tobytes()


@pytest.mark.parametrize("keys", ["label=y normalize_labels=true", "false_alarm_rate=0.1 valid_split=0.3"])
def test_a_table_with_large_offsets_gives_the_predictions_of_infer(keys, tmp_path):
    rows = np.random.default_rng(0).normal((101325, 20, 500), (0.5, 3, 90), (300, 3)).round(3)
    np.savetxt(tmp_path / "t.csv", rows, "%.3f", ",", header="a,b,y", comments="")
    layers = section("hidden", "type=fully_connected input_shape=1:1:2 unit=6 activation=tanh")
    layers += section("out", f"type=fully_connected unit={1 if 'label' in keys else 2}")
    data = section("train_set", f"type=csv path=t.csv features=a,b normalize=true {keys}")
    ini = train_and_quantize(write_ini(tmp_path, SETTINGS + layers + data))
    nntrainer("infer", ini, tmp_path / "t.csv", "-o", tmp_path / "expected.npy")
    expected = np.load(tmp_path / "expected.npy").ravel()
    np.testing.assert_allclose(export(ini).build().infer(rows[:, :2]).ravel(), expected, rtol=2e-6)


@pytest.mark.slow
def test_a_float_head_trains_and_its_files_open_in_nntrainer_and_on_other_targets(tmp_path):
    layers = section(
        "conv", "type=conv2d input_shape=2:5:5 filters=4 kernel_size=3,3 activation=relu flatten=true"
    )
    float_ini = with_samples(tmp_path, SETTINGS + layers + section("out", "type=fully_connected unit=3"), 12)
    ini, data = train_and_quantize(float_ini, "--float-head"), tmp_path / "data.dat"
    project = export(ini, "--set", "model.online_updates=plain").build()
    assert project.metadata["trains"] and list(project.metadata["float_layers"]) == ["out"]
    project.model("test")
    project.model("train", data, "-o", state := tmp_path / "learned.state")
    project.model("convert", state, "-o", weights := tmp_path / "learned.safetensors")
    samples = draw_samples(project)
    outputs = project.infer(samples, "--weights", weights)
    np.testing.assert_allclose(outputs, infer_in_python(ini, weights, samples), 1e-5, 1e-6)
    assert abs(outputs - project.infer(samples)).max() > 1e-4
    other = export(ini, "--threads", 1, target="host", directory="host").build()
    np.testing.assert_allclose(other.infer(samples, "--weights", state), outputs, 1e-5, 1e-6)


def test_a_float32_export_of_a_quantized_model_says_so(tmp_path):
    ini, weights = write_model(tmp_path, MODELS["dense"])
    options = "--weights", weights, "--format", "c", "--set", "model.compute_type=FP32"
    assert "compute_type=INT8" in nntrainer("export", ini, "-o", tmp_path / "project", *options).out
