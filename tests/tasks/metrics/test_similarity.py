"""Spearman's correlation and recall at k."""

import tracemalloc

import numpy as np
import pytest

from nntrainer_cli.tasks.metrics.metric import Batch, Totals
from nntrainer_cli.tasks.metrics.recall import Recall
from nntrainer_cli.tasks.metrics.spearman import Spearman
from tests.oracles import call_peer


def compute(metric, outputs, labels):
    """Return the result of `metric`, which must stay within its estimate."""
    tracemalloc.start()
    try:
        for start in range(0, len(outputs), 100):
            metric.update(Batch(outputs[start : start + 100], labels[start : start + 100]))
        result = metric.compute(Totals(0.0, len(outputs), {}))
        assert tracemalloc.get_traced_memory()[1] <= metric.estimate_memory()
    finally:
        tracemalloc.stop()
    return result


@pytest.mark.peers
@pytest.mark.parametrize(("count", "decimals"), [(2, 3), (50, 1), (300_000, 0), (300_000, 5)])
def test_spearman_equals_scipys(count, decimals):
    x, noise = np.random.default_rng(0).normal(size=(2, count))
    outputs, labels = x.round(decimals).astype("f"), (x + noise).round(min(decimals, 1)).astype("f")
    expected = call_peer("metrics:compute_spearman", outputs, labels)
    assert compute(Spearman(), outputs, labels)["spearman"] == pytest.approx(expected, abs=1e-12)


def test_spearman_with_ties_and_with_a_constant():
    outputs = np.array([-1, -0.0, 0, 2], "f")
    assert compute(Spearman(), outputs, np.array([1, 3, 2, 4], "f"))["spearman"] == pytest.approx(0.9**0.5)
    assert compute(Spearman(), outputs, np.ones(4, "f")) == {"spearman": None}


def test_recall_equals_a_direct_count():
    random = np.random.default_rng(0)
    texts, ids = random.normal(size=(400, 6)).astype("f"), random.integers(400, size=(700, 2))
    unit = texts / np.linalg.norm(texts, axis=1, keepdims=True)
    scores, ranks = unit @ unit.T, []
    for query, match in ids:
        wrong = list(set(ids[:, 1]) - set(ids[ids[:, 0] == query, 1]) - {query})
        ranks.append(1 + np.count_nonzero(scores[query, wrong] >= scores[query, match]))
    labels = np.stack(np.divmod(ids, 20), axis=-1).astype("f") + 1
    expected = {f"recall_at_{k}": np.mean(np.array(ranks) <= k) for k in (1, 5, 10)}
    assert compute(Recall(6), texts[ids], labels) == pytest.approx(
        expected | {"mrr": np.mean(1 / np.array(ranks))}
    )


def test_equal_embeddings_of_different_texts_rank_last():
    labels = np.arange(1, 81, dtype="f").reshape(20, 4)
    assert compute(Recall(1), np.ones((20, 2), "f"), labels)["mrr"] == pytest.approx(1 / 20)
