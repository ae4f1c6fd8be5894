"""Lock files, which give each output one writer at a time."""

import errno
import fcntl
import os
from pathlib import Path

_MARKER = ".nntrainer-"


def get_hidden_path(path: Path, kind: str) -> Path:
    """Return the working file `.NAME.nntrainer-KIND` beside `path`."""
    return path.with_name(f".{path.name}{_MARKER}{kind}")


def get_owner_name(name: str) -> str | None:
    """Return the output that the working file `name` belongs to, or None if it is no working file."""
    return (name.startswith(".") and name[1:].rpartition(_MARKER)[0]) or None


class FileLock:
    """An exclusive lock on `path`. Raises BlockingIOError if another writer holds it.

    A killed process leaves the lock file but not the lock, so the next writer takes the file over.
    """

    def __init__(self, path: Path) -> None:
        self._path = get_hidden_path(path, "lock")
        #: Whether the previous writer was killed.
        self.was_abandoned = os.path.lexists(self._path)
        while True:
            flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
            self._descriptor = os.open(self._path, flags, 0o666)
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(self._descriptor)
                raise BlockingIOError(errno.EWOULDBLOCK, "another run is writing it") from None
            except OSError:
                pass  # the file system has no locks
            if self._is_linked():
                return
            os.close(self._descriptor)  # its owner removed it in the meantime

    def _is_linked(self) -> bool:
        try:
            return os.path.samestat(os.lstat(self._path), os.fstat(self._descriptor))
        except OSError:
            return False

    def release(self, keeps_file: bool = False) -> bool:
        """Unlock, and remove the lock file unless `keeps_file`. Returns whether the file is gone."""
        try:
            if not keeps_file and self._is_linked():
                self._path.unlink()
        except OSError:
            return False
        finally:
            os.close(self._descriptor)
        return not keeps_file
