"""The rules of the recurrent, attention and token kernels."""

from functools import partial

import numpy as np

from nntrainer_cli.interchange.recurrent_step import StepOperators
from nntrainer_cli.interchange.tflite.writing.activations import activate
from nntrainer_cli.interchange.tflite.writing.kernels import convert_indices
from nntrainer_cli.interchange.tflite.writing.node import (
    LOWEST_FLOAT,
    Node,
    apply_dense,
    cast,
    combine,
    compare,
    concatenate,
    create_constant,
    cut,
    gather,
    multiply_matrices,
    reduce,
    reshape,
    select,
    split,
    transpose,
)
from nntrainer_cli.interchange.tflite.writing.writer import Result, UntranslatableError, Writer, translates
from nntrainer_cli.ops import attention
from nntrainer_cli.ops.attention_position import AddSinusoids, LogisticMixture
from nntrainer_cli.ops.causal_attention import CausalAttention
from nntrainer_cli.ops.embedding import Lookup
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.recurrent import Recurrence
from nntrainer_cli.ops.recurrent_cells import LstmCell
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.ops.text_layout import BIGRAM_FACTOR, BIGRAM_MODULUS, HashBigrams, LayOut, MarkSegments

#: Each step takes up to 20 operators.
_MAX_STEP_COUNT = 1024
_SWAP_HEADS = (0, 2, 1, 3)


@translates(Recurrence)
def _write_recurrence(writer: Writer, kernel: Recurrence, call: Call) -> list[Result]:
    """The steps are unrolled: TFLite's own LSTM would keep its state from one inference to the next."""
    a, weight, bias, h0, c0, _ = call.inputs
    (row_count, step_count, _), unit_count = a.shape, weight.shape[0]
    if step_count > _MAX_STEP_COUNT:
        raise UntranslatableError(
            f"its {step_count} steps would be unrolled, and the limit is {_MAX_STEP_COUNT}"
        )
    matrix, offsets = create_constant(writer.get_array(weight).T), bias and writer.read(bias, shape=(-1,))

    def project(x: Node, with_bias: bool) -> Node:
        return apply_dense(x, matrix, offsets if with_bias else None)

    operators = StepOperators[Node](
        add=partial(combine, "ADD"),
        multiply=partial(combine, "MUL"),
        complement=partial(combine, "SUB", 1.0),
        activate=activate,
        split=partial(split, axis=1, count=kernel.cell.gates),
        project=project,
    )
    steps = split(writer.read(a, shape=(row_count, -1)), 1, step_count)
    # The initial zeros are computed, because the importer converts no operator on constants alone.
    zeros = cut(steps[0], 1, 0, unit_count) * 0
    states = [(writer.read(h0) if h0 else zeros, writer.read(c0) if c0 else zeros)]
    direction = -1 if kernel.reverse else 1
    for projected in steps[::direction]:
        states.append(operators.write_step(kernel.cell, *states[-1], projected))
    h, c = (concatenate(sequence[::direction], 1) for sequence in zip(*states[1:], strict=True))
    return [h, c if isinstance(kernel.cell, LstmCell) else None]


