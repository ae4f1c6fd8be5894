"""The kernels of an encoder of texts. In ONNX every token keeps its row, and the padding is masked."""

import numpy as np
from onnx import TensorProto

from nntrainer_cli.errors import InputError
from nntrainer_cli.interchange.onnx.writing.sequences import write_head_mix, write_scores
from nntrainer_cli.interchange.onnx.writing.writer import Writer, translates
from nntrainer_cli.ops.causal_attention import CausalAttention
from nntrainer_cli.ops.embedding import Lookup
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.tensor import Shape
from nntrainer_cli.ops.text_layout import BIGRAM_FACTOR, BIGRAM_MODULUS, HashBigrams, LayOut, MarkSegments


@translates(LayOut)
def _lay_out(w: Writer, kernel: LayOut, call: Call) -> list[str | None]:
    """The shares are 0 for just the padding, so the kernels that follow read them in place of the other outputs."""
    texts, steps = call.inputs[0], w.constant(np.arange(kernel.length))
    token_ids = w.value(w.producers[texts.buffer].inputs[0], w.shape(texts))
    last = w.op("ReduceMax", w.op("Where", w.op("Equal", token_ids, kernel.padding), 0.0, steps), axes=[1])
    share = w.op("Reciprocal", w.op("Add", last, 1.0))
    tokens = w.value(texts, (-1,))
    return [tokens, None, None, None, w.op("Where", w.op("LessOrEqual", steps, last), share, 0.0)]


@translates(MarkSegments)
def _mark_segments(w: Writer, kernel: MarkSegments, call: Call) -> list[str | None]:
    texts, shape = w.producers[call.inputs[0].buffer].inputs[0], w.shape(call.outputs[0])
    tokens = w.value(w.producers[texts.buffer].inputs[0], (-1, kernel.length))
    unescaped = w.op("Where", w.op("Equal", tokens, kernel.escape), kernel.separator, tokens)
    remaining = w.constant(np.arange(kernel.length, 0, -1))
    at_separators = w.op("Where", w.op("Equal", tokens, kernel.separator), remaining, 0.0)
    results = unescaped, w.op("Less", remaining, w.op("ReduceMax", at_separators, axes=[1]))
    return [w.cast(w.reshape(each, shape), TensorProto.INT64) for each in results]


@translates(HashBigrams)
def _hash_bigrams(w: Writer, kernel: HashBigrams, call: Call) -> str:
    tokens = w.cast(w.value(call.inputs[0]))
    previous = w.op("Slice", w.op("Pad", tokens, w.integers(0, 1, 0, 0)), *map(w.integers, (0, -1, 1)))
    offsets = w.op("Mul", w.op("Mod", previous, BIGRAM_MODULUS, fmod=1), BIGRAM_FACTOR)
    return w.cast(w.op("Mod", w.op("Add", offsets, tokens), kernel.buckets, fmod=1), TensorProto.INT64)


def _is_padding(w: Writer, layout: Call, shape: Shape) -> str:
    return w.op("Equal", w.value(layout.outputs[-1], shape), 0.0)


def _whole_table(w: Writer, last: Call) -> str:
    """From the look-up in its last slice."""
    calls = [last]
    while others := calls[-1].inputs[2]:
        calls.append(w.producers[others.buffer])
    slices = [w.array(call.inputs[1]) for call in calls[::-1]]
    return w.constant(np.concatenate(slices), f"{last.layer}:weight")


@translates(Lookup)
def _lookup(w: Writer, kernel: Lookup, call: Call) -> str | list[None]:
    indices, table, _ = call.inputs
    layout, y = w.producers[indices.buffer], call.outputs[0]
    if isinstance(layout.kernel, LayOut) and indices.buffer is not layout.outputs[0].buffer:
        # By its position in a table of positions, or by its row in the stream: either way each token finds its own.
        steps, width = layout.kernel.length, table.shape[1]
        is_table, name = indices.buffer is layout.outputs[1].buffer, table.buffer.name
        rows = w.constant(w.array(table)[:steps], name) if is_table else w.value(table, (-1, steps, width))
        return w.reshape(w.op("Where", _is_padding(w, layout, (-1, steps, 1)), 0.0, rows), w.shape(y))
    if any(isinstance(each.kernel, Lookup) and each.inputs[2] is y for each in w.producers.values()):
        return [None]  # a slice that another follows
    return w.op("Gather", w.value(table) if kernel.strict else _whole_table(w, call), w.value(indices))


@translates(CausalAttention)
def _attention(w: Writer, kernel: CausalAttention, call: Call) -> str:
    if not kernel.both_ways:
        raise InputError(f"the causal_attention [{call.layer}] has no ONNX form")
    q, k, v, reach = call.inputs
    scores = write_scores(w, q, k, kernel.heads, kernel.scale, kernel.steps)
    hidden = _is_padding(w, w.producers[reach.buffer], (-1, 1, 1, kernel.steps))
    weights = w.op("Softmax", w.op("Where", hidden, -np.inf, scores), axis=-1)
    return write_head_mix(w, weights, v, kernel.heads, call.outputs[0], kernel.steps)
