"""`import MODEL.tflite` and `backbone = MODEL.tflite`, held to LiteRT's interpreter."""

import importlib.util
import os
import re
import shutil

import numpy as np
import pytest
import tflite
from safetensors.numpy import load_file

from nntrainer_cli import Model
from nntrainer_cli.config.ini import read_ini
from nntrainer_cli.interchange.tflite import model as walk
from nntrainer_cli.interchange.tflite.own_layers import OWN_LAYER
from tests.interchange.onnx.test_onnx_import import get_rejection, imported
from tests.interchange.support import assert_same, infer, runtime_of
from tests.interchange.tflite.lite import (
    FUSED,
    SAME,
    VALID,
    Lite,
    channels_first,
    mobilenet,
    run_lite,
    schema,
    serialize,
)
from tests.support import ROOT, at_minimum, nntrainer, write_ini

IMAGE, SQUARE = (7, 6, 3), (8, 8, 3)
POOL = {"filterHeight": 3, "filterWidth": 2, "strideH": 2, "strideW": 2}
HEAD = "[head]\ntype = fully_connected\nunit = 2\n"
TRAINING = "[Model]\nloss = mse\nbatch_size = 4\n[Optimizer]\ntype = sgd\nlearning_rate = 0.01\n"


def resizes(t, kind, table):
    ways = {}, {"alignCorners": True}, {"halfPixelCenters": True}
    sizes = [14, 12], [4, 9]
    return [getattr(t, kind)(0, size, **{table: way}) for way in ways for size in sizes]


def transposed(t, size, padding):
    options = {"strideH": 2, "strideW": 2, "padding": padding}
    return t.TRANSPOSE_CONV([1, *size, 2], t.random(2, 3, 3, 3), 0, t.random(2), TransposeConv=options)


def excitation(t):
    gate = t.LOGISTIC(t.dense(t.MEAN(0, [1, 2], Reducer={}), 3, 3))
    return [t.MUL(0, gate, Mul={"fusedActivationFunction": FUSED.RELU})]


