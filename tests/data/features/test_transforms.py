"""The NumPy body of each transform, and its translations to ONNX, TFLite and C."""

from annotationlib import Format, call_evaluate_function
from functools import partial
from typing import get_args

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.features.column_transforms import (
    ColumnTransform,
    Cyclic,
    EncodeColumns,
    Identity,
    MissingIndicator,
    OneHot,
    PiecewiseLinear,
)
from nntrainer_cli.data.features.transforms import (
    Destandardize,
    Reshape,
    Standardize,
    Transform,
)
from nntrainer_cli.data.sections.model_features import get_model_transforms
from nntrainer_cli.jobs.persistence.weights import trained_weights
from tests.interchange.c.support import export, run
from tests.interchange.tflite import runtimes
from tests.layers.cases import section
from tests.oracles import import_oracle
from tests.support import compiled, nntrainer, write_ini

NAN = np.nan
#: `Transform` cannot be evaluated, because its module imports `EncodeColumns` only for type checking.
TRANSFORM_NAMES = set(call_evaluate_function(Transform.evaluate_value, Format.STRING).split(" | "))
#: A transform of column 0, values of that column, and the expected outputs, where NaN is imputed by 2.
COLUMN_CASES = [
    (Identity(0), [-3, NAN], [[-3], [2]]),
    (MissingIndicator(0), [2, NAN], [[0], [1]]),
    (OneHot(0, 3), [0, 2, 3, -1, NAN], [[1, 0, 0], [0, 0, 1], *[[0, 0, 0]] * 3]),
    (PiecewiseLinear(0, 3, (1, 5, 7)), [0, NAN, 6, 9], [[-0.5, -0.5, 0], [-0.25, -0.5, 0], [0.5, 0, 0], [0.5, 0.5, 0]]),
    (PiecewiseLinear(0, 2, (1,)), [0, 4], [[0, 0], [0, 0]]),
    (Cyclic(0, 8), [0, NAN, -2, 804], [[0, 1], [1, 0], [-1, 0], [0, -1]]),
]  # fmt: skip
#: A transform, one sample, and the expected result.
SAMPLE_CASES = [
    (EncodeColumns(("a",), (Identity(0),), 4, (7,)), [NAN, 1, NAN, NAN], [7, 1, 1, 1]),
    (Reshape(Dims(2, 1, 2)), [1, 2, 3, 4], [[[1, 2]], [[3, 4]]]),
    (Reshape(Dims(2, 1, 2), channels_last=True), [1, 2, 3, 4], [[[1, 3]], [[2, 4]]]),
    (Standardize(Dims(2, 1, 2), 2, (2, 4), (2,)), [[[1, 2]], [[3, 4]]], [[[0, 1]], [[1, 2]]]),
    (Standardize(Dims(1, 2, 2), 1, (1, 2)), [[[1, 2], [3, 4]]], [[[0, 0], [2, 2]]]),
    (Standardize(Dims(1, 1, 1), 1, (1e9,)), [[[1e9 + 1]]], [[[1]]]),
    (Destandardize((10, 20), (2, 3)), [1, -1], [12, 17]),
]

WINDOW, ROW_WIDTH = 3, 17
TABLE_KEYS = (
    "type=csv path=table.csv features=size,town,day,floor label=price,tax categories=town:4 bins=size:3,floor:3 "
    "dates=day:trend+week fill_missing=true flag_missing=size,day normalize=true normalize_labels=true scale=0.5 "
    f"window={WINDOW}"
)
#: Prints the predictions for the windows on standard input.
PREDICT_PROGRAM = """
#include <stdio.h>
#include "model.h"
int main(void) {
    static model_arena arena;
    READING rows[MODEL_WINDOW * MODEL_FEATURES];
    float input[MODEL_INPUT_SIZE], output[MODEL_OUTPUT_SIZE];
    model_init(&arena);
    while (fread(rows, sizeof rows, 1, stdin)) {
        model_encode(rows, input);
        if (model_predict(&arena, input, output)) return 1;
        for (int i = 0; i < MODEL_OUTPUT_SIZE; i++) printf("%.9g ", output[i]);
    }
}
"""


def apply_transforms(transforms, values, out):
    """Apply `transforms` in order to `values`, which may be overwritten, and write the result to `out`."""
    for transform in transforms:
        if isinstance(transform, Standardize):
            transform.apply(values, out)
            values = out
        else:
            values = transform.apply(values)
    if values is not out:
        np.copyto(out, values, casting="unsafe")


