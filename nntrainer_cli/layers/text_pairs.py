"""The layers of a bi-encoder, which encodes the two texts of a pair separately and then compares their embeddings."""

from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import Dims
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, register
from nntrainer_cli.ops.activation import activate
from nntrainer_cli.ops.arithmetic import BatchedMatMul, combine, sum_to
from nntrainer_cli.ops.elementwise import Affine, add
from nntrainer_cli.ops.loss import Loss
from nntrainer_cli.ops.preprocess import unit_length
from nntrainer_cli.ops.selection import Compare, Where
from nntrainer_cli.ops.shape import Slice, concat
from nntrainer_cli.ops.tensor import Tensor

#: A text's id is so many whole numbers, each of which float32 holds exactly.
TEXT_ID_WIDTH = 2
#: Subtracted from the logit of a candidate that takes no part.
_EXCLUSION = 1e4


@register("select_text")
class SelectText(Layer):
    """Gives its input for one text of a pair.

    The model's `text_input` then takes two texts in each sample, and all layers up to this one run on both, with the
    same weights.
    """

    index: int = prop(min=0, max=1, doc="Select the first text with 0, or the second with 1.")

    def get_text_index(self) -> int:
        return self.index

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        if x.shape[0] == ctx.batch_size:  # traced alone
            return x
        pairs = x.reshape(ctx.batch_size, 1, 2, -1)
        return Slice(2, self.index, self.index + 1)(pairs).reshape(ctx.batch_size, *x.shape[1:])


class PairLayer(Layer):
    """Compares two embeddings."""

    arity = (2, 2)

    def finalize(self, ctx: InitContext) -> None:
        first, second = ctx.inputs
        if first != second or first.size != first.width:
            raise self.error(
                "input_layers", f"the inputs are {first}, {second}; expected two of one shape 1:1:W"
            )


@register("pair_features")
class PairFeatures(PairLayer):
    """Joins u, v, |u - v| and u * v of two `1:1:W` embeddings into `1:1:4W`, for a head that classifies the pair."""

    embedding_scale: float = prop(
        1.0, min=0, doc="Multiply u and v by this factor, which leaves the two comparisons unchanged."
    )

    def forward(self, ctx: RunContext, u: Tensor, v: Tensor) -> Tensor:
        difference = combine("subtract", u, v)
        distance = add(activate(difference, "relu"), activate(Affine(-1)(difference), "relu"))
        scale = Affine(self.embedding_scale)
        return concat([scale(u), scale(v), distance, combine("multiply", u, v)], 3)


class SimilarityLoss(PairLayer):
    """Its output is the cosine of its two inputs."""

    takes_label = compares_inputs = True

    def forward(self, ctx: RunContext, u: Tensor, v: Tensor) -> Tensor:
        u, v = unit_length(u, 1e-12), unit_length(v, 1e-12)
        cosine = sum_to(combine("multiply", u, v), (u.shape[0], 1, 1, 1))
        ctx.add_loss(self.trace_loss(ctx, u, v, cosine))
        return cosine

    def trace_loss(self, ctx: RunContext, u: Tensor, v: Tensor, cosine: Tensor) -> Tensor:
        """Return the sum over the samples. `u` and `v` have unit length."""
        raise NotImplementedError


@register("cosine_loss")
class CosineLoss(SimilarityLoss):
    """The mean of (cosine - target)^2 for two `1:1:W` embeddings. The output is the cosine.

    The label is a score, which `score_range` maps to the target.
    """

    task_name = "similarity"

    score_range: tuple[float, ...] = prop(
        (0.0, 1.0),
        doc="Map these two scores to the cosines 0 and 1. For a distance, put the higher one first.",
    )

    def finalize(self, ctx: InitContext) -> None:
        super().finalize(ctx)
        if len(self.score_range) != 2 or self.score_range[0] == self.score_range[1]:
            raise self.error("score_range", "expected two different numbers")

    def trace_loss(self, ctx: RunContext, u: Tensor, v: Tensor, cosine: Tensor) -> Tensor:
        low, high = self.score_range
        target = Affine(1 / (high - low), -low / (high - low))(ctx.label(cosine.shape))
        return Loss("mse")(cosine, target, None)


def _compare_ids(rows: Tensor, row_text: int, columns: Tensor, column_text: int) -> Tensor:
    """Return [1, 1, rows, columns], with 1 where a text of the label in `rows` is that of the label in `columns`."""
    high, low = (
        Compare("equal")(
            _select_column(rows, TEXT_ID_WIDTH * row_text + part).reshape(1, 1, -1, 1),
            _select_column(columns, TEXT_ID_WIDTH * column_text + part).reshape(1, 1, 1, -1),
        )
        for part in range(TEXT_ID_WIDTH)
    )
    return combine("multiply", high, low)


def _select_column(x: Tensor, index: int) -> Tensor:
    return Slice(1, index, index + 1)(x)


@register("in_batch_negatives")
class InBatchNegatives(SimilarityLoss):
    """The cross entropy of finding each first text's match among the batch's second texts, by `scale` * cosine.

    The inputs are two `1:1:W` embeddings, and the output is their cosine. The label, `1:1:4`, has two positive whole
    numbers for each text, which are equal for equal texts; a `sentences` section provides it. Every text that some
    pair of the batch matches with the first text shares the target, and a copy of the first text is no negative.
    """

    task_name = "retrieval"
    takes_text_ids = True

    scale: float = prop(20.0, above=0, max=1000, doc="Multiply the cosines by this inverse temperature.")

    @property
    def spans_samples(self) -> str:
        return "the search for negatives"

    def get_label_dims(self, output: Dims) -> Dims:
        return Dims(1, 1, 2 * TEXT_ID_WIDTH)

    def trace_loss(self, ctx: RunContext, u: Tensor, v: Tensor, cosine: Tensor) -> Tensor:
        count, width = u.shape[0], u.shape[3]
        ids = ctx.label((count, 1, 1, 2 * TEXT_ID_WIDTH)).reshape(count, -1)
        all_ids, candidates = ctx.gather_batch(ids), ctx.gather_batch(v.reshape(count, width))
        # A candidate matches if it is the second text of any pair that has the same first text.
        matches = BatchedMatMul()(_compare_ids(ids, 0, all_ids, 0), _compare_ids(all_ids, 1, all_ids, 1))
        matches = Compare("greater")(matches, Affine(0)(matches))
        target = combine("divide", matches, sum_to(matches, (1, 1, count, 1)))
        leading = _select_column(all_ids, 0).reshape(1, 1, 1, -1)
        is_absent = Compare("equal")(leading, Affine(0)(leading))
        is_excluded = Where()(matches, None, combine("add", _compare_ids(ids, 0, all_ids, 1), is_absent))
        cosines = BatchedMatMul(transpose_b=True)(
            u.reshape(1, 1, count, width), candidates.reshape(1, 1, -1, width)
        )
        logits = add(Affine(self.scale)(cosines), Affine(-_EXCLUSION)(is_excluded))
        return Loss("cross_softmax")(logits.reshape(count, 1, 1, -1), target.reshape(count, 1, 1, -1), None)
