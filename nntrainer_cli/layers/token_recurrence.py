"""The layers of hybrid language models that read earlier tokens through a state of constant size."""

from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import Dims
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, WeightedLayer, register
from nntrainer_cli.ops.activation import activate
from nntrainer_cli.ops.arithmetic import Unary, combine
from nntrainer_cli.ops.causal_convolution import CausalConvolution, StatefulCausalConvolution
from nntrainer_cli.ops.delta_rule import DeltaRule, StatefulDeltaRule
from nntrainer_cli.ops.elementwise import Affine
from nntrainer_cli.ops.tensor import Tensor


def _get_positions(layer: Layer, ctx: RunContext, x: Tensor) -> Tensor | None:
    """Return the tokens' positions in a language model. In any other, a sample is the rows of the input `x`."""
    if ctx.tokens and x.shape[2] > 1:
        raise layer.error("input_layers", f"in a language model each token has one row, not {x.shape[2]}")
    return ctx.tokens.positions if ctx.tokens else None


@register("causal_convolution")
class CausalConvolutionLayer(WeightedLayer):
    """A depthwise convolution along the rows of `1:T:W`, in which a token sees itself and those just before it.

    In a language model it looks back over the tokens of a sample, and `generate` keeps its latest inputs.
    Weights: `weight` [W, 1, kernel_size], whose last tap is for the current token, and `bias` [W].
    """

    kernel_size: int = prop(min=2, max=64, doc="Set the number of tokens that an output depends on.")

    def finalize(self, ctx: InitContext) -> None:
        if ctx.input.channel != 1:
            raise self.error("input_layers", f"the input is {ctx.input}; expected 1:T:W")
        fans = self.kernel_size, self.kernel_size
        self.request_matrix(ctx, "weight", (ctx.input.width, 1, self.kernel_size), fans=fans)
        self.request_bias(ctx, "bias", ctx.input.width)

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        steps, width = x.shape[2:]
        weights = ctx.weight("weight").reshape(width, -1), ctx.optional_weight("bias")
        inputs = x.reshape(-1, width), *weights, _get_positions(self, ctx, x)
        if ctx.tokens and ctx.tokens.state:
            states = ctx.tokens.state(ctx.name, "inputs", (self.kernel_size - 1, width))
            return StatefulCausalConvolution()(*inputs, ctx.tokens.slots, states).reshape(*x.shape)
        return CausalConvolution(steps)(*inputs).reshape(*x.shape)


@register("gated_delta_rule")
class GatedDeltaRule(Layer):
    """The linear attention of Gated DeltaNet. Each value head has a matrix S, which is zero at the start of a sample.

    The first input, `1:T:W`, has the queries, the keys and then the values of all heads. The other two, a and b, are
    `1:T:H` for H value heads. k is scaled to length 1, and q to 1 / sqrt(key_width). For each token, S is multiplied
    by exp(-exp(A_log) * softplus(a + dt_bias)) and gains outer(k, sigmoid(b) * (v - k @ S)), and the output is q @ S.
    `generate` keeps S. Weights: `A_log` [H] and `dt_bias` [H].
    """

    arity = (3, 3)

    key_heads: int = prop(
        min=1, doc="Set the number of query and key heads. Each serves a group of adjacent value heads."
    )
    key_width: int = prop(min=1, doc="Set the width of a query or key head.")

    def finalize(self, ctx: InitContext) -> None:
        qkv, a, b = ctx.inputs
        if qkv.channel != 1 or not a == b == Dims(1, qkv.height, a.width):
            raise self.error(
                "input_layers", f"the inputs are {qkv}, {a} and {b}; expected 1:T:W, 1:T:H, 1:T:H"
            )
        if a.width % self.key_heads:
            raise self.error("key_heads", f"must divide the {a.width} value heads of the second input")
        value_columns = qkv.width - 2 * self.key_heads * self.key_width
        if value_columns < 1 or value_columns % a.width:
            raise self.error(
                "key_width",
                f"the queries and keys take {qkv.width - value_columns} of the first input's {qkv.width} columns; "
                f"the rest must make {a.width} value heads",
            )
        ctx.request_weight("A_log", (a.width,), "zeros")
        ctx.request_weight("dt_bias", (a.width,), -3.0)  # the state then halves in about 14 tokens

    def forward(self, ctx: RunContext, *inputs: Tensor) -> Tensor:
        qkv, a, b = (x.reshape(-1, x.shape[3]) for x in inputs)
        value_heads, (batch_size, _, steps, _) = a.shape[1], inputs[0].shape
        value_width = (qkv.shape[1] - 2 * self.key_heads * self.key_width) // value_heads
        sizes = self.key_heads, value_heads, self.key_width, value_width
        time_steps = activate(combine("add", a, ctx.weight("dt_bias").reshape(1, -1)), "softplus")
        rates = Affine(-1.0)(Unary("exp")(ctx.weight("A_log"))).reshape(1, -1)
        gates = combine("multiply", time_steps, rates), activate(b, "sigmoid")
        operands = qkv, *gates, _get_positions(self, ctx, inputs[0])
        if ctx.tokens and ctx.tokens.state:
            kernel = StatefulDeltaRule(*sizes)
            y = kernel(*operands, ctx.tokens.slots, ctx.tokens.state(ctx.name, "state", kernel.state_shape))
        else:
            y = DeltaRule(*sizes, steps)(*operands)
        return y.reshape(batch_size, 1, steps, -1)
