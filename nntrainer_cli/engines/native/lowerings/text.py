"""The kernels of language models."""

from typing import Any

from nntrainer_cli.engines.native.lowerings.precision import get_table_arguments
from nntrainer_cli.engines.native.routines import add_routine, implements
from nntrainer_cli.ops.causal_attention import (
    CachedAttention,
    CausalAttention,
    CausalAttentionGradient,
    KvCacheUpdate,
)
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.rotary import RotaryEmbedding
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.ops.text_layout import HashBigrams, LayOut, MarkSegments
from nntrainer_cli.ops.vocabulary import (
    Score,
    ScoreGradient,
    ScoreWithDerivatives,
    TokenLoss,
    TokenLossGradient,
)

_ATTENTION_OPERANDS = {
    CausalAttention: "q[rows,_] k[keys,_] v positions y",
    CausalAttentionGradient: "dy q[rows,_] k[keys,_] v positions dq dk dv",
}


@implements(*_ATTENTION_OPERANDS)
def _attend(kernel: CausalAttention | CausalAttentionGradient, *tensors: Tensor | None) -> Launch:
    arguments = vars(kernel) | named(_ATTENTION_OPERANDS[type(kernel)], tensors)
    arguments |= {"depth": arguments["q"].shape[1] // kernel.heads, "score_scale": arguments.pop("scale")}
    return Launch("causal_attention" if "y" in arguments else "causal_attention_gradient", **arguments)


@implements(KvCacheUpdate, CachedAttention, any_type=True)
def _use_cache(kernel: KvCacheUpdate | CachedAttention, *tensors: Tensor) -> Launch | None:
    caches = "keys[slot_count,length,width] values"
    if isinstance(kernel, KvCacheUpdate):
        routine, arguments = "kv_cache_update", named(f"positions[rows] slots k v {caches}", tensors)
    else:
        routine, arguments = "cached_attention", named(f"q {caches} positions[rows] slots y", tensors)
        arguments |= {name: getattr(kernel, name) for name in ("heads", "key_heads", "window", "softcap")}
        arguments["score_scale"] = kernel.scale
    launch = Launch(routine, **arguments, is_half=arguments["keys"].dtype == "float16")
    return None if any(tensor.dtype == "float64" for tensor in tensors) else launch


@implements(Score, ScoreWithDerivatives, ScoreGradient)
def _score(
    kernel: Score | ScoreWithDerivatives | ScoreGradient, x: Tensor, table: Tensor, *others: Any
) -> Launch:
    routine, names = "score", "labels before after"
    if isinstance(kernel, ScoreWithDerivatives):
        names = "labels before derivatives_before after derivatives"
    elif isinstance(kernel, ScoreGradient):
        routine = "score_gradient"
        names = f"labels before scores dafter {'dslice' if kernel.of_slice else 'dx'} dbefore"
    arguments = get_table_arguments(kernel, table) | named(names, others)
    return Launch(
        routine, bf16=kernel.bf16, int8=kernel.int8, softcap=kernel.softcap, m=x.shape[0], x=x, **arguments
    )


@implements(MarkSegments, any_type=True)
def _mark_segments(kernel: MarkSegments, *tensors: Tensor) -> Launch:
    arguments = named("tokens[rows] positions unescaped segments", tensors)
    return Launch("mark_segments", separator=kernel.separator, escape=kernel.escape, **arguments)


@implements(HashBigrams, any_type=True)
def _hash_bigrams(kernel: HashBigrams, *tensors: Tensor | None) -> Launch:
    arguments = named("tokens[samples,width] positions hashes", tensors)
    return Launch("hash_bigrams", **arguments, **kernel.get_constants())


add_routine(RotaryEmbedding, "rotary_embedding", "x[rows,width] positions frequencies lengths y")
add_routine(TokenLoss, "token_loss", "scores[m,_] total")
add_routine(TokenLossGradient, "token_loss_gradient", "_ dtotal dscores[m,_]")
add_routine(
    LayOut,
    "lay_out",
    "texts[samples,width] tokens positions reach places shares",
    lambda kernel: {"length": kernel.length, "padding": kernel.padding},
)
