"""An import gives the specification's numbers or rejects. ONNX Runtime is kept out, so that it cannot help."""

import time

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper, numpy_helper

from nntrainer_cli import Model
from nntrainer_cli.config.ini import read_ini
from tests.interchange.support import Graph, infer, needs_onnx_runtime
from tests.support import nntrainer

f = np.float32
MIN = float(np.finfo(f).min)
X = np.array([[0.123, -1.5, 7.25, 1e-9, -3e-7, 1000.001, 2.5, -1e12]], f)


def run_import(g, output, directory, status=0):
    path = g.save(directory / "m.onnx", output)
    return nntrainer("import", path, "-o", directory / "out", "--no-verify", status=status)


def outputs(g, output, directory, *inputs):
    assert run_import(g, output, directory).err == ""
    return infer(directory / "out/model.ini", directory / "out/model.safetensors", *inputs)[0].reshape(
        len(inputs[0]), -1
    )


def get_rejection(g, output, directory):
    error = run_import(g, output, directory, status=2).err
    assert not (directory / "out").exists()
    return error


def typed(g, values, dtype):
    return g.Constant(value=numpy_helper.from_array(np.array(values, dtype)))


def sections(directory):
    layers = [section for name, section in read_ini(directory / "out/model.ini").items() if name != "model"]
    return [(section.text("type"), section.text("activation", "")) for section in layers]


