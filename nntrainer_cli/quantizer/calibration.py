"""Calibration on training samples: equalizing channels, choosing each tensor's range, and correcting the biases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import NamedTuple

from nntrainer_cli.data.progress import report_progress
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.ops.int8 import Quantization
from nntrainer_cli.quantizer.bias_correction import correct_biases
from nntrainer_cli.quantizer.equalization import equalize_channels
from nntrainer_cli.quantizer.histogram import (
    Histogram,
    narrow_quantization,
    select_quantization,
    widen_quantization,
)
from nntrainer_cli.quantizer.markers import MarkedModel, Marker, find_computing_readers
from nntrainer_cli.quantizer.output_error import OutputComparison
from nntrainer_cli.quantizer.probes import ProbedRun
from nntrainer_cli.quantizer.rounding import round_weights

#: The work that each stage may take, and the bounds on its samples: for the ranges, for measuring each layer alone,
#: and for deciding between alternatives.
_STAGE_FLOPS = 1 << 37
_RANGE_SAMPLES, _LAYER_SAMPLES, _DECISION_SAMPLES = (128, 32768), (4, 256), (16, 1024)
#: An output error below this hardly changes a prediction, so no more time is spent on it.
_NEGLIGIBLE_ERROR = 0.03
#: The ranges of at most so many layers are searched, each among these fractions of its width.
_MAX_SEARCHED_LAYERS = 24
_RANGE_FRACTIONS = (0.85, 0.7, 0.6, 0.5, 0.42, 0.35, 0.25)
#: An alternative must cut the error to this share, since it is measured on few samples.
_WORTHWHILE_ERROR = 0.9


@dataclass(frozen=True)
class LayerError:
    name: str
    #: With only this layer in int8: the RMS error of the model's outputs, over their standard deviation.
    output_error: float


class Calibration(NamedTuple):
    #: With the float32 weights that are to be rounded.
    marked: MarkedModel
    quantizations: dict[Marker, Quantization]
    sample_count: int
    #: With all layers in int8, and with each alone, the largest first.
    output_error: float
    layer_errors: list[LayerError]


def calibrate(
    marked: MarkedModel, probed: ProbedRun, requested_count: int | None, range_factor: float = 1
) -> Calibration:
    """`probed` has the weights of `marked`. A `range_factor` over 1 leaves codes for values beyond the samples'."""
    sample_count = min(requested_count or _count_samples(probed, 1, _RANGE_SAMPLES), probed.samples.samples)
    marked = equalize_channels(marked, probed, sample_count)
    probed.set_weights(marked.model.get_sources())
    quantizations = _select_quantizations(marked, probed, sample_count)
    quantizations |= {each: widen_quantization(quantizations[each], range_factor) for each in marked.limits}
    names = list(dict.fromkeys(marker.section for marker in marked.limits))
    layer_comparison = OutputComparison(probed, _count_samples(probed, len(names), _LAYER_SAMPLES))
    rounded = round_weights(marked, quantizations)
    measure_layers = partial(_measure_layers, marked, layer_comparison, quantizations, rounded)
    errors = measure_layers(names)
    worst = [name for name in sorted(names, key=errors.__getitem__) if errors[name] > _NEGLIGIBLE_ERROR]
    worst = worst[-_MAX_SEARCHED_LAYERS:]
    if worst and range_factor == 1:
        pass_count = len(worst) * len(_RANGE_FRACTIONS)
        comparison = OutputComparison(probed, _count_samples(probed, pass_count, _DECISION_SAMPLES))
        quantizations |= _search_ranges(marked, comparison, quantizations, worst)
        errors |= measure_layers(worst)
    marked, output_error = _try_bias_correction(marked, probed, quantizations, sample_count)
    layer_errors = sorted(starmap(LayerError, errors.items()), key=lambda each: -each.output_error)
    return Calibration(marked, quantizations, sample_count, output_error, layer_errors)


