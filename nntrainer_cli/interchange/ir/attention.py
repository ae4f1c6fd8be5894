"""Recognising softmax(Q @ K.T * scale + mask) @ V, so that it becomes one layer and runs on the fused kernel.

Exporters split the heads off in many ways. None is matched as such: each element is traced back through the layers
that only move it, and what counts is where it came from.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.interchange.ir.arithmetic import ZERO, combine, where
from nntrainer_cli.interchange.ir.node import (
    MAX_MADE_ELEMENTS,
    IrNode,
    Operand,
    Unread,
    Value,
    constant,
    constant_of,
    number_of,
)
from nntrainer_cli.interchange.ir.shapes import axes_of, transpose
from nntrainer_cli.ops.tensor import Array

#: A score this low has a weight of 0 beside any ordinary one.
_HIDDEN = -1e9
#: And this one is what any ordinary score becomes when it is added.
_ABSORBING = -1e30
_MAX_MOVES = 32
#: The most elements whose origins are traced.
_MAX_TRACED = 4 * MAX_MADE_ELEMENTS


@dataclass(frozen=True, eq=False)
class _Mask:
    """One step between the scores and their softmax: it adds `values`, or puts `fill` where they are `hiding`."""

    values: Operand
    fill: float | None = None
    hiding: bool = True


def _factor(layer: IrNode) -> float | None:
    """The number by which it multiplies its first input."""
    number = number_of(layer.inputs[1]) if layer.type in ("multiply", "divide") else math.nan
    if not 1e-6 < abs(number) < 1e6:
        return None
    return number if layer.type == "multiply" else 1 / number


def _traced(layer: IrNode) -> tuple[IrNode, list[IrNode], float]:
    """Its values are those of a source, moved by some layers and times a number: these three."""
    moves, factor = [], 1.0
    for _ in range(_MAX_MOVES):
        if own := _factor(layer):
            factor *= own
        elif layer.type in ("permute", "slice"):
            moves.append(layer)
        elif layer.source is layer:
            break
        layer = layer.inputs[0]
    return layer, moves[::-1], factor


def _origins(source: IrNode, moves: list[IrNode]) -> Array:
    """The position in the source of each value that the moves give."""
    positions = np.arange(source.dims.size, dtype=np.int32)
    for move in moves:
        positions = positions.reshape(move.inputs[0].dims)
        if move.type == "permute":
            positions = positions.transpose(axes_of(move))
        else:
            axis, start, end = (int(str(move.keys[key])) - 1 for key in ("axis", "start_index", "end_index"))
            positions = positions.take(range(start, end), axis)
    return positions.reshape(-1)


def _projection(layer: IrNode, transposed: bool = False) -> tuple[IrNode, Array, Array, float] | None:
    """If [heads, rows, depth] are columns of a dense layer: its input, those of its matrix and bias, and a factor."""
    source, moves, factor = _traced(layer)
    if source.type != "fully_connected" or source.dims.size > _MAX_TRACED:
        return None
    origins = _origins(source, moves).reshape(layer.dims).transpose((2, 0, 1) if transposed else (1, 0, 2))
    width = source.dims.width
    rows, columns = np.divmod(origins.reshape(len(origins), -1), width)
    in_order = (rows == np.arange(len(rows))[:, None]).all() and (columns == columns[0]).all()
    if not in_order or len(rows) * width != source.dims.size:
        return None
    weight, x = source.weight("weight"), source.inputs[0]
    bias = source.weight("bias") if "bias" in source.weights else np.zeros(width, np.float32)
    if not np.array_equal(columns[0], np.arange(width)):
        weight, bias = weight[:, columns[0]], bias[columns[0]]
    return Value.of(x, x.dims).layer_as(Dims(1, len(rows), x.dims.width)), weight, bias, factor


def _operand(layer: IrNode) -> Operand:
    source = layer.source
    if source.type == "multiply" and source.dims == layer.dims and np.all(constant_of(source.inputs[1]) == 1):
        layer = source.inputs[0]  # it was only repeated, for each head or query
    values = constant_of(layer)
    return Value.of(layer, layer.dims) if values is None else values


def _scores(layer: IrNode, depth: int = 6) -> tuple[IrNode, float, list[_Mask]] | None:
    """The product that the layer is made from, its scale, and the masks in the order that they are applied."""
    dims, layer = layer.dims, layer.source
    if layer.dims != dims or not depth:
        return None
    if layer.type == "matmul":
        return layer, 1.0, []
    if (factor := _factor(layer)) and (found := _scores(layer.inputs[0], depth - 1)):
        return None if found[2] else (found[0], found[1] * factor, [])
    ways = []
    if layer.type == "addition":
        a, b = layer.inputs
        ways = [(a, _Mask(_operand(b))), (b, _Mask(_operand(a)))]
    elif layer.type == "where":
        condition, a, b = layer.inputs
        ways = [
            (kept, _Mask(_operand(condition), number_of(fill), hiding))
            for fill, kept, hiding in ((a, b, True), (b, a, False))
            if number_of(fill) <= _HIDDEN
        ]
    for scores, mask in ways:
        if scores.dims == dims and (found := _scores(scores, depth - 1)):
            return found[0], found[1], [*found[2], mask]
    return None


def _unguarded(weights: IrNode) -> IrNode:
    """The fused kernel gives 0 for a query that sees no key, which exporters do with a `where` after the softmax."""
    if weights.type != "where":
        return weights
    condition, a, b = weights.inputs
    test = condition.source
    if test.keys.get("relation") != "equal":
        return weights
    left, right = (each.source for each in test.inputs)
    # Only a NaN differs from itself.
    if number_of(b) == 0 and left is right is a.source and condition.dims == a.dims:
        return a.source
    if number_of(a) == 0 and b.source.inputs and condition.dims == b.dims._replace(width=1):
        is_largest = left.keys.get("pooling") == "global_max" and number_of(right) == -math.inf
        if is_largest and left.inputs[0].source is b.source.inputs[0].source:
            return b.source
    return weights


def _as_added(mask: _Mask) -> Array | None:
    """A constant mask, as what it adds to the scores."""
    if isinstance(mask.values, Value):
        return None
    if mask.fill is None:
        return mask.values
    return np.where((mask.values != 0) == mask.hiding, mask.fill, 0)


def _joined(name: str, masks: list[_Mask], dims: Dims) -> tuple[IrNode | None, bool]:
    """One mask to add to scores of these dims, if one is needed; and whether the attention is causal besides."""
    masks = [mask for mask in masks if (added := _as_added(mask)) is None or added.any()]
    total: Operand = ZERO
    causal = False
    for mask in masks:
        added = _as_added(mask)
        if added is not None and added.shape[1:] == dims[1:] and mask is masks[-1]:
            later = np.arange(dims.width) > np.arange(dims.height)[:, None]
            # With another mask a query may see no key, and then it matters how low each score is.
            lowest = _HIDDEN if len(masks) == 1 else -math.inf
            if np.where(later, added <= lowest, added == 0).all():
                causal = True
                continue
        if mask.fill is None:
            if isinstance(total, Value) or isinstance(mask.values, Value):
                total = mask.values if total is ZERO else combine(name, "addition", total, mask.values)
            else:
                total = total + mask.values
            continue
        fill = np.asarray(np.float32(min(mask.fill, _ABSORBING)))
        if isinstance(total, Value) or isinstance(mask.values, Value):
            total = where(name, mask.values, *((fill, total) if mask.hiding else (total, fill)))
        else:
            total = np.where((mask.values != 0) == mask.hiding, fill, total)
    if isinstance(total, Value):
        return total.layer_as(Dims(*total.shape)), causal
    return (None if total is ZERO else constant(name, total)), causal


def _named_as_mask(layer: IrNode, owner: str, depth: int = 6) -> IrNode:
    """All blocks may come to share a mask that each has worked out, so it is not named after one of them."""
    if not depth or not layer.name.startswith(owner) or layer.type == "input":
        return layer
    if layer.shares or (layer.weights and layer.type != "weight"):
        return layer
    inputs = tuple(_named_as_mask(each, owner, depth - 1) for each in layer.inputs)
    return replace(layer, name=f"mask{layer.name.removeprefix(owner)}", inputs=inputs)


def recognised(mix: IrNode) -> IrNode | None:
    """The layer that computes a `matmul` of attention weights and values, in the same order of elements."""
    weights, v = mix.inputs
    softmax = _unguarded(weights.source)
    found = _scores(softmax.inputs[0]) if softmax.keys.get("activation") == "softmax" else None
    if not found or softmax.dims != weights.dims:
        return None
    (q, k), scale, name = found[0].inputs, found[1], mix.name.removesuffix(".fc")
    heads, depth = mix.dims.channel, q.dims.width
    if not q.dims.channel == k.dims.channel == v.dims.channel:
        return None
    mask, causal = _joined(name, found[2], softmax.dims)
    if mask and mask.dims.width != k.dims.width:
        return None
    query, key, value = _projection(q), _projection(k, transposed=True), _projection(v)
    width = heads * v.dims.width
    if not (query and key and value) or width * max(width, q.dims.height) > _MAX_TRACED:
        return None if mask else _single(name, q, k, v, scale, causal)
    arrays: dict[str, Array | Unread] = {}
    factors = scale * query[3] * key[3] * math.sqrt(depth), 1.0, value[3]
    for role, part, factor in zip(("query", "key", "value"), (query, key, value), factors, strict=True):
        for kind, array in (("weight", part[1]), ("bias", part[2])):
            arrays[f"{role}_fc_{kind}"] = array if _is_one(factor) else array * factor
    # The layer ends in a projection. It changes nothing until `projected` puts the graph's own in its place.
    arrays |= {"fc_weight": np.eye(width, dtype=np.float32), "fc_bias": np.zeros(width, np.float32)}
    keys: dict[str, object] = {"num_heads": heads}
    for label, size, usual in (
        ("projected_key_dim", depth, query[0].dims.width / heads),
        ("projected_value_dim", v.dims.width, depth),
        ("causal", causal, False),
    ):
        if size != usual:
            keys[label] = size
    inputs = (query[0], key[0], value[0], *([_named_as_mask(mask, name)] if mask else []))
    layer = _giving(IrNode(name, "multi_head_attention", inputs, query[0].dims, keys, arrays), width)
    return transpose(
        f"{name}_heads", Value.of(layer, (1, q.dims.height, heads, v.dims.width)), (0, 2, 1, 3)
    ).layer


def _is_one(factor: float) -> bool:
    """As near as a product of a few float32 constants comes."""
    return math.isclose(factor, 1, rel_tol=5e-7)


def _giving(layer: IrNode, width: int) -> IrNode:
    keys = {key: value for key, value in layer.keys.items() if key != "output_shape"}
    if width != layer.inputs[0].dims.width:
        keys["output_shape"] = width
    return replace(layer, dims=layer.dims._replace(width=width), keys=keys)


def _single(name: str, q: IrNode, k: IrNode, v: IrNode, scale: float, causal: bool) -> IrNode:
    """Attention on what is no plain projection, with the heads as channels. `k` is transposed."""
    while factor := _factor(q):
        q, scale = q.inputs[0], scale * factor
    while factor := _factor(k):
        k, scale = k.inputs[0], scale * factor
    keys: dict[str, object] = {"causal_mask": True} if causal else {}
    if _is_one(scale * math.sqrt(q.dims.width)):
        keys["scaled_dot_product"] = True
    elif not _is_one(scale):
        q = combine(f"{name}_scaled", "multiply", Value.of(q, q.dims), np.asarray(scale)).layer
    key = transpose(f"{name}_key", Value.of(k, (1, *k.dims)), (0, 1, 3, 2))
    inputs = q, v, key.layer_as(Dims(*key.shape[1:]))
    return IrNode(name, "attention", inputs, q.dims._replace(width=v.dims.width), keys)


def projected(x: Value, weight: Array | Unread) -> Value | None:
    """x @ weight, where x is the joined heads of an attention that still lacks its last projection."""
    layer, moves, factor = _traced(x.layer)
    width = x.shape[-1]
    if layer.type != "multi_head_attention" or layer.dims.width != width or factor != 1:
        return None
    is_bare = np.array_equal(layer.weight("fc_weight"), np.eye(width)) and not layer.weight("fc_bias").any()
    if not is_bare or not np.array_equal(_origins(layer, moves), np.arange(layer.dims.size)):
        return None
    unit = weight.shape[1]
    own = {"fc_weight": weight, "fc_bias": np.zeros(unit, np.float32)}
    return Value.of(_giving(replace(layer, weights=layer.weights | own), unit), (*x.shape[:-1], unit))
