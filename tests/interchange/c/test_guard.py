"""An export of trained weights makes the guarded updates of `Model.learn`."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from nntrainer_cli import Model
from tests.interchange.c.support import assert_close, assert_identical, export, with_samples
from tests.layers.cases import section
from tests.support import nntrainer

HEADS = {
    "softmax": ("loss=cross", "unit=3 activation=softmax", 3),
    "sigmoid": ("loss=cross micro_batch=3", "unit=1 activation=sigmoid", 1),
    "values": ("loss=mse", "unit=2", 2),
}


def train_model(directory, head):
    settings, output, _ = HEADS[head]
    text = section("model", f"{settings} batch_size=4 epochs=2 save_path=trained.safetensors")
    text += section("optimizer", "type=adam learning_rate=0.01")
    text += section("hidden", "type=fully_connected input_shape=1:1:5 unit=6 activation=tanh")
    text += section("norm", "type=batch_normalization") if head == "softmax" else ""
    text += section("drop", "type=dropout dropout_rate=0.2") + section(
        "out", f"type=fully_connected {output}"
    )
    ini = with_samples(directory, text, samples=12)
    nntrainer("train", ini, "--threads", 1)
    return ini


def create_stream(head):
    """Return inputs and labels: imbalanced classes, then a run of one class, then mixed classes."""
    generator, label_size = np.random.default_rng(1), HEADS[head][2]
    classes = np.r_[generator.choice(3, 60, p=[0.7, 0.2, 0.1]), [1] * 60, generator.choice(3, 42)]
    labels = generator.normal(size=(len(classes), 2)) if head == "values" else np.eye(3)[classes, :label_size]
    return generator.normal(size=(len(classes), 5)).astype("<f4"), labels.astype("<f4")


def train_in_c(project, samples, output_name, *options):
    samples.tofile(project.directory / "stream.dat")
    output = project.directory / output_name
    return project.model(
        "train", project.directory / "stream.dat", "-o", output, "--epochs", 1, *options
    ).stdout


@pytest.mark.parametrize("head", HEADS)
def test_c_and_python_learn_the_same_weights(tmp_path, head):
    ini, (inputs, labels) = train_model(tmp_path, head), create_stream(head)
    project, samples = export(ini).build(), np.hstack([inputs, labels])
    project.model("test")
    printed = train_in_c(project, samples, "whole.safetensors")
    model = Model.load(ini, threads=1)
    assert model.learn(inputs, labels) == pytest.approx(float(printed.split()[3]), rel=1e-4)
    model.save(tmp_path / "python.safetensors")
    learned = load_file(project.directory / "whole.safetensors")
    assert_close(learned, load_file(tmp_path / "python.safetensors"), 1e-5)
    assert abs(learned["out:weight"] - load_file(tmp_path / "trained.safetensors")["out:weight"]).max() > 1e-3

    # The state block holds the guard's state, so a restart within the run of one class changes nothing.
    train_in_c(project, samples[:80], "first.state")
    train_in_c(project, samples[80:], "resumed.safetensors", "--weights", project.directory / "first.state")
    assert_identical(load_file(project.directory / "resumed.safetensors"), learned)


def test_a_plain_export_trains_as_the_command_and_loads_a_guarded_state(tmp_path):
    ini = train_model(tmp_path, "softmax")
    guarded = export(ini).build()
    plain = export(ini, "--set", "model.online_updates=plain", directory="plain").build()
    assert guarded.metadata["guarded"] and not plain.metadata["guarded"]
    samples = np.fromfile(tmp_path / "data.dat", "<f4").reshape(12, -1)
    train_in_c(plain, samples, "plain.safetensors")
    options = "--weights", tmp_path / "trained.safetensors", "--save", tmp_path / "command.safetensors"
    nntrainer("train", ini, "--no-shuffle", "--epochs", 1, "--threads", 1, *options)
    assert_close(
        load_file(plain.directory / "plain.safetensors"), load_file(tmp_path / "command.safetensors")
    )

    train_in_c(guarded, samples, "guarded.state")
    state = "--weights", guarded.directory / "guarded.state"
    np.testing.assert_array_equal(plain.infer(samples[:, :5], *state), guarded.infer(samples[:, :5], *state))
