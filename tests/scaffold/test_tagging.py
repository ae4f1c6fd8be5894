"""`init` on tagged texts."""

import json

import pytest
from arro3.core import Array, DataType, Table, fixed_size_list_array
from arro3.io import write_parquet

from tests.interchange.huggingface.encoders.support import imported
from tests.support import nntrainer

ADJECTIVES = ["good", "bad", "slow", "very good", "not bad", "very slow"]
SENTENCES = [
    [("the", "O"), (noun, "B-topic"), (verb, "O"), *((word, "I-opinion") for word in adjective.split())]
    for noun in ("food", "service", "cafe", "cafes")
    for verb in ("was", "is")
    for adjective in ADJECTIVES
]


def format_columns(template="{word} {tag}\n", sentences=SENTENCES):
    return "\n".join("".join(template.format(word=word, tag=tag) for word, tag in each) for each in sentences)


def init(directory, data, *options):
    nntrainer("init", data, "-o", directory / "model", *options)
    return (directory / "model/model.ini").read_text()


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "dev.txt", "test.txt"),
        ("eng.train", "eng.testa", "eng.testb"),
        ("wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated"),
        ("train.tsv", "validation.tsv", "test.tsv"),
    ],
)
def test_the_splits_are_found_by_name(names, tmp_path):
    (data := tmp_path / "data").mkdir()
    for name in names:
        (data / name).write_text(format_columns("{word}\t{tag}\n"))
    (data / "emerging.test").write_text(format_columns("{word}\n"))
    text = init(tmp_path, data)
    for split_name, name in zip(("train", "valid", "test"), names, strict=True):
        assert f"[{split_name}_set]\ntype = tags\npath = ../data/{name}\n" in text
    assert "classes = O, B-opinion, I-opinion, B-topic, I-topic\n" in text


def test_the_label_selects_a_column_of_plain_tags(tmp_path):
    (data := tmp_path / "words.txt").write_text(format_columns("{word} {word:.1} {tag}\n"))
    assert "tag_column = 2\nclasses = b, c, f, g, i, n, s, t, v, w\nplain_tags = true" in init(
        tmp_path, data, "--label", 2
    )
    nntrainer("train", tmp_path / "model/model.ini", "--threads", 1)
    (prediction,) = nntrainer("infer", tmp_path / "model/model.ini", "the food food", "--json").json[
        "predictions"
    ]
    assert [entity["text"] for entity in prediction["entities"]] == ["the", "food", "food"]


def test_spans_inside_words_make_subwords_the_unit(tmp_path):
    records = ({"body": f"take {n}mg", "label": [[5, 7, "dose"]]} for n in range(10, 40))
    (data := tmp_path / "doses.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert "subwords = true" in init(tmp_path, data, "--set", "train_set.text=body")


def test_integer_tags_need_their_names(tmp_path):
    (data := tmp_path / "a.jsonl").write_text('{"tokens": ["a", "b"], "ner_tags": [0, 1]}\n' * 9)
    assert "line 1: the tags are integers" in nntrainer("init", data, "-o", tmp_path, status=2).err
    assert "classes = O, B-x, I-x" in init(tmp_path, data, "--set", "train_set.tag_names=O,B-x")


def test_a_hugging_face_data_set_names_its_integer_tags(tmp_path):
    features = {"pos_tags": {"feature": {"names": ["N"]}}, "ner_tags": {"feature": {"names": ["O", "B-x"]}}}
    rows = [{"tokens": ["a", word], "pos_tags": [0, 0], "ner_tags": [0, 1]} for word in "bcdefghij"]
    types = {"tokens": DataType.string(), "pos_tags": DataType.int64(), "ner_tags": DataType.int64()}
    table = Table.from_pydict(
        {
            key: fixed_size_list_array(Array([x for row in rows for x in row[key]], types[key]), 2)
            for key in types
        },
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    write_parquet(table, tmp_path / "train-00000-of-00001.parquet")
    assert "tag_names = O, B-x\n" in init(tmp_path, tmp_path)
    nntrainer("train", tmp_path / "model/model.ini", "--steps", 1)
    (data := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "dataset_info.json").write_text(json.dumps({"features": features}))
    assert "tag_names = O, B-x\n" in init(tmp_path / "other", data)


def test_a_table_of_texts_is_not_taken_for_tags(tmp_path):
    """Its identifiers look like tags."""
    texts = (" ".join(word for word, _ in each) for each in SENTENCES)
    rows = (f"S-{index}\t{text}\t{text.split()[1]}\n" for index, text in enumerate(texts))
    (data := tmp_path / "reviews.tsv").write_text("id\ttext\tlabel\n" + "".join(rows) + "\n")
    assert "type = tags" not in init(tmp_path, data)


def test_adapters_on_an_encoder_learn_the_tags(tmp_path):
    (data := tmp_path / "reviews").write_text(format_columns())
    encoder = imported(tmp_path, "bert, mean")
    assert "lora_rank" in init(tmp_path, data, "--task", "tag", "--from", encoder)
    model = tmp_path / "model/model.ini"
    nntrainer("train", model, "--threads", 1)
    assert nntrainer("eval", model, "--json").json["f1"] > 0.9
    assert "F1" in nntrainer("train", model, "--threads", 1, "--folds", 2, "--set=model.epochs=1").out
