"""`import MODEL.onnx`, held to ONNX Runtime."""

import importlib.util

import numpy as np
import onnx
import pytest

from nntrainer_cli.config.ini import read_ini
from nntrainer_cli.interchange.onnx.reading import node as rules
from tests.interchange.support import (
    VERIFY,
    Graph,
    assert_same,
    infer,
    mobilenet,
    needs_onnx_runtime,
    resnet,
    runtime_of,
)
from tests.support import nntrainer

IMAGE = (3, 8, 7)
POOL = {"kernel_shape": [3, 2], "strides": [2, 2]}


def gelu(g, x):
    return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5)


def shuffle(g):
    return g.Reshape(g.Transpose(g.Reshape("x0", [0, 2, 3, 2, 2]), perm=[0, 2, 1, 3, 4]), [0, 6, 2, 2])


def padding_as_pytorch_computes_it(g):
    filled = g.Concat([1, 2, 0, 1], g.ConstantOfShape(g.Sub([8], g.Shape([1, 2, 0, 1])), value=ZERO), axis=0)
    pairs = g.Slice(g.Reshape(filled, [-1, 2]), [-1], [-(2**62)], [0], [-1])
    return g.Pad("x0", g.Cast(g.Reshape(g.Transpose(pairs, perm=[1, 0]), [-1]), to=7))


def both_uses_of_a_matmul(g):
    product = g.MatMul("x0", g.random(4, 3))
    return g.Mul(g.Add(product, g.random(3)), product)


