"""`nntrainer train`."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from nntrainer_cli.cli.options import COUNT, FILE, Common, model_argument, run_options, weights_option
from nntrainer_cli.cli.output import print_diagnostic, print_json, print_result
from nntrainer_cli.cli.progress import Display, bar_overheads, in_words
from nntrainer_cli.cli.ranks import joined_group
from nntrainer_cli.cli.read_bar import show_read_progress
from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.config.values import format_size
from nntrainer_cli.errors import BudgetError, InputError, warn
from nntrainer_cli.jobs.persistence.outputs import get_weight_paths
from nntrainer_cli.jobs.train import TrainRequest, train
from nntrainer_cli.jobs.workloads import training_workload
from nntrainer_cli.memory.plan import Plan, make_plan
from nntrainer_cli.runtime.metrics import Metrics
from nntrainer_cli.runtime.progress import Progress
from nntrainer_cli.runtime.run import Run, Start
from nntrainer_cli.training.result import TrainResult


@click.command("train")
@model_argument
@weights_option
@click.option(
    "--skip-weights",
    multiple=True,
    metavar="PATTERN",
    help="Do not load the layers that match PATTERN from --weights.",
)
@click.option(
    "--save",
    type=FILE,
    help="Write the weights to this file. The best weights and the checkpoint are written beside it.",
)
@click.option("--resume", is_flag=True, help="Resume training from the checkpoint, if one exists.")
@click.option("--epochs", type=COUNT, metavar="N", help="Override the epoch count of the model file.")
@click.option("--steps", type=COUNT, metavar="N", help="Stop when the run has made N updates.")
@click.option(
    "--folds",
    type=click.IntRange(2, 100),
    metavar="K",
    help="Cross-validate on K folds of the training set, and write no weights.",
)
@click.option("--no-shuffle", is_flag=True, help="Keep the training set in file order.")
@click.option(
    "--smoke", is_flag=True, help="Run a few updates on one synthetic batch, without reading a data set."
)
@click.option(
    "--log",
    type=FILE,
    metavar="FILE.jsonl",
    help="Write the metrics of each epoch to this file, as one line of JSON.",
)
@click.option("--plot", type=FILE, help="Plot the loss and accuracy curves to this .png, .svg or .pdf file.")
@click.option(
    "--compare",
    multiple=True,
    metavar="[NAME=]LOG",
    help="Add the curves of this other run's log to --plot, under NAME.",
)
@click.option("--profile", is_flag=True, help="Print the time per layer and phase.")
@run_options
def command(
    common: Common,
    model: Path,
    skip_weights: tuple[str, ...],
    compare: tuple[str, ...],
    epochs: int | None,
    folds: int | None,
    no_shuffle: bool,
    profile: bool,
    **options: Any,
) -> None:
    """Train and validate each epoch, then test."""
    with joined_group() as group:
        compiled = common.compile(model)
        target, memory_options = common.target(compiled, group.core_sharers), common.memory_options(compiled)
        last_epoch = epochs or compiled.settings.epochs
        request = TrainRequest(
            last_epoch,
            shuffle=not no_shuffle,
            stops_on_signals=True,
            tests_best=True,
            plugins=common.plugins,
            **options,
        )
        smoke = request.smoke
        for option in ["--epochs"] * bool(smoke and epochs) + ["--no-shuffle"] * (smoke and no_shuffle):
            warn(f"{option} has no effect with --smoke, which repeats one batch; --steps says how often")
        if compiled.settings.continue_train and not (request.weights or request.resume or smoke):
            cause = "no effect without --weights, so training starts afresh"
            warn(compiled.settings.about("continue_train", cause))
        draw_plot = _prepare_plot(request, compare, model.name)
        start = _start(compiled, request, skip_weights)
        workload = training_workload(compiled, memory_options, group, last_epoch, smoke)
        workload = workload.needing(*bar_overheads(), *start.memory_overheads)
        if folds:
            from nntrainer_cli.cli.folds import run_folds

            run_folds(common, compiled, workload, start, request, folds, group)
            return
        plan = make_plan(compiled, workload, target, memory_options)
        run = common.begin(plan, start, add_up=group.add_up, profiles=profile)
        with closing(Display()) as display, show_read_progress(not common.as_json):
            result = train(run, request, display, group=group)
    if not result.steps and not result.signal:
        print_diagnostic(f"nothing is left to train: {_why_finished(run.progress, result, last_epoch)}")
    try:
        _report(run, request, result, common.as_json)
    finally:  # a standard output that is full costs no plot
        if draw_plot and result.history and group.leads:
            run.release()
            draw_plot(result)
    if result.signal:
        kept = not smoke and (request.save or compiled.settings.save_path)
        outcome = (
            f"saved to {kept}, and --resume continues it" if kept else "there is no checkpoint to resume"
        )
        print_diagnostic(f"stopped by a signal at update {run.progress.iteration}; {outcome}")
        click.get_current_context().exit(128 + result.signal)
    _check_peak(run.plan, result.peak_rss_bytes)


def _check_peak(plan: Plan, peak_bytes: int) -> None:
    """Raise BudgetError if `peak_bytes`, the highest of all ranks, is over the budget.

    A device's driver is outside the budget and inside the peak, so nothing can be said with one.
    """
    budget_bytes = plan.memory_options.budget_bytes
    if budget_bytes is None or peak_bytes <= budget_bytes or plan.engine.target.device:
        return
    raise BudgetError(
        f"the process peaked at {format_size(peak_bytes)}, which is {format_size(peak_bytes - budget_bytes)} over the "
        f"budget of {format_size(budget_bytes)}; the prediction was {format_size(plan.host_bytes)}. Training "
        "finished, and its output files are saved. The plan does not count what a plug-in allocates, and its "
        "overheads were measured on x86-64 Linux"
    )


def _prepare_plot(
    request: TrainRequest, logs: tuple[str, ...], title: str
) -> Callable[[TrainResult], None] | None:
    """Validate `--plot` and the `logs` of `--compare`. Return a function that draws them with a run's result."""
    if not (path := request.plot):
        if logs:
            raise InputError("--compare needs --plot")
        return None
    from nntrainer_cli.cli.curves import Curves, check_plot, parse_logs, write_plot
    from nntrainer_cli.formats.atomic import hold_locks

    check_plot(path)
    others = parse_logs(logs, [path, request.log])
    click.get_current_context().with_resource(hold_locks())  # the plot is drawn after the job ends

    def draw_plot(result: TrainResult) -> None:
        records = (record.to_json() | {"best_epoch": result.best_epoch} for record in result.history)
        name = request.log.stem if request.log else "this run"
        write_plot(path, title, [Curves(name, records, result.stopped_early), *others])

    return draw_plot


