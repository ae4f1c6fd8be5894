"""Batch and layer normalisation. A batch's moments are float64 whatever the arithmetic, hence `any_type`."""

from typing import Any

from nntrainer_cli.engines.gpu.lowerings.sums import around, sums
from nntrainer_cli.engines.gpu.routines import all_float32, for_each, for_each_row, implements
from nntrainer_cli.engines.registry import temporary
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.batch_norm import (
    Moments,
    Normalize,
    NormalizeGradient,
    NormalizeSums,
    StoredMoments,
    UpdateMoving,
)
from nntrainer_cli.ops.fused import FoldNormalization, FusedNormalize
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.layer_norm import LayerNorm, LayerNormGradient
from nntrainer_cli.ops.tensor import Tensor


def _for_each_channel(device: Device, like: Tensor, routine: str, **arguments: Any) -> Launch:
    return for_each(device, like.size, f"batch_norm.{routine}", channels=like.size, **arguments)


@implements(Moments, any_type=True)
def _moments(device: Device, kernel: Moments, x: Tensor, moments: Tensor) -> list[Launch] | None:
    return sums(device, "moments", around(x, kernel.axis), x=x, wide=moments) if all_float32(x) else None


@implements(StoredMoments, any_type=True)
def _stored(device: Device, kernel: StoredMoments, *tensors: Tensor) -> Launch | None:
    launch = _for_each_channel(
        device, tensors[0], "stored_moments", **named("mean variance moments", tensors)
    )
    return launch if all_float32(*tensors[:2]) else None


@implements(UpdateMoving, any_type=True)
def _update(device: Device, kernel: UpdateMoving, *tensors: Tensor) -> Launch | None:
    arguments = named("moments mean variance", tensors) | {
        "momentum": float(kernel.momentum),
        "rest": 1.0 - kernel.momentum,
    }
    return (
        _for_each_channel(device, tensors[1], "update_moving", **arguments)
        if all_float32(*tensors[1:])
        else None
    )


@implements(FoldNormalization)
def _fold(device: Device, kernel: FoldNormalization, *tensors: Tensor) -> Launch:
    arguments = named("mean variance gamma beta bias scale shift", tensors)
    return _for_each_channel(device, tensors[0], "fold", epsilon=float(kernel.epsilon), **arguments)


def _normalize(
    device: Device,
    kernel: Any,
    x: Tensor | None,
    other: Tensor | None,
    y: Tensor,
    **statistics: Any,
) -> list[Launch] | None:
    if not all_float32(x, other, statistics["gamma"]):
        return None
    _, _, channels, inner = around(y, kernel.axis)
    whole, coefficients = inner == 1 and channels % 4 == 0, temporary(4, channels)
    arguments = {
        "count": y.size,
        "channels": channels,
        "inner": inner,
        "relu": isinstance(kernel, FusedNormalize) and kernel.relu,
        "capped": isinstance(kernel, FusedNormalize) and kernel.capped,
        "x": x,
        "other": other,
        "y": y,
    }
    statistics |= {"epsilon": float(kernel.epsilon), "coefficients": coefficients}
    return [
        _for_each_channel(device, statistics["gamma"], "coefficients", **statistics),
        for_each(
            device,
            y.size // (4 if whole else 1),
            "batch_norm.normalize",
            WHOLE=whole,
            coefficients=coefficients,
            **arguments,
        ),
    ]


@implements(Normalize, FusedNormalize, any_type=True)
def _forward(device: Device, kernel: Normalize | FusedNormalize, *tensors: Any) -> list[Launch] | None:
    x, moments, gamma, beta, *_, y = tensors
    residual = tensors[4] if isinstance(kernel, FusedNormalize) else None
    return _normalize(device, kernel, x, residual, y, moments=moments, gamma=gamma, beta=beta, sums=None)


@implements(NormalizeGradient, any_type=True)
def _backward(device: Device, kernel: NormalizeGradient, *tensors: Any) -> list[Launch] | None:
    dy, moments, gamma, x, both, dx = tensors
    return _normalize(device, kernel, x, dy, dx, moments=moments, gamma=gamma, beta=None, sums=both)


@implements(NormalizeSums, any_type=True)
def _sums(device: Device, kernel: NormalizeSums, *tensors: Tensor) -> list[Launch] | None:
    arguments = named("dy x moments first second wide", tensors) | {"number": float(kernel.epsilon)}
    return (
        sums(device, "batch_norm", around(tensors[0], kernel.axis), **arguments)
        if all_float32(*tensors[:2])
        else None
    )


@implements(LayerNorm)
def _layer_norm(device: Device, kernel: LayerNorm, *tensors: Any) -> Launch:
    arguments = named("x gamma beta y moments", tensors) | {
        "CENTRED": kernel.centred,
        "epsilon": float(kernel.epsilon),
    }
    return for_each_row(device, tensors[0], "rows.layer_norm", **arguments)


@implements(LayerNormGradient)
def _layer_norm_gradient(device: Device, kernel: LayerNormGradient, *tensors: Any) -> list[Launch]:
    """The weights' gradients come first, because dx may overwrite dy or x."""
    dy, x, moments, gamma, dx, dgamma, dbeta = tensors
    shared = {"dy": dy, "x": x, "moments": moments}
    of_weights = (
        sums(device, "layer_norm", around(x, 1), first=dgamma, second=dbeta, **shared)
        if dgamma or dbeta
        else []
    )
    return [
        *of_weights,
        for_each_row(
            device, x, "rows.layer_norm_gradient", CENTRED=kernel.centred, gamma=gamma, dx=dx, **shared
        ),
    ]
