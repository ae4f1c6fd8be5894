"""Batch normalisation and sums over channels."""

from typing import Any

from nntrainer_cli.engines.native.routines import implements
from nntrainer_cli.ops.batch_norm import (
    Moments,
    Normalize,
    NormalizeGradient,
    NormalizeSums,
    StoredMoments,
    UpdateMoving,
)
from nntrainer_cli.ops.convolution import ChannelSum
from nntrainer_cli.ops.fused import FoldNormalization, FusedNormalize
from nntrainer_cli.ops.kernel import Kernel
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.tensor import Tensor, split_shape

#: The routine of each kernel, and the names of its operands.
_ROUTINES: dict[type[Kernel], tuple[str, str]] = {
    Moments: ("moments", "x moments"),
    StoredMoments: ("stored_moments", "mean[channels] variance moments"),
    UpdateMoving: ("update_moving", "moments mean[channels] variance"),
    FusedNormalize: ("normalize", "x moments gamma beta other result"),
    NormalizeSums: ("normalize_sums", "dy x moments dgamma dbeta sums"),
    NormalizeGradient: ("normalize_gradient", "other moments gamma x sums result"),
    FoldNormalization: ("fold_normalization", "mean[channels] variance gamma beta bias scale shift"),
}


@implements(*_ROUTINES, any_type=True)
def _lower(kernel: Kernel, *tensors: Any) -> Launch | None:
    """`moments` and `sums` are float64 whatever the arithmetic, so only the other operands must be float32."""
    routine, names = _ROUTINES[type(kernel)]
    arguments = vars(kernel) | named(names, tensors)
    others = (value for name, value in arguments.items() if name not in ("moments", "sums"))
    if any(isinstance(value, Tensor) and value.dtype != "float32" for value in others):
        return None
    if "axis" in arguments:
        arguments |= named("outer channels inner", split_shape(tensors[0].shape, arguments.pop("axis")))
    return Launch(routine, **arguments)


@implements(Normalize, any_type=True)
def _normalize(kernel: Normalize, *tensors: Tensor) -> Launch | None:
    *inputs, y = tensors
    return _lower(FusedNormalize(kernel.axis, kernel.epsilon), *inputs, None, y)


@implements(ChannelSum)
def _channel_sum(kernel: ChannelSum, x: Tensor, total: Tensor) -> Launch:
    return Launch("channel_sum", **named("outer channels inner", split_shape(x.shape, 1)), x=x, total=total)
