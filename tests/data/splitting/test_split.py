"""`valid_split` keeps copies on one side, and otherwise is a stratified choice of the right size."""

import re
import warnings
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from nntrainer_cli.data import external_sort
from nntrainer_cli.data.hashing import hash_rows
from nntrainer_cli.data.order import permute
from nntrainer_cli.data.splitting.name_prefixes import split_name
from nntrainer_cli.data.splitting.stratify import draw_held_out
from nntrainer_cli.ops.random import make_key
from tests.data.support import load_all, signature
from tests.support import nntrainer


def write_table(path, values, labels):
    header = ",".join(f"x{index}" for index in range(values.shape[1]))
    lines = [f"{','.join(map(str, row))},{label}" for row, label in zip(values.tolist(), labels, strict=True)]
    path.write_text("\n".join([f"{header},label", *lines]))


def split_table(directory, values, labels, stored=None, **keys):
    write_table(directory / "a.csv", values, labels)
    keys = {"type": "csv", "path": "a.csv", "valid_split": 0.2} | keys
    return load_all(directory, signature(f"1:1:{values.shape[1]}", "1:1:2"), stored=stored, train=keys)


def count_leaked(sets):
    trained = {each.tobytes() for each in sets["train"][0]}
    return sum(each.tobytes() in trained for each in sets["valid"][0])


def draw_copies(rng, originals):
    return rng.permutation(np.repeat(originals, rng.integers(1, 6, len(originals)), axis=0))


@pytest.mark.parametrize("width", [1, 3])
def test_external_sort_orders_records_and_flags_oversized_keys(monkeypatch, width):
    monkeypatch.setattr(external_sort, "BLOCK_BYTES", 960)
    rng = np.random.default_rng(0)
    records = rng.integers(0, 2**63, (9000, width))
    records[:500, 0], records[500:4000, 0] = 7, rng.integers(10, 900, 3500)
    blocks = list(external_sort.sort_records(np.array_split(rng.permutation(records), 50)))
    result = np.concatenate([block for block, _ in blocks])
    assert (np.diff(result[:, 0]) >= 0).all()
    assert sorted(result.tolist()) == sorted(records.tolist())
    assert {key for block, is_complete in blocks if not is_complete for key in block[:, 0]} == {7}
    keys = [key for block, is_complete in blocks if is_complete for key in set(block[:, 0])]
    assert len(keys) == len(set(keys))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_rows_of_round_values_have_distinct_hashes(dtype):
    rows = (np.arange(1 << 17)[:, None] >> np.arange(17) & 1).astype(dtype)
    assert len(np.unique(hash_rows(rows))) == len(rows)


def test_each_class_is_drawn_by_its_own_permutation():
    classes = np.random.default_rng(0).permutation(np.repeat(np.arange(300), np.arange(300) % 30 * 4))
    held_out = np.concatenate(list(draw_held_out(lambda: iter(np.array_split(classes, 3)), 300, 0.25, 5)))
    for class_id in np.unique(classes).tolist():
        count = int((classes == class_id).sum())
        expected = permute(make_key(5, "split", class_id), count, np.arange(count)) < count // 4
        assert (held_out[classes == class_id] == expected).all()


@pytest.mark.parametrize("row_count", [200, 12_000])
@pytest.mark.parametrize("is_discrete", [False, True])
def test_copied_rows_stay_on_one_side_whatever_their_labels(tmp_path, row_count, is_discrete):
    rng = np.random.default_rng(1)
    originals = (
        rng.integers(0, 5, (row_count, 8)) if is_discrete else rng.normal(size=(row_count, 2)).round(4)
    )
    values = draw_copies(rng, originals)
    sets, preprocessing = split_table(tmp_path, values, rng.choice(["a", "b"], len(values), p=[0.7, 0.3]))
    assert count_leaked(sets) == 0
    assert len(sets["train"][0]) + len(sets["valid"][0]) == len(values)
    assert len(sets["valid"][0]) / len(values) == pytest.approx(0.2, abs=0.02)
    assert sets["valid"][1][..., 1].mean() == pytest.approx(0.3, abs=0.08)
    assert preprocessing.source["split_duplicates"]


def add_time_stamps(rng, values):
    return np.column_stack([1_700_000_000 + 977 * rng.permutation(len(values)), values])


