"""The attention layers and positional encoding."""

from typing import Literal

from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import Dims
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, WeightedLayer, register
from nntrainer_cli.ops.activation import activate
from nntrainer_cli.ops.arithmetic import mean_to
from nntrainer_cli.ops.attention import Attention, HeadMix, as_sequences
from nntrainer_cli.ops.attention_position import AddSinusoids, LogisticMixture
from nntrainer_cli.ops.dropout import create_dropout
from nntrainer_cli.ops.linear import linear
from nntrainer_cli.ops.tensor import Tensor

_CAUSAL = "Mask, for each query, the keys whose row index is greater than its own."


def _expect(layer: Layer, name: str, dims: Dims, *accepted: Dims) -> None:
    if dims not in accepted:
        raise layer.error(
            None, f"its {name} is {dims}; expected {' or '.join(dict.fromkeys(map(str, accepted)))}"
        )


@register("attention")
class DotProductAttention(Layer):
    """y = softmax(query @ key.T) @ value. Inputs: query `1:Tq:D`, value `1:Tk:D` and key, in this order.

    The key has the value's rows and the query's width; by default it is the value.
    """

    arity = (2, 3)

    scaled_dot_product: bool = prop(False, doc="Divide the scores by the square root of D.")
    causal_mask: bool = prop(False, aliases=("causal",), doc=_CAUSAL)

    def finalize(self, ctx: InitContext) -> None:
        query, value, key = ctx.inputs[0], ctx.inputs[1], ctx.inputs[-1]
        _expect(self, "value (input 2)", value, value._replace(channel=query.channel))
        name = "key (input 3)" if len(ctx.inputs) == 3 else "value (input 2), which is also the key,"
        _expect(self, name, key, value._replace(width=query.width))

    def forward(self, ctx: RunContext, query: Tensor, value: Tensor, key: Tensor | None = None) -> Tensor:
        attention = Attention(1, query.shape[3] ** -0.5 if self.scaled_dot_product else 1.0, self.causal_mask)
        return attention.attend(query, key or value, value)


