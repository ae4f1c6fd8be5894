"""Busy polling between back-to-back requests. Waking an idle core can take longer than a small request does."""

import asyncio
import math
import os
from time import perf_counter

_POLL_SECONDS = 200e-6


class BusyPoller:
    """Keeps the event loop from sleeping after a request, but only if that one came within `_POLL_SECONDS` too.

    A client that pauses for longer therefore costs no CPU time.
    """

    def __init__(self) -> None:
        self._deadline = -math.inf
        self.is_polling = False

    def record_request(self, arrival_time: float) -> None:
        """Call it after a request has been handled. `arrival_time` is that of `perf_counter`."""
        is_back_to_back = arrival_time < self._deadline
        self._deadline = perf_counter() + _POLL_SECONDS
        if is_back_to_back and not self.is_polling:
            self._poll()

    def _poll(self) -> None:
        self.is_polling = perf_counter() < self._deadline
        if self.is_polling:
            os.sched_yield()  # The client may be waiting for this core.
            asyncio.get_running_loop().call_soon(self._poll)