@pytest.mark.parametrize("row_count", [200, 12_000])
@pytest.mark.parametrize("is_date", [False, True])
def test_copies_with_different_time_stamps_stay_on_one_side(tmp_path, row_count, is_date):
    rng = np.random.default_rng(1)
    values = add_time_stamps(rng, draw_copies(rng, rng.normal(size=(row_count, 3)).round(3)))
    keys = {}
    if is_date:  # Dates need not be distinct.
        values[:, 0], keys = rng.choice(values[:50, 0], len(values)), {"dates": "x0:trend"}
    sets, preprocessing = split_table(tmp_path, values, rng.choice(["a", "b"], len(values)), **keys)
    assert count_leaked({name: [sets[name][0][..., 1:]] for name in ("train", "valid")}) == 0
    assert len(sets["valid"][0]) / len(values) == pytest.approx(0.2, abs=0.02)
    assert preprocessing.source["split_duplicates"]


@pytest.mark.parametrize(
    ("width", "digits", "idle_share"), [(1, 1, 0), (1, 3, 0), (2, 2, 0), (3, 0, 0), (3, 5, 0.4)]
)
def test_rows_that_are_equal_by_coincidence_without_their_dates_are_no_copies(
    tmp_path, width, digits, idle_share
):
    rng = np.random.default_rng(1)
    values = rng.normal(size=(2000, width)).round(digits)
    values[rng.random(2000) < idle_share] = 0
    _, preprocessing = split_table(
        tmp_path, add_time_stamps(rng, values), ["a", "b"] * 1000, dates="x0:trend"
    )
    assert "split_duplicates" not in preprocessing.source


def test_a_cluster_larger_than_the_validation_set_is_trained_on(tmp_path):
    rng = np.random.default_rng(2)
    values = rng.normal(size=(300, 2))
    values[:100], values[100:200] = 0, 1
    sets, _ = split_table(tmp_path, values, ["a", "b"] * 150)
    assert (count_leaked(sets), len(sets["valid"][0])) == (0, 20)


