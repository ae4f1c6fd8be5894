"""How far a model's outputs move when some of its tensors and weights are rounded."""

import math
from collections.abc import Mapping

import numpy as np

from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.ops.int8 import Quantization
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.quantizer.histogram import find_stride
from nntrainer_cli.quantizer.markers import Marker
from nntrainer_cli.quantizer.probes import ProbedRun, create_rounders

#: Of each output, about so many values are compared.
_MAX_COMPARED_VALUES = 1 << 14
#: For each output: the values of two runs, their difference, and the parts that they are joined from.
COMPARISON_BYTES = 48 * _MAX_COMPARED_VALUES


class OutputComparison:
    """It keeps the outputs of `sample_count` samples, for the weights that `probed` has when it is created."""

    def __init__(self, probed: ProbedRun, sample_count: int) -> None:
        self._probed, self._sample_count = probed, sample_count
        self._expected = self._collect_outputs({})

    def measure_error(
        self, quantizations: Mapping[Marker, Quantization], weights: Mapping[str, WeightSource]
    ) -> float:
        """Return the RMS error over the standard deviation of an output. Several outputs count equally."""
        with self._probed.replace_weights(weights):
            actual = self._collect_outputs(quantizations)
        ratios = [
            np.square(y - expected, dtype=np.float64).mean() / (expected.var(dtype=np.float64) or 1.0)
            for y, expected in zip(actual, self._expected, strict=True)
        ]
        return math.sqrt(sum(ratios) / len(ratios))

    def _collect_outputs(self, quantizations: Mapping[Marker, Quantization]) -> list[Array]:
        batches = []
        for outputs in self._probed.run_batches(self._sample_count, create_rounders(quantizations)):
            sample_count = max(self._sample_count, len(outputs[0]))
            strides = (find_stride(y, y[0].size * sample_count / _MAX_COMPARED_VALUES) for y in outputs)
            batches.append(
                [y.reshape(-1)[::stride].copy() for y, stride in zip(outputs, strides, strict=True)]
            )
        return [np.concatenate(parts) for parts in zip(*batches, strict=True)]