#: The shape of a sample, and what builds the outputs.
GRAPHS = {
    "mobilenet": (SQUARE, lambda t: [t.SOFTMAX(mobilenet(t), Softmax={"beta": 1.0})]),
    "convolutions": (
        IMAGE,
        lambda t: [
            t.conv(0, 3, 2, 3, 2, FUSED.RELU_N1_TO_1),
            t.conv(0, 3, 2, 2, padding=VALID, dilationHFactor=2),
            t.conv(t.depthwise(0, 6, depthMultiplier=2, dilationWFactor=2), 2, 6, 3),
        ],
    ),
    "transposed": (IMAGE, lambda t: [transposed(t, (14, 11), SAME), transposed(t, (15, 14), VALID)]),
    "pools": (
        IMAGE,
        lambda t: [
            t.MAX_POOL_2D(0, Pool2D=POOL),
            t.AVERAGE_POOL_2D(0, Pool2D=POOL),
            t.AVERAGE_POOL_2D(0, Pool2D=POOL | {"filterHeight": 7, "filterWidth": 6, "padding": VALID}),
        ],
    ),
    "bilinear": (IMAGE, lambda t: resizes(t, "RESIZE_BILINEAR", "ResizeBilinear")),
    "nearest": (IMAGE, lambda t: resizes(t, "RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")),
    "dense": (IMAGE, lambda t: [t.dense(0, 126, 4), t.dense(0, 3, 2, keepNumDims=True)]),
    "excitation": (IMAGE, excitation),
    "arithmetic": (
        IMAGE,
        lambda t: [
            t.DIV(t.SUB(t.random(6, 1), t.NEG(0)), t.random(3, low=1, high=2)),
            t.RSQRT(t.ADD(t.SQRT(t.SQUARE(0)), t.SQUARED_DIFFERENCE(0, [9.0]))),
            t.MINIMUM(t.MAXIMUM(0, t.random(3)), [0.5]),
            t.L2_NORMALIZATION(0),
        ],
    ),
    "activations": (
        IMAGE,
        lambda t: [
            *(
                getattr(t, kind)(0)
                for kind in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "TANH", "ELU")
            ),
            *(t.GELU(0, Gelu={"approximate": flag}) for flag in (False, True)),
            t.PRELU(t.LEAKY_RELU(0, LeakyRelu={"alpha": 0.3}), t.random(1, 1, 3)),
            t.SOFTMAX(0, Softmax={"beta": 0.5}),
            t.LOG_SOFTMAX(t.CAST(0)),
        ],
    ),
    "views": (
        IMAGE,
        lambda t: [
            t.RESHAPE(0, [1, -1, 2, 9]),
            t.TRANSPOSE(t.EXPAND_DIMS(t.RESHAPE(0, [1, 42, 3]), [2]), [0, 3, 1, 2]),
            t.SQUEEZE(t.SUM(0, [2], Reducer={"keepDims": True}), Squeeze={"squeezeDims": [2]}),
            t.REDUCE_MAX(0, [-1], Reducer={}),
        ],
    ),
    "cuts": (
        IMAGE,
        lambda t: [
            t.CONCATENATION(*t.SPLIT([2], 0, outputs=3, Split={"numSplits": 3}), Concatenation={"axis": -1}),
            t.SLICE(0, [0, 2, 1, 0], [1, 3, -1, 2]),
            t.STRIDED_SLICE(
                0, [0, 6, 1, 1], [1, 0, 0, 2], [1, -2, 1, 1], StridedSlice={"endMask": 4, "shrinkAxisMask": 8}
            ),
            t.PADV2(0, [[0, 0], [1, 0], [0, 2], [1, 1]], [0.5]),
        ],
    ),
    "functions": (IMAGE, lambda t: [t.SIN(0), t.COS(0), t.EXP(0), t.ABS(0)]),
    "conditions": (
        IMAGE,
        lambda t: [
            t.SELECT_V2(getattr(t, kind)(t.RELU6(0), [0.0, 6.0, 1.0]), 0, [0.5])
            for kind in ("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")
        ],
    ),
    "gather": (IMAGE, lambda t: [t.GATHER(0, [2, 0, 2], Gather={"axis": axis}) for axis in (1, -1)]),
    "products": (
        IMAGE,
        lambda t: [
            t.BATCH_MATMUL(0, 0, BatchMatMul={"adjX": True}),
            t.BATCH_MATMUL(0, t.random(2, 3), BatchMatMul={"adjY": True}),
        ],
    ),
    "sequence": ((5, 4), lambda t: [t.MEAN(t.dense(0, 4, 3, keepNumDims=True), [1], Reducer={})]),
}


def backbone(path, shape, more="", before=""):
    text = (
        f"{before or '[Model]'}\n[net]\nbackbone = {path.name}\ninput_shape = {':'.join(map(str, shape))}\n"
    )
    return write_ini(path.parent, text + more, "top.ini")


@pytest.fixture
def net(tmp_path):
    t = Lite(SQUARE)
    return t.save(tmp_path / "net.tflite", mobilenet(t))


@pytest.fixture
def samples():
    random = np.random.default_rng(0)
    return random.uniform(-1, 1, (4, *SQUARE)).astype("f"), random.normal(size=(4, 2)).astype("f")


@pytest.fixture
def conv4(shared, tmp_path):
    return shutil.copy(shared / "examples/conv4_60classes.tflite", tmp_path / "conv4.tflite")


@pytest.mark.parametrize("name", GRAPHS)
def test_agrees_with_litert(name, tmp_path):
    shape, build = GRAPHS[name]
    t = Lite(shape)
    path, x = t.save(tmp_path / "m.tflite", *build(t)), t.random(3, *shape, low=-4, high=4)
    expected = run_lite(path, x)
    assert_same(infer(*imported(path, "--verify"), channels_first(x)), [*map(channels_first, expected)])
    assert_same(infer(backbone(path, shape), None, x), expected)


def test_every_operator_has_a_case_and_is_in_the_manual():
    tried = {"QUANTIZE", "DEQUANTIZE"}  # by the tests of types
    for shape, build in GRAPHS.values():
        build(t := Lite(shape))
        tried.update(kind for kind, _ in t.operators)
    assert tried == walk.RULES.keys() - {OWN_LAYER}
    page = (ROOT / "docs/guides/tflite.md").read_text()
    assert [kind for kind in tried if f"`{kind}`" not in page] == []


