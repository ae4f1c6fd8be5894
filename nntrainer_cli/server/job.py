"""One request, as the model thread sees it. The event loop fills its body, and sends what is written to it."""

import json
from collections.abc import Callable
from typing import Any

from nntrainer_cli.config.values import format_size
from nntrainer_cli.errors import warning_hook
from nntrainer_cli.server.errors import ErrorReporter, HttpError
from nntrainer_cli.server.json_body import SIZE_HINT, parse_json
from nntrainer_cli.server.limits import MAX_RESPONSE_BYTES, Limits
from nntrainer_cli.server.spill_buffer import SpillBuffer

_MAX_WARNING_COUNT = 8


class Job:
    """A service must end each job that it takes with `finish`, `send_json` or `fail`, even a cancelled one."""

    #: Whether the client has disconnected.
    is_cancelled = False
    is_finished = is_stream = False
    #: Of a job that failed before its response started.
    error: HttpError | None = None
    #: Wakes the event loop. It is cleared when it is called.
    on_update: Callable[[], object] | None = None

    def __init__(self, path: str, content_type: str, limits: Limits, reporter: ErrorReporter) -> None:
        self.path, self.content_type = path, content_type
        self.limits, self._reporter = limits, reporter
        self.body, self.response = SpillBuffer(), SpillBuffer()
        self.warnings: list[str] = []
        #: The client's name for each temporary file, which replaces its path in messages.
        self.file_names: dict[str, str] = {}

    @property
    def media_type(self) -> str:
        """`content_type` without its parameters."""
        return self.content_type.partition(";")[0].strip().lower()

    def read_json(self) -> Any:
        """Parse the body. The estimate has memory for one such document at a time."""
        if self.media_type != "application/json":
            raise HttpError(415, f"expected Content-Type: application/json, not {self.media_type!r:.100}")
        max_bytes = self.limits.max_json_bytes
        if self.body.size_bytes > max_bytes:
            raise HttpError(
                413, f"the body is past the limit of {format_size(max_bytes)} of JSON; {SIZE_HINT}"
            )
        return parse_json(self.body.read_chunk(0, max_bytes), max_bytes)

    def start_stream(self) -> None:
        """Send status 200 for server-sent events. Each later `write` is sent at once."""
        self.is_stream = True
        self._notify()

    def write(self, data: bytes) -> None:
        """Append to the response. It never waits for the client."""
        if self.response.size_bytes + len(data) > MAX_RESPONSE_BYTES:
            limit = format_size(MAX_RESPONSE_BYTES)
            raise HttpError(413, f"the response is past the limit of {limit}; send less in each request")
        self.response.write(data)
        if self.is_stream:
            self._notify()

    def finish(self) -> None:
        self.is_finished, self.file_names = True, {}
        self._notify()

    def send_json(self, value: Any) -> None:
        self.write(json.dumps(value).encode())
        self.finish()

    def fail(self, error: Exception) -> None:
        """Answer with `error` instead of what was written or, in a stream, after it."""
        converted = self._reporter.convert_error(error, self.file_names)
        if not self.is_finished:
            self.error = converted
            self.finish()

    def add_warning(self, message: str) -> None:
        if len(self.warnings) < _MAX_WARNING_COUNT:
            self.warnings.append(self._reporter.remove_paths(message, self.file_names))

    def catch_errors(self) -> _ErrorScope:
        """Return a context in which an exception fails this job alone, and `warn` adds to `warnings`."""
        return _ErrorScope(self)

    def _notify(self) -> None:
        if callback := self.on_update:
            self.on_update = None
            callback()


class _ErrorScope:
    __slots__ = ("_job", "_token")

    def __init__(self, job: Job) -> None:
        self._job = job

    def __enter__(self) -> None:
        self._token = warning_hook.set(self._job.add_warning)

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool:
        warning_hook.reset(self._token)
        if not isinstance(error, Exception):
            return False
        self._job.fail(error)
        return True
