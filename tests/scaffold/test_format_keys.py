"""The keys of a table's format that `init` detects, and the files for which it must not."""

import numpy as np
import pytest

from nntrainer_cli.errors import InputError
from nntrainer_cli.scaffold.table_files import find_partition_key
from tests.scaffold.test_init import get_rejection, init, trained

VALUES = np.random.default_rng(0).uniform(0, 9, (90, 2)).round(2)
ROWS = [f"{a},{b},{'big' if a > 4 else 'small'}\n" for a, b in VALUES]


def init_text(directory, text, *options):
    (directory / "t.csv").write_text(text)
    report, sections = init(directory, directory / "t.csv", *options)
    return report["decided"]["data"], sections["train_set"]


def create_quoted_rows(quotes):
    rows = [f"{n % 7}\tsize {n % 3}\t{'pq'[n % 2]}\n" for n in range(900)]
    for index, text in quotes.items():
        rows[index] = f"1\t{text}\tp\n"
    return "".join(rows)


@pytest.mark.parametrize("quotes", [{5: '"open', 20: '12"'}, {800: '"open'}, {3: '"so" good'}])
def test_stray_quotes_are_text(tmp_path, quotes):
    data, keys = init_text(tmp_path, "x\tnote\tlabel\n" + create_quoted_rows(quotes))
    assert (data, keys["quoting"]) == ("900 rows", "none")


@pytest.mark.parametrize(
    "text",
    [
        '"x"\tnote\tlabel\n' + create_quoted_rows({800: '"open'}),
        "x\tnote\tlabel\n" + create_quoted_rows({5: '"a\tb"', 800: '"open'}),
    ],
    ids=["quoted header", "quoted delimiter"],
)
def test_a_stray_quote_in_a_file_that_quotes_cells_is_an_error(tmp_path, text):
    assert "row 802" in get_rejection(tmp_path, text)


@pytest.mark.parametrize("options", [[], ["--label", "label"]])
def test_row_names(tmp_path, options):
    text = '"a","b","label"\n' + "".join(f'"{index}",{row}' for index, row in enumerate(ROWS, 1))
    data, keys = init_text(tmp_path, text, *options)
    assert (data, keys["row_names"], keys["features"]) == ("90 rows", "true", "a, b")


@pytest.mark.parametrize(("label", "features"), [("label", "a, b"), ("b", "a, label")])
def test_hive_partitions_are_one_table(tmp_path, label, features):
    for name, rows in ("very%20big", VALUES[VALUES[:, 0] > 4]), ("small", VALUES[VALUES[:, 0] <= 4]):
        (directory := tmp_path / "data" / f"label={name}").mkdir(parents=True)
        np.savetxt(directory / "part-0.csv", rows, "%.2f", ",", header="a,b", comments="")
    report, sections = init(tmp_path, tmp_path / "data", "--label", label)
    keys = sections["train_set"]
    assert (keys["directory_column"], keys["features"]) == ("label", features)
    assert not {"window", "group"} & set(keys)
    assert label == "b" or "small, very big" in report["decided"]["task"]


def test_partitions_by_several_columns_are_refused(tmp_path):
    (directory := tmp_path / "data" / "year=2024" / "label=a").mkdir(parents=True)
    (directory / "part-0.csv").write_text("a,b\n1,2\n")
    with pytest.raises(InputError, match=r"partitioned by several columns \(year=2024/label=a\)"):
        find_partition_key(tmp_path / "data")


@pytest.mark.parametrize(
    ("header", "row_format", "options", "features"),
    [
        ('"a" "b" "label"\n', '"{0}" {1} {2} "very {3}"\n', [], "a, b"),
        ('"a" "b" "label"\n', '"{0}" {1} {2} "very {3}"\n', ["--label", "label"], "a, b"),
        ("# a b\n", "{1:.18e} {2:.18e}\n", ["--label", "b"], "a"),
        ("", "{1:.18e} {2:.18e}\n", ["--label", "column2"], "column1"),
        ("     a      b label\n", "{1:6} {2:6} {3} \n", [], "a, b"),
    ],
)
def test_space_delimited_files(tmp_path, header, row_format, options, features):
    rows = [
        row_format.format(index, a, b, "big" if a > 4 else "small") for index, (a, b) in enumerate(VALUES, 1)
    ]
    data, keys = init_text(tmp_path, header + "".join(rows), *options)
    assert (data, keys["delimiter"], keys["features"]) == ("90 rows", "space", features)


def test_a_title_above_two_columns_is_no_short_header(tmp_path):
    data, keys = init_text(tmp_path, "Sizes\na,label\n" + "".join(row.partition(",")[2] for row in ROWS))
    assert data == "90 rows" and "row_names" not in keys


@pytest.mark.parametrize(
    ("options", "features"),
    [
        (["--label", "column3"], "column1, column2"),
        (["--label", "size", "--set", "train_set.column_names=a,b,size"], "a, b"),
        (["--set", "train_set.column_names=a,b,label"], "a, b"),
        (["--task", "anomaly"], "column1, column2, column3"),
    ],
)
def test_a_file_without_a_header(tmp_path, options, features):
    data, keys = init_text(tmp_path, "".join(ROWS), *options)
    assert (data, keys["header"], keys["features"]) == ("90 rows", "false", features)


def test_a_file_without_a_header_trains_with_an_unused_last_column(tmp_path):
    _, keys = init_text(tmp_path, "".join(row.replace("\n", ",0\n") for row in ROWS), "--label", "column3")
    assert keys["column_names"] == "column1, column2, column3, column4"
    assert trained(tmp_path, "--epochs", 20)["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("text", "options", "hint"),
    [
        ("".join(ROWS), [], "one of column1, column2, column3"),
        ("".join(ROWS), ["--label", "size"], "column1 to column3"),
        ("ham,see you\nspam,win now\nham,ok\n", [], "one of column1, column2"),
        ("2019,2020,size\n" + "".join(ROWS), [], "one of 2019, 2020, size"),
        ("a,2020,size\n" + "".join(ROWS), ["--label", "sise"], "no column 'sise'"),
        ("0,1,2\n" + "1,5,2\n3,1,4\n" * 9, ["--task", "anomaly"], "train_set.header=false"),
    ],
    ids=["no label", "named label", "only text", "years", "misspelt label", "numbered columns"],
)
def test_errors_name_the_columns_that_the_file_has(tmp_path, text, options, hint):
    assert hint in get_rejection(tmp_path, text, *options)


@pytest.mark.parametrize("title", ["Sizes,,\n,,\n", "Sizes\n,,\n", "Sizes,,\nby hand,,\n"])
def test_a_title_that_is_padded_with_delimiters_is_no_header(tmp_path, title):
    data, keys = init_text(tmp_path, f"{title}a,b,label\n" + "".join(ROWS))
    assert (data, keys["features"]) == ("90 rows", "a, b")
