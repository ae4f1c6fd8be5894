"""The kernels of language models, but for their attention."""

from typing import Any

from nntrainer_cli.engines.gpu.lowerings.dense import single
from nntrainer_cli.engines.gpu.lowerings.loss import summed
from nntrainer_cli.engines.gpu.routines import (
    divide_up,
    for_each,
    for_each_row,
    group_size,
    implements,
    two_floats,
)
from nntrainer_cli.engines.registry import temporary
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.causal_attention import KvCacheUpdate
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.linear import MatMul
from nntrainer_cli.ops.rotary import RotaryEmbedding
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.ops.text_layout import HashBigrams, LayOut, MarkSegments
from nntrainer_cli.ops.vocabulary import (
    Score,
    ScoreGradient,
    TokenLoss,
    TokenLossGradient,
)


@implements(RotaryEmbedding)
def _rotary_embedding(device: Device, kernel: RotaryEmbedding, *tensors: Any) -> Launch:
    rows, width = tensors[0].shape
    arguments = named("x positions frequencies lengths y", tensors) | vars(kernel)
    arguments |= two_floats("ratio", arguments.pop("theta") ** (-2 / kernel.rotary_width))
    arguments |= {
        "rows": rows,
        "width": width,
        "amplitude": float(kernel.amplitude),
        "growth": float(kernel.growth),
    }
    thread_count = rows * (kernel.depth - kernel.rotary_width // 2)
    return for_each(device, thread_count, "text.rotary_embedding", **arguments)


@implements(KvCacheUpdate)
def _kv_cache_update(device: Device, kernel: KvCacheUpdate, *tensors: Tensor) -> Launch:
    count = tensors[2].size
    arguments = named("positions slots k v keys[slot_count,capacity,width] values", tensors)
    return for_each(device, count, "text.kv_cache_update", count=count, **arguments)


def _logits(
    device: Device, kernel: Score | ScoreGradient, x: Tensor, table: Tensor
) -> tuple[Tensor, list[Launch]]:
    """Of one slice, for all rows: a device would idle on a few at a time."""
    logits = temporary(x.shape[0], kernel.get_table_shape(table)[0])
    launches = single(
        device, MatMul(transpose_b=True, bf16=kernel.bf16), x, table, logits, encoding=kernel.encoding
    )
    if kernel.softcap:
        arguments = {"count": logits.size, "softcap": float(kernel.softcap), "logits": logits}
        launches.append(for_each(device, logits.size, "text.cap_logits", **arguments))
    return logits, launches


@implements(Score)
def _score(device: Device, kernel: Score, x: Tensor, table: Tensor, *others: Any) -> list[Launch]:
    logits, launches = _logits(device, kernel, x, table)
    arguments = named("labels before after", others)
    return [
        *launches,
        for_each_row(device, logits, "text.score", first=kernel.first, logits=logits, **arguments),
    ]


@implements(ScoreGradient)
def _score_gradient(
    device: Device, kernel: ScoreGradient, x: Tensor, table: Tensor, *others: Any
) -> list[Launch]:
    logits, launches = _logits(device, kernel, x, table)
    arguments = named("labels before after dafter result dbefore", others) | named("rows width", logits.shape)
    result = arguments.pop("result")
    arguments["softcap"] = float(kernel.softcap)
    launches.append(
        for_each(device, logits.size, "text.score_gradient", first=kernel.first, logits=logits, **arguments)
    )
    if kernel.of_slice:
        return launches + single(device, MatMul(transpose_a=True, bf16=kernel.bf16), logits, x, result)
    return launches + single(
        device, MatMul(bf16=kernel.bf16), logits, table, result, encoding=kernel.encoding
    )


@implements(TokenLoss)
def _token_loss(device: Device, kernel: TokenLoss, scores: Tensor, total: Tensor) -> list[Launch]:
    rows, threads = scores.shape[0], group_size(device)
    return summed(
        device,
        "text.token_loss",
        total,
        groups=divide_up(rows, threads),
        THREADS=threads,
        rows=rows,
        scores=scores,
    )


@implements(TokenLossGradient)
def _token_loss_gradient(
    device: Device, kernel: TokenLossGradient, scores: Tensor, dtotal: Tensor, dscores: Tensor
) -> Launch:
    return for_each(
        device, dscores.size, "text.token_loss_gradient", count=dscores.size, dtotal=dtotal, dscores=dscores
    )


@implements(LayOut)
def _lay_out(device: Device, kernel: LayOut, texts: Tensor, *outputs: Tensor) -> list[Launch]:
    shared = named("samples width", texts.shape) | {"padding": kernel.padding, "texts": texts}
    shared["counts"] = temporary(texts.shape[0], dtype=texts.dtype)
    results = named("tokens positions reach places shares", outputs)
    return [
        for_each(device, texts.shape[0], "text.measure_texts", **shared),
        for_each(device, texts.size, "text.lay_out", length=kernel.length, **shared, **results),
    ]


@implements(MarkSegments, any_type=True)
def _mark_segments(device: Device, kernel: MarkSegments, *tensors: Tensor) -> Launch:
    arguments = named("tokens[rows] positions unescaped segments", tensors)
    arguments |= {"separator": kernel.separator, "escape": kernel.escape}
    return for_each(device, tensors[0].size, "text.mark_segments", **arguments)


@implements(HashBigrams, any_type=True)
def _hash_bigrams(device: Device, kernel: HashBigrams, *tensors: Any) -> Launch:
    arguments = named("tokens positions hashes", tensors) | named("samples width", tensors[0].shape)
    return for_each(device, tensors[0].size, "text.hash_bigrams", **arguments, **kernel.get_constants())
