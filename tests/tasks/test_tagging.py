"""Token tagging, from `init` to `infer`."""

import csv
import json
import random
import re
import runpy
import shutil

import numpy as np
import pytest

from nntrainer_cli import Model
from nntrainer_cli.data.tags import TagSet
from nntrainer_cli.errors import InputError
from nntrainer_cli.tasks.metrics.entities import EntityScores
from nntrainer_cli.tasks.metrics.metric import Batch, Totals
from tests.oracles import call_peer, download_or_skip
from tests.pages import run_page
from tests.support import ROOT, at_minimum, nntrainer
from tests.training.distributed.test_mpi import mpiexec, needs_mpi

create_record = runpy.run_path(str(ROOT / "datasets/trips/make.py"))["create_record"]
SMALL = "--set", "model.epochs=8", "--set", "model.batch_size=8", "--set", "context.unit=16"


def join_records(records):
    text, spans = "", []
    for record in records:
        spans += [[len(text) + start, len(text) + end, name] for start, end, name in record["label"]]
        text += record["text"] + " "
    return {"text": text, "label": spans}


def create_documents(seed, count, sentence_count):
    draw = random.Random(seed)
    return [join_records(create_record(draw, 2) for _ in range(sentence_count)) for _ in range(count)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def get_spans(prediction):
    return [[entity["start"], entity["end"], entity["type"]] for entity in prediction["entities"]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Trained on texts of several windows."""
    directory = tmp_path_factory.mktemp("tagging")
    data = write_records(directory / "notes.jsonl", create_documents(0, 60, 5))
    assert (
        "3 types: city, day, person"
        in nntrainer("init", data, "-o", directory, *SMALL, "--set=model.max_length=32").out
    )
    nntrainer("train", directory / "model.ini", "--threads", 1)
    return directory / "model.ini"


def test_a_long_text_loses_no_entity(model, tmp_path):
    documents = create_documents(1, 3, 40)
    data = write_records(tmp_path / "long.jsonl", documents)
    predictions = nntrainer("infer", model, data, "--json").json["predictions"]
    assert [each["row"] for each in predictions] == [1, 2, 3]
    expected, actual = (
        {(index, *span) for index, spans in enumerate(texts) for span in spans}
        for texts in ([each["label"] for each in documents], map(get_spans, predictions))
    )
    scores = nntrainer("eval", model, "--data", data, "--json").json
    assert sum(each["samples"] for each in scores["classes"]) == len(expected)
    assert scores["recall"] == len(expected & actual) / len(expected) > 0.9
    assert scores["precision"] == len(expected & actual) / len(actual)
    for document, prediction in zip(documents, predictions, strict=True):
        assert all(document["text"][e["start"] : e["end"]] == e["text"] for e in prediction["entities"])
    assert (
        nntrainer("infer", model, data, "--json", "--set=model.batch_size=1").json["predictions"][0]["row"]
        == 1
    )


def test_every_input_gives_the_same_entities(model, tmp_path):
    text, spans = "  Book a hotel in Kalo for Rami Beda, please.", [[18, 22, "city"], [27, 36, "person"]]
    (tmp_path / "notes.txt").write_text(f"{text}\n")
    (tmp_path / "notes.csv").write_text(f'id,text\n7,"{text}"\n')
    files = (
        tmp_path / "notes.txt",
        tmp_path / "notes.csv",
        write_records(tmp_path / "a.jsonl", [{"text": text}]),
    )
    loaded = Model.load(model)
    for data in (*files, text, [text], {"text": text}, {"text": [text]}, [{"text": text, "id": 1}]):
        assert list(map(get_spans, loaded.predict(data))) == [spans], data
    (expected,) = loaded.predict(text)
    assert json.loads(nntrainer("infer", model, text, "--format", "jsonl").out)["entities"] == [
        entity | {"score": pytest.approx(entity["score"], abs=1e-5)} for entity in expected["entities"]
    ]
    assert "Kalo (city 18..22, " in nntrainer("infer", model, files[0]).out
    rows = list(csv.DictReader(nntrainer("infer", model, files[1]).out.splitlines()))
    assert [(row["row"], row["text"], row["start"]) for row in rows] == [
        ("2", "Kalo", "18"),
        ("2", "Rami Beda", "27"),
    ]


def test_tokenized_input_keeps_its_words(model, tmp_path):
    words = ["Rami", "Beda", "flies", "to", "Kalo", "on", "Monday."]
    (tmp_path / "words.conll").write_text("\n".join(words))
    (tmp_path / "words.txt").write_text("".join(f"{word} O\n" for word in words))
    records = write_records(tmp_path / "words.jsonl", [{"tokens": words}])
    for data in tmp_path / "words.conll", tmp_path / "words.txt", records, {"tokens": words}:
        (prediction,) = Model.load(model).predict(data)
        assert [entity["text"] for entity in prediction["entities"]] == ["Rami Beda", "Kalo", "Monday."]


def test_bad_input_to_infer(model, tmp_path):
    data = write_records(tmp_path / "a.jsonl", [{"tokens": ["Kalo"]}, {"tokens": ["a", 1]}, {"tokens": []}])
    assert "a.jsonl, line 2: the token 1" in nntrainer("infer", model, data, status=2).err
    assert nntrainer("infer", model, data, "--skip-bad-rows", "--json").json["samples"] == 2
    assert "no array" in nntrainer("infer", model, "a b", "--output", tmp_path / "a.npy", status=2).err
    assert "no ranking" in nntrainer("infer", model, "a b", "--top", 2, status=2).err
    with pytest.raises(InputError, match="needs texts"):
        Model.load(model).predict(np.ones((1, 32)))


def test_learning_from_rows_lowers_their_loss(model):
    loaded, row = Model.load(model), {"text": "The office is closed. " * 9, "label": [[4, 10, "city"]]}
    losses = [loaded.learn([row]) for _ in range(40)]
    assert losses[-1] < losses[20] < losses[0]
    with pytest.raises(InputError, match="rows with their own labels"):
        loaded.learn(["The office"], [["O", "B-city"]])


def test_a_resumed_run_equals_an_unbroken_one(model, tmp_path):
    shutil.copytree(
        model.parent, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors*")
    )
    nntrainer("train", tmp_path / "model.ini", "--threads", 1, "--steps", 41)
    nntrainer("train", tmp_path / "model.ini", "--threads", 1, "--resume")
    expected, actual = (Model.load(each / "model.ini").get_weights() for each in (model.parent, tmp_path))
    assert all(np.array_equal(expected[name], actual[name]) for name in expected)


def create_batch(actual, predicted, class_count, first_position=1):
    labels, outputs = np.zeros((2, 1, 1, first_position + len(actual), class_count), np.float32)
    positions = first_position + np.arange(len(actual))
    labels[0, 0, positions, actual] = outputs[0, 0, positions, predicted] = 1
    return Batch(outputs, labels)


def score_in_shards(classes, texts, window_length, shard_count):
    """`texts` has the actual and the predicted class ids of each text."""
    batches = [
        create_batch(*text[:, start : start + window_length], len(classes), 3 if start else 1)
        for text in texts
        for start in range(0, text.shape[1], window_length)
    ]
    first, *others = metrics = [EntityScores(TagSet(classes)) for _ in range(shard_count)]
    for index, batch in enumerate(batches):
        metrics[index * shard_count // len(batches)].update(batch)
    for other in others:
        first.merge(other)
    return first.compute(Totals(0, 0, {}))


def draw_texts(class_count):
    generator = np.random.default_rng(0)
    texts = [generator.integers(class_count, size=(2, generator.integers(1, 30))) for _ in range(40)]
    return [np.where(generator.random(text.shape[1]) < 0.7, text[0], text) for text in texts]


@pytest.mark.parametrize(("window_length", "shard_count"), [(3, 1), (30, 7), (2, 200)])
def test_windows_and_ranks_change_no_score(window_length, shard_count):
    classes, texts = ["O", "B-a", "I-a", "I-b"], draw_texts(4)
    assert score_in_shards(classes, texts, window_length, shard_count) == score_in_shards(
        classes, texts, 30, 1
    )


@pytest.mark.peers
@pytest.mark.parametrize("prefixes", ["I", "BI", "BIES"])
def test_the_scores_are_seqevals(prefixes):
    classes = ["O", *(f"{prefix}-{name}" for name in ("PER", "creative-work") for prefix in prefixes)]
    texts = draw_texts(len(classes))
    report = call_peer(
        "tagging:report_scores", *([np.take(classes, t[side]).tolist() for t in texts] for side in (0, 1))
    )
    scores = score_in_shards(classes, texts, 4, 3)
    actual = {each.name: [each.precision, each.recall, each.f1, each.samples] for each in scores["classes"]}
    actual["micro avg"] = [
        scores["precision"],
        scores["recall"],
        scores["f1"],
        sum(row[3] for row in actual.values()),
    ]
    assert actual == {name: pytest.approx(list(report[name].values())) for name in actual}
    assert scores["macro_f1"] == pytest.approx(report["macro avg"]["f1-score"])


@pytest.mark.slow
def test_the_longest_texts_fit_the_minimum_budget(model, tmp_path):
    """Each character is a word, and each word is an entity."""
    shutil.copytree(model.parent, tmp_path, dirs_exist_ok=True)
    path, options = tmp_path / "model.ini", ("--threads", 1, "--json", "--set=model.batch_size=64")
    loaded = Model.load(path)
    loaded.predict("a b")
    loaded.set_weights({"output:bias": 100 * np.eye(7)[1]}).save(tmp_path / "model.safetensors")
    record = {"text": "." * 10_000, "label": [[index, index + 1, "day"] for index in range(10_000)]}
    data = write_records(tmp_path / "notes.jsonl", [*create_documents(0, 20, 1), record])
    assert len(at_minimum("infer", path, data, *options).json["predictions"][-1]["entities"]) == 10_000
    write_records(data, [*create_documents(0, 20, 1), {"text": "." * 260_000, "label": []}])
    assert "line 21: has over 10000 entities" in at_minimum("infer", path, data, *options, status=2).err
    at_minimum("train", path, "--steps=1", *options)


@needs_mpi
@pytest.mark.slow
def test_two_ranks_score_as_one_process(model, tmp_path):
    """A text of the validation set is split between the ranks."""
    shutil.copytree(
        model.parent, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors*")
    )
    data = write_records(tmp_path / "valid.jsonl", create_documents(1, 3, 10))
    path = tmp_path / "model.ini"
    path.write_text(
        path.read_text().replace("valid_split = 0.15", f"[valid_set]\ntype = tags\npath = {data}")
    )
    result = mpiexec((2, "train", path, "--set=model.epochs=2", "--json")).json
    scores = nntrainer("eval", path, "--weights", tmp_path / "last.safetensors", "--json").json
    assert 0 < result["valid"]["f1"] == scores["f1"]


@pytest.mark.slow
def test_the_guide(tmp_path):
    for name in "sentence-transformers/all-MiniLM-L6-v2", "dslim/bert-base-NER":
        download_or_skip(name)
    _, _, _, scores, found, _, tuned, _, imported = run_page("guides/tagging.md", tmp_path)
    assert float(re.search(r"(?m)^F1 +([\d.]+)", scores)[1]) > 0.95
    assert re.search(r"Mira Toka \(person 4..13.* 3 May \(day", found)
    assert float(re.search(r"test .* f1 ([\d.]+)", tuned)[1]) > 0.7
    assert get_spans(json.loads(imported)) == [[0, 8, "PER"], [18, 24, "LOC"]]
