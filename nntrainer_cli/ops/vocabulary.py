"""The loss of a language model, which takes the token table one slice at a time, so that it need never be whole."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nntrainer_cli.ops.arithmetic import BatchedMatMul
from nntrainer_cli.ops.attention import apply_softcap
from nntrainer_cli.ops.bf16 import round_to_bf16
from nntrainer_cli.ops.embedding import TableKernel
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.loss import ScalarKernel
from nntrainer_cli.ops.packed import decode
from nntrainer_cli.ops.tensor import Array, Spec, Tensor

#: The NumPy bodies take about so many values of a slice, and so many tokens, at once.
_TILE, _TOKENS = 1 << 16, 64


@dataclass(frozen=True)
class _Scoring(TableKernel):
    """The logits of a slice are x [m, width] @ slice.T. Rows whose label is negative are skipped."""

    bf16: bool = field(default=False, kw_only=True)
    #: Whether x is rounded as by `DynamicInt8MatMul`.
    int8: bool = field(default=False, kw_only=True)
    #: If above 0, each logit z becomes softcap * tanh(z / softcap).
    softcap: float = field(default=0.0, kw_only=True)

    def in_bf16(self) -> Kernel:
        return replace(self, bf16=True)

    def in_dynamic_int8(self) -> Kernel:
        return replace(self, int8=True)

    def as_factor(self, x: Array) -> Array:
        """In place."""
        if self.int8 and self.encoding and self.encoding.has_rows_of_blocks:
            from nntrainer_cli.ops.dynamic_int8 import round_to_int8

            return round_to_int8(x, x)
        return round_to_bf16(x, x) if self.bf16 else x

    def scratch(self, x: Tensor, table: Tensor, *_: Tensor | None) -> list[Spec]:
        height, width = self.get_table_shape(table)
        rows, tokens = min(height, max(1, _TILE // width)), min(_TOKENS, x.shape[0])
        rounded = [x.like(rows, width)] if self.bf16 else []
        return [x.like(rows, width), x.like(tokens * rows), x.like(tokens, width), *rounded]

    def logits(
        self, x: Array, table: Array, labels: Array, *scratch: Array, softcap_derivatives: Array | None = None
    ) -> Iterator[tuple[int, Array, Array, Array, Array]]:
        """In blocks: the first of some rows of the slice and those rows; some tokens, their rows of x, their logits."""
        tile, work, gathered, *rounded = scratch
        height, width = self.get_table_shape(table)
        for start in range(0, height, len(tile)):
            rows = tile[: height - start] if self.encoding else table[start : start + len(tile)]
            if self.encoding:
                decode(self.encoding, table, start * width, rows)
            if self.bf16:
                rows = round_to_bf16(rows, rounded[0][: len(rows)])
            for at in range(0, len(x), _TOKENS):
                if (tokens := at + np.flatnonzero(labels[at : at + _TOKENS] >= 0)).size:
                    xs = self.as_factor(np.take(x, tokens, axis=0, out=gathered[: len(tokens)], mode="clip"))
                    out = work[: len(tokens) * len(rows)].reshape(len(tokens), -1)
                    np.matmul(xs, rows.T, out=out)
                    if self.softcap:
                        apply_softcap(out, self.softcap, softcap_derivatives)
                    yield start, rows, tokens, xs, out

    def hits(self, labels: Array, start: int, count: int) -> tuple[Array, Array]:
        """Which of the labels name one of these rows of the slice, and which row each names."""
        columns = labels - self.first - start
        found = np.flatnonzero((columns >= 0) & (columns < count))
        return found, columns[found]


class Score(_Scoring):
    """(x, slice, labels [m], before) -> after [m, 2], which carries a softmax from slice to slice.

    Column 0 is the logarithm of the sum of exp(logit) so far, and column 1 the label's logit, or 0 until it is met.
    `before` is None for the first slice. A skipped row is zeros. The logits never exist for all rows at once.
    """

    def outputs(self, x: Tensor, table: Tensor, labels: Tensor, before: Tensor | None) -> list[Spec]:
        return [x.like(x.shape[0], 2)]

    def flops(self, x: Tensor, table: Tensor, *_: Tensor | None) -> int:
        return 2 * x.size * self.get_table_shape(table)[0]

    def run(self, *arrays: Any) -> None:
        x, table, labels, before, after, *scratch = arrays
        after[...] = (-np.inf, 0) if before is None else before
        after[labels < 0] = 0
        for start, rows, tokens, _, logits in self.logits(x, table, labels, *scratch):
            found, columns = self.hits(labels[tokens], start, len(rows))
            after[tokens[found], 1] += logits[found, columns]
            peak = logits.max(axis=1)
            logits -= peak[:, None]
            own = peak + np.log(np.exp(logits, out=logits).sum(axis=1))
            after[tokens, 0] = np.logaddexp(after[tokens, 0], own)

    def gradient(self, call: Call, dafter: Tensor) -> Gradients:
        operands = (*call.inputs, call.outputs[0], dafter)
        gradient = ScoreGradient(self.first, self.encoding, softcap=self.softcap)
        dx, dbefore = gradient.emit(*operands)
        dtable = None if self.encoding else replace(gradient, of_slice=True)(*operands)
        return dx, dtable, None, dbefore


@dataclass(frozen=True)
class ScoreGradient(_Scoring):
    """(x, slice, labels, before, after, dafter) -> (dx, dbefore) or, if `of_slice`, (dslice, None).

    dlogits = dafter[0] * exp(logits - after[0]), plus dafter[1] at the label. dx = dlogits @ slice, dslice =
    dlogits.T @ x, and dbefore = (dafter[0] * exp(before[0] - after[0]), dafter[1]). Skipped rows give zeros.
    """

    of_slice: bool = False
    needs_exact_inputs = True

    def outputs(
        self, x: Tensor, table: Tensor, labels: Tensor, before: Tensor | None, *_: Tensor
    ) -> list[Spec | None]:
        return [table.spec, None] if self.of_slice else [x.spec, before.spec if before else None]

    def scratch(self, x: Tensor, table: Tensor, *_: Tensor | None) -> list[Spec]:
        """With a `softcap`, a last buffer like that of the logits holds its derivatives."""
        specs = super().scratch(x, table)
        return [*specs, specs[1]] if self.softcap else specs

    def flops(self, x: Tensor, table: Tensor, *_: Tensor | None) -> int:
        return 4 * x.size * self.get_table_shape(table)[0]

    def run(self, *arrays: Any) -> None:
        x, table, labels, before, after, dafter, result, dbefore, tile, *scratch = arrays
        result.fill(0)
        if dbefore is not None:
            dbefore[:, 0], dbefore[:, 1] = dafter[:, 0] * np.exp(before[:, 0] - after[:, 0]), dafter[:, 1]
            dbefore[labels < 0] = 0
        derivatives = scratch.pop() if self.softcap else None
        blocks = self.logits(x, table, labels, tile, *scratch, softcap_derivatives=derivatives)
        for start, rows, tokens, xs, logits in blocks:
            logits -= after[tokens, :1]
            dlogits = np.exp(logits, out=logits)
            dlogits *= dafter[tokens, :1]
            found, columns = self.hits(labels[tokens], start, len(rows))
            dlogits[found, columns] += dafter[tokens[found], 1]
            if derivatives is not None:
                dlogits *= derivatives[: dlogits.size].reshape(dlogits.shape)
            dlogits = self.as_factor(dlogits)
            if self.of_slice:
                result[start : start + len(rows)] += np.matmul(dlogits.T, xs, out=tile[: len(rows)])
            else:
                for token, term in zip(tokens, np.matmul(dlogits, rows, out=xs), strict=True):
                    result[token] += term


class ScoreWithDerivatives(_Scoring):
    """`Score` for a table that does not train, so that the gradient need not compute the logits again. A fusion.

    (x, slice, labels, before, derivatives before) -> (after, derivatives). The derivatives [m, 2, width] are the
    derivatives of the two columns of `after` by x: the mean of the table's rows so far, weighted by the softmax, and
    the label's row, each times the derivative of any `softcap`. With `bf16`, the factor that is rounded for
    the mean is the exponential of a logit less the row's peak.
    """

    in_place = ((1, 4),)

    def outputs(self, x: Tensor, *_: Tensor | None) -> list[Spec]:
        return [x.like(x.shape[0], 2), x.like(x.shape[0], 2, x.shape[1])]

    def flops(self, x: Tensor, table: Tensor, *_: Tensor | None) -> int:
        return 4 * x.size * self.get_table_shape(table)[0]

    def gradient(self, call: Call, dafter: Tensor, _: None) -> Gradients:
        """The derivatives cover all earlier slices, which therefore get no gradient of their own."""
        rows, width = call.inputs[0].shape
        dx = BatchedMatMul()(dafter.reshape(rows, 1, 1, 2), call.outputs[1].reshape(rows, 1, 2, width))
        return [dx.reshape(rows, width)]


@dataclass(frozen=True)
class TokenLoss(ScalarKernel):
    """The cross entropy from the last slice's `Score`: the float64 sum of column 0 less column 1."""

    batch_sums = (0,)

    def run(self, scores: Array, total: Array) -> None:
        total[0] = scores[:, 0].sum(dtype=np.float64) - scores[:, 1].sum(dtype=np.float64)

    def gradient(self, call: Call, dtotal: Tensor) -> Gradients:
        return [TokenLossGradient()(call.inputs[0], dtotal)]


@dataclass(frozen=True)
class TokenLossGradient(Kernel):
    """(scores, dtotal) -> (dtotal, -dtotal) in each row."""

    def run(self, scores: Array, dtotal: Array, dscores: Array) -> None:
        dscores[...] = dtotal[0], -dtotal[0]
