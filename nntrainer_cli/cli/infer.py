"""`nntrainer infer`."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from nntrainer_cli.cli.options import COUNT, FILE, Common, model_argument, run_options, weights_option
from nntrainer_cli.cli.output import print_diagnostic, print_json
from nntrainer_cli.cli.predictions import FILE_WRITERS, STREAM_WRITERS
from nntrainer_cli.cli.read_bar import show_read_progress
from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.data.batcher import AudioStreamOptions
from nntrainer_cli.data.dataset import Texts
from nntrainer_cli.data.suffixes import get_table_suffix
from nntrainer_cli.errors import InputError, RunError, warn
from nntrainer_cli.formats.atomic import atomic_write, hold_locks, reserve_file, transaction
from nntrainer_cli.formats.weights import weight_files
from nntrainer_cli.jobs.infer import infer, inference_workload
from nntrainer_cli.jobs.persistence.inputs import protect_inputs
from nntrainer_cli.jobs.persistence.preprocessing import get_preprocessing
from nntrainer_cli.jobs.persistence.weights import default_weights, trained_weights
from nntrainer_cli.jobs.predictions import Decoder, OutputSchema, Predictions
from nntrainer_cli.jobs.workloads import sections_within
from nntrainer_cli.jobs.writers import JsonWriter, Writer, writing_overhead
from nntrainer_cli.memory.plan import make_plan
from nntrainer_cli.memory.process import peak_rss_bytes
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.tasks.outputs import OutputOptions

if TYPE_CHECKING:
    from nntrainer_cli.cli.image_files import ImageWriter


class _Request(NamedTuple):
    """The arguments and options of the command."""

    arguments: tuple[str, ...]
    weights: Path | None
    output: Path | None
    top: int | None
    style: str | None
    labelled: bool | None
    hop: float | None
    rate: int | None
    masks: Path | None
    draw: Path | None
    embeddings: bool
    texts: tuple[str, ...]
    pairs: tuple[tuple[str, str], ...]
    text_column: str | None
    skip_bad_rows: bool

    @property
    def image_directory(self) -> Path | None:
        return self.masks or self.draw

    @property
    def image_writer(self) -> type[ImageWriter]:
        from nntrainer_cli.cli.image_files import DrawingWriter, MaskWriter

        return MaskWriter if self.masks else DrawingWriter

    @property
    def prints_predictions(self) -> bool:
        """A `.npy` file and images cannot hold a ranking, so `--top` goes to standard output."""
        if self.style or not (self.output or self.image_directory):
            return True
        return bool(self.top) and (not self.output or self.output.suffix.lower() == ".npy")


@click.command("infer")
@model_argument
@click.argument(
    "arguments",
    nargs=-1,
    metavar="INPUT...",
    type=click.Path(readable=False),
    help="Predict for each of these files, directories or texts. Use - for standard input.",
)
@weights_option
@click.option("--output", "-o", type=FILE, help="Write a row per sample to this .npy, .csv or .jsonl file.")
@click.option(
    "--top", type=COUNT, metavar="K", help="Print the K most probable classes instead of all outputs."
)
@click.option(
    "--format",
    "style",
    type=click.Choice(list(STREAM_WRITERS), case_sensitive=False),
    help="Select the format of standard output. The default is csv for tables, and otherwise text.",
)
@click.option(
    "--with-labels/--no-labels",
    "labelled",
    default=None,
    help="State whether the records of raw files also hold labels. This is needed only if the file size "
    "allows both.",
)
@click.option(
    "--hop",
    type=click.FloatRange(1e-6, 1e6),
    metavar="SECONDS",
    help="Slide the window over audio in steps of this duration. The default is a quarter of the input, "
    "unless the file is a single clip.",
)
@click.option(
    "--rate",
    type=COUNT,
    metavar="HZ",
    help="Set the sample rate of raw audio on a pipe. The default is the model's sample rate.",
)
@click.option(
    "--masks",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Write the predicted mask of each image to this directory, as a PNG file.",
)
@click.option(
    "--draw",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Write a copy of each image to this directory, with the detected objects drawn on it.",
)
@click.option(
    "--embeddings",
    is_flag=True,
    help="Output the embedding that the model's head reads, instead of the predictions.",
)
@click.option(
    "--text",
    "texts",
    multiple=True,
    help="Predict for this text, even if it looks like a path. This option can be repeated.",
)
@click.option(
    "--pair",
    "pairs",
    nargs=2,
    multiple=True,
    metavar="TEXT TEXT",
    help="Predict for this text pair, such as a query and a passage. This option can be repeated.",
)
@click.option(
    "--text-column",
    metavar="COLUMN",
    help="Read the texts from this column of a table. The default is the column used in training.",
)
@click.option(
    "--skip-bad-rows", is_flag=True, help="Report an invalid row of a table and continue, instead of failing."
)
@run_options
def command(common: Common, model: Path, **options: Any) -> None:
    """Predict. INPUT is a NumPy, raw, IDX or CSV file, a photo, an audio clip, a directory of them, or
    - for standard input.

    For a model of texts it may also be a sentence, or a file with a text on each line.
    """
    request = _Request(**options)
    _check_usage(request, common.as_json)
    compiled = _compile_model(common, model, request)
    inputs = _inputs(compiled, request.arguments, request.texts)
    inputs += [request.pairs] if request.pairs else []
    paths = [each for each in inputs if isinstance(each, Path)]
    has_texts = len(paths) < len(inputs)
    target, memory_options = common.target(compiled), common.memory_options(compiled)
    weights = request.weights or default_weights(compiled)
    _reserve_outputs(request, compiled, paths, [*common.plugins, *(weight_files(weights) if weights else ())])
    _warn_of_unused_options(request, compiled, paths)
    stream_options = _get_stream_options(compiled, paths, request.hop, request.rate)

    start = trained_weights(compiled, weights)
    workload = inference_workload(
        compiled, memory_options, paths + [Path("-")] * has_texts, start.preprocessing
    )
    workload = workload.needing(writing_overhead(compiled, request.top), *start.memory_overheads)
    run = common.begin(make_plan(compiled, workload, target, memory_options), start)
    preprocessing = sections_within(run.plan).for_use(get_preprocessing(run), common.seed)
    if request.text_column:
        preprocessing = preprocessing.update_input(
            "text", {"text": tuple(map(str.strip, request.text_column.split(",")))}
        )
    decoder = Decoder(compiled, preprocessing, OutputOptions(request.top, request.embeddings))
    schema = decoder.schema
    if stream_options:
        schema = schema._replace(location_fields=("time", *schema.location_fields))

    with ExitStack() as stack:
        writers = _open_file_writers(request, schema, run, paths, preprocessing, stack)
        if request.prints_predictions:
            are_tables = not has_texts and all(_is_table(compiled, path, request) for path in paths)
            style = request.style or ("csv" if are_tables else "text")
            writers.append(
                (JsonWriter if common.as_json else STREAM_WRITERS[style])(sys.stdout.buffer, schema)
            )
        job = partial(infer, run, inputs, preprocessing, request.labelled, decoder)
        job = partial(job, stream_options=stream_options, piped_table=bool(request.text_column))
        with show_read_progress(not (common.as_json or _may_print_to_terminal(request))):
            summary = _predict(run, job, writers, request.output, request.skip_bad_rows)
    if common.as_json and not request.prints_predictions:
        print_json(summary)
    elif (destination := request.output or request.image_directory) and not common.as_json:
        print_diagnostic(f"wrote {summary['samples']} samples to {destination}")


def _may_print_to_terminal(request: _Request) -> bool:
    """Whether predictions go to a terminal or to a pipe, whose reader may print them."""
    return request.prints_predictions and (sys.stdout.isatty() or not sys.stdout.seekable())


def _check_usage(request: _Request, as_json: bool) -> None:
    if not (request.arguments or request.texts or request.pairs):
        raise click.UsageError("Missing argument 'INPUT...'.")
    if request.style and as_json:
        raise click.UsageError("--format and --json exclude each other")
    if request.embeddings and (request.top or request.image_directory):
        raise click.UsageError("--embeddings excludes --top, --masks and --draw")
    destinations = {"--masks": request.masks, "--draw": request.draw, "--output": request.output}
    if len(options := list(filter(destinations.get, destinations))) > 1:
        raise click.UsageError(f"{' and '.join(options)} exclude each other")


def _compile_model(common: Common, path: Path, request: _Request) -> CompiledModel:
    model = common.compile(path)
    if (request.texts or request.pairs or request.text_column) and not model.data.accepts_texts:
        option = "--text" if request.texts else "--pair" if request.pairs else "--text-column"
        raise InputError(f"{option} needs a model with a text_input and a tokenizer")
    for task in model.tasks:
        task.check_options(OutputOptions(request.top, request.embeddings))
    return model.ending_at_features() if request.embeddings else model


def _warn_of_unused_options(request: _Request, model: CompiledModel, paths: Sequence[Path]) -> None:
    if request.labelled is not None and all(model.data.type_of(path) != "file" for path in paths):
        option = "--with-labels" if request.labelled else "--no-labels"
        warn(f"{option} has no effect: it is for raw files, and no input is one")
    are_tables = [_is_table(model, path, request) for path in paths]
    if request.skip_bad_rows and not (any(are_tables) or model.data.accepts_texts):
        warn("--skip-bad-rows has no effect: it is for tables, and no input is one")


def _open_file_writers(
    request: _Request,
    schema: OutputSchema,
    run: Run,
    paths: Sequence[Path],
    preprocessing: Preprocessing,
    stack: ExitStack,
) -> list[Writer]:
    if directory := request.image_directory:
        stack.enter_context(transaction())
        return [request.image_writer(sys.stdout.buffer, schema, directory, paths, run.plan, preprocessing)]
    if output := request.output:
        if output.suffix.lower() == ".npy" and schema.joins_samples:
            raise InputError(
                f"--output {output}: the predictions are no array; end the name in .csv or .jsonl"
            )
        return [FILE_WRITERS[output.suffix.lower()](stack.enter_context(atomic_write(output)), schema)]
    return []


def _inputs(model: CompiledModel, arguments: Sequence[str], texts: Sequence[str]) -> list[Path | Texts]:
    """Paths and lists of sentences, in order, and then the texts of --text."""
    inputs: list[Path | Texts] = []
    marked = [
        *((model.data.is_sentence(each), each) for each in arguments),
        *((True, each) for each in texts),
    ]
    for are_texts, pairs in groupby(marked, lambda pair: pair[0]):
        group = [each for _, each in pairs]
        inputs += [group] if are_texts else map(Path, group)
    for path in inputs:
        if isinstance(path, Path) and str(path) != "-" and not os.path.exists(path):
            hint = "; if it is a text, put --text before it" * model.data.accepts_texts
            raise InputError(f"{path}: no such file or directory{hint}")
    return inputs


def _is_table(model: CompiledModel, path: Path, request: _Request) -> bool:
    if not model.data.holds_texts(path):
        return model.data.type_of(path) in ("csv", "files")
    return bool(request.text_column if str(path) == "-" else get_table_suffix(path))


def _get_stream_options(
    model: CompiledModel, inputs: Sequence[Path], hop: float | None, rate: int | None
) -> AudioStreamOptions | None:
    """None if no input is audio."""
    audio_files = [str(path) for path in inputs if model.data.type_of(path) == "sound"]
    if hop is not None and not (audio_files and hop > 0):
        raise InputError(f"--hop {hop}: expected seconds, and an input that is audio")
    if rate and "-" not in audio_files:
        raise InputError("--rate is for raw audio on standard input; a file states its own")
    return AudioStreamOptions(hop, rate) if audio_files else None


def _reserve_outputs(
    request: _Request, model: CompiledModel, paths: Sequence[Path], used: Iterable[Path]
) -> None:
    """Check `--output`, `--masks` and `--draw`, which must replace none of `paths` and `used`, and lock them."""
    if request.output or request.image_directory:
        click.get_current_context().with_resource(hold_locks())
    if directory := request.image_directory:
        request.image_writer.check_directory(directory, model, paths)
    if output := request.output:
        if output.suffix.lower() not in FILE_WRITERS:
            raise InputError(f"--output {output}: expected a name that ends in {', '.join(FILE_WRITERS)}")
        files = [Path("/dev/stdin") if str(path) == "-" else path for path in paths]
        protect_inputs(output, "--output", model, [*files, *used])
        reserve_file(output, "--output")


def _predict(
    run: Run, job: Callable[..., None], writers: list[Writer], output: Path | None, skips: bool
) -> dict[str, object]:
    skipped_rows = 0

    def skip(error: InputError) -> None:
        """Not by way of `warn`, which remembers every message."""
        nonlocal skipped_rows
        skipped_rows += 1
        print_diagnostic(f"skipped: {error}")

    def receive(batch: Predictions) -> None:
        for writer in writers if batch.row_count else ():
            writer.write(batch)

    try:
        streams = any(writer.streams and writer.file is sys.stdout.buffer for writer in writers)
        job(receive, streams, skipped=skip if skips else None)
        summary: dict[str, object] = {
            "samples": writers[0].samples,
            "output": output and str(output),
            "engine": run.plan.engine.name,
            "arena_bytes": run.plan.layout.arena_bytes,
            "predicted_peak_rss_bytes": run.plan.layout.predicted_peak_rss_bytes,
            "peak_rss_bytes": peak_rss_bytes(),
        } | ({"skipped_rows": skipped_rows} if skips else {})
        for writer in writers:
            writer.finish(summary)
    except BrokenPipeError:
        if output:
            raise RunError(f"standard output was closed early, so {output} was not written") from None
        raise  # As after `| head`: the command ends quietly.
    except OSError as error:
        if output:  # `atomic_write` reports it.
            raise
        raise RunError(f"cannot write the results: {error.strerror}") from None
    return summary
