"""C's literals, and filling in the templates."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched
from pathlib import Path

import numpy as np

TEMPLATES = Path(__file__).parent / "templates"
_PLAIN = frozenset(range(32, 127)) - frozenset(b'"\\?')  # two question marks would begin a trigraph


def string(text: str) -> str:
    """A user's text is only ever written this way, and never into a comment."""
    escaped = (
        chr(byte) if byte in _PLAIN else f"\\{chr(byte)}" if byte in b'"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="surrogatepass")
    )
    return f'"{"".join(escaped)}"'


def double(value: float) -> str:
    return repr(float(value)) if math.isfinite(value) else _unusual(value)


def single(value: float) -> str:
    """With the fewest digits that give the same float32."""
    with np.errstate(over="ignore"):
        rounded = np.float32(value)
    return f"{rounded!s}f" if np.isfinite(rounded) else _unusual(float(rounded))


def _unusual(value: float) -> str:
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


def braces(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def array(declaration: str, items: Iterable[str], in_line: int = 1) -> Iterator[str]:
    """The lines of a definition."""
    yield f"{declaration} = {{"
    for line in batched(items, in_line, strict=False):
        yield f"    {', '.join(line)},"
    yield "};"
    yield ""


def identifier(name: str) -> str:
    """The letters and digits of a name, which need not tell it from others."""
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:48]


def list_source_templates() -> list[str]:
    return sorted(path.relative_to(TEMPLATES).as_posix() for path in TEMPLATES.glob("*/*.[ch]"))


def with_prefix(text: str, prefix: str) -> str:
    """The templates are written for the prefix `model`."""
    spellings = {"model_": f"{prefix}_", "MODEL_": f"{prefix.upper()}_", "model.h": f"{prefix}.h"}
    return re.sub(r"\b(?:model_|MODEL_|model\.h\b)", lambda match: spellings[match[0]], text)


def render(name: str, prefix: str, flags: Mapping[str, bool], values: Mapping[str, object]) -> str:
    """A template, with each `#if FLAG` or `#if !FLAG` settled and each `@value@` filled in."""
    lines: list[str] = []
    conditions: list[bool | None] = []  # None for one that is left to the compiler
    for line in (TEMPLATES / name).read_text().splitlines(keepends=True):
        if own := re.fullmatch(r"#if (!?)([A-Z][A-Z0-9_]*)\n", line):
            conditions.append(flags[own[2]] != bool(own[1]))
            continue
        if line.startswith("#if"):
            conditions.append(None)
        elif line.startswith("#else") and conditions[-1] is not None:
            conditions[-1] = not conditions[-1]
            continue
        elif line.startswith("#endif") and conditions.pop() is not None:
            continue
        if False not in conditions:
            lines.append(line)
    return re.sub(r"@([a-z_]+)@", lambda match: str(values[match[1]]), with_prefix("".join(lines), prefix))
