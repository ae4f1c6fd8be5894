"""Finding the images or the clips in directories, and counting what else is there."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from nntrainer_cli.data.columns import ColumnSpec, Schema
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.limits import MAX_DIRECTORY_DEPTH
from nntrainer_cli.data.on_disk import sorted_on_disk
from nntrainer_cli.data.progress import report_progress
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.errors import InputError, warn

#: Hidden files, and what archivers, file servers and Windows keep beside a user's own.
_STRAY = (".", "__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")
_MAX_BATCH_FILES = 64


class FileKind(NamedTuple):
    noun: str
    #: What decodes it.
    library: str
    accepts: Callable[[str], bool]


class DirectoryListing:
    def __init__(
        self, kind: FileKind, origin: Callable[[Path], Origin] = lambda path: Origin(str(path))
    ) -> None:
        self.origin, self.kind = origin, kind
        #: For each cause of leaving something out: how often, and the first name.
        self._left_out: dict[str, tuple[int, str]] = {}
        #: The entries that give no sample.
        self.skipped_count = 0
        #: Of files that are expected beside those of the kind, and are neither counted nor reported.
        self.silent_suffixes: tuple[str, ...] = ()

    def leave_out(self, path: str, cause: str) -> None:
        self.skipped_count += 1
        self.report_ignored(path, cause)

    def report_ignored(self, path: str, cause: str) -> None:
        count, first = self._left_out.get(cause, (0, path))
        self._left_out[cause] = count + 1, min(first, path)

    def report(self, root: Path) -> None:
        for cause, (count, first) in self._left_out.items():
            warn(self.origin(root).about(f"passed over {count} {cause.format(first)}"))

    def entries(self, directory: Path) -> Iterator[os.DirEntry[str]]:
        try:
            with os.scandir(directory) as entries:
                yield from (entry for entry in entries if not entry.name.startswith(_STRAY))
        except (OSError, ValueError) as error:
            raise self.origin(directory).error(
                f"cannot list the directory: {getattr(error, 'strerror', error)}"
            ) from None

    def walk(self, directory: Path, depth: int = 0) -> Iterator[str]:
        """The files at any depth, in no order. Links to directories count only at the top, since they may loop."""
        if depth > MAX_DIRECTORY_DEPTH:
            raise self.origin(directory).error(f"directories may nest at most {MAX_DIRECTORY_DEPTH} deep")
        for entry in self.entries(directory):
            if entry.is_file(follow_symlinks=False) or not os.path.isdir(entry):  # The first needs no stat.
                if self.kind.accepts(entry.path):
                    yield entry.path
                elif not entry.name.lower().endswith(self.silent_suffixes):
                    self.leave_out(
                        entry.path,
                        f"file(s) that {self.kind.library} does not read, such as {{}}; convert or remove them",
                    )
            elif depth and entry.is_symlink():
                self.leave_out(entry.path, "link(s) to directories, such as {}; move them up a level")
            else:
                yield from self.walk(Path(entry.path), depth + 1)

    def filled_directories(self, root: Path) -> Iterator[Path]:
        """The directories in `root` that hold a file of the kind, in no order."""
        return filter(self._has_files, (Path(e.path) for e in self.entries(root) if os.path.isdir(e.path)))

    def _has_files(self, directory: Path) -> bool:
        """If it has none, its files are counted now."""
        before = dict(self._left_out), self.skipped_count
        if found := any(self.walk(directory)):
            self._left_out, self.skipped_count = before
        return found

    def files(self, path: Path) -> Iterator[Path]:
        """A file itself, or those under a directory in the order of their names."""
        if not os.path.isdir(path):
            yield path
            return
        name = b""
        for name, _ in sorted_on_disk((os.fsencode(found), b"") for found in self.walk(path)):
            yield Path(os.fsdecode(name))
        if not name:
            raise self.origin(path).error(f"holds no {self.kind.noun} that {self.kind.library} reads")


@dataclass
class DirectorySource:
    """A row for each file, with a `path` and any further columns, such as its directory's `class`."""

    listing: DirectoryListing
    root: Path
    names: tuple[str, ...]
    rows: Iterable[tuple[Any, ...]]
    #: For progress: the number of rows, or 0 if it is not known. By default the files under `root` are counted.
    total: int | None = None

    def read_schema(self) -> Schema:
        return Schema(tuple(map(ColumnSpec, self.names)))

    def read_batches(self, row_count: int) -> Iterator[SourceBatch]:
        origin, file_count, count_files = self.listing.origin(self.root), 0, cache(self._count_files)
        for rows in batched(self.rows, min(row_count, _MAX_BATCH_FILES), strict=False):
            columns = dict(zip(self.names, zip(*rows, strict=True), strict=True))
            yield SourceBatch(columns, len(rows), origin, report_ignored=self.listing.report_ignored)
            file_count += len(rows)
            report_progress(
                origin.name, "files", file_count, count_files if self.total is None else self.total
            )

    def _count_files(self) -> int:
        """Return 0 if a directory cannot be listed, which reading it will report."""
        listing = DirectoryListing(self.listing.kind)
        with suppress(InputError):
            return sum(1 for _ in listing.walk(self.root))
        return 0


@contextmanager
def list_directory(
    root: Path, origin: Callable[[Path], Origin], kind: FileKind
) -> Iterator[DirectoryListing]:
    """On exit, warn about the files that were ignored, which may also be the cause of an error."""
    listing = DirectoryListing(kind, origin)
    try:
        yield listing
    finally:
        listing.report(root)
