"""The table of overheads bounds what this Python's objects take."""

import json
import subprocess
import sys

import pytest

from nntrainer_cli.data.tokenizer_memory import estimate_tokenizer_bytes, scan_tokenizer_file
from tests.support import ROOT, needs_native

#: 60,000 tokens of two to twelve characters.
TOKENS = [f"{index * 2654435761 % 2**48:012x}"[: 2 + index % 7] + f"{index:x}" for index in range(60_000)]
TOKENS = list(dict.fromkeys(TOKENS))


def write_tokenizer(directory, model_type, indent=None):
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(["?", *"abcdef", *TOKENS]))}
    if model_type == "BPE":
        merges = [[token, "a"] for token in TOKENS[:20_000]]
        for token, suffix in merges:
            vocabulary.setdefault(token + suffix, len(vocabulary))
        model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    else:
        model = {"type": "WordPiece", "vocab": vocabulary, "unk_token": "?"}
        model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    directory.mkdir(exist_ok=True)
    content = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (directory / "tokenizer.json").write_text(json.dumps(content, indent=indent))
    return directory


@pytest.mark.parametrize("model_type", ["BPE", "WORDPIECE"])
def test_a_tokenizers_estimate_does_not_depend_on_indentation(model_type, tmp_path):
    compact, indented = (write_tokenizer(tmp_path / str(indent), model_type, indent) for indent in (None, 4))
    assert scan_tokenizer_file(compact)[0] == model_type
    assert estimate_tokenizer_bytes(compact)[0] == estimate_tokenizer_bytes(indented)[0] > 200 * len(TOKENS)


def test_a_unigram_tokenizer_is_recognised_without_its_type(tmp_path):
    assert estimate_tokenizer_bytes(tmp_path) == (0, 0)
    (tmp_path / "tokenizer.json").write_text('{"model": {"unk_id": 0, "vocab": [["merges", -1.0]]}}')
    assert scan_tokenizer_file(tmp_path)[:2] == ("UNIGRAM", 4)


@needs_native
@pytest.mark.slow
def test_no_size_of_an_object_is_over_its_entry(tmp_path):
    """The entries for mapped libraries vary with the page cache, so whole runs check them, as a sum."""
    tokenizers = [write_tokenizer(tmp_path / name, name) for name in ("BPE", "WORDPIECE")]
    command = [sys.executable, "-m", "benchmarks.overheads", "--tokenizer", *tokenizers]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    object_rows = [
        row for row in result.stdout.splitlines() if row.startswith(("BYTES_PER_", "LOADING_BYTES"))
    ]
    assert len(object_rows) > 10, result.stderr
    assert not [row for row in object_rows if row.endswith("over")]
    failures = [line for line in result.stderr.splitlines() if "No module named" not in line]
    assert not [line for line in failures if "mpiexec" not in line]
