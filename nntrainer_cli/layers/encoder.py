"""The layers of a transformer's encoder, for texts and for the patches of an image."""

from typing import Literal

from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import Dims
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, register
from nntrainer_cli.graph.weight import Initializer
from nntrainer_cli.ops.arithmetic import BatchedMatMul, Unary, combine, sum_to
from nntrainer_cli.ops.attention import Attention
from nntrainer_cli.ops.causal_attention import CausalAttention
from nntrainer_cli.ops.elementwise import Affine
from nntrainer_cli.ops.embedding import MAX_VOCABULARY, Lookup, as_indices
from nntrainer_cli.ops.pooling import MaxPool2d
from nntrainer_cli.ops.selection import Where
from nntrainer_cli.ops.shape import Slice
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.ops.text_layout import MarkSegments


@register("text_input")
class TextInput(Layer):
    """A model's input of `1:1:T` token ids: a text, filled up with `padding_token`.

    Up to a `token_pooling`, the layers after it run on a batch's tokens without the padding, so a short text costs
    about its own length. Apart from `self_attention`, they must treat each token on its own.

    With `separator_token`, output 1 has each token's segment id: 1 after the first separator of its text, else 0. A
    `select_text` makes the input `1:2:T`, for two texts that are encoded separately.
    """

    only_routes = takes_text = True

    input_shape: tuple[Dims, ...] = prop(
        (Dims(1, 1, 1),), doc="Set the input shape `1:1:T`. By default, T is `max_length` of [Model]."
    )
    padding_token: int = prop(0, min=0, max=MAX_VOCABULARY, doc="Pad each text with this token id.")
    separator_token: int | None = prop(
        None, min=0, max=MAX_VOCABULARY, doc="End the first segment of a text pair at this token id."
    )
    escape_token: int | None = prop(
        None,
        min=1,
        below=MAX_VOCABULARY,
        doc="Read this id, which must equal the size of the vocabulary, as a separator that ends no segment.",
    )

    def finalize(self, ctx: InitContext) -> None:
        if ctx.input.size != ctx.input.width:
            raise self.error("input_shape", f"the input is {ctx.input}; expected token numbers, 1:1:T")
        if (self.separator_token is None) != (self.escape_token is None):
            raise self.error(None, "'separator_token' and 'escape_token' must be set together")

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor | list[Tensor]:
        if self.separator_token is None or self.escape_token is None:
            return x
        ids = as_indices(x, self.escape_token + 1, self.about("escape_token", "out of range"))
        if not ctx.tokens:
            return [ids, ids]
        kernel = MarkSegments(self.separator_token, self.escape_token, x.shape[3])
        return [y.reshape(*x.shape) for y in kernel.emit(ids.reshape(-1), ctx.tokens.positions)]


@register("self_attention")
class SelfAttention(Layer):
    """softmax(query @ key.T / sqrt(the width of a head)) @ value for each head, in which every row sees all.

    The inputs are query, key and value, each `1:T:W`. It has no weights. After a `text_input`, no row sees the
    padding.
    """

    arity = (3, 3)
    reads_token_layout = True

    num_heads: int = prop(min=1, doc="Set the number of heads.")

    def finalize(self, ctx: InitContext) -> None:
        if ctx.input.channel != 1 or len(set(ctx.inputs)) > 1:
            shapes = ", ".join(map(str, ctx.inputs))
            raise self.error("input_layers", f"the inputs are {shapes}; expected three of one shape 1:T:W")
        if ctx.input.width % self.num_heads:
            raise self.error("num_heads", f"must divide the width, {ctx.input.width}")

    def forward(self, ctx: RunContext, *inputs: Tensor) -> Tensor:
        shape, heads = inputs[0].shape, self.num_heads
        (steps, width), scale = shape[2:], (shape[3] // heads) ** -0.5
        if ctx.tokens:
            attention = CausalAttention(heads, heads, scale, steps=steps, both_ways=True)
            return attention(*(x.reshape(-1, width) for x in inputs), ctx.tokens.reach).reshape(*shape)
        return Attention(heads, scale).attend(*inputs)


@register("token_pooling")
class TokenPooling(Layer):
    """Makes one vector, `1:1:W`, of the rows of `1:T:W`. After a `text_input`, the padding takes no part."""

    pools_tokens = reads_token_layout = True

    pooling: Literal["mean", "first", "max", "mean_sqrt_len", "none"] = prop(
        "mean",
        doc="Select the pooling function. `mean_sqrt_len` divides the sum by the square root of the length. "
        "`none` keeps `1:T:W`, with zeros for the padding, so that any layer can follow.",
    )

    def finalize(self, ctx: InitContext) -> None:
        if ctx.input.channel != 1:
            raise self.error("input_layers", f"the input is {ctx.input}; expected 1:T:W")

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        samples, _, _, width = x.shape
        shares = ctx.tokens.shares if ctx.tokens else None
        if ctx.tokens:
            x = Lookup()(ctx.tokens.places, x.reshape(-1, width), None).reshape(samples, 1, -1, width)
        steps, is_mean = x.shape[2], self.pooling == "mean"
        if self.pooling == "none":
            return x
        if self.pooling == "first":
            return Slice(2, 0, 1)(x)
        if self.pooling == "max":
            x = Where()(shares.reshape(samples, 1, steps, 1), x, Slice(2, 0, 1)(x)) if shares else x
            return MaxPool2d((steps, 1), (1, 1), (0, 0, 0, 0))(x)
        if not shares:
            return Affine(steps ** (-1 if is_mean else -0.5))(sum_to(x, (samples, 1, 1, width)))
        shares = shares.reshape(samples, 1, 1, steps)
        return BatchedMatMul()(shares if is_mean else Unary("sqrt")(shares), x)


@register("layer_scale")
class LayerScale(Layer):
    """y = gamma * x, with a factor for each column. Weight: `gamma` [width]."""

    gamma_initializer: Initializer = prop("ones", doc="Select the initialiser of `gamma`.")

    def finalize(self, ctx: InitContext) -> None:
        ctx.request_weight("gamma", (ctx.input.width,), self.gamma_initializer)

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        return combine("multiply", x, ctx.weight("gamma").reshape(1, 1, 1, -1))
