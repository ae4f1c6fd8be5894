"""`tie_word_embeddings` in a checkpoint that stores the output head too."""

import numpy as np

from nntrainer_cli.interchange.huggingface.family import Config, Family, Tensors
from nntrainer_cli.interchange.ir.tensors import ExternalTensor

_HEAD = "lm_head.weight"
_CHUNK_ROWS = 256


def _are_equal(first: ExternalTensor, second: ExternalTensor) -> bool:
    if first.shape != second.shape:
        return False
    row_count = first.shape[0]
    chunks = (range(start, min(start + _CHUNK_ROWS, row_count)) for start in range(0, row_count, _CHUNK_ROWS))
    return all(np.array_equal(first.rows(rows).whole(), second.rows(rows).whole()) for rows in chunks)


def resolve_tied_head(family: Family, config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """As in Transformers, a head that differs from the embedding unties them, and a head alone serves as both."""
    embedding_layer = family.describe(config)["lm_head"]["shared_from"]
    if not embedding_layer or _HEAD not in tensors or len(tensors[_HEAD].shape) != 2:
        return config, tensors
    name = f"{embedding_layer}.weight"
    embedding = tensors.get(name) or tensors.get(name.partition(".")[2])
    if embedding is None:
        return config, tensors | {name: tensors[_HEAD]}
    if _are_equal(embedding, tensors[_HEAD]):
        return config, tensors
    return Config({**config.values, "tie_word_embeddings": False}, config.origin, config.directory), tensors
