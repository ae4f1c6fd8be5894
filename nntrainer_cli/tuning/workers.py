"""Running jobs: in forked processes, which inherit the open data and the plan, or else in this process."""

import gc
import os
import pickle
import select
import signal
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from nntrainer_cli.errors import InternalError, quietly
from nntrainer_cli.memory.plan import Plan
from nntrainer_cli.memory.process import rss_bytes
from nntrainer_cli.system.heap import release_freed_memory
from nntrainer_cli.tuning.trial import Job, JobResult, Training

#: A worker stops by itself at its deadline. It is killed if it has not done so this much later.
_GRACE_SECONDS = 0.1


class _Worker(NamedTuple):
    job: Job
    process_id: int
    #: A bound on its resident memory.
    size_bytes: int
    deadline: float


def estimate_process_sizes(plan: Plan) -> tuple[int, int]:
    """Return bounds on this process, which goes on planning, and on a worker that it forks for `plan`.

    Shared pages count for each, as they do in a sum of resident sizes.
    """
    own_bytes = max(rss_bytes(), plan.layout.estimate.peak_bytes(0))
    return own_bytes, own_bytes + plan.layout.arena_bytes + plan.layout.read_ahead_bytes


def run_here(training: Training) -> JobResult:
    """Run `training`, and give its arena back."""
    result = training.run()
    gc.collect()
    release_freed_memory()
    return result


def _run_forked(training: Training, parent_id: int, descriptor: int) -> NoReturn:
    """Write the pickled result, or the traceback of a bug, to `descriptor`."""

    def exit_if_orphaned() -> None:
        if os.getppid() != parent_id:
            os._exit(1)

    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        gc.freeze()  # A collection would copy the inherited pages.
        try:
            message: JobResult | str = training.run(exit_if_orphaned)
        except Exception:
            message = traceback.format_exc()
        with open(descriptor, "wb") as pipe:
            pickle.dump(message, pipe)
    finally:
        os._exit(0)


class WorkerPool:
    """At most `worker_count` jobs run at once, and fewer if the process tree would exceed `capacity_bytes`."""

    def __init__(
        self, prepare_job: Callable[[Job], Training], worker_count: int, capacity_bytes: float
    ) -> None:
        self._prepare_job, self._worker_count, self._capacity_bytes = (
            prepare_job,
            worker_count,
            capacity_bytes,
        )
        #: By the descriptor of their pipe.
        self._workers: dict[int, _Worker] = {}
        self._finished: list[tuple[Job, JobResult]] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._workers or self._finished)

    @property
    def is_full(self) -> bool:
        return bool(self._finished) or len(self._workers) >= self._worker_count

    def submit_job(self, job: Job) -> None:
        training = self._prepare_job(job)
        own_bytes, size_bytes = estimate_process_sizes(training.plan)
        free_bytes = self._capacity_bytes - own_bytes
        is_parallel = self._worker_count > 1 and 2 * size_bytes <= free_bytes
        while self._workers and (
            not is_parallel
            or size_bytes + sum(each.size_bytes for each in self._workers.values()) > free_bytes
        ):
            self._wait_for_worker()
        if not (is_parallel and self._fork_worker(training, size_bytes)):
            self._finished.append((job, run_here(training)))

    def _fork_worker(self, training: Training, size_bytes: int) -> bool:
        """Returns False if the system allows no further process."""
        (reader, writer), parent_id = os.pipe(), os.getpid()
        try:
            with quietly():  # about the native engine's idle threads, which a child does not use
                process_id = os.fork()
            if not process_id:
                _run_forked(training, parent_id, writer)
        except OSError:
            os.close(reader)
            return False
        finally:
            os.close(writer)
        self._workers[reader] = _Worker(training.job, process_id, size_bytes, training.deadline)
        return True

    def _wait_for_worker(self) -> None:
        deadlines = {key: each.deadline for key, each in self._workers.items() if not each.job.is_essential}
        seconds = min(deadlines.values(), default=float("inf")) + _GRACE_SECONDS - time.monotonic()
        poll = select.poll()
        for descriptor in self._workers:
            poll.register(descriptor, select.POLLIN)
        if events := poll.poll(1000 * min(max(0.0, seconds), 3600)):
            descriptor = events[0][0]
            with open(descriptor, "rb", closefd=False) as pipe:
                content = pipe.read()
            message = (
                pickle.loads(content) if content else JobResult("failed", reason="its process was killed")
            )
        elif seconds < 3600:
            descriptor, message = min(deadlines, key=deadlines.__getitem__), JobResult("unfinished")
        else:
            return
        job = self._end_worker(descriptor)
        if isinstance(message, str):
            raise InternalError(f"trial {job.trial} failed:\n{message}")
        self._finished.append((job, message))

    def _end_worker(self, descriptor: int) -> Job:
        worker = self._workers.pop(descriptor)
        os.kill(worker.process_id, signal.SIGKILL)
        os.waitpid(worker.process_id, 0)
        os.close(descriptor)
        return worker.job

    def collect_results(self) -> list[tuple[Job, JobResult]]:
        """Wait for at least one job."""
        while not self._finished:
            self._wait_for_worker()
        finished, self._finished = self._finished, []
        return finished

    def close(self) -> None:
        for descriptor in list(self._workers):
            self._end_worker(descriptor)
