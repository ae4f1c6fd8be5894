"""What `init --task anomaly` raises an alarm for, in tables and in directories of images and audio."""

import numpy as np
import pytest
import soundfile
from PIL import Image

from nntrainer_cli import Model
from nntrainer_cli.data.sources.anomaly_paths import flag_files
from nntrainer_cli.data.sources.directory import DirectoryListing, FileKind
from tests.interchange.c.support import export
from tests.support import at_minimum, nntrainer


def create_model(data, directory, epochs=4):
    nntrainer("init", data, "--task", "anomaly", "-o", directory, f"--set=model.epochs={epochs}")
    nntrainer("train", directory / "model.ini", "--threads", 1)
    return directory / "model.ini"


def write_table(path, header, columns):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in zip(*columns, strict=True))]))
    return path


def get_alarms(model, path):
    return [each["anomaly"] for each in nntrainer("infer", model, path, "--json").json["predictions"]]


#: A normal row, and rows in which all readings are missing, a constant changes a little, and a state changes.
ROWS = [(20, 5, 0, "ok"), ("NaN", "NaN", 0, "ok"), (20, 5, 0.01, "ok"), (20, 5, 0, "failed")]


@pytest.fixture(scope="module")
def sensor_model(tmp_path_factory):
    directory, random = tmp_path_factory.mktemp("sensors"), np.random.default_rng(0)
    readings = random.normal((20, 5), (1, 0.1), (1500, 2)).round(3)
    readings[random.random(readings.shape) < 0.01] = np.nan
    columns = *readings.T, [0] * 1500, ["ok"] * 1500, [7] * 1500
    return create_model(
        write_table(directory / "normal.csv", "heat,load,leak,state,device_id", columns), directory
    )


@pytest.mark.filterwarnings("ignore:.*a category that training did not see")
def test_constants_and_missing_readings_raise_alarms(sensor_model, tmp_path):
    names = "heat", "load", "leak", "state"
    table = write_table(tmp_path / "new.csv", ",".join(names), zip(*ROWS, strict=True))
    assert get_alarms(sensor_model, table) == [False, True, True, True]
    records = Model.load(sensor_model).predict([dict(zip(names, row, strict=True)) for row in ROWS])
    assert [each["anomaly"] for each in records] == [False, True, True, True]
    assert np.mean(get_alarms(sensor_model, sensor_model.parent / "normal.csv")) < 0.025


@pytest.mark.slow
def test_the_c_export_raises_the_same_alarms(sensor_model):
    project = export(sensor_model, "--inference-only").build()
    # As `model_encode` gives them: the features with missing ones imputed, and then the indicators.
    rows = [[20, 5, 0, 1, 0, 0, 0], [20, 5, 0, 1, 1, 1, 0], [20, 5, 0.01, 1, 0, 0, 0], [20, 5, 0, 0, 0, 0, 0]]
    assert (project.infer(rows).ravel() > project.constant("THRESHOLD")).tolist() == [False, True, True, True]


def test_a_change_of_frequency_raises_alarms(tmp_path):
    random = np.random.default_rng(0)

    def write_signal(name, period):
        values = np.sin(2 * np.pi * np.arange(1500) / period) + random.normal(0, 0.05, 1500)
        return write_table(tmp_path / name, "vibration", [values.round(4)])

    model = create_model(write_signal("normal.csv", 20), tmp_path)
    assert np.mean(get_alarms(model, write_signal("later.csv", 20))) < 0.05
    assert all(get_alarms(model, write_signal("fault.csv", 5)))


def test_an_hour_column_makes_no_windows(tmp_path):
    columns = np.arange(1000) % 24, np.random.default_rng(0).normal(size=1000).round(3)
    nntrainer(
        "init", write_table(tmp_path / "t.csv", "hour,amount", columns), "--task=anomaly", "-o", tmp_path
    )
    assert "window" not in (tmp_path / "model.ini").read_text()


