"""Categories, dates, missing cells, labels with units, and forecasts."""

import csv
import io
import json
from datetime import datetime

import numpy as np
import pytest
from numpy.testing import assert_allclose

from nntrainer_cli.data import Preprocessing
from nntrainer_cli.data.times import AmbiguousDateError, parse_date
from nntrainer_cli.errors import InputError, NNTrainerWarning
from tests.data.support import load, load_all, sections, signature, stream
from tests.pages import run_page
from tests.support import at_minimum, nntrainer, write_ini

CSV = {"type": "csv", "path": "t.csv", "label": "y"}


def values(inputs):
    return signature(str(inputs), "1", False)


def table(directory, text, inputs, **keys):
    (directory / "t.csv").write_text(text)
    x, y = load(directory, values(inputs), **CSV | keys)
    return x.reshape(len(x), -1).tolist(), y.ravel().tolist()


def test_the_commonest_categories_get_an_input(tmp_path):
    text = "town,a,y\nYork,1,0\n york ,2,0\nBath,3,0\n\uff39ORK.,4,0\n,5,0\nNA,6,0\nEly,7,0\n"
    x, _ = table(tmp_path, text, 4, categories="town:3")
    assert x == [
        [1, 0, 0, 1],
        [1, 0, 0, 2],
        [0, 0, 1, 3],
        [1, 0, 0, 4],
        [0, 1, 0, 5],
        [0, 1, 0, 6],
        [0, 0, 0, 7],
    ]
    with pytest.raises(InputError, match=r"row 2, column 'town'.*'categories'"):
        table(tmp_path, text.replace("town,a,y\n", "town,a,y\nYork,0,0\n"), 2)
    with pytest.raises(InputError, match=r"which give 4 values.* need an input of 1:1:4"):
        table(tmp_path, text, 2, categories="town:3")


def test_bins_hold_equally_many_training_values(tmp_path):
    text = "a,b,y\n" + "".join(f"{a},{int(a > 2)},0\n" for a in (0, 1, 2, 12, 102))
    x, _ = table(tmp_path, text, 7, bins="a:2, b:3")
    assert_allclose(
        np.array(x)[:, :3], [[0, -0.5, -0.5], [1, 0, -0.5], [2, 0.5, -0.5], [12, 0.5, -0.4], [102, 0.5, 0.5]]
    )
    assert [row[3:] for row in x[2:4]] == [[0, -0.5, 0, 0], [1, 0.5, 0, 0]]


def test_a_table_of_nothing_but_text_keeps_its_first_row(tmp_path):
    assert len(table(tmp_path, "a,b,y\nx,p,1\nz,q,2\n", 4, categories="a:2, b:2", normalize="true")[0]) == 2


def test_only_training_rows_are_fitted_and_prediction_does_the_same(tmp_path):
    rows = "".join(f"c{n},{'' if n % 5 == 0 else n * n},2024-01-{n + 1:02},g,{n}\n" for n in range(20))
    (tmp_path / "t.csv").write_text("kind,a,day,unit,y\n" + rows)
    keys = CSV | {"categories": "kind:21", "dates": "day:trend", "fill_missing": "true", "flag_missing": "a"}
    keys |= {"normalize": "true", "valid_split": 0.5, "group": "unit"}
    sets, fitted = load_all(tmp_path, values(24), train=keys)
    (x, y), (valid_x, _) = sets["train"], sets["valid"]
    trained = y.ravel().astype(int).tolist()
    assert set(fitted.keys["vocabulary"][0]) == {f"c{n}" for n in trained} and not valid_x[..., :21].any()
    assert fitted.keys["fill"][1] == pytest.approx(np.mean([n * n for n in trained if n % 5]))
    assert_allclose(x[..., 21:23].std(axis=0), 1, rtol=1e-5)
    assert x[..., 23].ravel().tolist() == [n % 5 == 0 for n in trained]

    bare = (line.rsplit(",", 2)[0].split(",")[::-1] for line in ["kind,a,day,,", *rows.splitlines()])
    (tmp_path / "new.csv").write_text("\n".join(map(",".join, bare)))
    stored = Preprocessing.from_record(json.loads(json.dumps(fitted.to_record())), "weights")
    streamed, _ = stream(sections(tmp_path, values(24), train=keys), tmp_path / "new.csv", stored)
    assert np.array_equal(streamed[trained], x)


