"""Scoring a run's weights on labelled data."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import Data, DataSections, Preprocessing
from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.data.progress import report_progress
from nntrainer_cli.errors import InputError, quietly, warn
from nntrainer_cli.jobs.persistence.preprocessing import get_preprocessing
from nntrainer_cli.jobs.workloads import plain_workload, reading, sections_within
from nntrainer_cli.memory.plan import MemoryOptions
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.runtime.metrics import MetricAccumulator, MetricCollection, Metrics
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.tasks.task import Task
from nntrainer_cli.training.batching import create_batcher, select_batcher
from nntrainer_cli.training.data_loader import Samples
from nntrainer_cli.training.trainer import Trainer

if TYPE_CHECKING:
    from nntrainer_cli.data.caller_data import RecordBatches


def evaluation_workload(
    model: CompiledModel,
    memory_options: MemoryOptions,
    data: Path | None,
    preprocessing: Preprocessing | None,
) -> Workload:
    require_loss(model)
    mode = select_batcher(model).scoring_mode
    workload = replace(plain_workload(model, mode), smaller_batches=1)
    workload = workload.needing(model.estimate_metric_memory(), model.estimate_task_memory())
    if baseline_bytes := sum(task.estimate_baseline_memory() for task in model.tasks):
        workload = workload.needing(MemoryOverhead("baselines", baseline_bytes))
    if mode == "score":
        workload = workload.needing(model.data.names_overhead(preprocessing))
    return reading(workload, model, memory_options, [data] if data else [], opens_first=True)


def require_loss(model: CompiledModel) -> None:
    if not model.graph.labels:
        raise model.settings.error(None, "there is no loss to evaluate; set 'loss' in [Model]")


def _open_data(run: Run, sections: DataSections, path: Path | None) -> Data:
    """Open `path`, else the test set, else the validation set, as the only set."""
    split_name = next((name for name in ("test", "valid") if name in sections.split_names), "")
    if not (path or split_name):
        raise InputError(
            f"{run.plan.model.file.path}: there is no [test_set] or [valid_set]; pass --data PATH"
        )
    known = sections.for_use(get_preprocessing(run), run.seed)
    return sections.open_path(path, known) if path else sections.open(run.seed, known, [split_name])


def _open_training_set(
    run: Run, sections: DataSections, preprocessing: Preprocessing, stack: ExitStack
) -> Dataset | None:
    """Open it for a baseline, without the warnings that training has given."""
    if "train" not in sections.split_names:
        return None
    try:
        with quietly():
            return stack.enter_context(closing(sections.open(run.seed, preprocessing, ["train"]))).sets[
                "train"
            ]
    except InputError as error:
        warn(f"no baseline is fitted, since the training set cannot be read: {error}")
        return None


@contextmanager
def open_evaluation(
    run: Run, data: Path | Samples | None, records: RecordBatches | None = None, exact_match: bool = False
) -> Iterator[tuple[Samples, Sequence[Task], MetricCollection]]:
    """Allocate the run. Yield `data`, by default the test or validation set, with its tasks and their metrics.

    `records` replace the test set. `exact_match` needs a plan that generates.
    """
    sections = sections_within(run.plan, {"test": records} if records else None)
    preprocessing = get_preprocessing(run)
    with ExitStack() as stack:
        if data is None or isinstance(data, Path):
            opened = stack.enter_context(closing(_open_data(run, sections, data)))
            (data,), preprocessing = opened.sets.values(), opened.preprocessing
        batcher = create_batcher(run)
        batcher.expect_pass(batcher.scoring_mode, data)
        tasks = run.plan.model.bind_tasks(preprocessing, [data])
        open_training_set = partial(_open_training_set, run, sections, preprocessing, stack)
        collection = MetricCollection(
            {task.head.name: task.create_evaluation_metrics(open_training_set) for task in tasks},
            {task.head.name: task.decision_rule.convert_batch for task in tasks if task.decision_rule},
        )
        run.allocate()
        for node in run.plan.model.graph.nodes if isinstance(data, Dataset) and data.is_split_off else ():
            if "validation_coefficients" in node.weights:
                from nntrainer_cli.jobs.held_out import use_validation_coefficients

                stack.enter_context(use_validation_coefficients(run, node))
        if exact_match:
            from nntrainer_cli.jobs.exact_match import score_exact_match

            match_metric = score_exact_match(run, data)
            collection = MetricCollection(
                {name: [*each, match_metric] for name, each in collection.metrics.items()}
            )
        yield data, tasks, collection


def score_samples(run: Run, data: Samples, collection: MetricCollection) -> Metrics:
    """Call it inside `open_evaluation`."""
    batcher, accumulator = create_batcher(run), MetricAccumulator()
    for totals in Trainer(batcher).evaluate(
        "test", data, range(data.samples), collection, batcher.scoring_mode
    ):
        accumulator.merge(totals)
        report_progress("evaluating", "samples", accumulator.samples, data.samples)
    skipped_rows = data.skipped_rows if isinstance(data, Dataset) else 0
    result = replace(collection.compute(accumulator), skipped_rows=skipped_rows)
    return (
        replace(result, values={**result.values, "head": next(iter(result.heads))})
        if result.heads
        else result
    )


def evaluate(
    run: Run,
    data: Path | Samples | None = None,
    records: RecordBatches | None = None,
    exact_match: bool = False,
) -> tuple[Metrics, MetricCollection]:
    """Return the result, and the metrics that gave it and can present it. By default on the test or validation set."""
    with open_evaluation(run, data, records, exact_match) as (samples, _, collection):
        return score_samples(run, samples, collection), collection