def softmax(x):
    terms = np.exp(x - x.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


#: What builds the graph, and its result for X in float32, to the last bit.
EXACT = {
    "far lower bound": (lambda g: g.Clip("x0", -1e9), np.maximum(X, f(-1e9))),
    "far upper bound": (lambda g: g.Clip("x0", "", 1e9), X),
    "far bounds": (lambda g: g.Clip("x0", -1e9, 1e9), np.maximum(X, f(-1e9))),
    "unit bounds": (lambda g: g.Clip("x0", -1.0, 1.0), X.clip(-1, 1)),
    "tiny bounds": (lambda g: g.Clip("x0", 1e-12, 1e-8), X.clip(f(1e-12), f(1e-8))),
    "crossed bounds": (lambda g: g.Clip("x0", 2.0, 1.0), np.ones_like(X)),
    "infinite bound": (lambda g: g.Clip("x0", -np.inf, 2.0), np.minimum(X, 2)),
    "least bound": (
        lambda g: g.Clip(g.Mul("x0", 1e30), MIN),
        np.where(X > -1e9, X.clip(-9) * f(1e30), f(MIN)),
    ),
    "centred, then scaled": (lambda g: g.Mul(g.Sub("x0", 1000.0), 3.3), (X - 1000) * f(3.3)),
    "centred, then divided": (lambda g: g.Div(g.Sub("x0", 1000.0), 0.07), (X - 1000) / f(0.07)),
    "rounding by a sum": (
        lambda g: g.Sub(g.Add("x0", 1.5 * 2**23), 1.5 * 2**23),
        X + f(1.5 * 2**23) - f(1.5 * 2**23),
    ),
    "nearly one": (lambda g: g.Sub(g.Mul("x0", 1 + 2.0**-23), "x0"), X * f(1 + 2.0**-23) - X),
    "order of a sum": (lambda g: g.Sum(1e9, -1e9, "x0"), X),
    "steep slope": (lambda g: g.LeakyRelu("x0", alpha=1e6), np.where(X > 0, X, X * f(1e6))),
    "gate without offset": (lambda g: g.HardSigmoid("x0", alpha=1.0, beta=0.0), X.clip(0, 1)),
    "least float": (lambda g: g.Add("x0", MIN), np.full_like(X, MIN)),
    "infinity": (lambda g: g.Add("x0", -np.inf), np.full_like(X, -np.inf)),
    "division by zero": (lambda g: g.Div("x0", 0.0), np.sign(X) * np.inf),
    "infinite border": (lambda g: g.Pad("x0", [0, 1, 0, 0], -np.inf), np.c_[[-np.inf], X]),
    "truth as a number": (lambda g: g.Cast(g.Greater("x0", 2.5), to=TensorProto.FLOAT), X > 2.5),
}


@pytest.mark.parametrize("name", EXACT)
def test_no_digit_is_lost(name, tmp_path):
    g, (build, expected) = Graph((8,)), EXACT[name]
    assert_array_equal(outputs(g, build(g), tmp_path, X), expected)


@pytest.mark.parametrize("fill", [-np.inf, MIN])
@pytest.mark.parametrize("way", ["added", "bias", "fused bias", "filled"])
def test_masks(way, fill, engine, tmp_path):
    g, hidden = Graph((4,)), np.array([False, True, False, True])
    mask, weight, x = np.where(hidden, fill, 0), g.random(4, 4), g.random(3, 4)
    scores = g.Gemm("x0", weight, *[mask] * (way == "bias"))
    if way == "filled":
        scores = g.Where(g.Not(typed(g, ~hidden, bool)), fill, scores)
    elif way != "bias":
        scores = g.Add(scores if way == "fused bias" else g.Neg(g.Neg(scores)), mask)
    assert run_import(g, g.Softmax(scores), tmp_path).err == ""
    training = {
        "model.loss": "mse",
        "model.batch_size": 3,
        "optimizer.type": "sgd",
        "optimizer.learning_rate": 0.1,
    }
    model = Model.load(tmp_path / "out/model.ini", training, engine=engine)
    model.load_weights(tmp_path / "out/model.safetensors")
    assert_allclose(model.infer(x).reshape(3, 4), softmax(x @ weight + mask), rtol=1e-5)
    labels = np.eye(4, dtype=f)[[0, 2, 0]]
    before = model.evaluate(x, labels).loss
    model.train(x, labels, epochs=3)
    assert model.evaluate(x, labels).loss < before


@pytest.mark.parametrize(("beta", "threshold"), [(1.0, 20.0), (2.0, 20.0), (2.0, 1.0)])
def test_softplus_as_pytorch_writes_it(beta, threshold, tmp_path):
    g, x = Graph((6,)), np.array([[-30, -1, 0.4, 0.6, 19, 200]], f)
    scaled = "x0" if beta == 1 else g.Mul("x0", beta)
    curve = g.Softplus(scaled) if beta == 1 else g.Div(g.Softplus(scaled), beta)
    found = outputs(g, g.Where(g.Greater(scaled, threshold), "x0", curve), tmp_path, x)
    assert_allclose(found, np.where(beta * x > threshold, x, np.logaddexp(0, beta * x) / beta), rtol=1e-5)
    assert (("where", "") in sections(tmp_path)) == (threshold < 20)
    assert beta != 1 or sections(tmp_path) == [("input", "softplus")]


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g.Mul(g.Mul(x, 0.5), g.Add(1.0, g.Erf(g.Mul(x, 0.5**0.5)))),
        lambda g, x: g.Mul(x, g.Mul(0.5, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0))),
        lambda g, x: g.Mul(g.Add(g.Mul(g.Erf(g.Div(x, 2**0.5)), 0.5), 0.5), x),
    ],
)
def test_spellings_of_gelu(build, tmp_path):
    g = Graph((2,))
    found = outputs(g, build(g, g.Mul(g.Add("x0", 1.0), 2.0)), tmp_path, np.array([[-0.5, -1.5]], f))
    assert_allclose(found, [[0.8413447, -0.1586553]], rtol=1e-5)
    assert sections(tmp_path)[-1] == ("multiply", "gelu")


def test_log_softmax_keeps_small_and_large_values(tmp_path):
    g, x = Graph((3,)), np.array([[0, -18, -300]], f)
    assert_allclose(outputs(g, g.LogSoftmax("x0"), tmp_path, x), [[-np.exp(-18), -18, -300]], rtol=1e-5)


