"""What the self-contained HTML pages share: their file, their style, and the escaping of users' text."""

from collections.abc import Iterable
from html import escape
from pathlib import Path

import click

from nntrainer_cli.cli.output import VISIBLE_CONTROLS
from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.atomic import atomic_write, hold_locks, reserve_file
from nntrainer_cli.jobs.persistence.inputs import protect_inputs


def escape_text(text: object) -> str:
    """Return `text` as the content of an element or of a quoted attribute, in HTML or in SVG."""
    return escape(str(text).translate(VISIBLE_CONTROLS))


def reserve_page(path: Path, option: str, model: CompiledModel, inputs: Iterable[Path | None]) -> None:
    """Check the `path` that `option` names, and lock it until the command ends."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(
            f"{option} {path}: the name must end in .html, so that no other file is replaced by mistake"
        )
    protect_inputs(path, option, model, inputs)
    click.get_current_context().with_resource(hold_locks())
    reserve_file(path, option)


def format_bar_row(name: str, value: str, fraction: float, colour: str | None) -> str:
    """Return a row of a table of the class `bars`."""
    bar = f'<i style="width: {fraction:.1%}; background: {colour or "#7b8794"}"></i>'
    return f"<tr><th>{escape_text(name)}<td>{escape_text(value)}<td>{bar}"


def read_page_file(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def write_html(path: Path, title: str, body: Iterable[str]) -> None:
    """Write a page whose heading is `title`. The parts of `body` are HTML, and are encoded one at a time."""
    with atomic_write(path) as file:
        file.write(read_page_file("page.html").replace("$title", escape_text(title)).encode(errors="replace"))
        for part in body:
            file.write(f"{part}\n".encode(errors="replace"))
        file.write(b"</html>\n")
