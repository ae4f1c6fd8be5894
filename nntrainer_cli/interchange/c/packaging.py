"""The files that make a `portable` project an Arduino and PlatformIO library and a Zephyr module.

As an ESP-IDF component it needs only its CMakeLists.txt.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

from nntrainer_cli.interchange.c import text

MANIFESTS = ("library.properties", "library.json", "zephyr/module.yml", "zephyr/CMakeLists.txt")
#: Arduino compiles all sources below this directory and no others, and finds headers only there.
ARDUINO_DIRECTORY = "src"
_HEADER_COMMENT = "/* For Arduino, which looks for a library's header in this directory. */\n"


def is_arduino_header(path: Path) -> bool:
    """Whether an export wrote the file at `path`."""
    with path.open(errors="replace") as file:
        return file.read(len(_HEADER_COMMENT)) == _HEADER_COMMENT


def _format_arduino_header(prefix: str) -> str:
    return (
        f"{_HEADER_COMMENT}"
        "#if __SIZEOF_INT__ < 4\n"
        '#error "this model needs a 32-bit board"\n'
        "#endif\n"
        f'#include "../include/{prefix}.h"\n'
    )


def _format_arduino_source(name: str) -> str:
    """Under any other build system it is empty, so a build of every source in the project has no duplicates."""
    return f'#ifdef ARDUINO\n#include "{"../" * (name.count("/") + 1)}{name}"\n#endif\n'


def render_packaging(prefix: str, sources: Iterable[str], values: Mapping[str, object]) -> dict[str, str]:
    """Return the files by their names in the project. `values` are those of the other templates."""
    library_sources = [name for name in sources if not name.startswith("program/")]
    values = {**values, "zephyr_sources": "\n".join(f"    ../{name}" for name in library_sources)}
    return {
        **{name: text.render(name, prefix, {}, values) for name in MANIFESTS},
        f"{ARDUINO_DIRECTORY}/{prefix}.h": _format_arduino_header(prefix),
        **{f"{ARDUINO_DIRECTORY}/{name}": _format_arduino_source(name) for name in library_sources},
    }
