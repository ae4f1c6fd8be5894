"""Transactions on output files: all change or none, under locks that are held from the first check to the end.

`hold_locks` bounds the lifetime of locks, and `transaction` groups changes. Both join an enclosing block of their
kind. The files of one directory switch in one atomic step (see `staging`).
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from nntrainer_cli.errors import InputError, RunError
from nntrainer_cli.formats.durable import is_link_unsupported, sync_file
from nntrainer_cli.formats.locks import FileLock, get_hidden_path, get_owner_name
from nntrainer_cli.formats.staging import StagingArea, find_staging_key

_UNCHANGED = "any earlier file is unchanged"
_COPY_BYTES = 64 << 10


class _Outputs:
    """The locks that a command holds, and a staging area for each directory that it writes to."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._has_leftovers = False
        self._locked: set[Path] = set()
        self._areas: dict[Path, StagingArea] = {}
        #: The areas that take files in subdirectories too.
        self.trees: list[StagingArea] = []
        #: The areas with changes, in the order of their first change. None outside a transaction.
        self.pending: dict[StagingArea, None] | None = None

    def reserve_file(self, path: Path, is_explicit: bool = False) -> tuple[Path, StagingArea]:
        """Lock `path`, and return its real path and its area.

        An output directory may have more files than a process has descriptors, so its key's lock covers them.
        A file beside the key gets its own lock too if the reservation `is_explicit`.
        """
        if (key := find_staging_key(path)) and key not in self._locked:
            _recover_output(key)
        path = Path(os.path.realpath(path))
        if path.exists() and not path.is_file():
            raise OSError(0, "it is not a regular file")
        for area in self.trees:
            if area.directory in path.parents[int(is_explicit) :] and _is_same_device(path, area.directory):
                return path, area
        if path not in self._locked:
            self._lock_file(path)
        return path, self._areas[path.parent]

    def _lock_file(self, path: Path) -> None:
        for directory in reversed([parent for parent in path.parents if not os.path.lexists(parent)]):
            self._cleanup.callback(_remove_if_empty, directory)
            directory.mkdir(exist_ok=True)
        lock = FileLock(path)
        self._cleanup.callback(self._release_lock, lock, path)
        self._locked.add(path)
        _clean_up_output(path)
        self._areas.setdefault(path.parent, StagingArea(path))
        if lock.was_abandoned:  # the killed command may have had further outputs
            with suppress(PermissionError), os.scandir(path.parent) as entries:
                for name in set(filter(None, (get_owner_name(entry.name) for entry in entries))):
                    with suppress(OSError):  # its writer is running
                        _recover_output(path.with_name(name))

    def _release_lock(self, lock: FileLock, path: Path) -> None:
        """After a cleanup step fails, the other lock files stay too, so that the next writer looks for leftovers."""
        keeps_file, self._has_leftovers = self._has_leftovers, True
        is_scratch_removed = False
        try:
            with suppress(OSError):
                _remove_scratch_file(path)
                is_scratch_removed = True
        finally:
            self._has_leftovers = not lock.release(keeps_file or not is_scratch_removed)

    def begin_change(self, path: Path) -> tuple[Path, StagingArea]:
        assert self.pending is not None
        path, area = self.reserve_file(path)
        self.pending[area] = None
        return path, area


_outputs: ContextVar[_Outputs | None] = ContextVar("outputs", default=None)


def _is_same_device(path: Path, directory: Path) -> bool:
    return next(filter(Path.exists, path.parents)).stat().st_dev == directory.stat().st_dev


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def _clean_up_output(path: Path) -> None:
    StagingArea(path).recover()
    _remove_scratch_file(path)


def _remove_scratch_file(path: Path) -> None:
    if os.path.lexists(scratch := get_scratch_path(path)):
        scratch.unlink()


def _recover_output(path: Path) -> None:
    lock = FileLock(path)
    try:
        _clean_up_output(path)
    finally:
        lock.release()


def get_scratch_path(path: Path) -> Path:
    """Return the name for a temporary file beside the reserved `path`. It is removed with the lock."""
    return get_hidden_path(path, "scratch")


class _Terminated(BaseException):
    """SIGTERM was received."""


