"""Evaluating an int8 model, and training a float32 head or adapters on its frozen body."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from nntrainer_cli import Model
from nntrainer_cli.errors import InputError
from nntrainer_cli.memory.plan import make_compile_options
from tests.compiler.int8.support import get_kernel_names, start_run, write_model
from tests.support import ENGINES, nntrainer, plan_of
from tests.training.runs import write_set

BODY = """
    in input input_shape=2:5:5 q=A
    flip preprocess_flip flip_direction=horizontal
    norm batch_normalization q=A
    conv conv2d filters=6 kernel_size=3 activation=relu q=C
    inner dropout dropout_rate=0.5 flatten=true
    gain weight dim=54 q=C
    scaled multiply from=inner,gain q=0.005,-128
    fc fully_connected unit=24 q=0.005,0
"""
FLOAT_HEAD = BODY + "head fully_connected unit=3 activation=softmax"
INT8_HEAD = FLOAT_HEAD + " pre=0.005,-60 q=P"
SETTINGS = (
    "loss=cross epochs=3 [Optimizer] type=adam learning_rate=0.05 [train_set] type=numpy path=train.npz"
)
each_engine = pytest.mark.parametrize("engine", ENGINES[:2])


def write_project(directory, layers, settings=""):
    write_set(directory / "train.npz", 42)
    return write_model(directory, layers, f"{settings} {SETTINGS}", batch_size=8)


def read_set(directory):
    with np.load(directory / "train.npz") as data:
        return data["x"], np.eye(3)[data["y"]]


def find_changed_names(before_path, after_path):
    before, after = load_file(before_path), load_file(after_path)
    return {name for name in after if name not in before or not np.array_equal(before[name], after[name])}


@each_engine
@pytest.mark.parametrize("loss", ["", "loss cross_softmax q=P"])
def test_evaluation_agrees_with_inference(tmp_path, engine, loss):
    layers = f"{BODY} head fully_connected unit=3 q=0.005,-60; {loss}" if loss else INT8_HEAD
    path, weights = write_project(tmp_path, layers)
    model, (x, y) = Model.load(path, engine=engine).load_weights(weights), read_set(tmp_path)
    outputs = model.infer(x).reshape(-1, 3)
    np.testing.assert_array_equal(outputs * 256, np.rint(outputs * 256))
    assert model.evaluate(x, np.eye(3)[outputs.argmax(axis=1)]).accuracy == 1
    assert model.evaluate(x, y).loss == pytest.approx(-np.log(outputs[y > 0]).mean(), abs=0.01)


@each_engine
def test_only_the_head_trains_and_the_body_stays_int8(tmp_path, engine):
    path, weights = write_project(tmp_path, FLOAT_HEAD)
    names = get_kernel_names(start_run(path, weights, ("train",), engine=engine))
    assert names.count("Int8Convolve") == 2 and not {"Dropout", "Moments"} & {*names}
    options = "--weights", weights, "--engine", engine, "--json"
    result = nntrainer("train", path, *options, "--save", tmp_path / "tuned.safetensors").json
    assert result["history"][-1]["train"]["loss"] < result["history"][0]["train"]["loss"]
    assert find_changed_names(weights, tmp_path / "tuned.safetensors") == {"head:weight", "head:bias"}


@each_engine
def test_adapters_train_on_int8_weights(tmp_path, engine):
    path, weights = write_project(tmp_path, INT8_HEAD, "lora_rank=2 lora_targets=fc")
    model, (x, y) = Model.load(path, engine=engine).load_weights(weights), read_set(tmp_path)
    before = model.evaluate(x, y).loss
    model.train(x, y)
    assert model.evaluate(x, y).loss < before
    model.save(tmp_path / "tuned.safetensors")
    assert find_changed_names(weights, tmp_path / "tuned.safetensors") == {"fc:loraA", "fc:loraB"}
    assert list(nntrainer("check", path, "--json").json["models"][0]["float_layers"]) == [
        "norm",
        "fc",
        "head",
    ]


@pytest.mark.parametrize("settings", ["", "weights=int8.safetensors", "cache_features=true", "micro_batch=3"])
def test_resuming_equals_an_uninterrupted_run(tmp_path, settings):
    path, weights = write_project(
        tmp_path, FLOAT_HEAD.replace("preprocess_flip flip_direction=horizontal", "identity"), settings
    )
    start = () if "weights" in settings else ("--weights", weights)
    whole, resumed = tmp_path / "whole.safetensors", tmp_path / "resumed.safetensors"
    nntrainer("train", path, *start, "--save", whole)
    nntrainer("train", path, *start, "--save", resumed, "--steps", 8)
    nntrainer("train", path, "--save", resumed, "--resume")
    assert resumed.read_bytes() == whole.read_bytes()
    assert ("conv:filter" in load_file(whole)) == bool(start)


@each_engine
def test_learn_updates_the_head(tmp_path, engine):
    path, weights = write_project(tmp_path, FLOAT_HEAD)
    model, (x, y) = Model.load(path, engine=engine).load_weights(weights), read_set(tmp_path)
    before = model.evaluate(x, y).loss
    for _ in range(3):
        model.learn(x, y)
    assert model.evaluate(x, y).loss < before
    model.save(tmp_path / "tuned.safetensors")
    assert find_changed_names(weights, tmp_path / "tuned.safetensors") == {"head:weight", "head:bias"}


def test_a_body_without_weights_does_not_train(tmp_path):
    path, _ = write_project(tmp_path, FLOAT_HEAD)
    assert "--weights" in nntrainer("train", path, status=2).err
    with pytest.raises(InputError, match="random weights"):
        Model.load(path).learn(*read_set(tmp_path))
    nntrainer("train", path, "--smoke")


def test_what_cannot_train_is_refused_before_the_first_step(tmp_path):
    path, weights = write_project(tmp_path, INT8_HEAD)
    assert "--float-head" in nntrainer("train", path, "--weights", weights, status=2).err
    path, weights = write_project(tmp_path, FLOAT_HEAD)
    outcome = nntrainer("train", path, "--weights", weights, "--save", tmp_path / "x.bin", status=2)
    assert "name a .safetensors file" in outcome.err
    plan = plan_of(path)
    with pytest.raises(InputError, match="without MPI"):
        make_compile_options(plan.model, replace(plan.workload, ranks=2), plan.engine.target)
