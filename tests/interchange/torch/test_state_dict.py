"""`import STATE.safetensors MODEL.ini`, against PyTorch's formulas written out in NumPy."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.interchange.support import Graph, assert_same, infer, runtime_of
from tests.support import nntrainer

random = Graph().random


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.fixture
def run(tmp_path):
    def run(words, state, *options, status=0, target="w.safetensors"):
        (tmp_path / "m.ini").write_text("\n".join(["[model]", *words.split()]))
        save_file(state, tmp_path / "state.safetensors")
        files = tmp_path / "state.safetensors", tmp_path / "m.ini"
        return nntrainer("import", *files, "-o", tmp_path / target, *options, status=status)

    run.outputs = lambda *inputs: infer(tmp_path / "m.ini", tmp_path / "w.safetensors", *inputs)
    return run


def test_image_layers(run, tmp_path):
    """ONNX holds these weights as PyTorch does."""
    state = {"Stem.0.weight": random(4, 2, 3, 3), "up.weight": random(4, 3, 2, 2), "up.bias": random(3)}
    norm = {f"bn.{name}": random(4, low=0.1) for name in ("weight", "bias", "running_mean", "running_var")}
    state |= norm | {"fc.weight": random(5, 48), "fc.bias": random(5), "bn.num_batches_tracked": np.array(7)}
    result = run(
        "[stem_0] type=conv2d filters=4 kernel_size=3 disable_bias=true input_shape=2:5:5 "
        "[bn] type=batch_normalization epsilon=1e-5 [up] type=conv2dtranspose filters=3 kernel_size=2 "
        "flatten=true [fc] type=fully_connected unit=5",
        {f"module.{name}": array for name, array in state.items()},
    )
    assert result.err == ""
    g, x = Graph((2, 5, 5)), random(3, 2, 5, 5)
    y = g.BatchNormalization(g.Conv("x0", state["Stem.0.weight"]), *norm.values())
    y = g.Flatten(g.ConvTranspose(y, state["up.weight"], state["up.bias"]))
    path = g.save(tmp_path / "m.onnx", g.Gemm(y, state["fc.weight"], state["fc.bias"], transB=1))
    assert_same(run.outputs(x), runtime_of(path)(x))


def cell_weights(gates, width, suffix):
    shapes = {
        "weight_ih": (3 * gates, width),
        "weight_hh": (3 * gates, 3),
        "bias_ih": (3 * gates,),
        "bias_hh": (3 * gates,),
    }
    return {f"rnn.{name}{suffix}": random(*shape) for name, shape in shapes.items()}


def sweep(kind, weights, x):
    weight_ih, weight_hh, bias_ih, bias_hh = weights.values()
    h = c = np.zeros((len(x), 3))
    states = []
    for row in x.swapaxes(0, 1):
        a, b = row @ weight_ih.T + bias_ih, h @ weight_hh.T + bias_hh
        if kind == "lstm":
            i, f, g, o = np.split(a + b, 4, axis=1)
            c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(c)
        elif kind == "gru":
            r, z, _ = np.split(sigmoid(a + b), 3, axis=1)
            h = (1 - z) * np.tanh(a[:, 6:] + r * b[:, 6:]) + z * h
        else:
            h = np.tanh(a + b)
        states.append(h)
    return np.stack(states, axis=1)


@pytest.mark.parametrize(
    ("kind", "gates", "more"), [("rnn", 1, ""), ("gru", 3, ""), ("lstm", 4, "integrate_bias=true")]
)
def test_two_stacked_recurrent_layers(run, kind, gates, more):
    first, second, x = cell_weights(gates, 2, "_l0"), cell_weights(gates, 3, "_l1"), random(2, 5, 2)
    keys = f"type={kind} unit=3 return_sequences=true {more}"
    run(f"[rnn] {keys} input_shape=5:2 [rnn_l1] {keys}", first | second)
    assert_same(run.outputs(x), [sweep(kind, second, sweep(kind, first, x))])


def test_bidirectional_lstm(run):
    forward, backward, x = cell_weights(4, 2, "_l0"), cell_weights(4, 2, "_l0_reverse"), random(2, 5, 2)
    run("[rnn] type=lstm unit=3 return_sequences=true bidirectional=true input_shape=5:2", forward | backward)
    halves = sweep("lstm", forward, x), sweep("lstm", backward, x[:, ::-1])[:, ::-1]
    assert_same(run.outputs(x), [np.concatenate(halves, axis=2)])


def test_embedding_attention_and_layer_norm(run):
    shapes = {"words.weight": (9, 4), "norm.weight": (4,), "norm.bias": (4,), "attn.in_proj_weight": (12, 4)}
    shapes |= {"attn.in_proj_bias": (12,), "attn.out_proj.weight": (4, 4), "attn.out_proj.bias": (4,)}
    state = {name: random(*shape).astype(np.float16) for name, shape in shapes.items()}
    run(
        "[words] type=embedding in_dim=9 out_dim=4 input_shape=3 [norm] type=layer_normalization axis=3 "
        "epsilon=1e-5 [attn] type=multi_head_attention num_heads=2 input_layers=norm,norm,norm",
        state,
    )
    table, gamma, beta, packed, bias, out, out_bias = (array.astype(float) for array in state.values())
    indices = np.array([[1, 8, 0], [3, 3, 5]])
    x = table[indices]
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gamma + beta
    q, k, v = (x @ packed.T + bias).reshape(2, 3, 3, 2, 2).transpose(2, 0, 3, 1, 4)
    scores = np.exp(q @ k.mT / np.sqrt(2))
    mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(2, 3, 4)
    assert_same(run.outputs(indices.astype(np.float32)), [mixed @ out.T + out_bias])


HEADS = "[a] type=fully_connected unit=3 input_shape=2 [b] type=fully_connected unit=2 [c] type=fully_connected unit=1"


def test_all_misfits_are_listed_and_skipping_is_asked_for(run, tmp_path):
    state = {
        "a.weight": random(3, 2),
        "a.bias": random(3),
        "b.weight": random(10, 3),
        "spare.bias": random(1),
    }
    error = run(HEADS, state, status=2).err
    for part in (
        "'b.weight' has shape (10, 3); expected (2, 3)",
        "no 'b.bias'",
        "no 'c.weight'",
        "Not used: spare.bias",
    ):
        assert part in error
    assert not (tmp_path / "w.safetensors").exists()
    result = run(HEADS, state, "--skip-weights", "[bc]", "--json").json
    assert set(result["unused"]) == {"b.weight", "spare.bias"} and len(result["fresh"]) == 4
    np.testing.assert_equal(load_file(tmp_path / "w.safetensors")["a:weight"], state["a.weight"].T)


def test_a_directory_gets_the_model_too_and_the_other_epsilon_is_pointed_out(run, tmp_path):
    result = run("[n] type=rms_normalization input_shape=2", {"n.weight": random(2)}, target="out")
    assert "epsilon = 1e-5" in result.err
    nntrainer("export", tmp_path / "out" / "model.ini", "-o", tmp_path / "again.bin")


def test_the_state_dict_is_never_replaced(run):
    assert "is an input" in run(HEADS, {}, "--force", status=2, target="state.safetensors").err
