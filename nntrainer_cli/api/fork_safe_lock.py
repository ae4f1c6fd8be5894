"""One caller at a time, also across a fork."""

import os
import threading
import weakref
from typing import Any

from nntrainer_cli.errors import RunError


class ForkSafeLock:
    """A lock that its holder may take again, and that no forked child waits for in vain."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._abandoned = False
        _ALL.add(self)

    def lock(self) -> threading.RLock:
        if self._abandoned:
            raise RunError(
                "this process was forked while another thread was using the model; load the model again here"
            )
        return self._lock

    def notice_fork(self) -> None:
        """A child has only the thread that forked, so what another had begun stays half done."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._abandoned = True

    def __reduce__(self) -> tuple[Any, ...]:
        return ForkSafeLock, ()


_ALL: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def _after_fork() -> None:
    for lock in _ALL:
        lock.notice_fork()


os.register_at_fork(after_in_child=_after_fork)
