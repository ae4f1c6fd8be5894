"""Fitting what a task stores beside the weights, such as a threshold, on the validation set."""

from collections.abc import Callable, Iterable

import numpy as np

from nntrainer_cli.compiler.options import Mode
from nntrainer_cli.formats.sources import array_source
from nntrainer_cli.jobs.persistence.preprocessing import get_preprocessing
from nntrainer_cli.runtime.metrics import get_batch
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.tasks.metrics.metric import Batch
from nntrainer_cli.tasks.task import Task
from nntrainer_cli.training.batching import create_batcher
from nntrainer_cli.training.data_loader import Samples


def _calibrate_weights(run: Run, task: Task, batches: Iterable[Batch], sample_count: int) -> None:
    """The weights are reset before `batches` are computed, so that calibrating twice changes nothing."""
    weights = {role: task.head.node.weights[role] for role in task.calibrated_weights}
    run.write({each.name: array_source(np.ones(each.shape, np.float32)) for each in weights.values()})
    values = task.calibrate_weights(batches, sample_count)
    run.write({weights[role].name: array_source(array) for role, array in values.items()})


def create_calibrator(run: Run, valid: Samples | None) -> Callable[[], None]:
    """Return a function that calibrates the run's tasks on `valid`, for the weights as they are when it is called."""
    model = run.plan.model
    for task in (each for each in model.tasks if each.needs_calibration):
        task.check_calibration(valid.samples if valid else None, model.settings)
    if valid is None:
        return lambda: None
    create_batcher(run).expect_pass("score", valid)
    return bind_calibrator(run, valid, "score")


def bind_calibrator(run: Run, valid: Samples, mode: Mode) -> Callable[[], None]:
    """As `create_calibrator`, without its checks. In the `mode` eval, `valid` may hold cached features."""
    batcher, tasks = create_batcher(run), [task for task in run.plan.model.tasks if task.needs_calibration]

    def calibrate() -> None:
        for task in tasks:
            batches = (get_batch(program, task.head.label_index) for program in batcher.run_pass(mode, valid))
            if task.calibrated_weights:
                _calibrate_weights(run, task, batches, valid.samples)
            else:
                run.preprocessing = task.calibrate(batches, valid.samples, get_preprocessing(run))

    return calibrate
