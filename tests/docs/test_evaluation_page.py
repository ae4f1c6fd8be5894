"""The commands in the manual's page on evaluation, as written."""

import re

import numpy as np
import pytest

from tests.pages import run_page

pytestmark = pytest.mark.slow


def test_evaluation(tmp_path):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(1500, 3))
    rows = np.column_stack([inputs, inputs[:, 0] + 1.5 * random.normal(size=1500) > 2.8])
    np.savetxt(tmp_path / "customers.csv", rows, "%.3g", ",", header="calls,age,spend,churn", comments="")
    created, _, fitted, fixed = run_page("guides/evaluation.md", tmp_path)
    assert "rare classes" in created
    assert float(re.search(r"balanced accuracy +([\d.]+)%", fitted)[1]) > 60
    assert re.search(r"threshold +0.1\n", fixed)
    assert "Permutation importance" in (tmp_path / "runs/churn/report.html").read_text()
