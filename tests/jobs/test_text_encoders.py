"""From a table of texts to predictions on sentences, on a tiny encoder and from scratch."""

import csv
import io
import json
from itertools import product

import numpy as np
import pytest
from safetensors.numpy import load_file

from nntrainer_cli import Model
from nntrainer_cli.config.ini import read_ini
from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.data.wordpiece import WordCounts, wordpiece_json
from tests.interchange.huggingface.encoders import tiny
from tests.interchange.huggingface.encoders.support import assert_outputs, checkpoint, imported, reference
from tests.support import at_minimum, needs_native, nntrainer, nntrainer_process

pytestmark = pytest.mark.filterwarnings("ignore:.*the end of this text is left out")
ROWS = [
    (f"{start} {thing} {verb} {how} {word} and {end}", "up" if word == "good" else "down")
    for start, thing, verb, how, end, word in product(
        ("the", "a"),
        ("food", "service", "cafe"),
        ("was", "is"),
        ("very", ""),
        ("slow", "not slow"),
        ("good", "bad"),
    )
]
FROZEN = "--set", "model.cache_features=true"
NEW = ["a cafe is good", "the service was very bad"]


def write_table(path, header=("review", "score"), rows=ROWS, **options):
    with path.open("w", newline="", **{"encoding": "utf-8"} | options) as file:
        csv.writer(file).writerows([header, *rows])
    return path


def started(directory, *options, table=None):
    table = table or write_table(directory / "t.csv")
    nntrainer("init", table, "--label", "score", "-o", directory / "out", *options)
    return directory / "out/model.ini"


def records(*arguments, **options):
    lines = nntrainer("infer", *arguments, "--format", "jsonl", **options).out.splitlines()
    return list(map(json.loads, lines))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return imported(tmp_path_factory.mktemp("encoder"), "bert, mean")


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    path = started(tmp_path_factory.mktemp("classifier"))
    nntrainer("train", path, "--set", "learningratescheduler.max_learning_rate=0.05", "--epochs", 10)
    return path


@pytest.mark.parametrize("name", ["bert", "roberta", "bert, mean"])
def test_sentences_give_what_transformers_does(name, tmp_path):
    """One of them is cut to the length of the sentence-transformer, and one is empty."""
    texts = tiny.texts(name)
    found = records(imported(tmp_path, name), *(f"--text={text}" for text in texts))
    assert_outputs([each["outputs"] for each in found], reference(name)["outputs"])
    assert [each["text"] for each in found] == texts


def test_every_way_to_give_texts(classifier, tmp_path):
    expected = records(classifier, *NEW)
    assert [each["class"] for each in expected] == ["up", "down"]
    assert nntrainer("infer", classifier, NEW[0]).out.startswith(f"{NEW[0]}: up 0.")
    (tmp_path / "a.txt").write_bytes(f"\ufeff{NEW[0]}  \r\n\r\n{NEW[1]}\r\n\r\n".encode())
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"Review": text}) + "\n" for text in NEW))
    table = write_table(tmp_path / "a.csv", ("id", "body"), enumerate(NEW))
    model, rows = (
        Model.load(classifier).load_weights(classifier.with_suffix(".safetensors")),
        [{"review": text} for text in NEW],
    )
    for found in (
        records(classifier, tmp_path / "a.txt"),
        records(classifier, tmp_path / "a.jsonl"),
        records(classifier, table, "--text-column", "body"),
        model.predict(NEW[0]) + model.predict(NEW[1]),
        *map(model.predict, (NEW, np.array(NEW), rows, {"review": NEW})),
    ):
        np.testing.assert_allclose([x["outputs"] for x in found], [x["outputs"] for x in expected], atol=1e-6)
    assert [each["row"] for each in records(classifier, tmp_path / "a.txt")] == [1, 3]
    assert model.learn(NEW, ["down", "up"]) > 1


