"""`Model` on raw data, and the preprocessing in an ONNX model."""

import csv
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from nntrainer_cli import InputError, Model, NNTrainerWarning
from tests.oracles import import_oracle
from tests.support import ROOT, nntrainer, write_ini

PENGUINS = ROOT / "datasets/penguins/penguins.csv"
ROWS = list(csv.DictReader(PENGUINS.read_text().splitlines()))


def trained(directory, data, *options):
    nntrainer("init", data, "-o", directory, "--set", "model.epochs=3", *options)
    nntrainer("train", directory / "model.ini", "--threads", 1)
    return directory / "model.ini"


def loaded(path, overrides=None):
    return Model.load(path, overrides, threads=1).load_weights(path.with_suffix(".safetensors"))


def by_command(path, data):
    return nntrainer("infer", path, data, "--json").json["predictions"]


@pytest.fixture(scope="module", params=["species", "body_mass_g"])
def penguins(request, tmp_path_factory):
    return trained(tmp_path_factory.mktemp("penguins"), PENGUINS, "--label", request.param)


def test_raw_rows_give_what_the_command_gives(penguins):
    model, expected = loaded(penguins), by_command(penguins, PENGUINS)
    features = model.preprocessing["features"]
    typed = [
        {k: None if v == "NA" else float(v) if v[0].isdigit() else v for k, v in row.items()} for row in ROWS
    ]
    columns = {name: [row[name] for row in typed] for name in features}
    for data in (PENGUINS, ROWS, typed, columns, [[row[name] for name in features] for row in typed]):
        found = model.predict(data)
        assert_allclose(
            [each["outputs"] for each in found], [each["outputs"] for each in expected], rtol=1e-5
        )
        assert [each.get("class") for each in found] == [each.get("class") for each in expected]
    assert model.predict(PENGUINS)[0] == expected[0]
    assert model.predict(ROWS[7])[0]["kept"] == {"id": "8"}
    assert np.array_equal(model.preprocess(ROWS[3]), model.preprocess(PENGUINS)[3:4])
    with pytest.raises(InputError, match="row 2, column 'year': 'soon'"):
        model.predict([ROWS[0], ROWS[1] | {"year": "soon"}])


def test_learning_from_one_row_is_one_update_and_no_file(penguins):
    files = {path: path.stat().st_mtime_ns for path in penguins.parent.iterdir()}
    schedule = {"LearningRateScheduler.decay_steps": 100}
    unsaved = dict.fromkeys(["model.save_path", "model.save_best_path", "model.early_stopping_patience"])
    model = loaded(penguins, schedule | {"model.online_updates": "plain"})
    twin = loaded(penguins, schedule | unsaved)
    stored = model.preprocessing
    cell = ROWS[200][stored["label"][0]]
    model.learn(ROWS[200])
    model.learn({name: ROWS[200][name] for name in stored["features"]}, cell)
    if "classes" in stored:
        label = stored["classes"].index(cell)
    else:
        label = (float(cell) - stored["label_mean"][0]) / stored["label_std"][0]
    twin.train(twin.preprocess(ROWS[200]), [label], epochs=2)
    assert model.finished_steps == 2
    assert all(
        np.array_equal(values, twin.get_weights()[name]) for name, values in model.get_weights().items()
    )
    assert files == {path: path.stat().st_mtime_ns for path in penguins.parent.iterdir()}
    with pytest.raises(InputError, match=r"not one of the classes|must be numbers"):
        model.learn(ROWS[0], "Emperor")


def test_unsetting_a_key_that_is_not_there_warns(penguins):
    with pytest.warns(NNTrainerWarning, match="did you mean 'save_path'"):
        Model.load(penguins, {"model.savepath": None})


def in_onnx(path, inputs):
    nntrainer("export", path, "-o", path.with_suffix(".onnx"), "--with-preprocessing")
    session = import_oracle("onnxruntime").InferenceSession(path.with_suffix(".onnx"))
    assert "mean" not in json.loads(session.get_modelmeta().custom_metadata_map["nntrainer"])
    return session.run(None, {"input": inputs.astype(np.float32)})[0].reshape(len(inputs), -1)


