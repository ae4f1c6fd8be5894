"""Bias correction: rounding shifts the mean of each channel, and the bias can shift it back."""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.ops.int8 import Quantization
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.quantizer.editable import LayerSection
from nntrainer_cli.quantizer.markers import MarkedModel, Marker, get_linear_marker
from nntrainer_cli.quantizer.probes import Callback, ProbedRun, create_rounders

#: Each keeps a float32 mean for each channel.
MAX_CORRECTION_BATCHES = 32


class _Correction:
    """It applies its estimate so far, so that in one pass each layer corrects only what the earlier ones leave."""

    def __init__(self, section: LayerSection, round_values: Callback | None) -> None:
        self._is_dense, self._round_values = section.node.layer.is_dense, round_values
        self._exact_means: deque[Array] = deque()
        self._batch_count = 0
        self.shifts = np.zeros(section.channel_count, np.float32)

    def _view_channels(self, x: Array) -> Array:
        """Return `x` with its output channels on the last axis."""
        return x if self._is_dense else np.moveaxis(x, 1, 3)

    def _compute_means(self, x: Array) -> Array:
        means: Array = self._view_channels(x).mean(axis=(0, 1, 2), dtype=np.float64).astype(np.float32)
        return means

    def record_exact(self, x: Array) -> None:
        self._exact_means.append(self._compute_means(x))

    def correct(self, x: Array) -> None:
        """Later batches weigh more, because the earlier layers' estimates have settled by then."""
        self._batch_count += 1
        shifts = self._exact_means.popleft() - self._compute_means(x)
        self.shifts += (shifts - self.shifts) * (2 / (self._batch_count + 1))
        self._view_channels(x)[...] += self.shifts
        if self._round_values:
            self._round_values(x)


def correct_biases(
    marked: MarkedModel,
    probed: ProbedRun,
    quantizations: Mapping[Marker, Quantization],
    rounded: Mapping[str, WeightSource],
    sample_count: int,
) -> MarkedModel:
    """Return the model with biases for which its channels have their float32 means, with `rounded` weights."""
    rounders, shared = create_rounders(quantizations), marked.model.find_sharing_names()
    sections = {
        get_linear_marker(each): each
        for each in marked.get_matrix_sections()
        if each.name not in shared and (each.node.layer.is_dense or not each.node.layer.distribute)
    }
    corrections = {marker: _Correction(section, rounders.get(marker)) for marker, section in sections.items()}
    sample_count = min(sample_count, MAX_CORRECTION_BATCHES * probed.rows)
    # Another draw of samples than that on which the result is judged.
    probed.observe(sample_count, {marker: each.record_exact for marker, each in corrections.items()}, draw=1)
    with probed.replace_weights(rounded):
        probed.observe(
            sample_count, rounders | {marker: each.correct for marker, each in corrections.items()}, draw=1
        )
    corrected = (
        each.with_bias(each.read_bias() + corrections[marker].shifts) for marker, each in sections.items()
    )
    return replace(marked, model=marked.model.with_layers(corrected))
