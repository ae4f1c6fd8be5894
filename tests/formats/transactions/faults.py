"""Running an action in a forked process that fails, or is killed, at one of its file system operations."""

import errno
import io
import os
import signal
import traceback
import warnings
from functools import partial
from itertools import count
from pathlib import Path

from nntrainer_cli.formats import atomic
from nntrainer_cli.formats.locks import get_owner_name

OPERATIONS = ("mkdir", "rmdir", "link", "symlink", "replace", "rename", "unlink", "fsync", "open")
#: Each fault, and the exit statuses that it may cause. A failure of the cleanup does not fail a command.
FAULTS = {"full_disk": (0, 1, 2), "sigterm": (0, -signal.SIGTERM, 143), "sigkill": (-signal.SIGKILL,)}
_CRASHED = 99


def intercept_operations(patch, directory, before_operation):
    """Call `before_operation` ahead of each operation that changes something below `directory`."""

    def intercept(name, operation, *arguments, **options):
        is_read = name == "open" and not arguments[1] & os.O_CREAT
        if not is_read and (name == "fsync" or any(is_inside(each) for each in arguments[:2])):
            before_operation()
        return operation(*arguments, **options)

    def is_inside(path):
        return isinstance(path, str | Path) and Path(os.path.abspath(path)).is_relative_to(directory)

    class InterceptedFile(io.FileIO):
        def write(self, data):
            before_operation()
            return super().write(data)

    for name in OPERATIONS:
        patch.setattr(os, name, partial(intercept, name, getattr(os, name)))
    patch.setattr(
        atomic, "open", lambda *arguments: io.BufferedWriter(InterceptedFile(*arguments)), raising=False
    )


def run_with_fault(patch, directory, action, fault, index):
    """Return the exit status of `action` when `fault` happens at operation number `index`."""
    indexes = count()

    def inject_fault():
        if next(indexes) != index:
            return
        if fault == "full_disk":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.kill(os.getpid(), getattr(signal, fault.upper()))

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        process_id = os.fork()
    if process_id == 0:
        status = _CRASHED
        try:
            intercept_operations(patch, directory, inject_fault)
            status = action()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])


def read_visible_files(directory):
    """Return the content of each file as any reader finds it, without the hidden working files."""
    files = {}
    for parent, directories, names in directory.walk():
        directories[:] = [name for name in directories if not get_owner_name(name)]
        for path in (parent / name for name in names if not get_owner_name(name)):
            if path.exists():
                files[path.relative_to(directory).as_posix()] = path.read_bytes()
    return files


def list_leftovers(directory):
    return [path for path in directory.rglob("*") if get_owner_name(path.name) or path.is_symlink()]