ZERO = onnx.numpy_helper.from_array(np.zeros(1, np.int64))
#: The shape of a sample, and what builds the graph.
GRAPHS = {
    "resnet": ((3, 16, 16), resnet),
    "mobilenet": ((3, 8, 8), mobilenet),
    "gemm": ((4,), lambda g: g.Tanh(g.Gemm("x0", g.random(4, 3), g.random(1, 3), alpha=2.0, beta=0.5))),
    "rows": ((5, 4), lambda g: gelu(g, g.Add(g.random(3), g.MatMul("x0", g.random(4, 3))))),
    "product read twice": ((4,), both_uses_of_a_matmul),
    "same upper": (IMAGE, lambda g: g.conv("x0", 3, 2, 3, strides=[2, 3], auto_pad="SAME_UPPER")),
    "same lower": (IMAGE, lambda g: g.conv("x0", 3, 2, 2, auto_pad="SAME_LOWER")),
    "uneven pads": (IMAGE, lambda g: g.conv("x0", 3, 2, 3, pads=[0, 1, 2, 3], dilations=[2, 1])),
    "conv1d": (
        (2, 9),
        lambda g: g.MaxPool(g.norm(g.Conv("x0", g.random(3, 2, 3), pads=[2, 0]), 3), kernel_shape=[2]),
    ),
    "one channel": ((1, 3, 3), lambda g: g.norm("x0", 1)),
    "norm of features": ((4,), lambda g: g.norm("x0", 4)),
    "max ceil": (IMAGE, lambda g: g.MaxPool("x0", ceil_mode=1, **POOL)),
    "average ceil": (IMAGE, lambda g: g.AveragePool("x0", ceil_mode=1, pads=[1, 0, 1, 0], **POOL)),
    "average of pads": (IMAGE, lambda g: g.AveragePool("x0", count_include_pad=1, pads=[1, 0, 2, 1], **POOL)),
    "zeros before max": (IMAGE, lambda g: g.MaxPool(g.Pad("x0", [0, 0, 1, 1] * 2), **POOL)),
    "pad channels": (IMAGE, lambda g: g.conv(g.Pad("x0", [0, 1, 0, 1, 0, 2, 0, 0], 0.5), 6, 2, 1)),
    "computed pads": (IMAGE, padding_as_pytorch_computes_it),
    "input statistics": (
        IMAGE,
        lambda g: g.Div(g.Sub("x0", g.random(3, 1, 1)), g.random(1, 3, 1, 1, low=0.2)),
    ),
    "scalars": ((4,), lambda g: g.Div(2.0, g.Sub(9.0, g.Neg(g.Mul(0.5, "x0"))))),
    "clips": ((9,), lambda g: g.Sum(g.Clip("x0", -0.5, 1.0), g.Clip("x0", 0.3), g.Clip("x0", "", 0.2))),
    "wide clip": ((9,), lambda g: g.Clip("x0", -1e6, 1e6)),
    "log softmax": (IMAGE, lambda g: g.LogSoftmax(g.LogSoftmax("x0", axis=1))),
    "choices": (IMAGE, lambda g: g.Where(g.LessOrEqual("x0", g.random(7)), g.random(3, 1, 1), "x0")),
    "causal mask": ((4, 4), lambda g: g.Softmax(g.Add("x0", g.Trilu(np.full((4, 4), -np.inf), 1)))),
    "other slopes": ((9,), lambda g: g.Selu(g.Elu("x0", alpha=0.3), alpha=2.0, gamma=3.0)),
    "hard sigmoid": ((9,), lambda g: g.HardSigmoid(g.Mul("x0", 3.0))),
    "activations": ((9,), lambda g: g.Softplus(g.Selu(g.Elu(g.LeakyRelu(g.Mul("x0", g.Sigmoid("x0"))))))),
    "slopes": (IMAGE, lambda g: g.PRelu(g.LeakyRelu("x0", alpha=0.2), g.random(3, 1, 1))),
    "functions": ((4,), lambda g: g.Tan(g.Cos(g.Sin(g.Sqrt(g.Pow(g.Dropout(g.Identity("x0")), 2.0)))))),
    "softmax of channels": (IMAGE, lambda g: g.Softmax("x0", axis=1)),
    "channels last": (IMAGE, lambda g: g.ReduceMean(g.Transpose("x0", perm=[0, 2, 3, 1]), axes=[1, 2])),
    "reductions": (IMAGE, lambda g: g.Add(g.ReduceSum("x0", [-1]), g.Mul(g.GlobalMaxPool("x0"), "x0"))),
    "squeeze": (IMAGE, lambda g: g.Squeeze(g.ReduceMax("x0", axes=[2, 3]), [2, 3])),
    "shuffle": ((6, 2, 2), shuffle),
    "split and join": (IMAGE, lambda g: g.Concat(*g.Split("x0", [5, 2], axis=3, outputs=2)[::-1], axis=-1)),
    "slices": (IMAGE, lambda g: g.Gather(g.Slice("x0", [1, -3], [9, -1], [1, 3]), -2, axis=2)),
    "expand": (IMAGE, lambda g: g.Mul("x0", g.Expand(g.GlobalAveragePool("x0"), g.Shape("x0")))),
    "spread": (IMAGE, lambda g: g.Expand(g.GlobalAveragePool("x0"), [1, 1, 2, 2])),
    "magnitudes": ((9,), lambda g: g.Mul(g.Abs("x0"), g.Log(g.Abs(g.random(9))))),
    "bias in each window": (
        (4, 2, 6),
        lambda g: g.Add(g.Tanh(g.Reshape("x0", [0, 2, 3, 4, 2])), g.random(3, 4, 2)),
    ),
    "scores": ((5, 4), lambda g: g.MatMul("x0", g.Transpose("x0", perm=[0, 2, 1]))),
    "layer norm": (IMAGE, lambda g: g.LayerNormalization("x0", g.random(8, 7), g.random(8, 7), axis=2)),
}


def imported(path, *options):
    result = nntrainer("import", path, "-o", path.parent / "out", "--json", *options).json
    return result["model"], result["weights"]


def get_rejection(path, *options):
    error = nntrainer("import", path, "-o", path.parent / "out", *options, status=2).err
    assert not (path.parent / "out").exists()
    return error


