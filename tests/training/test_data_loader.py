"""Prefetching is kept where it saves time, and changes no sample."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from nntrainer_cli.runtime.run import Run
from nntrainer_cli.training import data_loader
from tests.support import plan_of
from tests.training.runs import write_run


@pytest.mark.parametrize(("hidden_seconds", "stays"), [(0, True), (2, False)])
def test_the_thread_stays_only_if_it_saves_time(tmp_path, monkeypatch, hidden_seconds, stays):
    """On a made-up clock, a direct read takes a second, and one in the thread delays the step as given."""
    in_thread = []

    class Numbers:
        samples = 8 * 30

        def read(self, indices, inputs, labels, epoch):
            in_thread.append(threading.current_thread() is not threading.main_thread())
            inputs[0][...] = indices[:, None, None, None]

    def clock():
        return sum(hidden_seconds if threaded else 1 for threaded in in_thread)

    plan = plan_of(write_run(tmp_path))
    run = Run(plan.for_workload(replace(plan.workload, prefetch_limit_bytes=1 << 20)))
    monkeypatch.setattr(data_loader.time, "perf_counter", clock)
    program, loader, seen = run.program("train", 8), data_loader.EpochDataLoader(run, Numbers(), 1, 0), []
    for start in range(0, Numbers.samples, 8):
        loader.fill(program, start, start + 8)
        seen += program.inputs[0][:, 0, 0, 0].tolist()
    loader.close()
    assert np.array_equal(seen, data_loader.epoch_order(Numbers.samples, 0, 1, 0, Numbers.samples))
    assert len(in_thread) == 30
    assert any(in_thread)
    assert in_thread[-1] == stays
