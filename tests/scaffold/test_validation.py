"""`init` chooses a split on which random labels validate at chance, and leaves ordinary tables alone."""

import csv
from contextlib import closing
from datetime import datetime, timedelta

import numpy as np
import pytest
import soundfile
from PIL import Image

from nntrainer_cli.compiler.model import compile_model
from nntrainer_cli.config.model_file import read_model_file
from tests.data.support import read
from tests.scaffold.test_init import PENGUINS, get_rejection, init
from tests.support import nntrainer

SPELLINGS = {
    "serial": lambda index, rng: index + 1,
    "integer": lambda index, rng: 1000 * index + int(rng.integers(1000)),
    "prefixed": lambda index, rng: f"r{index}",
    "hash": lambda index, rng: rng.bytes(8).hex(),
    "word": lambda index, rng: "".join(rng.choice(list("bcdefghiklmnoprstu"), 7)),
}


def write_columns(path, **columns):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def name_columns(values):
    return {f"x{index}": column.round(3) for index, column in enumerate(values.T)}


def create_times(count):
    return [datetime(2025, 1, 1) + timedelta(minutes=index) for index in range(count)]


def compute_memorized_accuracy(directory):
    """The validation accuracy of the nearest training sample's label, which exploits any leak."""
    model = compile_model(read_model_file(directory / "out/model.ini"))
    with closing(model.data.open(0)) as data:
        (x, y), (valid_x, valid_y) = (
            [each.reshape(len(each), -1) for each in read(data.sets[name])] for name in ("train", "valid")
        )
    assert 0.08 < len(valid_x) / (len(x) + len(valid_x)) < 0.3
    nearest = ((x**2).sum(axis=1) - 2 * valid_x @ x.T).argmin(axis=1)
    return (y[nearest] == valid_y).all(axis=1).mean()


def draw_entities(rng, layout, entity_count=60):
    """The entity of each row."""
    sizes = rng.integers(8, 25, entity_count) if layout != "alternating" else 15
    entities = np.repeat(np.arange(entity_count), sizes)
    if layout == "alternating":
        return entities.reshape(entity_count, -1).T.ravel()
    return rng.permutation(entities) if layout == "shuffled" else entities


@pytest.mark.parametrize("layout", ["consecutive", "alternating", "shuffled"])
@pytest.mark.parametrize("spread", [0.05, None])
def test_entities_with_random_labels_validate_at_chance(tmp_path, layout, spread):
    accuracies = []
    for seed, (name, spell) in enumerate(SPELLINGS.items()):
        if (name, layout, spread) == ("word", "shuffled", None):  # This is what a category looks like.
            continue
        rng = np.random.default_rng(seed)
        entities = draw_entities(rng, layout)
        values = rng.normal(size=(len(entities), 3))
        values = spread * values + rng.normal(size=(60, 3))[entities] if spread else values
        ids, labels = np.array([spell(index, rng) for index in range(60)]), rng.choice(["a", "b"], 60)
        path = write_columns(
            tmp_path / "t.csv", **name_columns(values), k=ids[entities], label=labels[entities]
        )
        keys = init(tmp_path, path)[1]["train_set"]
        assert (keys["group"], keys["features"]) == ("k", "x0, x1, x2"), name
        accuracies.append(compute_memorized_accuracy(tmp_path))
    assert np.mean(accuracies) < 0.7


def test_entities_of_a_regression_and_numbered_by_class(tmp_path):
    rng = np.random.default_rng(0)
    entities = draw_entities(rng, "consecutive")
    noise = rng.normal(size=len(entities))
    for labels in (rng.normal(size=60)[entities].round(2), np.where(entities < 30, "a", "b")):
        path = write_columns(tmp_path / "t.csv", x=noise, k=entities, label=labels)
        assert init(tmp_path, path)[1]["train_set"]["group"] == "k"


def test_near_copies_are_grouped_whatever_their_labels(tmp_path):
    rng = np.random.default_rng(0)
    entities = draw_entities(rng, "shuffled")
    values = rng.normal(size=(60, 3))[entities] + 0.02 * rng.normal(size=(len(entities), 3))
    labels = rng.choice(["a", "b"], len(entities))
    path = write_columns(tmp_path / "t.csv", **name_columns(values), k=entities, label=labels)
    assert init(tmp_path, path)[1]["train_set"]["group"] == "k"


