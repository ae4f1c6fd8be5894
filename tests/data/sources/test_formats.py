"""What is particular to each format of table. tests/scaffold/test_formats.py compares whole runs."""

import datetime
import gzip
import json
import lzma
import os
from compression import zstd

import numpy as np
import pytest
from arro3.core import Array, DataType, list_array

from nntrainer_cli.data.cells import Dialect
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.sources import estimate_format_bytes, open_table
from nntrainer_cli.errors import InputError
from tests.data.sources.formats import WRITERS, to_parquet, to_workbook, to_zip
from tests.data.support import load, signature

TABLE = {"x": [1.5, 2.0, None], "text": ['a "b",\nc', "é", "}, {"]}
ROWS = [("1.5", 'a "b",\nc'), ("2", "é"), ("", "}, {")]


@pytest.fixture
def read_table(tmp_path):
    """Return the names and the rows of a file with `content`."""

    def read(suffix, content, required=(), decimal_comma=False, **options):
        (path := tmp_path / f"t{suffix}").write_bytes(content)
        dialect = Dialect([","], decimal_comma, 0, 2000, 100, **options)
        with path.open("rb") as file, open_table(file, Origin(str(path)), dialect, required) as table:
            return table.names, list(table.read_rows())

    return read


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("is_misnamed", [False, True])
def test_every_format_gives_the_same_cells(read_table, suffix, is_misnamed):
    names, rows = read_table(".txt" if is_misnamed else suffix, WRITERS[suffix](TABLE), ["x"])
    assert names == ["x", "text"]
    assert [(x.removesuffix(".0"), text) for x, text in rows] == ROWS


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet", ".xlsx"])
def test_typed_numbers_follow_the_decimal_mark_of_training(read_table, suffix):
    content = WRITERS[suffix]({"x": [1.5], "version": ["1.5"]})
    assert read_table(suffix, content, ["x"], decimal_comma=True)[1] == [("1,5", "1.5")]


@pytest.mark.parametrize("suffix", sorted(WRITERS.keys() - {".csv", ".jsonl"}))
def test_truncated_file_is_an_error(read_table, suffix):
    with pytest.raises(InputError, match=r"truncated|is not JSON"):
        read_table(suffix, WRITERS[suffix](TABLE)[:-5], ["x"])


@pytest.mark.parametrize("suffix", WRITERS)
def test_long_row_is_an_error(read_table, suffix):
    with pytest.raises(InputError, match=r"row \d.* limit of 2000 characters"):
        read_table(suffix, WRITERS[suffix]({"x": [1, 2], "text": ["a", "b" * 3000]}), ["x"])


@pytest.mark.parametrize("template", ["{0}\n{1}\n", "[{0},{1}]"])
def test_json_keeps_the_spelling_of_numbers(read_table, template):
    text = template.format('{"a": 1.10, "b": true}', '{"b": "\\u0000", "a": 1.1}')
    assert read_table(".json", text.encode())[1] == [("1.10", "True"), ("1.1", "\0")]


@pytest.mark.parametrize("indent", [None, 2])
def test_json_array_is_read_across_blocks(read_table, monkeypatch, indent):
    monkeypatch.setattr("nntrainer_cli.data.sources.text_reader.TEXT_BLOCK_BYTES", 64)
    records = [{"a": "é}" * (index % 50), "b": {"c": {}}} for index in range(300)]
    rows = read_table(".json", json.dumps(records, indent=indent, ensure_ascii=False).encode())[1]
    assert [row[0] for row in rows] == [record["a"] for record in records]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "has no rows"),
        ('[{"a": 1}, 2]', "row 2: expected a JSON object"),
        ('[{"a": 1}, {"a": }]', "row 2: is not JSON"),
        ('[{"a": 1} {"a": 2}]', "expected ',' or ']' after row 1"),
        ('[{"a": 1}]\n[{"a": 2}]', "text follows the array"),
        ('{"a": {"0": 1, "1": 2}}', "orient='records'"),
        ('{\n"data": []\n}', "is not a JSON array of rows"),
        ('{"a": 1}\n{"a": 2}, {"a": 3}\n', "row 2: is not JSON"),
    ],
)
def test_bad_json_names_the_cause(read_table, text, message):
    with pytest.raises(InputError, match=message):
        read_table(".json", text.encode())


def test_parquet_types(read_table):
    strings = DataType.string()
    columns = {
        "float32": Array([0.1, None], DataType.float32()),
        "class": [1.0, -0.5],
        "id": [2**53 + 1, None],
        "dictionary": Array(["a", None], strings).cast(DataType.dictionary(DataType.int8(), strings)),
        "flag": [True, None],
        "time": Array([90, 0], DataType.int64()).cast(DataType.timestamp("s", tz="+01:00")),
        "list": list_array(Array([0, 2, 2], DataType.int32()), Array(["a", "b"], strings)),
    }
    assert read_table(".parquet", to_parquet(columns))[1] == [
        ("0.1", "1", "9007199254740993", "a", "true", "1970-01-01T01:01:30+01:00", '["a", "b"]'),
        ("", "-0.5", "", "", "", "1970-01-01T01:00:00+01:00", "[]"),
    ]


