"""A smaller batch runs inside the plan of the full one."""

import numpy as np
import pytest

from nntrainer_cli import Model
from nntrainer_cli.graph.layer import LAYERS
from nntrainer_cli.memory.search import LayoutSearch
from nntrainer_cli.ops.kernel import Step
from nntrainer_cli.plugin import Affine, Layer, register
from nntrainer_cli.training.data_loader import SyntheticDataLoader
from tests.layers.cases import CASES
from tests.support import ROOT, needs_native, plan_of, run_of, write_ini

MODELS = sorted([*ROOT.glob("benchmarks/workloads/*.ini"), *ROOT.glob("configs/*.ini")])


def assert_inside(plan, mode, rows):
    placement = plan.placement(mode, rows)
    assert (
        len(placement.schedule.input_buffers[0].shape) == 4
        and placement.schedule.input_buffers[0].shape[0] == rows
    )
    assert (
        max(offset + buffer.size_bytes for buffer, offset in placement.offsets.items())
        <= plan.layout.transient_bytes + plan.workload.spare_bytes
    )
    return placement


@needs_native
@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
@pytest.mark.parametrize(("threads", "tensor_type"), [(1, "FP32-FP32"), (6, "FP32-FP16")])
def test_it_needs_no_search_and_no_more_memory(path, threads, tensor_type, monkeypatch):
    overrides = {"model.model_tensor_type": tensor_type}
    plan = plan_of(path, ["train", "eval"], overrides, threads=threads, memory_budget=0)
    monkeypatch.setattr(LayoutSearch, "__init__", None)
    for rows in {1, 2, plan.workload.rows // 3 + 1, plan.workload.rows - 1} - {0}:
        assert_inside(plan, "train", rows)
        assert_inside(plan, "eval", rows)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_layer_has_the_same_calls_for_one_sample(case, engine):
    plan = plan_of(case.model(), ["infer"], {"model.batch_size": "3"}, engine=engine)
    assert_inside(plan, "infer", 1)


@needs_native
@pytest.mark.parametrize("threads", [2, 4])
def test_every_run_of_tokens_fits_the_plan_of_the_longest(threads):
    text = "[Model]\ntokenizer = .\nmax_length = 256\nbatch_size = 1\n[Optimizer]\ntype = sgd\n"
    text += "[in]\ntype = input\ninput_shape = 1:1:1\n"
    table = "vocabulary = 4096\ntrainable = false\nweight_dtype = BF16\n"
    text += f"[table]\ntype = token_embedding\nunit = 576\n{table}[norm]\ntype = rms_normalization\n"
    plan = plan_of(text + f"[head]\ntype = next_token\n{table}", threads=threads)
    for rows in range(8, 256, 8):
        assert_inside(plan, "train", rows)


@needs_native
def test_a_call_whose_scratch_would_grow_runs_at_full_size_on_zeros():
    """With the plan of its own size, each such batch gives the same update, but for rounding."""
    text = "[Model]\nloss = mse\nbatch_size = 64\n[Optimizer]\ntype = sgd\n[in]\ntype = input\ninput_shape = 256:8:8\n"
    text += "".join(
        f"[conv{n}]\ntype = conv2d\nfilters = 256\nkernel_size = 3\npadding = same\n" for n in range(2)
    )

    def updated(batch_size, rows):
        run = run_of(text, ["train"], {"model.batch_size": str(batch_size)}, checked=True, threads=4)
        before = {name: run.weights.copy(name) for name in run.plan.model.graph.weights}
        run.set_step({Step.LEARNING_RATE: 1, Step.SAMPLES: rows})
        program = run.program("train", rows)
        SyntheticDataLoader(0, run.plan.model.signature).fill(program, 0)
        program.run()
        return np.concatenate([run.weights.copy(name) - values for name, values in before.items()])

    plan = plan_of(text, threads=4)
    padded = [rows for rows in range(1, 64) if plan.placement("train", rows).zeroed]
    assert padded
    for rows in {padded[0], padded[len(padded) // 2], padded[-1]}:
        np.testing.assert_allclose(updated(64, rows), updated(rows, rows), atol=1e-6)


def test_a_plug_in_that_treats_one_size_differently_gets_a_plan_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr(LAYERS, "_classes", dict(LAYERS.classes))

    @register("halves_pairs")
    class HalvesPairs(Layer):
        def forward(self, ctx, x):
            return Affine(0.5)(x) if ctx.batch_size == 2 else x

    text = "[Model]\nbatch_size = 4\n[a]\ntype = fully_connected\ninput_shape = 3\nunit = 1\n[b]\ntype = halves_pairs\n"
    model = Model.load(write_ini(tmp_path, text)).set_weights({"a:weight": np.ones((3, 1))})
    assert model.infer(np.ones((3, 3))).ravel().tolist() == [3] * 3
    assert model.infer(np.ones((6, 3))).ravel().tolist() == [3] * 4 + [1.5] * 2
