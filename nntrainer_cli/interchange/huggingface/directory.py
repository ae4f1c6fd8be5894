"""Finding a model's directory, and opening its tensors."""

import os
from pathlib import Path

from nntrainer_cli.data.tokenizer import read_json
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.safetensors import open_safetensors
from nntrainer_cli.interchange.huggingface.family import Config
from nntrainer_cli.interchange.huggingface.multimodal import extract_text_config
from nntrainer_cli.interchange.ir.tensors import ExternalTensor

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def read_config(directory: Path) -> Config:
    path = directory / "config.json"
    if not os.path.isfile(path):
        raise InputError(f"{directory}: has no config.json; expected the directory of a Hugging Face model")
    return extract_text_config(Config(read_json(path), str(path), directory))


def weight_paths(directory: Path) -> list[Path]:
    if os.path.exists(directory / WEIGHTS_FILE):
        return [directory / WEIGHTS_FILE]
    if not os.path.exists(directory / INDEX_FILE):
        raise InputError(
            f"{directory}: has neither {WEIGHTS_FILE} nor {INDEX_FILE}. A .bin or .pt file can run code "
            f"when it is read, "
            "so save the model as safetensors"
        )
    shards = read_json(directory / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(s, str) and s == Path(s).name for s in shards.values()
    ):
        raise InputError(
            f"{directory / INDEX_FILE}: expected a 'weight_map' from tensors to files in this directory"
        )
    return [directory / name for name in dict.fromkeys(shards.values())]


def open_tensors(paths: list[Path]) -> dict[str, ExternalTensor]:
    tensors = {}
    for file, _ in map(open_safetensors, paths):
        for name, stored in file.tensors.items():
            if name in tensors:
                raise InputError(f"{file.path}: '{name}' is in another shard too")
            if stored.dtype[0] in "IU" and name.endswith("weight"):
                raise InputError(f"{file.path}: '{name}' holds {stored.dtype} codes; use the float weights")
            tensors[name] = ExternalTensor(stored.shape, file.source(name))
    return tensors
