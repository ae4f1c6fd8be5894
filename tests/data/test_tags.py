"""Tagged texts: their formats, their tag schemes, and how their labels align with tokens and windows."""

import json
import re
from contextlib import closing

import numpy as np
import pytest

from nntrainer_cli.data.tags import TagSet
from nntrainer_cli.data.wordpiece import SPECIAL_TOKENS, wordpiece_json
from nntrainer_cli.errors import InputError, NNTrainerWarning
from tests.support import compiled, write_ini

TOKENS = [*SPECIAL_TOKENS, "Ada", "Love", "##lace", "met", "Bob", "in", "U", "S", ".", "#", "10", "##mg"]
CLASSES = ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]
MODEL = """
[Model]
tokenizer = .
max_length = {length}
loss = cross_token
[train_set]
type = tags
path = {name}
{keys}
[test_set]
type = tags
path = {name}
[tokens]
type = text_input
[words]
type = token_embedding
vocabulary = 20
unit = 4
[padded]
type = token_pooling
pooling = none
[output]
type = fully_connected
unit = {class_count}
"""
WORDS = ["Ada", "Lovelace", "Bob", "met", "in", "U.S."]
IOB2 = ["B-PER", "I-PER", "B-PER", "O", "O", "B-LOC"]
TEXT, SPANS = " ".join(WORDS), [(0, 12, "PER"), (13, 16, "PER"), (24, 28, "LOC")]
TRAINED = "[CLS] Ada/B-PER Love/I-PER ##lace Bob/B-PER met/O in/O U/B-LOC ./I-LOC S/I-LOC ./I-LOC [SEP]"


def open_sets(directory, content, name="data.conll", keys="", classes=CLASSES, length=16):
    (directory / "tokenizer.json").write_bytes(wordpiece_json(TOKENS, lowercase=False))
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    text = MODEL.format(name=name, keys=keys, length=length, class_count=len(classes))
    return closing(compiled(write_ini(directory, text)).data.open(0))


def describe_samples(data, split_name="train"):
    """Return each sample's tokens, with `/tag` after those that have a label."""
    dataset, classes = data.sets[split_name], data.preprocessing.get_head()["classes"]
    ids = np.empty((dataset.samples, *dataset.inputs[0].dims), np.int32)
    labels = np.empty((dataset.samples, *dataset.labels[0].dims), np.float32)
    dataset.read(np.arange(dataset.samples), [ids], [labels])
    return [
        " ".join(
            TOKENS[token] + f"/{classes[row.argmax()]}" * bool(row.any())
            for token, row in zip(tokens, rows, strict=True)
            if token
        )
        for tokens, rows in zip(ids[:, 0, 0], labels[:, 0], strict=True)
    ]


def format_columns(template, tags=IOB2):
    rows = enumerate(zip(WORDS, tags, strict=True), 1)
    return "".join(template.format(word=word, tag=tag, number=number) for number, (word, tag) in rows)