def get_type_names(transforms):
    return {cls.__name__ for cls in get_types(transforms)}


def get_types(transforms):
    return set(map(type, transforms))


def test_every_transform_has_a_case():
    assert get_types(case[0] for case in COLUMN_CASES) == set(get_args(ColumnTransform.__value__))
    assert get_type_names(case[0] for case in SAMPLE_CASES) == TRANSFORM_NAMES


@pytest.mark.parametrize(("transform", "values", "expected"), COLUMN_CASES)
def test_column_transform(transform, values, expected):
    """The transform is listed twice, because transforms of one type share an encoder."""
    table = EncodeColumns(("a",), (transform, transform), fill_values=(2,))
    assert_allclose(table.apply(np.array(values, float)[:, None]), np.tile(expected, 2), atol=1e-15)


@pytest.mark.parametrize(("transform", "sample", "expected"), SAMPLE_CASES)
def test_sample_transform(transform, sample, expected):
    out = np.empty((2, *np.shape(expected)), np.float32)
    apply_transforms([transform], np.array([sample, sample], float), out)
    assert_array_equal(out, [expected, expected])


def train_linear_model(directory, input_shape):
    """`town` has fewer categories than outputs, and `floor` has fewer intervals than bins."""
    random, towns = np.random.default_rng(0), ["oslo", "rome", "lima"]
    lines = ["size,town,day,floor,price,tax"]
    for row in range(40):
        size = "" if row % 7 == 3 else random.normal(50, 9)
        lines.append(
            f"{size},{towns[row % 3]},{np.datetime64(19000 + 3 * row, 'D')},{row % 2},{90 + row},{row % 5}"
        )
    (directory / "table.csv").write_text("\n".join(lines))
    path = write_ini(
        directory,
        section("model", "loss=mse batch_size=4 save_path=weights.safetensors")
        + section("optimizer", "type=adam")
        + section("input", f"type=flatten input_shape={input_shape}")
        + section("output", "type=fully_connected unit=2")
        + section("train_set", TABLE_KEYS),
    )
    nntrainer("train", path)
    return path


def generate_windows(count):
    """With values outside the training range, unknown category indices, and NaN in every column."""
    random, shape = np.random.default_rng(1), (count, WINDOW)
    columns = [random.integers(*bounds, shape) for bounds in ((10, 90), (-1, 6), (18990, 19200), (-1, 3))]
    windows = np.stack(columns, axis=2) + np.array([0.5, 0, 0.25, 0.5])
    windows[random.random(windows.shape) < 0.3] = NAN
    return windows


def predict_with_onnx(path, windows):
    nntrainer("export", path, "-o", path.with_suffix(".onnx"), "--with-preprocessing")
    session = import_oracle("onnxruntime").InferenceSession(path.with_suffix(".onnx"))
    outputs = session.run(None, {session.get_inputs()[0].name: windows[:, None].astype(np.float32)})
    return np.concatenate(outputs, axis=-1)


def predict_with_tflite(create_runner, path, windows):
    nntrainer("export", path, "-o", path.with_suffix(".tflite"), "--with-preprocessing")
    return np.concatenate(
        runtimes.predict(create_runner, path.with_suffix(".tflite"), windows[:, None]), axis=-1
    )


def predict_with_c(path, windows):
    library = export(path, "--inference-only").build(goal="libmodel.a").directory
    (library / "predict.c").write_text(PREDICT_PROGRAM)
    reading = "-DREADING=float" if windows.dtype == np.float32 else "-DREADING=double"
    run("cc", reading, "-Iinclude", "predict.c", "libmodel.a", "-lm", "-o", "predict", cwd=library)
    windows.tofile(library / "windows")
    with open(library / "windows") as file:
        return np.array(run(library / "predict", stdin=file).stdout.split(), float)


PREDICTORS = [
    predict_with_onnx,
    predict_with_c,
    *(partial(predict_with_tflite, each) for each in runtimes.RUNNERS),
]