def _start(model: CompiledModel, request: TrainRequest, skip: tuple[str, ...]) -> Start:
    if not (weights := request.weights):
        if skip:
            warn("--skip-weights has no effect without --weights")
        return Start({})
    from nntrainer_cli.jobs.persistence.weights import load_weights

    return load_weights(model, weights, skip, trains=True)


def _why_finished(progress: Progress, result: TrainResult, last_epoch: int) -> str:
    if progress.epoch >= last_epoch:
        return f"epoch {progress.epoch} is done; raise --epochs to go on"
    if result.stopped_early:
        return f"the run stopped early, after epoch {progress.epoch}; raise early_stopping_patience to go on"
    return f"{progress.iteration - progress.first_iteration} updates are done; raise --steps to go on"


def _report(run: Run, request: TrainRequest, result: TrainResult, as_json: bool) -> None:
    metrics = replace(result, history=()).to_json()
    if run.profile is not None:
        from nntrainer_cli.cli.profile import profile_rows, profile_table

        metrics["profile"] = profile_rows(run.profile, result.steps)
        if not as_json:
            print_result(profile_table(metrics["profile"]))
    if as_json:
        print_json(metrics | {"history": (record.to_json() for record in result.history)})
    else:
        _show_scores(run.plan.model, request, result)
        _show_costs(run.plan, result)


def _show_scores(model: CompiledModel, request: TrainRequest, result: TrainResult) -> None:
    """Those of the last weights and, if they are others, those of the best."""

    def show(**sets: Metrics | None) -> None:
        for split_name, metrics in sets.items():
            if metrics:
                print_result(f"{split_name:7}{in_words(metrics)} ({metrics.samples} samples)")

    if result.history and not request.smoke:
        last, settings = result.history[-1], model.settings
        last_path, best_path = get_weight_paths(settings, request.save)
        is_best = result.best_epoch == last.epoch
        defaults = settings.save_best_path, settings.save_path
        used = next((path for path in defaults if path and path.exists()), None)

        def kept_in(path: Path | None) -> str:
            use = ", which infer and eval use" * (path == used)
            return f", in {os.path.normpath(path)}{use}" if path else ", not saved"

        path = best_path if is_best and best_path else last_path
        print_result(f"last   weights of epoch {last.epoch}{', the best' * is_best}{kept_in(path)}")
        show(train=result.train, valid=result.valid, test=result.test)
        if result.best_epoch and not is_best:
            hint = "; 'save_best_path' would keep them" * (not best_path)
            print_result(f"best   weights of epoch {result.best_epoch}{kept_in(best_path)}{hint}")
            show(valid=result.best_valid, test=result.best_test)
    else:
        show(train=result.train, valid=result.valid, test=result.test)


def _show_costs(plan: Plan, result: TrainResult) -> None:
    step_ms = result.step_ms
    each = "" if step_ms is None else f", {step_ms:{'.3g' if step_ms < 100 else '.0f'}} ms each"
    each += f", {result.tokens_per_s:.0f} tokens/s" if result.tokens_per_s else ""
    early = ", stopped early" if result.stopped_early else ""
    device = plan.engine.target.device
    engine = plan.engine.describe() + ("" if device else f" with {plan.engine.threads} thread(s)")
    engine += f" in each of {plan.workload.ranks} ranks" if plan.workload.ranks > 1 else ""
    print_result(f"time   {result.steps} updates in {result.seconds:.1f} s{each}, on {engine}{early}")
    peak, predicted = format_size(result.peak_rss_bytes), format_size(plan.host_bytes)
    if device:
        on_device = f"memory {format_size(plan.device_bytes)} on the device"
        print_result(f"{on_device}, process peak {peak} with the driver (predicted {predicted} without)")
    else:
        print_result(
            f"memory arena {format_size(result.arena_bytes)}, process peak {peak} (predicted {predicted})"
        )
