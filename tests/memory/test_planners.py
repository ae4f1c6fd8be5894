from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nntrainer_cli.errors import InternalError
from nntrainer_cli.memory.blocks import Block, extent, lower_bound
from nntrainer_cli.memory.planners import PLANNERS
from nntrainer_cli.memory.report import describe
from nntrainer_cli.memory.verifier import verify
from tests.support import ROOT, plan_of

BLOCKS = st.lists(
    st.builds(lambda size, first, life: Block(64 * size, first, first + life), *[st.integers(0, 20)] * 3),
    max_size=40,
)


@pytest.mark.parametrize("name", PLANNERS)
@settings(deadline=None, derandomize=True, database=None)
@given(blocks=BLOCKS)
def test_blocks_alive_together_never_overlap(name, blocks):
    offsets = PLANNERS[name](blocks)
    for (a, at), (b, bt) in combinations(zip(blocks, offsets, strict=True), 2):
        if a.size_bytes and b.size_bytes and a.first <= b.last and b.first <= a.last:
            assert at + a.size_bytes <= bt or bt + b.size_bytes <= at
    assert lower_bound(blocks) <= extent(blocks, offsets) <= sum(block.size_bytes for block in blocks)


def test_an_interval_includes_its_end():
    assert lower_bound([Block(64, 0, 1), Block(128, 1, 2)]) == 192
    blocks = [Block(64, 0, 1), Block(128, 2, 3)]
    assert extent(blocks, PLANNERS["search"](blocks)) == 128


@pytest.mark.parametrize(
    "path", sorted((ROOT / "benchmarks/workloads").glob("*.ini")), ids=lambda path: path.stem
)
def test_workloads_are_within_two_percent_of_the_lower_bound(path, engine):
    plan = plan_of(path, engine=engine, threads=2)
    verify(plan.layout.main)
    report = describe(plan)
    assert report.lower_bound_bytes <= report.arena_bytes <= 1.02 * report.lower_bound_bytes


def test_the_verifier_finds_every_forced_overlap():
    plan = plan_of(ROOT / "configs/fashion_mlp.ini", engine="numpy").layout.main
    pairs = [
        (i, j)
        for (i, a), (j, b) in combinations(enumerate(plan.blocks), 2)
        if a.size_bytes and b.size_bytes and a.first < b.last and b.first < a.last
    ]
    assert len(pairs) > 20
    for i, j in pairs:
        original, plan.offsets[j] = plan.offsets[j], plan.offsets[i]
        with pytest.raises(InternalError):
            verify(plan)
        plan.offsets[j] = original


def test_a_frozen_prefix_has_no_backward_work_and_no_state(engine):
    plan = plan_of(ROOT / "benchmarks/workloads/resnet18_finetune.ini", engine=engine)
    frozen = {node.name for node in plan.model.graph.nodes if not node.layer.trainable}
    assert len(frozen) > 20
    assert {call.phase for call in plan.layout.main.schedule.calls if call.layer in frozen} == {"forward"}
    assert not [
        t for t in describe(plan).tensors if t.layer in frozen and t.kind in ("optimizer", "gradient")
    ]


def test_gradients_never_all_exist_at_once_unless_clipped():
    def max_live_bytes(overrides):
        report = describe(
            plan_of(ROOT / "benchmarks/workloads/vgg16.ini", overrides=overrides, engine="numpy")
        )
        gradients = [t for t in report.tensors if t.kind == "gradient" and t.size_bytes > 64]
        return max(sum(t.first <= other.first <= t.last for t in gradients) for other in gradients)

    assert max_live_bytes({}) <= 2
    assert max_live_bytes({"model.clip_grad_by_norm": "1"}) == 30
