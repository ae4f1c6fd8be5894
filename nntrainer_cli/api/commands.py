"""The commands that write a model, as functions. A parameter is named after the command's option."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

from nntrainer_cli.api import arguments
from nntrainer_cli.api.arguments import MAX_COUNT, PathLike, RunOptions, check_optional
from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.config.limits import MAX_INTEGER, MAX_THREADS
from nntrainer_cli.config.model_file import read_model_file
from nntrainer_cli.data.pixel_scale import parse_pixel_scale
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.atomic import hold_locks
from nntrainer_cli.interchange import registry
from nntrainer_cli.interchange.backbones import compile_with_backbones
from nntrainer_cli.interchange.export import ExportRequest, ExportResult
from nntrainer_cli.interchange.ir.result import ImportResult
from nntrainer_cli.memory.process import process_bytes
from nntrainer_cli.quantizer.request import QuantizeRequest
from nntrainer_cli.quantizer.result import QuantizeResult
from nntrainer_cli.scaffold.request import TASK_NAMES, Request
from nntrainer_cli.scaffold.result import InitResult
from nntrainer_cli.training.loop import Observer
from nntrainer_cli.tuning.request import (
    DEFAULT_MAX_MEMBERS,
    MAX_MEMBERS,
    ExportLimits,
    TrialRecord,
    TuneObserver,
    TuneRequest,
    TuneResult,
)

type Overrides = Mapping[str, object] | None


def _check_count(name: str, given: object, maximum: int = MAX_INTEGER) -> int | None:
    return check_optional(arguments.whole, name, given, 1, maximum)


def _check_text(name: str, given: object) -> str | None:
    """Several names become a list, as in a model file."""
    return None if given is None else ", ".join(arguments.texts(name, given))


def _check_choice(name: str, given: object, accepted: Iterable[str]) -> str | None:
    """Case is ignored, as on the command line."""
    by_lower_case = {each.lower(): each for each in accepted}
    return None if given is None else by_lower_case[arguments.word(name, str(given).lower(), by_lower_case)]


def _compile_model(model: PathLike, overrides: Overrides) -> CompiledModel:
    path = arguments.path("the model file", model)
    return compile_with_backbones(read_model_file(path, arguments.format_overrides(overrides)))


def _select_options(formats: Mapping[str, registry.Format], name: str, **options: Any) -> dict[str, Any]:
    """Return the `options` that are set. Raises InputError for one that the format `name` does not accept."""
    provided = {key: value for key, value in options.items() if value is not None and value is not False}
    registry.check_options(formats, name, {key: key for key in provided})
    return provided


def init_model(
    data: PathLike,
    output: PathLike,
    *,
    label: str | Sequence[str] | None = None,
    task: str | None = None,
    group: str | None = None,
    window: int | None = None,
    horizon: int | range | None = None,
    pretrained: PathLike | None = None,
    chat_template: PathLike | None = None,
    memory_budget: int | str | None = None,
    overrides: Overrides = None,
    force: bool = False,
) -> InitResult:
    """`nntrainer init`. `pretrained` is `--from`, and `horizon=range(1, 25)` is `--horizon 1..24`."""
    resident_bytes = process_bytes()
    from nntrainer_cli.scaffold.create import create

    first_step = None
    if isinstance(horizon, range):
        if not horizon or horizon.step != 1:
            raise InputError(f"horizon must be a number or consecutive steps, not {horizon}")
        first_step, horizon = _check_count("the first step of horizon", horizon[0]), horizon[-1]
    request = Request(
        arguments.path("data", data),
        arguments.path("output", output),
        label=_check_text("label", label),
        task=_check_choice("task", task, TASK_NAMES),
        group="" if group == "none" else _check_text("group", group),
        window=_check_count("window", window),
        horizon=_check_count("horizon", horizon),
        first_step=first_step,
        pretrained=None if pretrained is None else str(arguments.path("pretrained", pretrained)),
        chat_template=None if chat_template is None else str(arguments.path("chat_template", chat_template)),
        memory_budget=check_optional(arguments.size, "memory_budget", memory_budget, 0),
        overrides={key: text or "" for key, text in arguments.format_overrides(overrides).items()},
        force=arguments.flag("force", force),
    )
    return create(request, resident_bytes)


def import_model(
    source: PathLike,
    output: PathLike,
    *,
    model: PathLike | None = None,
    overrides: Overrides = None,
    verify: bool | None = None,
    input_shapes: Sequence[Sequence[int]] | None = None,
    pixel_scale: str | None = None,
    skip_weights: str | Sequence[str] | None = None,
    quantize: str | None = None,
    force: bool = False,
) -> ImportResult:
    """`nntrainer import`. `verify` is True for `--verify`, and False for `--no-verify`."""
    source_path = arguments.path("source", source)
    name = registry.select_importer(source_path)
    try:
        scale = None if pixel_scale is None else parse_pixel_scale(str(pixel_scale))
    except ValueError as error:
        raise InputError(f"pixel_scale = {pixel_scale}: {error}") from None
    options = _select_options(
        registry.IMPORTERS,
        name,
        model=model,
        overrides=overrides,
        verify=arguments.flag("verify", verify),
        no_verify=verify is not None and not verify,
        input_shapes=None if input_shapes is None else tuple(map(arguments.dims, input_shapes)),
        pixel_scale=scale,
        skip_weights=tuple(arguments.texts("skip_weights", skip_weights)) or None,
        quantize=_check_choice("quantize", quantize, registry.IMPORT_QUANTIZATIONS),
    )
    options = {key: value for key, value in options.items() if key not in registry.MODEL_OPTIONS}
    importer = registry.IMPORTERS[name]
    if "model" in importer.options and model is None:
        raise InputError(f"{importer.description} holds no layers; pass its base model's file as model")
    with hold_locks():
        options |= {} if model is None else {"base": _compile_model(model, overrides)}
        result: ImportResult = importer.load_converter()(
            source_path, arguments.path("output", output), arguments.flag("force", force), **options
        )
    return result


def export_model(
    model: PathLike,
    output: PathLike,
    *,
    format: str | None = None,
    weights: PathLike | None = None,
    overrides: Overrides = None,
    quantize: str | None = None,
    with_preprocessing: bool = False,
    target: str | None = None,
    prefix: str | None = None,
    inference_only: bool = False,
    memory_budget: int | str | None = None,
    batch_size: int | None = None,
    threads: int | None = None,
    seed: int | None = None,
    force: bool = False,
) -> ExportResult:
    """`nntrainer export`."""
    output_path = arguments.path("output", output)
    name = _check_choice("format", format, registry.DIRECTORY_FORMATS) or registry.select_exporter(
        output_path
    )
    options = _select_options(
        registry.EXPORTERS,
        name,
        quantize=_check_choice("quantize", quantize, registry.EXPORT_QUANTIZATIONS),
        with_preprocessing=arguments.flag("with_preprocessing", with_preprocessing),
        target=_check_choice("target", target, registry.C_TARGETS),
        prefix=_check_text("prefix", prefix),
        inference_only=arguments.flag("inference_only", inference_only),
        memory_budget=check_optional(arguments.size, "memory_budget", memory_budget, 0),
        batch_size=_check_count("batch_size", batch_size),
        threads=_check_count("threads", threads, MAX_THREADS),
        seed=check_optional(arguments.whole, "seed", seed, 0, MAX_COUNT),
    )
    weights_path = check_optional(arguments.path, "weights", weights)
    with hold_locks():
        request = ExportRequest(
            _compile_model(model, overrides), output_path, weights_path, arguments.flag("force", force)
        )
        return registry.EXPORTERS[name].export_model(request, **options)


def quantize_model(
    model: PathLike,
    output: PathLike,
    *,
    weights: PathLike | None = None,
    overrides: Overrides = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    calibration_samples: int | None = None,
    keep_float: str | Sequence[str] = (),
    float_head: bool = False,
    force: bool = False,
    **options: Unpack[RunOptions],
) -> QuantizeResult:
    """`nntrainer quantize`. `options` are those of `Model.load`."""
    from nntrainer_cli.quantizer.job import quantize

    request = QuantizeRequest(
        arguments.path("output", output),
        weights=check_optional(arguments.path, "weights", weights),
        epochs=_check_count("epochs", epochs),
        learning_rate=check_optional(arguments.positive, "learning_rate", learning_rate, 1),
        calibration_samples=_check_count("calibration_samples", calibration_samples),
        keep_float=tuple(arguments.texts("keep_float", keep_float)),
        float_head=arguments.flag("float_head", float_head),
        force=arguments.flag("force", force),
    )
    run_options = arguments.create_options(**options)
    return quantize(_compile_model(model, overrides), request, run_options, Observer())


class _TrialCallback(TuneObserver):
    def __init__(self, on_trial: Callable[[TrialRecord], object]) -> None:
        self._on_trial = on_trial

    def trial_done(self, record: TrialRecord) -> None:
        self._on_trial(record)


def tune_model(
    model: PathLike,
    output: PathLike,
    *,
    time_limit: float | None = None,
    trials: int | None = None,
    overrides: Overrides = None,
    ranges: Mapping[str, object] | None = None,
    only_ranges: bool = False,
    max_ram: int | str | None = None,
    max_flash: int | str | None = None,
    target: str | None = None,
    inference_only: bool = False,
    max_members: int = DEFAULT_MAX_MEMBERS,
    resume: bool = False,
    force: bool = False,
    on_trial: Callable[[TrialRecord], object] | None = None,
    **options: Unpack[RunOptions],
) -> TuneResult:
    """`nntrainer tune`. A value of `ranges` is text such as `0.01..1`, or a list."""
    from nntrainer_cli.tuning.job import tune

    limits = ExportLimits(
        check_optional(arguments.size, "max_ram", max_ram, 0),
        check_optional(arguments.size, "max_flash", max_flash, 0),
        _check_choice("target", target, registry.C_TARGETS) or ExportLimits.target,
        arguments.flag("inference_only", inference_only),
    )
    if (target or inference_only) and not limits:
        raise InputError("target and inference_only need max_ram or max_flash")
    if only_ranges and not ranges:
        raise InputError("only_ranges needs ranges")
    request = TuneRequest(
        arguments.path("the model file", model),
        arguments.path("output", output),
        time_limit_seconds=check_optional(arguments.positive, "time_limit", time_limit),
        trial_count=_check_count("trials", trials),
        overrides=arguments.format_overrides(overrides),
        ranges={
            key: arguments.ini_text(value) for key, value in arguments.by_name("ranges", ranges or {}).items()
        },
        only_ranges=arguments.flag("only_ranges", only_ranges),
        export_limits=limits,
        max_members=arguments.whole("max_members", max_members, 1, MAX_MEMBERS),
        resume=arguments.flag("resume", resume),
        force=arguments.flag("force", force),
    )
    observer = None if on_trial is None else _TrialCallback(arguments.function("on_trial", on_trial))
    return tune(request, arguments.create_options(**options), observer)
