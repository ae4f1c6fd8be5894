"""Calibration and decision thresholds: how they are fitted, and that every way of predicting uses them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from nntrainer_cli import InputError, Model, NNTrainerWarning
from nntrainer_cli.ops.activation import sigmoid, softmax
from nntrainer_cli.tasks.calibration.samples import ValidationSamples
from nntrainer_cli.tasks.calibration.scaling import fit_calibration
from nntrainer_cli.tasks.calibration.thresholds import fit_binary_thresholds, fit_class_thresholds
from nntrainer_cli.tasks.calibration.transform import Calibrate
from nntrainer_cli.tasks.metrics.metric import Batch
from tests.data.features.test_transforms import predict_with_onnx, predict_with_tflite
from tests.interchange.c.support import export, run
from tests.interchange.tflite import runtimes
from tests.support import nntrainer, write_ini
from tests.training.distributed.test_mpi import mpiexec, needs_mpi
from tests.training.runs import settings

DECIDING_PROGRAM = r"""
#include <stdio.h>
#include "model.h"
int main(void) {
    static model_arena arena;
    float rows[MODEL_FEATURES], input[MODEL_INPUT_SIZE], output[MODEL_OUTPUT_SIZE];
    if (model_init(&arena)) return 1;
    while (fread(rows, sizeof rows, 1, stdin)) {
        model_encode(rows, input);
        if (model_predict(&arena, input, output)) return 1;
        for (size_t i = 0; i < MODEL_OUTPUT_SIZE; i++) printf("%.9g ", output[i]);
        printf("%d\n", (int)DECISION);
    }
}
"""
#: The label columns, and the keys of the last layer. Without a bias, an export cannot fold the calibration into it.
HEADS = {
    "two classes": ("pair", "unit = 2|activation = softmax|[Model]|positive_class = fraud"),
    "one output": (
        "pair",
        "unit = 1|disable_bias = true|activation = sigmoid|[Model]|positive_class = fraud",
    ),
    "three classes": ("kind", "unit = 3|disable_bias = true|activation = softmax|[Model]"),
    "labels": ("first, second", "unit = 2|activation = sigmoid|[Model]"),
}


def write_table(path, row_count=600):
    random = np.random.default_rng(0)
    inputs = np.float32(random.normal(size=(row_count, 2)).round(3))
    first, second = (inputs + random.normal(size=inputs.shape) > [2, 1.5]).T
    rows = zip(
        *inputs.T,
        1 * first,
        1 * second,
        np.where(first, "fraud", "valid"),
        np.where(first, 2, second),
        strict=True,
    )
    path.write_text("a,b,first,second,pair,kind\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    return inputs


def write_model(directory, head):
    label, keys = HEADS[head]
    text = f"""[train_set]|type = csv|path = table.csv|features = a, b|label = {label}|valid_split = 0.4
        [Optimizer]|type = adam|learning_rate = 0.03|[output]|type = fully_connected|input_shape = 2|{keys}
        loss = cross|epochs = 3|batch_size = 32|label_smoothing = 0.2|save_path = model.safetensors
        calibrate = true|decision_threshold = f1"""
    return write_ini(directory, "\n".join(map(str.strip, text.replace("|", "\n").splitlines())))


def predict_with_c(path, inputs, decision):
    library = export(path, "--inference-only").build(goal="libmodel.a").directory
    (library / "decide.c").write_text(DECIDING_PROGRAM)
    run(
        "cc",
        f"-DDECISION={decision}",
        "-Iinclude",
        "decide.c",
        "libmodel.a",
        "-lm",
        "-o",
        "decide",
        cwd=library,
    )
    inputs.tofile(library / "inputs")
    with open(library / "inputs") as file:
        return np.loadtxt(run(library / "decide", stdin=file).stdout.splitlines())


@pytest.mark.parametrize("is_softmax", [True, False])
def test_calibration_undoes_overconfidence_and_class_weights(is_softmax):
    random = np.random.default_rng(0)
    logits = random.normal(size=(20_000, 3)) + np.array([0, -1, -3])
    activate = softmax if is_softmax else sigmoid
    expected, draws = activate(logits), random.random(logits.shape)
    labels = (
        np.int32((expected.cumsum(axis=1) > draws[:, :1]).argmax(axis=1)[:, None])
        if is_softmax
        else draws < expected
    )
    outputs = np.float32(activate(2 * (logits - np.array([0, -1, -3]))))
    calibration = fit_calibration(ValidationSamples([Batch(outputs, labels)], 3, is_softmax), 1e-8)
    assert calibration.scale == pytest.approx(0.5, abs=0.03)
    assert np.abs(calibration.apply(outputs) - expected).mean() < 0.015


def test_a_tiny_separable_validation_set_changes_little():
    batch = Batch(np.float32([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7]]), np.int32([[0], [0], [1]]))
    assert 1 < fit_calibration(ValidationSamples([batch], 2, True), 1e-8).scale < 1.25


def test_thresholds_approach_the_optimum_for_calibrated_probabilities():
    random = np.random.default_rng(0)
    outputs = np.float32(sigmoid(1.5 * random.normal(size=(50_000, 1)) - 3))
    labels = random.random(outputs.shape) < outputs
    samples = ValidationSamples([Batch(outputs, labels)], 1, False)
    best_f1 = max(
        2 * (labels & (outputs >= t)).sum() / (labels.sum() + (outputs >= t).sum())
        for t in np.arange(0, 1, 0.02)
    )
    for objective, expected in {
        "accuracy": 0.5,
        "balanced_accuracy": labels.mean(),
        "f1": best_f1 / 2,
    }.items():
        assert fit_binary_thresholds(samples, None, objective, 1).item() == pytest.approx(expected, rel=0.25)


def test_balanced_accuracy_divides_by_the_frequencies_of_several_classes():
    random = np.random.default_rng(0)
    outputs = np.float32(softmax(random.normal(size=(30_000, 3)) + np.array([0, -2, -3])))
    labels = np.int32((outputs.cumsum(axis=1) > random.random((len(outputs), 1))).argmax(axis=1))
    samples = ValidationSamples([Batch(outputs, labels[:, None])], 3, True)
    assert_allclose(fit_class_thresholds(samples, None, "balanced_accuracy"), outputs.mean(axis=0), rtol=0.3)
    assert_allclose(fit_class_thresholds(samples, None, "accuracy"), 1 / 3, rtol=0.3)


@pytest.mark.parametrize("head", HEADS)
def test_every_way_of_predicting_agrees(tmp_path, head):
    table, path = tmp_path / "table.csv", write_model(tmp_path, head)
    inputs = write_table(table)
    nntrainer("train", path)
    result, model = nntrainer("eval", path, "--data", table, "--json").json, Model.load(path)
    predictions = nntrainer("infer", path, table, "--json").json["predictions"]
    outputs = np.array([each["outputs"] for each in predictions])
    assert np.abs(outputs - model.infer(model.preprocess(table)).reshape(outputs.shape)).mean() > 0.02
    assert "missed_classes" not in result
    if head == "labels":
        decisions, decision = (
            ["first" in each["classes"] for each in predictions],
            "model_has_label(output, 0)",
        )
        assert decisions == list(outputs[:, 0] >= result["class_thresholds"][0])
        first = result["classes"][0]
        assert sum(decisions) == pytest.approx(first["samples"] * first["recall"] / first["precision"])
    else:
        decisions, decision = [each["index"] for each in predictions], "model_select_class(output)"
        assert np.bincount(decisions).tolist() == np.sum(result["confusion_matrix"], axis=0).tolist()
        assert result["accuracy"] == np.trace(result["confusion_matrix"]) / len(inputs)
    assert_allclose([each["outputs"] for each in model.predict(table)], outputs, atol=1e-6)
    assert_allclose(predict_with_c(path, inputs, decision), np.column_stack([outputs, decisions]), atol=1e-5)
    windows = inputs[:20, None]
    assert_allclose(predict_with_onnx(path, windows).reshape(20, -1), outputs[:20], atol=1e-5)
    assert_allclose(
        predict_with_tflite(runtimes.RUNNERS[0], path, windows).reshape(20, -1), outputs[:20], atol=1e-5
    )


def test_a_fixed_threshold_needs_no_training_and_a_missed_class_is_named(tmp_path):
    table, path = tmp_path / "table.csv", write_model(tmp_path, "two classes")
    write_table(table)
    nntrainer("train", path)
    predictions = nntrainer("infer", path, table, "--json", *settings(decision_threshold=0.05)).json[
        "predictions"
    ]
    assert all((each["class"] == "fraud") == (each["outputs"][0] >= 0.05) for each in predictions)
    assert (
        "finds none of the class 'fraud'" in nntrainer("eval", path, *settings(decision_threshold=0.999)).err
    )


def test_resuming_repeats_the_calibration_and_retraining_without_the_keys_drops_it(tmp_path):
    path, weights = write_model(tmp_path, "two classes"), tmp_path / "model.safetensors"
    write_table(tmp_path / "table.csv")
    train = "train", path, *settings(checkpoint_steps=5)
    nntrainer(*train)
    expected = nntrainer("eval", path, "--json").json
    nntrainer(*train, "--steps", 17)
    nntrainer(*train, "--resume")
    assert nntrainer("eval", path, "--json").json == expected
    path.write_text(path.read_text().replace("calibrate = true\ndecision_threshold = f1", ""))
    nntrainer("train", path, "--weights", weights)
    assert b"calibration" not in weights.read_bytes()
    assert b"class_thresholds" not in weights.read_bytes()


def test_cached_features_give_the_same_calibration(tmp_path):
    path = write_model(tmp_path, "two classes")
    write_table(tmp_path / "table.csv")
    body = "[body]\ntype = fully_connected\nunit = 4\ntrainable = false\ninput_shape = 2\n[output]"
    path.write_text(path.read_text().replace("input_shape = 2", "").replace("[output]", body))
    results = []
    for is_cached in (False, True):
        nntrainer("train", path, *settings(cache_features=is_cached))
        results.append(nntrainer("eval", path, "--json").json["log_loss"])
    assert results[0] == pytest.approx(results[1], rel=1e-6)


@needs_mpi
def test_ranks_fit_the_same_calibration(tmp_path):
    path = write_model(tmp_path, "three classes")
    write_table(tmp_path / "table.csv")
    nntrainer("train", path)
    expected = nntrainer("eval", path, "--json").json
    mpiexec((2, "train", path))
    assert nntrainer("eval", path, "--json").json["log_loss"] == pytest.approx(expected["log_loss"], rel=1e-4)


@pytest.mark.parametrize("options", [(), ("--epochs", 1)])
def test_quantizing_keeps_the_probabilities_and_the_threshold_valid(tmp_path, options):
    table, path = tmp_path / "table.csv", write_model(tmp_path, "two classes")
    inputs, int8 = write_table(table), tmp_path / "int8" / "model.ini"
    nntrainer("train", path)
    result = nntrainer("quantize", path, "-o", int8.parent, *options, "--json").json
    assert (b"calibration_scale" in int8.with_suffix(".safetensors").read_bytes()) == bool(options)
    assert result["int8"] == nntrainer("eval", int8, "--json").json
    assert result["int8"]["log_loss"] == pytest.approx(result["float32"]["log_loss"], rel=0.03)
    assert result["int8"]["threshold"] == pytest.approx(result["float32"]["threshold"], rel=0.3)
    predictions = nntrainer("infer", int8, table, "--json").json["predictions"]
    expected = [[*each["outputs"], each["index"]] for each in predictions]
    assert_allclose(predict_with_c(int8, inputs, "model_select_class(output)"), expected, atol=1e-5)
    outputs = predict_with_tflite(runtimes.RUNNERS[0], int8, inputs[:20, None]).reshape(20, 2)
    assert_allclose(outputs, np.array(expected)[:20, :2], atol=0.01)


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@pytest.mark.parametrize("head", ["two classes", "labels"])
def test_an_exported_model_imports_with_the_same_probabilities(tmp_path, head, suffix):
    table, path = tmp_path / "table.csv", write_model(tmp_path, head)
    write_table(table)
    nntrainer("train", path)
    nntrainer("export", path, "-o", path.with_suffix(suffix))
    nntrainer("import", path.with_suffix(suffix), "-o", tmp_path / "imported")
    imported = tmp_path / "imported" / "model.ini"
    expected, actual = (
        nntrainer("infer", each, table, "--json").json["predictions"] for each in (path, imported)
    )
    assert_allclose([each["outputs"] for each in actual], [each["outputs"] for each in expected], atol=1e-5)
    assert [each.get("class") for each in actual] == [each.get("class") for each in expected]


@pytest.mark.parametrize(
    ("head", "key", "value", "message"),
    [
        ("two classes", "decision_threshold", "1.5", "above 0 and below 1, or one of f1"),
        ("three classes", "decision_threshold", "0.3", "a number is for two classes, not 3"),
        ("two classes", "positive_class", "frud", "no such class; did you mean 'fraud'"),
    ],
)
def test_a_bad_key_is_rejected(tmp_path, head, key, value, message):
    write_table(tmp_path / "table.csv")
    with pytest.raises(InputError, match=message):
        Model.load(write_model(tmp_path, head), {f"model.{key}": value}).train()


def test_training_without_validation_warns(tmp_path):
    inputs = write_table(tmp_path / "table.csv")
    with pytest.warns(NNTrainerWarning, match="calibrate = true: is not fitted without"):
        Model.load(write_model(tmp_path, "three classes")).train(inputs, np.arange(len(inputs)) % 3)


@pytest.mark.parametrize("class_count", [2, 16])
def test_a_single_row_is_calibrated_as_it_is_in_a_batch(class_count):
    random = np.random.default_rng(0)
    calibration = Calibrate(1.3, tuple(random.normal(size=class_count).tolist()), 2**-72, True)
    rows = random.dirichlet([0.05] * class_count, (200, 1, 1)).astype(np.float32)
    singles = np.concatenate([calibration.apply(row[None]) for row in rows])
    np.testing.assert_array_equal(singles, calibration.apply(rows))