@pytest.mark.parametrize(
    ("element", "build", "reason"),
    [
        (TensorProto.INT64, lambda g: g.Div("x0", 2), "Div: arithmetic in int64"),
        (TensorProto.INT32, lambda g: g.ReduceMean("x0", axes=[1]), "ReduceMean: arithmetic in int32"),
        (TensorProto.UINT8, lambda g: g.Sub("x0", typed(g, 128, "u1")), "Sub: arithmetic in uint8"),
        (TensorProto.INT32, lambda g: g.Mul("x0", "x0"), "Mul: arithmetic in int32"),
        (TensorProto.INT64, lambda g: g.Pow("x0", 0.5), "Pow: arithmetic in int64"),
        (TensorProto.INT64, lambda g: g.MatMul(g.Relu("x0"), [[1], [2], [3]]), "MatMul: arithmetic in int64"),
        (TensorProto.INT64, lambda g: g.Div(g.Gather([[7], [9]], "x0"), 2), "Div: arithmetic in int64"),
        (TensorProto.INT64, lambda g: g.Neg(g.Gather(typed(g, [[7]], "f2"), "x0")), "arithmetic in float16"),
        (TensorProto.INT64, lambda g: g.Gather([[2**24 + 1]], "x0"), "an integer beyond 2^24"),
        (TensorProto.INT64, lambda g: g.Clip("x0", 2**24 + 1), "an integer beyond 2^24"),
        (TensorProto.INT64, lambda g: g.Cast("x0", to=TensorProto.UINT8), "from int64 to uint8"),
        (TensorProto.FLOAT, lambda g: g.Cast("x0", to=TensorProto.INT64), "from float32 to int64"),
        (TensorProto.INT64, lambda g: g.CastLike("x0", typed(g, 0, "f2")), "from int64 to float16"),
        (TensorProto.FLOAT, lambda g: g.Cast("x0", to=TensorProto.DOUBLE), "to float64"),
        (TensorProto.DOUBLE, lambda g: g.Add("x0", typed(g, 1e300, "f8")), "too large for float32"),
    ],
)
def test_other_types_are_not_computed_in_floats(element, build, reason, tmp_path):
    g = Graph((3,), element=element)
    assert reason in get_rejection(g, build(g), tmp_path)


def test_what_integers_may_do(tmp_path):
    g, table = Graph((2,), element=TensorProto.INT64), np.arange(8.0).reshape(8, 1) / 2
    rows = g.Gather(table, g.Add(g.Clip("x0", 0, g.CastLike(3.9, "x0")), [0, 4]))
    halves = g.Div(g.Cast("x0", to=TensorProto.FLOAT), 2.0)
    found = outputs(g, g.Concat(g.Flatten(rows), halves, axis=1), tmp_path, np.array([[1, 7]], f))
    assert_array_equal(found, [[0.5, 3.5, 0.5, 3.5]])


def test_a_cast_of_computed_floats_to_indices_truncates(tmp_path):
    g = Graph((2,))
    indices = g.Cast(g.Mul(g.Sigmoid("x0"), 1.9), to=TensorProto.INT64)
    rows, elements = g.Gather([[10.0], [20.0]], indices), g.GatherElements("x0", indices, axis=1)
    actual = outputs(g, g.Concat(g.Flatten(rows), elements, axis=1), tmp_path, np.array([[5, -1]], f))
    assert_array_equal(actual, [[20, 10, -1, 5]])


def test_float64_is_announced(tmp_path):
    g = Graph((3,), element=TensorProto.DOUBLE)
    (line,) = run_import(g, g.Tanh("x0"), tmp_path).err.splitlines()
    assert "'x0' is float64 and becomes float32" in line


@pytest.mark.parametrize(
    ("opset", "build", "expected"),
    [
        (17, lambda g: g.Div([7, 9, -3], 2), [3, 4, -1]),
        (17, lambda g: g.Sub(g.Div([2**62 + 2, 0, 0], 2), [2**61, 0, 0]), [1, 0, 0]),
        (17, lambda g: g.Sub(typed(g, [1, 2, 3], "u1"), typed(g, 2, "u1")), [255, 0, 1]),
        (17, lambda g: g.Pow([2, 3, 5], 0.5), [1, 1, 2]),
        (17, lambda g: g.Sub(g.Add(g.Constant(value_floats=[0.5, 1, 3]), 2.0**24), 2.0**24), [0, 0, 4]),
        (11, lambda g: g.Shape(g.Unsqueeze([5, 6], axes=[2, 0])), [1, 2, 1]),
        (11, lambda g: g.Shape(g.Squeeze(np.zeros((1, 2, 1, 3, 4)), axes=[2, 0])), [2, 3, 4]),
    ],
)
def test_constants_are_worked_out_in_their_own_type(opset, build, expected, tmp_path):
    g = Graph((3,), opset=opset)
    y = g.Add("x0", g.Cast(build(g), to=TensorProto.FLOAT))
    assert_array_equal(outputs(g, y, tmp_path, np.zeros((1, 3), f)), [expected])


