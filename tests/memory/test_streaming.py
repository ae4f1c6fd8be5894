"""Plans that read frozen weights from their file, for a model that is never allocated."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest

from nntrainer_cli.config.model_file import read_model_file
from nntrainer_cli.engines.choice import this_machine
from nntrainer_cli.errors import quietly
from nntrainer_cli.interchange.backbones import compile_with_backbones
from nntrainer_cli.jobs.workloads import plain_workload
from nntrainer_cli.memory.plan import MemoryOptions, make_plan
from nntrainer_cli.ops.swap import Await, SwapIn
from nntrainer_cli.scaffold.assumed_job import assume_job
from tests.support import needs_native

MIB = 1 << 20
CONFIG = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 16384,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
}
pytestmark = needs_native


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    directory = tmp_path_factory.mktemp("config")
    (directory / "config.json").write_text(json.dumps(CONFIG))
    with quietly(), assume_job(directory, None, None, None) as job:
        model = compile_with_backbones(read_model_file(job))
    return make_plan(model, plain_workload(model, "train"), this_machine("native", 2), MemoryOptions())


def choose_layout(plan, shortage_bytes, swap=None):
    budget_bytes = plan.layout.predicted_peak_rss_bytes - shortage_bytes
    layout = replace(plan, memory_options=MemoryOptions(swap=swap)).search().choose(budget_bytes)
    assert layout.predicted_peak_rss_bytes <= budget_bytes
    return layout


def test_the_estimated_time_rises_smoothly_as_the_budget_falls(plan):
    slowdowns = [1, *(choose_layout(plan, shortage * MIB).slowdown for shortage in range(40, 320, 40))]
    assert all(-0.02 < later - earlier < 0.1 for earlier, later in pairwise(slowdowns))


def test_the_embedding_leaves_the_arena_first(plan):
    assert {buffer.layer for buffer in choose_layout(plan, 20 * MIB).strategy.off_arena} == {
        "model.embed_tokens"
    }


def test_a_swap_directory_is_not_written_while_reading_weights_suffices(plan, tmp_path):
    assert choose_layout(plan, 200 * MIB, tmp_path).savings() == choose_layout(plan, 200 * MIB).savings()


def test_each_read_of_a_projection_overlaps_a_matmul(plan):
    flops_at_start, overlapped_flops, flops = {}, [], 0
    for call in choose_layout(plan, 280 * MIB).main.schedule.calls:
        if isinstance(call.kernel, SwapIn):
            flops_at_start[call.kernel.slot] = flops
        elif isinstance(call.kernel, Await) and ".mlp." in call.layer:
            overlapped_flops.append(flops - flops_at_start[call.kernel.slot])
        flops += call.kernel.flops(*call.inputs)
    assert len(overlapped_flops) >= 3 * CONFIG["num_hidden_layers"]
    assert min(overlapped_flops) >= 2 * 256 * CONFIG["hidden_size"] ** 2