@pytest.mark.parametrize("row_count", [20, 200])
def test_one_file_for_each_entity(tmp_path, row_count):
    rng = np.random.default_rng(1)
    for index in range(40):
        values = rng.normal(size=3) + 0.05 * rng.normal(size=(row_count, 3))
        labels = [rng.choice(["a", "b"])] * row_count
        write_columns(tmp_path / f"logs/{index}.csv", **name_columns(values), label=labels)
    assert init(tmp_path, tmp_path / "logs")[1]["train_set"]["split"] == "files"
    assert compute_memorized_accuracy(tmp_path) < 0.85


def test_windows_follow_a_detected_group(tmp_path):
    rng = np.random.default_rng(2)
    entities = np.repeat(np.arange(20), 50)
    labels = rng.choice(["a", "b"], 20)[entities]
    path = write_columns(
        tmp_path / "t.csv", time=create_times(50) * 20, x=rng.normal(size=1000), k=entities, label=labels
    )
    report, sections = init(tmp_path, path, "--window", 8)
    assert sections["train_set"]["group"] == "k"
    assert "--group none" in report["left_out"]["k"]


def test_the_user_can_overrule_an_entity(tmp_path):
    rng = np.random.default_rng(3)
    entities = draw_entities(rng, "shuffled")
    ids, labels = [f"r{each}" for each in entities], rng.choice(["a", "b"], 60)[entities]
    path = write_columns(tmp_path / "t.csv", x=rng.normal(size=len(ids)), k=ids, label=labels)
    for options in (["--group", "none"], ["--set", "train_set.features=x, k"]):
        keys = init(tmp_path, path, *options)[1]["train_set"]
        assert (keys.get("group"), keys["features"]) == (None, "x, k")


def test_rows_without_an_id_are_one_group_except_in_windows(tmp_path):
    rng = np.random.default_rng(3)
    entities = draw_entities(rng, "shuffled", 200)
    ids = [f"r{each}" if each > 2 else "" for each in entities]
    x, labels = rng.normal(size=200)[entities] + rng.normal(0, 1e-4, len(ids)), rng.choice(["a", "b"], 200)
    path = write_columns(tmp_path / "t.csv", x=x, k=ids, label=labels[entities])
    assert init(tmp_path, path)[1]["train_set"]["group"] == "k"
    assert compute_memorized_accuracy(tmp_path) < 0.8
    nntrainer("train", tmp_path / "out/model.ini", "--steps", 1)
    assert nntrainer("infer", tmp_path / "out/model.ini", path, "--json").json["samples"] == len(ids)
    (tmp_path / "other").mkdir()
    message = get_rejection(tmp_path / "other", path.read_text(), "--group", "k", "--window", 2)
    assert f"row {ids.index('') + 2}, column 'k': the group is missing" in message


def draw_log(rng, kind, row_count=3000):
    """The columns of a log whose label comes in runs, and does not depend on the features."""
    runs = np.arange(row_count) // int(rng.integers(20, 60))
    noise = rng.normal(size=(row_count, 4))
    values = {
        "walk": noise.cumsum(axis=0),
        "rounded": (0.3 * noise.cumsum(axis=0)).round(),
        "one_slow": np.column_stack([noise[:, 0].cumsum(), noise[:, 1:]]),
        "drift": noise.cumsum(axis=0) + 5 * rng.normal(size=noise.shape),
        "offsets": noise[runs] + 0.1 * noise,
    }[kind]
    return name_columns(values) | {"label": rng.choice(["a", "b"], row_count)[runs]}


@pytest.mark.parametrize("has_times", [False, True])
def test_logs_with_random_labels_validate_at_chance(tmp_path, has_times):
    accuracies = []
    for seed, kind in enumerate(["walk", "rounded", "one_slow", "drift", "offsets"]):
        times = {"when": create_times(3000)} if has_times else {}
        path = write_columns(tmp_path / "t.csv", **times, **draw_log(np.random.default_rng(seed), kind))
        assert init(tmp_path, path)[1]["train_set"]["split"] == "latest", kind
        accuracies.append(compute_memorized_accuracy(tmp_path))
    assert np.mean(accuracies) < 0.62


