"""The stored states: record 2, and the migration from the flat keys of record 1."""

import json
from pathlib import Path

import pytest

from nntrainer_cli.data import Preprocessing
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.weights import read_stored_record
from tests.data.support import sections, signature

RELEASED_WEIGHTS = sorted(Path(__file__).parent.parent.glob("released/8f580e7/*/model/last.safetensors"))


def save_and_load(preprocessing):
    return Preprocessing.from_record(json.loads(json.dumps(preprocessing.to_record())), "w.bin")


@pytest.mark.parametrize("path", RELEASED_WEIGHTS, ids=lambda path: path.parts[-3])
def test_record_1_migrates_without_loss(path):
    record = read_stored_record(path)
    assert record["version"] == 1
    migrated = Preprocessing.from_record(record["preprocessing"], str(path))
    reloaded = save_and_load(migrated)
    assert (reloaded.keys, reloaded.lost) == (migrated.keys, migrated.lost)
    assert json.loads(json.dumps(reloaded.to_keys())) == record["preprocessing"]


def test_record_2_has_a_state_for_each_feature_type_and_head():
    keys = {"features": ["age"], "mean": [3], "sample_rate": 8000, "label": ["price"], "group": "site"}
    keys |= {
        "head_classes": ["size:small", "size:large"],
        "head_labels": ["size:Size"],
        "multi_label": ["size"],
    }
    assert Preprocessing.from_record(keys, "w.bin").to_record() == {
        "input_features": {
            "table": {"features": ["age"]},
            "array": {"mean": [3]},
            "audio": {"sample_rate": 8000},
        },
        "heads": [
            {"head": "", "label": ["price"], "classes": []},
            {"head": "size", "classes": ["small", "large"], "columns": ["Size"], "multi_label": True},
        ],
        "source": {"group": "site"},
    }


@pytest.mark.parametrize(
    ("record", "is_lost"),
    [(None, True), ({}, True), ({"pixel_scale": "unknown"}, True), ({"scale": []}, False)],
)
def test_missing_preprocessing_differs_from_empty_preprocessing(record, is_lost):
    assert bool(save_and_load(Preprocessing.from_record(record, "w.bin")).lost) == is_lost


def test_a_task_stores_its_own_fields_until_the_classes_are_refitted():
    stored = save_and_load(Preprocessing().update_head("grade", {"cuts": (0.0, 1.5)}))
    assert stored.get_head(1, "grade") == {"cuts": (0.0, 1.5)}
    assert not stored.drop_parts(["classes"]).get_head(1, "grade")


@pytest.mark.parametrize(
    "change",
    [
        {"input_features": []},
        {"input_features": {"array": {"std": [0]}}},
        {"input_features": {"image": 3}},
        {"heads": [{"classes": ["a"]}]},
        {"heads": [{"head": "", "classes": [1]}]},
        {"heads": [{"head": "size", "multi_label": "yes"}]},
        {"source": {"stride": 0}},
        {"source": {"layout": "CHW"}},
        {"source": {"split_seed": 0.5}},
        {"input_features": {"table": {"categories": ["town"]}}},
        {"input_features": {"table": {"edges": [[2, 1]]}}},
        {"input_features": {"image": {"resize": [3]}}},
        {"heads": [{"head": "", "mask_colours": ["256/0/0"]}]},
        {"heads": [{"head": "", "false_alarm_rate": 1}]},
        {"heads": [{"head": "size", "columns": "Size"}]},
    ],
)
def test_a_corrupt_record_2_is_rejected(change):
    with pytest.raises(InputError, match=r"w\.bin: the stored preprocessing is corrupt"):
        Preprocessing.from_record({"input_features": {}, "heads": [], "source": {}} | change, "w.bin")


def test_a_checkpoint_identity_keeps_the_written_order_of_head_classes(tmp_path):
    written = ("Out1:a", "out2:x", "out1:b", "out2:y")
    keys = {"type": "numpy", "path": "d.npz", "head_classes": ", ".join(written)}
    data = sections(tmp_path, signature("1", "2 2 2"), train=keys)
    assert data.describe_preprocessing(data.for_use(Preprocessing())) == {"head_classes": written}
