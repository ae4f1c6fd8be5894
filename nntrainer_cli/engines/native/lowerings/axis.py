"""Sums, repeats, resampling, joins and cuts along axes."""

from nntrainer_cli.engines.axes import reductions
from nntrainer_cli.engines.native.routines import implements
from nntrainer_cli.ops.arithmetic import Broadcast, SumTo
from nntrainer_cli.ops.image import Upsample, UpsampleGradient
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.shape import Concat, Slice, Split
from nntrainer_cli.ops.tensor import INDEX, Tensor


@implements(SumTo)
def _sum_to(kernel: SumTo, x: Tensor, y: Tensor) -> list[Launch]:
    return [
        Launch("sum_axis", outer=outer, count=count, inner=inner, x=large, y=small)
        for large, small, outer, count, inner in reductions(x, y)
    ]


@implements(Broadcast, any_type=True)
def _broadcast(kernel: Broadcast, x: Tensor, y: Tensor) -> list[Launch] | None:
    if x.dtype == "int8":
        from nntrainer_cli.engines.native.lowerings.int8_copy import lower_broadcast

        return [lower_broadcast(x, y)]
    if x.dtype == INDEX and len(steps := list(reductions(y, x))) == 1:
        _, _, outer, count, inner = steps[0]
        return [Launch("repeat_indices", outer=outer, factor=count, inner=inner, x=x, y=y)]
    if x.dtype != "float32":
        return None
    return [
        Launch("upsample", outer=outer, count=1, factor=count, inner=inner, linear=False, x=small, y=large)
        for large, small, outer, count, inner in reversed(list(reductions(y, x)))
    ]


@implements(Upsample, UpsampleGradient)
def _resample(kernel: Upsample | UpsampleGradient, x: Tensor, y: Tensor) -> Launch:
    routine = "upsample" if isinstance(kernel, Upsample) else "upsample_gradient"
    return Launch(routine, **kernel.get_sizes(x, y), x=x, y=y)


@implements(Concat, Split, Slice, any_type=True)
def _copy(kernel: Concat | Split | Slice, *tensors: Tensor) -> list[Launch] | None:
    if tensors[-1].dtype == "int8":
        from nntrainer_cli.engines.native.lowerings.int8_copy import lower_parts

        return lower_parts(kernel, *tensors)
    if tensors[-1].dtype != "float32":
        return None
    return [Launch("copy_columns", **copy) for copy in kernel.get_copies(*tensors)]