@pytest.mark.parametrize(
    ("kind", "tolerance"), [("float16", 1e-5), ("weights", 0.02), ("int8", 0.04), ("uint8", 0.04)]
)
def test_types_of_weights(kind, tolerance, tmp_path):
    """LiteRT rounds each layer's values to 8 bits, and we do not. The tolerance is a share of the outputs' range."""
    t = Lite(SQUARE)
    path, x = t.save(tmp_path / "m.tflite", mobilenet(t), kind=kind), t.random(8, *SQUARE, low=-1, high=1)
    (expected,), result = run_lite(path, x), nntrainer("import", path, "-o", tmp_path, "--verify")
    assert ("codes stand for" in result.err) == ("int8" in kind)
    (ours,) = infer(tmp_path / "model.ini", tmp_path / "model.safetensors", channels_first(x))
    assert np.abs(ours.reshape(expected.shape) - expected).max() < tolerance * np.ptp(expected)
    Model.load(backbone(path, SQUARE))


@pytest.mark.filterwarnings("ignore:.*codes stand for")
def test_codes_are_decoded_by_filter_and_results_saturate(tmp_path):
    """A converter drops a relu6 where the range of the codes does its work."""
    t, codes, scales = Lite((1, 1, 1)), np.array([100, -100], np.int8), np.array([0.5, 0.01], "f")
    y = t.conv(coded := t.QUANTIZE(0), 1, 2, 1)
    _, filters, bias = t.operators[-1][1].inputs
    t.data |= {filters: (codes * scales).reshape(2, 1, 1, 1), bias: np.array([1.0, 0.5], "f")}
    for number, *grid in (
        (coded, "int8", 1 / 16, 0),
        (filters, "int8", scales, 0),
        (bias, "int32", scales / 16, 0),
        (y, "int8", 6 / 255, -128),
    ):
        t.grid(number, *grid)
    path, x = t.save(tmp_path / "m.tflite", t.DEQUANTIZE(y)), np.array([-20, -2, 1 / 16, 1], "f")
    (ours,) = infer(*imported(path, "--verify"), x.reshape(4, 1, 1, 1))
    assert_same([ours], [np.array([[0, 6], [0, 2.5], [4.125, 0.4375], [6, 0]])])


def build_hybrid(t, kind, dtype, zero_point, scale_count):
    """Return the output of an operator with a float32 input and 8-bit weights."""
    y = t.dense(0, 3, 2, keepNumDims=True) if kind == "dense" else t.conv(0, 3, 2, 1)
    t.grid(t.operators[0][1].inputs[1], "int8", [0.01, 0.02][:scale_count], 0)
    weight = t.tensors[t.operators[0][1].inputs[1]]
    weight.type = getattr(schema.TensorType, dtype.upper())
    weight.quantization.zeroPoint[:] = zero_point
    return y


@pytest.mark.filterwarnings("ignore:.*codes stand for")
@pytest.mark.parametrize(
    "case",
    [("dense", "uint8", 0, 1), ("dense", "uint8", 0, 2), ("conv", "uint8", 128, 1), ("conv", "int8", 20, 2)],
)
def test_hybrid_weights_are_signed_and_have_no_zero_point(case, tmp_path):
    t = Lite(IMAGE)
    path, x = t.save(tmp_path / "m.tflite", build_hybrid(t, *case)), t.random(3, *IMAGE)
    (expected,) = run_lite(path, x)
    assert_same(infer(*imported(path, "--verify"), channels_first(x)), [channels_first(expected)], 0.01)
    assert_same(infer(backbone(path, IMAGE), None, x), [expected], 0.01)


@pytest.mark.parametrize(
    ("case", "message"),
    [(("dense", "uint8", 128, 1), "zero point is not 0"), (("conv", "uint8", 0, 2), "LiteRT has no kernel")],
)
def test_hybrid_weights_that_litert_cannot_run_are_rejected(case, message, tmp_path):
    t = Lite(IMAGE)
    (tmp_path / "m.tflite").write_bytes(t.content(build_hybrid(t, *case)))
    assert message in get_rejection(tmp_path / "m.tflite")


def test_new_schema_fields_are_rejected_by_name(tmp_path):
    t = Lite((4,))
    outputs = t.dense(0, 4, 2), t.dense(0, 4, 2, quantSpec=[1, 2]), t.dense(0, 4, 2)
    external, packed = (t.operators[index][1].inputs[1] for index in (0, 2))
    del t.data[external]
    t.tensors[external].externalBuffer, t.tensors[packed].type = 1, schema.TensorType.INT2
    (tmp_path / "m.tflite").write_bytes(t.content(*outputs))
    error = get_rejection(tmp_path / "m.tflite")
    assert "external_buffer" in error and "quant_spec" in error and "the type int2" in error


