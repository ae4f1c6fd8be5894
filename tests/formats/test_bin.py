"""NNTrainer's `.bin`, against the byte layouts of its releases."""

import struct

import numpy as np
import pytest

from nntrainer_cli import Model
from nntrainer_cli.errors import InputError, NNTrainerWarning
from tests.formats.support import DENSE, HEAD, assert_same, data_for, joined, model_of, randomised
from tests.support import nntrainer, write_ini

TRAILER = struct.pack("<II", 3, 70)
TRAINED = ["hidden:weight", "hidden:bias", "norm:gamma", "norm:beta", "out:weight", "out:bias"]
SHARED = HEAD + "".join(
    f"[{name}]\ntype = fully_connected\nunit = 3\ndisable_bias = true\n{extra}"
    for name, extra in (("a", ""), ("between", ""), ("b", "shared_from = a\n"))
)


def moments_of(weights, names):
    return {
        f"{name}:{slot}": weights[name] * factor for name in names for slot, factor in (("m", 2), ("v", 3))
    }


def loaded(model, path, content):
    path.write_bytes(content)
    return model.load_weights(path).allocate()


def saved(model, path):
    model.save(path)
    return path.read_bytes()


def assert_resumes(model, moments, counters=(3, 70)):
    run = model._run
    assert (run.progress.epoch, run.progress.iteration) == counters
    assert_same({name: run.weights.copy(name).reshape(m.shape) for name, m in moments.items()}, moments)


@pytest.fixture
def weights(tmp_path):
    return randomised(model_of(tmp_path)).get_weights()


def test_the_order_and_the_tails_that_are_written(tmp_path, weights):
    order = [*TRAINED[:2], "norm:moving_mean", "norm:moving_variance", *TRAINED[2:]]
    start, path = joined(weights, order), tmp_path / "w.bin"
    tails = {"adam": b"adam" + bytes(8 * 42 + 8), "sgd": bytes(8), "adamw": bytes(8)}
    for optimizer, tail in tails.items():
        assert saved(model_of(tmp_path, optimizer__type=optimizer).set_weights(weights), path) == start + tail
    assert saved(model_of(tmp_path, training=False).set_weights(weights), path) == start
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.ini", "w.bin"]


@pytest.mark.filterwarnings("ignore:.*lacks optimizer state")
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize("tail", ["nothing", "tag", "trailer", "tag and trailer", "moments", "fewer moments"])
def test_every_tail_loads_under_any_optimizer(tmp_path, weights, tail, optimizer):
    moments = moments_of(weights, TRAINED)
    content = (
        joined(weights)
        + {
            "nothing": b"",
            "tag": b"adam",
            "trailer": TRAILER,
            "tag and trailer": b"adam" + TRAILER,
            "moments": b"adam" + joined(moments) + TRAILER,
            "fewer moments": b"adam" + joined(moments_of(weights, TRAINED[2:])) + TRAILER,
        }[tail]
    )
    zeros = {name: 0 * values for name, values in moments.items()} if optimizer == "adam" else {}
    model = loaded(
        model_of(tmp_path, optimizer__type=optimizer, continue_train=True), tmp_path / "w.bin", content
    )
    assert_same(model.get_weights(), weights)
    counters = (3, 70) if content.endswith(TRAILER) else (0, 0)
    assert_resumes(model, moments if zeros and tail == "moments" else zeros, counters)
    assert_resumes(
        loaded(model_of(tmp_path, optimizer__type=optimizer), tmp_path / "w.bin", content), zeros, (0, 0)
    )
    assert_same(model_of(tmp_path, training=False).load_weights(tmp_path / "w.bin").get_weights(), weights)


def test_a_size_that_fits_no_layout_is_rejected_with_both_sizes(tmp_path, weights):
    start = joined(weights)
    whole = start + b"adam" + joined(moments_of(weights, TRAINED)) + TRAILER
    longer = [start + start, start + start[:8], start + b"adam" + TRAILER[:4], start + TRAILER[:4]]
    for content in (b"", start[:-4], whole[:-4], whole + b"\n", *longer):
        with pytest.raises(InputError, match=f"has {len(content)} bytes.*take {len(start)}"):
            loaded(model_of(tmp_path, training=False), tmp_path / "w.bin", content)
    with pytest.raises(InputError, match=r"ends inside 'out:bias' \(2,\)"):
        loaded(model_of(tmp_path), tmp_path / "w.bin", start[:-4])


def test_a_frozen_layer_has_weights_and_no_moments(tmp_path, weights):
    content = joined(weights) + b"adam" + joined(moments_of(weights, TRAINED[2:])) + TRAILER
    model = loaded(
        model_of(tmp_path, hidden__trainable=False, continue_train=True), tmp_path / "w.bin", content
    )
    assert_resumes(model, moments_of(weights, TRAINED[2:]))
    assert saved(model, tmp_path / "again.bin") == content


@pytest.mark.filterwarnings("ignore:.*lacks optimizer state")
@pytest.mark.parametrize(
    ("keys", "order", "with_moments"),
    [
        ({}, ["between", "a"], ["between"]),
        ({"shared_weight_position": "first"}, ["a", "between"], ["a", "between"]),
        ({"a__trainable": False, "b__trainable": False}, ["a", "between"], ["between"]),
        ({"a__trainable": False}, ["a", "between", "a"], ["between"]),
        ({"b__trainable": False}, ["a", "between"], ["between"]),
    ],
)
def test_the_position_of_a_shared_weight(tmp_path, keys, order, with_moments):
    weights = randomised(model_of(tmp_path, SHARED)).get_weights()
    moments = moments_of(weights, [f"{name}:weight" for name in with_moments])
    content = joined(weights, [f"{name}:weight" for name in order]) + b"adam" + joined(moments) + TRAILER
    model = loaded(model_of(tmp_path, SHARED, continue_train=True, **keys), tmp_path / "w.bin", content)
    assert_same(model.get_weights(), weights)
    assert_resumes(model, moments)
    assert saved(model, tmp_path / "again.bin") == content
    assert_same(
        model_of(tmp_path, SHARED, False, **keys).load_weights(tmp_path / "w.bin").get_weights(), weights
    )