def test_a_new_value_among_few_categories_gets_one_warning(tmp_path):
    (tmp_path / "t.csv").write_text("sex,y\nmale,0\nfemale,1\n")
    (tmp_path / "new.csv").write_text("sex\nMale\nfemael\nx\n")
    data = sections(tmp_path, values(2), train=CSV | {"categories": "sex:2"})
    with pytest.warns(NNTrainerWarning, match="row 3, column 'sex'.*did you mean 'female'") as caught:
        assert stream(data, tmp_path / "new.csv")[0].reshape(3, 2).tolist() == [[0, 1], [0, 0], [0, 0]]
    assert len(caught) == 1


@pytest.mark.parametrize(
    "gap", ["", "NA", "n/a", "NaN", "null", "?", "-", "None", "#DIV/0!", "-999.0", "err"]
)
def test_missing_cells(tmp_path, gap):
    text, declared = f"a,b,y\n{gap},{gap},1\n2,10,2\n4,20,{gap}\n", {"missing_values": "-999, ERR"}
    x, y = table(tmp_path, text, 2, fill_missing="true", skip_unlabelled="true", **declared)
    assert (x, y) == ([[3, 15], [2, 10]], [1, 2])
    with pytest.raises(InputError, match=r"row 2, column 'a'.*fill_missing = true"):
        table(tmp_path, text, 2, **declared)
    with pytest.raises(InputError, match=r"row 4, column 'y'.*skip_unlabelled = true"):
        table(tmp_path, text, 2, fill_missing="true", **declared)


def test_a_missing_value_in_a_window_takes_the_value_before_it(tmp_path):
    x, _ = table(tmp_path, "a,y\n1,0\n,0\n,0\n5,0\n", 3, window=3, fill_missing="true")
    assert x == [[1, 1, 1], [3, 3, 5]]


def test_rows_without_a_class_are_on_neither_side(tmp_path):
    (tmp_path / "t.csv").write_text("a,y\n" + "".join(f"{n},{['p', 'q', 'NA'][n % 3]}\n" for n in range(30)))
    keys = CSV | {"skip_unlabelled": "true", "valid_split": 0.2}
    sets, fitted = load_all(tmp_path, signature("1", "2"), train=keys)
    assert fitted.keys["classes"] == ("p", "q")
    assert [sets[split_name][1].sum(axis=0).ravel().tolist() for split_name in ("train", "valid")] == [
        [8, 8],
        [2, 2],
    ]


@pytest.mark.parametrize(
    ("text", "order"),
    [
        ("2024-03-04 14:30", None),
        ("2024-03-04T14:30:00.000Z", None),
        ("2024/3/4 14:30:00+02:00", None),
        ("4 Mar 2024 2:30 PM", None),
        ("March 4, 2024, 14:30", None),
        ("04-Mar-24 14:30", "mdy"),
        ("04.03.2024 14:30", "dmy"),
        ("3/4/24 2:30pm", "mdy"),
    ],
)
def test_spellings_of_a_date(text, order):
    expected = (datetime(2024, 3, 4, 14, 30) - datetime(1970, 1, 1)).total_seconds()
    assert parse_date(text, order) * 86400 == pytest.approx(expected, abs=1e-3)


def test_what_is_no_date_or_could_be_two(tmp_path):
    for text in ("", "12", "1.5", "2024.5", "2024-13-01", "25:00", "red 1 2024", "31/02/2024", "1-2-3"):
        with pytest.raises(ValueError) as caught:
            parse_date(text, None)
        assert caught.type is not AmbiguousDateError
    with pytest.raises(InputError, match=r"row 3, column 'd'.*'date_order'"):
        table(tmp_path, "d,y\n13/02/2024,0\n01/02/2024,0\n", 7, dates="d")


