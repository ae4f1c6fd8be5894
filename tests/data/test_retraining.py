"""The preprocessing belongs to the weights."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nntrainer_cli import Model
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.formats.weights import stored_preprocessing
from tests.support import nntrainer, write_ini
from tests.training.runs import settings, weights_in

MODEL = """
    [Model]
    epochs = 12
    batch_size = 12
    loss = cross
    [Optimizer]
    type = adam
    learning_rate = 0.05
    [train_set]
    type = csv
    path = first.csv
    normalize = true
    [test_set]
    type = csv
    path = first.csv
    [body]
    type = fully_connected
    input_shape = 2
    unit = 8
    activation = tanh
    [head]
    type = fully_connected
    unit = 3
    activation = softmax
"""
CENTRES = {"ash": (100, 5), "elm": (140, 5), "oak": (120, 9)}


def write_table(name, kinds, header="girth,height,label", renamed=None):
    offset = 0 if name == "first.csv" else 0.25  # so that no row is a copy of one in the test set
    lines = [header]
    for index, kind in enumerate(kinds):
        girth, height = CENTRES[kind]
        row = {"girth": girth + index % 5 + offset, "height": height + index % 4 / 10}
        row["label"] = (renamed or {}).get(kind, kind)
        lines.append(",".join(str(row[column]) for column in header.split(",")))
    Path(name).write_text("\n".join(lines) + "\n")


@pytest.fixture(autouse=True)
def trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_ini(tmp_path, MODEL)
    write_table("first.csv", [*CENTRES] * 12)
    assert nntrainer("train", "model.ini", "--save", "w.safetensors", "--json").json["test"]["accuracy"] == 1


def retrain(*options, weights="w.safetensors", status=0, **keys):
    """One epoch at rate 0 on new.csv."""
    keys = {"train_set__path": "new.csv", "optimizer__learning_rate": 0, "epochs": 1} | keys
    start = ["--weights", weights] if weights else []
    return nntrainer(
        "train",
        "model.ini",
        *start,
        "--save",
        "new.safetensors",
        "--json",
        *settings(**keys),
        *options,
        status=status,
    )


def record(name="new.safetensors"):
    return Preprocessing.from_record(stored_preprocessing(Path(name)), name).to_keys()


@pytest.mark.parametrize(
    ("kinds", "header", "keys"),
    [
        ([*CENTRES] * 3, "label,height,girth", {}),
        ([*CENTRES] * 3, "girth,height,label", {"train_set__features": "Height, girth"}),
        ([*CENTRES] * 3, "girth,height,label", {"train_set__classes": "oak, elm, ash"}),
        ([*CENTRES] * 3, "girth,height,label", {"test_set__features": "height, girth"}),
        (["ash"] * 30 + ["elm", "oak"], "girth,height,label", {}),
        (["oak", "elm"] * 4, "girth,height,label", {}),
    ],
)
def test_new_data_is_treated_as_the_first_was(kinds, header, keys):
    write_table("new.csv", kinds, header)
    outcome = retrain(**keys)
    assert outcome.json["train"]["accuracy"] == outcome.json["test"]["accuracy"] == 1
    assert "warning" not in outcome.err and record() == record("w.safetensors")


def test_eval_scores_the_validation_rows_of_training():
    write_table("new.csv", ["oak", "elm", "ash", "oak"] * 10)
    Path("model.ini").write_text(
        Path("model.ini").read_text().replace("[test_set]\ntype = csv\npath = first.csv", "")
    )
    keys = settings(train_set__path="new.csv", train_set__valid_split=0.3, save_path="split.bin", epochs=1)
    valid = nntrainer("train", "model.ini", *keys, "--seed", 3, "--json").json["valid"]
    assert nntrainer("eval", "model.ini", *keys, "--json").json["loss"] == valid["loss"]
    assert (
        "may have trained on these" in nntrainer("eval", "model.ini", *keys, "--weights", "w.safetensors").err
    )


def test_the_api_keeps_it_too():
    write_table("new.csv", ["oak", "elm"] * 4, "height,girth,label")
    model = Model.load("model.ini", {"train_set.path": "new.csv", "optimizer.learning_rate": 0})
    assert model.load_weights("w.safetensors").train(epochs=1).test.accuracy == 1


def test_a_key_asks_to_refit_one_part_and_the_run_says_so():
    write_table("new.csv", ["ash"] * 5, "height,girth,label")
    assert "the statistics are fitted again" in retrain(train_set__refit="statistics").err
    assert record()["mean"][0] == pytest.approx(102.25)
    assert (record()["features"], record()["classes"]) == (["girth", "height"], [*CENTRES])
    keys = settings(train_set__path="new.csv", train_set__refit="statistics")
    assert nntrainer("eval", "model.ini", "--weights", "w.safetensors", *keys, "--json").json["accuracy"] == 1


def test_a_key_that_contradicts_the_weights_is_named_with_the_hint():
    write_table("new.csv", [*CENTRES])
    outcome = retrain(train_set__scale=2)
    assert "trained with no scale" in outcome.err and "refit = statistics" in outcome.err
    assert outcome.json["test"]["accuracy"] == 1
    assert (
        "no scale"
        in nntrainer(
            "infer", "model.ini", "new.csv", "--weights=w.safetensors", "--set=train_set.scale=2"
        ).err
    )


def test_other_columns_need_a_key():
    Path("new.csv").write_text(Path("first.csv").read_text().replace("girth", "waist"))
    assert "refit = columns" in retrain(status=2).err
    assert retrain(train_set__refit="columns", test_set__path="new.csv").json["test"]["accuracy"] == 1


@pytest.mark.parametrize("renamed", [{"oak": "yew"}, {"oak": "elm"}])
def test_a_new_head_gets_new_classes_and_the_body_keeps_its_input(renamed):
    write_table("new.csv", ["oak"] * 9 + [*CENTRES], "height,girth,label", renamed)
    classes = sorted({"ash", "elm", renamed["oak"]})
    keys = {"test_set__path": "new.csv", "head__unit": len(classes)}
    assert "--skip-weights" in retrain(status=2, **keys).err
    retrain("--skip-weights", "head", **keys)
    assert record() == record("w.safetensors") | {"classes": classes}


def test_a_backbone_brings_its_preprocessing():
    write_table("new.csv", ["oak", "elm"] * 4, "height,girth,label")
    text = MODEL.partition("[body]")[0] + "[base]\n    backbone = model.ini\n    weights = w.safetensors\n"
    outer = write_ini(".", text, "outer.ini")
    keys = settings(train_set__path="new.csv", optimizer__learning_rate=0, epochs=1)
    assert nntrainer("train", outer, *keys, "--json").json["test"]["accuracy"] == 1
    assert nntrainer("eval", outer, *keys, "--json").json["accuracy"] == 1


def test_a_resumed_run_keeps_what_it_inherited_without_the_first_weights():
    write_table("new.csv", ["oak", "elm"] * 4, "height,girth,label")
    retrain()
    outcome = retrain("--resume", weights=None, epochs=2)
    assert "resuming" in outcome.err and outcome.json["test"]["accuracy"] == 1
    assert record() == record("w.safetensors")


def test_what_is_lost_is_not_guessed_from_the_training_file():
    nntrainer("export", "model.ini", "--weights", "w.safetensors", "-o", "w.bin")
    Path("w.bin.json").unlink()
    for command in (["eval"], ["infer", "first.csv"], ["train"], ["export", "-o", "w.onnx"]):
        message = nntrainer(command[0], "model.ini", *command[1:], "--weights", "w.bin", status=2).err
        assert "w.bin has no stored preprocessing" in message
    stored = record("w.safetensors")
    keys = {f"train_set__{key}": ", ".join(map(str, stored[key])) for key in ("mean", "std")}
    command = [
        "eval",
        "model.ini",
        "--weights",
        "w.bin",
        "--json",
        *settings(train_set__normalize="false", **keys),
    ]
    assert "its classes and columns are not known" in nntrainer(*command).err
    outcome = nntrainer(
        *command, *settings(train_set__features="girth, height", train_set__classes="ash, elm, oak")
    )
    assert outcome.json["accuracy"] == 1 and not outcome.err


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_an_adapter_is_added_to_a_trained_layer(suffix):
    nntrainer("train", "model.ini", "--save", f"base.{suffix}")
    write_table("new.csv", [*CENTRES])
    outcome = retrain(weights=f"base.{suffix}", body__lora_rank=2)
    assert outcome.json["test"]["accuracy"] == 1 and "warning" not in outcome.err
    before, after = weights_in(Path("w.safetensors")), weights_in(Path("new.safetensors"))
    assert (after["body:weight"] == before["body:weight"]).all() and after["body:loraB"].any()
    Path("new.safetensors").rename("adapted.safetensors")
    assert "'body:lora*'" in retrain(weights="adapted.safetensors", body__lora_rank=3, status=2).err


NUMBERED = """
    [Model]
    loss = cross
    save_path = n.bin
    [train_set]
    type = {type}
    path = {path}
    [pixels]
    type = flatten
    input_shape = 1:2:6
    activation = softmax
