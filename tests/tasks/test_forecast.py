"""Forecasts of several steps: their dates, intervals, metrics and baselines."""

import csv
import io

import numpy as np
import pytest

from nntrainer_cli import Model
from nntrainer_cli.layers.forecast_fit import Smoother
from nntrainer_cli.ops.ridge import NormalEquations
from tests.interchange.c.support import export
from tests.support import at_minimum, compiled, nntrainer

MONTHS = np.arange("2001-01", "2016-01", dtype="datetime64[M]")
STEP_COUNT = 3


def read_forecasts(*arguments):
    return list(csv.DictReader(io.StringIO(nntrainer("infer", *arguments).out)))


def create_model(directory, lines, *options, epochs=3):
    (directory / "data.csv").write_text("\n".join(lines) + "\n")
    nntrainer("init", directory / "data.csv", "-o", directory, f"--set=model.epochs={epochs}", *options)
    nntrainer("train", directory / "model.ini", "--threads", 1)
    return directory / "model.ini"


@pytest.fixture(scope="module")
def sales():
    """By shop and month: a trend, a season, and the effect of the price three months before."""
    random, months = np.random.default_rng(0), np.arange(len(MONTHS))
    prices = random.normal(size=(2, len(months)))
    values = 50 + 0.2 * months + 8 * np.sin(months * np.pi / 6) - 3 * np.roll(prices, 3, axis=1)
    return (values + np.array([[0], [40]]) + random.normal(0, 0.5, values.shape)).round(3), prices


@pytest.fixture(scope="module")
def model(tmp_path_factory, sales):
    lines = [
        f"{month}-01,{shop},{sales[1][row, index]:.3f},{sales[0][row, index]}"
        for index, month in enumerate(MONTHS)
        for row, shop in enumerate("ab")
    ]
    options = "--label", "sales", "--group", "shop", "--horizon", f"1..{STEP_COUNT}"
    return create_model(tmp_path_factory.mktemp("forecast"), ["month,shop,price,sales", *lines], *options)


def test_each_step_has_its_date_and_ordered_quantiles(model):
    rows = read_forecasts(model, model.parent / "data.csv")
    assert [(row["group"], row["step"], row["forecast_time"]) for row in rows[-6:]] == [
        (shop, str(step), f"2016-0{step}-01") for shop in "ab" for step in (1, 2, 3)
    ]
    assert all(float(row["sales_q10"]) < float(row["sales"]) < float(row["sales_q90"]) for row in rows)
    records = Model.load(model).predict(model.parent / "data.csv")
    last = records[-1]["forecasts"][-1]
    assert last["forecast_time"] == "2016-03-01"
    assert last["sales"] == pytest.approx(float(rows[-1]["sales"]), rel=1e-5)


def test_the_metrics_are_those_of_the_forecasts(model, sales):
    result = nntrainer("eval", model, "--data", model.parent / "data.csv", "--json").json
    table = []
    for row in read_forecasts(model, model.parent / "data.csv"):
        values, origin = sales[0]["ab".index(row["group"])], (int(row["row"]) - 2) // 2
        if origin + STEP_COUNT < len(MONTHS):
            target = origin + int(row["step"])
            forecasts = [float(row[name]) for name in ("sales", "sales_q10", "sales_q90")]
            table.append([values[target], values[origin], values[target - 12], *forecasts])
    labels, last, seasonal, medians, lows, highs = np.array(table).T
    assert result["mae"] == pytest.approx(np.abs(medians - labels).mean(), rel=1e-4)
    assert result["steps"][2]["mae"] == pytest.approx(np.abs(medians - labels)[2::3].mean(), rel=1e-4)
    assert result["coverage"] == pytest.approx(((lows <= labels) & (labels <= highs)).mean(), abs=0.002)
    assert result["last_value_mae"] == pytest.approx(np.abs(last - labels).mean())
    assert result["seasonal_naive_mae"] == pytest.approx(np.abs(seasonal - labels).mean())


def test_it_uses_the_covariate_and_is_calibrated(model):
    result = nntrainer("eval", model, "--json").json
    # The noise alone gives 0.4, and the price's effect 2.4.
    assert result["mae"] < 0.7 and result["ridge_mae"] < 1 and result["seasonal_naive_mae"] > 3
    assert 0.8 <= result["coverage"] < 0.85 and result["nominal_coverage"] == 0.8


