"""The time limit of a search: when trials must end, and whether another would."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from nntrainer_cli.data.progress import ReadProgress, progress_hook
from nntrainer_cli.errors import RunError
from nntrainer_cli.memory.plan import Plan
from nntrainer_cli.tuning.request import TuneRequest

#: A rough speed of one core, and what a step and a call take beside their arithmetic. Finished jobs correct them.
_FLOPS_PER_SECOND, _STEP_SECONDS, _CALL_SECONDS = 3e10, 1e-4, 4e-6
#: What starting the interpreter and writing the result take, and a further fraction of the limit for a busy machine.
_RESERVED_SECONDS, _RESERVED_FRACTION = 0.3, 0.015


def estimate_seconds(plan: Plan, sample_count: int) -> float:
    """Return a rough time for all epochs of `plan` over `sample_count` samples, on one thread."""
    calls = next(iter(plan.schedules.values())).calls
    flops = sum(call.kernel.flops(*call.inputs) for call in calls)
    step_count = plan.model.settings.epochs * sample_count / plan.workload.micro_batch_size
    return step_count * (flops / _FLOPS_PER_SECOND + _STEP_SECONDS + _CALL_SECONDS * len(calls))


class TimeLimit:
    def __init__(self, request: TuneRequest) -> None:
        seconds = (request.time_limit_seconds or math.inf) * (1 - _RESERVED_FRACTION) - _RESERVED_SECONDS
        #: When the result must be ready to write, as `time.monotonic` counts.
        self.end_time = request.start_time + seconds
        self._start_times = time.monotonic(), time.process_time()
        #: For each complete job, its time over the estimate.
        self._ratios: list[float] = []

    @property
    def remaining_seconds(self) -> float:
        return self.end_time - time.monotonic()

    def adapt_to_load(self) -> None:
        """Reserve more time if this process has had only part of a core so far, but at most a tenth of the rest."""
        wall_time, cpu_time = self._start_times
        slowdown = (time.monotonic() - wall_time) / max(time.process_time() - cpu_time, 1e-3)
        self.end_time -= max(0.0, min(_RESERVED_SECONDS * (slowdown - 1), self.remaining_seconds / 10))

    @contextmanager
    def limit_reading(self) -> Iterator[None]:
        """Raise RunError inside a read of the data that is still going on at `end_time`."""
        outer_hook = progress_hook.get()

        def check_time(progress: ReadProgress) -> None:
            if self.remaining_seconds < 0:
                raise RunError(f"--time-limit ended while {progress.name} was being read; raise it")
            if outer_hook:
                outer_hook(progress)

        with progress_hook.set(check_time):
            yield

    def record_job(self, estimated_seconds: float, seconds: float) -> None:
        self._ratios.append(seconds / estimated_seconds)

    def correct_estimate(self, estimated_seconds: float) -> float:
        """Scale it by the median ratio of the complete jobs."""
        ratios = sorted(self._ratios) or [1.0]
        return estimated_seconds * ratios[(len(ratios) - 1) // 2]
