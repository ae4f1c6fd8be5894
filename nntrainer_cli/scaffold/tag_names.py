"""The names of integer tags, which a Hugging Face data set keeps apart from its rows."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.sources.corruption import report_corruption
from nntrainer_cli.data.tokenizer import read_json
from nntrainer_cli.system.extras import import_extra


def _read_info(path: Path) -> Any:
    """Return the description of the data set from a Parquet file's metadata, or from a dataset_info.json beside it."""
    if (info_path := path.with_name("dataset_info.json")).is_file():
        return read_json(info_path)
    if path.suffix.lower() != ".parquet":
        return {}
    origin = Origin(str(path))
    library = import_extra("arro3.io", origin.error)
    with report_corruption(origin, "Parquet"):
        metadata = library.read_parquet(path).schema.metadata
    return json.loads(metadata[b"huggingface"])["info"]


def find_tag_names(path: Path, keys: Sequence[str]) -> tuple[str, ...]:
    """Return the class names of the first of `keys` that the data set at `path` has. Empty if they are not known."""
    with suppress(LookupError, TypeError, ValueError):
        features = _read_info(path)["features"]
        columns = [features[key] for key in keys if key in features]
        return tuple(map(str, columns[0]["feature"]["names"]))
    return ()
