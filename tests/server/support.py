import base64
import csv

import pytest

from tests.support import nntrainer


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def encode_data_url(content):
    return f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"


def run_infer(model, *arguments):
    return nntrainer("infer", model, *arguments, "--threads=1", "--json").json["predictions"]


def assert_close(actual, expected):
    """Equal JSON, except for the last digits of floats, which depend on the size of the batch."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
    else:
        assert actual == (
            pytest.approx(expected, rel=1e-5, abs=1e-6) if isinstance(expected, float) else expected
        )


def drop_fields(predictions, *names):
    return [{key: value for key, value in each.items() if key not in names} for each in predictions]
