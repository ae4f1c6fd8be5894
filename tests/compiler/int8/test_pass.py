"""The int8 pass, against the float32 simulation of the same model."""

import numpy as np
import pytest

from nntrainer_cli import Model
from nntrainer_cli.compiler.int8 import find_float_layers
from nntrainer_cli.engines.engine import Engine
from nntrainer_cli.errors import InputError
from tests.compiler.int8.support import (
    SIMULATED,
    format_model,
    get_kernel_names,
    infer,
    start_run,
    write_model,
)
from tests.support import ENGINES, compiled

IMAGE = "in input input_shape=3:6:4 q=A;"
CONV = IMAGE + "conv conv2d filters=4 kernel_size=3 padding=same q=B;"
#: Each case's layers, and its calls between the first `Quantize` and the last `Dequantize`.
CASES = {
    "dense": ("fc fully_connected input_shape=9 unit=5 activation=relu inq=A q=C", "Convolve"),
    "linear": ("in input input_shape=2:3:9 q=A; fc linear unit=5 disable_bias=true q=B", "Convolve"),
    "distributed": (
        "in input input_shape=1:3:9 q=A; fc fully_connected unit=5 distribute=true q=B",
        "Convolve",
    ),
    "flatten": (CONV + "flat flatten; fc fully_connected unit=5 q=A", "Permute Convolve Convolve"),
    "flatten and linear": (CONV + "flat flatten; fc linear unit=5 q=A", "Permute Convolve Convolve"),
    "dense along width": (CONV + "fc fully_connected unit=5 q=A", "Permute Convolve Permute Convolve"),
    "dense along channels": (
        CONV + "last permute direction=2,3,1; fc fully_connected unit=5 q=A",
        "Permute Convolve Convolve",
    ),
    "grouped": (
        CONV + "g conv2d filters=6 groups=2 kernel_size=2,3 stride=2,1 activation=relu6 q=A;"
        "d conv2d filters=6 groups=6 kernel_size=2 dilation=2 padding=same q=B",
        "Permute Convolve Convolve Convolve Permute",
    ),
    "conv1d": (
        "in input input_shape=1:7:3 q=A; first permute direction=3,1,2;"
        "conv conv1d filters=4 kernel_size=3 padding=causal q=B; last permute direction=2,3,1",
        "Convolve",
    ),
    "transposed": (
        CONV + "up conv2dtranspose filters=2 kernel_size=3,2 stride=2 padding=1,0 activation=relu q=C",
        "Permute Convolve ConvolveTransposed Permute",
    ),
    "separate clamps": (
        CONV + "relu activation activation=relu q=B; clip clip max=0.9",
        "Permute Convolve Permute",
    ),
    "clamp at a new scale": (IMAGE + "relu activation activation=relu6 q=C", "Lookup"),
    "clamp without a key": (IMAGE + "clip clip min=-0.3 max=0.6", "Lookup"),
    "requantize": (IMAGE + "same identity q=A; other identity q=B", "Lookup"),
    "swish": (
        IMAGE + "conv conv2d filters=4 kernel_size=1 activation=swish pre=B q=A",
        "Permute Convolve Lookup Permute",
    ),
    "softmax": (
        "in input input_shape=9 q=A; fc fully_connected unit=5 activation=softmax pre=B q=P",
        "Convolve Softmax",
    ),
    "pixel softmax": (CONV + "loss cross_pixel q=P", "Permute Convolve Softmax"),
    "pooling": (
        CONV + "max pooling2d pooling=max pool_size=2 stride=2; mean pooling2d pooling=average pool_size=2 "
        "padding=same activation=relu; all pooling2d pooling=global_max",
        "Permute Convolve Pool Pool Pool",
    ),
    "global average": (CONV + "mean pooling2d pooling=global_average q=A", "Permute Convolve Mean"),
    "reductions": (
        CONV + "mean reduce_mean axis=1 q=A; sum reduce_sum axis=3 q=0.1,0",
        "Permute Convolve Mean Mean",
    ),
    "mean of all": (CONV + "all reduce_mean q=0.004,-50", "Permute Convolve Mean"),
    "residual": (
        CONV + "inner conv2d filters=4 kernel_size=1 q=A; sum addition from=conv,inner activation=relu q=C",
        "Permute Convolve Convolve Add Permute",
    ),
    "three terms": (
        CONV
        + "a conv2d filters=4 kernel_size=1 q=A; b pooling2d pooling=global_max; sum addition from=conv,b,a q=0.08,0",
        "Permute Convolve Convolve Pool Add Add Permute",
    ),
    "squeeze and excite": (
        CONV
        + "mean pooling2d pooling=global_average; gate conv2d filters=4 kernel_size=1 activation=sigmoid "
        "pre=A q=P; scaled multiply from=conv,gate q=A",
        "Permute Convolve Pool Convolve Lookup Multiply Permute",
    ),
    "constants": (
        CONV + "shift weight dim=4:6:4 q=C; less subtract from=shift,conv q=B;"
        "gain weight dim=4:1:4 q=C; scaled multiply from=less,gain q=A",
        "Permute Convolve Add Multiply Permute",
    ),
    "concatenate": (
        CONV + "both concat from=conv,in axis=1 q=B; next conv2d filters=2 kernel_size=1 q=A",
        "Permute Convolve Lookup Concat Convolve Permute",
    ),
    "concatenate a constant": (
        CONV + "border weight dim=4:1:4 q=B; both concat from=border,conv axis=2",
        "Permute Convolve Broadcast Concat Permute",
    ),
    "slices": (
        CONV + "cut slice axis=2 start_index=2 end_index=5; halves split axis=1 split_number=2;"
        "both concat from=halves(1),halves(0) axis=3",
        "Permute Convolve Slice Split Concat Permute",
    ),
    "shuffle": (
        CONV + "mix channel_shuffle split_number=2; next conv2d filters=2 kernel_size=1 q=A",
        "Permute Convolve Permute Convolve Permute",
    ),
    "four permuted axes": (
        CONV + "mix channel_shuffle split_number=2; turn permute direction=1,3,2",
        "Permute Convolve Permute Permute",
    ),
    "reshape across axes": (
        CONV + "view reshape target_shape=3:4:8; next conv2d filters=2 kernel_size=1 q=A",
        "Permute Convolve Permute Permute Convolve Permute",
    ),
    "upsample": (
        CONV + "up upsample2d upsample=bilinear kernel_size=2,3",
        "Permute Convolve Upsample Permute",
    ),
    "float layer": (
        CONV + "norm layer_normalization axis=3 q=B; next conv2d filters=2 kernel_size=1 q=A",
        None,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_int8_calls_approximate_the_simulation(tmp_path, case):
    layers, expected_kernels = CASES[case]
    files = write_model(tmp_path, layers)
    run = start_run(*files, engine="numpy")
    if expected_kernels:
        names = [name.removeprefix("Int8") for name in get_kernel_names(run)]
        assert names == ["Quantize", *expected_kernels.split(), "Dequantize"]
        assert not find_float_layers(run.plan.model)
    (actual,) = infer(run)
    (expected,) = infer(start_run(*files, overrides=SIMULATED, engine="numpy"))
    scale = next(iter(run.plan.schedules.values())).calls[-1].kernel.input.scale
    assert np.ptp(expected) > 2 * scale
    # Rounding the bias, or a tie, moves a code by one, and the next layer may double that.
    assert np.abs(actual - expected).max() < 2.5 * scale and np.abs(actual - expected).mean() < 0.5 * scale
    np.testing.assert_array_equal(infer(run, 1)[0], actual[:1])


@pytest.mark.parametrize("engine", ENGINES[1:2])
@pytest.mark.parametrize("case", [name for name, (_, kernels) in CASES.items() if kernels])
def test_engines_give_the_same_codes(tmp_path, engine, case):
    files = write_model(tmp_path, CASES[case][0])
    run, (expected,) = start_run(*files, engine=engine), infer(start_run(*files, engine="numpy"))
    for row_count in (3, 2, 1):
        np.testing.assert_array_equal(infer(run, row_count)[0], expected[:row_count])


@pytest.mark.parametrize(
    "layers",
    [
        CASES["residual"][0],
        CONV + "inner conv2d filters=4 kernel_size=3 padding=same q=A; sum addition from=inner,conv q=B",
        "in input input_shape=9 q=A; fc fully_connected unit=9 activation=relu q=C; sum addition from=in,fc q=B",
    ],
)
def test_a_fused_residual_changes_no_code(tmp_path, monkeypatch, layers):
    files = write_model(tmp_path, layers)
    expected = infer(start_run(*files, engine="numpy"))
    monkeypatch.setattr(Engine, "fuses_int8_residual", lambda self, kernel: True)
    run = start_run(*files, engine="numpy")
    assert "Int8Add" not in get_kernel_names(run)
    np.testing.assert_array_equal(infer(run), expected)


def test_float_layers_are_reported_with_reasons():
    layers = """
        in input input_shape=1:4:6 q=A
        memory lstm unit=3 return_sequences=true
        first fully_connected unit=3 q=A
        second fully_connected unit=3 activation=tanh q=A
        ratio divide from=first,second q=B
        int8 fully_connected unit=3 q=A
        head fully_connected unit=2
    """
    assert find_float_layers(compiled(format_model(layers))) == {
        "memory": "it has no int8 kernel",
        "first": "it reads float32 values, because 'memory' has no quantization",
        "second": "its activation needs the key 'preactivation_quantization'",
        "ratio": "it has no int8 kernel",
        "head": "it has no 'quantization' key",
    }


def test_quantized_indices_are_rejected():
    layers = "in input input_shape=4 q=2,0; ids slice axis=3 start_index=1 end_index=2 from=in;"
    layers += "words embedding in_dim=9 out_dim=2; both concat from=words,in axis=3"
    with pytest.raises(InputError, match=r"\[words\].*reads indices"):
        find_float_layers(compiled(format_model(layers)))


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_packed_texts_give_the_same_codes_in_any_batch(tmp_path, engine):
    layers = """
        tokens text_input
        words token_embedding vocabulary=9 unit=8 q=A
        mix self_attention num_heads=2 from=words,words,words q=A
        fc linear unit=8 activation=gelu pre=A q=A
        sum addition from=fc,words q=B
        pool token_pooling pooling=mean q=B
        out linear unit=3 q=A
    """
    path, weights = write_model(tmp_path, layers, "max_length=40")
    texts = np.random.default_rng(0).integers(1, 9, (3, 40)) * (np.arange(40) < [[3], [37], [1]])
    model = Model.load(path, engine=engine).load_weights(weights)
    actual = model.infer(texts)
    np.testing.assert_array_equal([model.infer(text[None])[0] for text in texts], actual)
    expected = Model.load(path, SIMULATED, engine=engine).load_weights(weights).infer(texts)
    np.testing.assert_allclose(actual, expected, atol=0.031)
    assert list(find_float_layers(compiled(path))) == ["tokens", "words", "mix", "pool"]