def test_the_schema_has_no_field_that_was_not_audited():
    """A field that LiteRT adds must be applied, rejected, or known to have no effect."""
    source = "".join(path.read_text() for path in (ROOT / "nntrainer_cli/interchange/tflite").glob("*.py"))
    tables = {"Model", "SubGraph", "Tensor", "Buffer", "Operator", "OperatorCode", "QuantizationParameters"}
    tables |= set(re.findall(r'"(\w+Options)"', source)) - {"BuiltinOptions"}
    new_fields = {
        f"{table}.{field}"
        for table in tables
        for field in vars(getattr(schema, f"{table}T")())
        if not hasattr(getattr(tflite, table), field[0].upper() + field[1:])
    }
    assert new_fields == {
        *("Model.externalBufferGroups", "Model.externalBuffers", "Tensor.externalBuffer"),
        "FullyConnectedOptions.quantSpec",
    }


def test_shapes_in_options_count_and_the_deprecated_opcode_is_optional(tmp_path):
    t, path = Lite((1, 6)), tmp_path / "m.tflite"
    outputs = (
        t.TANH(t.RESHAPE(0, Reshape={"newShape": [1, -1, 2]})),
        t.SQUEEZE(0, Squeeze={"squeezeDims": [-2]}),
    )
    model = schema.ModelT.InitFromPackedBuf(t.content(*outputs), 0)  # which states no output's shape
    for code in model.operatorCodes:
        code.deprecatedBuiltinCode = 0
    path.write_bytes(serialize(model, b"TFL3"))
    x = t.random(3, 1, 6)
    assert_same(infer(*imported(path, "--verify"), x), run_lite(path, x))


def test_a_missing_litert_is_reported_in_one_line(net, tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: name != "ai_edge_litert" and find_spec(name)
    )
    for options, status in ((["--verify"], 2), ([], 0)):
        (line,) = nntrainer("import", net, "-o", tmp_path / "out", *options, status=status).err.splitlines()
        assert "ai_edge_litert is not installed" in line and 'pip install ".[tflite]"' in line


def test_the_model_file_reads_as_if_written_by_hand(net):
    sections = read_ini(net.parent / imported(net)[0])
    assert sections["x0"].text("input_shape") == "3:8:8" and sections["stem"].text("activation") == "relu6"
    assert [section.text("type") for section in sections.values()][2:] == [
        *["conv2d"] * 4,
        *("addition", "conv2d", "pooling2d", "fully_connected"),
    ]


def test_nntrainers_own_backbone(conv4):
    x = np.random.default_rng(0).random((3, 32, 32, 3), "f")
    assert_same(infer(backbone(conv4, (32, 32, 3)), None, x), expected := run_lite(conv4, x))
    assert_same(infer(*imported(conv4, "--verify"), channels_first(x)), expected)


def test_a_backbone_is_one_layer_with_the_usual_keys(net, samples):
    x, (y,) = samples[0], run_lite(net, samples[0])
    assert_same(infer(backbone(net, SQUARE, "activation = tanh"), None, x), [np.tanh(y)])
    text = "[Model]\n[in]\ntype = input\ninput_shape = 8:8:3\n[net]\ntype = backbone_tflite\nmodel_path = net.tflite"
    assert_same(infer(write_ini(net.parent, text), None, x), [y])


def test_several_inputs_keep_their_order(tmp_path):
    t = Lite((2,), (2,))
    path, a, b = t.save(tmp_path / "m.tflite", t.SUB(1, 0)), t.random(3, 2), t.random(3, 2)
    assert_same(infer(*imported(path, "--verify"), a, b), [b - a])
    inputs = "".join(f"[{name}]\ntype = input\ninput_shape = 2\n" for name in "ab")
    ini = write_ini(
        tmp_path, f"[Model]\ninput_layers = a, b\n{inputs}[net]\nbackbone = m.tflite\ninput_layers = b, a"
    )
    assert_same(infer(ini, None, a, b), [a - b])


