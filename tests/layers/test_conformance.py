"""NNTrainer's reference numbers and example files."""

import json

import numpy as np
import pytest

from nntrainer_cli.model import Model
from tests.layers.cases import Case
from tests.support import SHARED, Probe, nntrainer


def index(kind):
    path = SHARED / "conformance" / kind / "index.json"
    return json.loads(path.read_text()) if path.exists() else {}


LAYER_CASES, MODEL_CASES = index("layers"), index("models")
EXAMPLES = sorted(path.name for path in SHARED.glob("examples/models/*.ini"))


def assert_close(found, expected, case, what):
    tolerance = case["tolerance"]
    found = np.reshape(found, expected.shape)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, equal_nan=False, err_msg=what)


def numbered(arrays, prefix):
    return {int(key.rpartition("_")[2]): arrays[key] for key in arrays if key.rpartition("_")[0] == prefix}


def test_no_case_is_missing(shared):
    assert (len(LAYER_CASES), len(MODEL_CASES), len(EXAMPLES)) == (100, 116, 11)


@pytest.mark.parametrize("name", LAYER_CASES)
def test_layer(shared, name, engine):
    case, arrays = LAYER_CASES[name], dict(np.load(shared / "conformance" / "layers" / f"{name}.npz"))
    keys = " ".join(f"{key}={value.replace(' ', '')}" for key, value in case["properties"].items())
    shapes = " ".join(shape.partition(":")[2] for shape in case["input_shapes"])
    layer = Case(case["type"], keys, shapes, outputs=len(numbered(arrays, "output")))
    probe = Probe(layer.model(), len(arrays["input_0"]), engine, training=case["mode"] == "training")
    weights = list(probe.graph.weights)
    assert weights == [f"layer:{role}" for role in case["weight_names"]]
    for number, values in numbered(arrays, "weight").items():
        probe.set_weight(weights[number], values)
    for prefix, feeds in (("input", probe.inputs), ("output_grad", probe.output_gradients)):
        for number, values in numbered(arrays, prefix).items():
            feeds[number][...] = values
    found = {
        "output": lambda number: probe.outputs[number],
        "input_grad": probe.input_gradient,
        "weight_grad": lambda number: probe.weight_gradient(weights[number]),
        "weight_after": lambda number: probe.weight(weights[number]),
    }
    for _ in range(case.get("forward_passes_for_weight_after", 1)):
        probe.run()
    assert probe.outputs[0].shape == arrays["output_0"].shape
    for check in case["checks"]:
        assert numbered(arrays, check)
        for number, expected in numbered(arrays, check).items():
            assert_close(found[check](number), expected, case, f"{check} {number}")


@pytest.mark.parametrize("name", MODEL_CASES)
def test_model(shared, name, engine, tmp_path):
    """A step at a time for the outputs and losses, then the whole epoch through the command for the weights."""
    case, directory = MODEL_CASES[name], shared / "conformance" / "models" / name
    expected = dict(np.load(directory / "expected.npz"))
    model = Model.load(directory / "model.ini", engine=engine).load_weights(directory / "initial.bin")
    shapes = [*model.input_shapes.values(), *model.label_shapes.values()]
    samples = np.fromfile(directory / "train.dat", "<f4").reshape(case["steps"], model.batch_size, -1)
    columns = np.split(samples, np.cumsum(np.prod(shapes, axis=1))[:-1], axis=2)
    feeds = [
        column.reshape(*samples.shape[:2], *shape) for column, shape in zip(columns, shapes, strict=True)
    ]
    inputs, labels = feeds[: len(model.input_shapes)], feeds[len(model.input_shapes) :]

    probe = Probe(directory / "model.ini", model.batch_size, engine, differentiate=None)
    for weight, values in model.get_weights().items():
        probe.set_weight(weight, values)
    for array, steps in zip(probe.inputs, inputs, strict=True):
        array[...] = steps[0]
    probe.run()
    for number, values in numbered(expected, "first_output").items():
        assert_close(probe.outputs[number], values, case, f"first output {number}")

    losses = [
        model.train([x[step] for x in inputs], [y[step] for y in labels], epochs=1, shuffle=False).train.loss
        for step in range(case["steps"])
    ]
    assert_close(losses, expected["loss"], case, "loss")

    saved = tmp_path / "trained.bin"
    options = ["--weights", directory / "initial.bin", "--save", saved, "--engine", engine, "--no-shuffle"]
    assert nntrainer("train", directory / "model.ini", *options, "--json").json["steps"] == case["steps"]
    assert_close(np.fromfile(saved, "<f4", expected["weights"].size), expected["weights"], case, "weights")


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_trains(shared, name):
    path = shared / "examples" / "models" / name
    result = nntrainer("train", path, "--smoke", "--steps", 2, "--batch-size", 2, "--json").json
    assert result["steps"] == 2
    assert np.isfinite(result["train"]["loss"])


def test_mnist_checkpoint_scores_as_in_nntrainer(shared, engine):
    directory = shared / "examples" / "mnist"
    options = [
        "--weights",
        directory / "trained.bin",
        "--data",
        directory / "mnist_trainingSet.dat",
        "--engine",
        engine,
    ]
    result = nntrainer("eval", directory / "mnist.ini", *options, "--json").json
    assert (result["samples"], result["accuracy"]) == (1000, 0.988)
    assert result["loss"] == pytest.approx(0.0694136, abs=1e-6)
