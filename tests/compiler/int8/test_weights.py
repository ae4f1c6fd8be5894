"""The keys and the weight file of an int8 model, and its derived constants."""

import re
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from nntrainer_cli import Model
from nntrainer_cli.config.values import format_quantization, parse_quantization
from nntrainer_cli.engines.target import Device
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.sources import array_source
from nntrainer_cli.memory.plan import make_plan
from tests.compiler.int8.support import (
    create_sources,
    format_model,
    infer,
    save_sources,
    start_run,
    write_model,
)
from tests.memory.test_same_bits import squeeze
from tests.support import (
    ENGINES,
    ENVIRONMENT,
    at_minimum,
    compiled,
    nntrainer,
    nntrainer_process,
    plan_of,
    write_ini,
)

LAYERS = """
    in input input_shape=3:6:4 q=A
    conv conv2d filters=8 kernel_size=3 padding=same activation=relu q=C
    gain weight dim=8:1:4 q=C
    scaled multiply from=conv,gain q=C
    float layer_normalization axis=3 q=B
    inner conv2d filters=8 kernel_size=3 padding=same activation=tanh q=A
    sum addition from=inner,conv q=B flatten=true
    fc fully_connected unit=40 activation=relu q=C
    out linear unit=5 activation=softmax pre=B q=P
"""
DENSE = "in input input_shape=4 q=A; fc fully_connected unit=2 q=B"
SAMPLES = np.random.default_rng(0).normal(size=(5, 3, 6, 4)).astype(np.float32)
each_engine = pytest.mark.parametrize("engine", ENGINES[:2])


def test_a_scale_round_trips():
    for scale in np.exp(np.random.default_rng(0).uniform(-70, 70, 200)).astype(np.float32):
        assert parse_quantization(format_quantization(scale, -5)) == (scale, -5)


@pytest.mark.parametrize(
    ("layers", "settings", "message"),
    [
        *((DENSE.replace("=B", f"={text}"), "", message) for text, message in [
            ("0,0", "expected a scale from"),
            ("-0.1,0", "expected a scale from"),
            ("1e-44,0", "expected a scale from"),
            ("nan,0", "expected a number"),
            ("0.1,128", "zero point from -128 to 127"),
            ("0.1,0.5", "whole number"),
            ("0.1", "a scale and a zero point"),
        ]),
        ("fc fully_connected input_shape=4 unit=2", "", "nntrainer quantize"),
        (DENSE + " inq=A", "", "reads no model input"),
        (DENSE + " pre=A", "", "no activation follows"),
        (DENSE, "model_tensor_type=FP32-FP16", "needs FP32 activations"),
    ],
)  # fmt: skip
def test_bad_keys_are_rejected(layers, settings, message):
    with pytest.raises(InputError, match=message):
        compiled(format_model(layers, settings))


def test_the_keys_have_no_effect_in_float32(tmp_path):
    path, weights = write_model(tmp_path, DENSE)
    tensors, x = load_file(weights), np.random.default_rng(0).normal(size=(3, 4))
    expected = x @ (tensors["fc:weight"] * tensors["fc:weight:scales"]) + tensors["fc:bias"]
    actual = Model.load(path, {"model.compute_type": None}).load_weights(weights).infer(x)
    np.testing.assert_allclose(actual.reshape(3, 2), expected, atol=1e-6)


def test_float_weights_point_to_the_command(tmp_path):
    path, _ = write_model(tmp_path, DENSE)
    Model.load(path, {"model.compute_type": None}).initialize().save(tmp_path / "float.safetensors")
    with pytest.raises(InputError, match=r"(?s)'fc:weight' is F32.*nntrainer quantize"):
        Model.load(path).load_weights(tmp_path / "float.safetensors")


@pytest.mark.parametrize(
    ("scale", "bias", "message"),
    [
        (0, 0, "channel 1 has a scale of 0"),
        (-0.1, 0, "channel 1 has a scale of 0"),
        (1e20, 0, "channel 1 has a scale .* too large"),
        (0.1, 1e30, "channel 1 has a bias"),
        (1, (2**31 - 1000) * float(np.float32(0.03)), "can overflow int32"),
    ],
)
def test_unusable_weights_are_rejected(tmp_path, scale, bias, message):
    path = write_ini(tmp_path, format_model(DENSE))
    graph = compiled(path).graph
    codes = graph.weights["fc:weight"].get_int8_encoding().wrap(np.full((4, 2), 127, np.int8), [0.1, scale])
    sources = {"fc:weight": codes, "fc:bias": array_source(np.array([0, bias]))}
    weights = save_sources(tmp_path / "bad.safetensors", graph, sources)
    with pytest.raises(InputError, match=f"bad.safetensors: 'fc:weight'.*{message}"):
        Model.load(path).load_weights(weights).infer(np.zeros((1, 4)))


def test_a_large_bias_keeps_its_code(tmp_path):
    path = write_ini(tmp_path, format_model(DENSE))
    graph, expected = compiled(path).graph, np.array([2**30 + 1, -(2**29) - 3])
    sources = create_sources(graph)
    sources["fc:bias"] = array_source(expected * float(np.float32(0.03)) * sources["fc:weight"].scales())
    run = start_run(path, save_sources(tmp_path / "int8.safetensors", graph, sources), engine="numpy")
    np.testing.assert_array_equal(run.weights.get_filter_reader("fc:constant0")(0, 2).bias, expected)


