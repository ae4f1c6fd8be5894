"""A list of Python objects in a temporary file."""

import pickle
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from nntrainer_cli.data.disk_arrays import Spool


class ObjectSpool:
    """All objects are appended before any is read. The file is unlinked, so only this process's pickles are loaded."""

    def __init__(self, files: ExitStack) -> None:
        self._files, self._count = files, 0
        self._spool: Spool | None = None

    def append(self, value: Any) -> None:
        self._spool = self._spool or Spool(self._files)
        self._spool.write(pickle.dumps(value))
        self._count += 1

    def __iter__(self) -> Iterator[Any]:
        if self._spool:
            self._spool.flush()
            self._spool.file.seek(0)
            for _ in range(self._count):
                yield pickle.load(self._spool.file)
