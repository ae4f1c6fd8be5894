"""Tables that name images and audio files, and `init` for those, for audio files and for masks."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from nntrainer_cli import Model
from nntrainer_cli.errors import InputError
from tests.data.support import load_all, signature
from tests.data.test_audio import save as save_sound
from tests.data.test_audio import tone
from tests.data.test_masks import COLOURS
from tests.data.test_masks import save as save_picture
from tests.support import ROOT, at_minimum, compiled, nntrainer, write_ini

ROWS = range(24)
MODEL = replace(
    signature("1 2000 1:4:4", "2 1 3"), heads={"out0": "classes", "out1": "values", "out2": "classes"}
)
KEYS = {
    **{"type": "files", "path": "t.csv", "pictures": "photo", "sounds": "clip", "sample_rate": 8000},
    **{"features": "age", "label": "pitch", "head_labels": "out1:level, out2:third"},
}
INI = """
[model]
epochs = 40
batch_size = 8
save_path = w.safetensors
label_layers = tags, size
[optimizer]
type = adam
learning_rate = 0.1
[train_set]
type = files
path = t.csv
pictures = photo
features = age
normalize = true
label = bright, old
head_labels = size:level
keep = photo
[picture]
type = input
input_shape = 1:4:4
flatten = true
[numbers]
type = input
input_shape = 1
[both]
type = concat
input_layers = picture, numbers
axis = 3
[tag_scores]
type = fully_connected
unit = 2
[tags]
type = cross_sigmoid
[size_value]
type = fully_connected
input_layers = both
unit = 1
[size]
type = mse
loss_weight = 0.5
"""


def level(row):
    return 40 + 160 * (row % 2) + row


@pytest.fixture
def table(tmp_path):
    lines = ["photo,clip,age,pitch,level,third,bright,old,site"]
    for n in ROWS:
        save_picture(tmp_path / f"files/{n}.png", np.full((8, 8), level(n), np.uint8))
        save_sound(tmp_path / f"files/{n}.wav", tone((300, 2000)[n // 2 % 2] + n))
        labels = f"{('low', 'high')[n // 2 % 2]},{level(n) / 255},{'cab'[n % 3]},{n % 2},{n >= 12:d}"
        lines.append(f"files/{n}.png,files/{n}.wav,{n},{labels},s{n % 4}")
    (tmp_path / "t.csv").write_text("\n".join(lines) + "\n")
    return tmp_path / "t.csv"


def test_every_input_and_label_stays_with_its_row(table):
    table.write_text(table.read_text().replace("files/3.png", "files\\3").replace("5,low", "5,"))
    keys = KEYS | {"group": "site", "valid_split": 0.25, "skip_unlabelled": "true", "picture_std": 0.5}
    sets, stored = load_all(table.parent, MODEL, train=keys)
    seen = []
    for arrays in sets.values():
        for age, clip, photo, pitch, value, third in zip(*arrays, strict=True):
            seen.append(n := int(age.item()))
            np.testing.assert_allclose(clip.ravel(), tone((300, 2000)[n // 2 % 2] + n), atol=1e-4)
            np.testing.assert_allclose([photo.mean() / 2, value.item()], level(n) / 255, rtol=1e-6)
            assert stored.keys["classes"][pitch.argmax()] == ("low", "high")[n // 2 % 2]
            assert stored.keys["head_classes"][third.argmax()] == f"out2:{'cab'[n % 3]}"
    assert sorted(seen) == [n for n in ROWS if n != 5]


@pytest.mark.parametrize(
    ("old", "new", "keys", "message"),
    [
        ("files/3.png", "gone.png", {}, "row 5, column 'photo': 'gone.png' is no file in"),
        ("files/3.png", "", {}, "row 5, column 'photo': the file's name is missing"),
        ("files/3.wav", "files/3.png", {}, "row 5, column 'clip': .*3.png: is empty, or not audio"),
        (",c,1,0,s3", ",,1,0,s3", {}, "row 5, column 'third': the label is missing"),
        ("", "", {"head_labels": "out1:level"}, "such as 'out2:COLUMN'"),
        ("", "", {"pictures": "photo, other"}, "the model has 3 input"),
        ("", "", {"window": 2}, "a sample in each row"),
    ],
)
def test_mistakes(table, old, new, keys, message):
    table.write_text(table.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        load_all(table.parent, MODEL, train=KEYS | keys)


def test_no_output_lands_on_a_file_that_the_table_names(table):
    ini, image = write_ini(table.parent, INI), table.parent / "files/3.png"
    before = image.read_bytes()
    assert "train_set" in nntrainer("train", ini, "--plot", image, status=2).err
    assert image.read_bytes() == before
    curves = shutil.copy(image, table.parent / "files/curves.png")
    assert not compiled(ini).data.section_reading(curves)


def test_two_inputs_and_two_heads_from_training_to_inference(table):
    ini = write_ini(table.parent, INI)
    at_minimum("train", ini)
    heads = nntrainer("eval", ini, "--data", table, "--json").json["heads"]
    assert heads["tags"]["accuracy"] > 0.95 and heads["size"]["mae"] < 0.05
    (new := table.with_name("new.csv")).write_text(
        "age;photo\n23;files/1.png\n0;files/2.png\n0;files/3.png\n"
    )
    rows = at_minimum("infer", ini, new, "--json").json["predictions"]
    assert [row["classes"] for row in rows] == [["bright", "old"], [], ["bright"]]
    assert rows[1]["kept"] == {"photo": "files/2.png"}
    (model := Model.load(ini)).load_weights(ini.with_name("w.safetensors"))
    (row,) = model.predict({"photo": str(table.parent / "files/1.png"), "age": 23})
    assert row["outputs"] == pytest.approx(rows[0]["outputs"], abs=1e-5)
    assert rows[0]["outputs"][2] == pytest.approx(level(1) / 255, abs=0.15)


def started(data, directory, *options, epochs=8):
    """What `init` decided, and the best validation result of its model."""
    decided = nntrainer("init", data, "-o", directory, "--json", *options).json["decided"]
    outcome = nntrainer("train", directory / "model.ini", "--json", "--epochs", epochs, "--batch-size", 4)
    assert "warning" not in outcome.err
    return decided, outcome.json["best_valid"]


def test_init_for_a_table_of_images_and_audio_files(table, tmp_path):
    table.write_text(table.read_text().replace("files/", ""))
    decided, valid = started(
        table, tmp_path / "m", "--label", "pitch", "--set", "train_set.ignore=site,level"
    )
    assert decided["photo"].startswith("pictures") and decided["clip"].startswith("sounds")
    assert valid["accuracy"] == 1
    assert nntrainer("infer", tmp_path / "m/model.ini", table).out.count(",high,") == 12


def test_init_puts_a_head_on_a_model_of_photos_and_keeps_its_statistics(table, tmp_path):
    for n in ROWS:
        save_picture(tmp_path / f"photos/{n % 2}/{n}.png", Image.open(tmp_path / f"files/{n}.png"))
    started(tmp_path / "photos", tmp_path / "base", "--set", "train_set.mean=0.5", epochs=3)
    options = ["--from", tmp_path / "base", "--set", "train_set.ignore=clip,level,site,third"]
    assert started(table, tmp_path / "m", "--label", "bright", *options)[1]["accuracy"] == 1
    assert b'picture_mean\\": [0.5]' in (tmp_path / "m/model.safetensors").read_bytes()


def test_init_for_audio_files(tmp_path):
    for word in ("yes", "quiet"):
        shutil.copytree(ROOT / "datasets/keywords/test" / word, tmp_path / "clips" / word)
    decided, valid = started(tmp_path / "clips", tmp_path / "m")
    assert "1 s of mono at 16000 Hz" in decided["data"] and valid["accuracy"] == 1


def test_init_cuts_long_recordings_into_parts(tmp_path):
    for n in range(8):
        save_sound(tmp_path / f"hums/{n % 2}/{n}.wav", tone(100 + 200 * (n % 2), 6, 1000), 1000)
    decided, valid = started(tmp_path / "hums", tmp_path / "m")
    assert decided["longer files"] == "cut into parts" and valid["samples"] == 3 and valid["accuracy"] == 1


def test_init_for_masks(tmp_path):
    for n in range(12):
        classes = np.random.default_rng(n).integers(3, size=(3, 4)).repeat(7, 0).repeat(7, 1)
        save_picture(tmp_path / f"data/images/{n}.png", COLOURS[classes])
        save_picture(tmp_path / f"data/masks/{n}.png", (100 * classes).astype(np.uint8))
    decided, valid = started(tmp_path / "data", tmp_path / "m", epochs=20)
    assert "0, 100, 200" in decided["task"] and valid["accuracy"] > 0.85
    save_picture(tmp_path / "data/masks/0.png", np.resize(np.arange(256, dtype=np.uint8), classes.shape))
    nntrainer("init", tmp_path / "data", "-o", tmp_path / "n")
    assert "0.png: has the colour(s) 1, 2" in nntrainer("train", tmp_path / "n/model.ini", status=2).err
