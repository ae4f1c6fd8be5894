"""Importing the tiny encoders, and reading their outputs."""

import json
from functools import cache

import numpy as np

from tests.interchange.huggingface.encoders import tiny
from tests.support import nntrainer


@cache
def reference(name):
    return json.loads(tiny.REFERENCES.read_text())[name]


def checkpoint(directory, name, changes=None):
    return tiny.write_model(directory / "source", name, reference(name)["shapes"], changes)


def imported(directory, name, *options):
    assert nntrainer("import", checkpoint(directory, name), "-o", directory / "base", *options).err == ""
    return directory / "base/model.ini"


def assert_outputs(outputs, expected, tolerance=1e-4):
    """Each sample's, relative to its largest. A reference has only some columns of a wide output."""
    outputs, expected = np.reshape(outputs, (len(expected), -1)), np.array(expected)
    errors = np.abs(outputs[:, :: -(-outputs.shape[1] // 48)] - expected).max(axis=1)
    assert (errors <= tolerance * np.abs(expected).max(axis=1)).all(), errors
