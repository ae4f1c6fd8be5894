"""Personalising a pretrained model on directories of photos, from the import to the export."""

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

from tests.interchange.support import VERIFY, Graph, resnet
from tests.support import ROOT, nntrainer, nntrainer_process, write_ini

CONFIGS = ROOT / "configs" / "photos"
COLOURS = {"grass": (40, 200, 40), "sky": (60, 90, 230), "tomato": (230, 50, 30)}


def write_photos(directory, count, random):
    for name, colour in COLOURS.items():
        (directory / name).mkdir(parents=True)
        for index in range(count):
            pixels = np.clip(colour + random.normal(0, 25, (24, 30, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(directory / name / f"{index}.{('jpg', 'png')[index % 2]}")


def test_the_shipped_recipe_on_a_tiny_pretrained_model(tmp_path):
    graph, random = Graph((3, 16, 16)), np.random.default_rng(0)
    nntrainer("import", graph.save(tmp_path / "tiny.onnx", resnet(graph)), "-o", tmp_path / "tiny", VERIFY)
    write_photos(tmp_path / "train", 12, random)
    write_photos(tmp_path / "test", 3, random)
    text = f"""
        [model]
        extends = "{CONFIGS / "personalise.ini"}"
        epochs = 30
        save_path = mine.safetensors
        memory_budget = 8GiB  # it would count all of the process that runs the tests
        [LearningRateScheduler]
        max_learning_rate = 0.05
        [train_set]
        path = train
        [test_set]
        path = test
        [resnet]
        backbone = tiny/model.ini
        weights = tiny/model.safetensors
        output_layer = avgpool
        unfreeze = layer1.0.*
        [head]
        unit = 3
    """
    ini = write_ini(tmp_path, text)
    assert nntrainer("train", ini, "--json").json["test"]["accuracy"] == 1
    before, after = (
        load_file(tmp_path / "tiny" / "model.safetensors"),
        load_file(tmp_path / "mine.safetensors"),
    )
    assert before.keys() ^ after.keys() == {"fc:weight", "fc:bias", "head:weight", "head:bias"}
    moved = {name for name in before.keys() & after.keys() if not np.array_equal(before[name], after[name])}
    assert moved == {"layer1.0.conv1:filter"}
    assert "sky" in nntrainer("infer", ini, tmp_path / "test" / "sky" / "0.jpg", "--top", 1).out.split()
    assert "mean, std" in nntrainer("export", ini, "-o", tmp_path / "mine.onnx").err


def test_the_shipped_recipe_fits_its_budget_and_trains_the_last_block():
    report = nntrainer_process("inspect-memory", CONFIGS / "personalise.ini", "--json").json
    assert report["predicted_peak_rss_bytes"] <= 192 << 20
    moments = {
        tensor["name"].partition(":")[0] for tensor in report["tensors"] if tensor["kind"] == "optimizer"
    }
    assert moments == {"head", *(f"layer4.1.{name}" for name in ("conv1", "bn1", "conv2", "bn2"))}