def _count_samples(probed: ProbedRun, pass_count: int, bounds: tuple[int, int]) -> int:
    count = _STAGE_FLOPS // (probed.model.flops * pass_count)
    return min(max(count, bounds[0]), bounds[1], probed.samples.samples)


def _may_clip(marked: MarkedModel, group: Sequence[Marker]) -> bool:
    """A model's outputs are never clipped: its largest predictions are no less important than the others."""
    return all(find_computing_readers(marked.model, marker.section) for marker in group)


def _select_quantizations(
    marked: MarkedModel, probed: ProbedRun, sample_count: int
) -> dict[Marker, Quantization]:
    histograms = {marker: Histogram(limits) for marker, limits in marked.limits.items()}
    probed.observe(sample_count, {marker: each.update for marker, each in histograms.items()})
    if marker := next((marker for marker, each in histograms.items() if not each.is_finite), None):
        cause = "gives a NaN or an infinity on the training data, which int8 cannot hold"
        raise InputError(marked.model.layers[marker.section].node.layer.about(None, cause))
    quantizations = dict(marked.fixed)
    for group in marked.groups:
        selected = select_quantization([histograms[marker] for marker in group], _may_clip(marked, group))
        quantizations |= dict.fromkeys(group, selected)
    return quantizations


def _measure_layers(
    marked: MarkedModel,
    comparison: OutputComparison,
    quantizations: Mapping[Marker, Quantization],
    rounded: Mapping[str, WeightSource],
    names: Sequence[str],
) -> dict[str, float]:
    """Return the output error of each of the sections `names`, with its weights and its outputs alone rounded."""
    owners, errors = marked.model.get_owners(), {}
    for index, name in enumerate(names):
        report_progress("measuring", "layers", index, len(names))
        section = marked.model.layers[name]
        weight_names = rounded.keys() & {f"{owners[section.scope]}:{role}" for role in section.weights}
        own = {marker: each for marker, each in quantizations.items() if marker.section == name}
        errors[name] = comparison.measure_error(own, {each: rounded[each] for each in weight_names})
    return errors


def _search_ranges(
    marked: MarkedModel,
    comparison: OutputComparison,
    quantizations: Mapping[Marker, Quantization],
    names: Sequence[str],
) -> dict[Marker, Quantization]:
    """Return the narrower ranges of the sections `names` that lower the output error.

    A histogram cannot tell that the next layers depend more on a tensor's small values than on its large ones.
    """
    groups = [
        each for each in marked.groups if any(m.section in names for m in each) and _may_clip(marked, each)
    ]
    narrowed: dict[Marker, Quantization] = {}
    for index, group in enumerate(groups):
        report_progress("searching ranges", "tensors", index, len(groups))
        current = quantizations[group[0]]
        limit = _WORTHWHILE_ERROR * comparison.measure_error(dict.fromkeys(group, current), {})
        for fraction in _RANGE_FRACTIONS:
            candidate = dict.fromkeys(group, narrow_quantization(current, fraction))
            if (error := comparison.measure_error(candidate, {})) < limit:
                narrowed, limit = narrowed | candidate, error
            elif error > 3 * limit:  # Clipping dominates, and only grows from here.
                break
    return narrowed


def _try_bias_correction(
    marked: MarkedModel, probed: ProbedRun, quantizations: Mapping[Marker, Quantization], sample_count: int
) -> tuple[MarkedModel, float]:
    """Return the better model and its output error. Where the shifts are small, their estimates only add noise."""
    comparison = OutputComparison(probed, _count_samples(probed, 4, _DECISION_SAMPLES))
    rounded = round_weights(marked, quantizations)
    error = comparison.measure_error(quantizations, rounded)
    if error <= _NEGLIGIBLE_ERROR:
        return marked, error
    corrected = correct_biases(marked, probed, quantizations, rounded, sample_count)
    corrected_error = comparison.measure_error(quantizations, round_weights(corrected, quantizations))
    return (corrected, corrected_error) if corrected_error < _WORTHWHILE_ERROR * error else (marked, error)
