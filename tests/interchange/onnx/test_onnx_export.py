"""`export -o model.onnx`, held to ONNX Runtime."""

import json
from collections import Counter

import numpy as np
import onnx
import pytest

from nntrainer_cli.config.model_file import layer_sections, read_sections
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.ops.activation import ACTIVATIONS
from tests.interchange.support import VERIFY, assert_same, infer, random_weights, runtime_of
from tests.layers.cases import CASES, DECODER_CASES, LOSS_CASES, LSTM_CELL, QKV, RANGES, SEQUENCE, TYPES, Case
from tests.support import ROOT, nntrainer, nntrainer_process, write_ini

MORE_CASES = [
    Case("input", "normalization=true"),
    Case("cast", "tensor_dtype=FP16"),
    Case("centroid_knn", "num_class=3"),
    Case("constant_derivative"),
    Case("log_mel", "n_fft=64 win_length=51 hop_length=24 n_mels=7 f_min=90", "2:1:200"),
    Case("fully_connected", "unit=2 distribute=true activation=relu", SEQUENCE),
    Case("batch_normalization", "distribute=true", SEQUENCE),
    Case("rnn", "unit=3 hidden_state_activation=relu return_sequences=true", SEQUENCE),
    Case("lstm", "unit=2 bidirectional=true return_sequences=true hidden_state_activation=elu", SEQUENCE),
    Case("lstm", "unit=2 hidden_state_activation=sigmoid recurrent_activation=tanh", SEQUENCE),
    Case("lstmcell", "unit=3 hidden_state_activation=softmax", LSTM_CELL, outputs=2),
    Case("gru", "unit=2 recurrent_activation=hard_sigmoid", SEQUENCE),
    Case("gru", "unit=2 recurrent_activation=hard_sigmoid reset_after=false", SEQUENCE),
    Case("gru", "unit=2 reset_after=false hidden_state_activation=relu", SEQUENCE),
    Case("gru", "unit=2 integrate_bias=true", SEQUENCE),
    Case("attention", "", "2:3:4 2:5:4"),
    Case("pooling2d", "pooling=max pool_size=2 stride=3 padding=0,2,1,0", "2:5:4"),
    Case("token_embedding", "vocabulary=9000 unit=2", "1:1:40<9000"),
]
ALL_CASES = [*CASES, *LOSS_CASES, *MORE_CASES]
#: What cannot be imported again, with the reason.
ONE_WAY = {
    Case("bigram_embedding", "vocabulary=7 unit=3", "1:1:6<9000"): "unsupported operators",
    Case("layer_normalization", "axis=0,2"): "the samples of a batch",
    Case("weight", "dim=2:1:3 weight_name=w", ""): "does not depend on the input",
}


def exported(directory, text):
    ini, weights, path = (
        write_ini(directory, text),
        directory / "weights.safetensors",
        directory / "model.onnx",
    )
    random_weights(ini, weights)
    nntrainer("export", ini, "--weights", weights, "-o", path)
    onnx.checker.check_model(path, full_check=True)
    return ini, weights, path


def test_every_layer_type_and_activation_has_a_case():
    assert {case.type for case in (*ALL_CASES, *DECODER_CASES)} == TYPES
    assert all(any(f"activation={name}" in case.keys.split() for case in CASES) for name in ACTIVATIONS)


@pytest.mark.parametrize("case", ALL_CASES, ids=str)
def test_agrees_with_onnx_runtime_and_imports_again(case, tmp_path):
    ini, weights, path = exported(tmp_path, case.model())
    run, random = runtime_of(path), np.random.default_rng(1)
    back = tmp_path / "back.ini", tmp_path / "back.safetensors"
    way_back = nntrainer("import", path, "-o", back[0], "--no-verify", status=2 * (case in ONE_WAY))
    assert ONE_WAY.get(case, "") in way_back.err
    for batch_size in (1, 5):
        inputs = []
        for dims, suffix in case.input_buffers.values():
            shape = (batch_size, *[1, 1, *map(int, dims.split(":"))][-3:])
            values = (
                random.uniform(*RANGES[suffix], shape)
                if suffix in RANGES
                else random.integers(int(suffix[1:]), size=shape)
            )
            inputs.append(values.astype(np.float32))
        ours, theirs = infer(ini, weights, *inputs), run(*inputs)
        assert [y.shape for y in ours] == [y.shape for y in theirs]
        assert_same(theirs, ours)
        if way_back.status == 0:
            assert_same(infer(*back, *inputs), ours)


