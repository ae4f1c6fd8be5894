"""The kernels of language models, in C against NumPy."""

import numpy as np
import pytest

from nntrainer_cli.ops.causal_attention import (
    CachedAttention,
    CausalAttention,
    CausalAttentionGradient,
    KvCacheUpdate,
)
from nntrainer_cli.ops.embedding import Lookup, LookupGradient
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.linear import PackedMatMul
from nntrainer_cli.ops.packed import Expand
from nntrainer_cli.ops.rotary import RotaryEmbedding
from nntrainer_cli.ops.text_layout import HashBigrams, LayOut, MarkSegments
from nntrainer_cli.ops.vocabulary import (
    Score,
    ScoreGradient,
    ScoreWithDerivatives,
    TokenLoss,
    TokenLossGradient,
)
from nntrainer_cli.quantization.types import ENCODED_TYPES
from tests.engines.native.harness import NUMPY, check, normal, run


def stream(*lengths, fillers=0):
    return np.concatenate([*map(np.arange, lengths), np.full(fillers, -1)]).astype(np.int32)


def matrix(storage, height, width):
    """The encoding, or None for floats, and what a kernel is given."""
    values = normal(height, width, seed=7) / np.float32(np.sqrt(width))
    if storage == "FP32":
        return None, values
    encoding = Encoding(storage, values.shape)
    scales, codes = encoding.encode(lambda: [values.reshape(-1)], "")
    return encoding, np.concatenate([scales.view(np.uint8), *codes])


@pytest.mark.parametrize("storage", ENCODED_TYPES)
@pytest.mark.parametrize("shape", [(70, 512), (9, 96), (21, 50)])
def test_every_storage_type_is_read_alike(storage, shape):
    encoding, packed = matrix(storage, *shape)
    check(Expand(encoding), packed, tolerance=1e-6)
    for rows in (1, 7):
        check(PackedMatMul(encoding, True, True), normal(rows, shape[1]), packed, normal(shape[0]))
    check(PackedMatMul(encoding), normal(7, shape[0]), packed, None)


