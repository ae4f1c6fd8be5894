"""What the features share whose cells name files."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from nntrainer_cli.data.cells import is_blank
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.sources.directory import FileKind
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.tensor import Array

#: If set, it returns the file that a table's cell stands for, so that a server's client can name no path.
cell_resolver = ContextVar[Callable[[str], Path] | None]("cell_resolver", default=None)


def find_named_files(directory: Path, name: str, suffixes: Sequence[str]) -> list[Path]:
    """Return the files that `name` can mean. It may have Windows' backslashes, or lack one of `suffixes`."""
    for spelling in dict.fromkeys((name, name.replace("\\", "/"))):
        for candidate_suffixes in (("",), suffixes):
            paths = (directory / (spelling + suffix) for suffix in candidate_suffixes)
            if files := list(filter(os.path.isfile, paths)):
                return files
    return []


class FileFeature(Feature):
    """A cell is a file name from a table, a `Path` from a directory, or an array that the source has decoded."""

    suffixes: ClassVar[tuple[str, ...]]
    #: Where a table's file names start, relative to the table's own directory.
    directory = "."

    @staticmethod
    def import_decoder(create_error: Callable[[str], InputError]) -> FileKind:
        """Import the library that `decode_file` needs, and return the kind of file that it reads."""
        raise NotImplementedError

    def decode_file(self, path: Path, origin: Origin, batch: SourceBatch) -> Array:
        raise NotImplementedError

    def preload_file(self, path: Path, origin: Origin) -> Array | None:
        """As `decode_file`, within `worker_bytes` and without side effects. None leaves the file to `decode_file`."""
        raise NotImplementedError

    def preload(self, batch: SourceBatch) -> dict[Any, Array | None]:
        values = {}
        for cell in dict.fromkeys(batch[self.columns[0]]):
            with suppress(InputError):
                values[cell] = self.preload_file(self._find_file(batch, cell), batch.origin)
        return values

    def parse(self, batch: SourceBatch) -> list[Array]:
        cells = batch[self.columns[0]]
        if isinstance(cells[0], str):
            return batch.map_cells(self.columns[0], partial(self._decode_cell, batch, str))
        if isinstance(cells[0], Path):
            return [self._decode_cell(batch, batch.origin.lead, path) for path in cells]
        return list(cells)

    def _decode_cell(self, batch: SourceBatch, lead: Callable[[str], str], cell: str | Path) -> Array:
        value: Array | None = batch.preloaded[self].get(cell) if batch.preloaded else None
        if value is not None:
            return value
        path = self._find_file(batch, cell)
        return self.decode_file(path, Origin(str(path), lead), batch)

    def _find_file(self, batch: SourceBatch, cell: str | Path) -> Path:
        if isinstance(cell, Path):
            return cell
        if is_blank(cell):
            raise InputError("the file's name is missing")
        if resolve_cell := cell_resolver.get():
            return resolve_cell(cell.strip())
        directory = Path(batch.origin.name).parent / os.path.expanduser(self.directory)
        paths = find_named_files(directory, cell.strip(), self.suffixes)
        if not paths:
            raise InputError(f"{cell.strip()[:200]!r} is no file in {directory}; see the key 'folder'")
        if len(paths) > 1:
            raise InputError(f"{cell.strip()[:200]!r} may be {paths[0]} or {paths[1]}")
        return paths[0]