@pytest.mark.parametrize("input_shape", [f"{ROW_WIDTH}:1:{WINDOW}", f"1:{WINDOW}:{ROW_WIDTH}"])
@pytest.mark.parametrize("predict", PREDICTORS)
def test_exporters_agree_with_numpy_on_every_transform(tmp_path, predict, input_shape):
    """The model is one dense layer, so an error in any encoded value changes its predictions."""
    path = train_linear_model(tmp_path, input_shape)
    model = compiled(path)
    transforms = get_model_transforms(model.data, trained_weights(model, None).preprocessing)
    (input_transforms,) = transforms.inputs
    assert get_type_names([*input_transforms, *transforms.output]) == TRANSFORM_NAMES
    assert get_types(input_transforms[0].transforms) == set(get_args(ColumnTransform.__value__))

    windows, weights = generate_windows(64), load_file(tmp_path / "weights.safetensors")
    inputs = np.empty((len(windows), *input_transforms[-1].dims), np.float32)
    apply_transforms(input_transforms, windows.reshape(len(windows), -1).copy(), inputs)
    outputs = inputs.reshape(len(windows), -1) @ weights["output:weight"].reshape(-1, 2)
    expected = np.empty_like(outputs)
    apply_transforms(transforms.output, outputs + weights["output:bias"].ravel(), expected)
    assert_allclose(predict(path, windows).reshape(expected.shape), expected, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("predict", PREDICTORS)
def test_exporters_apply_the_scale_of_a_label_to_its_own_output(tmp_path, predict):
    (tmp_path / "table.csv").write_text("a,price\n-1,100\n1,300\n")
    path = write_ini(
        tmp_path,
        section("model", "batch_size=2 save_path=weights.safetensors")
        + section("optimizer", "type=sgd")
        + section("input", "type=input input_shape=1")
        + section("doubled", "type=concat axis=3 input_layers=input,input")
        + section("price", "type=mse input_layers=input")
        + section("train_set", "type=csv path=table.csv label=price normalize_labels=true"),
    )
    nntrainer("train", path)
    predictions = nntrainer("infer", path, tmp_path / "table.csv", "--json").json["predictions"]
    expected = [[-1, -1, 100], [1, 1, 300]]
    assert [each["outputs"] for each in predictions] == expected
    assert_allclose(predict(path, np.float32([[[-1]], [[1]]])).reshape(2, 3), expected)


def test_fused_standardizing_has_the_bits_of_the_separate_steps():
    transforms = tuple(case[0] for case in COLUMN_CASES)
    table = EncodeColumns(("a",), transforms, fill_values=(2,))
    is_identity = np.repeat(
        [isinstance(each, Identity) for each in transforms], [each.width for each in transforms]
    )
    mean, std = (tuple(np.where(is_identity, *pair).tolist()) for pair in [(1e6 + 0.1, 0), (0.3, 1)])
    values = np.float64([[np.nan], [-1], [0], [1], [2], [1e6], [1e6 + 0.2]])
    dims, expected = Dims(1, 1, table.width), np.empty((len(values), 1, 1, table.width), np.float32)
    apply_transforms([table, Reshape(dims), Standardize(dims, 1, mean, std)], values.copy(), expected)
    assert table.fuse_standardizing(mean, std)(values).tobytes() == expected.tobytes()
    assert table.fuse_standardizing((1,) * table.width, std) is None


@pytest.mark.parametrize("missing_rows", [[], [0], [7], [19]])
def test_overlapping_windows_encode_as_separate_ones_do(missing_rows):
    series = np.random.default_rng(0).normal(size=(20, 2))
    series[missing_rows, 0] = np.nan
    windows = np.array([series[start : start + 5].ravel() for start in range(16)])
    encoding = EncodeColumns(("a", "b"), (Identity(0), Cyclic(1, 0.3), MissingIndicator(0)), 5, (0.5, 0.0))
    expected = np.concatenate([encoding.apply(window[None].copy()) for window in windows])
    np.testing.assert_array_equal(encoding.apply(windows), expected)


@pytest.mark.parametrize("is_fused", [False, True], ids=["float64", "float32"])
@pytest.mark.parametrize("last_value", [0.0, np.nan])
def test_bins_of_many_rows_have_the_bits_of_single_rows(is_fused, last_value):
    generator = np.random.default_rng(0)
    edges = [np.sort(generator.normal(size=count)) for count in (13, 0, 2, 13, 300)]
    transforms = [
        transform
        for column, own in enumerate(edges)
        for transform in (PiecewiseLinear(column, len(own) + column % 2, tuple(own)), Identity(column))
    ]
    encoding = EncodeColumns(tuple("abcde"), tuple(transforms))
    encode = encoding.fuse_standardizing((), ()) if is_fused else encoding.apply
    values = np.concatenate(edges)
    values = np.concatenate(
        [values, np.nextafter(values, -9), np.nextafter(values, 9), [-3e38, 3e38, last_value]]
    )
    rows = values[:, None].repeat(len(edges), axis=1)
    assert encode(rows).tobytes() == b"".join(encode(row[None]).tobytes() for row in rows)
