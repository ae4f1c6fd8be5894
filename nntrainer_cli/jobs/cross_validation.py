"""`train --folds`: the metrics of what `train` would give, on samples that it has not seen."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import Data, Dataset, Preprocessing
from nntrainer_cli.data.disk_arrays import CHUNK_BYTES
from nntrainer_cli.data.splitting.folds import Fold
from nntrainer_cli.errors import InputError, quietly
from nntrainer_cli.jobs.calibration import create_calibrator
from nntrainer_cli.jobs.evaluate import evaluate
from nntrainer_cli.jobs.persistence.preprocessing import get_preprocessing
from nntrainer_cli.jobs.temporary import train_temporarily
from nntrainer_cli.jobs.train import TrainRequest
from nntrainer_cli.jobs.workloads import sections_within
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.system import overheads
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.tasks.metrics.metric import Scalar
from nntrainer_cli.training.batching import select_batcher
from nntrainer_cli.training.distributed.group import ProcessGroup
from nntrainer_cli.training.loop import Observer


@dataclass(frozen=True)
class CrossValidation:
    #: By metric name, or `HEAD:NAME` with several heads.
    scalars: Mapping[str, Scalar]
    #: For each fold, the values of those that are defined on it, and its `samples`.
    folds: Sequence[Mapping[str, float]]

    def compute_statistics(self, key: str) -> tuple[float, float | None]:
        """Return the mean over the folds that have `key`, and the sample standard deviation if there are several."""
        values = [fold[key] for fold in self.folds if key in fold]
        mean = sum(values) / len(values)
        squares = sum((value - mean) ** 2 for value in values)
        return mean, math.sqrt(squares / (len(values) - 1)) if len(values) > 1 else None

    def to_json(self) -> dict[str, Any]:
        means, deviations = zip(*map(self.compute_statistics, self.scalars), strict=True)
        return {
            "mean": dict(zip(self.scalars, means, strict=True)),
            "std": dict(zip(self.scalars, deviations, strict=True)),
            "folds": list(self.folds),
        }


def extend_workload(model: CompiledModel, training: Workload) -> Workload:
    """Return the `training` workload with what scoring a fold adds."""
    if not model.data.training_section:
        raise InputError(f"{model.file.path}: --folds needs a [train_set]")
    modes = tuple(dict.fromkeys((*training.modes, select_batcher(model).scoring_mode)))
    # Three splits are open at once, each with its own arrays and features.
    array_count = len(model.signature.inputs) + len(model.signature.labels) + 2
    fold_bytes = 3 * array_count * CHUNK_BYTES + overheads.CROSS_VALIDATION_BYTES
    if model.data.split_names == ("train",):
        fold_bytes += overheads.DUPLICATE_SEARCH_CODE_BYTES + overheads.DUPLICATE_SEARCH_BYTES
    return replace(training, modes=modes).needing(
        model.estimate_metric_memory(), model.estimate_task_memory(), MemoryOverhead("folds", fold_bytes)
    )


def _open_sets(run: Run, fold: Fold, files: ExitStack) -> tuple[dict[str, Dataset], Dataset]:
    """Return the sets to train with, and the fold. The features are fitted on the training set alone."""
    sections = sections_within(run.plan)

    def open_part(part: Literal["test", "valid", "both"], known: Preprocessing) -> Data:
        return files.enter_context(
            closing(sections.open(run.seed, known, None, True, fold._replace(part=part)))
        )

    has_split = bool(sections.training_section and sections.training_section.valid_split)
    data = open_part("both" if has_split else "test", sections.for_training(get_preprocessing(run)))
    run.preprocessing = known = data.preprocessing
    sets = {"train": data.sets["train"]}
    if has_split:
        with quietly():
            sets["valid"], data = open_part("valid", known).sets["valid"], open_part("test", known)
    elif "valid" in sections.split_names:
        sets |= files.enter_context(closing(sections.open(run.seed, known, ["valid"]))).sets
    return sets, data.sets["valid"]


def _score_fold(
    run: Run, request: TrainRequest, fold: Fold, observer: Observer, group: ProcessGroup
) -> Iterator[tuple[str, Scalar, float]]:
    model = run.plan.model
    with ExitStack() as files:
        sets, test_set = _open_sets(run, fold, files)
        train_temporarily(run, request, observer, sets, group, bool(model.settings.save_best_path))
        if any(task.needs_calibration for task in model.tasks):
            create_calibrator(run, sets.get("valid"))()
        result, collection = evaluate(run, test_set)
    yield "samples", Scalar("samples", "samples"), result.samples
    yield "loss", Scalar("loss", "loss"), result.loss
    for head, metrics in collection.metrics.items():
        own_loss = [Scalar("loss", "loss")] if result.heads else []
        for scalar in (*own_loss, *(scalar for metric in metrics for scalar in metric.scalars)):
            key = f"{head}:{scalar.name}" if result.heads else scalar.name
            if (value := result.get_value(key)) is not None:
                yield key, scalar._replace(title=f"{head}: {scalar.title}") if result.heads else scalar, value


def cross_validate(
    create_run: Callable[[int], Run],
    request: TrainRequest,
    fold_count: int,
    observer: Observer,
    group: ProcessGroup,
) -> CrossValidation:
    """`create_run` returns a new run for the fold with the given index. No file is written."""
    scalars, folds = dict[str, Scalar](), []
    for index in range(fold_count):
        with quietly() if index else nullcontext():  # Later folds would repeat the warnings.
            values = list(_score_fold(create_run(index), request, Fold(index, fold_count), observer, group))
        gc.collect()  # The run's arena must go before the next is allocated.
        scalars |= {key: scalar for key, scalar, _ in values if key != "samples"}
        folds.append({key: value for key, _, value in values})
    return CrossValidation(scalars, folds)
