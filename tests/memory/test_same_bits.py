"""Reuse, recomputation and swap change no bit. Dead arena bytes are NaN throughout, so a stale read shows."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nntrainer_cli.jobs.train import TrainRequest, train
from nntrainer_cli.memory.layout import Strategy
from nntrainer_cli.memory.planners import PLANNERS
from nntrainer_cli.memory.search import LayoutSearch
from nntrainer_cli.system.memory_estimate import MemoryEstimate
from nntrainer_cli.training.arrays import ArraySamples
from nntrainer_cli.training.batching import create_batcher
from nntrainer_cli.training.loop import Observer
from tests.random_graphs import models
from tests.support import ENGINES, run_of

pytestmark = [
    pytest.mark.parametrize("engine", ENGINES),
    pytest.mark.filterwarnings("ignore:the swap directory"),
]
repeatably = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def samples_for(run):
    """Two batches and a smaller one."""
    signature, batch_size = run.plan.model.signature, run.plan.workload.batch_size
    random, count = np.random.default_rng(0), 2 * batch_size + max(1, batch_size // 2 - 1)
    (dims,) = signature.inputs.values()
    return ArraySamples(signature, random.normal(size=(count, *dims)), random.integers(0, 3, count))


def trained(run):
    samples = samples_for(run)
    result = train(run, TrainRequest(last_epoch=1), Observer(), {"train": samples, "valid": samples})
    assert not run.plan.workload.unlike
    tensors = {name: run.weights.copy(name) for name in run.weights.parameters.tensors}
    assert all(np.isfinite(values).all() for values in tensors.values())
    return result.train, result.valid, {name: values.tobytes() for name, values in tensors.items()}


def squeeze(run, share, choice):
    """Give the run one of its strategies, and an arena between the smallest and the unconstrained one.

    These models are far smaller than the objects that describe them, so the search is told to count none.
    """
    plan, trains = run.plan, run.plan.workload.trains
    persistent = [tensor.buffer for tensor in plan.compile_options.parameters.tensors.values()]
    memory_options = {
        "may_store": plan.memory_options.swap is not None,
        "streamable": () if trains else [each for each in persistent if each.name in plan.streamable],
    }
    search = LayoutSearch(
        plan.schedules, persistent, plan.memory_options.planner, lambda *_: MemoryEstimate(), **memory_options
    )
    strategies = [
        Strategy(),
        *search._list_strategies(search.unconstrained.arena_bytes // 2, memory_options["may_store"]),
        search.strategies()[-1],
    ]
    strategy = strategies[choice % len(strategies)]
    floor = search._realise(min(search._descent(strategy), key=lambda sketch: sketch.live_bytes))
    arena_bytes = int(
        floor.arena_bytes + share * max(0, search.unconstrained.arena_bytes - floor.arena_bytes)
    )
    layout = search.within(strategy, arena_bytes) or floor
    assert layout.arena_bytes <= arena_bytes
    run.move_to(replace(plan, layout=layout))
    return run


@settings(repeatably, max_examples=15)
@given(text=models())
def test_every_planner_gives_the_same_weights(engine, text):
    """Fewer models do here: test_planners.py draws many cases for each planner, and the tests below use the default."""
    expected = trained(run_of(text, engine=engine, planner="basic"))
    for planner in PLANNERS:
        assert trained(run_of(text, engine=engine, planner=planner, checked=True)) == expected


@repeatably
@given(text=models(), share=st.floats(0, 1))
def test_recomputation_gives_the_same_weights(engine, text, share):
    expected = trained(run_of(text, engine=engine))
    assert trained(squeeze(run_of(text, engine=engine, checked=True), share, 0)) == expected


@repeatably
@given(text=models(), share=st.floats(0, 1), choice=st.integers(-1, 5), checked=st.booleans())
def test_swapping_gives_the_same_weights(engine, text, share, choice, checked):
    expected = trained(run_of(text, engine=engine))
    with tempfile.TemporaryDirectory() as directory:
        run = run_of(text, engine=engine, checked=checked, swap=Path(directory))
        assert trained(squeeze(run, share, choice)) == expected
        assert not list(Path(directory).iterdir())


@pytest.mark.on_host("a device keeps all its weights")
@settings(repeatably, max_examples=15)
@given(text=models(), share=st.floats(0, 1))
def test_streamed_weights_give_the_same_outputs(engine, text, share):
    def outputs(run):
        batches = create_batcher(run).run_pass("infer", samples_for(run))
        return [program.results["output0"].tobytes() for program in batches]

    streaming = squeeze(run_of(text, ["infer"], engine=engine, checked=True), share, -1)
    assert streaming.plan.layout.strategy.off_arena
    assert outputs(streaming) == outputs(run_of(text, ["infer"], engine=engine))