@pytest.mark.parametrize(
    "build",
    [
        lambda g: g.ConstantOfShape([10**5, 10**5]),
        lambda g: g.Expand(1.0, [10**5, 10**5]),
        lambda g: g.Add(np.zeros((10**5, 1)), np.zeros(10**5)),
        lambda g: g.Gather(np.zeros((1, 10**5)), np.zeros(10**5, int)),
        lambda g: g.Concat(*[g.ConstantOfShape([2**20])] * 10**4, axis=0),
        lambda g: g.Sum(np.zeros((1, 10**5, 1)), np.zeros(10**5), g.Unsqueeze("x0", [1])),
    ],
)
def test_an_oversized_constant_is_rejected_before_it_is_made(build, tmp_path):
    g, start = Graph((3,)), time.process_time()
    assert "a constant of over" in get_rejection(g, g.Add("x0", build(g)), tmp_path)
    assert time.process_time() - start < 5


CUBE = np.arange(-13, 14, dtype=f).reshape(1, 3, 3, 3)
ROW, ONE = np.array([0.1, 0.2, 0.3], f), np.ones(3, f)


@pytest.mark.parametrize(
    ("opset", "build", "expected"),
    [
        (6, lambda g: g.PRelu("x0", ROW), np.where(CUBE > 0, CUBE, CUBE * ROW[:, None, None])),
        (7, lambda g: g.PRelu("x0", ROW), np.where(CUBE > 0, CUBE, CUBE * ROW)),
        (6, lambda g: g.Mul("x0", ROW, broadcast=1, axis=2), CUBE * ROW[:, None]),
        (6, lambda g: g.Mul("x0", ROW, broadcast=1), CUBE * ROW),
        (6, lambda g: g.Dropout("x0", is_test=1, ratio=0.9), CUBE),
        (6, lambda g: g.BatchNormalization("x0", ONE, 0 * ONE, 0 * ONE, ONE, is_test=1), CUBE / 1.000005),
        (1, lambda g: g.Selu("x0"), 1.0507 * np.where(CUBE > 0, CUBE, 1.6732 * np.expm1(CUBE))),
        (11, lambda g: g.LogSoftmax("x0"), np.log(softmax(CUBE.reshape(1, -1).astype(float)))),
        (13, lambda g: g.LogSoftmax("x0"), np.log(softmax(CUBE.astype(float)))),
        (
            17,
            lambda g: g.LayerNormalization("x0", ROW[None, None]),
            [-1, 0, 1] * ROW * (2 / 3 + 1e-5) ** -0.5 + 0 * CUBE,
        ),
    ],
)
def test_an_operator_means_what_its_opset_says(opset, build, expected, tmp_path):
    g = Graph((3, 3, 3), opset=opset)
    assert_allclose(outputs(g, build(g), tmp_path, CUBE), expected.reshape(1, -1), rtol=2e-6)


def normalised(g, **options):
    names = g.BatchNormalization("x0", ROW, ROW, ROW, ROW, **options)
    return names[0] if "outputs" in options else names


FILTER = np.ones((1, 3, 2, 2))


