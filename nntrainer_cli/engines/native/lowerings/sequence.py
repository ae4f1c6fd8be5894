"""Recurrent cells and attention."""

from typing import Any

from nntrainer_cli.engines.native.lowerings.activation import ACTIVATION_CODES
from nntrainer_cli.engines.native.lowerings.elementwise import get_dropout_arguments
from nntrainer_cli.engines.native.routines import add_routine, implements
from nntrainer_cli.ops.attention import Attention, AttentionGradient, HeadMix, HeadScores, MaskedSoftmax
from nntrainer_cli.ops.attention_position import AddSinusoids, LogisticMixture, LogisticMixtureGradient
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.recurrent import Delay, Recurrence, RecurrenceGradient, Zoneout
from nntrainer_cli.ops.recurrent_cells import EarlyResetGruCell, GruCell, LstmCell, RnnCell
from nntrainer_cli.ops.tensor import Tensor

#: In the order of `Cell` in csrc/recurrent.h.
CELLS = (RnnCell, LstmCell, GruCell, EarlyResetGruCell)
_CELL_ACTIVATIONS = {**ACTIVATION_CODES, "softmax": len(ACTIVATION_CODES)}


@implements(Recurrence, RecurrenceGradient)
def _sweep(kernel: Recurrence | RecurrenceGradient, *tensors: Tensor | None) -> Launch:
    if isinstance(kernel, Recurrence):
        routine, names = "recurrence", "given[samples,steps,_] w[units,_] bias h0 c0 step h inner made"
    else:
        routine = "recurrence_gradient"
        names = "dh dc given[samples,steps,_] kept w[units,_] before c0 step made extra dh0 dc0"
    cell, arguments = kernel.cell, named(names, tensors)
    return Launch(
        routine,
        cell=CELLS.index(type(cell)),
        hidden=_CELL_ACTIVATIONS[cell.hidden],
        gate=_CELL_ACTIVATIONS[cell.gate],
        reverse=kernel.reverse,
        **get_dropout_arguments(kernel.dropout, arguments["given"].size // cell.gates),
        **({"panel": kernel.panel} if isinstance(kernel, Recurrence) else {}),
        **arguments,
    )


@implements(Zoneout)
def _zoneout(kernel: Zoneout, *tensors: Any) -> Launch:
    operands = named("fresh old masks step y[rows,width]", tensors)
    y, masks = operands["y"], operands["masks"]
    return Launch(
        "zoneout",
        sample_size=y.size // kernel.noise.samples,
        stream=kernel.noise.stream,
        rate=kernel.rate,
        mask_rows=masks.shape[0] if masks else 0,
        mask_row=kernel.row,
        **operands,
    )


@implements(Attention, AttentionGradient)
def _attend(kernel: Attention | AttentionGradient, *tensors: Tensor | None) -> Launch:
    is_forward = isinstance(kernel, Attention)
    inputs = "q[samples,queries,_] k v[_,keys,_] mask step"
    arguments = named(f"{inputs} y" if is_forward else f"dy {inputs} dq dk dv", tensors)
    q, v, mask = arguments["q"], arguments["v"], arguments["mask"]
    return Launch(
        "attention" if is_forward else "attention_gradient",
        heads=kernel.heads,
        key_depth=q.shape[2] // kernel.heads,
        value_depth=v.shape[2] // kernel.heads,
        score_scale=kernel.scale,
        causal=kernel.causal,
        **named("mask_heads mask_queries", mask.shape[1:3] if mask else (1, 1)),
        **get_dropout_arguments(kernel.dropout, q.shape[0] * kernel.heads * q.shape[1] * v.shape[1]),
        **arguments,
    )


@implements(HeadScores)
def _head_scores(kernel: HeadScores, q: Tensor, k: Tensor, scores: Tensor) -> Launch:
    sizes = named("samples heads m n k", (*scores.shape[:2], *kernel.sizes(q, k)))
    method = {"mixes": False, "transpose_a": False, "transpose_b": True, "scale": kernel.scale}
    return Launch("head_matmul", **sizes, **method, a=q, b=k, c=scores)


@implements(HeadMix)
def _head_mix(kernel: HeadMix, weights: Tensor, v: Tensor, y: Tensor) -> Launch:
    sizes = named("samples heads m n k", (*weights.shape[:2], *kernel.sizes(weights, v)))
    method = {"mixes": True, "transpose_a": kernel.transposed, "transpose_b": False, "scale": kernel.scale}
    return Launch("head_matmul", **sizes, **method, a=weights, b=v, c=y)


@implements(MaskedSoftmax)
def _masked_softmax(kernel: MaskedSoftmax, x: Tensor, mask: Tensor | None, y: Tensor) -> Launch:
    sizes = named("rows heads queries width", (x.size // x.shape[3], *x.shape[1:]))
    sizes |= named("mask_samples mask_heads mask_queries", mask.shape[:3] if mask else (1, 1, 1))
    return Launch("masked_softmax", **sizes, causal=kernel.causal, x=x, mask=mask, y=y)


@implements(LogisticMixtureGradient)
def _mixture_gradient(kernel: LogisticMixtureGradient, *tensors: Tensor | None) -> Launch:
    operands = named("projection state[samples,components] length dscores dmean dprojection dstate", tensors)
    steps = operands["dscores"].shape[1] if operands["dscores"] else 0
    return Launch("logistic_mixture_gradient", steps=steps, **operands)


add_routine(Delay, "delay", "h[samples,steps,units] h0 y")
add_routine(LogisticMixture, "logistic_mixture", "projection state[samples,components] length scores mean")
add_routine(AddSinusoids, "add_sinusoids", "x[planes,steps,width] y")