def test_interleaved_logs_and_a_regression_over_time(tmp_path):
    rng = np.random.default_rng(5)
    logs = [draw_log(rng, "walk", 1000) | {"site": [site] * 1000} for site in ("north", "south", "east")]
    interleaved = {name: np.stack([log[name] for log in logs], axis=1).ravel() for name in logs[0]}
    for columns in (
        interleaved,
        name_columns(rng.normal(size=(1000, 3)).cumsum(axis=0)) | {"label": logs[0]["x0"]},
    ):
        assert (
            init(tmp_path, write_columns(tmp_path / "t.csv", **columns))[1]["train_set"]["split"] == "latest"
        )


def test_a_time_stamp_that_orders_the_classes_is_no_feature(tmp_path):
    noise, labels = np.random.default_rng(6).normal(size=4000), np.repeat(["a", "b"], 2000)
    keys = init(tmp_path, write_columns(tmp_path / "t.csv", when=create_times(4000), x=noise, label=labels))[
        1
    ]
    assert keys["train_set"]["features"] == "x"


@pytest.mark.parametrize("label", ["species", "island", "sex", "body_mass_g"])
def test_penguins_are_an_ordinary_table(tmp_path, label):
    keys = init(tmp_path, PENGUINS, "--label", label)[1]["train_set"]
    assert not keys.keys() & {"group", "split"}


@pytest.mark.parametrize("sort_key", [None, "label", "k", "x0"])
@pytest.mark.parametrize("kind", ["words", "many_words", "quantity"])
def test_a_category_that_determines_the_label_stays_a_feature(tmp_path, kind, sort_key):
    rng = np.random.default_rng(7)
    count = 9 if kind == "words" else 40
    weights = 1 / np.arange(1, count + 1)
    codes = (
        rng.integers(0, count, 1500)
        if kind == "quantity"
        else rng.choice(count, 1500, p=weights / weights.sum())
    )
    words = np.array([SPELLINGS["word"](index, rng) for index in range(count)])
    labels = codes > 15 if kind == "quantity" else codes % 3 == 0
    values = rng.normal(size=(1500, 3)) + rng.normal(size=(1500, 1)) + 2 * labels[:, None]
    columns = name_columns(values) | {
        "k": codes + 18 if kind == "quantity" else words[codes],
        "label": labels,
    }
    order = columns[sort_key].argsort(kind="stable") if sort_key else slice(None)
    path = write_columns(tmp_path / "t.csv", **{name: each[order] for name, each in columns.items()})
    keys = init(tmp_path, path)[1]["train_set"]
    assert keys["features"] == "x0, x1, x2, k"
    assert not keys.keys() & {"group", "split"}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("speaker{group}_take{index}", "prefix"),
        ("video{group}/frame_{index}", "prefix"),
        ("IMG_{group}{index}", None),
        ("breed_{letter}x_y_{index}", None),
    ],
)
@pytest.mark.parametrize("kind", ["png", "wav", "masks"])
def test_numbered_parts_of_a_recording_are_split_by_prefix(tmp_path, pattern, expected, kind):
    rng = np.random.default_rng(9)
    for group, index in np.ndindex(12, 3):
        name = pattern.format(group=group, index=index, letter="abcdefghijkl"[group])
        for directory in ("images", "masks") if kind == "masks" else ("ab"[group % 2],):
            path = tmp_path / "data" / directory / f"{name}.{'wav' if kind == 'wav' else 'png'}"
            path.parent.mkdir(parents=True, exist_ok=True)
            if kind == "wav":
                soundfile.write(path, rng.uniform(-0.5, 0.5, 800), 8000)
            else:
                Image.fromarray(rng.integers(0, 2 if directory == "masks" else 256, (16, 16), np.uint8)).save(
                    path
                )
    assert init(tmp_path, tmp_path / "data")[1]["train_set"].get("split") == expected
    with closing(compile_model(read_model_file(tmp_path / "out/model.ini")).data.open(0)) as data:
        assert data.sets["valid"].samples == (6 if expected else 5)


def test_a_log_of_formatted_numbers(tmp_path):
    values = np.random.default_rng(10).normal(size=(3, 1000)).cumsum(axis=1)
    columns = {"a": map("{:.6e}".format, values[0]), "b": map("{:.6e}".format, values[1])}
    path = write_columns(tmp_path / "t.csv", **columns, label=[f"${5000 + each:,.2f}" for each in values[2]])
    assert init(tmp_path, path)[1]["train_set"]["split"] == "latest"


