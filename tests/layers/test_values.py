"""Values worked out independently, above all where NNTrainer's are wrong.

NNTrainer's wrong derivatives need no test here: test_gradients.py holds every gradient to its forward.
"""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nntrainer_cli.errors import NNTrainerWarning
from nntrainer_cli.model import Model
from tests.layers.cases import Case, section
from tests.support import Probe, write_ini


def run(case, batch_size=3, more="", **options):
    probe = case.probe(batch_size, more, **options)
    probe.run()
    return probe


def close(found, expected):
    assert found.shape == np.shape(expected)
    assert_allclose(found, expected, rtol=2e-5, atol=2e-5)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def load(directory, *layers, model="", optimizer="type=sgd learning_rate=0.1"):
    text = section("model", model) + (section("optimizer", optimizer) if optimizer else "")
    return Model.load(
        write_ini(directory, text + "".join(section(f"l{i}", keys) for i, keys in enumerate(layers)))
    )


ACTIVATION_FORMULAS = {
    "relu6": lambda x: np.minimum(np.maximum(x, 0), 6),
    "leaky_relu": lambda x: np.where(x >= 0, x, 0.01 * x),
    "hard_sigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "swish": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "tanh_gelu": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "sigmoid_gelu": lambda x: x * sigmoid(1.702 * x),
    "softplus": lambda x: np.log(1 + np.exp(x)),
    "elu": lambda x: np.where(x >= 0, x, np.exp(x) - 1),
    "selu": lambda x: 1.05070098 * np.where(x > 0, x, 1.67326324 * (np.exp(x) - 1)),
    "mish": lambda x: x * np.tanh(np.log(1 + np.exp(x))),
}
SAMPLE = {"axis": (1, 2, 3), "keepdims": True}


def standardized(x):
    centred = x - x.mean(**SAMPLE)
    return centred / (np.sqrt((centred**2).sum(**SAMPLE)) / x[0].size)


FORMULAS = {
    **{Case("activation", f"activation={name}", "1:3:9!"): f for name, f in ACTIVATION_FORMULAS.items()},
    **{Case(name, "", "1:3:4+"): getattr(np, name) for name in ("sqrt", "sin", "cos", "tan", "negative")},
    **{
        Case(name, "", "2:3:4 2:1:1+"): getattr(np, name)
        for name in ("add", "subtract", "multiply", "divide")
    },
    Case("addition", "", "2:3:4 2:1:4 1:3:1"): lambda a, b, c: a + b + c,
    Case("matmul", "", "2:3:4 2:4:5"): lambda a, b: np.einsum("nchk,nckw->nchw", a, b),
    Case("reduce_mean"): lambda x: x.mean(**SAMPLE),
    Case("cast", "tensor_dtype=FP16"): lambda x: x.astype(np.float16),
    Case("input", "normalization=true"): lambda x: (x - x.min()) / np.ptp(x),
    Case("input", "standardization=true"): standardized,
    Case("preprocess_l2norm", "", "1:1:5"): lambda x: x / (np.sqrt((x**2).sum(**SAMPLE)) + 0.001),
    Case("flatten", "end_dimension=2"): lambda x: x.reshape(3, 1, 6, 4),
    Case("reshape", "target_shape=1:-1"): lambda x: x.reshape(3, 1, 1, 24),
    Case("permute", "direction=2,3,1"): lambda x: np.moveaxis(x, 1, 3),
    Case("concat", "", "1:1:4 1:1:4"): lambda a, b: np.concatenate([a, b], 1),
    Case("slice", "axis=3 start_index=2 end_index=4"): lambda x: x[..., 1:3],
    Case("gather", "axis=2", "2:3:4 2:5:4<3"): lambda x, i: np.take_along_axis(x, i.astype(int), 2),
    Case("gather", "axis=1", "2:3:4 5:1:1<2"): lambda x, i: np.take_along_axis(x, i.astype(int), 1),
    Case("channel_shuffle", "split_number=2", "6:1:2"): lambda x: x[:, [0, 3, 1, 4, 2, 5]],
    Case("attention", "causal_mask=true", "1:3:4 1:5:4"): lambda q, v: (
        softmax(q @ v.mT + np.where(np.tri(3, 5), 0, -np.inf)) @ v
    ),
}


