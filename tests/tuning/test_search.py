"""The decisions of a search, on made-up results."""

import random
import zlib

import pytest

from nntrainer_cli.tuning.request import Sizes
from nntrainer_cli.tuning.scoring import Score
from nntrainer_cli.tuning.search import Search, Trial
from nntrainer_cli.tuning.sections import compile_sections, read_editable_sections
from nntrainer_cli.tuning.selection import list_candidates, select_trial
from nntrainer_cli.tuning.space import Space
from nntrainer_cli.tuning.trial import JobResult
from tests.support import write_ini
from tests.tuning.support import MODEL


def create_space(directory, text=MODEL, ranges=None):
    sections = read_editable_sections(path := write_ini(directory, text), {})
    return Space(compile_sections(path, sections), sections, ranges or {}, False)


def simulate_job(job):
    """The error is a hash of the point and the fold."""
    errors = [1 + zlib.crc32(repr((job.point, job.fold, step)).encode()) / 2**32 for step in range(3)]
    for index, threshold in enumerate(job.thresholds):
        if errors[index] > threshold:
            return JobResult("stopped", errors[: index + 1])
    return JobResult("complete", errors[:2], Score(errors[2], errors[2:], 10))


def run_search(space, worker_count):
    """Jobs finish in a random order."""
    search, running = Search(space, {}, lambda *_: (Sizes(1, 1), ""), 5, 1000, False, 0, 60), []
    generator = random.Random(worker_count)
    while True:
        if len(running) < worker_count and (job := search.start_job()):
            running.append(job)
        elif not (len(running) < worker_count and search.propose_trial()):
            if not running:
                return [(trial.point, trial.status, trial.scores, trial.curve) for trial in search.trials]
            job = running.pop(generator.randrange(len(running)))
            search.record_result(job, simulate_job(job))


def test_the_trials_do_not_depend_on_the_order_in_which_jobs_finish(tmp_path):
    space = create_space(tmp_path, ranges={"optimizer.beta1": "0.5..0.95"})
    trials = run_search(space, 1)
    assert trials[0][:2] == ({}, "complete") and len({repr(trial[0]) for trial in trials}) == 60
    assert {trial[1] for trial in trials} == {"complete", "stopped"}
    assert all(0.5 <= trial[0]["optimizer.beta1"] <= 0.95 for trial in trials[1:])
    assert trials == run_search(space, 3) == run_search(space, 16)


@pytest.mark.parametrize(
    ("errors", "accuracy", "expected"),
    [((0.9, 1.9, 2.8, 3.9), 0.9, 1), ((0.1, 2.9, 2.0, 4.5), 0.9, 0), ((0.9, 1.9, 2.8, 3.9), 0.8, 0)],
    ids=["consistently better", "better by chance", "less accurate"],
)
def test_the_first_trial_is_displaced_only_by_evidence(errors, accuracy, expected):
    scores = Score(2.5, (1, 2, 3, 4), 400, 0.9), Score(sum(errors) / 4, errors, 400, accuracy)
    trials = [Trial(index, {}, None, "complete", scores=[score]) for index, score in enumerate(scores)]
    assert select_trial(list_candidates(trials), trials[0], 2).index == expected


def get_widths(space, **point):
    graph = compile_sections(space.path, space.create_sections(point)).graph
    return [node.output_dims[0].width for node in graph.nodes if node.weights]


def test_width_and_depth_leave_the_head_and_follow_named_connections(tmp_path):
    skip = "[second]\ntype = fully_connected\nunit = 8\nactivation = relu\n"
    skip += "[both]\ntype = concat\naxis = 3\ninput_layers = input, second\n[output]"
    space = create_space(tmp_path, MODEL.replace("[output]", skip))
    assert get_widths(space, width=64) == [64, 32, 3]
    assert get_widths(space, depth=1) == [16, 8, 8, 3]
    assert get_widths(space, width=8, depth=-1) == [8, 3]


def test_a_range_replaces_the_dimension_that_sets_its_key(tmp_path):
    space = create_space(tmp_path, ranges={"hid*.unit": "4..64"})
    assert "width" not in space.dimensions
    assert space.dimensions["hid*.unit"].values == [4, 6, 8, 11, 16, 23, 32, 45, 64]


def test_an_autoencoder_keeps_its_bottleneck_and_its_window(tmp_path):
    layers = {"encode": 16, "narrow": 2, "decode": 16, "output": 8}
    text = "[Model]\nloss = mse\n[Optimizer]\n[train_set]\ntype = csv\npath = log.csv\nwindow = 4\n"
    text += "false_alarm_rate = 0.1\nvalid_split = 0.2\n[input]\ntype = input\ninput_shape = 8\n"
    text += "".join(f"[{name}]\ntype = fully_connected\nunit = {unit}\n" for name, unit in layers.items())
    space = create_space(tmp_path, text)
    assert get_widths(space, width=32) == [32, 2, 32, 8] and "window" not in space.dimensions