@each_engine
def test_saving_gives_the_file_that_was_loaded(tmp_path, engine):
    path, weights = write_model(tmp_path, LAYERS)
    model, content = Model.load(path, engine=engine).load_weights(weights), weights.read_bytes()
    expected = model.infer(SAMPLES)
    for batch_size in (2, 7):
        model.save(weights)
        assert weights.read_bytes() == content
        np.testing.assert_array_equal(model.set_batch_size(batch_size).infer(SAMPLES), expected)
    nntrainer("export", path, "--weights", weights, "-o", tmp_path / "copy.safetensors")
    assert (tmp_path / "copy.safetensors").read_bytes() == content


def test_only_float_weights_can_be_set(tmp_path):
    path, weights = write_model(tmp_path, LAYERS)
    model = Model.load(path).load_weights(weights)
    before, values = model.infer(SAMPLES), model.get_weights()
    np.testing.assert_array_equal(model.set_weights(values).infer(SAMPLES), before)
    assert (model.set_weights({"gain:weight": values["gain:weight"] * 4}).infer(SAMPLES) != before).any()
    with pytest.raises(InputError, match="belongs to an int8 layer"):
        model.set_weights({"conv:filter": values["conv:filter"] * 2})


@each_engine
def test_only_weights_that_a_call_reads_are_in_memory(tmp_path, engine):
    parameters = start_run(*write_model(tmp_path, LAYERS), engine=engine).plan.compile_options.parameters
    stored = parameters.tensors.keys() - parameters.derived.keys()
    assert stored == {"step", "float:gamma", "float:beta", "inner:filter", "inner:bias"}


@each_engine
@pytest.mark.filterwarnings("ignore:the swap directory")
@pytest.mark.parametrize("swaps", [False, True])
def test_a_budget_changes_no_code(tmp_path, engine, swaps):
    files = write_model(tmp_path, LAYERS)
    expected, absent_names = infer(start_run(*files, engine=engine)), set()
    for choice in range(4):
        run = start_run(*files, engine=engine, swap=tmp_path if swaps else None)
        if choice % 2:
            run.allocate()  # The weights then move from one plan to the next.
        np.testing.assert_array_equal(infer(squeeze(run, 0, choice)), expected)
        np.testing.assert_array_equal(infer(run, 2)[0], expected[0][:2])
        resident_names = {buffer.name for buffer in run.plan.layout.persistent}
        absent_names |= run.plan.compile_options.parameters.derived.keys() - resident_names
    assert absent_names


@each_engine
@pytest.mark.parametrize("layer_type", ["fully_connected", "linear"])
def test_constants_are_derived_within_the_estimate(tmp_path, engine, layer_type):
    files = write_model(tmp_path, f"in input input_shape=2000 q=A; fc {layer_type} unit=2000 q=B")
    run = start_run(*files, engine=engine)
    (contents,) = {derivation.contents for derivation in run.plan.compile_options.parameters.derived.values()}
    run.allocate()
    tracemalloc.start()
    run.write(run.weights._originals)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < contents.estimate_memory() < 2000 * 2000 / 2


def test_an_exported_model_file_and_a_backbone_give_the_same_codes(tmp_path):
    path, weights = write_model(tmp_path, LAYERS)
    expected = Model.load(path).load_weights(weights).infer(SAMPLES)
    nntrainer("export", path, "-o", tmp_path / "flat.ini")
    np.testing.assert_array_equal(
        Model.load(tmp_path / "flat.ini").load_weights(weights).infer(SAMPLES), expected
    )
    text = f"[Model]\ncompute_type = INT8\n[body]\nbackbone = model.ini\nweights = {weights.name}"
    np.testing.assert_array_equal(Model.load(write_ini(tmp_path, text, "outer.ini")).infer(SAMPLES), expected)


def test_a_bin_file_is_refused(tmp_path):
    (path, weights), output = write_model(tmp_path, DENSE), tmp_path / "x.bin"
    assert "cannot hold int8" in nntrainer("export", path, "--weights", weights, "-o", output, status=2).err
    assert not output.exists()


def test_check_and_inspect_memory_describe_the_model(tmp_path):
    path, _ = write_model(tmp_path, LAYERS)
    assert list(nntrainer("check", path, "--json").json["models"][0]["float_layers"]) == ["float", "inner"]
    assert "Int8Convolve" in nntrainer("inspect-memory", path, "--schedule").out


def test_a_float_model_imports_no_int8_module(tmp_path):
    path, _ = write_model(tmp_path, LAYERS)
    command = "inspect-memory", path, "--set", "model.compute_type=FP32"
    outcome = nntrainer_process(*command, env=ENVIRONMENT | {"PYTHONVERBOSE": "1"})
    modules = re.findall(r"^import '(nntrainer_cli.*?)'", outcome.err, re.MULTILINE)
    assert modules and not [name for name in modules if "int8" in name or "derived" in name]


def test_a_gpu_is_refused():
    plan = plan_of(format_model(DENSE), ("infer",))
    target = replace(plan.engine.target, engine="opencl", device=Device(0, "any", 1, 64, 0, 1 << 30, 1 << 30))
    with pytest.raises(InputError, match="the opencl engine has no int8 kernels"):
        make_plan(plan.model, plan.workload, target, plan.memory_options)


@pytest.mark.slow
@each_engine
@pytest.mark.parametrize("is_large", [False, True])
def test_inference_stays_within_its_minimum_budget(tmp_path, engine, is_large):
    layers = LAYERS.replace(
        "unit=40", "unit=3000 q=A; wide linear unit=3000 q=A; last fully_connected unit=3000"
    )
    path, weights = write_model(tmp_path, layers if is_large else LAYERS)
    np.save(tmp_path / "x.npy", SAMPLES)
    command = "infer", path, tmp_path / "x.npy", "--weights", weights, "--engine", engine
    assert at_minimum(*command).out == nntrainer(*command).out
