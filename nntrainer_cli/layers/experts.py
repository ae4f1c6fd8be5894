"""A mixture of experts: a router, and the two projections of gated feed-forward networks that it selects among."""

from typing import Annotated

from nntrainer_cli.config.properties import choice, prop
from nntrainer_cli.config.values import Dims
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import register
from nntrainer_cli.graph.weight import Initializer
from nntrainer_cli.layers.dense import Linear, LoraLayer
from nntrainer_cli.ops.activation import FUNCTIONS
from nntrainer_cli.ops.arithmetic import combine
from nntrainer_cli.ops.elementwise import Affine
from nntrainer_cli.ops.embedding import Lookup
from nntrainer_cli.ops.experts import ExpertActivation, ExpertMatMul, Route
from nntrainer_cli.ops.tensor import Tensor

#: By default a slice has about `_SLICE_VALUES` values, or more where there would be over `_MAX_SLICES` slices, since
#: each is a call to plan. Weight files depend on both.
_SLICE_VALUES, _MAX_SLICES = 1 << 22, 8
_MAX_EXPERTS = 4096

FunctionName = Annotated[str, choice(*FUNCTIONS)]


@register("expert_router")
class ExpertRouter(Linear):
    """A `linear` layer that gives a logit for each of `unit` experts.

    It has a LoRA adapter only if `lora_targets` names it, and `import --quantize` leaves its weight as it is.
    """

    is_dense = is_default_lora_target = False


class ExpertProjection(LoraLayer):
    """A matrix for each expert. They are stacked in several weights, so that a budget can take them in turn."""

    arity = (2, 2)
    is_default_lora_target = False

    slice_experts: int | None = prop(
        None,
        min=1,
        doc="Store this many experts in each slice of the weights. The default gives at most 8 slices.",
    )
    weight_initializer: Initializer = prop("lecun_normal", doc="Select the initialiser of the matrices.")

    #: Set by `finalize`.
    _slices: tuple[range, ...] = ()

    def request_matrices(
        self, ctx: InitContext, token_count: int, input_width: int, output_width: int
    ) -> None:
        logits = ctx.inputs[1]
        if logits != Dims(1, token_count, logits.width):
            raise self.error(
                "input_layers",
                f"the second input is {logits}; expected logits of shape 1:{token_count}:experts",
            )
        if logits.width > _MAX_EXPERTS:
            raise self.error(
                "input_layers", f"there are logits for {logits.width} experts; the limit is {_MAX_EXPERTS}"
            )
        self.check_lora_keys()
        count = self.matrix_count = logits.width
        step = self.slice_experts or max(
            _SLICE_VALUES // (input_width * output_width), -(-count // _MAX_SLICES)
        )
        self._slices = tuple(range(first, min(first + step, count)) for first in range(0, count, step))
        fans = input_width, output_width
        for index, experts in enumerate(self._slices):
            shape = len(experts) * output_width, input_width
            ctx.request_weight(
                f"weight.{index}", shape, self.weight_initializer, trainable=not self.lora_rank, fans=fans
            )
        if self.lora_rank:
            ctx.request_weight("loraA", (count * self.lora_rank, input_width), "lecun_uniform", fans=fans)
            ctx.request_weight("loraB", (count * self.lora_rank, output_width), "zeros")

    def project(self, ctx: RunContext, x: Tensor, indices: Tensor, sums: bool) -> Tensor:
        y, count = None, self.matrix_count
        for index, experts in enumerate(self._slices):
            matmul = ExpertMatMul(experts.start, len(experts), transposed=True, sums=sums, total=count)
            y = matmul(x, ctx.weight(f"weight.{index}"), indices, y)
        if self.lora_rank:
            low = ExpertMatMul(0, count, True, False, count)(x, ctx.weight("loraA"), indices, None)
            low = low if self.lora_scale == 1 else Affine(self.lora_scale)(low)
            y = ExpertMatMul(0, count, False, sums, count)(low, ctx.weight("loraB"), indices, y)
        assert y is not None
        return y


