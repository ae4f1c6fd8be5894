"""`nntrainer quantize`, from a trained model to a directory that the other commands use."""

import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

from nntrainer_cli import Model
from nntrainer_cli.errors import RunError
from nntrainer_cli.quantizer import job
from tests.quantizer.support import CLASSIFIER, create_project, measure_error, predict, quantize, read_inputs
from tests.random_graphs import models
from tests.support import ROOT, at_minimum, compiled, needs_native, nntrainer, write_ini

MODEL = "[Model]\nloss = mse\nbatch_size = 8\n"
DENSE = "type = fully_connected\nunit = 8\n"
IMAGE = "[in]\ntype = input\ninput_shape = 3:6:6\n"
CONV = "type = conv2d\nfilters = 4\nkernel_size = 3\npadding = same\n"


@pytest.fixture
def path(tmp_path):
    return create_project(tmp_path / "float", CLASSIFIER)


@pytest.fixture
def int8_path(tmp_path):
    return tmp_path / "int8" / "model.ini"


def read_files(directory):
    return {each.name: each.read_bytes() for each in directory.iterdir()}


def test_the_result_has_the_metrics_of_eval_from_any_directory(path, int8_path, monkeypatch):
    monkeypatch.chdir(path.parent)
    result = nntrainer("quantize", "model.ini", "-o", "../int8", "--seed", 0, "--json").json
    monkeypatch.chdir("/")
    assert result["float32"] == nntrainer("eval", path, "--json").json
    assert result["int8"] == nntrainer("eval", int8_path, "--json").json
    assert (result["split"], result["calibration_samples"], result["float_layers"]) == ("valid", 36, {})
    assert sorted(read_files(int8_path.parent)) == ["model.ini", "model.safetensors"]
    assert compiled(int8_path).settings.compute_type == "INT8"
    assert [each["name"] for each in sorted(result["layer_errors"], key=str)] == [
        "conv",
        "hidden",
        "in",
        "out",
    ]
    assert 0 < measure_error(path, int8_path) < 0.05


def test_the_report_compares_the_two_models(path):
    outcome = quantize(path, "--keep-float", "hid*")
    lines = [line.split() for line in outcome.out.splitlines()]
    assert lines[0] == ["valid", "set,", "12", "samples", "float32", "int8", "change"]
    assert lines[2][:2] == ["accuracy", "100.00%"]
    assert "layers that lose most" in outcome.out and ["hidden", "--keep-float"] in lines
    assert "--float-head" in outcome.err


def test_validation_data_does_not_change_the_model(path, int8_path):
    arrays = list(np.load(path.parent / "data.npz").values())
    files = []
    for scale in (1, 100):
        np.savez(path.parent / "valid.npz", scale * arrays[0][:9] + 1, arrays[1][:9])
        validation = ["--set", "valid_set.type=numpy", "--set", "valid_set.path=valid.npz"]
        quantize(path, "--unset", "train_set.valid_split", *validation, "--force")
        files.append(read_files(int8_path.parent))
    assert files[0] == files[1]


def test_the_split_of_training_is_kept(path, int8_path):
    nntrainer("train", path, "--seed", 5)
    result = quantize(path, "--json").json
    assert result["float32"] == nntrainer("eval", path, "--json").json
    assert result["int8"] == nntrainer("eval", int8_path, "--json", "--seed", 9).json


