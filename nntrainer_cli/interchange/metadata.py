"""The entry in an ONNX or TFLite model's metadata in which `export` leaves the class names and the preprocessing."""

import json
from pathlib import Path

from nntrainer_cli.data import Preprocessing
from nntrainer_cli.errors import InputError

METADATA_KEY = "nntrainer"


def parse_metadata(text: str | bytes, path: Path) -> Preprocessing:
    """`text` is the entry's JSON, from the model at `path`."""
    try:
        return Preprocessing.from_record(json.loads(text), METADATA_KEY)
    except (ValueError, RecursionError, InputError) as error:
        raise InputError(f"{path}: the metadata '{METADATA_KEY}' is corrupt: {error}") from None