def _trace_routing(ctx: RunContext, logits: Tensor, route: Route) -> tuple[Tensor, ...]:
    return route.emit(logits.reshape(-1, logits.shape[3]), ctx.tokens.positions if ctx.tokens else None)


@register("expert_gate_up")
class ExpertGateUp(ExpertProjection):
    """The first projection of a mixture of experts: x @ weight[e].T for each of a token's `top_k` experts e.

    The inputs are x `1:T:W` and an `expert_router`'s logits `1:T:E`, of which the largest select the experts. The
    output is `T:top_k:2*unit`, with the gate in the first half of each row. Weights: the matrices [2 * unit, W] of
    all experts, stacked in slices `weight.0`, `weight.1`... With `lora_rank`, each expert has an adapter like that
    of `linear`, stacked in `loraA` [E * rank, W] and `loraB` [E * rank, 2 * unit].
    """

    unit: int = prop(min=1, doc="Set the hidden width of each expert.")
    top_k: int = prop(min=1, doc="Set the number of experts that each token selects.")

    def finalize(self, ctx: InitContext) -> None:
        if ctx.input.channel != 1:
            raise self.error("input_layers", f"the first input is {ctx.input}; expected 1:T:W")
        self.request_matrices(ctx, ctx.input.height, ctx.input.width, 2 * self.unit)
        if self.top_k > self.matrix_count:
            raise self.error("top_k", f"exceeds the number of experts, {self.matrix_count}")

    def forward(self, ctx: RunContext, x: Tensor, logits: Tensor) -> Tensor:
        indices, _ = _trace_routing(ctx, logits, Route(self.top_k))
        y = self.project(ctx, x.reshape(-1, 1, x.shape[3]), indices, sums=False)
        return y.reshape(x.shape[0], x.shape[2], *y.shape[1:])


@register("expert_down")
class ExpertDown(ExpertProjection):
    """The second projection: the sum over a token's experts e of p[e] * (f(gate) * up) @ weight[e].T.

    The inputs are the output of an `expert_gate_up`, `T:top_k:2*H`, and the same logits, whose softmax is p. The
    output is `1:T:unit`. Weights: the matrices [unit, H] and their adapters, stacked as in `expert_gate_up`.
    """

    gate_activation: FunctionName = prop("swish", doc="Select the function f.")
    normalize_top_k: bool = prop(
        True, doc="Take the softmax over the selected experts. The value `false` takes it over all of them."
    )
    scale_experts: bool = prop(
        False, doc="Multiply each p[e] by a learned factor, the weight `expert_scale` [E]."
    )

    def finalize(self, ctx: InitContext) -> None:
        gate_up, logits = ctx.inputs
        if gate_up.width % 2 or gate_up.height > logits.width:
            raise self.error(
                "input_layers",
                f"the inputs are {gate_up} and {logits}; expected the output of an expert_gate_up and its logits",
            )
        self.request_matrices(ctx, gate_up.channel, gate_up.width // 2, self.unit)
        if self.scale_experts:
            ctx.request_weight("expert_scale", (logits.width,), "ones", trainable=not self.lora_rank)

    def forward(self, ctx: RunContext, gate_up: Tensor, logits: Tensor) -> Tensor:
        sample_count, token_count, top_k, width = gate_up.shape
        indices, weights = _trace_routing(ctx, logits, Route(top_k, self.normalize_top_k))
        if self.scale_experts:
            scales = Lookup()(indices.reshape(-1), ctx.weight("expert_scale").reshape(-1, 1), None)
            weights = combine("multiply", weights.reshape(-1, 1, 1, 1), scales.reshape(-1, 1, 1, 1)).reshape(
                -1, top_k
            )
        hidden = ExpertActivation(self.gate_activation)(gate_up.reshape(-1, top_k, width), weights)
        return self.project(ctx, hidden, indices, sums=True).reshape(sample_count, 1, token_count, self.unit)