def test_a_date_gives_its_trend_and_cycles(tmp_path):
    x, _ = table(tmp_path, "d,y\n1970-01-01 06:00,0\n1970-01-08 18:00,0\n", 3, dates="d:day+trend")
    assert_allclose(x, [[0.25, 1, 0], [7.75, -1, 0]], atol=1e-6)


def test_columns_to_leave_out_must_exist(tmp_path):
    text = 'id,"size, m2",note,y\nA1,5,nice,1\n'
    assert table(tmp_path, text, 1, keep="id", ignore="note")[0] == [[5]]
    assert table(tmp_path, text, 1, features="size m2")[0] == [[5]]
    with pytest.raises(InputError, match="no column 'notes'; did you mean 'note'"):
        table(tmp_path, text, 1, keep="id", ignore="notes")


@pytest.mark.parametrize("group", [{}, {"group": "unit"}])
def test_a_forecast_is_validated_on_the_latest_rows(tmp_path, group):
    units = 2 if group else 1
    rows = (f"{n + 20 * unit},{unit}\n" for n in range(20) for unit in range(units))
    (tmp_path / "t.csv").write_text("y,unit\n" + "".join(rows))
    keys = CSV | {"features": "y", "window": 3, "horizon": 2, "valid_split": 0.25} | group
    sets, _ = load_all(tmp_path, values(3), train=keys)
    for split_name, labels in (("train", range(4, 15)), ("valid", range(16, 20))):
        x, y = sets[split_name]
        assert y.ravel().tolist() == [n + 20 * unit for unit in range(units) for n in labels]
        assert np.array_equal(x.reshape(-1, 3), y.reshape(-1, 1) - [4, 3, 2])


HOUSES = """
    [Model]
    epochs = 30
    batch_size = 16
    loss = mse
    save_path = model.safetensors
    [Optimizer]
    type = adam
    learning_rate = 0.02
    [train_set]
    type = csv
    path = t.csv
    label = price
    keep = id
    categories = town:{towns}
    bins = size:4
    dates = sold:trend
    fill_missing = true
    normalize = true
    {keys}
    valid_split = 0.2
    [out]
    type = fully_connected
    input_shape = 1:1:{inputs}
    unit = 1
"""


def houses(directory, rows=100, towns=2, keys="normalize_labels = true"):
    prices = [200_000 + 3000 * (n % 17) + 50_000 * (n % towns % 2) for n in range(rows)]
    lines = (f"=h{n},t{n % towns:>50},{n % 17},2024-01-{n % 3 + 1},{prices[n]}\n" for n in range(rows))
    (directory / "t.csv").write_text("id,town,size,sold,price\n" + "".join(lines))
    return write_ini(directory, HOUSES.format(towns=towns, inputs=towns + 6, keys=keys)), np.array(prices)


def test_errors_and_predictions_are_in_the_units_of_the_label(tmp_path):
    model, prices = houses(tmp_path)
    assert "warning" not in nntrainer("train", model).err
    rows = list(csv.DictReader(io.StringIO(nntrainer("infer", model, tmp_path / "t.csv").out)))
    assert list(rows[3]) == ["file", "row", "id", "price"] and rows[3]["id"] == "'=h3"
    errors = np.abs([float(row["price"]) for row in rows] - prices)
    metrics = nntrainer("eval", model, "--data", tmp_path / "t.csv", "--json").json
    assert errors.mean() < 1000 and metrics["mae"] == pytest.approx(errors.mean(), abs=0.05)
    assert metrics["labels"] == {"price": {"mae": metrics["mae"], "rmse": metrics["rmse"]}}
    first = nntrainer("infer", model, tmp_path / "t.csv", "--json").json["predictions"][0]
    assert first["kept"] == {"id": "=h0"} and first["labels"] == {"price": float(rows[0]["price"])}


@pytest.mark.slow
def test_the_manual_page(tmp_path):
    *_, errors, predictions, _, _, export = run_page("guides/tables.md", tmp_path)
    assert int(export.splitlines()[1].split()[1]) < 20 << 10  # bytes of RAM
    assert float(errors.splitlines()[-1].split()[1]) < 300  # grams; the mean is wrong by 680
    (row,) = csv.DictReader(io.StringIO(predictions))
    assert row["id"] == "new" and 4500 < float(row["body_mass_g"]) < 6000