@pytest.mark.parametrize(
    ("kernel", "table_count"),
    [
        (RotaryEmbedding(8, 8, 1e4, 5), 0),
        (RotaryEmbedding(160, 160, 1e6, 5, inverse=True), 0),
        (RotaryEmbedding(32, 12, 5e5, 5, amplitude=1.2, growth=0.3, growth_span=4), 1),
        (RotaryEmbedding(160, 140, 1e4, 10, short_length=8), 2),
    ],
    ids=str,
)
def test_rotation(kernel, table_count):
    frequencies = normal(table_count * kernel.rotary_width // 2, seed=1) if table_count else None
    packed, lengths = stream(7, 8, 45, 7, fillers=3), np.arange(70, dtype=np.int32) % 12
    for positions, own_lengths in ((None, None), (packed, None), (packed, lengths)):
        check(kernel, normal(70, 3 * kernel.depth), positions, frequencies, own_lengths)


@pytest.mark.parametrize(("heads", "key_heads", "depth"), [(1, 1, 5), (6, 2, 64), (2, 1, 80)])
@pytest.mark.parametrize("window", [0, 9])
@pytest.mark.parametrize(
    "positions", [None, stream(70, 1, 26, fillers=50), stream(1)], ids=["even", "packed", "one"]
)
def test_attention(heads, key_heads, depth, window, positions):
    rows, settings = 97 if positions is None else len(positions), (heads, key_heads, depth**-0.5, window, 20)
    dy, q = (normal(rows, heads * depth, seed=seed) for seed in (0, 1))
    k, v = (normal(rows, key_heads * depth, seed=seed) for seed in (2, 3))
    check(CausalAttention(*settings), q, k, v, positions)
    if rows > 1:  # else the gradient of the scores is all rounding
        check(CausalAttentionGradient(*settings), dy, q, k, v, positions)


def test_attention_with_a_soft_cap():
    positions, settings = stream(70, 26, fillers=3), {"window": 40, "softcap": 1.5}
    dy, q = (normal(99, 80, seed=seed) for seed in (0, 1))
    k, v = (normal(99, 40, seed=seed) for seed in (2, 3))
    check(CausalAttention(4, 2, 0.3, **settings), q, k, v, positions)
    check(CausalAttentionGradient(4, 2, 0.3, **settings), dy, q, k, v, positions)


@pytest.mark.parametrize("window", [0, 9])
@pytest.mark.parametrize(
    ("spans", "fillers"),
    [({0: (0, 1)}, 0), ({1: (89, 90)}, 0), ({0: (20, 80)}, 4), ({2: (7, 8), 0: (0, 70), 1: (30, 32)}, 3)],
)
def test_each_slot_of_a_cache_gives_what_the_whole_sample_does(window, spans, fillers):
    """`spans` has the range of new positions of each slot."""
    q, k, v = normal(3, 90, 128), normal(3, 90, 64, seed=1), normal(3, 90, 64, seed=2)
    attention = CausalAttention(4, 2, 0.2, window, 90)
    whole = np.stack([run(NUMPY, attention, *inputs, None)[0] for inputs in zip(q, k, v, strict=True)])
    rows = [(slot, position) for slot, span in spans.items() for position in range(*span)]
    slots, positions = np.array(rows + [(-1, -1)] * fillers, np.int32).T.copy()
    keys, values = np.full((2, 3, 100, 64), np.nan, np.float32)
    for slot, (start, _) in spans.items():
        keys[slot, :start], values[slot, :start] = k[slot, :start], v[slot, :start]
    new_rows = positions, slots, k[slots, positions], v[slots, positions]
    check(KvCacheUpdate(), *new_rows, np.nan_to_num(keys), np.nan_to_num(values), tolerance=0)
    keys, values = run(NUMPY, KvCacheUpdate(), *new_rows, keys, values)
    cached, inputs = CachedAttention(4, 2, 0.2, window), (q[slots, positions], keys, values, positions, slots)
    check(cached, *inputs)
    expected = whole[slots, positions] * (positions >= 0)[:, None]
    np.testing.assert_allclose(run(NUMPY, cached, *inputs)[0], expected, atol=1e-5)


@pytest.mark.parametrize("storage", ["FP32", "BF16", "Q8_0"])
def test_lookup(storage):
    encoding, table = matrix(storage, 30, 40)
    indices = np.array([-1, 9, 10, 39, 40, 12, 12], np.int32)
    for others in (None, normal(7, 40)):
        check(Lookup(10, encoding), indices, table, others, tolerance=0)
    check(LookupGradient(10, 30), indices, normal(7, 40))


@pytest.mark.parametrize(("storage", "softcap"), [("FP32", 0), ("BF16", 0), ("Q4_K", 0), ("FP32", 1.5)])
@pytest.mark.parametrize(("rows", "height", "width"), [(1, 3, 5), (340, 290, 64)])
@pytest.mark.parametrize("is_first", [True, False])
def test_scores(storage, softcap, rows, height, width, is_first):
    encoding, table = matrix(storage, height, width)
    labels = np.random.default_rng(0).integers(-height // 4, 2 * height, rows).astype(np.int32)
    inputs = normal(rows, width), table, labels, None if is_first else normal(rows, 2) + 3
    check(Score(2, encoding, softcap=softcap), *inputs)
    [after] = run(NUMPY, Score(2, encoding, softcap=softcap), *inputs)
    for of_slice in (False,) if encoding else (False, True):
        check(ScoreGradient(2, encoding, of_slice, softcap=softcap), *inputs, after, normal(rows, 2, seed=1))
    earlier = None if is_first else normal(rows, 2, width, seed=2) * (labels >= 0)[:, None, None]
    derivatives = np.zeros((rows, 2, width))
    for column, dafter in enumerate(np.eye(2, dtype=np.float32)):
        derivatives[:, column], dbefore = run(
            NUMPY, ScoreGradient(2, encoding, softcap=softcap), *inputs, after, np.tile(dafter, (rows, 1))
        )
        if earlier is not None:
            earlier[(labels >= 2) & (labels < 2 + height), 1] = 0  # a label lies in one slice only
            derivatives[:, column] += dbefore[:, column, None] * earlier[:, column]
    check(ScoreWithDerivatives(2, encoding, softcap=softcap), *inputs, earlier, expected=[after, derivatives])
    check(TokenLoss(), after)
    check(TokenLossGradient(), after, np.array([0.25]))


@pytest.mark.parametrize("length", [70, 26, 3])
def test_padded_texts_become_a_stream_in_which_a_token_sees_its_whole_text(length):
    texts = np.full((5, 70), 4, np.int32)
    for text, count in zip(texts, (3, 0, 70, 1, 52), strict=True):
        text[:count] = np.arange(count) + 2
    texts[0, 2] = 9
    check(LayOut(4, length), texts)
    tokens, _, reach, places, _ = run(NUMPY, LayOut(4, length), texts)
    assert (tokens[places[places >= 0]] == texts.flat[places >= 0]).all()
    assert (places >= 0).sum() == min(127, 5 * length)
    dy, q, k, v = (normal(5 * length, 24, seed=seed) for seed in range(4))
    check(CausalAttention(2, 2, 0.3, steps=length, both_ways=True), q, k, v, reach)
    check(CausalAttentionGradient(2, 2, 0.3, steps=length, both_ways=True), dy, q, k, v, reach)


def test_the_second_segment_starts_after_the_first_separator_of_each_text():
    tokens = np.array([1, 9, 5, 3, 6, 3, 7, 3, 1, 5, 3, 0], np.int32)
    positions = np.array([0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, -1], np.int32)
    kernel = MarkSegments(3, 9, 6)
    check(kernel, tokens, positions)
    unescaped, segments = run(NUMPY, kernel, tokens, positions)
    assert unescaped.tolist() == [1, 3, *tokens[2:]]
    assert segments.tolist() == [0, 0, 0, 0, 1, 1, 1, 1, 0, 0, 0, 0]


def test_a_bigram_never_spans_two_texts():
    texts = np.array([[7, 5000, 9, 0], [3, 7, 5000, 0], [5000, 0, 0, 0]], np.int32)
    kernel = HashBigrams(1000)
    tokens, positions, _, places, _ = run(NUMPY, LayOut(0, 3), texts)
    check(kernel, texts, None)
    check(kernel, tokens.reshape(3, 3), positions)
    [by_row], [packed] = run(NUMPY, kernel, texts, None), run(NUMPY, kernel, tokens.reshape(3, 3), positions)
    assert (packed.flat[places[places >= 0]] == by_row[texts > 0]).all()
    assert by_row[0, 1] == by_row[1, 2] == (7 * 2531 + 5000) % 1000 and by_row[2, 0] == 0
