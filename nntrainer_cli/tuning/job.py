"""The steps of `tune`."""

import tempfile
import time
import zlib
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.config.model_file import create_model_file
from nntrainer_cli.errors import InputError, RunError, StopTraining, warn
from nntrainer_cli.formats.atomic import hold_locks
from nntrainer_cli.interchange.backbones import compile_with_backbones
from nntrainer_cli.jobs.options import Options
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.training.distributed.group import ProcessGroup
from nntrainer_cli.tuning.assembly import assemble_result
from nntrainer_cli.tuning.output import OutputDirectory
from nntrainer_cli.tuning.ranking import find_comparable_monitor, get_ranking
from nntrainer_cli.tuning.ranks import RankPool
from nntrainer_cli.tuning.request import Sizes, TrialRecord, TuneObserver, TuneRequest, TuneResult
from nntrainer_cli.tuning.scoring import combine_scores
from nntrainer_cli.tuning.search import Search, Trial
from nntrainer_cli.tuning.sections import compile_sections, copy_sections, read_editable_sections, set_key
from nntrainer_cli.tuning.selection import find_reference, list_candidates, select_trial
from nntrainer_cli.tuning.session import Session
from nntrainer_cli.tuning.space import Point, Space
from nntrainer_cli.tuning.store import Store
from nntrainer_cli.tuning.trial import Job, JobResult
from nntrainer_cli.tuning.workers import WorkerPool
from nntrainer_cli.version import __version__

_VALID_FRACTION = 0.15


def _read_model(request: TuneRequest) -> tuple[CompiledModel, CompiledModel, Space]:
    """Return the model as it is written, and as the search sees it: with a validation set and without a test set."""
    sections = read_editable_sections(request.model, request.overrides)
    if "train_set" not in sections:
        raise InputError(f"{request.model}: there is no [train_set] to tune on")
    if "valid_set" not in sections and "valid_split" not in sections["train_set"]:
        set_key(sections, "train_set", "valid_split", _VALID_FRACTION)
    written = compile_with_backbones(create_model_file(request.model, copy_sections(sections)))
    if reason := written.why_untrainable():
        raise written.settings.error(None, reason)
    while True:
        model = compile_sections(request.model, sections)
        space = Space(model, sections, request.ranges, request.only_ranges)
        if not (monitor := find_comparable_monitor(model, space)):
            return written, model, space
        set_key(sections, "model", "monitor", monitor)


def _compute_identity(session: Session) -> str:
    """Return a checksum of all that the trials depend on."""
    request, sections = session.request, session.space.sections
    keys = [
        (name, key, each.text(key))
        for name, each in sections.items()
        for key in each.entries
        if name != "test_set"
    ]
    limits = request.export_limits, session.planner.memory_options.budget_bytes, session.has_ensembles
    parts = (
        __version__,
        keys,
        session.data.fingerprint,
        session.seed,
        request.ranges,
        request.only_ranges,
        limits,
    )
    return f"{zlib.crc32(ascii(parts).encode()):08x}"


def _create_record(trial: Trial, reference: Trial | None, maximizes: bool) -> TrialRecord:
    """The value of a trial that lacks some folds is shifted by what those folds add to the `reference`."""
    error = trial.score.error if trial.scores else next(filter(None, reversed(trial.curve)), None)
    if error is not None and reference:
        error += reference.score.error - combine_scores(reference.scores[: max(1, len(trial.scores))]).error
    value = None if error is None or trial.status == "failed" else -error if maximizes else error
    return TrialRecord(
        trial.index, trial.status, value, len(trial.scores), trial.sizes, trial.point, trial.reason
    )


def _run_search(
    session: Session, store: Store, pool: WorkerPool | RankPool, observer: TuneObserver
) -> list[Trial]:
    def check_point(index: int, point: Point) -> tuple[Sizes | None, str]:
        return (sizes, "") if (sizes := store.find_sizes(index, point)) else session.check_point(point)

    maximizes, fold_count = get_ranking(session.model)[1] == "max", session.data.fold_count
    search = Search(
        session.space,
        session.anchor,
        check_point,
        fold_count,
        session.data.valid_sample_count,
        maximizes,
        session.seed,
        session.request.trial_count,
    )

    def record_result(job: Job, result: JobResult) -> None:
        search.record_result(job, result)
        session.record_result(job, result)

    def record_new_result(job: Job, result: JobResult) -> None:
        store.add_result(job, search.trials[job.trial].sizes, result)
        record_result(job, result)

    # Stored results are read however late it is.
    reported_count, is_replaying = 0, bool(store.job_count)
    while True:
        is_open = not pool.is_full and (is_replaying or time.monotonic() < session.get_deadline())
        if is_open and (job := search.start_job()):
            if stored := store.find_result(job):
                record_result(job, stored)
            elif session.has_time_for(job):
                pool.submit_job(job)
            else:
                record_new_result(job, JobResult("skipped"))
            is_replaying &= stored is not None
        elif not (is_open and search.propose_trial()):
            if not pool.is_busy:
                return search.trials
            for finished in pool.collect_results():
                record_new_result(*finished)
        if reported_count < len(final := search.trials[: search.final_count]):
            for trial in final[reported_count:]:
                observer.trial_done(_create_record(trial, find_reference(final), maximizes))
            reported_count = len(final)
            store.remove_files(
                {each.index for each in final} - {each.index for each in list_candidates(final)}
            )