@pytest.mark.slow
def test_standard_input(classifier):
    lines = nntrainer_process("infer", classifier, "-", input="\n".join(NEW)).out.splitlines()
    assert [line.split()[:4] for line in lines] == [["-,", "row", "1:", "up"], ["-,", "row", "2:", "down"]]
    piped = nntrainer_process(
        "infer", classifier, "-", "--text-column", "x", input="\n".join(["x", *NEW])
    ).out
    assert [row["class"] for row in csv.DictReader(io.StringIO(piped))] == ["up", "down"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"id,review,score\n1,good,up\n", "looks like a table's header"),
        ("a.txt", "café good\n".encode("cp1252"), "row 1: is not UTF-8"),
        ("a.txt", "good food\n".encode("utf-16-le"), "is not UTF-8"),
        ("a.txt", b"\n\n", "has no rows"),
        ("a.txt", b"good " * 30_000, "is past the limit of 10"),
        ("a.csv", b"body\ngood\n", "--text-column names the column"),
        ("my reviews.csv", None, "no such file or directory; if it is a text, put --text before it"),
        ("tasty", None, "put --text before it"),
    ],
    ids=range(8),
)
def test_rejections_of_input(classifier, name, content, message, tmp_path):
    if content:
        (tmp_path / name).write_bytes(content)
    assert message in nntrainer("infer", classifier, tmp_path / name, status=2).err


def test_a_long_text_is_cut_with_a_warning(encoder):
    outcome = nntrainer("infer", encoder, "good " * 10, "good " * 11, "good " * 5000, "--format", "jsonl")
    assert outcome.err.count("over 12 tokens") == 1 and "row 2" in outcome.err
    first, *others = (json.loads(line)["outputs"] for line in outcome.out.splitlines())
    np.testing.assert_allclose(others, [first] * 2, atol=1e-6)


def test_another_tokenizer_is_rejected(classifier, encoder):
    outcome = nntrainer("infer", classifier, *NEW, "--set", f"model.tokenizer={encoder.parent}", status=2)
    assert "is not the tokenizer of" in outcome.err


def test_adapters_train_by_default(encoder, tmp_path):
    path = started(tmp_path, "--from", encoder)
    nntrainer("train", path, "--epochs", 1)
    assert load_file(path.with_suffix(".safetensors"))["encoder.layer.1.attention.self.query:loraB"].any()


def test_from_scratch_word_order_counts_and_an_unknown_word_does_not(tmp_path):
    names = "ann", "bob", "cy", "dee", "eve", "flo"
    rows = [
        (f"{first} said that {a} beats {b} every day, to {second}", a)
        for first, second in product(names, names)
        for a, b in (("red", "blue"), ("blue", "red"))
    ]
    path = started(tmp_path, table=write_table(tmp_path / "t.csv", rows=rows))
    assert nntrainer("train", path, "--json").json["best_valid"]["accuracy"] == 1
    first, second = records(path, "zed said that red beats blue", "xylo said that red beats blue")
    assert first["class"] == "red" and first | {"text": "", "row": 0} == second | {"text": "", "row": 0}


def test_a_word_is_cut_after_its_stem(tmp_path):
    counts = WordCounts()
    counts.add("Loved it, 这个 おいしい")
    tokens = counts.select_stems(1000)
    (tmp_path / "tokenizer.json").write_bytes(wordpiece_json(tokens, splits_unspaced=True, splits_stems=True))
    token_ids = Tokenizer(tmp_path, 1000).encode("Lovely, loved 个 おいしいい tide", False)
    assert " ".join(tokens[n] for n in token_ids) == "love [UNK] , love d 个 お ##い ##し ##い ##い [UNK]"


def test_a_head_on_cached_features(encoder, tmp_path):
    path = started(tmp_path, "--from", checkpoint(tmp_path, "bert, mean"), *FROZEN)
    cached = nntrainer("train", path, "--epochs", 2, "--json").json
    assert load_file(path.with_suffix(".safetensors")).keys() == {
        "scaled:gamma",
        "output:weight",
        "output:bias",
    }
    plain = nntrainer("train", path, "--epochs", 2, "--json", "--set", "model.cache_features=false").json
    assert cached["train"]["loss"] == pytest.approx(plain["train"]["loss"], rel=1e-5)
    nntrainer("infer", path, *NEW, "--embeddings", "-o", tmp_path / "e.npy")
    expected = [each["outputs"] for each in records(encoder, *NEW)]
    np.testing.assert_allclose(np.load(tmp_path / "e.npy") / 32**0.5, expected, atol=1e-6)
    with (tmp_path / "out/pretrained/model.safetensors").open("ab") as file:
        file.write(b"\0")
    assert "not the file that training started from" in nntrainer("infer", path, *NEW, status=2).err