@pytest.mark.parametrize("suffix", ["bin", "safetensors"])
def test_a_head_trains_on_a_frozen_backbone(suffix, net, samples, tmp_path):
    ini, path = backbone(net, SQUARE, HEAD, TRAINING), tmp_path / f"trained.{suffix}"
    model = Model.load(ini, threads=1).compile()
    before = model.get_weights()
    model.train(*samples)
    after = model.get_weights()
    assert [name for name in before if (before[name] != after[name]).any()] == ["head:weight", "head:bias"]
    model.save(path)
    assert_same(
        infer(ini, path, samples[0]),
        [run_lite(net, samples[0])[0] @ after["head:weight"] + after["head:bias"]],
    )


def test_a_bin_file_has_nothing_of_the_backbone(net, samples, tmp_path):
    """As NNTrainer writes and reads it."""
    ini, values = backbone(net, SQUARE, HEAD, TRAINING), np.arange(8, dtype="f")
    values.tofile(tmp_path / "head.bin")
    expected = run_lite(net, samples[0])[0] @ values[:6].reshape(3, 2) + values[6:]
    assert_same(infer(ini, tmp_path / "head.bin", samples[0]), [expected])
    nntrainer("export", ini, "--weights", tmp_path / "head.bin", "-o", tmp_path / "again.bin")
    assert (tmp_path / "again.bin").read_bytes().startswith(values.tobytes())


def test_a_model_with_a_backbone_exports(net, samples, tmp_path):
    ini, weights = backbone(net, SQUARE, HEAD, TRAINING), tmp_path / "w.bin"
    Model.load(ini, threads=1).compile().save(weights)
    for name in ("whole.onnx", "whole.ini", "whole.safetensors"):
        nntrainer("export", ini, "--weights", weights, "-o", tmp_path / name)
    expected = infer(ini, weights, samples[0])
    net.unlink()
    assert_same(runtime_of(tmp_path / "whole.onnx")(samples[0]), expected)
    assert_same(infer(tmp_path / "whole.ini", tmp_path / "whole.safetensors", samples[0]), expected)


def test_an_imported_model_is_fine_tuned(net, samples, tmp_path):
    np.savez(tmp_path / "data.npz", x=np.tile(channels_first(samples[0]), (5, 1, 1, 1)), y=np.arange(20) % 2)
    nntrainer("init", tmp_path / "data.npz", "--from", net, "-o", run := tmp_path / "run")
    keys = "--set", "pretrained.unfreeze=stem", "--set", "model.cache_features=false"
    nntrainer("train", run / "model.ini", "--epochs", 3, "--threads", 1, *keys)
    before, after = load_file(run / "pretrained/model.safetensors"), load_file(run / "last.safetensors")
    changed = {name for name in before.keys() & after.keys() if (before[name] != after[name]).any()}
    assert changed == {"stem:filter", "stem:bias"}


def test_init_leaves_out_a_head_that_is_a_convolution(samples, tmp_path):
    t = Lite(SQUARE)
    pooled = t.MEAN(t.conv(0, 3, 4, 3), [1, 2], Reducer={"keepDims": True}, name="net/pool/Mean")
    y = t.SOFTMAX(t.RESHAPE(t.conv(pooled, 4, 5, 1), [1, 5]), Softmax={"beta": 1.0})
    np.savez(tmp_path / "data.npz", x=np.tile(channels_first(samples[0]), (5, 1, 1, 1)), y=np.arange(20) % 2)
    nntrainer(
        "init", tmp_path / "data.npz", "--from", t.save(tmp_path / "m.tflite", y), "-o", tmp_path / "run"
    )
    assert read_ini(tmp_path / "run/model.ini")["pretrained"].text("output_layer") == "pool"


@pytest.mark.slow
def test_a_backbone_keeps_to_its_budget(conv4, tmp_path):
    np.random.default_rng(0).random((16, 32 * 32 * 3 + 2), "f").tofile(tmp_path / "train.dat")
    data = "[train_set]\ntype = file\npath = train.dat\n"
    at_minimum("train", backbone(conv4, (32, 32, 3), HEAD + data, TRAINING), "--threads", 1)


@pytest.mark.parametrize(
    ("shape", "more", "message"),
    [
        ((3, 8, 8), "", "the model takes 8:8:3, with the channels of an image last"),
        (SQUARE, "unit = 3", "unit"),
        (SQUARE, "[net/stem]\ntype = sin", "as another layer is"),
    ],
)
def test_mistakes_in_a_backbone_section(shape, more, message, net):
    assert message in nntrainer("check", backbone(net, shape, more), status=2).err