"""


@pytest.mark.parametrize("pattern", ["{}", "{:02}"])
def test_directory_2_is_class_2_unless_the_weights_stored_another_order(pattern):
    """The model's answer is the place of the bright pixel."""
    images = 255 * np.eye(12, dtype=np.uint8).reshape(12, 2, 6)
    np.savez("d.npz", x=images, y=np.arange(12))
    for index, pixels in enumerate(images):
        (directory := Path("photos", pattern.format(index))).mkdir(parents=True)
        Image.fromarray(pixels).save(directory / "a.png")

    def accuracy(data):
        return nntrainer("eval", "n.ini", "--data", data, "--json").json["accuracy"]

    write_ini(".", NUMBERED.format(type="images", path="photos"), "n.ini")
    assert nntrainer("train", "n.ini", "--json").json["train"]["accuracy"] == accuracy("d.npz") == 1
    stored = json.loads(Path("n.bin.json").read_text())
    stored["preprocessing"]["heads"][0]["classes"] = sorted(map(str, range(12)))
    Path("n.bin.json").write_text(json.dumps(stored))
    assert accuracy("photos") == accuracy("d.npz") == 2 / 12
    nntrainer("train", "n.ini", *settings(train_set__type="numpy", train_set__path="d.npz"))
    (Path("photos", pattern.format(3)) / "a.png").unlink()
    assert accuracy("photos") == 1


