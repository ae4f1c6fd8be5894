"""From a batch of padded texts to a stream of their tokens, so that no work is spent on the padding."""

from dataclasses import dataclass

import numpy as np

from nntrainer_cli.ops.blocks import row_blocks
from nntrainer_cli.ops.kernel import Kernel
from nntrainer_cli.ops.tensor import INDEX, Array, Spec, Tensor

#: With token ids below the limit, a bigram's hash is exact in float32, in which exported graphs compute it.
BIGRAM_MODULUS, BIGRAM_FACTOR, BIGRAM_TOKEN_LIMIT = 4093, 2531, 1 << 22


def text_length(tokens: Array, padding: int) -> int:
    """A text ends with its last token that is not the padding. It has at least one."""
    real = np.flatnonzero(tokens != padding)
    return int(real[-1]) + 1 if real.size else 1


@dataclass(frozen=True)
class LayOut(Kernel):
    """texts [samples, T] -> (tokens, positions, reach, places, shares). The stream has samples * `length` rows.

    `tokens` [rows] has the texts one after the other, and then padding. `positions` [rows] is each one's place in
    its text, or -1. `reach` [2, rows] has the same, and how many tokens of its text follow. `places` [samples * T]
    is the row that each token went to, or -1, and `shares` [samples, T] is 1 / its text's length, or 0.
    Texts that do not fit are cut.
    """

    padding: int
    length: int
    #: Of `shares`.
    dtype: str = "float32"
    differentiable = False

    def outputs(self, texts: Tensor) -> list[Spec]:
        rows = texts.shape[0] * self.length
        shapes = (rows,), (rows,), (2, rows), (texts.size,)
        return [*(Spec(shape, INDEX) for shape in shapes), Spec(texts.shape, np.dtype(self.dtype))]

    def run(
        self, texts: Array, tokens: Array, positions: Array, reach: Array, places: Array, shares: Array
    ) -> None:
        tokens[:], positions[:], reach[1], places[:], shares[:], row = self.padding, -1, 0, -1, 0, 0
        for index, (text, own) in enumerate(zip(texts, places.reshape(texts.shape), strict=True)):
            count = min(text_length(text, self.padding), len(tokens) - row - (len(texts) - index - 1))
            span, steps = slice(row, row + count), np.arange(count, dtype=INDEX)
            tokens[span], positions[span], reach[1, span] = text[:count], steps, steps[::-1]
            own[:count], shares[index, :count], row = row + steps, 1 / count, span.stop
        reach[0] = positions


@dataclass(frozen=True)
class MarkSegments(Kernel):
    """(tokens, positions) of `LayOut` -> (tokens, segments).

    `segments` is 1 for each token after the first `separator` of its text, else 0. The id `escape` is a separator that
    belongs to the text itself: it starts no segment, and is replaced by `separator`.
    """

    separator: int
    escape: int
    #: The rows of the stream for each text.
    length: int
    differentiable = False

    def outputs(self, tokens: Tensor, positions: Tensor) -> list[Spec]:
        return [tokens.spec, tokens.spec]

    def run(self, tokens: Array, positions: Array, unescaped: Array, segments: Array) -> None:
        segment = 0
        for row, (token, position) in enumerate(zip(tokens, positions, strict=True)):
            segments[row] = segment = segment if position > 0 else 0
            unescaped[row] = self.separator if token == self.escape else token
            segment |= int(token == self.separator)


@dataclass(frozen=True)
class HashBigrams(Kernel):
    """(tokens [samples, T], positions) -> ((previous % BIGRAM_MODULUS) * BIGRAM_FACTOR + token) % `buckets`.

    `previous` is 0 at the start of a text, which is where `LayOut`'s `positions` are not positive or, without them,
    at the start of each row.
    """

    buckets: int
    differentiable = False

    def get_constants(self) -> dict[str, int]:
        return {"modulus": BIGRAM_MODULUS, "factor": BIGRAM_FACTOR, "buckets": self.buckets}

    def outputs(self, tokens: Tensor, positions: Tensor | None) -> list[Spec]:
        return [Spec(tokens.shape, INDEX)]

    def run(self, tokens: Array, positions: Array | None, hashes: Array) -> None:
        flat = hashes.reshape(-1)
        np.remainder(tokens.reshape(-1)[:-1], BIGRAM_MODULUS, out=flat[1:])
        if positions is None:
            hashes[:, 0] = 0
        else:
            for values, own_positions in row_blocks(flat[:, None], positions.reshape(-1, 1)):
                values[own_positions <= 0] = 0
        hashes *= BIGRAM_FACTOR
        hashes += tokens
        hashes %= self.buckets
