"""`nntrainer plot`."""

from pathlib import Path

import click

from nntrainer_cli.cli.curves import check_plot, parse_logs, write_plot
from nntrainer_cli.cli.options import FILE


@click.command("plot")
@click.argument(
    "logs",
    nargs=-1,
    required=True,
    metavar="[NAME=]LOG...",
    help="Read these files, which train --log wrote.",
)
@click.option("-o", "--output", type=FILE, required=True, help="Write this .png, .svg or .pdf file.")
def command(logs: tuple[str, ...], output: Path) -> None:
    """Plot the curves of several runs over each other."""
    check_plot(output, "-o")
    write_plot(output, "", parse_logs(logs, [output]))
