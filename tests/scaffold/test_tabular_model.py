"""The model that `init` writes for a table whose rows are samples."""

import numpy as np
import pytest

from nntrainer_cli import Model
from tests.support import nntrainer

ROW_COUNT = 600


def write_table(path, **columns):
    rows = zip(*columns.values(), strict=True)
    path.write_text("\n".join(",".join(map(str, row)) for row in [columns, *rows]))
    return path


def create_model(table, *options):
    nntrainer("init", table, "-o", table.parent / "run", "--force", *options)
    return table.parent / "run" / "model.ini"


@pytest.fixture
def claims(tmp_path):
    """The table, and its amounts, of which 80% are 0."""
    random = np.random.default_rng(0)
    risks = random.uniform(size=ROW_COUNT).round(3)
    amounts = (random.exponential(1000, ROW_COUNT) * (random.uniform(size=ROW_COUNT) < 0.4 * risks)).round(2)
    return write_table(tmp_path / "claims.csv", risk=risks, target=amounts), amounts


@pytest.mark.parametrize(
    ("options", "low", "high"), [([], 0.8, 1.2), (["--set", "model.loss=mae"], -0.2, 0.2)]
)
def test_skewed_amounts_add_up_unless_the_median_is_requested(claims, options, low, high):
    table, amounts = claims
    model = create_model(table, "--set", "model.epochs=20", *options)
    nntrainer("train", model, "--threads", 1)
    total = sum(each["outputs"][0] for each in Model.load(model, threads=1).predict(table))
    assert low < total / amounts.sum() < high


@pytest.mark.parametrize(("bins", "width"), [("risk:1", 2), ("risk:40", 41)])
def test_requested_bins_determine_the_input_width(claims, bins, width):
    model = create_model(claims[0], "--set", f"train_set.bins={bins}")
    assert f"input_shape = 1:1:{width}\n" in model.read_text()


@pytest.mark.parametrize(("positive_count", "smoothing"), [(300, "0.02"), (30, "0.005"), (2, None)])
def test_label_smoothing_falls_with_the_rarest_class(tmp_path, positive_count, smoothing):
    values = np.random.default_rng(0).normal(size=ROW_COUNT).round(3)
    labels = np.where(values.argsort().argsort() < positive_count, "yes", "no")
    lines = create_model(write_table(tmp_path / "table.csv", x=values, label=labels)).read_text().splitlines()
    assert [line.split()[2] for line in lines if line.startswith("label_smoothing")] == [smoothing] * bool(
        smoothing
    )


def test_the_quantized_ensemble_is_all_int8_and_as_accurate(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(2, ROW_COUNT)).round(3)
    table = write_table(tmp_path / "table.csv", a=x, b=y, label=np.where(x * y > 0, "same", "opposite"))
    model = create_model(table, "--set", "model.epochs=10")
    nntrainer("train", model, "--threads", 1)
    result = nntrainer("quantize", model, "-o", tmp_path / "int8", "--json", "--threads", 1).json
    assert not result["float_layers"]
    assert result["int8"]["accuracy"] > 0.85
    assert result["int8"]["accuracy"] == pytest.approx(result["float32"]["accuracy"], abs=0.03)


def test_a_table_with_more_inputs_than_rows_has_a_lower_rate_and_no_linear_path(tmp_path):
    values = np.random.default_rng(0).normal(size=(400, 50)).round(3)
    table = write_table(
        tmp_path / "wide.csv", **{f"x{i}": each for i, each in enumerate(values)}, target=values[0]
    )
    text = create_model(table).read_text()
    assert "max_learning_rate = 0.005\n" in text
    assert "[both]" not in text
