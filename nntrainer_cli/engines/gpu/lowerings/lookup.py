"""Adding rows up by their index: the gradient of an embedding, and class centroids."""

import math

from nntrainer_cli.engines.gpu.lowerings.axis import get_strides
from nntrainer_cli.engines.gpu.routines import (
    for_each,
    for_each_row,
    get_subgroup_arguments,
    implements,
    power_of_two,
)
from nntrainer_cli.engines.registry import temporary
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.embedding import Gather, GatherGradient, LookupGradient
from nntrainer_cli.ops.knn import CentroidScores, ClassSums, UpdateCentroids
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.tensor import INDEX, Tensor


def add_rows(device: Device, indices: Tensor, x: Tensor | None, table: Tensor, first: int = 0) -> Launch:
    rows, width = table.shape
    owners = power_of_two(min(rows, 1024 * device.units // width))
    sizes = {"owners": owners, "rows": rows, "width": width, "count": indices.size, "first": first}
    return for_each(device, owners * width, "lookup.add_rows", indices=indices, x=x, table=table, **sizes)


@implements(LookupGradient)
def _lookup_gradient(
    device: Device, kernel: LookupGradient, indices: Tensor, dy: Tensor, table: Tensor
) -> Launch:
    return add_rows(device, indices, dy, table, kernel.first)


@implements(ClassSums)
def _class_sums(
    device: Device, kernel: ClassSums, x: Tensor, labels: Tensor, sums: Tensor, counts: Tensor
) -> list[Launch]:
    classes = temporary(x.shape[0], dtype=INDEX)
    return [
        for_each_row(device, labels, "lookup.classes", x=labels, classes=classes),
        add_rows(device, classes, x, sums),
        add_rows(device, classes, None, counts.reshape(-1, 1)),
    ]


@implements(UpdateCentroids)
def _update(
    device: Device, kernel: UpdateCentroids, sums: Tensor, counts: Tensor, centroids: Tensor, seen: Tensor
) -> list[Launch]:
    tensors = {"sums": sums, "counts": counts, "centroids": centroids, "seen": seen}
    return [
        for_each(
            device, sums.size, "lookup.update_centroids", count=sums.size, width=sums.shape[1], **tensors
        ),
        for_each(device, seen.size, "update.accumulate", count=seen.size, x=counts, step=None, total=seen),
    ]


@implements(CentroidScores)
def _scores(
    device: Device, kernel: CentroidScores, x: Tensor, centroids: Tensor, seen: Tensor, y: Tensor
) -> Launch:
    tensors = {"x": x, "centroids": centroids, "seen": seen, "y": y}
    return Launch(
        "rows.centroid_scores",
        **get_subgroup_arguments(device, y.size, x.shape[1]),
        classes=y.shape[1],
        **tensors,
    )


@implements(Gather, GatherGradient)
def _lower_gather(
    device: Device, kernel: Gather | GatherGradient, x: Tensor, indices: Tensor, y: Tensor
) -> Launch:
    axis, strides = kernel.axis, get_strides(indices.shape)
    sizes = {"x_count": x.shape[axis], "y_count": y.shape[axis], "inner": math.prod(y.shape[axis + 1 :])}
    sizes["axis_stride"], strides[axis] = strides[axis], 0
    sizes |= named("size0 size1 size2 size3 stride0 stride1 stride2 stride3", (*y.shape, *strides))
    routine = "lookup.gather" if isinstance(kernel, Gather) else "lookup.gather_gradient"
    return for_each(device, y.size, routine, x=x, indices=indices, y=y, **sizes)
