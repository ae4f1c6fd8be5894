"""The two ends of a language model: from tokens to vectors, and from vectors to the next token."""

from collections.abc import Iterator

from nntrainer_cli.config.properties import prop
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, register
from nntrainer_cli.graph.weight import Initializer
from nntrainer_cli.ops.activation import activate
from nntrainer_cli.ops.arithmetic import combine
from nntrainer_cli.ops.elementwise import Affine, add
from nntrainer_cli.ops.embedding import MAX_VOCABULARY, Lookup, as_indices
from nntrainer_cli.ops.linear import MatMul
from nntrainer_cli.ops.shape import Concat, Slice
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.ops.text_layout import BIGRAM_TOKEN_LIMIT, HashBigrams
from nntrainer_cli.ops.vocabulary import Score, TokenLoss

#: A slice of a token table has at most so many values, and so many rows. Weight files depend on both.
_SLICE_VALUES, _SLICE_ROWS = 1 << 21, 4096


class _TokenTable(Layer):
    """The table is several weights, so that a budget can take them in turn."""

    vocabulary: int = prop(min=2, max=MAX_VOCABULARY, doc="Set the number of tokens in the vocabulary.")
    weight_initializer: Initializer = prop("lecun_normal", doc="Select the initialiser of the table.")

    def starts(self, width: int) -> range:
        return range(0, self.vocabulary, min(_SLICE_ROWS, max(1, _SLICE_VALUES // width // 128) * 128))

    def request_table(self, ctx: InitContext, width: int) -> None:
        starts = self.starts(width)
        for index, first in enumerate(starts):
            shape = min(starts.step, self.vocabulary - first), width
            ctx.request_weight(
                f"weight.{index}", shape, self.weight_initializer, fans=(width, self.vocabulary)
            )

    def slices(self, ctx: RunContext, width: int) -> Iterator[tuple[int, Tensor]]:
        return ((first, ctx.weight(f"weight.{index}")) for index, first in enumerate(self.starts(width)))


@register("token_embedding")
class TokenEmbedding(_TokenTable):
    """Turns `1:1:T` token ids into `1:T:unit`.

    Weights: the rows of the table [vocabulary, unit], in slices `weight.0`, `weight.1`...
    """

    unit: int = prop(min=1, doc="Set the width of each row.")
    scale: float = prop(1.0, doc="Multiply the output by this factor.")

    def finalize(self, ctx: InitContext) -> None:
        if ctx.input.size != ctx.input.width:
            raise self.error(
                "input_layers", f"the input is {ctx.input}; expected token numbers of shape 1:1:T"
            )
        self.request_table(ctx, self.unit)

    def _trace_indices(self, ctx: RunContext, x: Tensor) -> Tensor:
        return as_indices(x, self.vocabulary, self.about("vocabulary", "out of range"))

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        indices, y = self._trace_indices(ctx, x).reshape(-1), None
        for first, table in self.slices(ctx, self.unit):
            y = Lookup(first)(indices, table, y)
        assert y is not None
        return (y if self.scale == 1 else Affine(self.scale)(y)).reshape(x.shape[0], 1, -1, self.unit)


@register("bigram_embedding")
class BigramEmbedding(TokenEmbedding):
    """As `token_embedding`, but a hash of each token and the one before it selects the row of the table."""

    reads_token_layout = True

    vocabulary: int = prop(min=2, max=MAX_VOCABULARY, doc="Set the number of rows, which the bigrams share.")

    def _trace_indices(self, ctx: RunContext, x: Tensor) -> Tensor:
        tokens = as_indices(x, BIGRAM_TOKEN_LIMIT, self.about(None, "out of range"))
        if not ctx.tokens:
            return HashBigrams(self.vocabulary)(tokens.reshape(x.shape[0], -1), None)
        if not ctx.tokens.shares:
            raise self.error("type", "a language model cannot have it, since it generates a token at a time")
        return HashBigrams(self.vocabulary)(
            tokens.reshape(ctx.tokens.shares.shape[0], -1), ctx.tokens.positions
        )


@register("position_embedding")
class PositionEmbedding(Layer):
    """Adds to each row of `1:T:W` a learnt vector for its position. Weight: `weight` [max_timestep, W]."""

    reads_token_layout = True

    max_timestep: int = prop(min=1, doc="Set the number of positions.")
    weight_initializer: Initializer = prop("lecun_normal", doc="Select the initialiser of the table.")

    def finalize(self, ctx: InitContext) -> None:
        if (length := ctx.max_length or ctx.input.height) > self.max_timestep:
            raise self.error(
                "max_timestep", f"a sample may have {length} positions; make it shorter ('max_length')"
            )
        shape = self.max_timestep, ctx.input.width
        ctx.request_weight("weight", shape, self.weight_initializer, fans=shape[::-1])

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        if ctx.tokens:
            return add(x, Lookup()(ctx.tokens.positions, ctx.weight("weight"), None).reshape(*x.shape))
        return combine("add", x, Slice(2, 0, x.shape[2])(ctx.weight("weight").reshape(1, 1, -1, x.shape[3])))


@register("next_token")
class NextToken(_TokenTable):
    """Ends a language model: logits = x @ table.T, and the cross entropy with the token that follows.

    The table is that of a `token_embedding`, to which `shared_from` ties it. The loss is the mean over the
    supervised tokens. It takes a slice of the table and some tokens at a time, and skips the unsupervised ones.
    """

    takes_label = takes_class_ids = predicts_tokens = True

    scale: float = prop(1.0, above=0, doc="Multiply the logits by this factor.")
    softcap: float | None = prop(
        None, above=0, doc="Replace each scaled logit z by softcap * tanh(z / softcap)."
    )

    def finalize(self, ctx: InitContext) -> None:
        if ctx.input.size != ctx.input.width:
            raise self.error("input_layers", f"the input is {ctx.input}; expected 1:1:W, one row for a token")
        self.request_table(ctx, ctx.input.width)

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        rows, slices = x.reshape(-1, x.shape[3]), list(self.slices(ctx, x.shape[3]))
        rows = rows if self.scale == 1 else Affine(self.scale)(rows)
        if not (ctx.tokens and ctx.tokens.cache):
            labels, scores = ctx.label((*x.shape[:3], 1)).reshape(-1), None
            for first, table in slices:
                scores = Score(first, softcap=self.softcap or 0.0)(rows, table, labels, scores)
            ctx.add_loss(TokenLoss()(scores))
        parts = [MatMul(transpose_b=True)(rows, table, None) for _, table in slices]
        logits = Concat(1, tuple(part.shape[1] for part in parts))(*parts)
        if self.softcap:
            logits = Affine(self.softcap)(activate(Affine(1 / self.softcap)(logits), "tanh"))
        return logits.reshape(*x.shape[:3], -1)
