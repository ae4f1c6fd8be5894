"""`nntrainer init`."""

import shlex
from pathlib import Path
from typing import Any

import click

from nntrainer_cli.cli.options import COUNT, SIZE, parse_overrides
from nntrainer_cli.cli.output import print_json, print_result, table
from nntrainer_cli.config.values import format_size
from nntrainer_cli.memory.process import process_bytes
from nntrainer_cli.scaffold.request import TASK_NAMES, Request

type Steps = tuple[int | None, int | None]


def _parse_steps(context: click.Context, parameter: click.Parameter, text: str | None) -> Steps:
    """Return the first step of `FIRST..LAST`, or None for `N`, and the last."""
    if text is None:
        return None, None
    parts: tuple[Any, ...] = text.rpartition("..")  # click converts texts too, unlike its annotations
    first, separator, last = parts
    horizon = COUNT(last, parameter, context)
    return click.IntRange(1, horizon)(first, parameter, context) if separator else None, horizon


@click.command("init")
@click.argument(
    "data",
    type=click.Path(path_type=Path),
    help="Create a model for this file or directory of training data.",
)
@click.option(
    "-o",
    "--output",
    "directory",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    metavar="DIR",
    help="Write model.ini to this directory. Training saves the weights there too.",
)
@click.option("--label", metavar="COLUMN", help="Predict this column, array or .npy file.")
@click.option(
    "--task",
    type=click.Choice(
        TASK_NAMES,
        case_sensitive=False,
    ),
    help="Select the prediction task. By default, it is inferred from the values of the label.",
)
@click.option(
    "--group",
    metavar="COLUMN",
    callback=lambda _context, _parameter, name: "" if name == "none" else name,
    help="Group the rows by this column, which identifies a device or a person, for example. By default it is "
    "detected; 'none' says that no column does.",
)
@click.option(
    "--window", type=COUNT, metavar="N", help="Use N consecutive rows of a time series as one sample."
)
@click.option(
    "--horizon",
    "steps",
    metavar="[1..]N",
    callback=_parse_steps,
    help="Forecast the label N rows ahead or, with 1..N, at every step up to N, with intervals.",
)
@click.option(
    "--from", "pretrained", metavar="MODEL", help="Fine-tune this pretrained model (transfer learning)."
)
@click.option(
    "--chat-template",
    metavar="FILE|MODEL",
    help="Give the language model of --from this chat template: a Jinja file, or that of another model.",
)
@click.option(
    "--memory-budget", type=SIZE, help="Choose a model that trains within this much memory, such as 64MiB."
)
@click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="SECTION.KEY=VALUE",
    callback=parse_overrides,
    help="Write this key to the model file, such as train_set.encoding=cp1252. This option can be repeated.",
)
@click.option("--force", is_flag=True, help="Overwrite the model in DIR if it exists.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
def command(as_json: bool, steps: Steps, **options: Any) -> None:
    """Look at DATA and write a model file for it. DATA is a table, a directory of logs or photos, arrays or text."""
    before = process_bytes()
    from nntrainer_cli.cli.read_bar import show_read_progress
    from nntrainer_cli.scaffold.create import create

    with show_read_progress(not as_json):
        created = create(Request(**options, first_step=steps[0], horizon=steps[1]), before)
    following = f"nntrainer train {shlex.quote(str(created.model))}"
    if as_json:
        sizes = {
            "parameters": created.parameters,
            "predicted_peak_rss_bytes": created.predicted_peak_rss_bytes,
        }
        found = {"decided": created.decided, "left_out": created.left_out}
        print_json({"path": str(created.model), **found, **sizes, "next": following})
        return
    size = (
        f"{created.parameters:,} parameters, trained in about {format_size(created.predicted_peak_rss_bytes)}"
    )
    left_out = [("left out", f"{name}, {reason}") for name, reason in created.left_out.items()]
    print_result(table([*created.decided.items(), ("size", size), *left_out], left=(0, 1)))
    if created.previous:
        print_result(f"\nThe trained model that was there is kept as {created.previous}, with its weights.")
    print_result(f"\nwrote {created.model}. Next: {following}")
