"""The failures that get a line and an exit status, and no traceback."""

import errno
import os

from nntrainer_cli.errors import BudgetError, NNTrainerError, RunError

EXPECTED = (NNTrainerError, OSError, MemoryError, KeyboardInterrupt)


def explain(error: BaseException) -> tuple[str, int]:
    """The message and the status for one of `EXPECTED`."""
    if isinstance(error, NNTrainerError):
        return str(error), error.exit_status
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", 130
    if not isinstance(error, OSError) or error.errno == errno.ENOMEM:
        return "the machine ran out of memory", BudgetError.exit_status
    if error.errno == errno.ENOENT and not error.filename and not _has_working_directory():
        return "the working directory is gone; change to one that exists", RunError.exit_status
    return f"{error.filename or 'the system refuses'}: {error.strerror or error}", RunError.exit_status


def _has_working_directory() -> bool:
    try:
        return bool(os.getcwd())
    except FileNotFoundError:
        return False
