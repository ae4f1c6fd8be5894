"""Drawn tables in drawn dialects give every row back, or an error with a row's number."""

import csv
import io
import re
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nntrainer_cli.data.cells import DELIMITERS, Dialect
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.sources import open_table
from nntrainer_cli.errors import InputError

WORDS = st.text("abé ", min_size=1, max_size=6).map(lambda text: f"w{text}w")
TEXTS = st.text('abé1 ",;|\t\n', max_size=8).map(str.strip)
STRAY_QUOTES = st.tuples(
    st.sampled_from(["", '"', '""', ' "']), WORDS, st.sampled_from(["", '"', '" w', '""'])
).map("".join)
STORAGE = st.fixed_dictionaries(
    {
        "line_end": st.sampled_from(["\n", "\r\n", "\r"]),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
        "ends_line": st.booleans(),
        "block_bytes": st.sampled_from([4, 16, 100, 1 << 18]),
    }
)
DELIMITER = st.sampled_from(list(DELIMITERS.values()))


@st.composite
def draw_table(draw, cells):
    """Return the header and the rows, in which the column `id` has a different key in each row."""
    width = draw(st.integers(1, 4))
    position = draw(st.integers(0, width))
    rows = draw(st.lists(st.lists(cells, min_size=width, max_size=width), min_size=1, max_size=8))
    key = draw(st.sampled_from(["{}", "key{}"]))
    rows = [[*row[:position], key.format(index), *row[position:]] for index, row in enumerate(rows)]
    return ["id" if index == position else f"name{index}" for index in range(width + 1)], rows


def read_rows(text, header, storage, quoting=None, on_bad_row=None):
    text = text if storage["ends_line"] else text.removesuffix("\n")
    file = io.BufferedReader(io.BytesIO(text.replace("\n", storage["line_end"]).encode(storage["encoding"])))
    encoding = storage["encoding"].removesuffix("-sig")
    dialect = Dialect(list(DELIMITERS.values()), False, 0, 1000, 100, encoding, quoting=quoting)
    with (
        patch("nntrainer_cli.data.sources.text_reader.TEXT_BLOCK_BYTES", storage["block_bytes"]),
        open_table(file, Origin("t.csv"), dialect, header, on_bad_row=on_bad_row) as table,
    ):
        return [[cell.strip() for cell in row] for row in table.read_rows()]


def join_unquoted(header, rows, delimiter):
    return "".join(delimiter.join(row) + "\n" for row in [header, *rows])


@settings(deadline=None)
@given(draw_table(TEXTS), DELIMITER, st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), STORAGE)
def test_quoted_table_is_read_exactly(table, delimiter, quoting, storage):
    header, rows = table
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows([header, *rows])
    assert read_rows(text.getvalue(), header, storage, "standard") == rows
    try:
        assert read_rows(text.getvalue(), header, storage) == rows
    except InputError as error:
        assert re.search(r"row \d+: .*'quoting = standard'", str(error))


@settings(deadline=None)
@given(draw_table(WORDS | STRAY_QUOTES), DELIMITER, STORAGE)
def test_stray_quotes_lose_no_row(table, delimiter, storage):
    header, rows = table
    text, position = join_unquoted(header, rows, delimiter), header.index("id")
    assert read_rows(text, header, storage, "none") == [[cell.strip() for cell in row] for row in rows]
    try:
        actual = read_rows(text, header, storage)
    except InputError as error:
        line = int(re.search(r"row (\d+)", str(error))[1])
        assert '"' in text.split("\n")[line - 1]
        assert error.suggested_key == "quoting"
    else:
        assert [row[position] for row in actual] == [row[position] for row in rows]


@settings(deadline=None)
@given(draw_table(WORDS | STRAY_QUOTES), DELIMITER, STORAGE)
def test_each_skipped_row_is_reported(table, delimiter, storage):
    header, rows = table
    errors, position = [], header.index("id")
    actual = read_rows(join_unquoted(header, rows, delimiter), header, storage, on_bad_row=errors.append)
    skipped_lines = [int(re.search(r"row (\d+)", str(error))[1]) for error in errors]
    expected = [row[position] for line, row in enumerate(rows, 2) if line not in skipped_lines]
    assert [row[position] for row in actual] == expected
    assert len(actual) + len(errors) == len(rows)


PLAIN = {"line_end": "\n", "encoding": "utf-8", "ends_line": True, "block_bytes": 1 << 18}


@pytest.mark.parametrize(
    ("text", "header"),
    [
        ('text\nfine\n"Best film\nok\na 12"\nlast\n', ["text"]),
        ('text, tag\nfine, a\n"Best film, b\na 12", c\n', ["text", "tag"]),
    ],
)
def test_two_stray_quotes_are_an_error_where_no_other_cell_needs_quotes(text, header):
    with pytest.raises(InputError, match=r"row 3: a quoted cell runs on"):
        read_rows(text, header, PLAIN)


@pytest.mark.parametrize("block_bytes", [16, 1 << 18])
@pytest.mark.parametrize("first", ['"yes, fine"', '"a ""fine"" one"'])
def test_single_column_has_multiline_cells_if_other_cells_need_quotes(first, block_bytes):
    text = f'text\n{first}\nplain\nplain\nplain\nplain\n"two\nlines"\n'
    assert read_rows(text, ["text"], PLAIN | {"block_bytes": block_bytes})[-1] == ["two\nlines"]