@pytest.mark.parametrize("case", FORMULAS, ids=str)
def test_formula(case, engine):
    probe = run(case, engine=engine, differentiate=None)
    close(probe.outputs[0], FORMULAS[case](*(x.astype(np.float64) for x in probe.inputs)))


@pytest.mark.parametrize("keys", ["normalization=true", "standardization=true"])
def test_a_constant_input_scales_to_zeros(keys):
    probe = Case("input", keys).probe(2, differentiate=None)
    probe.inputs[0][...] = 7
    probe.run()
    assert not probe.outputs[0].any()


def test_a_weight_is_repeated_over_the_batch(engine):
    probe = run(Case("weight", "dim=2:1:3 weight_name=w", ""), engine=engine)
    close(probe.outputs[-1], np.repeat(probe.weight("layer:w"), 3, axis=0))
    close(probe.weight_gradient("layer:w"), probe.output_gradients[-1].sum(0, keepdims=True))


def test_a_constant_weight_gets_no_gradient():
    assert (
        run(Case("weight", "dim=3 constant=true trainable=true", "")).weight_gradient("layer:weight") is None
    )


def test_lora_trains_only_its_own_weights_on_any_shape(tmp_path):
    model = load(tmp_path, "type=fully_connected input_shape=2:3:4 unit=5 lora_rank=2", model="loss=mse")
    before = model.get_weights()
    model.train(np.ones((3, 2, 3, 4)), np.ones((3, 2, 3, 5)))
    moved = {name for name, values in model.get_weights().items() if (values != before[name]).any()}
    assert moved == {"l0:loraA", "l0:loraB"}


def test_embedding_truncates_on_request_and_reads_one_row():
    with pytest.warns(NNTrainerWarning, match="only the first row"):
        probe = Case("embedding", "in_dim=3 out_dim=2 truncate=true", "1:2:3<3").probe(1)
    probe.inputs[0][...] = [[2.9, -0.5, 2], [1, 1, 1]]
    probe.run()
    close(probe.outputs[0][0, 0], probe.weight("layer:Embedding")[[2, 0, 2]])


def test_a_window_may_fit_only_with_its_padding(engine):
    probe = run(Case("conv2d", "filters=1 kernel_size=3 padding=same", "1:1:1"), engine=engine)
    close(
        probe.outputs[0],
        probe.inputs[0] * probe.weight("layer:filter")[0, 0, 1, 1] + probe.weight("layer:bias"),
    )


def test_grouped_convolution(engine):
    probe = run(Case("conv2d", "filters=6 kernel_size=1 groups=2 disable_bias=true", "4:3:3"), engine=engine)
    x, w = probe.inputs[0].reshape(3, 2, 2, 3, 3), probe.weight("layer:filter").reshape(2, 3, 2)
    close(probe.outputs[0], np.einsum("ngchw,gfc->ngfhw", x, w).reshape(3, 6, 3, 3))


def test_conv1d_honours_weight_keys_and_keeps_nntrainers_stored_bias(tmp_path):
    layer = "type=conv1d input_shape=1:1:2 filters=1 kernel_size=2 weight_initializer=ones disable_bias=true"
    model = load(tmp_path, layer, model="loss=mse")
    assert model.infer(np.array([[1.0, 2.0]])).item() == 3
    model.train(np.ones((1, 2)), np.zeros((1, 1)))
    assert model.get_weights()["l0:bias"] == 0
    np.array([1, 1, 0.5], "<f4").tofile(tmp_path / "theirs.bin")
    assert model.load_weights(tmp_path / "theirs.bin").infer(np.array([[1.0, 2.0]])).item() == 3.5


