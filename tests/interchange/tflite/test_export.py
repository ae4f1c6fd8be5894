"""`export -o model.tflite` of float32 models, compared with LiteRT and TFLite Micro."""

import json

import numpy as np
import pytest

from nntrainer_cli.config.model_file import layer_sections, read_sections
from nntrainer_cli.interchange.tflite.file import read_tflite
from tests.interchange.huggingface.encoders import support as encoders
from tests.interchange.huggingface.encoders.test_families import inputs_of
from tests.interchange.onnx.test_onnx_export import ALL_CASES
from tests.interchange.support import assert_same, infer, random_weights
from tests.interchange.tflite.lite import Lite, interpreter, mobilenet, run_lite
from tests.interchange.tflite.runtimes import RUNNERS, assert_batch_resizes, count_operators, predict
from tests.layers.cases import DECODER_CASES, RANGES, TYPES, Case, section
from tests.support import nntrainer, nntrainer_process, write_ini

MORE_CASES = [
    Case("pooling2d", "pooling=average pool_size=3 stride=2 padding=1", "2:6:8"),
    Case("pooling2d", "pooling=max pool_size=3 stride=2 padding=1", "2:6:8"),
    Case("conv2d", "filters=6 kernel_size=3 groups=3 dilation=2 padding=same", "3:5:6"),
    Case("conv2dtranspose", "filters=2 kernel_size=2 stride=2"),
    Case("conv2dtranspose", "filters=2 kernel_size=4 stride=2 padding=1 activation=relu"),
    Case("conv2dtranspose", "filters=2 kernel_size=1,2 stride=3 padding=same"),
    Case("concat", "axis=1", " ".join(["1:2:2"] * 12)),
    Case("log_mel", "n_fft=4 hop_length=5 n_mels=1", "1:1:20"),
    Case("log_mel", "n_fft=512 hop_length=161 n_mels=40", "1:1:4000"),
    Case("log_mel", "n_fft=32 hop_length=32 n_mels=3 f_max=5000", "1:1:32"),
    Case("pow", "exponent=-5", "2:3:4+"),
]
#: What is not exported, with the reason.
REFUSED = {
    Case("cast", "tensor_dtype=FP16"): "cannot round to float16",
    **dict.fromkeys(DECODER_CASES, "has no TFLite form"),
}
#: What cannot be imported again, with the reason.
ONE_WAY = {
    Case("bigram_embedding", "vocabulary=7 unit=3", "1:1:6<9000"): "FLOOR_MOD",
    Case("weight", "dim=2:1:3 weight_name=w", ""): "on constants alone",
    Case("input", "normalization=true"): "REDUCE_MIN",
}


def export_model(directory, text, status=0):
    ini, weights, path = (
        write_ini(directory, text),
        directory / "weights.safetensors",
        directory / "model.tflite",
    )
    random_weights(ini, weights)
    result = nntrainer("export", ini, "--weights", weights, "-o", path, status=status)
    return ini, weights, path, result


def draw_inputs(case, sample_count=1):
    random, inputs = np.random.default_rng(0), []
    for dims, suffix in case.input_buffers.values():
        shape = (sample_count, *[1, 1, *map(int, dims.split(":"))][-3:])
        values = (
            random.uniform(*RANGES[suffix], shape)
            if suffix in RANGES
            else random.integers(int(suffix[1:]), size=shape)
        )
        inputs.append(values.astype(np.float32))
    return inputs


def test_every_layer_type_has_a_case():
    assert {case.type for case in (*ALL_CASES, *DECODER_CASES)} == TYPES


@pytest.mark.parametrize("case", [*ALL_CASES, *DECODER_CASES, *MORE_CASES], ids=str)
def test_each_layer_agrees_with_both_runtimes_and_imports_again(case, tmp_path):
    ini, weights, path, result = export_model(tmp_path, case.model(), status=2 * (case in REFUSED))
    if case in REFUSED:
        assert REFUSED[case] in result.err and not path.exists()
        return
    inputs = draw_inputs(case)
    expected = infer(ini, weights, *inputs)
    is_mask = case.type == "cross_pixel"
    for create_runner in RUNNERS:
        actual = predict(create_runner, path, *inputs, is_mask=is_mask)
        assert [y.shape for y in actual] == [y.shape for y in expected]
        assert_same(actual, expected)
    assert_batch_resizes(path, *draw_inputs(case, 3))
    imported = nntrainer("import", path, "-o", tmp_path / "back", "--no-verify", status=2 * (case in ONE_WAY))
    assert ONE_WAY.get(case, "") in imported.err
    if case not in ONE_WAY:
        actual = infer(tmp_path / "back/model.ini", tmp_path / "back/model.safetensors", *inputs)
        assert_same([y.transpose(0, 2, 3, 1) for y in actual] if is_mask else actual, expected)


