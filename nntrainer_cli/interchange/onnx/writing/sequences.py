"""ONNX for the recurrent and attention kernels."""

from functools import partial

import numpy as np
from onnx import TensorProto, helper

from nntrainer_cli.interchange.onnx.writing.kernels import activate
from nntrainer_cli.interchange.onnx.writing.writer import Writer, translates
from nntrainer_cli.interchange.recurrent_step import StepOperators
from nntrainer_cli.ops import attention
from nntrainer_cli.ops.attention_position import AddSinusoids, LogisticMixture
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.linear import MatMul
from nntrainer_cli.ops.recurrent import Recurrence
from nntrainer_cli.ops.recurrent_cells import Cell, EarlyResetGruCell, GruCell, LstmCell, RnnCell
from nntrainer_cli.ops.tensor import Array, Tensor

#: Each cell's operator, and our gates in its order.
_OPERATORS: dict[type[Cell], tuple[str, list[int]]] = {
    RnnCell: ("RNN", [0]),
    LstmCell: ("LSTM", [0, 3, 1, 2]),
    GruCell: ("GRU", [0, 1, 2]),
    EarlyResetGruCell: ("GRU", [0, 1, 2]),
}
_CELL_ACTIVATIONS = ("tanh", "sigmoid", "relu")


@translates(Recurrence)
def _recurrence(w: Writer, kernel: Recurrence, call: Call) -> list[str | None]:
    """ONNX's own operator where it has the activations and the outputs; otherwise a `Scan`."""
    a, inner = call.inputs[0], call.outputs[1]
    projection = w.producers.get(a.buffer)
    if (
        projection
        and projection.kernel == MatMul()
        and all(t.buffer in w.constants for t in (*projection.reads[1:], *filter(None, call.inputs[1:3])))
        and {kernel.cell.hidden, kernel.cell.gate} <= set(_CELL_ACTIVATIONS)
        and (a.shape[1] == 1 or inner is None or inner.buffer not in w.needed)
    ):
        return _recurrent_operator(w, kernel, call, projection)
    return _scan(w, kernel, call)


def _recurrent_operator(w: Writer, kernel: Recurrence, call: Call, projection: Call) -> list[str | None]:
    (x, weight_ih, bias_ih), (a, weight_hh, bias_hh, h0, c0, _) = projection.inputs, call.inputs
    cell, steps, units = kernel.cell, a.shape[1], weight_hh.shape[0]
    operator, order = _OPERATORS[type(cell)]

    def by_gate(tensor: Tensor | None) -> Array:
        """[1, gates * units, ...], in ONNX's order of gates."""
        rows = w.array(tensor).T if tensor else np.zeros(a.shape[2])
        return rows.reshape(cell.gates, units, -1)[order].reshape(1, *rows.shape)

    gate, hidden = cell.gate.capitalize(), cell.hidden.capitalize()
    activations = {"RNN": [hidden], "GRU": [gate, hidden], "LSTM": [gate, hidden, hidden]}[operator]
    outputs = w.emit(
        operator,
        3 if operator == "LSTM" else 1,
        w.op("Transpose", w.value(x, (-1, steps, x.shape[1])), perm=(1, 0, 2)),
        w.constant(by_gate(weight_ih), weight_ih.buffer.name),
        w.constant(by_gate(weight_hh), weight_hh.buffer.name),
        w.constant(np.hstack([by_gate(bias_ih), by_gate(bias_hh)]), f"{w.layer}:bias"),
        "",
        *(w.value(state, (1, -1, units)) for state in (h0, c0)),
        hidden_size=units,
        direction="reverse" if kernel.reverse else "forward",
        activations=activations,
        **({"linear_before_reset": 1} if isinstance(cell, GruCell) else {}),
    )
    h = w.op("Transpose", w.reshape(outputs[0], (steps, -1, units)), perm=(1, 0, 2))
    return [h, w.reshape(outputs[2], (-1, 1, units)) if operator == "LSTM" and steps == 1 else None]


def _scan(w: Writer, kernel: Recurrence, call: Call) -> list[str | None]:
    a, weight, bias, h0, c0, _ = w.values(call)
    units = call.inputs[1].shape[0]
    shape = w.op("Concat", w.op("Shape", a, end=1), w.integers(units), axis=0)
    zeros = w.op("ConstantOfShape", shape)
    inputs = [w.fresh(f"{w.layer}:{name}") for name in ("h", "c", "a")]
    # The body has its own nodes. Its constants stay in the outer graph, which a subgraph can read.
    outer_nodes, w.nodes = w.nodes, []
    outputs = scan_step(w, kernel.cell, units, weight, bias, *inputs)
    nodes, w.nodes = w.nodes, outer_nodes
    matrix = partial(helper.make_tensor_value_info, elem_type=TensorProto.FLOAT, shape=[None, None])
    body = helper.make_graph(
        nodes, w.fresh(f"{w.layer}:step"), [*map(matrix, inputs)], [*map(matrix, outputs)]
    )
    return [*w.emit("Scan", 4, h0 or zeros, c0 or zeros, a, body=body, **scan_attributes(kernel.reverse))[2:]]


def scan_attributes(reverse: bool) -> dict[str, object]:
    return {
        "num_scan_inputs": 1,
        "scan_input_axes": [1],
        "scan_input_directions": [int(reverse)],
        "scan_output_axes": [1, 1],
        "scan_output_directions": [int(reverse)] * 2,
    }