def test_a_backbone_cannot_be_unfrozen(net):
    assert "has no effect" in nntrainer("check", backbone(net, SQUARE, "trainable = true")).err
    ini = backbone(net, SQUARE, before="[Model]\nunfreeze = net")
    assert "'nntrainer import' it" in nntrainer("check", ini, status=2).err


def test_all_that_is_unsupported_is_listed_at_once(tmp_path):
    t, path = Lite(IMAGE), tmp_path / "m.tflite"
    chain = t.CUSTOM(t.RELU(t.CEIL(t.CEIL(0, name="first"))))
    path.write_bytes(t.content(chain, t.conv(0, 3, 2, 1, fused=FUSED.SIGN_BIT, name="signs")))
    for error in (get_rejection(path), nntrainer("check", backbone(path, IMAGE), status=2).err):
        assert "CEIL (2 nodes, the first 'first')" in error and "the custom operator Mystery" in error
        assert "CONV_2D: the fused activation SIGN_BIT ('signs')" in error and "RELU" not in error


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: setattr(t.tensors[0], "shapeSignature", [-1, -1, -1, 3]), "one sample of a fixed size"),
        (lambda t: setattr(t.tensors[0], "shape", [1, 2**30, 2**30, 3]), "has the shape"),
        (lambda t: setattr(t.tensors[0], "type", schema.TensorType.STRING), "the type string"),
        (lambda t: setattr(t.tensors[1], "shape", [4, 3, 3, 300]), "has 432 bytes"),
        (lambda t: t.data[1].fill(np.nan), "holds a NaN"),
        (lambda t: t.operators.reverse(), "nothing before it gives its input"),
    ],
)
def test_rejections(spoil, message, tmp_path):
    t = Lite(SQUARE)
    y = mobilenet(t)
    spoil(t)
    (tmp_path / "m.tflite").write_bytes(t.content(y))
    assert message in get_rejection(tmp_path / "m.tflite")


def test_a_small_file_of_too_many_weights_is_rejected_before_they_are_read(tmp_path):
    t, x = Lite((1 << 20,)), 0
    constant = t.DEQUANTIZE(t.fill(t.tensor("half"), np.ones(1 << 20, np.float16)))
    for _ in range(1100):
        x = t.ADD(x, constant)
    (tmp_path / "m.tflite").write_bytes(t.content(x))
    assert "the limit is 4 GiB" in get_rejection(tmp_path / "m.tflite")


def test_files_that_are_no_model(net):
    content = net.read_bytes()
    for spoilt, message in (
        (b"", "lacks the mark"),
        (b"version https://git-lfs.github.com/spec/v1\n", "lacks the mark"),
        (content[: len(content) // 2], "corrupt or cut short"),
    ):
        net.write_bytes(spoilt)
        assert message in get_rejection(net)
    os.truncate(net, 3 << 30)
    assert "the limit is 2 GiB" in get_rejection(net)
    assert "No such file" in get_rejection(net.with_name("absent.tflite"))


def test_corrupt_files_give_a_model_or_a_rejection(tmp_path):
    random, statuses, path = np.random.default_rng(0), [], tmp_path / "m.tflite"
    for kind in ("float16", "int8"):
        t = Lite(SQUARE)
        whole = np.frombuffer(t.save(path, mobilenet(t), kind=kind).read_bytes(), np.uint8)
        for _ in range(60):
            content = whole.copy()
            content[random.integers(8, len(content), size=3)] = random.choice([0, 1, 2, 127, 128, 255], 3)
            content.tofile(path)
            statuses.append(
                nntrainer("import", path, "-o", tmp_path, "--force", "--no-verify", status=None).status
            )
    assert set(statuses) == {0, 2}


def test_verify_catches_a_wrong_conversion(net, tmp_path, monkeypatch):
    monkeypatch.setitem(walk.RULES, "HARD_SWISH", walk.RULES["NEG"])
    assert "differs from LiteRT" in nntrainer("import", net, "-o", tmp_path / "bad", status=1).err
    assert not (tmp_path / "bad").exists()


def test_a_missing_extra_is_named(net, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert 'pip install ".[tflite]"' in get_rejection(net)
