"""`nntrainer quantize`."""

import shlex
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nntrainer_cli.cli.options import COUNT, Common, model_argument, run_options, weights_option
from nntrainer_cli.cli.output import print_diagnostic, print_json, print_result, table
from nntrainer_cli.cli.progress import Display, bar_overheads
from nntrainer_cli.cli.read_bar import show_read_progress
from nntrainer_cli.config.values import format_size

if TYPE_CHECKING:
    from nntrainer_cli.quantizer.request import QuantizeRequest
    from nntrainer_cli.quantizer.result import MetricChange, QuantizeResult

_LISTED_LAYER_COUNT = 5


@click.command("quantize")
@model_argument
@click.option(
    "-o",
    "--output",
    "output_directory",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    metavar="DIR",
    help="Write model.ini and its weights to this directory.",
)
@weights_option
@click.option(
    "--epochs", type=COUNT, metavar="N", help="After calibration, train with quantization for N epochs."
)
@click.option(
    "--learning-rate",
    type=click.FloatRange(0, 1, min_open=True),
    metavar="RATE",
    help="Start that training at this rate. The default is 0.0002.",
)
@click.option(
    "--calibration-samples",
    type=COUNT,
    metavar="N",
    help="Calibrate on N training samples. The default is from 128 to 32768, by the cost of a sample.",
)
@click.option(
    "--keep-float",
    multiple=True,
    metavar="PATTERN",
    help="Keep the layers that match PATTERN in float32. This option can be repeated.",
)
@click.option(
    "--float-head",
    is_flag=True,
    help="Keep the last layer in float32 and trainable, for learning on the device.",
)
@click.option("--force", is_flag=True, help="Overwrite the output if it exists.")
@run_options
def command(common: Common, model: Path, **options: Any) -> None:
    """Convert a trained model to int8, calibrated on its training data."""
    from nntrainer_cli.quantizer.job import quantize
    from nntrainer_cli.quantizer.request import QuantizeRequest

    request = QuantizeRequest(**options, plugins=common.plugins, check_memory=common.check_memory)
    with closing(Display()) as display, show_read_progress(not common.as_json):
        result = quantize(common.compile(model), request, common, display, bar_overheads())
    if common.as_json:
        print_json(result.to_json())
    else:
        _print_report(result)
    if result.is_trained is False:
        print_diagnostic("note: training did not improve the int8 model, so it has the calibrated weights")
    if result.has_large_loss:
        print_diagnostic(f"warning: {_describe_large_loss(result, request)}")
    if not (request.float_head or common.as_json):
        print_diagnostic("note: this model only predicts; with --float-head it can go on learning")


def _format_change(change: MetricChange) -> tuple[str, ...]:
    scalar = change.scalar
    difference = format(change.after - change.before, "+.3g" if "g" in scalar.format else f"+{scalar.format}")
    title = f"{change.head}: {scalar.title}" if change.head else scalar.title
    return title, format(change.before, scalar.format), format(change.after, scalar.format), difference


def _print_report(result: QuantizeResult) -> None:
    if result.int8:
        title = f"{result.split_name} set, {result.int8.metrics.samples} samples"
        print_result(
            table([(title, "float32", "int8", "change"), *map(_format_change, result.changes)]) + "\n"
        )
    errors = [(each.name, each.output_error) for each in result.layer_errors[:_LISTED_LAYER_COUNT]]
    rows = [(name, f"{error:.2%}") for name, error in (*errors, ("all layers", result.output_error))]
    print_result(table([("layers that lose most", "output error"), *rows]) + "\n")
    if result.float_layers:
        print_result(table([("stays float32", "because"), *result.float_layers.items()], left=(0, 1)) + "\n")
    training = ", then trained with quantization" if result.is_trained else ""
    print_result(f"calibrated on {result.calibration_samples} training samples{training}")
    sizes = f"{format_size(result.int8_bytes)}, from {format_size(result.float32_bytes)} in float32"
    print_result(f"wrote {result.model} and {result.weights} ({sizes})")


def _describe_large_loss(result: QuantizeResult, request: QuantizeRequest) -> str:
    kept = " ".join(f"--keep-float {shlex.quote(name)}" for name in result.sensitive_layers)
    remedies = [f"{kept}, for the layer that loses most"]
    if result.int8:
        remedies.insert(
            0, f"--epochs {2 * request.epochs if request.epochs else 5}, to train with quantization"
        )
    return f"the int8 model is clearly worse than the float32 one. Try {'; or '.join(remedies)}"
