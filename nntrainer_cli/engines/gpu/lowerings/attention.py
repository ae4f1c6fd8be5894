"""Attention."""

from typing import Any

from nntrainer_cli.engines.gpu.lowerings.axis import repeating
from nntrainer_cli.engines.gpu.lowerings.elementwise import dropout_arguments, mapped
from nntrainer_cli.engines.gpu.lowerings.sums import sums
from nntrainer_cli.engines.gpu.routines import divide_up, for_each_row, implements
from nntrainer_cli.engines.registry import temporary
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.attention import Attention, AttentionGradient, MaskedSoftmax
from nntrainer_cli.ops.causal_attention import CachedAttention, CausalAttention, CausalAttentionGradient
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.tensor import Tensor


def _arguments(
    device: Device, heads: int, scale: float, q: Tensor, k: Tensor, v: Tensor, **given: Any
) -> dict[str, Any]:
    """q, k and v are [samples, steps, width]. What is not `given` is as for plain attention."""
    queries, (_, keys, value_width), key_depth = q.shape[1], v.shape, q.shape[2] // heads
    key_heads = k.shape[2] // key_depth
    roomy = device.group_threads >= 256 and device.local_bytes >= 32 << 10
    side = 16 if roomy and keys > 32 else 8 if device.group_threads >= 64 else 4
    constants = {
        "THREADS": side * side,
        "SIDE": side,
        "WHOLE": key_depth % 4 == value_width // key_heads % 4 == 0,
    }
    sizes = named("heads key_heads queries keys key_depth", (heads, key_heads, queries, keys, key_depth))
    sizes |= {"value_depth": value_width // key_heads, "mask_heads": 1, "mask_queries": 1}
    plain = {
        "mask": None,
        "positions": None,
        "sample_steps": queries,
        "window": max(keys, queries),
        "slots": None,
        "both_ways": False,
        "CAPPED": False,
        "softcap": 0.0,
    }
    return constants | sizes | plain | {"score_scale": float(scale), "q": q, "k": k, "v": v} | given


def _of_sequences(device: Device, kernel: Attention | AttentionGradient, *inputs: Any) -> dict[str, Any]:
    q, k, v, mask, step = inputs
    given = dropout_arguments(kernel.dropout, q.shape[0] * kernel.heads * q.shape[1] * k.shape[1], step)
    given |= named("mask mask_heads mask_queries", (mask, *mask.shape[1:3])) if mask else {}
    return _arguments(device, kernel.heads, kernel.scale, q, k, v, causal=kernel.causal, **given)


def _of_stream(
    device: Device, kernel: CausalAttention | CachedAttention | CausalAttentionGradient, *inputs: Any
) -> dict[str, Any]:
    q, k, v = (x.reshape(-1, *x.shape[-2:]) for x in inputs[:3])
    positions, slots = inputs[3], inputs[4] if kernel.cached else None
    given = dropout_arguments(None, 0, None) | {"positions": positions, "sample_steps": kernel.steps}
    given |= {"causal": True, "slots": slots, "both_ways": kernel.both_ways}
    given |= {"window": kernel.window} if kernel.window else {}
    given |= {"CAPPED": bool(kernel.softcap), "softcap": float(kernel.softcap)}
    return _arguments(device, kernel.heads, kernel.scale, q, k, v, **given)


def _launch(routine: str, shared: dict[str, Any], steps: int, depth: int, **own: Any) -> Launch:
    """A group for each tile of each head's result [steps, depth]."""
    tile = 4 * shared["SIDE"]
    groups = shared["k"].shape[0] * shared["heads"] * divide_up(steps, tile) * divide_up(depth, tile)
    return Launch(f"attention.{routine}", groups=groups, **shared, **own)


@implements(Attention, CausalAttention, CachedAttention)
def _attention(
    device: Device, kernel: Attention | CausalAttention | CachedAttention, *tensors: Any
) -> Launch:
    *inputs, y = tensors
    shared = (
        _of_sequences(device, kernel, *inputs)
        if isinstance(kernel, Attention)
        else _of_stream(device, kernel, *inputs)
    )
    return _launch(
        "attend", shared, shared["queries"], shared["value_depth"], STATISTICS=False, statistics=None, y=y
    )


def _gradients(shared: dict[str, Any], dy: Tensor, dq: Tensor, dk: Tensor, dv: Tensor) -> list[Launch]:
    queries, keys, key_depth = shared["queries"], shared["keys"], shared["key_depth"]
    shared = shared | {"y": dy, "statistics": temporary(shared["q"].shape[0], shared["heads"], queries, 4)}
    return [
        _launch("attend", shared, queries, 1, STATISTICS=True),
        _launch("gradient", shared, queries, key_depth, OF_KEYS=False, OF_VALUES=False, result=dq),
        _launch("gradient", shared, keys, key_depth, OF_KEYS=True, OF_VALUES=False, result=dk),
        _launch("gradient", shared, keys, shared["value_depth"], OF_KEYS=True, OF_VALUES=True, result=dv),
    ]


@implements(AttentionGradient)
def _gradient(device: Device, kernel: AttentionGradient, dy: Tensor, *tensors: Any) -> list[Launch]:
    """Each gradient may overwrite its input, so those of q and k wait in scratch until all have been read."""
    *inputs, dq, dk, dv = tensors
    waiting_dq, waiting_dk = temporary(*dq.shape), temporary(*dk.shape)
    launches = _gradients(_of_sequences(device, kernel, *inputs), dy, waiting_dq, waiting_dk, dv)
    return [*launches, mapped(device, "a", waiting_dq, None, dq), mapped(device, "a", waiting_dk, None, dk)]


@implements(CausalAttentionGradient)
def _causal_gradient(
    device: Device, kernel: CausalAttentionGradient, dy: Tensor, *tensors: Any
) -> list[Launch]:
    """Heads that share their keys and values each give their own gradients of them, which are then added up."""
    *inputs, dq, dk, dv = tensors
    shared, sharing = _of_stream(device, kernel, *inputs), kernel.heads // kernel.key_heads
    if sharing == 1:
        return _gradients(shared, dy, dq, dk, dv)
    each_dk, each_dv = temporary(*dq.shape), temporary(*dq.shape)
    shape = dk.size // shared["key_depth"], sharing, shared["key_depth"], 1
    totals = sums(device, "plain", shape, x=each_dk, first=dk) + sums(
        device, "plain", shape, x=each_dv, first=dv
    )
    return _gradients(shared, dy, dq, each_dk, each_dv) + totals


@implements(MaskedSoftmax)
def _masked_softmax(
    device: Device, kernel: MaskedSoftmax, scores: Tensor, mask: Tensor | None, y: Tensor
) -> list[Launch]:
    adding = repeating(device, "a + b", y, x=scores, other=mask) if mask else None
    arguments = {"queries": y.shape[2], "causal": kernel.causal, "x": y if adding else scores, "y": y}
    return [*filter(None, [adding]), for_each_row(device, y, "rows.attention_weights", **arguments)]