@pytest.mark.parametrize("cardinalities", [(2,), (4, 2, 2), (5, 5, 5), (60, 2)])
def test_rows_that_repeat_by_nature_are_split_by_row(tmp_path, cardinalities):
    values = np.random.default_rng(3).integers(0, cardinalities, (1000, len(cardinalities)))
    values = np.column_stack([values, values[:, 0] // 2])
    sets, preprocessing = split_table(tmp_path, values, ["a"] * 800 + ["b"] * 200)
    assert sets["valid"][1].sum(axis=0).ravel().tolist() == [160, 40]
    assert "split_duplicates" not in preprocessing.source


def test_stored_state_reproduces_the_split_that_was_trained_on(tmp_path):
    rng = np.random.default_rng(4)
    values = draw_copies(rng, rng.normal(size=(100, 2)))
    labels = rng.choice(["a", "b"], len(values))
    sets, stored = split_table(tmp_path, values, labels)
    assert (split_table(tmp_path, values, labels, stored)[0]["valid"][0] == sets["valid"][0]).all()
    with pytest.warns(UserWarning, match="trained on a split with copies on both sides"):
        sets, _ = split_table(tmp_path, values, labels, replace(stored, source={"split_seed": 0}))
    assert count_leaked(sets)


def test_copied_groups_stay_on_one_side(tmp_path):
    rng = np.random.default_rng(5)
    recordings = draw_copies(rng, rng.normal(size=(30, 5)))
    values = np.column_stack([recordings.ravel(), np.arange(recordings.size) // 5])
    write_table(tmp_path / "a.csv", values, rng.choice(["a", "b"], len(values)))
    keys = {"type": "csv", "path": "a.csv", "valid_split": 0.2, "group": "x1"}
    assert count_leaked(load_all(tmp_path, signature("1:1:1", "1:1:2"), train=keys)[0]) == 0


@pytest.mark.parametrize("kind", ["numpy", "images", "sound"])
def test_copied_samples_stay_on_one_side(tmp_path, kind):
    rng = np.random.default_rng(6)
    pixels = draw_copies(rng, rng.integers(0, 256, (30, 8, 9), np.uint8))
    labels = rng.integers(0, 2, len(pixels))
    np.savez(tmp_path / "a.npz", x=pixels[:, None], y=labels)
    for index, (each, label) in enumerate(zip(pixels, labels, strict=True)):
        (directory := tmp_path / "files" / str(label)).mkdir(parents=True, exist_ok=True)
        if kind == "images":
            Image.fromarray(each).save(directory / f"{index}.{'png' if index % 2 else 'bmp'}")
        elif kind == "sound":
            import soundfile

            soundfile.write(directory / f"{index}.wav", each.ravel() / 256, 16000)
    keys = {"type": kind, "path": "a.npz" if kind == "numpy" else "files", "valid_split": 0.2}
    sets, _ = load_all(tmp_path, signature("1:1:72" if kind == "sound" else "1:8:9", "1:1:2"), train=keys)
    assert count_leaked(sets) == 0
    assert len(sets["valid"][0]) / len(pixels) == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("speaker3_take2.wav", "speaker3"),
        ("speaker3/take 2.wav", "speaker3"),
        ("0a7c2a8d_nohash_0.wav", "0a7c2a8d"),
        ("12_3.png", "12"),
        ("IMG_1234.jpg", ""),
        ("tabby.jpg", ""),
    ],
)
def test_the_prefix_of_a_name(name, expected):
    assert split_name(name)[0] == expected


def test_prefixes_and_copies_together_stay_on_one_side(tmp_path):
    pixels = np.random.default_rng(8).integers(0, 256, (40, 3, 8, 9), np.uint8)
    pixels[..., 0, 0] = np.arange(40)[:, None] // 4
    for index in range(40):  # Each burst has a copy of a photo of the previous one, in chains of four.
        pixels[index, 0] = pixels[index - bool(index % 4), 2]
        (directory := tmp_path / "files" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        for shot, each in enumerate(pixels[index]):
            Image.fromarray(each).save(directory / f"b{index}_{shot}.png")
    keys = {"type": "images", "path": "files", "valid_split": 0.2, "split": "prefix"}
    sets, _ = load_all(tmp_path, signature("1:8:9", "1:1:2"), train=keys)
    train, valid = (set(sets[name][0][:, 0, 0, 0]) for name in ("train", "valid"))
    assert (len(train), len(valid), train & valid) == (8, 2, set())


def test_a_checkpoint_resumes_on_the_split_that_it_was_trained_on(tmp_path):
    rng = np.random.default_rng(9)
    values = draw_copies(rng, rng.normal(size=(60, 2)))
    write_table(tmp_path / "a.csv", values, rng.choice(["a", "b"], len(values)))
    nntrainer("init", tmp_path / "a.csv", "-o", tmp_path)
    arguments = ("train", tmp_path / "model.ini", "--threads", 1, "--epochs")
    nntrainer(*arguments, 1)
    assert "warning" not in nntrainer(*arguments, 2, "--resume").err


def test_latest_holds_out_the_last_whole_runs_of_each_class(tmp_path):
    labels = np.repeat(list("ababababab"), [10, 10, 10, 10, 10, 10, 12, 10, 8, 10])
    sets, _ = split_table(tmp_path, np.arange(100)[:, None], labels, split="latest")
    assert sets["valid"][0].ravel().tolist() == list(range(82, 100))
    sets, _ = split_table(tmp_path, np.arange(100)[:, None], np.repeat(["a", "b"], 50), split="latest")
    assert sets["valid"][0].ravel().tolist() == [*range(40, 50), *range(90, 100)]


@pytest.mark.parametrize("is_discrete", [False, True])
def test_copies_across_the_users_sets_are_counted(tmp_path, is_discrete):
    rng = np.random.default_rng(7)
    values = rng.integers(0, 3, (200, 2)) if is_discrete else rng.normal(size=(200, 2))
    rows = {"train": slice(100), "valid": slice(93, 150), "test": slice(147, 200)}
    for name, own in rows.items():
        write_table(tmp_path / f"{name}.csv", values[own], (["a", "b"] * 100)[own])
    sections = {name: {"type": "csv", "path": f"{name}.csv"} for name in rows}
    with warnings.catch_warnings(record=True, action="always") as caught:
        load_all(tmp_path, signature("1:1:2", "1:1:2"), **sections)
    found = [re.search(r"(\d+) of its (\d+) .* the (\w+) set", str(each.message)).groups() for each in caught]
    assert found == ([] if is_discrete else [("7", "57", "train"), ("3", "53", "valid")])