@pytest.mark.parametrize(
    ("key", "trained"), [("model.lora_rank=2", "query:loraB"), ("pretrained.unfreeze=*.1.*", "query:weight")]
)
def test_one_key_tunes_the_encoder(encoder, key, trained, tmp_path):
    """Given to `train`, the key meets `cache_features`, which must then not store packed tokens."""
    path = started(tmp_path, "--from", encoder, *FROZEN)
    options = "train", path, "--epochs", 1, "--set", key, "--json"
    late = nntrainer(*options)
    assert "no effect while layers before the token_pooling train" in late.err
    assert late.json["train"] == nntrainer(*options, "--set", "model.cache_features=false").json["train"]
    saved = load_file(path.with_suffix(".safetensors"))
    assert saved[f"encoder.layer.1.attention.self.{trained}"].any() and saved["output:weight"].any()
    assert not any(name.startswith("embeddings") for name in saved)

    sections = read_ini(started(tmp_path, "--from", encoder, "--set", key, "--force"))
    assert "cache_features" not in sections["model"]
    assert float(sections["learningratescheduler"].text("max_learning_rate")) <= 0.002


@needs_native
@pytest.mark.slow
def test_resuming_and_exporting_an_adapter(encoder, tmp_path):
    from tests.interchange.support import runtime_of

    path = started(tmp_path, "--from", encoder, "--set", "model.lora_rank=2")
    whole = nntrainer("train", path, "--epochs", 2, "--json").json
    nntrainer("train", path, "--epochs", 2, "--steps", 4)
    assert nntrainer("train", path, "--epochs", 2, "--resume", "--json").json["valid"] == whole["valid"]
    nntrainer("export", path, "-o", tmp_path / "a.onnx")
    model = Model.load(path).load_weights(path.with_suffix(".safetensors"))
    tokens = model.preprocess(NEW)
    np.testing.assert_allclose(
        runtime_of(tmp_path / "a.onnx")(tokens.astype("f"))[0], model.infer(tokens), atol=1e-5
    )


@needs_native
@pytest.mark.slow
def test_the_stated_minimum_holds(encoder, tmp_path):
    table = write_table(tmp_path / "t.csv", rows=[*ROWS, ("\U0001f600, " * 30_000, "up")])
    path = started(tmp_path, "--from", encoder, "--set", "model.lora_rank=2", table=table)
    tight = at_minimum("train", path, "--epochs", 1, "--json").json
    assert tight["train"] == nntrainer("train", path, "--epochs", 1, "--json").json["train"]
    at_minimum("infer", path, table, *NEW)


@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.slow
def test_a_title_a_body_and_a_number(encoder, pretrained, tmp_path):
    rows = [(text, f"title of review {n}", 100 + n % 7, n % 7 * 1.5) for n, (text, _) in enumerate(ROWS)]
    table = write_table(tmp_path / "t.csv", ("body", "title", "price", "score"), rows)
    options = ("--from", encoder, "--set", "train_set.features=price") * pretrained
    path = started(tmp_path, *options, table=table)
    keys = read_ini(path)["train_set"]
    assert (keys.text("text"), keys.text("features")) == ("title, body", "price")
    outcome = nntrainer(
        "train", path, "--json", "--epochs", 8, "--set", "learningratescheduler.max_learning_rate=0.02"
    )
    assert outcome.json["best_valid"]["loss"] < 0.4 and "statistics" not in outcome.err
    assert "counts as missing" in nntrainer("infer", path, NEW[0]).err


def test_a_failed_init_leaves_nothing(tmp_path):
    table, source = write_table(tmp_path / "t.csv"), checkpoint(tmp_path, "vit")
    outcome = nntrainer("init", table, "--label", "score", "--from", source, "-o", tmp_path / "out", status=2)
    assert "expected an encoder of texts" in outcome.err and not (tmp_path / "out").exists()


def test_a_vocabulary_spells_its_own_texts(tmp_path):
    counts, texts = (
        WordCounts(),
        ["Crème brûlée, très bon!", "这个很好吃", "यह खाना अच्छा है", "it's 100% «fine»"],
    )
    for text in texts:
        counts.add(text)
    tokens = counts.vocabulary(1000)
    (tmp_path / "tokenizer.json").write_bytes(wordpiece_json(tokens, strip_accents=False))
    spelt = [[tokens[n] for n in Tokenizer(tmp_path, 1000).encode(text, False)] for text in (*texts, "Bons")]
    assert spelt[:2] == [["crème", "brûlée", ",", "très", "bon", "!"], list(texts[1])]
    assert spelt[2:] == [texts[2].split(), ["it", "'", "s", "100", "%", "«", "fine", "»"], ["bon", "##s"]]
    assert len(counts.vocabulary(8)) == 7 < len(tokens)
