"""`nntrainer train --folds`."""

import copy
from contextlib import closing
from dataclasses import replace

from nntrainer_cli.cli.options import Common, get_provided_flags
from nntrainer_cli.cli.output import print_diagnostic, print_json, print_result, table
from nntrainer_cli.cli.progress import Display
from nntrainer_cli.cli.read_bar import show_read_progress
from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.errors import InputError
from nntrainer_cli.jobs.cross_validation import CrossValidation, cross_validate, extend_workload
from nntrainer_cli.jobs.train import TrainRequest
from nntrainer_cli.memory.plan import make_plan
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.runtime.run import Run, Start
from nntrainer_cli.training.distributed.group import ProcessGroup

_SINGLE_RUN_OPTIONS = ("save", "resume", "smoke", "log", "plot", "profile")


def run_folds(
    common: Common,
    model: CompiledModel,
    workload: Workload,
    start: Start,
    request: TrainRequest,
    fold_count: int,
    group: ProcessGroup,
) -> None:
    """`workload`, `start` and `request` are those of an ordinary run."""
    flags = get_provided_flags()
    for name in filter(flags.__contains__, _SINGLE_RUN_OPTIONS):
        raise InputError(f"{flags[name]} is for a single run, so it cannot go with --folds")
    target = common.target(model, group.core_sharers)
    plan = make_plan(model, extend_workload(model, workload), target, common.memory_options(model))

    def create_run(index: int) -> Run:
        print_diagnostic(f"fold {index + 1}/{fold_count}")
        return common.begin(plan, replace(start, progress=copy.deepcopy(start.progress)), add_up=group.add_up)

    with closing(Display()) as display, show_read_progress(not common.as_json):
        result = cross_validate(
            create_run, replace(request, stops_on_signals=False), fold_count, display, group
        )
    if common.as_json:
        print_json(result.to_json())
    else:
        _print_summary(result)


def _print_summary(result: CrossValidation) -> None:
    sample_count = sum(fold["samples"] for fold in result.folds)
    rows = [(f"{len(result.folds)} folds, {sample_count} samples", "mean", "std", "min", "max")]
    for key, scalar in result.scalars.items():
        values = [fold[key] for fold in result.folds if key in fold]
        title = (
            scalar.title if len(values) == len(result.folds) else f"{scalar.title} (in {len(values)} folds)"
        )
        specification = ".6g" if scalar.format == "d" else scalar.format
        mean, std, low, high = (
            "" if value is None else format(value, specification)
            for value in (*result.compute_statistics(key), min(values), max(values))
        )
        rows.append((title, mean, std, low, high))
    print_result(table(rows))
