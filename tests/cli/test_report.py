"""`eval --report`."""

import csv
from html.parser import HTMLParser

import numpy as np
import pytest

from nntrainer_cli.tasks.metrics.metric import Batch, Totals
from nntrainer_cli.tasks.metrics.ranking import Ranking
from nntrainer_cli.tasks.report.curves import Curves
from nntrainer_cli.tasks.report.scores import AnomalyScores
from tests.oracles import import_oracle
from tests.support import nntrainer

MARKUP = "<script>a&amp;</svg>$title"
CLASS_SECTIONS = [
    "Confusion matrix",
    "ROC curve",
    "Precision-recall curve",
    "Calibration",
    "By class",
    "Worst samples",
]


class Page(HTMLParser):
    """`sections` has the rows of cells under each heading."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.sections, self._tag, self._rows = set(), set(), {}, "", []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))
        self._tag = tag
        self._rows += [[]] * (tag == "tr")

    def handle_data(self, text):
        if self._tag == "h3":
            self._rows = self.sections[text] = []
        elif self._tag in ("th", "td", "span") and text.strip():
            self._rows[-1].append(text.strip())


def create_page(directory, data, *options):
    nntrainer("init", data, *options, "-o", directory / "project")
    nntrainer("train", model := directory / "project" / "model.ini", "--epochs", 3)
    evaluate = "eval", model, "--data", data, "--json"
    assert nntrainer(*evaluate, "--report", directory / "report.html").json == nntrainer(*evaluate).json
    page = Page(directory / "report.html")
    assert not page.tags & {"script", "link", "img"}
    assert not page.attributes & {"src", "href"}
    return page


@pytest.mark.parametrize("grouping", [(), ("--group", "site")])
def test_a_classifier_s_page_finds_the_wrong_label_and_keeps_markup_as_text(tmp_path, grouping):
    """Groups reorder the stored rows, and a row without a label is skipped."""
    values = np.random.default_rng(0).normal(size=(400, 2)).round(3)
    rows = [
        [x, noise, f"s{index * 7 % 10}", MARKUP if x > 0 else "plain"]
        for index, (x, noise) in enumerate(values)
    ]
    rows[3][3], rows[250][0], rows[250][3] = "", 3, "plain"
    with open(data := tmp_path / "<b>.csv", "w") as file:
        csv.writer(file).writerows([[MARKUP, "noise", "site", "label"], *rows])
    page = create_page(tmp_path, data, *grouping)
    assert list(page.sections) == [*CLASS_SECTIONS, "Permutation importance"]
    assert page.sections["Confusion matrix"][0] == [MARKUP, "plain"]
    assert page.sections["Worst samples"][1][:3] == ["<b>.csv, row 252", "plain", MARKUP]
    (first, rise), (_, second_rise), *_ = page.sections["Permutation importance"]
    assert first == MARKUP
    assert float(rise) > 10 * float(second_rise)
    assert "b" not in page.tags


@pytest.mark.parametrize("options", [(), ("--horizon", "1..3", "--window", 8)])
def test_values_are_shown_in_their_own_units(tmp_path, options):
    wave = np.sin(np.arange(300) / 3)
    labels = 5000 + 100 * wave + 700 * (np.arange(300) == 200)
    np.savetxt(
        data := tmp_path / "t.csv",
        np.column_stack([wave, labels]),
        "%.3f",
        ",",
        header="wave,load",
        comments="",
    )
    page = create_page(tmp_path, data, "--label", "load", *options)
    assert ("Forecasts: load, 3 ahead" in page.sections) == bool(options)
    assert "Residuals: load" in page.sections
    assert f"{labels[200]:.6g}" in [row[2] for row in page.sections["Worst samples"]]


def test_images_are_identified_by_their_files(tmp_path):
    random, image = np.random.default_rng(0), import_oracle("PIL.Image")
    for index in range(24):
        (directory := tmp_path / "photos" / f"class{index % 3}").mkdir(parents=True, exist_ok=True)
        image.fromarray(random.integers(256, size=(4, 4), dtype=np.uint8)).save(directory / f"{index}.png")
    page = create_page(tmp_path, tmp_path / "photos")
    assert list(page.sections) == CLASS_SECTIONS
    assert all(file.startswith(f"{actual}/") for file, actual, *_ in page.sections["Worst samples"][1:])
    assert (
        "must end in .html"
        in nntrainer("eval", tmp_path / "project/model.ini", "--report", tmp_path / "a.csv", status=2).err
    )


def test_anomaly_scores_are_ranked_if_the_ground_truth_is_known():
    rows = np.float32([[0.1, 0], [3, 1], [0.5, np.nan], [2, 0], [1, 1]])
    section = AnomalyScores(lambda: [rows[:2], rows[2:3], rows[3:]])
    scores, roc, _, highest = section.create_figures({"threshold": 1.5})
    assert [each.name for each in scores.series] == ["normal", "anomaly", "unknown", "threshold"]
    assert roc.caption == "The area under it is 0.7500."
    assert highest.sample_indices == (3, 2, 0)


@pytest.mark.parametrize("width", [2, 3, 12])
def test_the_areas_under_the_curves_are_the_metrics(width):
    random, ranking = np.random.default_rng(0), Ranking(width)
    labels = random.integers(width, size=(3000, 1), dtype=np.int32)
    ranking.update(
        Batch(
            np.float32(random.integers(9, size=(3000, width)) + 3 * (labels == np.arange(width))) / 12, labels
        )
    )
    result = ranking.compute(Totals(0, 3000, {}))
    roc, precision_recall = (plot.series[:-1] for plot in Curves(ranking, str).create_figures(result))
    assert np.mean([np.trapezoid(each.y, each.x) for each in roc]) == pytest.approx(
        result["roc_auc"], abs=0.003
    )
    assert np.mean([each.y[1:] for each in precision_recall]) == pytest.approx(
        result["average_precision"], abs=0.005
    )