@register("multi_head_attention")
class MultiHeadAttention(WeightedLayer):
    """softmax(Q @ K.T / sqrt(projected_key_dim) + mask) @ V for each head, joined and projected once more.

    The inputs are query `1:Tq:Dq`, key `1:Tk:Dk`, value `1:Tk:Dv` and, optionally, a mask `num_heads:Tq:Tk`,
    which may have 1 in place of `num_heads` or `Tq`. 0 in the mask keeps a key and -inf hides it; a query
    that sees no key has all its weights zero. Each head owns a block of columns of the projections Q, K and
    V.
    Weights: `query_fc_weight`, `query_fc_bias`, the same for `key_fc` and `value_fc`, then `fc_weight` and
    `fc_bias`. As in NNTrainer, the biases follow the keys for matrices, so they start random.
    """

    arity = (3, 4)

    num_heads: int = prop(1, min=1, doc="Set the number of heads.")
    projected_key_dim: int | None = prop(
        None, min=1, doc="Set the width of one head's queries and keys. The default is Dq / num_heads."
    )
    projected_value_dim: int | None = prop(
        None, min=1, doc="Set the width of one head's values. The default is that of its keys."
    )
    output_shape: int | None = prop(None, min=1, doc="Set the width of the output. The default is Dq.")
    dropout_rate: float = prop(
        0.0, min=0, max=1, doc="In training, drop this fraction of the attention weights."
    )
    causal: bool = prop(False, aliases=("causal_mask",), doc=_CAUSAL)
    return_attention_weight: Literal["none", "before", "after"] = prop(
        "none", doc="Return the attention weights as output 1, from before or after dropout."
    )
    average_attention_weight: bool = prop(
        True, doc="Output 1 is the mean over heads, `1:Tq:Tk`, instead of `num_heads:Tq:Tk`."
    )

    def finalize(self, ctx: InitContext) -> None:
        query, key, value = ctx.inputs[:3]
        _expect(self, "query (input 1)", query, query._replace(channel=1))
        _expect(self, "key (input 2)", key, key._replace(channel=1))
        _expect(self, "value (input 3)", value, Dims(1, key.height, value.width))
        for mask in ctx.inputs[3:]:
            masks = (
                Dims(heads, rows, key.height) for rows in (query.height, 1) for heads in (self.num_heads, 1)
            )
            _expect(self, "mask (input 4)", mask, *masks)
        if not self.projected_key_dim and query.width % self.num_heads:
            raise self.error(
                "num_heads",
                f"does not divide the query's width, {query.width}; change it or set projected_key_dim",
            )
        key_depth = self.projected_key_dim or query.width // self.num_heads
        keys, values = self.num_heads * key_depth, self.num_heads * (self.projected_value_dim or key_depth)
        shapes = {
            "query_fc": (query.width, keys),
            "key_fc": (key.width, keys),
            "value_fc": (value.width, values),
            "fc": (values, self.output_shape or query.width),
        }
        for name, shape in shapes.items():
            self.request_matrix(ctx, f"{name}_weight", shape)
            if not self.disable_bias:
                self.request_matrix(ctx, f"{name}_bias", shape[1:])

    def forward(
        self, ctx: RunContext, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> list[Tensor]:
        def project(name: str, x: Tensor) -> Tensor:
            return linear(x, ctx.weight(f"{name}_weight"), ctx.optional_weight(f"{name}_bias"))

        q, k, v = project("query_fc", query), project("key_fc", key), project("value_fc", value)
        dropout = create_dropout(self.dropout_rate, ctx.noise(), ctx.training)
        attention = Attention(self.num_heads, (q.shape[3] // self.num_heads) ** -0.5, self.causal, dropout)
        y = project("fc", attention.attend(q, k, v, mask))
        if self.return_attention_weight == "none":
            return [y]
        weights = attention.weights(as_sequences(q), as_sequences(k), mask)
        if dropout and self.return_attention_weight == "after":
            weights = dropout(weights, ctx.step)
        if self.average_attention_weight and self.num_heads > 1:
            weights = mean_to(weights, (weights.shape[0], 1, *weights.shape[2:]))
        return [y, weights]


@register("mol_attention")
class MolAttention(WeightedLayer):
    """Attention by a mixture of K logistic distributions over the rows of the value, which only move forward.

    The inputs are query `1:1:D`, value `1:T:D`, state `1:1:K` and, optionally, a length `1:1:1`. With the
    column blocks p, u and w of tanh(query @ fc_w + fc_bias) @ fc_proj_w, the means are state + exp(p), the
    scales exp(u) + 1e-8 and the shares softmax(w). Row t, from 1, is weighted by the mass from t - 0.5 to
    t + 0.5, or by 0 past the length. Output 0 is the weighted sum; output 1, if used, the means: the next
    state.
    Weights: `fc_w` [D, unit], `fc_bias` [unit] (even with `disable_bias`), `fc_proj_w` [unit, 3 K].
    """

    arity = (3, 4)

    unit: int = prop(min=1, doc="Set the width of the hidden layer.")
    mol_k: int = prop(min=1, doc="Set K, the number of distributions in the mixture.")

    def finalize(self, ctx: InitContext) -> None:
        query, value, state = ctx.inputs[:3]
        _expect(self, "query (input 1)", query, Dims(1, 1, query.width))
        _expect(self, "value (input 2)", value, value._replace(channel=1))
        _expect(self, "state (input 3)", state, Dims(1, 1, self.mol_k))
        for length in ctx.inputs[3:]:
            _expect(self, "length (input 4)", length, Dims(1, 1, 1))
        self.request_matrix(ctx, "fc_w", (query.width, self.unit))
        self.request_matrix(ctx, "fc_bias", (self.unit,), init=self.bias_initializer, decay=self.bias_decay)
        self.request_matrix(ctx, "fc_proj_w", (self.unit, 3 * self.mol_k))
        self._gives_state = ctx.outputs_used > 1

    def forward(
        self, ctx: RunContext, query: Tensor, value: Tensor, state: Tensor, length: Tensor | None = None
    ) -> list[Tensor]:
        samples, _, steps, _ = value.shape
        projected = linear(query.reshape(samples, -1), ctx.weight("fc_w"), ctx.weight("fc_bias"))
        hidden = activate(projected, "tanh")
        scores, mean = LogisticMixture(steps).emit(
            linear(hidden, ctx.weight("fc_proj_w")),
            state.reshape(samples, -1),
            length and length.reshape(-1, 1),
        )
        mixed = HeadMix()(scores.reshape(samples, 1, 1, steps), as_sequences(value))
        context = mixed.reshape(samples, 1, 1, -1)
        return [context, mean.reshape(*state.shape)] if self._gives_state else [context]


@register("positional_encoding")
class PositionalEncoding(Layer):
    """Adds to row t, column j (from 0) the sine (j even) or cosine of t / 10000^(2 (j // 2) / width)."""

    max_timestep: int = prop(min=1, doc="Set the maximum number of rows in the input.")

    def finalize(self, ctx: InitContext) -> None:
        if ctx.input.height > self.max_timestep:
            raise self.error(
                "max_timestep", f"expected at least {ctx.input.height}, the rows of its input {ctx.input}"
            )

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        return AddSinusoids()(x)
