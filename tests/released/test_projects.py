"""The model directories that each release trained or imported open here, and compute what they did there."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from tests.interchange.c.support import export
from tests.released import exports
from tests.released.model_api import collect_model_results
from tests.released.projects import MODEL_FILE
from tests.released.results import find_differences, parse_output
from tests.released.weight_files import PORTABLE
from tests.support import nntrainer

EXPECTED = {
    path.parent: json.loads(path.read_text(encoding="utf-8"))
    for path in sorted(Path(__file__).parent.glob("*/*/expected.json"))
}
#: Every preprocessing field of version 1 of the weight record.
RECORD_1_FIELDS = """
    features tokenizer text window categories vocabulary bins dates flag_missing pictures sounds scale mean std edges
    fill resize fit resample picture_mean picture_std sample_rate classes mask_colours head_classes label label_mean
    label_std horizon false_alarm_rate threshold multi_label layout inputs labels head_labels group stride split_seed
"""
RUN_FILES = ("model/model.safetensors", "model/last.safetensors")


def parametrize_projects(key, present=True):
    """Run a test on each project whose expected.json has a non-empty `key`, or lacks one if not `present`."""
    directories = [
        directory for directory, expected in EXPECTED.items() if bool(expected.get(key)) == present
    ]
    ids = [f"{directory.parent.name}-{directory.name}" for directory in directories]
    return pytest.mark.parametrize("expected", directories, ids=ids, indirect=True)


@pytest.fixture
def expected(request, tmp_path, monkeypatch):
    """Change to a copy of the project, and return its expected.json."""
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return EXPECTED[request.param]


@pytest.fixture
def without_training_data(expected):
    for path in list(Path().glob("train*")):
        path.rename(f"moved-{path}")


def read_record(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["nntrainer"])


def assert_matches(expected_output, actual_output):
    differences = list(find_differences(expected_output, actual_output, tolerance=1e-4, allow_new_keys=True))
    assert not differences, "\n".join(differences[:20])


def assert_commands_match(commands, *options):
    for command in commands:
        outcome = nntrainer(*command["arguments"], *options)
        assert "warning" not in outcome.err
        output = parse_output(command["arguments"], outcome.out)
        if "engine" in output:
            output["engine"] = command["output"]["engine"]
        assert_matches(command["output"], output)


def assert_weights_match(expected_weights, path):
    actual_weights = load_file(path)
    for name, values in expected_weights.items():
        np.testing.assert_allclose(actual_weights[name], values, rtol=1e-4, atol=1e-4, err_msg=name)


def test_the_projects_store_every_preprocessing_field():
    stored_fields = set()
    for path in Path(__file__).parent.glob("8f580e7/*/model/last.safetensors"):
        stored_fields |= read_record(path)["preprocessing"].keys()
    assert stored_fields == set(RECORD_1_FIELDS.split())


@parametrize_projects("commands")
def test_infer_eval_and_generate(expected, without_training_data, engine):
    assert_commands_match(expected["commands"], "--engine", engine, "--threads=1")


@parametrize_projects("model_api")
def test_model_api(expected, without_training_data):
    assert_matches(
        expected["model_api"]["output"], collect_model_results(*expected["model_api"]["arguments"])
    )


@parametrize_projects("training")
def test_eval_uses_the_stored_validation_split(expected):
    assert_commands_match(expected["training"]["evaluation"], *PORTABLE, "--seed=5")


@parametrize_projects("training")
def test_a_mid_epoch_checkpoint_resumes_to_the_weights_of_the_unbroken_run(expected):
    unbroken_weights = {name: load_file(name) for name in RUN_FILES}
    for name in RUN_FILES:
        if read_record(name)["epoch"] == 2:
            Path(name).unlink()
    Path("mid-epoch.ckpt").replace("model/last.safetensors.ckpt")
    outcome = nntrainer("train", MODEL_FILE, *PORTABLE, "--resume")
    assert f"resuming in epoch 2, at update {expected['training']['steps_per_epoch'] + 1}" in outcome.err
    assert all("decay_steps" in line for line in outcome.err.splitlines() if "warning" in line)
    for name in RUN_FILES:
        assert_weights_match(unbroken_weights[name], name)
    assert_commands_match(expected["commands"][:1], *PORTABLE)


@parametrize_projects("training")
def test_a_finished_run_resumes_for_another_epoch(expected):
    outcome = nntrainer("train", MODEL_FILE, *PORTABLE, "--resume", "--epochs=3", "--json")
    assert "resuming after epoch 2" in outcome.err
    assert outcome.json["steps"] == expected["training"]["steps_per_epoch"]


@parametrize_projects("training")
def test_retraining_on_new_data_keeps_the_preprocessing(expected):
    """Only the threshold of an anomaly model is fitted again."""
    Path("model/model.safetensors").rename("start.safetensors")
    data_path = expected["training"]["data"].replace("train", "new")
    options = [f"--set=train_set.path={Path(data_path).absolute()}", "--set=train_set.valid_split=0.5"]
    nntrainer("train", MODEL_FILE, *PORTABLE, *options, "--weights=start.safetensors", "--epochs=1")
    stored = dict(expected["model_api"]["output"]["preprocessing"])
    stored.pop("threshold", None)
    assert_matches(stored, collect_model_results(*expected["model_api"]["arguments"])["preprocessing"])


@parametrize_projects("onnx")
def test_onnx_export(expected, without_training_data):
    for each in expected["onnx"]:
        nntrainer("export", MODEL_FILE, "-o", "model.onnx", "--force", *each["options"])
        assert_matches(each["output"], exports.run_onnx_model("model.onnx"))


@parametrize_projects("commands")
def test_exported_weights_give_the_same_results(expected, without_training_data):
    nntrainer("export", MODEL_FILE, "-o", "exported.safetensors")
    assert_commands_match(expected["commands"][:1], *PORTABLE, "--weights=exported.safetensors")


@parametrize_projects("onnx", present=False)
@pytest.mark.parametrize("output_format", ["peft", "hf", "gguf"])
def test_an_exported_language_model_imports_with_the_same_loss(
    expected, without_training_data, output_format
):
    path = f"exported.{output_format}"
    options = {
        "peft": ["--format=peft"],
        "hf": ["--format=hf", "--quantize=FP32"],
        "gguf": ["--quantize=FP32"],
    }
    nntrainer("export", MODEL_FILE, "-o", path, *options[output_format])
    base_files = [*Path().glob("model/pretrained/model.ini"), *Path().glob("base/model.ini")]
    nntrainer("import", path, *(base_files if output_format == "peft" else []), "-o", "imported")
    evaluation = nntrainer("eval", "imported/model.ini", "--data=new.jsonl", *PORTABLE, "--json").json
    assert_matches(expected["commands"][0]["output"], evaluation)


@parametrize_projects("c")
def test_a_c_state_block_loads_into_a_new_export(expected, without_training_data):
    directory = export(Path(MODEL_FILE).absolute(), directory="../c").build().directory.resolve()
    assert_matches(expected["c"]["exported"], exports.predict_in_c(directory))
    for name in ("device.state", "device.safetensors"):
        assert_matches(expected["c"][name], exports.predict_in_c(directory, "--weights", name))
    exports.run_c_program(directory, "convert", "device.state", "-o", "converted.safetensors")
    assert_weights_match(load_file("device.safetensors"), "converted.safetensors")
    exports.write_c_samples(directory, "samples.dat")
    exports.run_c_program(directory, "train", "samples.dat", "--weights", "device.state", "-o", "next.state")
    assert exports.predict_in_c(directory, "--weights", "next.state") != expected["c"]["device.state"]
