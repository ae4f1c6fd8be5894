"""Which spellings of a class or a category are one value."""

from dataclasses import replace

import pytest

from nntrainer_cli.data.features import category
from nntrainer_cli.errors import InputError
from tests.data.support import load_all, sections, signature, stream

CSV = {"type": "csv", "path": "t.csv", "label": "y"}
LONG = "x" * 100


def load_labels(directory, labels, output_count, test_labels=(), **keys):
    """Return the classes, and the class index of each row of the last set."""
    split_names = {"train": CSV | keys} | ({"test": CSV | {"path": "u.csv"}} if test_labels else {})
    for name, cells in (("t.csv", labels), ("u.csv", test_labels)):
        (directory / name).write_text("a,y\n" + "".join(f"1,{cell}\n" for cell in cells))
    sets, stored = load_all(directory, signature("1", str(output_count)), **split_names)
    return list(stored.keys["classes"]), list(sets.values())[-1][1].argmax(axis=3).ravel().tolist()


@pytest.mark.parametrize(
    ("labels", "classes", "indices"),
    [
        (["1.1", "1.10", "1.0"], ["1.0", "1.1", "1.10"], [1, 2, 0]),
        (["007", "7", "7.0"], ["007", "7"], [0, 1, 1]),
        (["1.0e+00", "-1.0e+00"], ["-1", "1"], [1, 0]),
        (["Good", "bad", "good.", "good"], ["bad", "good"], [1, 0, 1, 1]),
        (["a", "A", "b"], ["A", "a", "b"], [1, 0, 2]),
        (["9007199254740993", "9007199254740992"], ["9007199254740992", "9007199254740993"], [1, 0]),
    ],
)
def test_a_class_is_its_spelling(tmp_path, labels, classes, indices):
    assert load_labels(tmp_path, labels, len(classes)) == (classes, indices)


def test_a_test_set_may_respell_a_class_if_only_one_matches(tmp_path):
    labels = ["007", "1", "1.1", "1.10", "good"]
    assert load_labels(tmp_path, labels, 5, ["7", "1.0", "1.10", "GOOD"])[1] == [0, 1, 3, 4]
    with pytest.raises(InputError, match=r"'1\.100' is not one of the classes"):
        load_labels(tmp_path, labels, 5, ["1.100"])
    with pytest.raises(InputError, match=r"row 3.*'1\.10' and '1\.1' would both be the class"):
        load_labels(tmp_path, ["1.1", "1.10", "1.2"], 2, classes="1.1, 1.2")


def test_exact_spelling_makes_a_missing_marker_a_class(tmp_path):
    keys = {"skip_unlabelled": "true", "exact_spelling": "y"}
    assert load_labels(tmp_path, ["null", "", "NA"], 2, **keys) == (["NA", "null"], [1, 0])


def encode_categories(directory, cells, new_cells, vocabulary=None, **keys):
    """Return the input index of each of `cells` in training, and of each of `new_cells` in inference."""
    for name, rows in (("t.csv", cells), ("u.csv", new_cells)):
        (directory / name).write_text("a,y\n" + "".join(f"{cell},1\n" for cell in rows))
    model, keys = signature("30", "1", False), CSV | {"categories": "a:30"} | keys
    sets, stored = load_all(directory, model, train=keys)
    if vocabulary:
        stored = replace(stored, inputs={"table": {"vocabulary": (vocabulary,)}}).merge(stored)
    encoded = sets["train"][0], stream(sections(directory, model, train=keys), directory / "u.csv", stored)[0]
    return [[int(row.argmax()) if row.any() else None for row in each] for each in encoded]


@pytest.mark.parametrize(
    ("cells", "keys"),
    [
        (["1.1", "1.10", "007", "7"], {}),
        ([LONG, LONG + "a", LONG + "b"], {}),
        (["9007199254740992", "9007199254740993"], {}),
        (["mW", "MW", "NA", "", "null"], {"exact_spelling": "a"}),
    ],
)
def test_different_categories_get_different_inputs(tmp_path, cells, keys):
    trained, inferred = encode_categories(tmp_path, cells, cells, **keys)
    assert sorted(trained) == list(range(len(cells))) and inferred == trained


def test_categories_whose_hashes_collide_stay_apart(tmp_path, monkeypatch):
    hash_name = category._hash_name
    monkeypatch.setattr(category, "_hash_name", lambda name: 5.0 if len(name) == 1 else hash_name(name))
    assert encode_categories(tmp_path, "abca", "abcd") == [[0, 1, 2, 0], [0, 1, 2, None]]


def test_a_released_vocabulary_matches_by_value_and_by_prefix(tmp_path):
    cells = ["007", "1.50", LONG + "a", "YORK"]
    assert encode_categories(tmp_path, "ab", cells, ("7", "1.5", LONG, "york"))[1] == [0, 1, 2, 3]