def test_a_query_that_sees_no_key_gives_no_nan(tmp_path):
    ini, weights, path = exported(
        tmp_path, Case("multi_head_attention", "num_heads=2", f"{QKV} 1:3:5").model()
    )
    shapes = (3, 4), (5, 3), (5, 2), (3, 5)
    inputs = [np.random.default_rng(0).normal(size=(2, 1, *shape)).astype(np.float32) for shape in shapes]
    inputs[3][0, 0, 1] = inputs[3][1, 0, :, 2] = -np.inf
    assert_same(runtime_of(path)(*inputs), infer(ini, weights, *inputs))


def test_lora_is_merged_and_recurrence_is_one_operator(tmp_path):
    text = (
        "[model]\n[rnn]\ntype=lstm\nunit=3\ninput_shape=5:4\n[out]\ntype=fully_connected\nunit=2\nlora_rank=1"
    )
    graph = onnx.load(exported(tmp_path, text)[2]).graph
    operators = [node.op_type for node in graph.node]
    assert (operators.count("LSTM"), operators.count("Gemm")) == (1, 1)
    assert not any("lora" in tensor.name for tensor in graph.initializer)
    assert [each.name for each in (*graph.input, *graph.output)] == ["rnn", "out"]


@pytest.mark.parametrize("name", ["cnn", "resnet", "lstm", "transformer"])
def test_whole_models(name, tmp_path):
    ini, weights, path = ROOT / "configs" / f"fashion_{name}.ini", tmp_path / "w.bin", tmp_path / "m.onnx"
    nntrainer("train", ini, "--smoke", "--steps", 1, "--batch-size", 2, "--save", weights)
    nntrainer("export", ini, "--weights", weights, "-o", path)
    shape = [dim.dim_value or 3 for dim in onnx.load(path).graph.input[0].type.tensor_type.shape.dim]
    x = np.random.default_rng(0).random(shape, np.float32)
    assert_same(runtime_of(path)(x), infer(ini, weights, x))
    nntrainer("import", path, "-o", tmp_path / "back.ini", "--verify")
    types = [
        Counter(section.text("type") for section in layer_sections(read_sections(each)))
        for each in (ini, tmp_path / "back.ini")
    ]
    for kind in ("conv2d", "lstm", "multi_head_attention", "layer_normalization"):
        assert types[0][kind] == types[1][kind]


def test_classes_and_preprocessing_survive_the_way_out_and_back(tmp_path):
    ini, weights, path = ROOT / "configs" / "fashion_cnn.ini", tmp_path / "w.bin", tmp_path / "m.onnx"
    nntrainer(
        "train", ini, "--steps", 1, "--save", weights, "--set", f"model.save_best_path={tmp_path / 'b.bin'}"
    )
    assert "apply its scale" in nntrainer("export", ini, "--weights", weights, "-o", path).err
    record = json.loads(onnx.load(path).metadata_props[0].value)
    assert record["classes"][1] == "trouser"
    nntrainer("import", path, "-o", tmp_path / "back.bin", VERIFY)
    stored = json.loads((tmp_path / "back.bin.json").read_text())["preprocessing"]
    assert Preprocessing.from_record(stored, "back.bin").to_keys() == record


def test_all_external_layers_are_named_and_a_plugin_of_known_kernels_is_not(tmp_path):
    (tmp_path / "own.py").write_text(
        "from nntrainer_cli import plugin\n"
        "class Twice(plugin.Kernel):\n"
        "    def run(self, x, y): y[...] = 2 * x\n"
        "@plugin.register('twice')\n"
        "class Layer(plugin.Layer):\n"
        "    def forward(self, ctx, x): return Twice()(x)\n"
        "@plugin.register('square')\n"
        "class Square(plugin.Layer):\n"
        "    def forward(self, ctx, x): return plugin.combine('multiply', x, x)\n"
    )
    ini = write_ini(tmp_path, "[model]\n[a]\ntype=twice\ninput_shape=3\n[b]\ntype=square\n[c]\ntype=twice")
    error = nntrainer_process(
        "export", ini, "--plugin", tmp_path / "own.py", "-o", tmp_path / "m.onnx", status=2
    ).err
    assert "[a] type = twice" in error and "[c] type = twice" in error and "[b]" not in error
    assert not (tmp_path / "m.onnx").exists()
