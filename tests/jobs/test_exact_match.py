"""`eval --exact-match`, on a model that has memorized two answers."""

import json

import pytest

from nntrainer_cli import Model
from tests.interchange.huggingface.decoders.support import imported, tuning
from tests.support import at_minimum, nntrainer, write_ini

LEARNED = [{"prompt": "a", "completion": "on"}, {"prompt": "b", "completion": "off é"}]
#: The learned answer is longer than the first expected one, a prefix of the second, and unlike the third.
MISSED = [{"prompt": "b", "completion": answer} for answer in ("off", "off é!", "on")]


def write_records(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    imported(directory := tmp_path_factory.mktemp("exact_match"))
    write_records(directory / "chats.jsonl", LEARNED)
    Model.load(path := tuning(directory, max_length=48, save_path="tuned.safetensors")).train(
        LEARNED * 60, epochs=1
    )
    return path


def test_the_share_of_equal_answers_is_reported_on_request(model, tmp_path):
    arguments = "eval", model, "--data", write_records(tmp_path / "data.jsonl", (LEARNED + MISSED) * 5)
    plain = nntrainer(*arguments, "--json").json
    assert nntrainer(*arguments, "--json", "--exact-match").json == plain | {"exact_match": 0.4}
    assert "exact_match" not in plain
    assert "40.00%" in nntrainer(*arguments, "--exact-match", "--report", tmp_path / "report.html").out


def test_pairs_in_memory_are_scored_by_the_chosen_answer(model):
    pairs = [
        {"prompt": "a", "chosen": "on", "rejected": "off"},
        {"prompt": "a", "chosen": "off", "rejected": "on"},
    ]
    assert Model.load(model, {"model.objective": "dpo"}).evaluate(pairs, exact_match=True).exact_match == 0.5


def test_plain_text_and_other_models_are_rejected(model, tmp_path):
    data = write_records(tmp_path / "data.jsonl", [{"text": "so on"}])
    assert "the data is plain text" in nntrainer("eval", model, "--data", data, "--exact-match", status=2).err
    other = write_ini(tmp_path, "[Model]\nloss = mse\n[in]\ntype = input\ninput_shape = 1:1:1\n")
    assert "needs a language model" in nntrainer("eval", other, "--exact-match", status=2).err


@pytest.mark.slow
def test_it_fits_its_minimum_budget(model, tmp_path):
    data = write_records(tmp_path / "data.jsonl", LEARNED + MISSED)
    assert at_minimum("eval", model, "--data", data, "--exact-match", "--json").json["exact_match"] == 0.4
