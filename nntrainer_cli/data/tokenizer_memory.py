"""An upper bound on a tokenizer's memory, from its file and without loading it."""

import re
from contextlib import suppress
from pathlib import Path

from nntrainer_cli.system import overheads

_CHUNK_BYTES, _OVERLAP_BYTES = 64 << 10, 64
#: Keys that only these models have. Older files do not name their model's type.
_MODEL_KEYS = {"UNIGRAM": re.compile(rb'"unk_id"\s*:'), "BPE": re.compile(rb'"merges"\s*:\s*\[')}
_BYTES_PER_STRING = {
    "UNIGRAM": overheads.BYTES_PER_UNIGRAM_STRING,
    "BPE": overheads.BYTES_PER_BPE_STRING,
    "WORDPIECE": overheads.BYTES_PER_WORDPIECE_STRING,
}


def scan_tokenizer_file(directory: Path) -> tuple[str, int, int]:
    """Return the model type, the number of JSON strings and the size in bytes of `directory/tokenizer.json`.

    The strings are its tokens and merges. The size alone says little, since it depends on the indentation.
    A file that cannot be read counts as empty, and loading it reports the error.
    """
    path, model_types = directory / "tokenizer.json", set[str]()
    quote_count, size_bytes, overlap = 0, 0, b""
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                quote_count += chunk.count(b'"')
                size_bytes += len(chunk)
                model_types.update(name for name, key in _MODEL_KEYS.items() if key.search(overlap + chunk))
                overlap = chunk[-_OVERLAP_BYTES:]
    return (
        next((name for name in _MODEL_KEYS if name in model_types), "WORDPIECE"),
        quote_count // 2,
        size_bytes,
    )


def estimate_tokenizer_bytes(directory: Path) -> tuple[int, int]:
    """Return what the loaded vocabulary keeps resident, and how much more loading it takes."""
    model_type, string_count, size_bytes = scan_tokenizer_file(directory)
    loading_bytes = size_bytes + overheads.LOADING_BYTES_PER_TOKENIZER_STRING * string_count
    return _BYTES_PER_STRING[model_type] * string_count, loading_bytes