def _split_heads(writer: Writer, x: Tensor, head_count: int) -> Node:
    """Map [samples, steps, width], or [steps, width] for one sample, to [samples, heads, steps, width / heads]."""
    return transpose(
        writer.read(x, shape=(-1, x.shape[-2], head_count, x.shape[-1] // head_count)), _SWAP_HEADS
    )


def _write_scores(writer: Writer, q: Tensor, k: Tensor, head_count: int, scale: float) -> Node:
    queries, keys = (_split_heads(writer, x, head_count) for x in (q, k))
    return multiply_matrices(queries * scale if scale != 1 else queries, keys, transpose_b=True)


def _mix_heads(writer: Writer, weights: Node, v: Tensor, transposed: bool = False) -> Node:
    return transpose(
        multiply_matrices(weights, _split_heads(writer, v, weights.shape[1]), transposed), _SWAP_HEADS
    )


def _apply_masked_softmax(writer: Writer, scores: Node, mask: Tensor | None, causal: bool) -> Node:
    """A hidden key gets the lowest float32: depending on the runtime, a sum may or may not reach -inf."""
    if causal:
        scores += np.triu(np.full(scores.shape[2:], LOWEST_FLOAT), 1)
    if not mask:
        return activate("softmax", scores)
    scores = (scores + writer.read(mask)).apply("MAXIMUM", LOWEST_FLOAT)
    sees_a_key = compare("GREATER", reduce("REDUCE_MAX", scores, 3), LOWEST_FLOAT)
    return activate("softmax", scores) * cast(sees_a_key)


@translates(attention.Attention)
def _write_attention(writer: Writer, kernel: attention.Attention, call: Call) -> Node:
    q, k, v, mask, _ = call.inputs
    scores = _write_scores(writer, q, k, kernel.heads, kernel.scale)
    return _mix_heads(writer, _apply_masked_softmax(writer, scores, mask, kernel.causal), v)


@translates(attention.HeadScores)
def _write_head_scores(writer: Writer, kernel: attention.HeadScores, call: Call) -> Node:
    q, k = call.inputs
    return _write_scores(writer, q, k, kernel.heads, kernel.scale)


@translates(attention.MaskedSoftmax)
def _write_masked_softmax(writer: Writer, kernel: attention.MaskedSoftmax, call: Call) -> Node:
    scores, mask = call.inputs
    return _apply_masked_softmax(writer, writer.read(scores), mask, kernel.causal)


@translates(attention.HeadMix)
def _write_head_mix(writer: Writer, kernel: attention.HeadMix, call: Call) -> Node:
    weights, v = call.inputs
    y = _mix_heads(writer, writer.read(weights), v, kernel.transposed)
    return y * kernel.scale if kernel.scale != 1 else y


@translates(AddSinusoids)
def _write_sinusoids(writer: Writer, kernel: AddSinusoids, call: Call) -> Node:
    table = np.zeros(call.inputs[0].shape[-2:], np.float32)
    kernel.run(table, table)
    return writer.read(call.inputs[0], shape=(-1, *table.shape)) + table


@translates(LogisticMixture)
def _write_logistic_mixture(writer: Writer, kernel: LogisticMixture, call: Call) -> list[Result]:
    """The work is on [samples, positions, K]."""
    projection, state, length = call.inputs
    advance, growth, share = split(writer.read(projection, shape=(-1, 1, projection.shape[1])), 2, 3)
    mean, scale = writer.read(state, shape=advance.shape) + advance.apply("EXP"), growth.apply("EXP") + 1e-8
    positions = np.arange(1, kernel.steps + 1)[:, None]
    upper, lower = (
        (combine("SUB", positions + edge, mean) / scale).apply("LOGISTIC") for edge in (0.5, -0.5)
    )
    scores = reduce("SUM", (upper - lower) * activate("softmax", share), 2)
    if length:
        scores *= cast(compare("LESS_EQUAL", positions, writer.read(length, shape=(-1, 1, 1))))
    return [scores, mean]


@translates(LayOut)
def _write_layout(writer: Writer, kernel: LayOut, call: Call) -> list[Result]:
    """Each token keeps its row."""
    tokens, steps = writer.read(call.inputs[0]), np.arange(kernel.length)
    last = reduce("REDUCE_MAX", cast(compare("NOT_EQUAL", tokens, kernel.padding)) * steps, 1)
    is_text = cast(compare("LESS_EQUAL", steps, last))
    positions = is_text * (steps + 1) - 1
    reach = concatenate([positions, is_text * (last - steps)], 0)
    places = positions
    if (text_count := tokens.shape[0]) > 1:
        places += is_text * (np.arange(text_count)[:, None] * kernel.length)
    return [tokens, positions, reach, places, is_text / (last + 1)]


@translates(MarkSegments)
def _write_segments(writer: Writer, kernel: MarkSegments, call: Call) -> list[Result]:
    tokens, remaining = (
        writer.read(call.inputs[0], shape=(-1, kernel.length)),
        np.arange(kernel.length, 0, -1),
    )
    at_separator = reduce("REDUCE_MAX", cast(compare("EQUAL", tokens, kernel.separator)) * remaining, 1)
    unescaped = tokens + cast(compare("EQUAL", tokens, kernel.escape)) * (kernel.separator - kernel.escape)
    return [unescaped, cast(compare("LESS", remaining, at_separator))]


@translates(HashBigrams)
def _write_bigram_hashes(writer: Writer, kernel: HashBigrams, call: Call) -> Node:
    tokens = writer.read(call.inputs[0])
    padded = concatenate([create_constant(np.zeros((tokens.shape[0], 1))), tokens], 1)
    previous = combine("FLOOR_MOD", cut(padded, 1, 0, tokens.shape[1]), BIGRAM_MODULUS)
    return combine("FLOOR_MOD", previous * BIGRAM_FACTOR + tokens, kernel.buckets)


@translates(Lookup)
def _write_lookup(writer: Writer, kernel: Lookup, call: Call) -> Node:
    indices, table, others = call.inputs
    rows, count = writer.read(indices, shape=(-1,)), table.shape[0]
    rows = rows - kernel.first if kernel.first else rows
    y = gather(writer.read(table), 0, convert_indices(rows, count))
    if kernel.strict:
        return y
    is_inside = compare("LESS", (reshape(rows, (-1, 1)) - (count - 1) / 2).apply("ABS"), count / 2)
    return select(is_inside, y, writer.read(others, shape=y.shape) if others else 0.0)


@translates(CausalAttention)
def _write_text_attention(writer: Writer, kernel: CausalAttention, call: Call) -> Node:
    if not kernel.both_ways:
        raise UntranslatableError("a language model's attention has no TFLite form")
    q, k, v, reach = call.inputs
    is_padding = cast(compare("LESS", cut(writer.read(reach), 0, 0, 1), 0.0))
    if (text_count := q.shape[0] // kernel.steps) > 1:
        q, k, v = (x.reshape(text_count, kernel.steps, -1) for x in (q, k, v))
        is_padding = reshape(is_padding, (text_count, 1, 1, -1))
    scores = _write_scores(writer, q, k, kernel.heads, kernel.scale) + is_padding * LOWEST_FLOAT
    return _mix_heads(writer, activate("softmax", scores), v)