@pytest.mark.parametrize(("index", "names"), [("__index_level_0__", ["", "x"]), ("id", ["id", "x"])])
def test_pandas_index_is_as_in_its_csv(read_table, index, names):
    metadata = {"pandas": json.dumps({"index_columns": [index]})}
    content = to_parquet({"x": [5], index: [7]}, key_value_metadata=metadata, skip_arrow_metadata=True)
    assert read_table(".parquet", content) == (names, [("7", "5")])


def test_parquet_numbers_are_not_formatted(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "nntrainer_cli.data.sources.arrow_columns._format_numbers", lambda *_, **__: pytest.fail("formatted")
    )
    values = np.arange(20_000) / 8
    content = to_parquet({"x": values.tolist(), "label": ["a", "b"] * 10_000}, max_row_group_size=7000)
    (tmp_path / "t.parquet").write_bytes(content)
    assert (
        load(tmp_path, signature("1", "2"), type="csv", path="t.parquet")[0].ravel().tolist()
        == values.tolist()
    )


def test_parquet_estimate_follows_pages_and_not_row_groups(tmp_path):
    column, estimates = {"x": Array(np.arange(1_000_000.0))}, []
    for page_bytes in (1 << 16, 1 << 23):
        options = {"data_page_size_limit": page_bytes, "data_page_row_count_limit": 10**6}
        (tmp_path / "t").write_bytes(to_parquet(column, dictionary_enabled=False, **options))
        estimates.append(estimate_format_bytes(tmp_path / "t"))
    assert estimates[1] - estimates[0] > 8_000_000


def test_workbook_cells_and_row_numbers(read_table):
    rows = [
        ["x", "when", "note"],
        [1, datetime.datetime(2024, 3, 31, 14, 5), "a\nb"],
        [True, datetime.date(2024, 4, 1)],
    ]
    assert read_table(".xlsx", to_workbook({"Data": rows}))[1] == [
        ("1", "2024-03-31 14:05:00", "a\nb"),
        ("True", "2024-04-01", ""),
    ]
    with pytest.raises(InputError, match="row 5: has a value to the right"):
        read_table(".xlsx", to_workbook({"Data": [[], *rows, [1, 2, 3, 4]]}), ["x"])


def test_choice_of_sheet(read_table):
    content = to_workbook(
        {"Notes": [["Read me"]], "Old": [["x", "y"], [1, 2]], "New": [["x", "z"], [3, 4]], "Empty": []}
    )
    assert (
        read_table(".xlsx", content, ["z"])[1] == read_table(".xlsx", content, sheet="new")[1] == [("3", "4")]
    )
    for options, message in [({}, "'Old', 'New' could each be"), ({"sheet": "Neu"}, "has no sheet 'Neu'")]:
        with pytest.raises(InputError, match=message) as caught:
            read_table(".xlsx", content, **options)
        assert caught.value.suggested_key == "sheet"


def test_sparse_sheet_is_rejected_before_it_is_loaded(read_table):
    rows = [["x"], *[[]] * 20_000, [None] * 16_000 + [1]]
    with pytest.raises(InputError, match=r"would take \d+ MiB to load"):
        read_table(".xlsx", to_workbook({"Data": rows}))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(to_zip({"a.csv": "x\n1", "b.csv": "x\n2"}), "holds 2 files", id="two files"),
        pytest.param(gzip.compress(to_parquet({"x": [1]})), r"not plain text \(parquet\)", id="nested"),
        pytest.param(to_zip({"mimetype": "", "content.xml": ""}), "OpenDocument", id="ods"),
        pytest.param(zstd.compress(b"x" * (1 << 24)), "limit of 2000 characters", id="bomb"),
    ],
)
def test_bad_archive_names_the_cause(read_table, content, message):
    with pytest.raises(InputError, match=message):
        read_table(".zip", content)


def test_estimate_counts_the_window_of_xz(tmp_path):
    for preset in (0, 6):
        (tmp_path / str(preset)).write_bytes(lzma.compress(b"x\n1\n", preset=preset))
    assert estimate_format_bytes(tmp_path / "6") - estimate_format_bytes(tmp_path / "0") == 7 << 20


def test_pipe_must_be_plain_text():
    reader, writer = os.pipe()
    os.write(writer, gzip.compress(b"x\n1\n"))
    os.close(writer)
    with open(reader, "rb") as file, pytest.raises(InputError, match="pass the file by its name"):
        open_table(file, Origin("-"), Dialect([","], False, 0, 100, 100), ()).__enter__()