STRUCTURES = {
    "an input shape on a convolution": (
        f"{MODEL}[a]\n{CONV}input_shape = 3:6:6\nactivation = hard_swish\n",
        [],
    ),
    "a repeat with a residual": (
        f"{MODEL}{IMAGE}[a]\n{CONV}[block]\ntype = repeat\ntimes = 2\nthrough = sum\n[conv]\n{CONV}"
        "[norm]\ntype = batch_normalization\n[sum]\ntype = addition\ninput_layers = block, norm\nactivation = relu\n",
        [],
    ),
    "shared weights and two inputs": (
        f"{MODEL}input_layers = right, left\n[left]\ntype = input\ninput_shape = 1:1:5\n[a]\n{DENSE}activation = tanh\n"
        f"[right]\ntype = input\ninput_shape = 1:1:5\n[b]\n{DENSE}shared_from = a\nactivation = relu\n"
        f"[both]\ntype = concat\ninput_layers = a, b\naxis = 3\n[out]\n{DENSE}",
        [],
    ),
    "two heads": (
        f"[Model]\nbatch_size = 8\nloss = mse\n{IMAGE}[a]\n{CONV}flatten = true\n[b]\n{DENSE}[size]\n"
        f"type = batch_normalization\n[c]\n{DENSE}input_layers = a\n[kind]\ntype = cross_softmax\n",
        [],
    ),
    "a U-Net": (
        f"[Model]\nbatch_size = 8\nloss = mse\n{IMAGE}[a]\n{CONV}activation = relu\n[b]\n{CONV}stride = 2\n"
        "[up]\ntype = upsample2d\nupsample = bilinear\nkernel_size = 2\n"
        "[t]\ntype = conv2dtranspose\ninput_layers = b\nfilters = 2\nkernel_size = 2\nstride = 2\n"
        f"[all]\ntype = concat\ninput_layers = a, up, t\naxis = 1\n[out]\n{CONV}[clip]\ntype = clip\nmin = -0.5\n",
        [],
    ),
    "a constant operand": (
        f"{MODEL}{IMAGE}[a]\n{CONV}[gain]\ntype = weight\ndim = 4:1:1\n[b]\ntype = multiply\ninput_layers = a, gain\n",
        [],
    ),
    "an embedding and an LSTM": (
        f"{MODEL}[in]\ntype = input\ninput_shape = 1:1:6\n[words]\ntype = embedding\nin_dim = 900\nout_dim = 5\n"
        f"[a]\n{DENSE}[memory]\ntype = lstm\nunit = 6\n[out]\n{DENSE}",
        ["words", "memory"],
    ),
    "a float32 and an int8 reader of the input": (
        f"{MODEL}[in]\ntype = input\ninput_shape = 1:1:8\n[a]\n{DENSE}[norm]\ntype = layer_normalization\naxis = 3\n"
        "input_layers = in\n[sum]\ntype = addition\ninput_layers = a, norm\n",
        ["norm"],
    ),
    "no loss": (f"[Model]\n{IMAGE}[a]\n{CONV}[out]\ntype = activation\nactivation = sigmoid\n", []),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_a_structure_keeps_its_outputs(name, tmp_path, int8_path):
    text, expected_float_layers = STRUCTURES[name]
    path = create_project(tmp_path / "float", text)
    result = quantize(path, "--unset", "train_set.valid_split", "--json").json
    assert list(result["float_layers"]) == expected_float_layers
    assert 0 < measure_error(path, int8_path) < 0.06
    original, quantized = compiled(path).signature, compiled(int8_path).signature
    assert list(original.inputs) == list(quantized.inputs) and original.head_names() == quantized.head_names()


@settings(
    max_examples=10, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(text=models())
def test_a_drawn_graph_has_the_output_error_that_was_measured(text, tmp_path_factory):
    text = text.replace("unit = 3\nactivation = softmax", "unit = 3").replace("loss = cross", "loss = mse")
    path = create_project(tmp_path_factory.mktemp("models") / "float", text)
    result = quantize(path, "--unset", "train_set.valid_split", "--json").json
    assert measure_error(path, path.parent.parent / "int8/model.ini") < 0.01 + 2 * result["output_error"]


def test_a_backbone_and_its_adapters_are_merged(path, tmp_path, int8_path):
    text = f"""{MODEL}lora_rank = 2
        [body]
        backbone = ../float/model.ini
        weights = ../float/float.safetensors
        keep_apart = true
        output_layer = hidden
        [head]
        {DENSE}"""
    tuned = create_project(tmp_path / "tuned", "\n".join(map(str.strip, text.splitlines())))
    quantize(tuned, "--unset", "train_set.valid_split")
    assert measure_error(tuned, int8_path) < 0.05
    shutil.rmtree(path.parent)
    assert (
        "lora" not in int8_path.read_text()
        and nntrainer("eval", int8_path, "--data", tuned.parent / "data.npz", "--json").json["samples"] == 48
    )


def test_experts_stay_float32_and_their_adapters_are_rejected(tmp_path, int8_path):
    layers = (
        "[in]\ntype = input\ninput_shape = 1:1:6\n[router]\ntype = expert_router\nunit = 2\n"
        "[up]\ntype = expert_gate_up\ninput_layers = in, router\nunit = 4\ntop_k = 2\n"
        f"[down]\ntype = expert_down\ninput_layers = up, router\nunit = 6\n[head]\n{DENSE}"
    )
    adapted = create_project(tmp_path / "adapted", f"{MODEL}lora_rank = 2\nlora_targets = up\n{layers}")
    assert "cannot merge the LoRA adapter" in quantize(adapted, status=2).err
    path = create_project(tmp_path / "float", MODEL + layers)
    assert quantize(path, "--json").json["float_layers"].keys() == {"router", "up", "down"}
    assert measure_error(path, int8_path) < 0.1


def test_a_kept_layer_has_its_float32_weights(path, int8_path):
    assert quantize(path, "--keep-float", "NORM", "--json").json["float_layers"] == {"conv": "--keep-float"}
    file_types = {name: weight.file_type for name, weight in compiled(int8_path).graph.weights.items()}
    assert (file_types["conv:filter"], file_types["hidden:weight"]) == (None, "QINT8")
    assert measure_error(path, int8_path) < 0.05


def test_a_float_head_trains_and_the_body_does_not(path, int8_path):
    assert quantize(path, "--float-head", "--json").json["float_layers"] == {"out": "--float-head"}
    assert not nntrainer("eval", int8_path).err
    before, base = Model.load(int8_path).get_weights(), (int8_path.parent / "base.safetensors").read_bytes()
    nntrainer("train", int8_path)
    after = Model.load(int8_path).get_weights()
    assert [name for name in before if (before[name] != after[name]).any()] == ["out:weight", "out:bias"]
    assert np.abs(before["out:weight"] - after["out:weight"]).max() < 0.01
    quantize(path, "--float-head", "--calibration-samples", 3, "--force")
    files = read_files(int8_path.parent)
    assert files["base.previous.safetensors"] == base != files["base.safetensors"]
    assert "model.previous.safetensors" in files


def test_the_threshold_of_an_anomaly_is_that_of_the_int8_scores(tmp_path, int8_path):
    options = "--task", "anomaly", "--label", "condition", "--group", "pump", "--window", 8
    nntrainer("init", ROOT / "datasets/pumps/logs", *options, "-o", tmp_path / "float")
    nntrainer("train", tmp_path / "float/model.ini", "--epochs", 1, "--threads", 1)
    result = quantize(tmp_path / "float/model.ini", "--calibration-samples", 200, "--json").json
    assert result["int8"] == nntrainer("eval", int8_path, "--json").json
    assert result["int8"]["threshold"] != result["float32"]["threshold"]
    assert result["int8"]["alarm_rate"] == result["float32"]["alarm_rate"]


def test_a_text_model_does_not_need_the_float32_directory(tmp_path, int8_path):
    project = shutil.copytree(ROOT / "tests/released/8f580e7/text", tmp_path, dirs_exist_ok=True)
    expected = quantize(project / "model/model.ini", "--json").json["int8"]
    shutil.rmtree(project / "model")
    assert nntrainer("eval", int8_path, "--json").json == expected


def create_fragile_project(directory, layers):
    """Its first input is so large that the others get the same code."""
    path = create_project(directory, f"{MODEL}[in]\ntype = input\ninput_shape = 1:1:8\n{layers}")
    x, _ = np.load(path.parent / "data.npz").values()
    x[..., 0] += 400
    np.savez(path.parent / "data.npz", x, predict(path, x)[0] + 0.01)
    return path


@pytest.fixture
def fragile_path(tmp_path):
    return create_fragile_project(tmp_path / "float", f"[a]\n{DENSE}[out]\n{DENSE}")


def test_a_large_loss_is_reported_with_what_to_try(fragile_path):
    outcome = quantize(fragile_path, "--json")
    assert outcome.json["large_loss"] and "clearly worse" in outcome.err
    assert "--epochs 5" in outcome.err and "--keep-float" in outcome.err


def test_the_layers_to_keep_include_a_concatenation_that_would_round_the_input(tmp_path):
    layers = f"[a]\n{DENSE}[both]\ntype = concat\ninput_layers = in, a\naxis = 3\n[out]\n{DENSE}"
    assert "--keep-float both" in quantize(create_fragile_project(tmp_path / "float", layers)).err


def test_training_improves_on_calibration(path, int8_path):
    calibrated = quantize(path, "--json").json
    outcome = quantize(path, "--epochs", 3, "--learning-rate", 1e-3, "--force", "--json")
    assert outcome.json["trained"] and "epoch 3/3" in outcome.err
    assert outcome.json["int8"]["loss"] < 0.99 * calibrated["int8"]["loss"]
    assert outcome.json["int8"] == nntrainer("eval", int8_path, "--json").json
    assert sorted(read_files(int8_path.parent)) == ["model.ini", "model.safetensors"]


def test_training_that_does_harm_leaves_the_calibrated_model(path, int8_path):
    quantize(path)
    expected = read_files(int8_path.parent)
    outcome = quantize(path, "--epochs", 1, "--learning-rate", 1, "--force", "--json")
    assert outcome.json["trained"] is False and "did not improve" in outcome.err
    assert read_files(int8_path.parent) == expected


def test_every_reason_is_given_at_once(tmp_path):
    path = write_ini(tmp_path, "[Model]\nsave_path = w.bin\n[in]\ntype = lstm\nunit = 2\ninput_shape = 1:3:2")
    options = "--epochs", 1, "--keep-float", "im"
    message = nntrainer("quantize", path, "-o", tmp_path / "int8", *options, status=2).err
    for reason in (
        "no convolution",
        "no [train_set]",
        "needs a loss",
        "im matches no layer",
        "no trained weights",
    ):
        assert reason in message
    assert list(tmp_path.iterdir()) == [path]


def test_a_model_with_nothing_left_to_quantize_is_refused(path, int8_path):
    message = quantize(path, "--keep-float", "conv", "--keep-float", "hidden", "--float-head", status=2).err
    assert "'hidden' would stay float32: --keep-float" in message and "'out' would stay" in message
    assert not int8_path.parent.exists()
    quantize(path)
    assert "in int8 already" in nntrainer("quantize", int8_path, "-o", path.parent / "again", status=2).err


def test_weights_that_were_calibrated_with_other_scales_give_a_warning(path, int8_path):
    other_directory = path.parent.parent / "other"
    quantize(path)
    nntrainer("quantize", path, "-o", other_directory, "--calibration-samples", 2)
    assert "calibrated" not in nntrainer("eval", int8_path).err
    result = nntrainer("eval", int8_path, "--weights", other_directory / "model.safetensors")
    assert "calibrated with other 'quantization' keys" in result.err


def test_files_are_replaced_only_on_request_and_all_at_once(path, int8_path, monkeypatch):
    assert "is an input" in nntrainer("quantize", path, "-o", path.parent, "--force", status=2).err
    quantize(path)
    expected = read_files(int8_path.parent)
    assert "pass --force" in quantize(path, status=2).err

    def fail(*arguments):
        raise RunError("the disk is full")

    monkeypatch.setattr(job.OutputDirectory, "stage_model", fail)
    quantize(path, "--force", "--calibration-samples", 2, status=1)
    assert read_files(int8_path.parent) == expected


@needs_native
def test_both_engines_give_the_same_codes(path, int8_path):
    quantize(path, "--engine", "numpy", "--check-memory")
    inputs = read_inputs(path)
    np.testing.assert_array_equal(*(predict(int8_path, inputs, engine=each) for each in ("numpy", "native")))


@needs_native
@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--epochs", 1]])
def test_the_minimum_budget_holds_and_changes_no_byte(options, tmp_path, int8_path):
    layers = "".join(
        f"[conv{index}]\ntype = conv2d\nfilters = 128\nkernel_size = 3\npadding = same\n"
        f"[norm{index}]\ntype = batch_normalization\nactivation = relu\n"
        for index in range(12)
    )
    path = create_project(tmp_path / "float", f"{MODEL}{IMAGE}{layers}flatten = true\n[out]\n{DENSE}")
    quantize(path, *options)
    expected = read_files(int8_path.parent)
    outcome = at_minimum("quantize", path, "-o", int8_path.parent, "--force", "--threads", 1, *options)
    assert "wrote" in outcome.out and read_files(int8_path.parent) == expected