@pytest.mark.parametrize(
    "expected",
    [
        {"a.png": -1, "cats/b.png": -1},
        {"Good/a.png": 0, "crack/b.png": 1, "c.png": -1, "Good/anomaly_1.png": 0},
        {"id_00/normal/a.png": 0, "id_00/abnormal/b.png": 1},
        {"normal_id_00.png": 0, "anomaly_id_00.png": 1, "test_abnormal_1.png": 1},
    ],
)
def test_paths_tell_anomalies_from_normal_files(tmp_path, expected):
    for name in expected:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    flags = flag_files(DirectoryListing(FileKind("image", "Pillow", bool)), tmp_path, ["normal", "good"])
    assert {str(path.relative_to(tmp_path)): flag for path, flag in flags} == expected


def write_images(directory, count, random, has_spot=False):
    directory.mkdir(parents=True)
    for index in range(count):
        pixels = np.linspace(0, 80, 12) + random.normal(60, 3, (12, 12))
        pixels[3:7, 3:7] += 100 * has_spot
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")


def write_tones(directory, count, random, hertz):
    directory.mkdir(parents=True)
    for index in range(count):
        tone = 0.3 * np.sin(2 * np.pi * hertz * np.arange(4000) / 8000)
        soundfile.write(directory / f"{index}.wav", tone + random.normal(0, 0.01, 4000), 8000)


@pytest.fixture(scope="module")
def image_model(tmp_path_factory):
    directory, random = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    write_images(directory / "data/train/good", 80, random)
    write_images(directory / "data/test/good", 10, random)
    write_images(directory / "data/test/spot", 10, random, has_spot=True)
    return create_model(directory / "data", directory / "model", epochs=20)


def test_images_with_a_labelled_test_set(image_model):
    result = nntrainer("eval", image_model, "--json").json
    assert (result["samples"], result["roc_auc"], result["detection_rate"]) == (20, 1, 1)
    spots = image_model.parents[1] / "data/test/spot"
    assert (
        all(get_alarms(image_model, spots)) and Model.load(image_model).predict(spots / "0.png")[0]["anomaly"]
    )
    assert "roc_auc" not in nntrainer("eval", image_model, "--data", spots, "--json").json


def test_learning_an_image_lowers_its_score(image_model):
    model, path = Model.load(image_model), image_model.parents[1] / "data/test/spot/0.png"
    before = model.predict(path)[0]["score"]
    for _ in range(5):
        model.learn(path)
    assert model.predict(path)[0]["score"] < before


@pytest.mark.slow
def test_images_under_a_budget_and_in_c(image_model, tmp_path):
    at_minimum("train", image_model, "--epochs", 1, "--save", tmp_path / "last.safetensors")
    path = image_model.parents[1] / "data/test/spot/0.png"
    project = export(image_model, "--inference-only").build()
    (expected,) = nntrainer("infer", image_model, path, "--json").json["predictions"]
    score = project.infer([np.asarray(Image.open(path))]).item()
    assert score == pytest.approx(expected["score"], rel=1e-4) and score > project.constant("THRESHOLD")


def test_abnormal_audio_serves_only_eval(tmp_path):
    random = np.random.default_rng(0)
    write_tones(tmp_path / "data/normal", 40, random, 440)
    write_tones(tmp_path / "data/abnormal", 6, random, 1500)
    result = nntrainer("eval", create_model(tmp_path / "data", tmp_path / "model", epochs=12), "--json").json
    assert (result["roc_auc"], result["detection_rate"]) == (1, 1)
    # All anomalies are validated on, and none of them raises the threshold.
    assert round(result["alarm_rate"] * result["samples"]) - 6 in (0, 1) and result["samples"] < 20


def test_a_directory_needs_normal_files(tmp_path):
    write_images(tmp_path / "data/abnormal", 5, np.random.default_rng(0))
    outcome = nntrainer("init", tmp_path / "data", "--task", "anomaly", "-o", tmp_path / "model", status=2)
    assert "0 normal image(s) and 5 anomalies" in outcome.err
