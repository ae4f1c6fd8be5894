"""`init` writes the keys for rare classes."""

import numpy as np
import pytest

from nntrainer_cli.scaffold.imbalance import ClassCounts, add_class_keys
from nntrainer_cli.scaffold.template import ModelTemplate
from tests.oracles import import_oracle
from tests.support import nntrainer

BINARY = {"monitor": "average_precision", "calibrate": "true", "decision_threshold": "f1"}
SEVERAL = BINARY | {"decision_threshold": "macro_f1"}


@pytest.mark.parametrize(
    ("counts", "sample_count", "expected"),
    [
        ([70, 30], None, {}),
        ([94, 6], None, BINARY),
        ([6, 94], None, BINARY | {"positive_class": "a"}),
        ([60, 36, 4], None, SEVERAL),
        ([30, 30, 38, 2], None, {"monitor": "log_loss", "calibrate": "true"}),
        ([180, 130, 100, 40], None, {}),
        ([50, 5], 100, SEVERAL),
        ([50, 30], 100, {}),
    ],
)
def test_the_keys_follow_from_the_counts(counts, sample_count, expected):
    template = ModelTemplate("", sections={"Model": {}})
    add_class_keys(template, ClassCounts(list("abcd"[: len(counts)]), counts, sample_count))
    assert template.sections["Model"] == expected


@pytest.mark.parametrize("kind", ["table", "labels", "heads", "texts", "arrays", "images"])
def test_each_kind_of_data_gets_a_threshold(tmp_path, kind):
    random, data, label = np.random.default_rng(0), tmp_path / "data.csv", "y"
    labels = np.arange(80) % 10 == 0
    values = random.normal(size=80) + 3 * labels
    if kind == "arrays":
        np.savez(data := tmp_path / "data.npz", x=np.float32(values[:, None]), y=1 * labels)
    elif kind == "images":
        data, label = tmp_path / "photos", None
        for index, is_rare in enumerate(labels):
            (directory := data / ("bad" if is_rare else "good")).mkdir(parents=True, exist_ok=True)
            import_oracle("PIL.Image").fromarray(random.integers(256, size=(4, 4), dtype=np.uint8)).save(
                directory / f"{index}.png"
            )
    else:
        cells = [
            f"the order number {n} came with the weight {x:.2f} today" if kind == "texts" else f"{x:.3f}"
            for n, x in enumerate(values)
        ]
        rows = (
            f"{cell},{1 * y},{n % 2},{n * 7 % 11}.5\n"
            for n, (cell, y) in enumerate(zip(cells, labels, strict=True))
        )
        data.write_text("a,y,flag,price\n" + "".join(rows))
        label = {"labels": "y,flag", "heads": "price,y"}.get(kind, "y")
    nntrainer("init", data, *(["--label", label] if label else []), "-o", tmp_path / "project")
    nntrainer("train", model := tmp_path / "project" / "model.ini", "--epochs", 1)
    result = nntrainer("eval", model, "--json").json
    result = result["heads"]["y"] if kind == "heads" else result
    if kind == "labels":
        assert len(result["class_thresholds"]) == 2
    else:
        assert result["positive_class"] == ("bad" if kind == "images" else "1")
