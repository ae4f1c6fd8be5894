"""No default overwrites or ignores a trained model."""

import numpy as np
import pytest

from nntrainer_cli import Model
from nntrainer_cli.errors import InputError
from tests.interchange.huggingface.decoders.support import checkpoint
from tests.support import nntrainer, write_ini
from tests.training.runs import SAVES, UNCOUPLED, files_in, settings, write_run

TRIAL_FILES = {"trial.safetensors", "trial.best.safetensors", "trial.safetensors.ckpt"}


@pytest.fixture
def trained(tmp_path):
    model = write_run(tmp_path, SAVES)
    nntrainer("train", model)
    return model


@pytest.mark.parametrize("method", ["option", "set", "extends", "api"])
def test_another_save_path_redirects_every_file(trained, tmp_path, method):
    before, name = files_in(tmp_path / "out"), "trials/trial.safetensors"
    if method == "api":
        Model.load(trained, overrides={"model.save_path": name}).train(epochs=1)
    else:
        child = write_ini(tmp_path, f"[Model]\nextends = model.ini\nsave_path = {name}", "child.ini")
        arguments = {
            "option": [trained, "--save", tmp_path / name],
            "set": [trained, "--set", f"model.save_path={name}"],
            "extends": [child],
        }
        assert "trial.best.safetensors" in nntrainer("train", *arguments[method], "--epochs", 1).out
    assert files_in(tmp_path / "out") == before
    assert files_in(tmp_path / "trials").keys() == TRIAL_FILES


def test_an_explicit_best_path_is_kept(trained, tmp_path):
    trial = tmp_path / "trials/trial.safetensors"
    nntrainer("train", trained, "--epochs", 1, "--save", trial, "--set", "model.save_best_path=chosen.bin")
    assert (tmp_path / "chosen.bin").exists()
    assert not trial.with_name("trial.best.safetensors").exists()


def test_saving_to_the_models_own_path_updates_its_best_weights(trained, tmp_path):
    before = files_in(tmp_path / "out")
    nntrainer("train", trained, "--epochs", 1, "--seed", 1, "--save", tmp_path / "out/last.bin")
    assert files_in(tmp_path / "out")["best.bin"] != before["best.bin"]


def test_aborted_runs_keep_the_trained_model(trained, tmp_path):
    best = (tmp_path / "out/best.bin").read_bytes()
    for options in (["--steps", 1], ["--epochs", 1], ["--steps", 2]):
        nntrainer("train", trained, "--seed", 1, *options)
        assert (tmp_path / "out/best.previous.bin").read_bytes() == best
    nntrainer("train", trained, "--weights", tmp_path / "out/best.previous.bin")
    nntrainer("train", trained, "--weights", tmp_path / "out/best.previous.bin")
    assert (tmp_path / "out/best.previous.bin").read_bytes() == best


def test_a_further_call_of_train_keeps_the_earlier_model(trained, tmp_path):
    best, model = (tmp_path / "out/best.bin").read_bytes(), Model.load(trained, seed=1)
    for _ in range(2):
        model.train()
        assert (tmp_path / "out/best.previous.bin").read_bytes() == best


def test_weights_that_have_predicted_are_not_replaced_by_a_later_file(tmp_path):
    path = write_run(tmp_path, SAVES)
    used, unused = Model.load(path).initialize(), Model.load(path)
    inputs = np.ones((2, *next(iter(used.input_shapes.values()))))
    expected = used.infer(inputs)
    with pytest.raises(InputError, match="no trained weights"):
        unused.infer(inputs)
    nntrainer("train", path)
    np.testing.assert_array_equal(used.infer(inputs), expected)
    np.testing.assert_array_equal(unused.infer(inputs), Model.load(path).infer(inputs))


def test_a_run_that_fails_before_its_first_save_changes_nothing(trained, tmp_path):
    (tmp_path / "out/last.bin.ckpt").write_bytes(b"a checkpoint that cannot be read")
    before = files_in(tmp_path / "out")
    options = settings(optimizer__learning_rate=1e30, norm__trainable=False)
    assert "will be kept as" in nntrainer("train", trained, *options, status=1).err
    assert files_in(tmp_path / "out") == before


def test_a_run_without_validation_does_not_leave_stale_best_weights(trained, tmp_path):
    best, data = (tmp_path / "out/best.bin").read_bytes(), tmp_path / "valid.npz"
    trained.write_text(trained.read_text().replace("[valid_set]", "[test_set]"))
    nntrainer("train", trained, "--seed", 1)
    assert (
        nntrainer("infer", trained, data).out
        == nntrainer("infer", trained, data, "--weights", tmp_path / "out/last.bin").out
    )
    assert (tmp_path / "out/best.previous.bin").read_bytes() == best


@pytest.mark.parametrize("command", ["init", "import"])
def test_a_forced_command_keeps_the_trained_model_and_never_uses_it(tmp_path, command):
    table, directory = tmp_path / "table.csv", tmp_path / "project"
    table.write_text("a,y\n" + "".join(f"{row % 7}.5,{'pq'[row % 2]}\n" for row in range(40)))
    nntrainer("init", table, "--label", "y", "-o", directory)
    nntrainer("train", directory / "model.ini", "--epochs", 1)
    predictions = nntrainer("infer", directory / "model.ini", table).out
    if command == "init":
        assert (
            "model.previous.ini" in nntrainer("init", table, "--label", "a", "-o", directory, "--force").out
        )
        assert "train first" in nntrainer("infer", directory / "model.ini", table, status=2).err
    else:
        nntrainer("import", checkpoint(tmp_path / "source"), "-o", directory, "--force")
    assert not list(directory.glob("last.safetensors*"))
    previous = [
        directory / "model.previous.ini",
        table,
        "--weights",
        directory / "model.previous.safetensors",
    ]
    assert nntrainer("infer", *previous).out == predictions


def test_the_best_adapter_is_tested_when_it_is_not_the_last(tmp_path):
    nntrainer("train", write_run(tmp_path, UNCOUPLED), "--save", tmp_path / "base.safetensors")
    keys = "extends = model.ini\nweights = base.safetensors\nsave_best_path = best.safetensors"
    sections = "[classes]\nlora_rank = 2\n[test_set]\ntype = numpy\npath = valid.npz"
    tuned = write_ini(tmp_path, f"[Model]\n{keys}\n{sections}", "tuned.ini")
    result = nntrainer(
        "train", tuned, "--json", *settings(optimizer__learning_rate=1, epochs=30, patience=2)
    ).json
    assert result["best_epoch"] < len(result["history"])
    assert result["best_test"]["loss"] == pytest.approx(nntrainer("eval", tuned, "--json").json["loss"])