@pytest.mark.parametrize("batch", ["batch", 1])
@pytest.mark.parametrize("name", GRAPHS)
def test_agrees_with_onnx_runtime(name, batch, tmp_path):
    shape, build = GRAPHS[name]
    graph = Graph(shape, batch=batch)
    path = graph.save(tmp_path / "m.onnx", build(graph))
    x, run = graph.random(3, *shape, low=-4, high=4), runtime_of(path)
    expected = np.concatenate([run(sample[None])[0] for sample in x])
    assert_same(infer(*imported(path), x), [expected])


def test_the_model_file_reads_as_if_written_by_hand(tmp_path):
    graph = Graph((3, 16, 16))
    sections = read_ini(tmp_path / imported(graph.save(tmp_path / "m.onnx", resnet(graph)))[0])
    assert {"conv1", "layer1.0.conv1", "layer1.0.add", "avgpool", "fc"} < sections.keys()
    assert sections["layer1.0.add"].text("activation") == "relu"
    assert sections["avgpool"].text("flatten") == "true"
    assert [name for name, section in sections.items() if "input_layers" in section] == ["layer1.0.add"]


def test_spelt_out_idioms_become_keys(tmp_path):
    graph = Graph((3, 8, 8))
    sections = read_ini(tmp_path / imported(graph.save(tmp_path / "m.onnx", mobilenet(graph)))[0]).values()
    assert not {section.text("type") for section in sections} & {"weight", "concat", "reshape", "addition"}
    activations = [section.text("activation") for section in sections if "activation" in section]
    assert activations == [
        "hard_swish",
        "relu6",
        "relu",
        "hard_sigmoid",
        "hard_swish",
        "hard_swish",
        "softmax",
    ]


@needs_onnx_runtime
def test_several_inputs_and_outputs_keep_their_order(tmp_path):
    g = Graph((2,), (3,))
    hidden = g.Relu(g.Concat("x1", "x0", axis=1))
    path = g.save(tmp_path / "m.onnx", g.Tanh(hidden), hidden, g.Neg("x0"))
    inputs = g.random(2, 2), g.random(2, 3)
    assert_same(infer(*imported(path, "--verify"), *inputs), runtime_of(path)(*inputs))


@needs_onnx_runtime
def test_indices_become_an_embedding(tmp_path):
    g = Graph((5,), element=onnx.TensorProto.INT64)
    path = g.save(tmp_path / "m.onnx", g.ReduceMean(g.Gather(g.random(7, 3), "x0"), axes=[1], keepdims=0))
    assert "verified" in nntrainer("import", path, "-o", tmp_path / "out", "--verify").out


@needs_onnx_runtime
def test_a_change_of_strides_is_a_view(tmp_path):
    g = Graph((4, 3, 3))
    flat = g.Reshape(g.GlobalAveragePool("x0"), [-1])
    path = g.save(tmp_path / "m.onnx", g.Tanh(g.Gather(flat, [[[[0]], [[1]], [[2]], [[3]]]])))
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(model, path)
    assert "verified" in nntrainer("import", path, "-o", tmp_path / "out", "--verify").out


@needs_onnx_runtime
def test_old_opsets(tmp_path):
    g = Graph(IMAGE, opset=9, batch=2)
    x = g.Clip(g.Slice(g.Pad("x0", pads=[0, 0, 1, 0] * 2), starts=[1], ends=[6], axes=[2]), min=0.0, max=6.0)
    imported(g.save(tmp_path / "m.onnx", g.Softmax(g.Unsqueeze(g.Flatten(x), axes=[2]))), "--verify")


def test_infer_finds_the_imported_weights(tmp_path):
    graph = Graph((3, 16, 16))
    path, x = graph.save(tmp_path / "m.onnx", resnet(graph)), graph.random(2, 3, 16, 16)
    np.save(tmp_path / "x.npy", x)
    nntrainer("infer", imported(path)[0], tmp_path / "x.npy", "--output", tmp_path / "y.npy")
    assert_same([np.load(tmp_path / "y.npy")], runtime_of(path)(x))