@pytest.mark.parametrize("classes", ["ash, birch, elm, oak", "oak, yew, elm, fir, ash", "oak, ash"])
def test_a_resized_head_keeps_its_classes_by_name(classes):
    names = classes.split(", ")
    write_table("new.csv", [name for name in CENTRES if name in names] * 4)
    result = retrain(test_set__path="new.csv", head__unit=len(names), train_set__classes=classes)
    assert result.json["test"]["accuracy"] == 1
    assert record() == record("w.safetensors") | {"classes": names}
    old, new = weights_in(Path("w.safetensors")), weights_in(Path("new.safetensors"))
    for key in ("head:weight", "head:bias"):
        old_columns = dict(zip(CENTRES, old[key].reshape(-1, 3).T, strict=True))
        for name, column in zip(names, new[key].reshape(-1, len(names)).T, strict=True):
            expected = old_columns.get(name, sum(old_columns.values()) / 3)
            np.testing.assert_allclose(column, expected, atol=1e-6)


def test_a_resized_head_learns_the_new_class():
    write_table("new.csv", [*CENTRES] * 12)
    with Path("new.csv").open("a") as file:
        file.writelines(f"{120 + index},1,birch\n" for index in range(12))
    assert "list all in 'classes'" in retrain(status=2).err
    keys = {"test_set__path": "new.csv", "head__unit": 4, "train_set__classes": "ash, birch, elm, oak"}
    assert retrain(optimizer__learning_rate=0.05, epochs=10, **keys).json["test"]["accuracy"] == 1
    retrain("--skip-weights", "head", **keys)
    assert not weights_in(Path("new.safetensors"))["head:bias"].any()
