"""The commands in the manual's page on text pairs, as written."""

import csv
import re

import numpy as np
import pytest

from tests.oracles import download_or_skip
from tests.pages import run_page
from tests.scaffold.pairs import write_table

pytestmark = pytest.mark.slow
THINGS = ["tea", "coffee", "bread", "cheese", "soup", "rice", "honey", "salt", "butter", "pasta"]


def test_text_pairs(tmp_path):
    for name in ("sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"):
        download_or_skip(name)
    pairs = [
        (f"we like {a}", f"{b} is good", a == b)
        for a, other in zip(THINGS, THINGS[::-1], strict=True)
        for b in (a, other)
    ]
    write_table(tmp_path / "paraphrases.csv", "sentence1,sentence2,label", pairs)
    answers = [(f"where is the {each}", f"{each} is on shelf {n}") for n, each in enumerate(THINGS)]
    write_table(tmp_path / "answers.csv", "question,answer", answers)
    printed = run_page("guides/text-pairs.md", tmp_path)
    assert "cross-encoder" in printed[0]
    scores = [float(row[-1]) for row in list(csv.reader(printed[4].splitlines()))[1:]]
    assert len(scores) == len(THINGS) and min(scores) > -5  # An unrelated passage scores about -11.
    assert re.search(r"recall at 1 +100", printed[8])
    assert 0 < float(re.search(r"similarity ([\d.]+)", printed[9])[1]) < 1
    assert np.load(tmp_path / "runs/vector.npy").size == 384
    assert (tmp_path / "runs/embedder/modules.json").exists()
