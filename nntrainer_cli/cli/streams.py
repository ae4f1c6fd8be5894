"""Standard streams that may be closed, full or gone."""

import io
import os
import sys
from typing import TYPE_CHECKING, TextIO

from nntrainer_cli.errors import RunError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class _Messages(io.FileIO):
    """Standard error. No run ends for want of someone to tell."""

    def write(self, data: ReadableBuffer, /) -> int:
        try:
            while (written := super().write(data)) is None:  # another process made the pipe non-blocking
                import select

                select.select([], [self], [])
            return written
        except OSError as error:
            self.failed(error)
            return memoryview(data).nbytes

    def failed(self, error: OSError) -> None:
        pass


class _Results(_Messages):
    """Standard output. A failure is raised once, and not again when Python flushes the rest at exit."""

    _has_failed = False

    def failed(self, error: OSError) -> None:
        if not self._has_failed:
            self._has_failed = True
            if isinstance(error, BrokenPipeError):
                raise error
            raise RunError(f"cannot write the results to standard output: {error.strerror}") from None


def _reopened(kind: type[_Messages], descriptor: int, old: TextIO | None) -> TextIO:
    buffer = io.BufferedWriter(kind(descriptor, "w", closefd=False))
    encoding, by_line = old.encoding if old else "utf-8", descriptor == 2 or buffer.isatty()
    return io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=by_line)


def guard_streams() -> None:
    """A closed one gets a descriptor that takes no writes, or the next file opened would get its messages."""
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdin = sys.stdin or open(0, closefd=False)  # noqa: SIM115
    if sys.stdout is sys.__stdout__:
        sys.stdout = _reopened(_Results, 1, sys.stdout)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _reopened(_Messages, 2, sys.stderr)


def silence() -> None:
    """For a rank whose leader speaks for it."""
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115


def speak_up() -> None:
    """For a silenced rank that may be alone with what it has to say."""
    sys.stderr = _reopened(_Messages, 2, sys.__stderr__)