def test_a_label_far_from_unit_scale_gets_a_warning(tmp_path):
    model, _ = houses(tmp_path, keys="")
    assert "'price' is about 2" in nntrainer("train", model, "--epochs", 1).err
    assert (
        "the labels as they are" in nntrainer("eval", model, "--set", "train_set.normalize_labels=true").err
    )


@pytest.mark.slow
def test_thousands_of_categories_fit_the_stated_memory(tmp_path):
    model, _ = houses(tmp_path, 4000, 3000)
    at_minimum("train", model, "--steps", 3)
    at_minimum("infer", model, tmp_path / "t.csv", "-o", tmp_path / "out.csv")


def test_multi_label_is_stored_and_named(tmp_path):
    x = np.random.default_rng(0).choice([-1, 1], (64, 2))
    rows = "".join(f"{a},{b},{int(a > 0)},{int(b > 0)}\n" for a, b in x)
    (tmp_path / "t.csv").write_text("a,b,red,round\n" + rows)
    text = """
        [Model]
        epochs = 20
        batch_size = 16
        loss = cross
        save_path = model.safetensors
        [Optimizer]
        learning_rate = 0.1
        [train_set]
        type = csv
        path = t.csv
        label = red, round
        [out]
        type = fully_connected
        input_shape = 1:1:2
        unit = 2
        activation = sigmoid
    """
    model = write_ini(tmp_path, text)
    nntrainer("train", model)
    (tmp_path / "new.csv").write_text("a,b\n1,1\n-1,-1\n-1,1\n")
    rows = list(csv.DictReader(io.StringIO(nntrainer("infer", model, tmp_path / "new.csv").out)))
    assert list(rows[0]) == ["file", "row", "classes", "output_red", "output_round"]
    assert [row["classes"] for row in rows] == ["red|round", "", "round"]

    np.savez(tmp_path / "train.npz", x=x, y=(x > 0).astype(np.float32))
    np.savez(tmp_path / "one_hot.npz", x=[[1, 1], [-1, 1]], y=np.eye(2))
    arrays = (
        text.replace("csv\n", "numpy\n", 1).replace("t.csv", "train.npz").replace("label = red, round", "")
    )
    nntrainer("train", write_ini(tmp_path, arrays))
    metrics = nntrainer("eval", model, "--data", tmp_path / "one_hot.npz", "--json").json
    assert (metrics["accuracy"], metrics["exact_match"]) == (0.75, 0.5)


def test_a_second_head_has_names_and_is_balanced(tmp_path):
    np.savez(
        tmp_path / "t.npz", x=np.zeros((8, 1)), kind=np.arange(8) % 2, size=(np.arange(8) > 5).astype(int)
    )
    heads = "".join(
        f"[{name}_scores]\ntype = fully_connected\ninput_layers = x\nunit = 2\n[{name}]\ntype = cross_softmax\n"
        for name in ("kind", "size")
    )
    model = write_ini(
        tmp_path,
        "[Model]\nepochs = 5\nbatch_size = 8\nclass_weights = balanced\nsave_path = w.safetensors\n"
        "label_layers = kind, size\n"
        "[Optimizer]\ntype = sgd\nlearning_rate = 1\n[train_set]\ntype = numpy\npath = t.npz\n"
        f"classes = a, b\nhead_classes = size:small, size:large\n[x]\ntype = input\ninput_shape = 1\n{heads}",
    )
    nntrainer("train", model)
    metrics = nntrainer("eval", model, "--data", tmp_path / "t.npz", "--json").json
    assert [each["name"] for each in metrics["heads"]["size"]["classes"]] == ["small", "large"]
    row = next(
        csv.DictReader(io.StringIO(nntrainer("infer", model, tmp_path / "t.npz", "--format", "csv").out))
    )
    assert float(row["output_size:large"]) == pytest.approx(0.5, abs=1e-4)
    assert (
        "heads after the first are: size"
        in nntrainer("check", model, "--set", "train_set.head_classes=colour:red", status=2).err
    )
