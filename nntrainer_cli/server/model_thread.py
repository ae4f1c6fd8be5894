"""The thread that runs the service, so that the event loop stays free to accept and to reject requests."""

import threading
import time
from collections import deque
from collections.abc import Callable

from nntrainer_cli.server.job import Job
from nntrainer_cli.server.limits import CHUNK_BYTES
from nntrainer_cli.server.service import Service

#: Switching threads twice takes longer than a small model does. The event loop runs jobs that take less than this.
_MAX_INLINE_SECONDS = 0.002


class ModelThread:
    """The event loop calls `submit` and then `dispatch`."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._submitted: deque[Job] = deque()
        #: Held by the thread that uses the service, `_queue` and `_taken`.
        self._lock = threading.Lock()
        self._queue: deque[Job] = deque()
        self._taken: list[Job] = []
        self._exclusive_calls: deque[Callable[[], None]] = deque()
        self._wakeup = threading.Event()
        self._is_fast = self._is_stopping = False
        self._thread = threading.Thread(target=self._run_steps, name="model", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Wait until every job has finished."""
        self._is_stopping = True
        self._wakeup.set()
        self._thread.join()

    def submit(self, job: Job) -> None:
        self._submitted.append(job)

    def dispatch(self) -> None:
        """Run the submitted jobs on this thread if they are small and the model is fast and idle; else wake its own."""
        if not self._submitted:
            return
        if self._is_fast and not self._exclusive_calls and self._lock.acquire(blocking=False):
            try:
                self._accept_jobs()
                if self._queue and self._has_small_jobs():
                    self._time_step()
                    return
            finally:
                self._lock.release()
        self._wakeup.set()

    def call_exclusively(self, function: Callable[[], None]) -> None:
        """Have the model thread call `function` once the active jobs have finished. Queued jobs wait for it."""
        self._exclusive_calls.append(function)
        self._wakeup.set()

    def _run_steps(self) -> None:
        while True:
            self._wakeup.clear()
            with self._lock:
                self._accept_jobs()
                if self._exclusive_calls and not self._service.has_active_jobs:
                    self._exclusive_calls.popleft()()
                    continue
                if self._queue and self._service.finishes_in_one_step and self._has_small_jobs():
                    self._time_step()
                    continue
                if self._queue or self._service.has_active_jobs:
                    self._step(deque() if self._exclusive_calls else self._queue)
                    continue
            if self._is_stopping:
                return
            self._wakeup.wait()

    def _accept_jobs(self) -> None:
        """Queue the submitted jobs, and drop those whose client has disconnected."""
        queue = self._queue
        while self._submitted:
            queue.append(self._submitted.popleft())
        for job in [job for job in queue if job.is_cancelled]:
            queue.remove(job)
            job.finish()

    def _has_small_jobs(self) -> bool:
        return not [job for job in self._queue if job.body.size_bytes > CHUNK_BYTES]

    def _time_step(self) -> None:
        deadline = time.perf_counter() + _MAX_INLINE_SECONDS * len(self._queue)
        self._step(self._queue)
        self._is_fast = time.perf_counter() < deadline

    def _step(self, queue: deque[Job]) -> None:
        offered = list(queue)
        try:
            self._service.step(queue)
        except Exception as error:
            # A step that fails before it takes a job would fail again, so the queued jobs fail too.
            for job in (*self._taken, *offered):
                if not job.is_finished:
                    job.fail(error)
            queue.clear()
            self._service.abort()
        self._taken += offered[: len(offered) - len(queue)]
        self._taken = [job for job in self._taken if not job.is_finished]
