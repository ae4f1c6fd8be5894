"""Imported classifiers and rerankers on text pairs."""

import csv
import re
import shutil

import numpy as np
import pytest

from nntrainer_cli import InputError, Model
from tests.interchange.huggingface.encoders.support import checkpoint, imported
from tests.oracles import call_peer, download_or_skip, import_oracle
from tests.support import ROOT, nntrainer

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PAIRS = [
    ("the food", "was very good"),
    ("was very good", "the food"),
    ("the [SEP] food", "is [SEP] bad"),
    ("", "slow"),
    ("bad", ""),
    ("the food was good " * 200, "and slow"),
    ("a cafe", "the service is not bad " * 200),
    ("the food was good " * 80, "the service is not bad " * 70),
]


def write_pairs(path, pairs):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("query", "passage"), *pairs])
    return path


def run_onnx(model, token_ids):
    onnxruntime = import_oracle("onnxruntime")
    nntrainer("export", model, "-o", path := model.with_suffix(".onnx"))
    session = onnxruntime.InferenceSession(path)
    (only,) = session.get_inputs()
    return session.run(None, {only.name: token_ids.reshape(-1, *only.shape[1:]).astype(np.float32)})[0]


@pytest.mark.peers
@pytest.mark.parametrize(
    "name", ["bert", "roberta", "distilbert", pytest.param(RERANKER, marks=pytest.mark.slow)]
)
def test_scores_match_transformers(name, tmp_path):
    source = download_or_skip(name) if name == RERANKER else checkpoint(tmp_path, name)
    nntrainer("import", source, "-o", tmp_path / "base")
    path, length = tmp_path / "base/model.ini", 64 if name == RERANKER else 24
    path.write_text(re.sub(r"(?m)^max_length = \d+", f"max_length = {length}", path.read_text()))
    # Beyond 16 characters for each token, the two texts count as equally long.
    pairs = [(first[: 16 * length], second[: 15 * length]) for first, second in PAIRS]
    expected = call_peer("configs:score_pairs", source, pairs, length)
    table = write_pairs(tmp_path / "pairs.csv", pairs)
    nntrainer("infer", path, table, "--text-column", "query,passage", "-o", tmp_path / "y.npy")
    model = Model.load(path)
    with pytest.warns(UserWarning, match="left out"):
        records, token_ids = model.predict(pairs), model.preprocess(pairs)
    for actual in (
        np.load(tmp_path / "y.npy"),
        [each["outputs"] for each in records],
        run_onnx(path, token_ids),
    ):
        np.testing.assert_allclose(np.reshape(actual, expected.shape), expected, atol=1e-4)


def test_a_separator_within_a_single_text_starts_no_segment(tmp_path):
    model = Model.load(imported(tmp_path, "bert"))
    single, pair = (
        model.predict([each])[0]["outputs"] for each in ("the food [SEP] is bad", ("the food", "is bad"))
    )
    model.set_weights({"embeddings.token_type_embeddings:weight.0": get_first_segment_twice(model)})
    assert model.predict([("the food", "is bad")])[0]["outputs"] == single != pair


def get_first_segment_twice(model):
    return model.get_weights()["embeddings.token_type_embeddings:weight.0"][[0, 0]]


def test_the_pair_option_equals_a_table(tmp_path):
    model, table = imported(tmp_path, "bert"), write_pairs(tmp_path / "pairs.csv", PAIRS[:2])
    by_table = nntrainer("infer", model, table, "--text-column", "query,passage", "--json").json[
        "predictions"
    ]
    by_option = nntrainer("infer", model, "--pair", *PAIRS[0], "--pair", *PAIRS[1], "--json").json[
        "predictions"
    ]
    assert [each["outputs"] for each in by_option] == [each["outputs"] for each in by_table]
    assert by_option[0]["text"] == "the food | was very good"
    assert by_option[0]["outputs"] != by_option[1]["outputs"]


def test_an_import_without_segment_embeddings_rejects_a_pair(tmp_path):
    shutil.copytree(ROOT / "tests/released/8f580e7/text_encoder/model/pretrained", tmp_path / "base")
    model, config = tmp_path / "base/model.ini", tmp_path / "base/config.json"
    config.write_text(config.read_text().replace("BertModel", "BertForSequenceClassification"))
    assert "import it again" in nntrainer("infer", model, "--pair", *PAIRS[0], status=2).err


def test_invalid_pairs(tmp_path):
    classifier = imported(tmp_path / "a", "bert")
    (tmp_path / "three.csv").write_text("a,b,c\nthe,food,is\n")
    outcome = nntrainer("infer", classifier, tmp_path / "three.csv", "--text-column", "a,b,c", status=2)
    assert "needs two text columns, not: a, b, c" in outcome.err
    with pytest.raises(InputError, match=r"pair 1 .* expected two strings"):
        Model.load(classifier).predict([PAIRS[0], ("the food", None)])
    embedder = imported(tmp_path / "b", "bert, mean")
    assert "reads single texts" in nntrainer("infer", embedder, "--pair", *PAIRS[0], status=2).err