def assert_runtimes_agree(ini, weights, path, x):
    for create_runner in RUNNERS:
        assert_same(predict(create_runner, path, x), infer(ini, weights, x))


def test_an_image_model_has_no_transpose_and_no_separate_normalization(tmp_path):
    ini, weights, path, _ = export_model(
        tmp_path,
        section("model", "")
        + section("stem", "type=conv2d input_shape=3:8:6 filters=4 kernel_size=3 padding=same")
        + section("norm", "type=batch_normalization activation=relu6")
        + section("depthwise", "type=conv2d filters=4 groups=4 kernel_size=3 padding=same")
        + section("sum", "type=addition input_layers=norm,depthwise activation=relu")
        + section("joined", "type=concat axis=1 input_layers=sum,norm")
        + section("pool", "type=pooling2d pooling=max pool_size=2 stride=2 flatten=true")
        + section("scores", "type=fully_connected unit=5 lora_rank=2"),
    )
    kinds = "CONV_2D DEPTHWISE_CONV_2D ADD CONCATENATION MAX_POOL_2D RESHAPE FULLY_CONNECTED"
    graph = read_tflite(path)
    assert [operator.kind for operator in graph.operators] == kinds.split()
    assert [(each.name, each.shape) for each in (*graph.inputs, *graph.outputs)] == [
        ("stem", (1, 8, 6, 3)),
        ("scores", (1, 5)),
    ]
    assert graph.inputs[0].signature == (-1, 8, 6, 3)
    constants = [x for operator in graph.operators for x in operator.inputs if x.data[1]]
    assert not any(x.data[0] % 16 for x in constants)
    assert_runtimes_agree(ini, weights, path, np.random.default_rng(0).normal(size=(3, 3, 8, 6)).astype("f"))
    assert interpreter(path.read_bytes()).get_signature_list() == {
        "serving_default": {"inputs": ["stem"], "outputs": ["scores"]}
    }


def test_a_result_that_is_also_read_before_its_activation_is_not_fused(tmp_path):
    ini, weights, path, _ = export_model(
        tmp_path,
        section("model", "")
        + section("conv", "type=conv2d input_shape=2:3:4 filters=2 kernel_size=1")
        + section("norm", "type=batch_normalization")
        + section("relu", "type=activation activation=relu input_layers=conv")
        + section("sum", "type=addition input_layers=norm,relu"),
    )
    assert count_operators(path)["CONV_2D"] == 1
    assert_runtimes_agree(ini, weights, path, np.random.default_rng(0).normal(size=(2, 2, 3, 4)).astype("f"))


def test_a_query_that_sees_no_key_gives_no_nan(tmp_path):
    case = Case("multi_head_attention", "num_heads=2", "1:3:4 1:5:3 1:5:2 1:3:5")
    ini, weights, path, _ = export_model(tmp_path, case.model())
    inputs = draw_inputs(case)
    inputs[3][0, 0, 1] = inputs[3][0, 0, :, 2] = -np.inf
    for create_runner in RUNNERS:
        assert_same(predict(create_runner, path, *inputs), infer(ini, weights, *inputs))


def test_log_mel_of_a_second_of_audio_is_small_and_imports_as_that_layer(tmp_path):
    keys = "sample_rate=16000 n_fft=512 win_length=400 hop_length=160 n_mels=40 f_min=20 f_max=7600"
    text = section("model", "") + section("clip", "type=input input_shape=16000")
    text += section("spectrogram", f"type=log_mel {keys}")
    ini, weights, path, _ = export_model(tmp_path, text)
    assert path.stat().st_size < 96 << 10
    time = np.arange(16000) / 16000
    clip = 0.5 * np.sin(2e4 * time**2) + np.random.default_rng(0).normal(0, 0.01, 16000)
    assert_runtimes_agree(ini, weights, path, (clip * (time < 0.8)).astype("f").reshape(1, 1, 1, -1))
    nntrainer("import", path, "-o", tmp_path / "back", "--verify")
    layer = layer_sections(read_sections(tmp_path / "back/model.ini"))[1]
    assert layer.name == "spectrogram"
    assert all(
        float(layer.text(key)) == float(value) for key, value in (each.split("=") for each in keys.split())
    )


