"""Equalization: rescaling the channels between matrices, which keeps the function and evens out what shares a scale.

A tensor has one scale for all its channels, and an output channel's weights have one for all their inputs. Multiplying
a channel by a factor, and dividing the weights that read it, moves precision from those weights to the tensor.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.quantizer.channel_groups import ChannelGroup, find_channel_groups
from nntrainer_cli.quantizer.editable import LayerSection
from nntrainer_cli.quantizer.markers import MarkedModel, Marker
from nntrainer_cli.quantizer.probes import ProbedRun

#: A channel counts as at least this share of the largest one, since it may be more active on other data.
_MIN_SHARE = 1 / 64
#: relu6 clips at 6, so its channels are only made larger, and only until their largest observed value is this.
_RELU6_TARGET = 4.5


def _update_maxima(maxima: Array, stride: int, x: Array) -> None:
    if (len(maxima), stride) != (x.shape[1], x.shape[2] * x.shape[3]):
        x = x.reshape(-1, len(maxima), stride, 1)
    np.maximum(maxima, np.maximum(x.max(axis=(0, 2, 3)), -x.min(axis=(0, 2, 3))), out=maxima)


def _compute_input_maxima(section: LayerSection, channel_count: int) -> Array:
    """Return, for each input channel, its largest weight relative to the largest of the same output channel."""
    matrix, group_count = section.matrix, section.group_count
    divisors = np.maximum(section.compute_channel_maxima(), np.finfo(np.float32).tiny)
    if section.output_axis:
        maxima = np.concatenate([(np.abs(values) / divisors).max(axis=1) for _, values in matrix.read_rows()])
        return np.asarray(maxima.reshape(channel_count, -1).max(axis=1))
    maxima = np.zeros((group_count, channel_count // group_count), np.float32)
    for rows, values in matrix.read_rows():
        relative = np.abs(values).reshape(len(values), maxima.shape[1], -1).max(axis=2) / divisors[rows, None]
        np.maximum.at(maxima, np.arange(rows.start, rows.stop) * group_count // matrix.shape[0], relative)
    return maxima.reshape(-1)


def _compute_factors(group: ChannelGroup, maxima: Array, readers: list[LayerSection]) -> Array:
    """Return what to multiply each channel by, given its largest magnitude.

    A depthwise convolution has a scale for each input channel, so it lets all channels span the whole range. Other
    readers lose what the tensor gains, and the geometric mean splits the imbalance evenly between the two.
    """
    if not 0 < (largest := maxima.max()) < np.inf:
        return np.ones(group.channel_count)
    shares = np.maximum(maxima / largest, _MIN_SHARE)
    factors: Array = 1 / shares
    if mixing := [each for each in readers if each.group_count < group.channel_count]:
        weights = np.max([_compute_input_maxima(each, group.channel_count) for each in mixing], axis=0)
        factors = np.sqrt(np.maximum(weights, _MIN_SHARE) / shares)
    factors /= (factors * shares).max()
    if group.has_relu6:
        factors = np.minimum(factors, _RELU6_TARGET / (shares * largest)).clip(1)
    return factors


def equalize_channels(marked: MarkedModel, probed: ProbedRun, sample_count: int) -> MarkedModel:
    """Return the model with its channels rescaled, by their magnitudes on `sample_count` samples."""
    groups = find_channel_groups(marked, probed.run.plan.model.graph)
    maxima = {group: np.zeros(group.channel_count, np.float32) for group in groups}
    callbacks = {
        Marker(name, "quantization"): partial(_update_maxima, maxima[group], stride)
        for group in groups
        for name, stride in group.strides.items()
    }
    if callbacks:
        probed.observe(sample_count, callbacks)
    layers = dict(marked.model.layers)
    for group in groups:
        factors = _compute_factors(group, maxima[group], [layers[name] for name in group.readers])
        for name in group.writers:
            layers[name] = layers[name].scale_outputs(factors)
        for name in group.readers:
            layers[name] = layers[name].scale_inputs(1 / factors)
    return replace(marked, model=replace(marked.model, layers=layers))