def _select_first_trial(session: Session, trials: Sequence[Trial], directory: Path) -> Trial:
    """Return the trial that the result starts from. Raises RunError if none has weights."""
    limit = f"--time-limit {session.request.time_limit_seconds or 0:g}"
    stored = [each for each in trials if each.create_job(0).get_weights_path(directory).exists()]
    if reference := find_reference(stored):
        if reference.index and trials[0].status == "unfinished":
            warn(
                f"the untouched model file did not finish within {limit}, so the result was not compared with it"
            )
        complete_count = sum(each.status != "rejected" for each in trials)
        return select_trial(list_candidates(stored), reference, complete_count)
    if interrupted := next((each for each in stored if each.status == "unfinished"), None):
        warn(f"no trial finished within {limit}, so the result is only partly trained; raise the limit")
        return interrupted
    if failed := next((each for each in trials if each.status == "failed"), None):
        raise RunError(f"no trial finished. Trial {failed.index} failed: {failed.reason}")
    raise RunError(f"{limit} ended before the first update; raise it")


def _finish_search(session: Session, trials: Sequence[Trial], output: OutputDirectory) -> TuneResult:
    directory, (metric, goal) = output.store.directory, get_ranking(session.model)
    first = _select_first_trial(session, trials, directory)
    stored = [each for each in trials if each.create_job(0).get_weights_path(directory).exists()]
    assembly = assemble_result(session, first, stored, directory)
    reference = find_reference(trials)
    records = [_create_record(trial, reference, goal == "max") for trial in trials]
    result = TuneResult(
        output.model,
        output.weights,
        output.table,
        output.plot,
        metric,
        goal,
        assembly.score and (-assembly.score.error if goal == "max" else assembly.score.error),
        records[0].value if trials[0].scores else None,
        max(1, len(first.scores)),
        [member.trial.index for member in assembly.members],
        assembly.weight_bytes,
        {name: each.default for name, each in session.space.dimensions.items()},
        records,
        0.0,
    )
    budget_bytes = session.planner.memory_options.budget_bytes
    is_overridden = session.model.settings.memory_budget not in (None, budget_bytes)
    output.write_result(assembly, result, {"memory_budget": str(budget_bytes)} if is_overridden else {})
    return replace(result, seconds=time.monotonic() - session.request.start_time)


def tune(
    request: TuneRequest,
    options: Options,
    observer: TuneObserver | None = None,
    group: ProcessGroup | None = None,
    memory_overheads: Sequence[MemoryOverhead] = (),
) -> TuneResult:
    """Search, and write the trained result. Every rank of `group` calls it, and gets the result.

    `options.threads` are the cores to use. `memory_overheads` are what the caller will add to the process.
    """
    observer, group = observer or TuneObserver(), group or ProcessGroup()
    if not (request.time_limit_seconds or request.trial_count):
        raise InputError("a search needs an end: pass --time-limit SECONDS, --trials N or both")
    with hold_locks(), ExitStack() as files:
        written, model, space = _read_model(request)
        output = OutputDirectory(request, written) if group.leads else None
        del written
        session = Session(request, model, space, options, group, memory_overheads, files)
        if output:
            output.open_search(_compute_identity(session))
            observer.search_started(get_ranking(model)[0], session.data.fold_count, output.store.job_count)
        with suppress(StopTraining):  # No trial starts then.
            session.cache_features()
        directory = (
            output.store.directory if output else Path(files.enter_context(tempfile.TemporaryDirectory()))
        )
        prepare_job = partial(session.prepare_job, directory)
        ranks, result = RankPool(prepare_job, group, directory), None
        if output:
            with closing(WorkerPool(prepare_job, session.worker_count, session.capacity_bytes)) as workers:
                trials = _run_search(session, output.store, ranks if group.size > 1 else workers, observer)
            result = _finish_search(session, trials, output)
        while ranks.collect_results():  # The leader has no jobs left, which ends the loop of the others.
            pass
        result = group.gather(result)[0]
        assert result
        return result
