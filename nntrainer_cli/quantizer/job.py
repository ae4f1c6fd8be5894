"""The steps of `quantize`. Each has a run of its own, whose memory is released before the next one's is allocated."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import Data, Preprocessing
from nntrainer_cli.errors import InputError, quietly, warn
from nntrainer_cli.formats.atomic import get_scratch_path, get_staged_path, transaction
from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.formats.weights import weight_files
from nntrainer_cli.interchange.calibration import drop_calibrations, fold_calibrations
from nntrainer_cli.interchange.files import check_targets
from nntrainer_cli.jobs.calibration import create_calibrator
from nntrainer_cli.jobs.evaluate import evaluate
from nntrainer_cli.jobs.options import Options
from nntrainer_cli.jobs.persistence.preprocessing import get_preprocessing
from nntrainer_cli.jobs.persistence.weights import find_trained_weights, load_weights, trained_weights
from nntrainer_cli.jobs.workloads import sections_within
from nntrainer_cli.memory.process import peak_rss_bytes
from nntrainer_cli.quantizer.calibration import Calibration, calibrate
from nntrainer_cli.quantizer.editable import EditableModel, create_editable_model
from nntrainer_cli.quantizer.extrapolation import EXTRAPOLATION_RANGE_FACTOR, is_extrapolating
from nntrainer_cli.quantizer.folding import fold_model
from nntrainer_cli.quantizer.markers import MarkedModel, find_computing_readers, mark_model
from nntrainer_cli.quantizer.output import OutputDirectory
from nntrainer_cli.quantizer.planner import StepPlanner
from nntrainer_cli.quantizer.probes import ProbedModel, ProbedRun
from nntrainer_cli.quantizer.request import QuantizeRequest, find_kept_layers, find_obstacles
from nntrainer_cli.quantizer.result import Evaluation, QuantizeResult
from nntrainer_cli.quantizer.rounding import round_weights
from nntrainer_cli.quantizer.training import train_quantized
from nntrainer_cli.runtime.run import Start, starting_values
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.training.loop import Observer
from nntrainer_cli.training.trainer import NotFiniteError


def quantize(
    model: CompiledModel,
    request: QuantizeRequest,
    options: Options,
    observer: Observer,
    observer_overheads: Sequence[MemoryOverhead] = (),
) -> QuantizeResult:
    """Write the int8 form of `model`: all its files, or none. `observer` follows quantization-aware training."""
    output = OutputDirectory(request.output_directory, request.float_head, model.settings.tokenizer)
    with transaction():
        start = _check_request(model, request, output)
        sources = starting_values(model.graph, options.seed, start.sources) | dict(start.sources)
        folded, is_calibration_folded = _fold_model(model, request, sources, start, output)
        extrapolates = is_extrapolating(model)
        marked, float_layers = mark_model(folded, find_kept_layers(folded, request, extrapolates))
        if not marked:
            matrices = (name for name, section in folded.layers.items() if section.has_matrix)
            raise _create_rejection(
                model, [f"'{name}' would stay float32: {float_layers[name]}" for name in matrices]
            )
        planner = StepPlanner(model, marked, request, options, start, observer_overheads)
        planner.check_plans(output)
        with ExitStack() as files:
            data, float32 = _evaluate_float32(planner, model, start, files)
            if _has_float64_inputs(data):
                data.close()
                data = _reopen_data(planner, output, data.preprocessing, files)
            if is_calibration_folded:
                data.preprocessing = drop_calibrations(data.preprocessing)
            split_name = _select_split(data)
            steps = _Steps(planner, data, output)
            range_factor = EXTRAPOLATION_RANGE_FACTOR if extrapolates else 1
            calibration = steps.calibrate(marked, request.calibration_samples, range_factor)
            trained = steps.train(calibration, request.epochs, observer) if request.epochs else None
            int8 = steps.stage(trained or steps.round_model(calibration), split_name)
        output.stage_model(int8.model, int8.sources, int8.preprocessing, model.file.path)
        return QuantizeResult(
            model=output.model,
            weights=output.base_weights,
            float32_bytes=4 * sum(weight.size for weight in model.graph.weights.values() if weight.saved),
            int8_bytes=get_staged_path(output.base_weights).stat().st_size,
            calibration_samples=calibration.sample_count,
            split_name=split_name,
            float32=float32,
            int8=int8.evaluation,
            output_error=calibration.output_error,
            layer_errors=calibration.layer_errors,
            sensitive_layers=_find_sensitive_layers(marked, calibration.layer_errors[0].name),
            float_layers=float_layers,
            is_trained=bool(trained) if request.epochs else None,
            peak_rss_bytes=peak_rss_bytes(),
        )


def _fold_model(
    model: CompiledModel,
    request: QuantizeRequest,
    sources: Mapping[str, WeightSource],
    start: Start,
    output: OutputDirectory,
) -> tuple[EditableModel, bool]:
    """Also return whether the calibration is now in the weights. Further training would undo it there."""
    calibrated, remaining = fold_calibrations(model, start.preprocessing or Preprocessing(), sources)
    is_folded = calibrated != sources and not (remaining or request.epochs or request.float_head)
    editable = create_editable_model(model, calibrated if is_folded else sources, output.model)
    if is_folded:
        editable = editable.without_settings("calibrate")
        editable = editable.with_layers(each.without_keys("calibrate") for each in editable.layers.values())
    return fold_model(editable), is_folded


def _create_rejection(model: CompiledModel, reasons: Sequence[str]) -> InputError:
    return InputError("\n  - ".join([f"{model.file.path} cannot be quantized:", *reasons]))


def _check_request(model: CompiledModel, request: QuantizeRequest, output: OutputDirectory) -> Start:
    """Lock the output files, and return the float32 weights."""
    reasons = list(find_obstacles(model, request))
    try:
        start = trained_weights(model, request.weights)
    except InputError as error:
        reasons.append(str(error).removeprefix(f"{model.file.path}: "))
    weights = request.weights or find_trained_weights(model)
    inputs = [*request.plugins, *(weight_files(weights) if weights else ())]
    try:
        check_targets(output.files, model, inputs, request.force)
    except InputError as error:
        if not reasons:
            raise
        reasons.append(str(error))
    if reasons:
        raise _create_rejection(model, reasons)
    return start


def _select_split(data: Data) -> str:
    """Return the set that `eval` uses, or else the training set."""
    return next(name for name in ("test", "valid", "train") if name in data.sets)


def _evaluate_float32(
    planner: StepPlanner, model: CompiledModel, start: Start, files: ExitStack
) -> tuple[Data, Evaluation | None]:
    """Open the data, with the preprocessing and the split of the weights, and evaluate `model` on it."""
    run = planner.create_run(planner.plan_evaluation(model), start)
    sections = sections_within(run.plan)
    data = files.enter_context(
        closing(sections.open(run.seed, sections.for_use(get_preprocessing(run), run.seed)))
    )
    run.preprocessing = data.preprocessing
    if not model.graph.labels:
        return data, None
    return data, Evaluation.create(*evaluate(run, data.sets[_select_split(data)]))


def _has_float64_inputs(data: Data) -> bool:
    """An int8 model rounds those before it scales them, as a device does, so they have to be opened for it."""
    fields = (field for dataset in data.sets.values() for field in dataset.inputs)
    return any(field.feature.is_tabular or field.array.dtype == "float64" for field in fields)


def _reopen_data(
    planner: StepPlanner, output: OutputDirectory, known: Preprocessing, files: ExitStack
) -> Data:
    sections = sections_within(planner.plan_int8_evaluation(output))
    with quietly():
        return files.enter_context(closing(sections.open(planner.seed, known)))


def _find_sensitive_layers(marked: MarkedModel, worst_name: str) -> list[str]:
    """A tensor stays in float32 only if both the layer that writes it and those that read it do."""
    names = worst_name, *find_computing_readers(marked.model, worst_name, with_concats=True)
    return list(dict.fromkeys(marked.model.layers[name].node.name for name in names))


@dataclass(frozen=True)
class _Int8Model:
    model: EditableModel
    sources: Mapping[str, WeightSource]
    preprocessing: Preprocessing
    evaluation: Evaluation | None = None


@dataclass(frozen=True)
class _Steps:
    planner: StepPlanner
    data: Data
    output: OutputDirectory

    def calibrate(self, marked: MarkedModel, sample_count: int | None, range_factor: float) -> Calibration:
        model = ProbedModel(marked)
        run = self.planner.create_run(self.planner.plan_calibration(model), Start({}))
        probed = ProbedRun(model, run, self.data.sets["train"])
        probed.set_weights(marked.model.get_sources())
        return calibrate(marked, probed, sample_count, range_factor)

    def round_model(self, calibration: Calibration, balances_kernels: bool = True) -> _Int8Model:
        marked, quantizations = calibration.marked, calibration.quantizations
        sources = marked.model.get_sources() | round_weights(marked, quantizations, balances_kernels)
        return _Int8Model(
            self.output.create_int8_model(marked, quantizations), sources, self.data.preprocessing
        )

    def stage(self, int8: _Int8Model, split_name: str) -> _Int8Model:
        """Write the weights, and evaluate them from that file as `eval` will. Thresholds are fitted again."""
        model = int8.model.compile()
        path = self.output.stage_weights(model, int8.sources, int8.preprocessing)
        if not model.graph.labels:
            return int8
        start = replace(load_weights(model, path), preprocessing=int8.preprocessing)
        run = self.planner.create_run(self.planner.plan_evaluation(model), start)
        if any(task.needs_calibration for task in model.tasks):
            with quietly():  # Training has warned of a small validation set.
                create_calibrator(run, self.data.sets.get("valid"))()
        evaluation = Evaluation.create(*evaluate(run, self.data.sets[split_name]))
        if (preprocessing := get_preprocessing(run)) is not int8.preprocessing:
            self.output.stage_weights(model, int8.sources, preprocessing)
        return replace(int8, preprocessing=preprocessing, evaluation=evaluation)

    def train(self, calibration: Calibration, epochs: int, observer: Observer) -> _Int8Model | None:
        """Return the model after quantization-aware training, if in int8 it is better than before."""
        split_name = "valid" if "valid" in self.data.sets else "train"
        calibrated = self.stage(self.round_model(calibration), split_name)
        # From the rounded weights, so that training starts with exactly the calibrated model.
        start = Start(calibrated.sources, preprocessing=self.data.preprocessing)
        run = self.planner.create_run(self.planner.plan_training(calibration.quantizations), start)
        scratch = get_scratch_path(self.output.model)
        try:
            marked = train_quantized(calibration.marked, run, self.data.sets, epochs, observer, scratch)
        except NotFiniteError as error:
            warn(f"quantization-aware training failed: {error}; try a lower --learning-rate")
            return None
        del run
        trained = self.round_model(calibration._replace(marked=marked), balances_kernels=False)
        before, after = calibrated.evaluation, self.stage(trained, split_name).evaluation
        return trained if before and after and after.is_better_than(before) else None
