"""The shipped example models."""

import pytest

from tests.support import ROOT, nntrainer

CONFIGS = sorted(ROOT.glob("configs/*.ini"))


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_checks_without_warnings_and_trains(path):
    assert nntrainer("check", path).err == ""
    assert nntrainer("train", path, "--smoke", "--steps", 2, "--batch-size", 4, "--json").json["steps"] == 2


def test_few_shot_example_learns_from_eighty_images():
    result = nntrainer("train", ROOT / "configs" / "fashion_knn.ini", "--json").json
    assert result["train"]["samples"] == 80
    assert result["test"]["accuracy"] > 0.55
