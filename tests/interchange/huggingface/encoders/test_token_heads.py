"""Imported taggers."""

import json

import pytest

from tests.interchange.huggingface.encoders import tiny
from tests.interchange.huggingface.encoders.support import reference
from tests.oracles import call_peer, download_or_skip
from tests.support import nntrainer

TEXTS = [
    "My name is Wolfgang and I live in Berlin",
    "Zoë O'Neil-Kowalczyk left the U.S. for São Paulo (Brazil) with\u00a0AT&T's Chinese-speaking team 😀.",
    "  nothing to see here ",
]


def import_tiny_tagger(directory, name):
    config = tiny.MODELS[name]["config.json"]
    changes = {
        "architectures": [config["architectures"][0].replace("Sequence", "Token")],
        "id2label": dict(enumerate(["O", "B-food", "I-food"])),
    }
    shapes = {key: shape for key, shape in reference(name)["shapes"].items() if "classifier" not in key}
    shapes |= {"classifier.weight": [3, 32], "classifier.bias": [3]}
    source = tiny.write_model(directory / "source", name, shapes, {"config.json": changes})
    nntrainer("import", source, "-o", directory / "base")
    return source, directory / "base/model.ini"


def assert_pipeline_entities(source, model, texts):
    predictions = nntrainer("infer", model, *(f"--text={text}" for text in texts), "--json").json[
        "predictions"
    ]
    actual = [
        [(e["start"], e["end"], e["type"], pytest.approx(e["score"], abs=1e-4)) for e in each["entities"]]
        for each in predictions
    ]
    assert any(actual) and actual == call_peer("tagging:find_entities", source, texts)


def test_an_imported_tagger_is_scored_and_gets_a_new_head(tmp_path):
    _, model = import_tiny_tagger(tmp_path, "bert")
    (data := tmp_path / "a.conll").write_text("the O\nfood B-food\n\na O\ncafe B-food\n")
    assert [
        each["samples"] for each in nntrainer("eval", model, "--data", data, "--json").json["classes"]
    ] == [2]
    data.write_text("the O\nfood B-a\n\na O\ncafe B-b\n")
    nntrainer("init", data, "--from", model, "-o", tmp_path / "new")
    nntrainer("train", tmp_path / "new/model.ini", "--steps", 1)
    assert json.loads(nntrainer("eval", tmp_path / "new/model.ini", "--json").out)["samples"] == 1


@pytest.mark.peers
@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert"])
def test_each_family_finds_the_pipelines_entities(name, tmp_path):
    assert_pipeline_entities(
        *import_tiny_tagger(tmp_path, name), ["The foods was very slowly good", "bad café"]
    )


@pytest.mark.peers
def test_a_published_tagger_finds_the_pipelines_entities(tmp_path):
    source = download_or_skip("dslim/bert-base-NER")
    nntrainer("import", source, "-o", tmp_path)
    assert_pipeline_entities(source, tmp_path / "model.ini", TEXTS)