def test_open_sizes_are_asked_for(tmp_path):
    graph = Graph((3, "height", "width"))
    path = graph.save(tmp_path / "m.onnx", resnet(graph))
    assert "3:?:?; give the open sizes with --input-shape" in get_rejection(path)
    assert "does not fit" in get_rejection(path, "--input-shape", "1:9:9")
    imported(path, "--input-shape", "3:9:12", VERIFY)


def test_all_that_is_unsupported_is_listed_at_once(tmp_path):
    g = Graph(IMAGE)
    dilated = g.MaxPool("x0", dilations=[2, 2], name="wide", **POOL)
    mirrored = g.Pad("x0", [0, 0, 1, 1] * 2, mode="reflect")
    others = g.LRN(g.Relu(g.Sign(g.Sign("x0", name="first"))), size=3)
    error = get_rejection(
        g.save(tmp_path / "m.onnx", dilated, mirrored, g.Mystery(others, domain="com.example"))
    )
    for line in ("MaxPool: dilations ('wide')", "mode = reflect", "Sign (2 nodes, the first 'first')", "LRN"):
        assert line in error
    assert "com.example.Mystery" in error and "Relu" not in error


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g: g.ReduceMean("x0", axes=[0]), "across the samples"),
        (lambda g: g.Reshape("x0", [1, -1]), "mixes the samples"),
        (lambda g: g.Erf("x0"), "outside a GELU"),
        (lambda g: g.conv("x0", 4, 2, 3), "but its input needs (2, 3, 3, 3)"),
        (lambda g: g.Conv("x0", np.full((1, 3, 1, 1), np.nan)), "NaN"),
        (lambda g: g.Add("x0", g.ConstantOfShape([10**6, 10**6])), "a constant of over"),
        (lambda g: g.Relu("nowhere"), "nowhere"),
    ],
)
def test_rejections(build, message, tmp_path):
    g = Graph(IMAGE)
    assert message in get_rejection(g.save(tmp_path / "m.onnx", build(g)))


@needs_onnx_runtime
def test_verify_catches_a_wrong_conversion(tmp_path, monkeypatch):
    g = Graph((4,))
    path = g.save(tmp_path / "m.onnx", g.Tanh("x0"))
    imported(path, "--verify")
    monkeypatch.setitem(rules.RULES, "Tanh", rules.RULES["Neg"])
    assert "differs from ONNX" in nntrainer("import", path, "-o", tmp_path / "bad", "--verify", status=1).err
    assert not (tmp_path / "bad").exists()


def test_external_data_is_read_only_from_the_models_directory(tmp_path):
    graph, directory = Graph((3, 16, 16)), tmp_path / "model"
    directory.mkdir()
    path = graph.save(
        directory / "m.onnx", resnet(graph), save_as_external_data=True, location="data", size_threshold=0
    )
    nntrainer("import", path, "-o", tmp_path / "good", VERIFY)
    (directory / "data").rename(tmp_path / "data")
    assert str(directory / "data") in get_rejection(path)
    (directory / "link").symlink_to(tmp_path / "data")
    model = onnx.load(path, load_external_data=False)
    for location in ("../data", str(tmp_path / "data"), "link"):
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        assert "not a valid ONNX model" in get_rejection(path)


def test_files_that_are_no_model(tmp_path):
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name in ("empty.onnx", "pointer.onnx"):
        assert "not a valid ONNX model" in get_rejection(tmp_path / name)
    assert "No such file" in get_rejection(tmp_path / "absent.onnx")
    assert "save_file" in get_rejection(tmp_path / "model.pth")


def test_nothing_is_replaced_unasked(tmp_path):
    g = Graph((4,))
    path = g.save(tmp_path / "m.onnx", g.Tanh("x0"))
    ini = tmp_path / imported(path)[0]
    ini.write_text("edited")
    assert "--force" in nntrainer("import", path, "-o", ini.parent, status=2).err
    assert ini.read_text() == "edited"
    imported(path, "--force")
    assert "tanh" in ini.read_text()


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert 'pip install ".[onnx]"' in get_rejection(tmp_path / "m.onnx")
