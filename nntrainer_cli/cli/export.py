"""`nntrainer export`."""

from pathlib import Path
from typing import Any

import click

from nntrainer_cli.cli.options import (
    COUNT,
    FILE,
    SIZE,
    Common,
    get_provided_flags,
    model_argument,
    model_options,
)
from nntrainer_cli.cli.output import print_diagnostic, print_json, print_result
from nntrainer_cli.config.limits import MAX_THREADS
from nntrainer_cli.config.values import format_size
from nntrainer_cli.formats.atomic import hold_locks
from nntrainer_cli.interchange.registry import (
    C_TARGETS,
    DIRECTORY_FORMATS,
    EXPORT_QUANTIZATIONS,
    EXPORTERS,
    check_options,
    select_exporter,
)


@click.command("export")
@model_argument
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    required=True,
    help="Write to this .bin, .safetensors, .onnx, .tflite, .gguf or .ini file or, with --format, to this directory.",
)
@click.option(
    "--format",
    "directory_format",
    type=click.Choice(DIRECTORY_FORMATS, case_sensitive=False),
    help="Write a language model's adapter for PEFT, its merged model for Transformers, or a C project.",
)
@click.option(
    "--weights",
    type=FILE,
    help="Export the weights in this file. The default is save_best_path, then save_path.",
)
@click.option(
    "--quantize",
    type=click.Choice(EXPORT_QUANTIZATIONS, case_sensitive=False),
    help="Store the weights in this type or, in a GGUF file, in this mixture of types.",
)
@click.option(
    "--with-preprocessing",
    is_flag=True,
    help="Include the encoding of inputs and the inverse scaling of outputs in an ONNX or TFLite graph.",
)
@click.option(
    "--target",
    type=click.Choice(C_TARGETS, case_sensitive=False),
    default="host",
    help="Generate C for this machine (the default), for Arm Linux, or for a microcontroller.",
)
@click.option(
    "--prefix",
    metavar="NAME",
    help="Begin the C identifiers with NAME. The default is the name of the model file.",
)
@click.option("--inference-only", is_flag=True, help="Omit training from a C project.")
@click.option(
    "--memory-budget", type=SIZE, help="Limit the arena of a C project to this size, such as 48KiB."
)
@click.option(
    "--batch-size", type=COUNT, metavar="N", help="Override the batch size of the model file in a C project."
)
@click.option(
    "--threads",
    type=click.IntRange(1, MAX_THREADS),
    metavar="N",
    help="Run a C project on N threads. The default is the core count for the host target, and otherwise 1.",
)
@click.option(
    "--seed",
    type=click.IntRange(0, 2**53 - 1),
    default=0,
    metavar="N",
    help="Seed every random number generator of a C project with N. The default is 0.",
)
@click.option("--force", is_flag=True, help="Overwrite the output if it exists.")
@model_options
def command(
    common: Common,
    model: Path,
    output: Path,
    weights: Path | None,
    force: bool,
    directory_format: str | None,
    **_: Any,
) -> None:
    """Write the weights in another format, the model as ONNX, TFLite, GGUF or C, or the compiled model as INI."""
    from nntrainer_cli.interchange.export import ExportRequest

    ctx = click.get_current_context()
    ctx.with_resource(hold_locks())
    name, flags = directory_format or select_exporter(output), get_provided_flags()
    check_options(EXPORTERS, name, flags)
    options = {option: ctx.params[option] for option in EXPORTERS[name].options if option in flags}
    request = ExportRequest(common.compile(model), output, weights, force, common.plugins)
    result = EXPORTERS[name].export_model(request, **options)
    if common.as_json:
        print_json({"path": str(output), "format": name, "size_bytes": result.size_bytes, **result.details})
    else:
        for line in result.summary or [f"wrote {output} ({format_size(result.size_bytes)})"]:
            print_result(line)
    if result.advice:
        print_diagnostic(f"note: {result.advice}")
