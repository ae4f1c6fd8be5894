"""`nntrainer import`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nntrainer_cli.cli.options import FILE, Common, get_provided_flags, model_options
from nntrainer_cli.cli.output import print_json, print_result
from nntrainer_cli.config.values import parse_dims
from nntrainer_cli.data.pixel_scale import parse_pixel_scale
from nntrainer_cli.errors import warn
from nntrainer_cli.formats.atomic import hold_locks
from nntrainer_cli.interchange.registry import IMPORT_QUANTIZATIONS, IMPORTERS, check_options, select_importer

if TYPE_CHECKING:
    from nntrainer_cli.interchange.ir.result import ImportResult


@click.command("import")
@click.argument(
    "source", type=click.Path(path_type=Path), help="Import this file, directory or hf:OWNER/NAME repository."
)
@click.argument(
    "model",
    type=FILE,
    required=False,
    metavar="[MODEL.ini]",
    help="Map a state dict or a PEFT adapter onto the model in this INI file.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    required=True,
    help="Write model.ini and model.safetensors to this directory, or give the path of one of the two files.",
)
@click.option(
    "--verify",
    is_flag=True,
    help="Fail unless the outputs of an ONNX or TFLite model can be compared with those of its own runtime.",
)
@click.option(
    "--no-verify",
    is_flag=True,
    help="Do not compare the outputs of an ONNX or TFLite model with those of its own runtime.",
)
@click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    metavar="C:H:W",
    type=parse_dims,
    help="Set the shape of a sample where an ONNX model leaves it dynamic. Give one for each input, or one "
    "for all.",
)
@click.option(
    "--pixel-scale",
    metavar="MIN..MAX",
    type=parse_pixel_scale,
    help="State the input range of an ONNX or TFLite image model from black to white, such as 0..1, -1..1, "
    "0..255 or 'imagenet'.",
)
@click.option(
    "--skip-weights",
    multiple=True,
    metavar="PATTERN",
    help="Initialise the layers that match PATTERN instead of loading them from the state dict.",
)
@click.option(
    "--quantize",
    type=click.Choice(IMPORT_QUANTIZATIONS, case_sensitive=False),
    help="Store the matrices of a Hugging Face or GGUF model in this type, or mixture of types.",
)
@click.option("--force", is_flag=True, help="Overwrite the output files if they exist.")
@model_options
def command(
    common: Common, source: Path, model: Path | None, output: Path, force: bool, **options: Any
) -> None:
    """Convert an ONNX, TFLite or pretrained model, or map a state dict or a PEFT adapter onto MODEL.ini.

    A language model, or an encoder of texts or images, is a Hugging Face directory, hf:OWNER/NAME or a .gguf file.
    """
    click.get_current_context().with_resource(hold_locks())
    if model and source.suffix.lower() == ".ini":
        source, model = model, source
    name, flags = select_importer(source), get_provided_flags()
    importer = IMPORTERS[name]
    if "plugins" in flags and "plugins" not in importer.options:
        del flags["plugins"]
        warn(f"--plugin has no effect on {importer.description}, which becomes built-in layers")
    check_options(IMPORTERS, name, flags)
    if options["verify"] and options["no_verify"]:
        raise click.UsageError("--verify and --no-verify contradict each other; keep one")
    if "model" in importer.options and not model:
        raise click.UsageError(
            f"{importer.description} holds no layers: name its base model's MODEL.ini after it"
        )
    arguments = {option: value for option, value in options.items() if option in flags}
    if model:
        arguments["base"] = common.compile(model)
    result: ImportResult = importer.load_converter()(source, output, force, **arguments)
    if common.as_json:
        fields = {
            key: str(value) if isinstance(value, Path) else value for key, value in asdict(result).items()
        }
        del fields["peer_name"]
        print_json(fields)
        return
    files = " and ".join(str(path) for path in (result.model, result.weights) if path)
    print_result(f"wrote {files} ({result.parameters:,} parameters)")
    if result.fresh:
        print_result(f"at their starting values: {', '.join(result.fresh)}")
    if result.compared_compute_type == "INT8":
        print_result(
            f"verified: under compute_type = INT8, the outputs equal {result.peer_name}'s on random inputs"
        )
    elif result.max_difference is not None:
        print_result(
            f"verified: the outputs differ from {result.peer_name}'s by at most {result.max_difference:.2g}"
        )