def test_transposed_convolution_of_a_batch_larger_than_its_oblong_kernel(engine):
    keys = "filters=3 kernel_size=2,3 stride=2,1 dilation=1,2 padding=1,0,0,2"
    probe = run(Case("conv2dtranspose", keys, "2:4:5"), engine=engine)
    x, w, full = probe.inputs[0], probe.weight("layer:filter"), np.zeros((3, 3, 8, 9))
    for i, j, r, s in np.ndindex(4, 5, 2, 3):
        full[:, :, 2 * i + r, j + 2 * s] += x[:, :, i, j] @ w[:, :, r, s].T
    close(probe.outputs[0], full[:, :, 1:, :-2] + probe.weight("layer:bias")[:, None, None])


@pytest.mark.parametrize(("size", "expected"), [(4, 8), (5, 9)])
def test_transposed_same_padding_is_the_ordinary_convolutions(size, expected):
    case = Case("conv2dtranspose", "filters=1 kernel_size=3 stride=2 padding=same", f"1:{size}:{size}")
    assert run(case).outputs[0].shape[2:] == (expected, expected)


def test_average_pooling_spreads_its_gradient_over_real_cells(engine):
    probe = Case("pooling2d", "pooling=average pool_size=2 padding=same", "1:2:2").probe(1, engine=engine)
    probe.output_gradients[0][...] = 4
    probe.run()
    close(probe.input_gradient(0)[0, 0], [[1, 3], [3, 9]])


@pytest.mark.parametrize("layer", ["batch_normalization", "layer_normalization axis=3"])
def test_gamma_learns_with_nothing_trainable_upstream(tmp_path, layer):
    model = load(tmp_path, "type=input input_shape=3", f"type={layer}", model="loss=mse batch_size=4")
    model.train(np.arange(12.0).reshape(4, 3) ** 2, np.zeros((4, 3)))
    assert (model.get_weights()["l1:gamma"] < 1).all()


def test_dropout_has_a_mask_for_each_sample_and_input(engine):
    probe = run(Case("dropout", "dropout_rate=0.5", "1:1:64+ 1:1:64+", outputs=2), engine=engine)
    assert len({(sample == 0).tobytes() for y in probe.outputs for sample in y}) == 6


@pytest.mark.parametrize(("rate", "training"), [(0, True), (0.5, False)])
def test_zoneout_at_rate_zero_or_in_inference_is_a_plain_cell(rate, training, engine):
    keys = f"unit=3 max_timestep=1 timestep=0 hidden_state_zoneout_rate={rate} cell_state_zoneout_rate={rate}"
    inputs = "1:1:4 1:1:3 1:1:3"
    zoneout = run(Case("zoneout_lstmcell", keys, inputs, outputs=2), engine=engine, training=training)
    plain = run(Case("lstmcell", "unit=3", inputs, outputs=2), engine=engine)
    assert_array_equal(zoneout.outputs, plain.outputs)


@pytest.mark.parametrize("heads", [1, 2])
def test_attention_dropout_acts_in_training_only(heads, engine):
    def output(rate, training):
        case = Case("multi_head_attention", f"num_heads={heads} dropout_rate={rate}", "1:3:4 1:5:4 1:5:4")
        return run(case, engine=engine, training=training).outputs[0]

    close(output(0.5, False), output(0, True))
    assert not np.allclose(output(0.5, True), output(0, True))


def test_attention_weights_from_before_dropout_are_averaged(engine):
    keys = "num_heads=2 dropout_rate=0.5 return_attention_weight=before average_attention_weight="
    mean, each = (
        run(Case("multi_head_attention", keys + flag, "1:3:4 1:5:4 1:5:4", outputs=2), engine=engine).outputs[
            1
        ]
        for flag in ("true", "false")
    )
    close(mean, each.mean(1, keepdims=True))
    close(each.sum(3), np.ones((3, 2, 3)))