def test_eval_works_without_the_training_set(model):
    outcome = nntrainer(
        "eval", model, "--data", model.parent / "data.csv", "--set", "train_set.path=gone.csv", "--json"
    )
    assert "no baseline is fitted" in outcome.err and "ridge_mae" not in outcome.json


def test_resuming_gives_the_same_weights(model, tmp_path):
    options = "--save", tmp_path / "last.safetensors", "--threads", 1
    nntrainer("train", model, *options, "--steps", 10)
    nntrainer("train", model, *options, "--resume")
    paths = (directory / "last.safetensors" for directory in (model.parent, tmp_path))
    unbroken, resumed = (
        read_forecasts(model, model.parent / "data.csv", "--weights", path) for path in paths
    )
    assert unbroken == resumed


@pytest.mark.slow
def test_a_forecast_fits_the_stated_memory(model, tmp_path):
    at_minimum("train", model, "--save", tmp_path / "last.safetensors")
    at_minimum("eval", model)
    at_minimum("infer", model, model.parent / "data.csv")


@pytest.mark.slow
def test_the_c_export_gives_every_quantile(model):
    window = compiled(model).signature.inputs["input"]
    inputs = np.random.default_rng(0).normal(size=(2, *window)).astype(np.float32)
    keys = (loaded := Model.load(model)).preprocessing
    expected = loaded.infer(inputs).reshape(2, -1) * keys["label_std"] + keys["label_mean"]
    actual = export(model, "--inference-only").build().infer(inputs * keys["std"] + keys["mean"])
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_missing_business_days_are_no_labels(tmp_path):
    days = np.busday_offset("2024-01-01", np.arange(300))
    lines = [f"{day},{index % 5},{10 - index % 5}" for index, day in enumerate(days) if index % 11 != 5]
    model = create_model(tmp_path, ["day,a,b", *lines], "--label", "a,b", "--horizon", "1..2")
    result = nntrainer("eval", model, "--json").json
    assert result["seasonal_naive_mae"] == 0 and result["mae"] < 0.3
    monday, tuesday = read_forecasts(model, tmp_path / "data.csv")[-2:]
    assert (monday["forecast_time"], tuesday["forecast_time"]) == ("2025-02-24", "2025-02-25")
    assert [float(tuesday["a"]), float(tuesday["b"])] == pytest.approx([1, 9], abs=0.5)


@pytest.mark.parametrize(
    ("label", "horizon", "message"),
    [
        ("y", "3..2", "--horizon"),
        ("y", "1..x", "--horizon"),
        ("y", "1..30", "too few to train and to validate on"),
        ("kind", "1..2", "holds classes"),
    ],
)
def test_init_rejects_a_horizon(tmp_path, label, horizon, message):
    (tmp_path / "t.csv").write_text("y,kind\n" + "".join(f"{n % 7}.5,{'ab'[n % 2]}\n" for n in range(50)))
    options = "--label", label, "--horizon", horizon, "-o", tmp_path
    assert message in nntrainer("init", tmp_path / "t.csv", *options, status=2).err


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("train_set.horizon=4", "give 4 steps, but the model has 3"),
        ("train_set.first_step=5", "expected at most 'horizon'"),
        ("forecast.quantiles=0.5,0.1,0.9", "amid ascending numbers"),
        ("output.unit=4", "need 9 values"),
    ],
)
def test_keys_that_disagree(model, option, message):
    assert message in nntrainer("train", model, "--set", option, status=2).err


def test_smoothing_continues_a_trend_with_a_season():
    rows = np.arange(30)
    values = 2.0 * rows + np.array([3, -1, 0, -2])[rows % 4]
    weights = Smoother(4, 0.3, 0.1, 0.0, 1.0).compute_weights(22, np.arange(1, 9))
    np.testing.assert_allclose(values[:22] @ weights, values[22:])


def test_ridge_fits_a_signal_and_shrinks_noise():
    random = np.random.default_rng(0)
    features, expected = random.normal(size=(60, 20)), random.normal(size=(20, 3))
    for targets, solution in (features @ expected, expected), (random.normal(size=(60, 3)), 0 * expected):
        equations = NormalEquations(60, 20, 3)
        for start in range(0, 60, 7):
            equations.add_samples(features[start : start + 7], targets[start : start + 7])
        np.testing.assert_allclose(
            equations.solve(0 * expected, [equations.get_squares()]), solution, atol=0.06
        )
