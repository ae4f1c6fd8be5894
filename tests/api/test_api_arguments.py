"""`Model` takes the numbers of any library, and rejects a bad argument when it gets it."""

import copy
import json

import numpy as np
import pytest

from nntrainer_cli import InputError, Model
from tests.samples import MODEL, samples
from tests.support import write_ini

X, Y = samples(16)


@pytest.fixture
def path(tmp_path):
    return write_ini(tmp_path, MODEL)


def spoiled(array, value, dtype=np.float64):
    array = array.astype(dtype)
    array[2, 1] = value
    return array


@pytest.mark.parametrize("number", [np.int64, np.uint8, np.array, float, np.float32])
def test_any_kind_of_whole_number_does(path, number):
    def trained(n):
        overrides = {"hidden.unit": n(5), "in.input_shape": [np.int64(6)]}
        model = Model.load(
            path, overrides, seed=n(3), threads=n(2), storage_speed=n(200), memory_budget="64GiB"
        ).initialize()
        result = model.set_batch_size(n(8)).train(X, Y, epochs=n(200), steps=n(3), shuffle=np.True_)
        assert json.loads(json.dumps(result.to_json()))["steps"] == model.finished_steps == 3
        return model.get_weights()

    np.testing.assert_equal(trained(number), trained(int))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": -1}, "seed must be from 0"),
        ({"seed": 1.5}, "seed must be a whole number, not 1.5"),
        ({"seed": None}, "seed must be a whole number"),
        ({"threads": 0}, "threads must be from 1 to 256"),
        ({"threads": "2"}, "threads must be a whole number"),
        ({"engine": "nmpy"}, "did you mean 'numpy'"),
        ({"planner": ["basic"]}, "unknown planner"),
        ({"memory_budget": -5}, "memory_budget must be a size"),
        ({"memory_budget": float("nan")}, "memory_budget must be a size"),
        ({"storage_speed": 0}, "at least 1"),
        ({"swap": True}, "swap must be a path"),
        ({"overrides": ["model.epochs=3"]}, "overrides must be a dict"),
    ],
)
def test_load_checks_its_options(path, options, message):
    with pytest.raises(InputError, match=message):
        Model.load(path, **options)


BAD_CALLS = {
    "neither is None": lambda m: m.train(X, Y, valid=(X, None)),
    "valid must be a pair": lambda m: m.train(X, Y, valid=X),
    "a pair of inputs and labels": lambda m: m.train(X, Y, valid=(X, Y, Y)),
    "epochs must be from 0": lambda m: m.train(X, Y, epochs=-1),
    "epochs must be a whole number": lambda m: m.train(X, Y, epochs=True),
    "steps must be a whole number": lambda m: m.train(X, Y, steps=0.5),
    "shuffle must be True or False": lambda m: m.train(X, Y, shuffle="false"),
    "batch size must be a whole": lambda m: m.set_batch_size(None),
    "input shape must be sizes": lambda m: m.set_input_shape(6),
    r"'in' holds nan at \[2, 1\]": lambda m: m.train(spoiled(X, np.nan), Y),
    "'in' holds inf at": lambda m: m.train(X, Y, valid=(spoiled(X, np.inf, np.float16), Y)),
    "'in' holds -inf at": lambda m: m.infer(spoiled(X, -np.inf)),
    "1e.300 at .* float32 can hold": lambda m: m.infer(np.asfortranarray(spoiled(X, 1e300))),
    "label .* holds nan at": lambda m: m.evaluate(X, spoiled(np.eye(3)[Y], np.nan)),
    "has masked values": lambda m: m.infer(np.ma.masked_less(X, 0)),
    "not an array of numbers": lambda m: m.infer([[1] * 6, [1] * 5]),
    "'out:bias' holds nan": lambda m: m.set_weights({"hidden:bias": np.ones(8), "out:bias": [0, np.nan, 0]}),
    "numbers, not of complex": lambda m: m.set_weights({"out:bias": [1j, 0, 0]}),
    "weights must be a dict": lambda m: m.set_weights([np.ones(3)]),
    "weight file must be a path": lambda m: m.save(None),
    "must be a path": lambda m: m.load_weights("a\0b"),
    "skip must be a name": lambda m: m.load_weights("w.bin", skip=[1]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_argument_is_rejected_and_changes_nothing(path, message):
    model = Model.load(path)
    before = model.get_weights()
    with pytest.raises(InputError, match=message):
        BAD_CALLS[message](model)
    np.testing.assert_equal(model.get_weights(), before)


def test_a_repeated_prediction_is_checked_like_the_first(path):
    model, x = Model.load(path), X[:3].astype(np.float32)
    first = model.infer(x)
    for bad, message in (
        (spoiled(x, np.nan, np.float32), "holds nan"),
        (spoiled(x, -np.inf, np.float32), "holds -inf"),
        (x.reshape(3, 2, 3), "of shape"),
    ):
        with pytest.raises(InputError, match=message):
            model.infer(bad)
    for same in x, np.asfortranarray(x), x.reshape(3, 1, 1, 6):
        again = model.infer(same)
        np.testing.assert_array_equal(again, first)
        assert not np.shares_memory(again, model.infer(-x))


def test_a_weight_beyond_its_type_is_rejected_before_any_is_set(path):
    model = Model.load(path, {"hidden.weight_dtype": "FP16", "hidden.trainable": False})
    with pytest.raises(InputError, match="hidden:weight"):
        model.set_weights({"out:bias": np.ones(3), "hidden:weight": np.full((6, 8), 1e6)})
    assert not model.get_weights()["out:bias"].any()


def test_a_mask_may_hold_minus_infinity(tmp_path):
    text = "[Model]\n[a]\ntype=input\ninput_shape=3\n[b]\ntype=input\ninput_shape=3\n"
    model = Model.load(
        write_ini(tmp_path, text + "[sum]\ntype=addition\ninput_layers=a,b\nactivation=softmax")
    )
    assert model.infer({"a": [[1, 2, 3]], "b": [[0, -np.inf, -np.inf]]}).ravel().tolist() == [1, 0, 0]


def test_weights_that_fail_to_load_are_never_replaced_by_random_ones(path, tmp_path):
    Model.load(path).set_weights({"out:bias": [7, 7, 7]}).save(file := tmp_path / "w.safetensors")
    file.write_bytes(file.read_bytes().replace(np.float32(7).tobytes(), np.float32("nan").tobytes()))
    model = Model.load(path).load_weights(file)
    for _ in range(2):
        with pytest.raises(InputError, match="holds a NaN"):
            model.infer(X)


def test_a_loaded_model_can_be_copied(path):
    model = Model.load(path)
    np.testing.assert_array_equal(copy.deepcopy(model).infer(X), model.infer(X))
