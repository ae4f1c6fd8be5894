"""Valid weight files to damage, and the way to try the result."""

import tempfile
import warnings
from functools import cache
from pathlib import Path

from nntrainer_cli.errors import InputError
from nntrainer_cli.jobs.persistence.weights import load_weights
from tests.formats.support import model_of, randomised

#: The file that is loaded, and the one that is corrupt.
KINDS = {
    "bin": ("plain.bin", "plain.bin"),
    "quantised-bin": ("mixed.bin", "mixed.bin"),
    "side-file": ("mixed.bin", "mixed.bin.json"),
    "safetensors": ("plain.safetensors", "plain.safetensors"),
    "quantised-safetensors": ("mixed.safetensors", "mixed.safetensors"),
}
_MIXED = {"hidden__weight_dtype": "QINT8", "norm__weight_dtype": "FP16", "out__weight_dtype": "Q4_0"}


@cache
def _prepared():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        plain = randomised(model_of(directory, continue_train=True))
        mixed = randomised(model_of(directory, training=False, **_MIXED))
        for suffix in ("bin", "safetensors"):
            plain.save(directory / f"plain.{suffix}")
            mixed.save(directory / f"mixed.{suffix}")
        return (plain._model, mixed._model), {path.name: path.read_bytes() for path in directory.iterdir()}


def content_of(kind):
    return _prepared()[1][KINDS[kind][1]]


def _read_all(model, start):
    for name, source in start.sources.items():
        weight = model.graph.weights.get(name) or model.graph.weights[name.rpartition(":")[0]]
        source(0, weight.size)


def try_with(kind, directory, content):
    """How many of a float and a quantised model load it. Anything but an InputError propagates."""
    (models, files), (loaded, corrupt) = _prepared(), KINDS[kind]
    (directory / loaded).write_bytes(files[loaded])
    (directory / corrupt).write_bytes(content)
    count = 0
    for model in models:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", RuntimeWarning)
                warnings.simplefilter("ignore", UserWarning)
                _read_all(model, load_weights(model, directory / loaded, trains=True))
            count += 1
        except InputError:
            pass
    return count
