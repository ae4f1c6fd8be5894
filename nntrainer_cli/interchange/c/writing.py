"""Writing a C project's files, and removing those of the project that it replaces."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from nntrainer_cli.formats.atomic import atomic_write, remove_file, transaction
from nntrainer_cli.interchange.c import kernels, packaging, text

#: The chunks of a file.
FileContent = Iterable[bytes | memoryview]
_MAKEFILE_READ_BYTES = 1 << 20


def _list_earlier_files(directory: Path) -> list[str]:
    """Return every name that the export in `directory` may have written; none if its Makefile is not ours."""
    makefile = directory / "Makefile"
    if not makefile.is_file():
        return []
    with makefile.open(errors="replace") as file:
        found = re.search(r"(?m)^lib(\w+)\.a: \$\(LIBRARY:", file.read(_MAKEFILE_READ_BYTES))
    if not found:
        return []
    names = [
        *(text.with_prefix(name, found[1]) for name in text.list_source_templates()),
        *(f"kernels/{path.relative_to(kernels.SOURCES)}" for path in kernels.SOURCES.rglob("*.[ch]")),
        "library/weights.c",
        f"{found[1]}.weights",
    ]
    header = f"{packaging.ARDUINO_DIRECTORY}/{found[1]}.h"
    if (directory / header).is_file() and packaging.is_arduino_header(directory / header):
        sources = [
            name for name in (*names, "library/plan.c") if re.fullmatch(r"(library|kernels)/.*\.c", name)
        ]
        names += [
            header,
            *packaging.MANIFESTS,
            *(f"{packaging.ARDUINO_DIRECTORY}/{name}" for name in sources),
        ]
    return names


def write_project(directory: Path, files: Mapping[str, FileContent]) -> None:
    """Write `files`, by their names in `directory`, all or none. Files that no export wrote stay."""
    with transaction():
        for name, contents in files.items():
            with atomic_write(directory / name) as file:
                file.writelines(contents)
        for name in _list_earlier_files(directory):
            if name not in files:
                remove_file(directory / name)
