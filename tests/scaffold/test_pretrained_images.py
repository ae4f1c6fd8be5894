"""`init --from` for images."""

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from tests.interchange.huggingface.encoders import tiny
from tests.interchange.huggingface.encoders.support import assert_outputs, checkpoint, reference
from tests.support import nntrainer


def photos(directory):
    for name in ("a", "b"):
        paths = tiny.write_images(directory / "photos" / name)
    (directory / "t.csv").write_text(
        "photo,label\n" + "".join(f"{path},{n % 2}\n" for n, path in enumerate(paths * 2))
    )
    return paths


@pytest.mark.parametrize(
    ("name", "data"), [("dinov2, bare", "photos"), ("dinov2, bare", "t.csv"), ("resnet, basic", "photos")]
)
def test_the_new_head_reads_what_the_published_model_gives(name, data, tmp_path):
    paths, model = photos(tmp_path), tmp_path / "out/model.ini"
    crop = "--set", "train_set.fit=shortest_side"
    nntrainer("init", tmp_path / data, "--from", checkpoint(tmp_path, name), "-o", model.parent, *crop)
    nntrainer("train", model, "--epochs", 1)
    saved = {name for name in load_file(model.with_suffix(".safetensors")) if ":moving_" not in name}
    assert saved == {"output:weight", "output:bias"}
    inputs = paths if data == "photos" else [tmp_path / data]
    nntrainer("infer", model, *inputs, "--embeddings", "-o", tmp_path / "e.npy")
    assert_outputs(np.load(tmp_path / "e.npy")[:4], reference(name)["outputs"])


@pytest.mark.parametrize("data", ["photos", "t.csv"])
def test_by_default_the_edges_of_an_image_are_seen(data, tmp_path):
    photos(tmp_path)
    model, pixels = tmp_path / "out/model.ini", np.zeros((60, 200, 3), np.uint8)
    nntrainer("init", tmp_path / data, "--from", checkpoint(tmp_path, "resnet, basic"), "-o", model.parent)
    assert "warning" not in nntrainer("train", model, "--epochs", 1).err
    Image.fromarray(pixels).save(tmp_path / "plain.png")
    pixels[:, :10] = 255
    Image.fromarray(pixels).save(tmp_path / "marked.png")
    inputs = [tmp_path / "plain.png", tmp_path / "marked.png"]
    nntrainer("infer", model, *inputs, "--embeddings", "-o", tmp_path / "e.npy")
    assert np.ptp(np.load(tmp_path / "e.npy"), axis=0).max() > 1e-3


def test_adapters_on_a_quantised_classifier_that_loses_its_head(tmp_path):
    photos(tmp_path)
    nntrainer("import", checkpoint(tmp_path, "vit"), "-o", tmp_path / "base", "--quantize", "Q8_0")
    options = "--set", "model.lora_rank=2", "-o", tmp_path / "out"
    nntrainer("init", tmp_path / "photos", "--from", tmp_path / "base", *options)
    nntrainer("train", tmp_path / "out/model.ini", "--epochs", 2)
    saved = load_file(tmp_path / "out/last.safetensors")
    assert saved["output:weight"].shape == (32, 2) and saved["output:weight"].dtype == np.float32
    assert saved["encoder.layer.0.output.dense:loraB"].any() and len(saved) == 2 + 2 * 6 * 2
    again = nntrainer(
        "init", tmp_path / "photos", "--from", tmp_path / "out", "-o", tmp_path / "more", status=2
    )
    assert "holds only the layers that were tuned" in again.err
    rejection = nntrainer(
        "init", tmp_path / "photos", "--from", checkpoint(tmp_path, "resnet"), *options, "--force", status=2
    )
    assert "is no transformer" in rejection.err
