"""Class centroids: their running means, and distances to them. Samples are rows."""

from dataclasses import dataclass

import numpy as np

from nntrainer_cli.ops.kernel import Kernel, KernelWithoutOutputs
from nntrainer_cli.ops.tensor import Array, Spec, Tensor


@dataclass(frozen=True)
class ClassSums(Kernel):
    """The sum and the number of each class's samples. A sample's class is the first maximum of its label."""

    differentiable = False
    batch_sums = (0, 1)

    def outputs(self, x: Tensor, labels: Tensor) -> list[Spec]:
        return [x.like(labels.shape[1], x.shape[1]), x.like(labels.shape[1])]

    def run(self, x: Array, labels: Array, sums: Array, counts: Array) -> None:
        sums.fill(0)
        counts.fill(0)
        for sample, label in zip(x, labels, strict=True):
            number = label.argmax()
            sums[number] += sample
            counts[number] += 1


@dataclass(frozen=True)
class UpdateCentroids(KernelWithoutOutputs):
    """Takes new samples into each class's mean: centroid = (seen centroid + sum) / (seen + count)."""

    mutates = (2, 3)
    differentiable = False

    def run(self, sums: Array, counts: Array, centroids: Array, seen: Array) -> None:
        for total, count, centroid, before in zip(sums, counts, centroids, seen, strict=True):
            if count:
                centroid *= before
                centroid += total
                centroid /= before + count
        seen += counts


@dataclass(frozen=True)
class CentroidScores(Kernel):
    """y[n, k] = -norm(x[n] - centroids[k]); the lowest float32 for a class that has had no sample."""

    def outputs(self, x: Tensor, centroids: Tensor, seen: Tensor) -> list[Spec]:
        return [x.like(x.shape[0], centroids.shape[0])]

    def scratch(self, x: Tensor, centroids: Tensor, seen: Tensor) -> list[Spec]:
        return [x.spec]

    def run(self, x: Array, centroids: Array, seen: Array, y: Array, difference: Array) -> None:
        for centroid, count, scores in zip(centroids, seen, y.T, strict=True):
            if not count:
                scores.fill(np.finfo(np.float32).min)
                continue
            np.subtract(x, centroid, out=difference)
            np.vecdot(difference, difference, out=scores)
            np.sqrt(scores, out=scores)
            scores *= -1
