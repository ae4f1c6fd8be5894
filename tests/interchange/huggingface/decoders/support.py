"""Importing and tuning the tiny models."""

import json
from functools import cache

import numpy as np
from safetensors.numpy import load_file

from tests.interchange.huggingface.decoders import tiny
from tests.support import nntrainer, write_ini


@cache
def reference(name):
    return json.loads(tiny.REFERENCES.read_text())[name]


def shapes(name, part="weights"):
    return {tensor: entry[0] for tensor, entry in reference(name)[part].items()}


def checkpoint(directory, name="llama", **changes):
    return tiny.write_model(directory, tiny.CONFIGS[name] | changes, shapes(name))


def imported(directory, name="llama", *options):
    """The model file, beside which `chats.jsonl` is written."""
    nntrainer("import", checkpoint(directory / "source", name), "-o", directory / "base", *options)
    tiny.write_chats(directory / "chats.jsonl")
    return directory / "base/model.ini"


def adapted(directory, name, *options, **settings):
    base, adapter = (
        imported(directory, name, *options),
        tiny.write_adapter(directory / "peft", shapes(name, "adapter"), **settings),
    )
    nntrainer("import", adapter, base, "-o", directory / "lora")
    return directory / "lora/model.ini"


def tuning(directory, extends="base/model.ini", optimizer="type = adamw\nlearning_rate = 0.01", **keys):
    keys = {"extends": extends, "save_path": "tuned.safetensors", "batch_size": 3} | keys
    model = "\n".join(f"{key} = {value}" for key, value in keys.items())
    return write_ini(
        directory,
        f"[Model]\n{model}\n[Optimizer]\n{optimizer}\n[train_set]\ntype = text\npath = chats.jsonl\n",
        "tuned.ini",
    )


def loss(model, data, *options):
    return nntrainer("eval", model, "--data", data, "--json", *options).json["loss"]


def saved(directory):
    return load_file(directory / "tuned.safetensors")


def assert_near(actual, expected, tolerance):
    """Each tensor as a whole, relative to its norm."""
    assert actual.keys() == expected.keys()
    for name, requested in expected.items():
        assert np.linalg.norm(actual[name] - requested) <= tolerance * np.linalg.norm(requested), name
