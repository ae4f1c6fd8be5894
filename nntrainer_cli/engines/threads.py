"""The threads of the system and of the BLAS library."""

import os
import sys
import threading
from functools import cache

import numpy as np

#: True for the command with NumPy's wheels: `cli.main` sets the variable, and their OpenBLAS reads it on import.
_BLAS_STARTS_SINGLE_THREADED = (
    os.environ.get("OPENBLAS_NUM_THREADS") == "1"
    and np.show_config("dicts")["Build Dependencies"]["blas"]["name"] == "scipy-openblas"
)
if not _BLAS_STARTS_SINGLE_THREADED:
    import threadpoolctl  # noqa: F401  # every engine will need it, so `process_bytes` must measure it


def limit_blas_threads(thread_count: int) -> None:
    """Set the BLAS library's thread count. threadpoolctl takes over 1 MiB, so it is imported only for a change."""
    if thread_count > 1 or "threadpoolctl" in sys.modules:
        from threadpoolctl import threadpool_limits

        threadpool_limits(thread_count)


@cache
def can_start_threads(count: int) -> bool:
    """Whether `count` threads can run at once, which a container may forbid. They have ended when it returns."""
    gate, started = threading.Event(), []
    try:
        for _ in range(count):
            thread = threading.Thread(target=gate.wait, daemon=True)
            thread.start()
            started.append(thread)
    except RuntimeError:
        return False
    finally:
        gate.set()
        for thread in started:
            thread.join()
    return True
