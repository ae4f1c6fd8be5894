"""Drawn int8 models."""

import math
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.compiler.int8.support import (
    QUANTIZATIONS,
    SIMULATED,
    create_sources,
    infer,
    save_sources,
    start_run,
    write_model,
)
from tests.memory.test_same_bits import repeatably, squeeze
from tests.random_graphs import models
from tests.support import ENGINES, compiled, write_ini

pytestmark = pytest.mark.filterwarnings("ignore:the swap directory")
each_engine = pytest.mark.parametrize("engine", ENGINES[:2])


def draw_divisor(draw, size):
    return draw(st.sampled_from([divisor for divisor in range(1, size + 1) if size % divisor == 0]))


def draw_exact_layer(draw, shape, previous):
    """Return the keys of a layer that only moves or selects codes, and its output shape."""
    axis, resized = draw(st.integers(0, 2)), list(shape)
    match draw(st.sampled_from(["permute", "reshape", "shuffle", "slice", "concat", "pool", "upsample"])):
        case "permute":
            order = draw(st.permutations(range(3)))
            return f"permute direction={','.join(str(each + 1) for each in order)}", [
                shape[each] for each in order
            ]
        case "reshape":
            channels = draw_divisor(draw, math.prod(shape))
            height = draw_divisor(draw, math.prod(shape) // channels)
            resized = [channels, height, math.prod(shape) // channels // height]
            return f"reshape target_shape={':'.join(map(str, resized))}", resized
        case "shuffle":
            return f"channel_shuffle split_number={draw_divisor(draw, shape[0])}", shape
        case "slice":
            resized[axis] -= shape[axis] // 3
            return (
                f"slice axis={axis + 1} start_index={shape[axis] // 3 + 1} end_index={shape[axis] + 1}",
                resized,
            )
        case "concat":
            resized[axis] *= 2
            return f"concat from={previous},{previous} axis={axis + 1}", resized
        case "pool":
            return "pooling2d pooling=max pool_size=1,2 padding=same", shape
    return "upsample2d upsample=nearest kernel_size=2,1", [shape[0], 2 * shape[1], shape[2]]


@st.composite
def layout_chains(draw):
    shape, lines = [4, 3, 6], ["layer0 input input_shape=4:3:6 q=A"]
    for index in range(draw(st.integers(1, 6))):
        keys, shape = draw_exact_layer(draw, shape, f"layer{index}")
        lines.append(f"layer{index + 1} {keys}")
    endings = ["", "fc fully_connected unit=3 q=B", "flat flatten; fc linear unit=9 q=B"]
    return "\n".join([*lines, draw(st.sampled_from(endings))])


@each_engine
@settings(repeatably, max_examples=60)
@given(layers=layout_chains())
def test_every_layout_gives_the_simulated_codes(engine, layers):
    with tempfile.TemporaryDirectory() as directory:
        files = write_model(Path(directory), layers)
        run = start_run(*files, engine=engine)
        (expected,) = infer(start_run(*files, overrides=SIMULATED, engine="numpy"))
        # Only a dense layer rounds, by one code.
        tolerance = 0.046 if "fc" in layers else 0
        for row_count in (3, 1):
            np.testing.assert_allclose(infer(run, row_count)[0], expected[:row_count], rtol=0, atol=tolerance)


@st.composite
def partly_quantized_models(draw):
    def add_keys(match):
        keys = [
            f"quantization = {QUANTIZATIONS[name]}"
            for name in draw(st.sampled_from(["A", "B", "A", "C", ""]))
        ]
        if match[1] != "none" and draw(st.booleans()):
            keys.append(f"preactivation_quantization = {QUANTIZATIONS['B']}")
        return "\n".join([match[0], *keys])

    body, head = draw(models()).split("[join]")
    body = re.sub(r"activation = (\w+)", add_keys, body)
    for name in ("in", "first"):
        body = body.replace(f"[{name}]", f"[{name}]\nquantization = {QUANTIZATIONS['A']}")
    return body.replace("[Model]", "[Model]\ncompute_type = INT8") + "[join]" + head


@each_engine
@settings(repeatably, max_examples=20)
@given(text=partly_quantized_models(), share=st.floats(0, 1), choice=st.integers(0, 3))
def test_any_mix_with_float_layers_runs_alike_in_every_plan(engine, text, share, choice):
    with tempfile.TemporaryDirectory() as directory:
        path = write_ini(directory, text)
        model = compiled(path)
        files = path, save_sources(path.with_suffix(".safetensors"), model.graph, create_sources(model.graph))
        row_count = model.settings.batch_size
        run = start_run(*files, engine=engine, swap=path.parent)
        expected = infer(run, row_count)
        assert np.isfinite(expected).all()
        np.testing.assert_array_equal(infer(squeeze(run, share, choice), row_count), expected)
        training_run = start_run(*files, ("train", "infer"), engine=engine)
        np.testing.assert_allclose(infer(training_run, row_count), expected, atol=1e-5)
