"""The profile of a table that exceeds its chunks, counters and sample: what `init` concludes holds for all rows."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from nntrainer_cli.data.sections.table import CsvSection
from nntrainer_cli.scaffold.profiling import row_chunks, row_sample, table_profile
from nntrainer_cli.scaffold.request import Request
from tests.data.sources.formats import to_parquet
from tests.scaffold.test_init import get_rejection, init

ROW_COUNT = 3000
RNG = np.random.default_rng(0)
BASE = {
    "x": RNG.normal(size=ROW_COUNT).round(3).tolist(),
    "label": RNG.choice(["p", "q"], ROW_COUNT).tolist(),
}


@pytest.fixture(autouse=True)
def lower_limits(monkeypatch):
    monkeypatch.setattr(row_chunks, "_CHUNK_CELLS", 1)
    monkeypatch.setattr(row_sample, "_MAX_ROWS", 600)
    monkeypatch.setattr(table_profile, "BLOCK_CELLS", 700)
    monkeypatch.setattr(table_profile, "_MAX_COUNTER_BYTES", 20_000)


def format_table(columns):
    return "".join(",".join(map(str, row)) + "\n" for row in [columns, *zip(*columns.values(), strict=True)])


def replace_last(cells, cell):
    return [*cells[:-1], cell]


def init_keys(directory, **columns):
    (directory / "t.csv").write_text(format_table(BASE | columns))
    report, sections = init(directory, directory / "t.csv")
    return sections["train_set"] | report["left_out"]


def profile_text(path, text, group=None):
    path.write_text(text)
    keys = CsvSection(Request(path, Path()).train_section(path="-"))
    return table_profile.profile_table([path], keys, ["label"], group)


def test_the_last_row_counts(tmp_path):
    keys = init_keys(
        tmp_path,
        x=replace_last(BASE["x"], "broken"),
        day=replace_last(
            [f"{n % 12 + 1:02}/{n % 11 + 1:02}/2020" for n in RNG.permutation(ROW_COUNT)], "01/13/2020"
        ),
        rare=replace_last([0] * ROW_COUNT, 1),
        label=["", *BASE["label"][2:], "r"],
    )
    assert (keys["classes"], keys["missing_values"], keys["date_order"]) == ("p, q, r", "broken", "mdy")
    assert (keys["features"], keys["1 row(s)"]) == ("x, day, rare", "whose label is missing")


@pytest.mark.parametrize(
    ("cells", "cell", "cause"),
    [
        (BASE["x"], "1e39", "float32"),
        (BASE["x"], "1.2.3", "not a number"),
        ([f"2020-01-{n % 28 + 1:02}" for n in range(ROW_COUNT)], "2020-02-30", "not a date"),
        (BASE["label"], "größe", "--set train_set.encoding"),
    ],
    ids=["overflow", "number", "date", "encoding"],
)
def test_a_bad_cell_in_the_last_row_is_located(tmp_path, cells, cell, cause):
    message = get_rejection(tmp_path, format_table(BASE | {"z": replace_last(cells, cell)}).encode("cp1252"))
    assert f"row {ROW_COUNT + 1}, column 'z'" in message and cause in message


def test_a_class_name_in_another_encoding_is_rejected(tmp_path):
    message = get_rejection(tmp_path, "x,label\n1,groß\n2,klein\n".encode("cp1252"))
    assert "row 2, column 'label'" in message and "--set train_set.encoding" in message


def test_ids_and_categories_are_told_apart_in_any_order(tmp_path):
    towns = [f"hamlet {n}" for n in range(900)] + [f"town {n // 3}" for n in range(ROW_COUNT - 900)]
    keys = init_keys(
        tmp_path, key=[f"K{n}" for n in range(ROW_COUNT)], id=7 * RNG.permutation(ROW_COUNT), town=towns
    )
    assert keys["keep"] == "key, id"
    assert 500 < int(keys["categories"].removeprefix("town:")) < 900


CELLS = ["1", "-2.5", "+3", "1e-3", " 4 ", "\u22125", "true", "", "NA", "1", "7", "0.25"]


def summarize(metadata):
    numbers = metadata.numbers
    counts = metadata.missing_count, metadata.blank_count, metadata.texts, metadata.first_text
    return counts, numbers.count, numbers.low, numbers.high, numbers.last, numbers.falls, numbers.whole


def test_wide_tables_and_record_sources_give_the_same_statistics(tmp_path, monkeypatch):
    columns = BASE | {
        "mixed": RNG.choice(CELLS, ROW_COUNT).tolist(),
        "whole": RNG.integers(0, 9, ROW_COUNT).tolist(),
    }
    columns["late"] = [*columns["mixed"][:2000], "unknown", "word", *columns["mixed"][2002:]]
    narrow = profile_text(tmp_path / "t", format_table(columns))
    mixed = narrow.columns[2]
    assert mixed.values == Counter(cell.strip() for cell in columns["mixed"] if cell not in ("", "NA"))
    assert (mixed.numbers.low, mixed.numbers.high, mixed.texts) == (-5, 7, 0)

    records = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    lines = "".join(f"{json.dumps(record)}\n" for record in records)
    from_records = profile_text(tmp_path / "t", f"\n{lines}")
    monkeypatch.setattr(table_profile, "_MAX_NARROW_COLUMNS", 1)
    wide = profile_text(tmp_path / "t", format_table(columns))
    for other in (wide, from_records):
        assert list(map(summarize, other.columns)) == list(map(summarize, narrow.columns))


@pytest.mark.parametrize("max_narrow_columns", [1, 64])
@pytest.mark.parametrize("cell", [None, 1e39, float("-inf"), 0.5, -999.0])
def test_stored_numbers_give_the_statistics_of_their_texts(tmp_path, monkeypatch, max_narrow_columns, cell):
    monkeypatch.setattr(table_profile, "_MAX_NARROW_COLUMNS", max_narrow_columns)
    monkeypatch.setattr(row_chunks, "_CHUNK_CELLS", 4000)
    columns = BASE | {"late": replace_last([float(n % 7) for n in range(ROW_COUNT)], cell)}
    columns["code"] = replace_last(list(range(ROW_COUNT)), 2**53 + 1)
    monkeypatch.setattr("nntrainer_cli.data.sources.parquet_layout._MAX_BATCH_ROWS", 300)
    (tmp_path / "t.parquet").write_bytes(to_parquet(columns))
    keys = CsvSection(Request(tmp_path, Path()).train_section(path="-", missing_values="-999"))
    actual = table_profile.profile_table([tmp_path / "t.parquet"], keys, ["label"], None)
    texts = {name: [str(each).removesuffix(".0") for each in cells] for name, cells in columns.items()}
    (tmp_path / "t.csv").write_text(format_table(texts).replace("None", ""))
    expected = table_profile.profile_table([tmp_path / "t.csv"], keys, ["label"], None)
    for stored, parsed in zip(actual.columns, expected.columns, strict=True):
        assert (stored.numbers.count, *summarize(stored)[2:]) == (
            parsed.numbers.count,
            *summarize(parsed)[2:],
        )
        assert (stored.blank_count, stored.texts) == (parsed.blank_count, parsed.texts)
        assert bool(stored._first_overflow) == bool(parsed._first_overflow)
        assert list(stored.sample) == list(parsed.sample)


@pytest.mark.parametrize("first_cell", ["pending", 1.5])
def test_the_label_of_a_forecast_depends_on_all_rows(tmp_path, first_cell):
    """`y` is the label unless `x` holds numbers too, which its first rows misrepresent."""
    other_cells = ["pending"] * 2400 if first_cell == 1.5 else BASE["x"][600:]
    text = format_table({"x": [first_cell] * 600 + other_cells, "y": BASE["x"]})
    (tmp_path / "t.csv").write_text(text)
    if first_cell == 1.5:
        assert init(tmp_path, tmp_path / "t.csv", "--task", "forecast")[1]["train_set"]["label"] == "y"
    else:
        assert "cannot tell which column" in get_rejection(tmp_path, text.encode(), "--task", "forecast")


def test_the_sample_has_consecutive_rows_from_the_whole_table(tmp_path):
    sample = profile_text(tmp_path / "t.csv", format_table(BASE | {"x": range(ROW_COUNT)})).sample
    assert list(map(int, sample["x"])) == sample.row_indices.tolist() == (sample.row_numbers - 2).tolist()
    assert sample.row_indices.tolist() == [n for n in range(ROW_COUNT) if n % 1024 < 128]


def test_label_changes_are_counted_within_groups(tmp_path):
    columns = {
        "device": [n % 3 for n in range(ROW_COUNT)],
        "label": [n % 3 + n // 1000 for n in range(ROW_COUNT)],
    }
    profile = profile_text(tmp_path / "t.csv", format_table(columns), "device")
    assert (profile.groups, profile.changes) == (3, 9)
