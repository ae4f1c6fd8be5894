"""Corrupt weight files load or give an InputError, and nothing else."""

import json
import random

import pytest

from tests.formats.specimens import KINDS, content_of, try_with

INSERTS = [b"\0", b"\xff\xff\xff\x7f", b"\x00\x7c", b"\x7f", b"adam", b"9", b"0", b"-", b"]", b'"', b""]
VALUES = [
    None,
    True,
    -1,
    0,
    2**64,
    1.5,
    "",
    "F16",
    "QINT8",
    "Q4_0",
    "U8",
    [],
    [0],
    [2**62] * 9,
    [[]],
    [1, 0],
    {},
]


@pytest.mark.parametrize("kind", KINDS)
def test_mutated_bytes(tmp_path, kind):
    assert try_with(kind, tmp_path, content_of(kind)) >= 1
    draws, loads = random.Random(0), 0
    for _ in range(120):
        content = bytearray(content_of(kind))
        for _ in range(draws.randint(1, 2)):
            start, inserted = draws.randint(0, len(content)), draws.choice([*INSERTS, draws.randbytes(2)])
            content[start : start + draws.choice([len(inserted)] * 4 + [0, 10**6])] = inserted
        loads += try_with(kind, tmp_path, content)
    assert loads < 2 * 120


def variants(node):
    """The JSON value with each of its parts, in turn, replaced by each of VALUES."""
    yield from VALUES
    if isinstance(node, dict):
        for key, child in node.items():
            if key == "nntrainer":
                yield from (node | {key: json.dumps(other)} for other in variants(json.loads(child)))
            yield from (node | {key: other} for other in variants(child))


@pytest.mark.parametrize("kind", ["side-file", "quantised-safetensors"])
def test_mutated_fields(tmp_path, kind):
    content = content_of(kind)
    end = 8 + int.from_bytes(content[:8], "little")
    loads = []
    for variant in variants(json.loads(content if kind == "side-file" else content[8:end])):
        text = json.dumps(variant).encode()
        whole = text if kind == "side-file" else len(text).to_bytes(8, "little") + text + content[end:]
        loads.append(try_with(kind, tmp_path, whole))
    assert 0 in loads and 2 in loads