def scan_step(w: Writer, cell: Cell, units: int, weight: str, bias: str, h: str, c: str, a: str) -> list[str]:
    """The body's outputs: the state for the next step, and the same for the sequence."""
    operators = StepOperators[str](
        add=partial(w.op, "Add"),
        multiply=partial(w.op, "Mul"),
        complement=partial(w.op, "Sub", 1.0),
        activate=partial(activate, w),
        split=lambda x: w.split(x, 1, [units] * cell.gates),
        project=lambda x, with_bias: w.op("Gemm", x, weight, bias if with_bias else ""),
    )
    state = operators.write_step(cell, h, c, a)
    return [w.op("Identity", name) for name in (*state, *state)]


def _by_head(w: Writer, x: Tensor, heads: int, steps: int, perm: tuple[int, ...] = (0, 2, 1, 3)) -> str:
    return w.op("Transpose", w.value(x, (-1, steps, heads, x.shape[-1] // heads)), perm=perm)


def write_scores(w: Writer, q: Tensor, k: Tensor, heads: int, scale: float, steps: int = 0) -> str:
    """q and k are [samples, steps, width] or, with `steps`, [samples * steps, width]."""
    queries = _by_head(w, q, heads, steps or q.shape[1])
    keys = _by_head(w, k, heads, steps or k.shape[1], (0, 2, 3, 1))
    return w.op("Mul", w.op("MatMul", queries, keys), scale)


def _masked_softmax(
    w: Writer, scores: str, mask: Tensor | None, causal: bool, queries: int, keys: int
) -> str:
    if mask:
        scores = w.op("Add", scores, w.value(mask))
    if causal:
        rows = w.constant(np.arange(queries)[:, None])
        scores = w.op("Where", w.op("Greater", w.constant(np.arange(keys)), rows), -np.inf, scores)
    weights = w.op("Softmax", scores, axis=-1)
    if not mask:
        return weights
    sees_nothing = w.op("Equal", w.op("ReduceMax", scores, axes=[3]), -np.inf)
    return w.op("Where", sees_nothing, 0.0, weights)


def write_head_mix(w: Writer, weights: str, v: Tensor, heads: int, y: Tensor, steps: int = 0) -> str:
    mixed = w.op("MatMul", weights, _by_head(w, v, heads, steps or v.shape[1]))
    return w.reshape(w.op("Transpose", mixed, perm=(0, 2, 1, 3)), w.shape(y))


@translates(attention.Attention)
def _attention(w: Writer, kernel: attention.Attention, call: Call) -> str:
    q, k, v, mask, _ = call.inputs
    scores = write_scores(w, q, k, kernel.heads, kernel.scale)
    weights = _masked_softmax(w, scores, mask, kernel.causal, q.shape[1], k.shape[1])
    return write_head_mix(w, weights, v, kernel.heads, call.outputs[0])


@translates(attention.HeadScores)
def _head_scores(w: Writer, kernel: attention.HeadScores, call: Call) -> str:
    q, k = call.inputs
    return write_scores(w, q, k, kernel.heads, kernel.scale)


@translates(attention.MaskedSoftmax)
def _attention_weights(w: Writer, kernel: attention.MaskedSoftmax, call: Call) -> str:
    scores, mask = call.inputs
    return _masked_softmax(w, w.value(scores), mask, kernel.causal, *scores.shape[2:])


@translates(attention.HeadMix)
def _head_mix(w: Writer, kernel: attention.HeadMix, call: Call) -> str:
    weights, v = call.inputs
    rows = w.op("Transpose", w.value(weights), perm=(0, 1, 3, 2)) if kernel.transposed else w.value(weights)
    return w.op("Mul", write_head_mix(w, rows, v, weights.shape[1], call.outputs[0]), kernel.scale)


@translates(AddSinusoids)
def _sinusoids(w: Writer, kernel: AddSinusoids, call: Call) -> str:
    table = np.zeros(call.inputs[0].shape[-2:], np.float32)
    kernel.run(table, table)
    return w.op("Add", *w.values(call), w.constant(table))


@translates(LogisticMixture)
def _logistic_mixture(w: Writer, kernel: LogisticMixture, call: Call) -> list[str]:
    """The work is on [samples, positions, K]."""
    projection, state, length = call.inputs
    count = state.shape[1]
    advance, growth, share = w.split(w.value(projection, (-1, 1, 3 * count)), 2, [count] * 3)
    mean = w.op("Add", w.value(state, (-1, 1, count)), w.op("Exp", advance))
    scale = w.op("Add", w.op("Exp", growth), 1e-8)
    positions = np.arange(1, kernel.steps + 1)
    upper, lower = (
        w.op("Sigmoid", w.op("Div", w.op("Sub", w.constant(positions[:, None] + edge), mean), scale))
        for edge in (0.5, -0.5)
    )
    masses = w.op("Mul", w.op("Sub", upper, lower), w.op("Softmax", share, axis=-1))
    scores = w.op("ReduceSum", masses, w.integers(2), keepdims=0)
    if length:
        scores = w.op("Where", w.op("LessOrEqual", w.constant(positions), w.value(length)), scores, 0.0)
    return [scores, w.reshape(mean, (-1, count))]
