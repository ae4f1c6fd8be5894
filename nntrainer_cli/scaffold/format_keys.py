"""The keys of a table's format that `init` sets itself, when reading fails with an error that suggests one."""

from collections.abc import Callable
from dataclasses import replace

from nntrainer_cli.errors import InputError
from nntrainer_cli.scaffold.request import Request

_ALTERNATIVES = {"quoting": "none", "header": "false", "row_names": "true", "delimiter": "space"}


def detect_format_keys[T](request: Request, read: Callable[[Request], T]) -> T:
    """Return `read(request)`, after adding to `request.detected` each key that it needs and the user has not set."""
    try:
        return read(request)
    except InputError as error:
        key = error.suggested_key
        if key not in _ALTERNATIVES or key in request.overridden("train_set"):
            raise
        first_error = error.with_traceback(None)  # The traceback would keep the profile in memory.
    try:
        return detect_format_keys(
            replace(request, detected={**request.detected, key: _ALTERNATIVES[key]}), read
        )
    except InputError as error:
        if key == "quoting" and error.suggested_key in ("", "quoting", "row_names"):
            raise first_error from None  # The quotes are not text, so the first error has the true cause.
        raise
