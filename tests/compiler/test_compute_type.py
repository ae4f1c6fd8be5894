"""`compute_type = BF16` on whole models."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nntrainer_cli.engines.choice import create_engine, this_machine
from nntrainer_cli.ops.vocabulary import ScoreWithDerivatives
from tests.interchange.huggingface.decoders import support as language
from tests.layers.cases import SEQUENCE, Case
from tests.layers.test_gradients import gradients
from tests.memory.test_same_bits import squeeze, trained
from tests.random_graphs import models
from tests.support import ENGINES, ROOT, at_minimum, needs_native, nntrainer, run_of
from tests.training import runs

pytestmark = pytest.mark.filterwarnings("ignore:.*no BF16 instructions", "ignore:the swap directory")
BF16 = {"model.compute_type": "BF16"}
each_engine = pytest.mark.parametrize("engine", ENGINES[:2])
MLP = ROOT / "configs/fashion_mlp.ini"


class InBf16(Case):
    def model(self, *arguments, **options):
        return super().model(*arguments, **options).replace("[model]", "[model]\ncompute_type = BF16")


def distance(first, second):
    return np.sqrt(sum(np.sum((first[key] - x) ** 2) for key, x in second.items() if x is not None))


def everything(probe):
    return gradients(probe) | {"output": probe.outputs[0].copy()}


def test_a_dense_layer_is_the_formula_with_rounded_factors():
    def rounded(x):
        fraction, exponent = np.frexp(x.astype(np.float64))
        return np.ldexp(np.rint(fraction * 256), exponent - 8)

    probe = InBf16("fully_connected", "unit=3", "1:1:9").probe(5)
    found = everything(probe)
    x, w = rounded(probe.inputs[0][:, 0, 0]), rounded(probe.weight("layer:weight"))
    dy = probe.output_gradients[0][:, 0, 0]
    expected = {
        "output": x @ w + probe.weight("layer:bias"),
        "layer:weight": x.T @ rounded(dy),
        "layer:bias": dy.sum(axis=0),
        0: rounded(dy) @ w.T,
    }
    for key, values in expected.items():
        np.testing.assert_allclose(found[key].reshape(values.shape), values, atol=1e-6, err_msg=str(key))


@needs_native
@pytest.mark.parametrize(
    "case",
    [
        InBf16("fully_connected", "unit=19 activation=relu"),
        InBf16("linear", "unit=3 lora_rank=2 lora_alpha=3 weight_dtype=BF16"),
        InBf16("conv2d", "filters=17 kernel_size=2,3 padding=same", "16:4:4"),
        InBf16("conv2d", "filters=17 kernel_size=3 stride=2", "16:5:5"),
        InBf16("conv2d", "filters=17 kernel_size=1 activation=relu6", "19:3:3"),
        InBf16("conv1d", "filters=16 kernel_size=3 padding=causal", "16:1:7"),
        InBf16("conv2dtranspose", "filters=16 kernel_size=2 stride=2", "16:2:3"),
        InBf16("gru", "unit=3 return_sequences=true", SEQUENCE),
        InBf16("multi_head_attention", "num_heads=2", f"{SEQUENCE} {SEQUENCE} {SEQUENCE}"),
    ],
    ids=str,
)
def test_the_native_engine_rounds_what_the_numpy_engine_rounds(case):
    """A value beside a tie may be rounded either way, so the measure is how far float32 is from both."""
    reference = everything(case.probe(5))
    unrounded = everything(Case(*vars(case).values()).probe(5))
    assert (
        distance(everything(case.probe(5, engine="native")), reference) < distance(unrounded, reference) / 20
    )
    predictions = [
        case.probe(1, engine=name, training=False, differentiate=None) for name in ("native", "numpy")
    ]
    for probe in predictions:
        probe.run()
    np.testing.assert_allclose(*(probe.outputs[0] for probe in predictions), atol=1e-5)


@each_engine
@pytest.mark.parametrize(
    "case",
    [
        InBf16("conv2d", "filters=3 kernel_size=2,3 padding=same"),
        InBf16("conv2d", "filters=17 kernel_size=3 padding=same", "16:4:4"),
        InBf16("conv2d", "filters=16 kernel_size=2 groups=16", "16:4:4"),
    ],
    ids=str,
)
def test_a_convolution_that_is_faster_in_float32_stays_so(engine, case):
    plain = Case(*vars(case).values())
    assert distance(*(everything(each.probe(5, engine=engine)) for each in (case, plain))) == 0


@needs_native
@pytest.mark.parametrize(("storage", "keys"), [("BF16", {"lora_rank": 4}), ("FP32", {})])
def test_a_language_model(tmp_path, monkeypatch, storage, keys):
    language.imported(tmp_path, "llama", *(["--quantize", storage] if keys else []))
    model = language.tuning(tmp_path, optimizer="type = sgd\nlearning_rate = 0.5", **keys)

    def tuned(engine, compute_type):
        options = "--engine", engine, *runs.settings(compute_type=compute_type), "--steps", 1
        nntrainer(
            "train", model, *options, "--save", path := tmp_path / f"{engine}{compute_type}.safetensors"
        )
        return runs.weights_in(path)

    reference, exact = tuned("numpy", "BF16"), tuned("native", "FP32")
    if keys:
        # The fused loss rounds the softmax before it is normalised. That is as accurate, but gives other bits.
        assert 0.5 < distance(tuned("native", "BF16"), exact) / distance(reference, exact) < 1.5
        monkeypatch.setattr(
            "nntrainer_cli.engines.native.NativeEngine.supports",
            lambda _, op_type: op_type is not ScoreWithDerivatives,
        )
    assert distance(tuned("native", "BF16"), reference) < distance(exact, reference) / 3
    asking = "generate", tmp_path / "base/model.ini", "w1 w2", "--max-tokens", 3, "--temperature", 0, "--json"
    predictions = [
        nntrainer(*asking, *runs.settings(compute_type=name)).json["tokens"] for name in ("FP32", "BF16")
    ]
    assert predictions[0] == predictions[1]


@each_engine
def test_weights_stay_float32_and_a_machine_without_the_instructions_says_so(tmp_path, engine):
    model, path = runs.write_run(tmp_path), tmp_path / "w.safetensors"
    errors = nntrainer(
        "train", model, "--engine", engine, "--set=model.compute_type=BF16", "--save", path
    ).err
    has_instructions = create_engine(this_machine(engine)).has_bf16()
    assert errors.count("has no BF16 instructions") == (0 if has_instructions else 1)
    assert (runs.weights_in(path)["classes:weight"].view(np.uint32) & 0xFFFF).mean() > 0x4000


@each_engine
@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(text=models(), share=st.floats(0, 1), choice=st.integers(-1, 5))
def test_recomputation_and_swap_give_the_same_weights(engine, text, share, choice):
    expected = trained(run_of(text, overrides=BF16, engine=engine))
    with tempfile.TemporaryDirectory() as directory:
        run = run_of(text, overrides=BF16, engine=engine, checked=True, swap=Path(directory))
        assert trained(squeeze(run, share, choice)) == expected


@needs_native
def test_it_runs_in_its_stated_minimum(tmp_path):
    at_minimum(
        "train", runs.write_run(tmp_path), "--set=model.compute_type=BF16", "--save", tmp_path / "w.bin"
    )