def format_records(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def create_span_objects(start, end, label):
    return [dict(zip((start, end, label), span, strict=True)) for span in SPANS]


COLUMN_FILES = {
    "tabs": format_columns("{word}\t{tag}\n") + "\t\n",
    "CoNLL-2003": "-DOCSTART- -X- -X- O\n\n" + format_columns("{word} NNP I-NP {tag}\n"),
    "aligned with spaces": format_columns("  {word:12}{tag} \n").rstrip(),
    "BOM and CRLF": "\ufeff" + format_columns("{word} {tag}\r\n") + "\r\n\r\n",
    "comments": "# id = 7\n# reviewed\n# in the U.S. too\n" + format_columns("{word} {tag}\n"),
    "header": "Token\tTag\n" + format_columns("{word}\t{tag}\n"),
    "tags first": format_columns("{tag}\t{word}\n"),
    "numbered and nested": "#\turl\t[2009]\n" + format_columns("{number}\t{word}\t{tag}\tO\n"),
    "IOB1": format_columns("{word} {tag}\n", ["I-PER", "I-PER", "B-PER", "O", "O", "I-LOC"]),
    "BIOES": format_columns("{word} {tag}\n", ["B-PER", "E-PER", "S-PER", "O", "O", "S-LOC"]),
    "BILOU": format_columns("{word} {tag}\n", ["B-PER", "L-PER", "U-PER", "O", "O", "U-LOC"]),
}
RECORDS = {
    "tokens": {"id": "0", "tokens": WORDS, "pos_tags": [3] * 6, "ner_tags": IOB2},
    "doccano": {"id": 1, "text": TEXT, "label": SPANS[::-1], "Comments": []},
    "doccano with relations": {
        "text": TEXT,
        "entities": create_span_objects("start_offset", "end_offset", "label"),
    },
    "spaCy": [TEXT, {"entities": SPANS}],
    "spaCy's Doc": {
        "text": TEXT,
        "ents": create_span_objects("start", "end", "label"),
        "tokens": [{"id": 0}],
    },
    "Prodigy": {"text": TEXT, "spans": create_span_objects("start", "end", "label"), "answer": "accept"},
    "whitespace and repeats": {
        "text": TEXT,
        "label": [(0, 13, "PER"), (13, 16, "PER"), (23, 28, "LOC"), SPANS[1]],
    },
}


@pytest.mark.parametrize("name", COLUMN_FILES)
def test_columns(name, tmp_path):
    with open_sets(tmp_path, COLUMN_FILES[name]) as data:
        assert describe_samples(data) == [TRAINED]


@pytest.mark.parametrize("name", RECORDS)
def test_records(name, tmp_path):
    with open_sets(tmp_path, format_records(RECORDS[name]), "data.jsonl") as data:
        assert describe_samples(data) == [TRAINED]


def test_a_json_array(tmp_path):
    with open_sets(tmp_path, json.dumps([RECORDS["spaCy"]] * 2, indent=1), "data.json") as data:
        assert describe_samples(data) == [TRAINED] * 2


def test_integer_tags_are_named_by_a_key(tmp_path):
    content = format_records({"tokens": WORDS, "ner_tags": [1, 2, 1, 0, 0, 3]})
    with open_sets(tmp_path, content, "data.jsonl", "tag_names = O, B-PER, I-PER, B-LOC") as data:
        assert describe_samples(data) == [TRAINED]


def test_evaluation_tags_the_words_of_the_data(tmp_path):
    with open_sets(tmp_path, COLUMN_FILES["tabs"]) as data:
        assert describe_samples(data, "test") == [TRAINED.replace("./I-LOC S/I-LOC ./I-LOC", ". S .")]


def test_a_word_may_be_a_number_sign(tmp_path):
    with open_sets(tmp_path, "# O\nAda B-PER\n\n#Bob B-PER\nin B-LOC\n") as data:
        assert describe_samples(data) == [
            "[CLS] #/O Ada/B-PER [SEP]",
            "[CLS] #/B-PER Bob/I-PER in/B-LOC [SEP]",
        ]


def test_tags_without_prefixes_continue_an_entity(tmp_path):
    with open_sets(tmp_path, "Ada PER\nBob PER\nmet O\nin O\n. O\nU LOC\n") as data:
        assert describe_samples(data) == ["[CLS] Ada/B-PER Bob/I-PER met/O in/O ./O U/B-LOC [SEP]"]


def test_conllu_gives_parts_of_speech(tmp_path):
    rows = ("1-2", "AdaBob", "_"), ("1", "Ada", "PROPN"), ("2", "Bob", "PROPN"), ("3", "met", "VERB")
    content = "# text = AdaBob met\n" + "".join(
        "{}\t{}\t_\t{}".format(*row) + "\t_" * 6 + "\n" for row in rows
    )
    with open_sets(tmp_path, content, "data.conllu", classes=["PROPN", "VERB"]) as data:
        assert describe_samples(data) == ["[CLS] Ada/PROPN Bob/PROPN met/VERB [SEP]"]


def test_a_models_own_scheme_is_kept(tmp_path):
    classes = ["O", *(f"{prefix}-{name}" for name in ("PER", "LOC") for prefix in "BIES")]
    with open_sets(
        tmp_path, COLUMN_FILES["IOB1"], keys=f"classes = {', '.join(classes)}", classes=classes
    ) as data:
        assert re.findall(r"/(\S+)", *describe_samples(data, "test")) == [
            "B-PER",
            "E-PER",
            "S-PER",
            "O",
            "O",
            "S-LOC",
        ]


def test_rejected_and_empty_texts_are_counted(tmp_path):
    others = (
        {"text": "Bob", "answer": "reject"},
        {"text": " ", "label": []},
        {"text": "met", "answer": "accept"},
    )
    with open_sets(tmp_path, format_records(RECORDS["Prodigy"], *others), "data.jsonl") as data:
        assert describe_samples(data) == [TRAINED, "[CLS] met/O [SEP]"]
        assert data.sets["train"].skipped_rows == 2


def test_spans_inside_a_word(tmp_path):
    content = format_records({"text": "met 10mg", "label": [[4, 6, "PER"], [6, 8, "LOC"]]})
    with (
        pytest.warns(NNTrainerWarning, match="2 span.*'10' in row 1"),
        open_sets(tmp_path, content, "a.jsonl") as data,
    ):
        assert describe_samples(data) == ["[CLS] met/O 10/B-PER ##mg [SEP]"]
    with open_sets(tmp_path, content, "a.jsonl", "subwords = true") as data:
        assert (
            describe_samples(data)
            == describe_samples(data, "test")
            == ["[CLS] met/O 10/B-PER ##mg/B-LOC [SEP]"]
        )


@pytest.mark.parametrize("overlap", [4, 9, 13])
def test_each_word_of_a_long_text_is_tagged_in_one_window(overlap, tmp_path):
    with open_sets(tmp_path, COLUMN_FILES["IOB1"] * 9, keys=f"overlap = {overlap}") as data:
        samples = describe_samples(data)
    assert re.findall(r"\S+/\S+", " ".join(samples)) == re.findall(r"\S+/\S+", TRAINED) * 9
    for sample in samples[1:-1]:
        labelled = [index for index, token in enumerate(sample.split()) if "/" in token]
        assert labelled[0] > overlap // 2 and labelled[-1] < 15 - overlap // 2


@pytest.mark.parametrize("separator", ["\n", "\n-DOCSTART- O\n\n"])
def test_a_split_keeps_texts_and_documents_together(separator, tmp_path):
    def format_text(index):
        return "".join(f"{'Ada' if bit == '1' else 'Bob'} B-PER\nin B-LOC\n" for bit in f"{index:06b}" * 2)

    sentence_count = 1 + ("DOCSTART" in separator)
    documents = ["\n".join(format_text(2 * n + k) for k in range(sentence_count)) for n in range(24)]
    with open_sets(tmp_path, separator.join(documents), keys="valid_split = 0.25", length=24) as data:
        indices = data.sets["valid"].selection.take(np.arange(data.sets["valid"].samples)).reshape(-1)
    window_count = 2 * sentence_count
    assert len(indices) == 6 * window_count
    assert (indices.reshape(6, -1) % window_count == np.arange(window_count)).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Ada B-PER\nin O\n\nBob\nU B-LOC\n", "line 4: has 1 column(s), and the other lines have 2"),
        ("Ada B-PER\nin O\nmet 0\nU B-LOC\n", "line 3: the tag '0' is neither O nor has a prefix"),
        ("Ada\nBob\n", "has one column"),
        (b"Ada B-PER\nZo\xeb B-PER\n", "line 2 is not UTF-8"),
        ("\n\n", "has no words"),
        ("Ada B-PER\nin O\n", "has 3 classes (O, B-PER, I-PER), but the model has 5"),
        ("in O\n" * 60_000, "line 52429: the sentence has over 262144 characters"),
    ],
    ids=lambda value: value[-20:],
)
def test_bad_columns(content, message, tmp_path):
    with pytest.raises(InputError, match=f"data.conll.*{re.escape(message)}"):
        open_sets(tmp_path, content)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "Ada", "label": [[0, 4, "PER"]]}, "the span 0..4 must have 0 <= start < end <= 3"),
        ({"text": "Ada", "label": [[2, 2, "PER"]]}, "the span 2..2 must have"),
        ({"text": "Ada", "label": [[0, 3.5, "PER"]]}, "must have an integer start and end"),
        ({"text": "Ada Bob", "label": [[3, 4, "PER"]]}, "has only whitespace"),
        ({"text": "Ada Bob", "label": [[0, 7, "PER"], [4, 7, "LOC"]]}, "0..7 (PER) and 4..7 (LOC) overlap"),
        (
            {"text": "Ada Bob", "spans": [{"start": 3, "end": 6, "label": "PER", "text": "Bob"}]},
            "is ' Bo', but",
        ),
        ({"text": "Ada", "label": [[0, 3, "PERS"]]}, "the label 'PERS' is not among the model's classes"),
        ({"text": "Ada"}, "expected 'entities' with a list of spans"),
        ({"text": "\ud800", "label": []}, "not valid Unicode"),
        ({"tokens": ["Ada", "Bob"], "tags": ["O"]}, "has 2 tokens, and 1 tags"),
        ({"tokens": ["Ada", None], "tags": ["O", "O"]}, "the token None is not a string"),
        ({"tokens": ["Ada"], "tags": [1]}, "the tags are integers; list their names"),
        ({"tokens": ["Ada"], "tags": ["B-ORG"]}, "the tag 'B-ORG' is not among"),
        (7, "expected an object"),
    ],
)
def test_bad_records(record, message, tmp_path):
    content = format_records(RECORDS["doccano"], record)
    with pytest.raises(InputError, match=f"data.jsonl, line 2: .*{re.escape(message)}"):
        open_sets(tmp_path, content, "data.jsonl", f"classes = {', '.join(CLASSES)}")


def test_plain_tags_make_each_word_an_entity():
    assert len(list(TagSet(["NOUN", "VERB"]).decode_ids([0, 0, 1]))) == 3
    assert len(list(TagSet(["N", "O"], is_plain=True).decode_ids([0, 0, 1]))) == 3
    assert list(TagSet(["N", "O"]).decode_ids([0, 0, 1])) == [(0, 2, "N")]