@pytest.mark.parametrize(
    ("options", "window"),
    [([], 1), (["--task=anomaly"], 1), (["--window=5"], 5), (["--horizon=2", "--window=4"], 4)],
)
def test_onnx_takes_raw_values_and_gives_the_answer(tmp_path, options, window):
    x = np.random.default_rng(0).normal(size=(300, 3)).round(2) * [1, 50, 1000] + 500
    x[np.arange(300) % 9 < 3, 1], x[:200, 0] = np.nan, 500
    days, towns = 19_000 + 2 * np.arange(300), np.array(["Ely", "York", "York"] * 100)
    columns = dict(zip("aby", x.T, strict=True)) | {"day": days.astype("datetime64[D]"), "town": towns}
    rows = [columns, *zip(*columns.values(), strict=True)]
    (tmp_path / "t.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    path = trained(tmp_path, tmp_path / "t.csv", *options)
    stored = loaded(path).preprocessing
    columns |= {"day": days, "town": [stored["vocabulary"][0].index(town.lower()) for town in towns]}
    table = np.stack([columns[name] for name in stored["features"]], axis=1)
    given = np.array([table[start : start + window] for start in range(301 - window)])
    expected = [each.get("outputs") or [each["score"]] for each in by_command(path, tmp_path / "t.csv")]
    assert_allclose(
        in_onnx(path, given[:, None]), expected, rtol=1e-4, atol=0.01 if "label_std" in stored else 1e-4
    )


def test_images_in_arrays(tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (20, 6, 8, 3), np.uint8)
    np.savez(tmp_path / "d.npz", x=x, y=np.arange(20) % 2)
    path = trained(
        tmp_path, tmp_path / "d.npz", "--set=train_set.mean=0.4,0.5,0.6", "--set=train_set.std=0.2"
    )
    expected = [each["outputs"] for each in by_command(path, tmp_path / "d.npz")]
    assert_allclose([each["outputs"] for each in loaded(path).predict(x)], expected, rtol=1e-5)
    assert_allclose(loaded(path).predict(x[4])[0]["outputs"], expected[4], rtol=1e-5)
    assert_allclose(in_onnx(path, x.transpose(0, 3, 1, 2)), expected, rtol=1e-4)


def test_a_model_without_data_sections_learns(tmp_path):
    text = (
        "[Model]\nloss = mse\n[Optimizer]\ntype = sgd\nlearning_rate = 0.2\n[out]\ntype = fully_connected\n"
    )
    model = Model.load(write_ini(tmp_path, text + "input_shape = 2\nunit = 1\n"))
    for x in np.random.default_rng(0).uniform(-1, 1, (200, 2)):
        model.learn(x, 3 * x[0] - x[1])
    assert model.predict([1, 1])[0]["outputs"] == pytest.approx([2], abs=1e-3)


def test_the_manual_on_raw_rows(tmp_path, monkeypatch, capsys):
    trained(tmp_path / "runs/species", PENGUINS, "--label", "species")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"(?s)## Raw data.*?```python\n(.*?)```", (ROOT / "docs/python.md").read_text())[1], {})
    assert capsys.readouterr().out.splitlines() == ["['Adelie', 'Chinstrap', 'Gentoo']", "Gentoo"]
    assert (tmp_path / "runs/species/adapted.safetensors").exists()


def test_trained_weights_are_loaded_by_default(penguins):
    reference = loaded(penguins)
    inputs = reference.preprocess(PENGUINS)
    assert Model.load(penguins, threads=1).predict(PENGUINS) == reference.predict(PENGUINS)
    assert Model.load(penguins).preprocessing == reference.preprocessing
    assert Model.load(penguins, threads=1).evaluate().loss == reference.evaluate().loss
    resized = Model.load(penguins, threads=1).initialize().set_batch_size(1)
    assert_allclose(resized.infer(inputs), reference.infer(inputs), atol=1e-5)
    assert Model.load(penguins, threads=1).learn(ROWS[0]) == reference.learn(ROWS[0])


def test_missing_weights_are_an_error_unless_initialized(penguins):
    overrides = {"model.save_path": "missing.safetensors", "model.save_best_path": None}
    with pytest.raises(InputError, match=r"missing.safetensors not found.*load_weights"):
        Model.load(penguins, overrides).predict(ROWS[0])
    with pytest.raises(InputError, match="no trained weights"):
        Model.load(penguins, overrides).evaluate()
    assert len(Model.load(penguins, overrides).initialize().predict(ROWS[0])) == 1


def test_training_ignores_weights_that_were_loaded_by_default(tmp_path):
    path = trained(tmp_path, PENGUINS, "--label", "species")
    model = Model.load(path, threads=1)
    model.predict(ROWS[0])
    assert model.train(epochs=1).valid.loss == Model.load(path, threads=1).train(epochs=1).valid.loss


def test_integer_audio_is_scaled_like_a_file(tmp_path):
    path = trained(tmp_path, ROOT / "datasets/keywords/test", "--set=model.epochs=1")
    model = Model.load(path, threads=1)
    levels = np.random.default_rng(0).integers(-128, 128, model.input_shapes.popitem()[1])
    expected = model.preprocess(levels / 128)
    for dtype, samples in {"i1": levels, "u1": levels + 128, "i2": levels << 8, "i4": levels << 24}.items():
        assert np.array_equal(model.preprocess(samples.astype(dtype)), expected)
    with pytest.raises(InputError, match="int64 has no known full scale"):
        model.predict(levels)


class Column(list):
    def to_series(self):
        return self


class IndexedFrame(dict):
    """The part of a pandas data frame that `predict` uses, after `set_index(index_name)`."""

    columns = to_dict = None

    def __init__(self, columns, index_name):
        super().__init__(columns)
        levels = {index_name: Column(self.pop(index_name))}
        self.index = SimpleNamespace(names=[index_name], get_level_values=levels.get)


def test_the_named_index_of_a_data_frame_is_a_column(penguins):
    model, columns = loaded(penguins), {name: [row[name] for row in ROWS] for name in ROWS[0]}
    assert model.predict(IndexedFrame(columns, "island")) == model.predict(columns)
