"""Published encoders against the numbers that references.json records. They skip where the Hub rejects."""

import numpy as np
import pytest

from tests.interchange.huggingface.encoders import tiny
from tests.interchange.huggingface.encoders.support import assert_outputs, reference
from tests.oracles import download_or_skip
from tests.support import ROOT, measured, needs_native, nntrainer, nntrainer_process

pytestmark = [needs_native, pytest.mark.slow]
MINI_LM, DINO, TIMM, _ = tiny.PUBLISHED


def downloaded(name, directory):
    download_or_skip(name)
    nntrainer("import", f"hf:{name}", "-o", directory / "base")
    return directory / "base/model.ini"


@pytest.mark.parametrize("name", tiny.PUBLISHED)
def test_outputs(name, tmp_path):
    model, images = downloaded(name, tmp_path), tiny.write_images(tmp_path / "pictures", 6)
    inputs = (
        [f"--text={text}" for text in tiny.TEXTS] if tiny.reads_text(name) else images[: 1 + (name != TIMM)]
    )
    nntrainer("infer", model, *inputs, "-o", tmp_path / "y.npy")
    assert_outputs(np.load(tmp_path / "y.npy"), reference(name)["outputs"])


@pytest.mark.parametrize("name", [MINI_LM, DINO])
def test_lora_in_160_mib(name, tmp_path):
    model, data, options = downloaded(name, tmp_path), tmp_path / "photos", []
    if name == MINI_LM:
        data, options = tmp_path / "t.csv", ["--label", "score"]
        data.write_bytes(b"".join((ROOT / "datasets/reviews/train.csv").read_bytes().splitlines(True)[:19]))
    else:
        for label in "ab":
            for spare in tiny.write_images(data / label)[2:]:
                spare.unlink()
    options += ["--set", "model.lora_rank=8", "--memory-budget", "160MiB"]
    nntrainer_process("init", data, "--from", model, "-o", tmp_path / "out", *options)
    outcome, peak_bytes = measured("train", tmp_path / "out/model.ini", "--steps", 1, "--json")
    assert outcome.json["steps"] == 1 and peak_bytes <= 160 << 20