@pytest.mark.parametrize(
    ("layer", "roles", "fixed"),
    [
        (
            "fully_connected\nunit = 4\nlora_rank = 2",
            ["weight", "bias", "loraA", "loraB"],
            ["weight", "bias"],
        ),
        ("conv1d\nfilters = 2\nkernel_size = 2\ndisable_bias = true", ["filter", "bias"], ["bias"]),
    ],
)
def test_nntrainer_has_moments_for_weights_that_stay_fixed_here(tmp_path, layer, roles, fixed):
    text, names = f"{HEAD}[x]\ntype = {layer}\n", [f"x:{role}" for role in roles]
    weights = randomised(model_of(tmp_path, text)).get_weights()
    moments = moments_of(weights, names)
    content = joined(weights, names) + b"adam" + joined(moments) + TRAILER
    model = loaded(model_of(tmp_path, text, continue_train=True), tmp_path / "w.bin", content)
    kept = {name: values for name, values in moments.items() if name.split(":")[1] not in fixed}
    assert_resumes(model, kept)
    written = {name: values * (name in kept) for name, values in moments.items()}
    assert (
        saved(model, tmp_path / "again.bin") == joined(weights, names) + b"adam" + joined(written) + TRAILER
    )


def test_a_recurrent_layer_of_release_0_3_has_one_bias(tmp_path):
    text, values = f"{HEAD}[x]\ntype = rnn\nunit = 2\n", np.arange(12, dtype="<f4")
    model = loaded(
        model_of(tmp_path, text, x__integrate_bias=True), tmp_path / "w.bin", values.tobytes() + TRAILER
    )
    assert joined(model.get_weights()) == values.tobytes()


@pytest.mark.parametrize(
    ("name", "text", "keys"),
    [
        ("w.bin", DENSE, {}),
        ("w.bin", DENSE, {"optimizer__type": "sgd"}),
        ("w.bin", SHARED, {"shared_weight_position": "first"}),
        ("w.safetensors", SHARED, {"optimizer__type": "adamw"}),
        ("w.safetensors", DENSE, {"optimizer__type": "sgd", "optimizer__momentum": 0.9}),
    ],
)
def test_continue_train_equals_an_unbroken_run(tmp_path, name, text, keys):
    text += "[drop]\ntype = dropout\ndropout_rate = 0.2\n"
    whole, first = (model_of(tmp_path, text, epochs=epochs, continue_train=True, **keys) for epochs in (4, 2))
    data = data_for(whole, 10)
    whole.train(*data)
    first.train(*data)
    first.save(tmp_path / name)
    second = model_of(tmp_path, text, epochs=4, continue_train=True, **keys).load_weights(tmp_path / name)
    second.train(*data)
    assert_same(second.get_weights(), whole.get_weights())


def test_continue_train_says_when_state_is_missing(tmp_path, weights):
    with pytest.warns(NNTrainerWarning, match="lacks optimizer state"):
        loaded(model_of(tmp_path, continue_train=True), tmp_path / "w.bin", joined(weights) + TRAILER)


def test_nntrainers_own_checkpoint(shared, tmp_path, engine):
    mnist = shared / "examples" / "mnist"
    options = [
        "--weights",
        mnist / "trained.bin",
        "--data",
        mnist / "mnist_trainingSet.dat",
        "--engine",
        engine,
    ]
    result = nntrainer("eval", mnist / "mnist.ini", *options, "--json").json
    assert result["loss"] == pytest.approx(0.0694136, abs=2e-7) and result["accuracy"] == 0.988

    model = Model.load(mnist / "mnist.ini", {"model.continue_train": True}, engine=engine)
    assert (
        saved(model.load_weights(mnist / "trained.bin"), tmp_path / "w.bin")
        == (mnist / "trained.bin").read_bytes()
    )


def test_a_head_of_another_size_is_named_and_skipped_only_when_asked(tmp_path):
    ten = randomised(model_of(tmp_path, out__unit=10))
    for name in ("ten.bin", "ten.safetensors"):
        ten.save(tmp_path / name)
    smoke = ["train", write_ini(tmp_path, DENSE), "--set", "out.unit=3", "--smoke", "--steps", 1]
    smoke += ["--set", "hidden.trainable=false", "--save", tmp_path / "three.safetensors", "--weights"]
    error = nntrainer(*smoke, tmp_path / "ten.safetensors", status=2).err
    assert all(part in error for part in ("'out:weight'", "(5, 10)", "(5, 3)", "--skip-weights out"))
    error = nntrainer(*smoke, tmp_path / "ten.bin", "--skip-weights", "out", status=2).err
    assert f"has {(tmp_path / 'ten.bin').stat().st_size} bytes" in error and "take 232" in error
    assert ".safetensors" in error and not (tmp_path / "three.safetensors").exists()
    assert (
        "out:weight, out:bias" in nntrainer(*smoke, tmp_path / "ten.safetensors", "--skip-weights", "out").err
    )
    three = model_of(tmp_path, out__unit=3).load_weights(tmp_path / "three.safetensors").get_weights()
    np.testing.assert_array_equal(three["hidden:weight"], ten.get_weights()["hidden:weight"])
