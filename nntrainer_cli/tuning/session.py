"""The state of a search in one process: the model, its space, the open data and the clock."""

import gc
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.jobs.options import Options
from nntrainer_cli.jobs.workloads import sections_within
from nntrainer_cli.memory.plan import Plan
from nntrainer_cli.memory.process import available_bytes, rss_bytes
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.system import overheads
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.training.distributed.group import ProcessGroup
from nntrainer_cli.tuning.architecture import get_window
from nntrainer_cli.tuning.candidates import Candidates, FeatureCache
from nntrainer_cli.tuning.data import TrialData
from nntrainer_cli.tuning.ensemble import supports_ensembles
from nntrainer_cli.tuning.planner import Planner
from nntrainer_cli.tuning.request import Sizes, TuneRequest
from nntrainer_cli.tuning.space import Point, Space
from nntrainer_cli.tuning.timing import TimeLimit, estimate_seconds
from nntrainer_cli.tuning.trial import Job, JobResult, Training
from nntrainer_cli.tuning.workers import estimate_process_sizes


class Session:
    """Opening it finds the first model that fits the limits, and reads the data."""

    def __init__(
        self,
        request: TuneRequest,
        model: CompiledModel,
        space: Space,
        options: Options,
        group: ProcessGroup,
        memory_overheads: Sequence[MemoryOverhead],
        files: ExitStack,
    ) -> None:
        self.request, self.model, self.space, self.seed = request, model, space, options.seed
        self._files, self.time_limit = files, TimeLimit(request)
        self._machine = options.target(model, group.core_sharers)
        memory_options = options.memory_options(model)
        own = MemoryOverhead("tuning", overheads.TUNING_BYTES + model.overhead().size_bytes)
        self.planner = Planner(
            replace(self._machine, threads=1),
            memory_options,
            request.export_limits,
            [own, *group.memory_overheads(), *memory_overheads],
        )
        self.has_ensembles = request.max_members > 1 and supports_ensembles(model, space.sections)
        self.candidates = Candidates(space, self.planner, self.has_ensembles)
        self.anchor = self.candidates.find_anchor()
        plan = self.candidates.plan_point(self.anchor).plan
        is_budgeted = memory_options.budget_bytes is not None
        decodes_files = plan.workload.max_worker_count is None
        sections = sections_within((decodes_files and self._plan_with_all_threads(plan)) or plan)
        with self.time_limit.limit_reading():
            self.data = files.enter_context(closing(TrialData(plan.model, sections, self.seed, is_budgeted)))
        self._select_windows(plan.model)
        self.data.get_variant(plan.model)
        #: For the process tree.
        self.capacity_bytes = memory_options.budget_bytes or (available_bytes() or math.inf) + rss_bytes()
        #: A forked process cannot use the driver of a device, or MPI.
        self.worker_count = 1 if self._machine.device or group.size > 1 else self._machine.threads
        # The thread count changes the last bits of sums, so a search that must repeat gives each trial one.
        may_use_threads = not request.trial_count and self._needs_all_threads(plan)
        if may_use_threads and (threaded := self._plan_with_all_threads(plan)):
            self.planner.target, self.worker_count = threaded.engine.target, 1
            self.candidates.clear_plans()
        self.time_limit.adapt_to_load()
        self._features = FeatureCache()
        #: By trial: the rough time of a fold.
        self._estimated_seconds: dict[int, float] = {}
        #: The networks that the result may have so far, which decides how long writing it takes.
        self._member_count = 0

    def _select_windows(self, model: CompiledModel) -> None:
        if not (dimension := self.space.dimensions.get("window")):
            return
        models = {
            each: self.candidates.compile_point({**self.anchor, "window": each}) for each in dimension.values
        }
        windows = [each for each in self.data.select_windows(models) if each in dimension.values]
        if dimension.default is None and (
            dropped := sorted(set(dimension.values) - {*windows, get_window(model)})
        ):
            cause = f"the windows {', '.join(map(str, dropped))} cannot be validated on the same labels"
            if not windows:
                raise InputError(f"--range train_set.window: {cause}")
            warn(f"--range train_set.window: {cause}, so they are not tried")
        self.space.restrict_dimension("window", windows)

    def _needs_all_threads(self, plan: Plan) -> bool:
        """Whether the budget has no capacity for two workers, or a trial on one thread would take much of the time."""
        own_bytes, worker_bytes = estimate_process_sizes(plan)
        if self.worker_count == 1 or own_bytes + 2 * worker_bytes > self.capacity_bytes:
            return True
        return self._estimate_seconds(plan) > self.time_limit.remaining_seconds / 3

    def _estimate_seconds(self, plan: Plan) -> float:
        return estimate_seconds(plan, self.data.get_variant(plan.model).folds[0]["train"].samples)

    def _plan_with_all_threads(self, plan: Plan) -> Plan | None:
        """Return None if that plan does not fit, or if there is one core."""
        if self._machine.threads == 1:
            return None
        threaded = self.planner.plan_training(plan.model, self.has_ensembles, self._machine)
        return threaded if threaded.fits else None

    def cache_features(self) -> None:
        """Run the frozen layers once for all trials. Raises StopTraining if the time runs out."""
        plan = self.candidates.plan_point(self.anchor).plan
        if plan.compile_options.frozen_front:
            sets = self.data.get_variant(plan.model).get_sets(0)
            threaded = None if self.request.trial_count else self._plan_with_all_threads(plan)
            self._features.fill(Run(threaded or plan, self.seed), sets, self._files, self.time_limit.end_time)
            gc.collect()

    def get_deadline(self) -> float:
        """Return when trials must end. Building an ensemble takes about as long as planning a part of its members."""
        member_count = min(self._member_count, self.request.max_members) if self.has_ensembles else 0
        plan_count = 1 + member_count * (2 if self.planner.has_limits else 0.6)
        return self.time_limit.end_time - plan_count * self.candidates.planning_seconds

    def has_time_for(self, job: Job) -> bool:
        """Whether the first fold of a trial is expected to end before the deadline. Any other job is worth trying."""
        if job.fold:
            return True
        seconds = self._estimated_seconds[job.trial] = self._estimate_seconds(
            self.candidates.plan_point(job.point).plan
        )
        return (
            job.is_essential
            or time.monotonic() + self.time_limit.correct_estimate(seconds) < self.get_deadline()
        )

    def record_result(self, job: Job, result: JobResult) -> None:
        if result.score:
            self._member_count += 1
            if result.seconds and job.trial in self._estimated_seconds:
                self.time_limit.record_job(self._estimated_seconds[job.trial], result.seconds)

    def check_point(self, point: Point) -> tuple[Sizes | None, str]:
        """Return the sizes of `point`, and the reason if it must not train."""
        try:
            candidate = self.candidates.plan_point(point)
            if violations := self.planner.describe_violations(candidate.sizes):
                return candidate.sizes, f"needs {violations}"
            self.data.get_variant(candidate.plan.model)
        except InputError as error:
            return None, error.format_message(with_location=False)
        return candidate.sizes, ""

    def prepare_job(self, directory: Path, job: Job) -> Training:
        """With several folds each network has its own seed, since members gain from differing."""
        plan, fold_count = self.candidates.plan_point(job.point).plan, self.data.fold_count
        variant = self.data.get_variant(plan.model)
        return Training(
            job,
            plan,
            variant.get_sets(job.fold),
            variant.data.preprocessing,
            None if job.fold else self._features.find_sets(plan),
            self.seed + (job.trial * fold_count + job.fold if fold_count > 1 else 0),
            fold_count == 1,
            self.has_ensembles,
            directory,
            self.get_deadline(),
            self.request.check_memory,
        )