@pytest.mark.parametrize(
    ("opset", "build", "reason"),
    [
        (6, normalised, "training mode"),
        (15, lambda g: g.BatchNormalization("x0", ONE, ONE, ONE, -ONE), "a variance that is negative"),
        (9, lambda g: normalised(g, outputs=5), "training mode"),
        (15, lambda g: normalised(g, training_mode=1), "training mode"),
        (7, lambda g: normalised(g, spatial=0), "spatial = 0"),
        (6, lambda g: g.Dropout("x0"), "training mode"),
        (13, lambda g: g.Dropout("x0", 0.5, typed(g, True, bool)), "training mode"),
        (6, lambda g: g.PRelu("x0", np.ones((3, 3))), "not by channel"),
        (6, lambda g: g.Add("x0", g.Add(np.ones((3, 3)), ROW, broadcast=1, axis=0)), "the attribute axis"),
        (1, lambda g: g.Pad("x0", paddings=[0] * 8), "its form in opset 1"),
        (17, lambda g: g.PRelu("x0", np.inf), "a slope that is not finite"),
        (17, lambda g: g.Clip("x0", np.nan), "a NaN"),
        (17, lambda g: g.LayerNormalization("x0", ROW, stash_type=16), "the attribute stash_type"),
        (17, lambda g: g.LayerNormalization("x0", np.ones((3, 3))), "differs between rows"),
        (20, lambda g: g.Gelu("x0", approximate="sigmoid"), "approximate = sigmoid"),
        (17, lambda g: g.Conv("x0", FILTER, kernel_shape=[1, 4]), "kernel_shape = [1, 4]"),
        (17, lambda g: g.Conv("x0", FILTER, auto_pad="SAME"), "auto_pad = SAME"),
        (17, lambda g: g.Conv("x0", FILTER, auto_pad="VALID", pads=[1] * 4), "both auto_pad and pads"),
        (17, lambda g: g.MaxPool("x0", kernel_shape=[1, 1], strides=[3, 3], auto_pad="SAME_UPPER"), "stride"),
        (
            17,
            lambda g: g.MaxPool("x0", kernel_shape=[2, 2], strides=[2, 2], auto_pad="VALID", ceil_mode=1),
            "ceil",
        ),
        (17, lambda g: g.MaxPool("x0", kernel_shape=[2, 2], ceil_mode=2), "ceil_mode = 2"),
        (17, lambda g: g.Split("x0", [2, 2], axis=1, outputs=2)[1], "cannot cut 3 positions"),
        (18, lambda g: g.Split("x0", axis=1, num_outputs=3, outputs=2)[0], "num_outputs = 3"),
        (17, lambda g: g.Add("x0", g.Cast(g.Div([1], [0]), to=1)), "divide by zero"),
        (17, lambda g: g.Div("x0", g.Cast(g.Shape("x0", end=1), to=1)), "depend on the batch size"),
        (17, lambda g: g.Clip("x0", g.Cast(g.Gather(g.Shape("x0"), 0), to=1)), "depend on the batch size"),
        (onnx.defs.onnx_opset_version() + 1, lambda g: g.Relu("x0"), "the onnx package knows"),
    ],
)
def test_what_cannot_be_honoured_is_rejected(opset, build, reason, tmp_path):
    g = Graph((3, 3, 3), opset=opset)
    assert reason in get_rejection(g, build(g), tmp_path)


def test_a_fixed_batch_size_is_a_number_like_any_other(tmp_path):
    g = Graph((8,), batch=4)
    y = g.Div("x0", g.Cast(g.Shape("x0", end=1), to=1))
    assert_array_equal(outputs(g, y, tmp_path, X), X / 4)


def test_inputs_share_their_batch(tmp_path):
    g = Graph((3,), batch=2)
    g.inputs.append(helper.make_tensor_value_info("x1", TensorProto.FLOAT, [1, 3]))
    assert "2 for 'x0', 1 for 'x1'" in get_rejection(g, g.Add("x0", "x1"), tmp_path)


@needs_onnx_runtime
def test_an_import_can_be_exported_and_imported_again(tmp_path):
    g = Graph((8,))
    y = g.LogSoftmax(g.Where(g.Less("x0", g.Sin("x0")), g.Clip("x0", -2.0), g.Neg("x0")))
    expected = outputs(g, y, tmp_path, X)
    nntrainer("export", tmp_path / "out/model.ini", "-o", tmp_path / "again.onnx")
    assert "verified" in nntrainer("import", tmp_path / "again.onnx", "-o", tmp_path / "again.ini").out
    assert_array_equal(infer(tmp_path / "again.ini", tmp_path / "again.safetensors", X)[0][0, 0], expected)
