"""A base model is identified by all of its bytes, as they were loaded."""

import json
import os
import zlib

import pytest

from nntrainer_cli import Model
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.safetensors import open_safetensors
from nntrainer_cli.training.trainer import Trainer
from tests.support import nntrainer, write_ini
from tests.training.runs import UNCOUPLED, write_run

#: Large enough that samples of 64 bytes leave gaps.
BASE = UNCOUPLED.replace("[classes]", "[wide]\n    type = fully_connected\n    unit = 2000\n    [classes]")
TUNED = """
    [Model]
    extends = model.ini
    weights = base.safetensors
    save_path = tuned.safetensors
    freeze = conv, wide
    epochs = 1
"""


@pytest.fixture
def tuned(tmp_path):
    nntrainer("train", write_run(tmp_path, BASE), "--steps", 1, "--save", tmp_path / "base.safetensors")
    return write_ini(tmp_path, TUNED, "tuned.ini")


def flip_unsampled_bit(path):
    """Return the content of `path` with the lowest bit of one weight changed, between two samples."""
    content = bytearray(path.read_bytes())
    stride = len(content) // 2048
    start = open_safetensors(path)[0].tensors["wide:weight"].offset_bytes
    content[next(offset for offset in range(start, len(content), 4) if offset % stride >= 64)] ^= 1
    return bytes(content)


def replace_file(path, content):
    path.with_name("new").write_bytes(content)
    os.replace(path.with_name("new"), path)


def test_a_base_that_differs_in_one_bit_is_rejected(tuned, tmp_path):
    nntrainer("train", tuned, "--steps", 2)
    replace_file(tmp_path / "base.safetensors", flip_unsampled_bit(tmp_path / "base.safetensors"))
    assert "is not the file that training started from" in nntrainer("eval", tuned, status=2).err
    assert "[model] weights" in nntrainer("train", tuned, "--resume", status=2).err


@pytest.mark.parametrize("in_place", [False, True])
def test_a_save_records_the_base_that_was_loaded(tuned, tmp_path, monkeypatch, in_place):
    base, update = tmp_path / "base.safetensors", Trainer.update
    original = base.read_bytes()
    other = original[:-4] + bytes(4)

    def replace_base_and_update(*arguments):
        (type(base).write_bytes if in_place else replace_file)(base, other)
        return update(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "update", replace_base_and_update)
        nntrainer("train", tuned)
    nntrainer("eval", tuned, status=2)
    replace_file(base, original)
    nntrainer("eval", tuned)


def test_a_base_that_is_replaced_between_the_check_and_the_load_is_rejected(tuned, tmp_path):
    nntrainer("train", tuned)
    model = Model.load(tuned).load_weights(tmp_path / "tuned.safetensors")
    replace_file(tmp_path / "base.safetensors", flip_unsampled_bit(tmp_path / "base.safetensors"))
    with pytest.raises(InputError, match="replaced while it was in use"):
        model.get_weights()


def test_the_record_names_the_size_and_the_checksum_of_the_whole_file(tuned, tmp_path):
    nntrainer("train", tuned)
    record = json.loads(open_safetensors(tmp_path / "tuned.safetensors")[1]["nntrainer"])
    content, (size, _, checksum) = (tmp_path / "base.safetensors").read_bytes(), record["base"].split("-")
    assert (int(size), int(checksum, 16)) == (len(content), zlib.crc32(content))
