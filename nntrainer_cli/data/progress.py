"""The hook through which a long read reports its progress. Only a command sets it."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import IO, NamedTuple


class ReadProgress(NamedTuple):
    name: str
    #: What is counted, in the plural: `bytes`, or a noun such as `rows`.
    unit: str
    done: int
    #: 0 if it is unknown. A total that takes time to count is a function, which is called only for display.
    total: int | Callable[[], int] = 0


progress_hook = ContextVar[Callable[[ReadProgress], None] | None]("progress_hook", default=None)


def report_progress(name: str, unit: str, done: int, total: int | Callable[[], int] = 0) -> None:
    if hook := progress_hook.get():
        hook(ReadProgress(name, unit, done, total))


def report_file_position(name: str, file: IO[bytes]) -> None:
    """`file` must be seekable. For a compressed file, it is the one on disk, and not its content."""
    if progress_hook.get():
        report_progress(name, "bytes", file.tell(), os.fstat(file.fileno()).st_size)
