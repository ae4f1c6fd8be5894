"""Transformers and other graphs as PyTorch's exporters write them, and the attention that is recognised in them."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

from nntrainer_cli import Model
from nntrainer_cli.config.ini import read_ini
from nntrainer_cli.config.model_file import layer_sections, read_sections
from nntrainer_cli.interchange.onnx.reading.walk import FOLDS, RULES
from tests.interchange.onnx.test_onnx_import import get_rejection, imported
from tests.interchange.support import VERIFY, Graph, assert_same, infer, runtime_of
from tests.oracles import download_or_skip
from tests.support import ROOT, nntrainer, write_ini

EXPORTED = Path(__file__).with_name("exported")
#: Of each model there: the most sections that its file may have, and layers that it must have.
MODELS = {
    "bert": (23, {"multi_head_attention": 2, "layer_normalization": 5, "permute": 0}),
    "roberta": (31, {"multi_head_attention": 2, "layer_normalization": 5, "permute": 0}),
    "vit": (20, {"multi_head_attention": 2, "layer_normalization": 5, "matmul": 0}),
    "encoder": (15, {"multi_head_attention": 1, "layer_normalization": 2, "permute": 0}),
    "joint": (3, {"multi_head_attention": 1}),
    "recurrent": (12, {"lstm": 2, "gru": 1, "permute": 0}),
    "decoder": (9, {"conv2dtranspose": 1, "upsample2d": 2}),
}
LOWEST = float(np.finfo(np.float32).min)
STEPS, WIDTH = 4, 6
LATER = np.triu(np.ones((STEPS, STEPS), np.float32), 1)


def types_of(ini):
    return Counter(section.text("type") for section in layer_sections(read_sections(Path(ini))))


def padded_batch(path, steps):
    """Three samples for each input. Texts have the lengths `steps`, 4 and 1."""
    random, inputs = np.random.default_rng(0), []
    for info in onnx.load(path).graph.input:
        shape = [3, *(dim.dim_value or steps for dim in info.type.tensor_type.shape.dim[1:])]
        if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            inputs.append(random.normal(size=shape).astype("f"))
            continue
        low, high = {"input_ids": (2, 20), "attention_mask": (1, 2), "token_type_ids": (0, 2)}[info.name]
        inside = np.arange(shape[1]) < np.array([[steps], [4], [1]])
        inputs.append(
            np.where(inside, random.integers(low, high, shape), "roberta" in path.name and low == 2)
        )
    return inputs


@pytest.mark.parametrize("exporter", ["script", "dynamo"])
@pytest.mark.parametrize("name", MODELS)
def test_both_exporters(name, exporter, tmp_path):
    path, (maximum, layers) = EXPORTED / f"{name}_{exporter}.onnx", MODELS[name]
    nntrainer("import", path, "-o", tmp_path, VERIFY, *["--input-shape", 7] * ("bert" in name))
    ini, inputs = tmp_path / "model.ini", padded_batch(path, 7)
    assert_same(infer(ini, tmp_path / "model.safetensors", *inputs), runtime_of(path)(*inputs), 1e-5)
    assert len(read_ini(ini)) <= maximum and {kind: types_of(ini)[kind] for kind in layers} == layers
    assert ("gelu" in ini.read_text()) == ("multi_head_attention" in layers)


def test_an_imported_transformer_trains_as_a_backbone(tmp_path):
    nntrainer("import", path := EXPORTED / "vit_dynamo.onnx", "-o", tmp_path / "vit")
    text = """
        [Model]
        loss = cross_softmax
        batch_size = 3
        [Optimizer]
        type = adam
        [vit]
        backbone = vit/model.ini
        weights = vit/model.safetensors
        freeze = *.layers.0.*
    """
    model = Model.load(write_ini(tmp_path, text), threads=1).compile()
    before = model.get_weights()
    model.train(padded_batch(path, 0)[0], np.array([0, 1, 0]))
    changed = {name for name, now in model.get_weights().items() if (now != before[name]).any()}
    assert "model.vit.layers.1.attention:query_fc_weight" in changed
    assert not any(".layers.0." in name for name in changed)


def heads(g, order=(0, 2, 1, 3), source="x0"):
    rows = g.Add(g.MatMul(source, g.random(WIDTH, WIDTH)), g.random(WIDTH))
    return g.Transpose(g.Reshape(rows, [0, STEPS, 2, 3]), perm=order)


def attention(g, mask=lambda scores: scores, q=None, axis=-1, order=(0, 2, 1, 3)):
    scores = g.Div(g.MatMul(q or heads(g), heads(g, (0, 2, 3, 1))), 1.5)
    mixed = g.MatMul(g.Softmax(mask(scores), axis=axis), heads(g))
    return g.MatMul(g.Reshape(g.Transpose(mixed, perm=order), [0, STEPS, WIDTH]), g.random(WIDTH, 5))


def keys(g):
    """1 for each key that is seen."""
    return g.Unsqueeze("x1", [1, 2])


def hiding(g, fill):
    return lambda scores: g.Where(g.Equal(keys(g), 0.0), fill, scores)


def interleaved(g):
    """Each head has every second column."""
    return g.Transpose(g.Reshape(g.MatMul("x0", g.random(WIDTH, WIDTH)), [0, STEPS, 3, 2]), perm=[0, 3, 1, 2])


#: The layer that it becomes, if any, and what builds it.
ATTENTIONS = {
    "added mask": (
        "multi_head_attention",
        lambda g: attention(g, lambda s: g.Add(s, g.Mul(g.Sub(1.0, keys(g)), LOWEST))),
    ),
    "filled mask": ("multi_head_attention", lambda g: attention(g, hiding(g, -1e9))),
    "causal": ("multi_head_attention", lambda g: attention(g, lambda s: g.Add(s, LATER * LOWEST))),
    "causal and padded": (
        "multi_head_attention",
        lambda g: attention(g, lambda s: hiding(g, LOWEST)(g.Where(g.Equal(LATER, 1.0), LOWEST, s))),
    ),
    "bias by position": (
        "multi_head_attention",
        lambda g: attention(g, lambda s: g.Add(s, g.random(2, STEPS, STEPS))),
    ),
    "a low bias is not causal": (
        "multi_head_attention",
        lambda g: attention(g, lambda s: g.Add(s, LATER * -3)),
    ),
    "interleaved heads": ("multi_head_attention", lambda g: attention(g, q=interleaved(g))),
    "heads joined otherwise": ("multi_head_attention", lambda g: attention(g, order=(0, 2, 3, 1))),
    "no plain projection": ("attention", lambda g: attention(g, q=g.Tanh(heads(g)))),
    "rows out of order": ("attention", lambda g: attention(g, q=g.Gather(heads(g), [1, 0, 3, 2], axis=2))),
    "a mild fill": (None, lambda g: attention(g, hiding(g, -2.0))),
    "scaled after the mask": (None, lambda g: attention(g, lambda s: g.Mul(g.Add(s, keys(g)), 2.0))),
    "softmax over queries": (None, lambda g: attention(g, axis=2)),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_recognised_only_where_it_gives_the_same(name, tmp_path):
    kind, build = ATTENTIONS[name]
    g = Graph((STEPS, WIDTH), (STEPS,))
    path = g.save(tmp_path / "m.onnx", build(g))
    inputs = g.random(3, STEPS, WIDTH, low=-2, high=2), np.array([[1, 1, 1, 0], [0, 1, 0, 1], [0] * 4], "f")
    ini, weights = imported(path, "--no-verify")
    assert [each for each in types_of(ini) if "attention" in each] == [kind] * bool(kind)
    read = inputs[: types_of(ini)["input"]]
    assert_same(infer(ini, weights, *read), runtime_of(path)(*inputs), 1e-5)


@pytest.mark.parametrize(("last", "repeats"), [("Tanh", True), ("Sigmoid", False)])
def test_blocks_are_written_once_if_they_are_alike(last, repeats, tmp_path):
    def block(x, number, activation):
        inner = getattr(g, activation)(g.Gemm(x, g.random(4, 4), name=f"/blocks.{number}/fc/Gemm"))
        scaled = g.Sub(g.random(4), inner, name=f"/blocks.{number}/Sub")
        return g.Add(scaled, x, name=f"/blocks.{number}/Add")

    g = Graph((4,))
    first = block("x0", 1, "Tanh")
    path = g.save(tmp_path / "m.onnx", g.Mul(block(block(first, 2, "Tanh"), 3, last), first))
    (ini, weights), x = imported(path, "--no-verify"), g.random(2, 4)
    assert ("blocks" in read_ini(Path(ini))) == repeats
    assert "blocks.3.fc" in [section.name for section in layer_sections(read_sections(Path(ini)))]
    assert_same(infer(ini, weights, x), runtime_of(path)(x))


def test_a_class_token_is_spread_over_the_batch_and_a_rejection_gives_its_reason(tmp_path):
    def with_tokens(change):
        g = Graph((3, 192))
        rows = g.Slice(g.Shape("x0"), [0], [1])
        tokens = g.Expand(g.random(1, 1, 192), g.Concat(rows, [1, 1], axis=0))
        return g.save(tmp_path / "m.onnx", g.Concat(change(g, tokens), "x0", axis=1))

    error = get_rejection(with_tokens(lambda g, tokens: g.CumSum(tokens, 0)))
    assert "Concat: it treats the samples of a batch differently" in error
    imported(with_tokens(lambda g, tokens: tokens), VERIFY)


def test_the_manual_lists_every_operator():
    page = (ROOT / "docs/guides/import-export.md").read_text()
    assert [name for name in RULES | FOLDS if f"`{name}`" not in page] == []


@pytest.mark.slow
def test_minilm_as_published(tmp_path):
    path = download_or_skip("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx") / "onnx/model.onnx"
    nntrainer("import", path, "-o", tmp_path, "--input-shape", 16, "--no-verify")
    ini, inputs = tmp_path / "model.ini", padded_batch(path, 16)
    assert_same(infer(ini, tmp_path / "model.safetensors", *inputs), runtime_of(path)(*inputs))
    assert len(read_ini(ini)) <= 22 and types_of(ini)["multi_head_attention"] == 6
