"""The attention of a transformer's decoder, to earlier tokens."""

from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import Dims
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import register
from nntrainer_cli.layers.rotary import RotaryLayer
from nntrainer_cli.ops.causal_attention import (
    CachedAttention,
    CausalAttention,
    KvCacheUpdate,
)
from nntrainer_cli.ops.tensor import Tensor


@register("causal_attention")
class CausalAttentionLayer(RotaryLayer):
    """softmax(scale * query @ key.T) @ value for each head, in which a token sees itself and those before it.

    The inputs are query `1:T:Q`, key `1:T:K` and value `1:T:K`, and the output is like the query. Where K is less
    than Q, each head of keys and values serves a group of query heads. It has no weights. In a language model it
    looks back over the tokens of a sample, and `generate` keeps its keys and values.
    """

    arity = (3, 3)

    num_heads: int = prop(min=1, doc="Set the number of query heads.")
    scale: float | None = prop(
        None,
        above=0,
        doc="Multiply the attention scores by this factor. The default is 1 / sqrt(head width).",
    )
    window: int = prop(
        0,
        min=0,
        max=2**31 - 1,
        doc="Attend to at most this many tokens, including the current one. The value 0 sets no limit.",
    )
    softcap: float | None = prop(
        None, above=0, doc="Replace each scaled score s by softcap * tanh(s / softcap)."
    )

    def finalize(self, ctx: InitContext) -> None:
        query, key, value = ctx.inputs
        if query.channel != 1 or not key == value == Dims(1, query.height, key.width):
            raise self.error(
                "input_layers", f"the inputs are {query}, {key} and {value}; expected 1:T:Q, 1:T:K, 1:T:K"
            )
        depth, rest = divmod(query.width, self.num_heads)
        if rest or key.width % depth or query.width % key.width:
            raise self.error(
                "num_heads",
                f"the query's {query.width} columns must make so many heads, and the key's {key.width} a whole "
                "number of such heads that divides this one",
            )
        self.finalize_rotation(ctx, depth)

    def _update_cache(self, ctx: RunContext, k: Tensor, v: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """Return the cached keys and values. Layers that have the same ones, rotated alike, share one cache."""
        tokens = ctx.tokens
        assert tokens and tokens.cache and tokens.updated_caches is not None
        contents = k.buffer, v.buffer, depth, self.get_rotation_settings()
        if contents not in tokens.updated_caches:
            keys, values = (tokens.cache(ctx.name, role, k.shape[1]) for role in ("keys", "values"))
            rotated = self.rotate(ctx, k, depth, 1, is_query=False)
            KvCacheUpdate().emit(tokens.positions, tokens.slots, rotated, v, keys, values)
            tokens.updated_caches[contents] = keys, values
        return tokens.updated_caches[contents]

    def forward(self, ctx: RunContext, *inputs: Tensor) -> Tensor:
        q, k, v = (x.reshape(-1, x.shape[3]) for x in inputs)
        steps, depth = inputs[0].shape[2], q.shape[1] // self.num_heads
        positions = ctx.tokens.positions if ctx.tokens else None
        if positions and steps > 1:
            raise self.error("input_layers", f"in a language model each token has one row, not {steps}")
        q = self.rotate(ctx, q, depth, steps, is_query=True)
        settings = self.num_heads, k.shape[1] // depth, self.scale or depth**-0.5, self.window, steps
        softcap = self.softcap or 0.0
        if ctx.tokens and ctx.tokens.cache:
            keys, values = self._update_cache(ctx, k, v, depth)
            y = CachedAttention(*settings, softcap=softcap)(q, keys, values, positions, ctx.tokens.slots)
        else:
            k = self.rotate(ctx, k, depth, steps, is_query=False)
            y = CausalAttention(*settings, softcap=softcap)(q, k, v, positions)
        return y.reshape(*inputs[0].shape)
