"""A language model from its config alone, for planning before any weight is downloaded."""

from pathlib import Path

import numpy as np

from nntrainer_cli.formats.sources import zeros
from nntrainer_cli.interchange.huggingface.directory import read_config
from nntrainer_cli.interchange.huggingface.family import family_of
from nntrainer_cli.interchange.huggingface.importing import Checkpoint
from nntrainer_cli.interchange.huggingface.tensors import by_tensor, whole_shape
from nntrainer_cli.interchange.huggingface.tokenizer_config import read_tokenizer_files
from nntrainer_cli.interchange.ir.result import compile_sections
from nntrainer_cli.interchange.ir.tensors import ExternalTensor
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.tensor import Shape

_STORAGE_BY_DTYPE = {"bfloat16": "BF16", "float16": "FP16"}


def _create_zero_tensor(shape: Shape, storage: str | None) -> ExternalTensor:
    if storage is None:
        return ExternalTensor(shape, zeros)
    source = Encoding(storage, shape).wrap_reader(lambda _, count: np.zeros(count, np.uint8), "")
    return ExternalTensor(shape, source)


def assume_checkpoint(directory: Path, name: str) -> Checkpoint:
    """Return the checkpoint that `directory/config.json` describes, with zeros in the `dtype` that it declares."""
    config = read_config(directory)
    graph = compile_sections(family_of(config).describe(config), name).graph
    storage = _STORAGE_BY_DTYPE.get(str(config.values.get("dtype") or config.values.get("torch_dtype")))
    tensors = {
        key: _create_zero_tensor(whole_shape(slices), storage) for key, slices in by_tensor(graph).items()
    }
    # `renamed` declares that the tensors already have the layers' layout.
    return Checkpoint(name, config, tensors, read_tokenizer_files(directory, config), [], renamed=str)