@pytest.mark.slow
def test_training_on_noise_reports_chance(tmp_path):
    rng = np.random.default_rng(8)
    entities = np.repeat(np.arange(200), 10)
    ids, labels = [f"r{each}" for each in entities], rng.choice(["a", "b"], 200)[entities]
    init(tmp_path, write_columns(tmp_path / "t.csv", x=rng.normal(size=2000), k=ids, label=labels))
    result = nntrainer("train", tmp_path / "out/model.ini", "--threads", 1, "--json").json
    assert result["valid"]["accuracy"] < 0.65


def test_an_entity_is_found_through_any_label(tmp_path):
    rng = np.random.default_rng(0)
    entities = draw_entities(rng, "shuffled")
    x, amount = rng.normal(size=(2, len(entities))).round(3)
    sick = rng.choice(["yes", "no"], 60)[entities]
    table = write_columns(tmp_path / "t.csv", k=[f"r{n}" for n in entities], x=x, amount=amount, sick=sick)
    assert init(tmp_path, table, "--label", "amount,sick")[1]["train_set"]["group"] == "k"


def test_copies_in_different_groups_do_not_leak(tmp_path):
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.repeat(np.arange(400), 2))
    columns = name_columns(rng.normal(size=(400, 3))[rows]) | {"label": rng.choice(["a", "b"], 400)[rows]}
    table = write_columns(tmp_path / "t.csv", k=rng.integers(0, 60, len(rows)), **columns)
    outcome = nntrainer("init", table, "--group", "k", "-o", tmp_path / "out")
    assert "a validation group has copies of them" in outcome.err
    with pytest.warns(UserWarning, match="copies of them"):
        assert compute_memorized_accuracy(tmp_path) < 0.65


def test_consecutive_years_are_no_id(tmp_path):
    snow = np.random.default_rng(0).normal(size=80).round(2)
    table = write_columns(tmp_path / "t.csv", number=range(80), year=range(1900, 1980), snow=snow)
    assert init(tmp_path, table, "--label", "snow")[1]["train_set"]["features"] == "year"


def test_a_few_frequent_integers_that_determine_the_label_are_no_entity(tmp_path):
    rng = np.random.default_rng(0)
    school = rng.permutation(
        np.repeat([12, 15, 16, 8, 19, 18, 17, 14, 20], [166, 103, 48, 32, 29, 9, 8, 6, 2])
    )
    columns = name_columns(rng.normal(size=(21, 3))[school] + rng.normal(0, 0.5, (len(school), 3)))
    table = write_columns(tmp_path / "t.csv", school=school, **columns, label=school == 8)
    assert "group" not in init(tmp_path, table)[1]["train_set"]


def test_a_number_among_times_is_named(tmp_path):
    text = "clock,label\n" + "".join(f"9:{n:02},{n % 2}\n" for n in range(40)) + "9.12,0\n"
    assert "column 'clock': the number 9.12 is not a date" in get_rejection(tmp_path, text)


def test_equal_discrete_rows_of_different_groups_are_all_trained_on(tmp_path):
    rng = np.random.default_rng(0)
    day = np.tile(np.arange(12), 50)
    columns = {
        "day": day,
        "weight": 40 + 10 * day + rng.integers(0, 20, 600),
        "label": rng.choice(["a", "b"], 600),
    }
    table = write_columns(tmp_path / "t.csv", k=np.repeat(np.arange(50), 12), **columns)
    nntrainer("init", table, "--group", "k", "-o", tmp_path / "out")
    with closing(compile_model(read_model_file(tmp_path / "out/model.ini")).data.open(0)) as data:
        assert sum(each.samples for each in data.sets.values()) == 600


@pytest.mark.parametrize(("amplitude", "expected"), [(0, "date:trend+week"), (2, "date:trend+year+week")])
def test_a_trend_gets_the_yearly_cycle_only_if_it_has_a_season(tmp_path, amplitude, expected):
    days = np.arange(700)
    labels = 0.1 * days + amplitude * np.sin(days / 58.13) + np.random.default_rng(0).normal(size=700)
    path = write_columns(tmp_path / "log.csv", date=days.astype("datetime64[D]"), y=labels)
    keys = init(tmp_path, path, "--label", "y")[1]["train_set"]
    assert (keys["split"], keys["dates"]) == ("latest", expected)
