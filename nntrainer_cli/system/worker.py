"""A background thread that does jobs in the order given."""

import queue
import threading
from collections.abc import Callable

Job = Callable[[], object]


class Future:
    """Stands for one job. Its lock is held until the job is done."""

    __slots__ = ("done", "lock")

    def __init__(self) -> None:
        self.done, self.lock = False, threading.Lock()
        self.lock.acquire()


class Worker:
    """If a job fails, `wait` lets the other jobs end and then raises its error.

    The calling thread keeps no count of jobs, so Ctrl-C at any point cannot put the two threads out of step. If the
    system rejects a thread, each job is done at once when it is submitted.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Job, Future] | None] = queue.SimpleQueue()
        self._failures: list[BaseException] = []
        self._latest: Future | None = None  # None where it is not known
        try:
            # The thread does not hold the worker, so it ends when that is dropped.
            threading.Thread(target=_serve, args=(self._jobs, self._failures), daemon=True).start()
            self._has_thread = True
        except RuntimeError:
            self._has_thread = False

    def submit(self, job: Job) -> Future:
        self._latest, future = None, Future()
        if self._has_thread:
            self._jobs.put((job, future))
        else:
            job()
            future.done = True
        self._latest = future
        return future

    def wait(self, future: Future | None = None) -> None:
        """Until that job and all before it are done; by default, all."""
        self._await(future)
        if self._failures:
            self._await(None)
            failure = self._failures[-1]
            self._failures.clear()
            raise failure

    def _await(self, future: Future | None) -> None:
        future = future or self._latest or self.submit(lambda: None)
        if not future.done:
            future.lock.acquire()

    def __del__(self) -> None:
        self._jobs.put(None)


def _serve(jobs: queue.SimpleQueue[tuple[Job, Future] | None], failures: list[BaseException]) -> None:
    while order := jobs.get():
        job, future = order
        try:
            job()
        except BaseException as error:
            failures.append(error)
        del job, order
        future.done = True
        future.lock.release()