def test_mol_attention_reads_its_length_as_a_number(engine):
    probe = Case("mol_attention", "unit=3 mol_k=2", "1:1:3 1:5:3 1:1:2 1:1:1<5").probe(1, engine=engine)
    probe.inputs[3][...] = 2
    probe.run()
    assert probe.input_gradient(1)[0, 0].any(axis=1).tolist() == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("direction", "steps"),
    [
        ("horizontal", {(1, 1), (1, -1)}),
        ("vertical", {(1, 1), (-1, 1)}),
        ("horizontal_and_vertical", {(1, 1), (1, -1), (-1, 1), (-1, -1)}),
    ],
)
def test_flip(direction, steps):
    probe = run(Case("preprocess_flip", f"flip_direction={direction}"), 40)
    seen = [
        (rows, columns)
        for x, y in zip(probe.inputs[0], probe.outputs[0], strict=True)
        for rows, columns in itertools.product((1, -1), repeat=2)
        if np.array_equal(x[:, ::rows, ::columns], y)
    ]
    assert (len(seen), set(seen)) == (40, steps)


@pytest.mark.parametrize(("fraction", "reach"), [(-0.25, (1, 2)), (1.25, (5, 10))])
def test_translate_shifts_and_reflects(fraction, reach):
    probe = run(Case("preprocess_translate", f"random_translate={fraction}", "2:4:8"), 20)
    rows, columns = reach
    for x, y in zip(probe.inputs[0], probe.outputs[0], strict=True):
        padded = np.pad(x, [(0, 0), (rows, rows), (columns, columns)], "symmetric")
        windows = np.lib.stride_tricks.sliding_window_view(padded, x.shape)
        assert (windows == y).all(axis=(3, 4, 5)).any()
    assert np.sum((probe.inputs[0] != probe.outputs[0]).any(axis=(1, 2, 3))) > 10


@pytest.mark.parametrize(
    "case", [Case("preprocess_flip"), Case("preprocess_translate", "random_translate=0.5")], ids=str
)
def test_augmentation_is_off_in_inference(case):
    probe = run(case, training=False)
    assert_array_equal(probe.outputs[0], probe.inputs[0])


@pytest.mark.parametrize("trainable", ["true", "false"])
def test_centroids_are_class_means_and_an_unseen_class_loses(tmp_path, trainable):
    layer = f"type=centroid_knn input_shape=2 num_class=3 trainable={trainable}"
    model = load(tmp_path, layer, model="batch_size=2", optimizer="")
    model.train(np.array([[0.0, 0], [2, 0], [1, 3], [5, 5], [7, 5]]), np.eye(3)[[0, 0, 0, 2, 2]], epochs=2)
    close(model.get_weights()["l0:map"], [[1, 1], [0, 0], [6, 5]])
    assert model.get_weights()["l0:num_samples"].tolist() == [6, 0, 4]
    close(model.infer(np.array([[4.0, 5]]))[0, 0, 0], [-5, np.finfo(np.float32).min, -2])


@pytest.mark.parametrize(
    "case",
    [
        Case("fully_connected", "unit=2", "1:3:4"),
        Case("activation", "activation=softmax", "1:3:4"),
        Case("mse", "", "1:3:4"),
    ],
    ids=str,
)
def test_distribute_changes_nothing_for_a_layer_that_works_on_rows(case, engine):
    whole, by_rows = (case.probe(3, more, engine=engine) for more in ("", "distribute=true"))
    assert by_rows.run() == pytest.approx(whole.run(), rel=1e-5)
    close(by_rows.input_gradient(0), whole.input_gradient(0))
    for name in whole.graph.weights:
        close(by_rows.weight_gradient(name), whole.weight_gradient(name))


def test_a_cast_to_half_passes_its_gradient_on():
    probe = run(Case("cast", "tensor_dtype=FP16"))
    assert_array_equal(probe.input_gradient(0), probe.output_gradients[0])


def test_constant_derivative(engine):
    probe = Probe(Case("constant_derivative").model(), 3, engine)
    assert probe.run() == 1
    close(probe.input_gradient(0), np.ones((3, 2, 3, 4)))
