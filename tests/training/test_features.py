"""Caching the features of a frozen front changes the time that a run takes, and not its result."""

import pytest

from nntrainer_cli import Model
from tests.support import nntrainer, nntrainer_process, plan_of
from tests.training.runs import MODEL, assert_close, settings, write_run

#: The frozen front has two ends, one of them an image, and the head also reads the input itself.
BRANCHES = (
    MODEL.split("[image]")[0]
    + """[image]
    type = input
    input_shape = 2:5:5
    [conv]
    type = conv2d
    filters = 16
    kernel_size = 3,3
    padding = same
    [norm]
    type = batch_normalization
    activation = relu
    [deep]
    type = conv2d
    filters = 16
    kernel_size = 3,3
    padding = same
    [tuned]
    type = batch_normalization
    [joined]
    type = concat
    axis = 1
    input_layers = tuned, norm, image
    flatten = true
    [classes]
    type = fully_connected
    unit = 3
    activation = softmax
"""
)
FROZEN = settings(freeze="conv,norm")
CACHED = settings(cache_features=True)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (MODEL, FROZEN),
        (MODEL, [*FROZEN, *settings(micro_batch=3, conv__weight_dtype="QINT8", fsu=True)]),
        (BRANCHES, settings(freeze="conv,norm,deep")),
    ],
    ids=["dropout-after-it", "parts-quantised-swap", "branches"],
)
def test_the_weights_are_those_without_the_cache(tmp_path, engine, text, options):
    common = ["train", write_run(tmp_path, text), "--json", "--engine", engine, *options, "--save"]
    plain = nntrainer(*common, tmp_path / "plain.safetensors").json
    cached = nntrainer(*common, tmp_path / "cached.safetensors", *CACHED).json
    assert_close(tmp_path / "cached.safetensors", tmp_path / "plain.safetensors")
    assert cached["valid"] == pytest.approx(plain["valid"], rel=1e-4)


def test_no_step_runs_the_front(tmp_path, engine):
    overrides = {"model.freeze": "conv,norm", "model.cache_features": "true"}
    plans = plan_of(
        write_run(tmp_path), ["train", "eval", "train features"], overrides, engine=engine
    ).layout.pools
    for mode in ("train", "eval"):
        assert not {"conv", "norm"} & {call.layer for call in plans[mode, 8].schedule.calls}


def test_the_model_still_takes_its_own_inputs_afterwards(tmp_path):
    model = Model.load(write_run(tmp_path), {"model.freeze": "conv,norm", "model.cache_features": True})
    assert model.train().valid.loss == pytest.approx(model.evaluate().loss, rel=1e-4)


def test_it_runs_in_the_minimum_budget(tmp_path):
    arguments = [
        write_run(tmp_path),
        "--json",
        *FROZEN,
        *CACHED,
        "--save",
        tmp_path / "w.bin",
        "--memory-budget",
    ]
    minimum = nntrainer_process("inspect-memory", *arguments, "1GiB").json["minimum_budget_bytes"]
    assert nntrainer_process("train", *arguments, minimum).json["peak_rss_bytes"] <= minimum


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "no frozen layer comes before"),
        ([*FROZEN, *settings(train_set__shift=1)], "'shift' in [train_set] changes the input"),
        ([*FROZEN, *settings(norm__update_statistics=True)], "'norm' (batch_normalization) uses statistics"),
        ([*FROZEN, *settings(image__normalization=True)], "'normalization' in [image] uses statistics"),
        (settings(freeze="*"), "the layer 'drop' is random in training, so the frozen 'classes'"),
    ],
)
def test_a_front_that_varies_is_rejected_with_the_reason(tmp_path, options, words):
    assert words in nntrainer("check", write_run(tmp_path), *CACHED, *options, status=2).err
