"""A regression over time keeps following its trend in int8, beyond the range of the training data."""

import numpy as np
import pytest

from tests.quantizer.support import quantize
from tests.support import nntrainer


def write_sales(path, days):
    noise = np.random.default_rng(0).normal(0, 1, len(days))
    rows = (
        f"{np.datetime64(19000 + day, 'D')},{100 + day / 2 + x:.2f}"
        for day, x in zip(days, noise, strict=True)
    )
    path.write_text("\n".join(["day,sales", *rows]))
    return path


@pytest.mark.parametrize(
    ("options", "float_names"),
    [([], ["both", "output"]), (["--horizon", 1], ["linear"])],
)
def test_later_rows_have_the_error_of_float32(options, float_names, tmp_path):
    table = write_sales(tmp_path / "sales.csv", range(300))
    nntrainer("init", table, "--label", "sales", *options, "-o", tmp_path / "float")
    nntrainer("train", tmp_path / "float/model.ini", "--epochs", 10, "--threads", 1)
    assert list(quantize(tmp_path / "float/model.ini", "--json").json["float_layers"]) == float_names

    later = write_sales(tmp_path / "later.csv", range(300, 450))
    float32_error, int8_error = (
        nntrainer("eval", tmp_path / name / "model.ini", "--data", later, "--json").json["mae"]
        for name in ("float", "int8")
    )
    # The later sales exceed those of the training rows by about 60 on average.
    assert int8_error < float32_error + 1