@pytest.mark.parametrize(
    ("old", "new"), [(b"16 4 3 ", b"14 4 3 "), (b"16 4 3 ", b"16 0 3 "), (b"log_mel;1", b"log_mel;x")]
)
def test_a_description_that_differs_from_the_operators_is_ignored(old, new, tmp_path):
    path = export_model(tmp_path, Case("log_mel", "n_fft=16 hop_length=4 n_mels=3", "1:1:40").model())[2]
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))
    assert "LOG (" in nntrainer("import", path, "-o", tmp_path / "back", status=2).err


@pytest.mark.parametrize("name", ["bert, three poolings", "roberta", "dinov2", "resnet"])
def test_pretrained_encoders(name, tmp_path):
    ini, path = encoders.imported(tmp_path, name), tmp_path / "model.tflite"
    inputs, expected = inputs_of(name, ini), encoders.reference(name)["outputs"]
    nntrainer("export", ini, "-o", path)
    x = inputs.reshape(4, *inputs.shape[1:-1] or (1, 1), -1).astype("f")
    for create_runner in RUNNERS:
        encoders.assert_outputs(predict(create_runner, path, x)[0], expected)
    nntrainer("import", path, "-o", back := tmp_path / "back", "--no-verify")
    encoders.assert_outputs(infer(back / "model.ini", back / "model.safetensors", x)[0], expected)


def test_a_tflite_backbone_keeps_its_input_shape(tmp_path):
    lite = Lite((8, 8, 3))
    original = lite.save(tmp_path / "net.tflite", mobilenet(lite))
    ini = write_ini(tmp_path, "[Model]\n[net]\nbackbone = net.tflite\ninput_shape = 8:8:3")
    nntrainer("export", ini, "-o", path := tmp_path / "model.tflite")
    assert "TRANSPOSE" not in count_operators(path)
    x = lite.random(2, 8, 8, 3)
    assert_same(run_lite(path, x), run_lite(original, x))


def test_class_names_stay_text_and_are_imported_again(tmp_path):
    names = ['a";b', "gr\u00f6\u00dfe %s", "x/../\\y"]
    (tmp_path / "t.jsonl").write_text(
        "".join(json.dumps({"a": n % 3 + n / 70, "y": names[n % 3]}) + "\n" for n in range(30))
    )
    nntrainer("init", tmp_path / "t.jsonl", "-o", tmp_path / "out", "--label", "y")
    nntrainer("train", tmp_path / "out/model.ini", "--epochs", 1)
    result = nntrainer("export", tmp_path / "out/model.ini", "-o", path := tmp_path / "model.tflite")
    assert "or use --with-preprocessing" in result.err
    assert sorted(json.loads(read_tflite(path).read_metadata("nntrainer"))["classes"]) == names
    nntrainer("import", path, "-o", tmp_path / "back")
    assert "x/../" in (tmp_path / "back/model.safetensors").read_text(errors="replace")


def test_every_reason_is_given_at_once_and_nothing_is_written(tmp_path):
    (tmp_path / "own.py").write_text(
        "from nntrainer_cli import plugin\n"
        "class Twice(plugin.Kernel):\n"
        "    def run(self, x, y): y[...] = 2 * x\n"
        "@plugin.register('twice')\n"
        "class Layer(plugin.Layer):\n"
        "    def forward(self, ctx, x): return Twice()(x)\n"
    )
    ini = write_ini(
        tmp_path,
        section("model", "")
        + section("a", "type=twice input_shape=1:1025:2")
        + section("b", "type=cast tensor_dtype=FP16")
        + section("c", "type=activation activation=relu")
        + section("d", "type=rnn unit=1"),
    )
    plugin, weights = ("--plugin", tmp_path / "own.py"), tmp_path / "w.safetensors"
    random_weights(write_ini(tmp_path, ini.read_text().replace("twice", "identity"), "plain.ini"), weights)
    error = nntrainer_process(
        "export", ini, *plugin, "--weights", weights, "-o", tmp_path / "m.tflite", status=2
    ).err
    assert (
        all(reason in error for reason in ("[a] type = twice", "float16", "1025 steps"))
        and "[c]" not in error
    )
    assert not list(tmp_path.glob("*tflite*"))