@contextmanager
def _unwind_on_sigterm() -> Iterator[None]:
    """Run the block's cleanup before SIGTERM ends the process, unless the program handles that signal itself."""

    def raise_terminated(index: int, frame: object) -> None:
        raise _Terminated

    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    ):
        yield
        return
    try:
        signal.signal(signal.SIGTERM, raise_terminated)
        yield
    except _Terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        raise
    finally:
        if signal.getsignal(signal.SIGTERM) is raise_terminated:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def hold_locks() -> Iterator[_Outputs]:
    """Keep every file that is reserved or written in the block locked until the block ends."""
    if outer := _outputs.get():
        yield outer
        return
    with _unwind_on_sigterm(), ExitStack() as cleanup:
        outputs = _Outputs(cleanup)
        with _outputs.set(outputs):
            yield outputs


@contextmanager
def transaction() -> Iterator[_Outputs]:
    """Apply the block's writes and removals when it ends, or discard them if it raises."""
    with hold_locks() as outputs:
        if outputs.pending is not None:
            yield outputs
            return
        areas = outputs.pending = dict[StagingArea, None]()
        try:
            yield outputs
            _commit_areas(list(areas))
        finally:
            outputs.pending = None
            for area in areas:
                with suppress(OSError):  # the next writer tries again
                    area.recover()


def _commit_areas(areas: list[StagingArea]) -> None:
    for area in areas:
        area.is_switched = False
    for area in areas:
        try:
            area.commit()
            area.recover()
        except OSError as error:
            switched = ", ".join(str(each.directory) for each in areas if each.is_switched)
            outcome = (
                f"the files in {switched} are new, but may not be on the disk" if switched else _UNCHANGED
            )
            raise RunError(f"cannot write {area.key}: {error.strerror}; {outcome}") from None


def reserve_file(path: Path, about: str = "", with_subdirectories: bool = False) -> None:
    """Check that `path` can be written, and lock it for the enclosing `hold_locks` or `transaction`.

    `about` leads the error message. `with_subdirectories` makes `path` the key file of an output directory: files
    in its subdirectories then switch together with it.
    """
    try:
        with hold_locks() as outputs:
            area = outputs.reserve_file(path, is_explicit=True)[1]
            if with_subdirectories:
                outputs.trees.append(area)
    except OSError as error:
        is_gone = isinstance(error, FileNotFoundError) and not error.filename
        cause = "the working directory is gone" if is_gone else error.strerror
        raise InputError(f"{about or path}: cannot write to {path}: {cause}") from None


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Attribute an OSError to the output `path`."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}; {_UNCHANGED}") from None


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open the new version of `path`. It replaces the old one when the outermost transaction ends."""
    with transaction() as outputs, report_write_errors(path):
        real_path, area = outputs.begin_change(path)
        file = open(area.stage_file(real_path), "xb")  # noqa: SIM115
        try:
            yield file
            file.flush()
            sync_file(file.fileno())
        finally:
            with suppress(OSError):  # closing flushes, which fails again on a full disk
                file.close()


def write_file(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def remove_file(path: Path) -> None:
    """Remove `path`, if it is a regular file, unless the transaction also writes it. A symbolic link stays."""
    with transaction() as outputs, report_write_errors(path):
        if path.is_file() and (not path.is_symlink() or find_staging_key(path)):
            real_path, area = outputs.begin_change(path)
            area.stage_removal(real_path)


def copy_file(source: Path, destination: Path) -> None:
    """Give `destination` the content that `source` had before the transaction, by a hard link where possible."""
    with transaction() as outputs, report_write_errors(destination):
        real_path, area = outputs.begin_change(destination)
        try:
            os.link(os.path.realpath(source), area.stage_file(real_path))
        except OSError as error:
            if not is_link_unsupported(error):
                raise
            with source.open("rb") as original, atomic_write(destination) as copy:
                while chunk := original.read(_COPY_BYTES):
                    copy.write(chunk)


def get_staged_path(path: Path) -> Path:
    """Return where the enclosing transaction keeps the new version of `path` until it ends."""
    with hold_locks() as outputs:
        real_path, area = outputs.reserve_file(path)
        return area.get_staged_path(real_path)
