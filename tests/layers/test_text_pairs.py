"""The layers of a bi-encoder."""

import numpy as np
import pytest

from nntrainer_cli import InputError, Model
from tests.layers.cases import section
from tests.support import compiled, write_ini

ENCODER = (
    section("tokens", "type=text_input")
    + section("words", "type=token_embedding vocabulary=9 unit=4")
    + section("pooled", "type=token_pooling")
)
SELECTORS = section("first", "type=select_text index=0") + section(
    "second", "type=select_text index=1 input_layers=pooled"
)


def test_duplicates_are_no_negatives(tmp_path):
    text = section("model", "batch_size=5 input_layers=u,v")
    text += "".join(section(name, "type=input input_shape=1:1:3") for name in "uv")
    model = Model.load(
        write_ini(tmp_path, text + section("loss", "type=in_batch_negatives scale=2 input_layers=u,v"))
    )
    texts = np.random.default_rng(0).normal(size=(9, 3)).astype("f")
    ids = np.array([[0, 1], [0, 2], [3, 2], [4, 0], [5, 6]])
    # For each first text, the pairs whose second text matches it, and those that are negatives.
    groups = [
        ([0, 1, 2], [4]),
        ([0, 1, 2], [4]),
        ([1, 2], [0, 3, 4]),
        ([3], [0, 1, 2, 4]),
        ([4], [0, 1, 2, 3]),
    ]
    unit = texts / np.linalg.norm(texts, axis=1, keepdims=True)
    logits = 2 * unit[ids[:, 0]] @ unit[ids[:, 1]].T
    losses = [
        np.log(np.exp(row[a + b]).sum()) - row[a].mean() for row, (a, b) in zip(logits, groups, strict=True)
    ]
    labels = np.stack(np.divmod(ids, 3), axis=-1).reshape(5, 4).astype("f") + 1
    assert model.evaluate([texts[ids[:, 0]], texts[ids[:, 1]]], labels).loss == pytest.approx(np.mean(losses))


def test_dropout_in_the_encoder_does_not_depend_on_micro_batches(tmp_path):
    text = (
        section("model", "batch_size=4 max_length=5")
        + section("optimizer", "type=sgd learning_rate=1")
        + ENCODER
    )
    text += section("drop", "type=dropout dropout_rate=0.3") + SELECTORS.replace("pooled", "drop")
    path = write_ini(tmp_path, text + section("loss", "type=cosine_loss input_layers=first,second"))
    token_ids = np.random.default_rng(0).integers(9, size=(4, 1, 2, 5))
    models = [Model.load(path, overrides={"model.micro_batch": size}) for size in (4, 1)]
    for model in models:
        model.train(token_ids, np.linspace(0, 1, 4).reshape(4, 1))
    np.testing.assert_allclose(*(model.get_weights()["words:weight.0"] for model in models), atol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENCODER + SELECTORS + section("out", "type=identity input_layers=pooled"), "through a select_text"),
        (section("pooled", "type=input input_shape=1:1:4") + SELECTORS, "needs a text_input"),
        (ENCODER.replace("text_input", "text_input\ninput_shape=1:1:5") + SELECTORS, "expected 1:2:T"),
        (ENCODER + SELECTORS + section("again", "type=select_text index=0"), "comes before a select_text"),
    ],
)
def test_invalid_graphs(text, message):
    with pytest.raises(InputError, match=message):
        compiled(section("model", "max_length=5") + text)
