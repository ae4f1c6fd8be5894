import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nntrainer_cli.data import Preprocessing
from nntrainer_cli.errors import InputError, NNTrainerWarning
from tests.data.support import load, load_all, sections, signature, stream

MODEL = signature("2", "2")
CSV = {"type": "csv", "path": "t.csv", "label": "kind"}
CLEAN = "air temp,load,kind\n1.5,20,on\n-2,0.25,off\n3e2,7,on\n"


def table(directory, text, model=MODEL, **keys):
    (directory / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load(directory, model, **CSV | keys)


def write_rows(path, header, rows):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r").rstrip(), {}),
        ('"' + CLEAN.replace(",", '", "').replace("\n", '"\n"')[:-1], {}),
        ("\n" + CLEAN.replace("\n", "\n\n,,\n"), {}),
        (CLEAN.replace("air temp,load,kind", " Air  Temp ,LOAD, Kind"), {}),
        (CLEAN.replace("air temp", '"air\ntemp"'), {}),
        (CLEAN.replace(",", "\t"), {}),
        (CLEAN.replace(",", " ; "), {}),
        (CLEAN.replace("\n", ",,\n"), {}),
        ("," + CLEAN.replace("\n", "\n9,")[:-2], {}),
        ("sep=;\n" + CLEAN.replace(",", ";"), {}),
        ('Pump 3" log, March\n\n' + CLEAN, {}),
        (CLEAN.replace("-2", "air temp,load,kind\n\u22122"), {}),
        (CLEAN.replace("kind\n", "kind\n°C,1/min,\n"), {}),
        (CLEAN.replace("kind\n", "kind\n[m/s2],[%],[-]\nAvg,Smp\n"), {}),
        (CLEAN.replace("kind\n", "kind\nK,,\n").replace("-2", "air temp,load,kind\nK,,\n-2"), {}),
        (CLEAN.replace("kind\n", "kind\n-,-,-\n"), {"fill_missing": "true"}),
        (CLEAN.replace(",", ";").replace(".", ","), {"decimal": "comma"}),
        (CLEAN.encode("utf-16"), {"encoding": "UTF-16"}),
        ("title\n" * 80 + CLEAN, {"skip_rows": 80}),
    ],
)
@pytest.mark.parametrize("features", [{}, {"features": "air_temp, load"}])
def test_files_as_people_save_them(tmp_path, text, keys, features):
    x, y = table(tmp_path, text, **keys, **features)
    assert x.reshape(3, 2).tolist() == [[1.5, 20], [-2, 0.25], [300, 7]]
    assert y.reshape(3, 2).tolist() == [[0, 1], [1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("0.25", ""), "row 3, column 'load': the cell is empty"),
        (CLEAN.replace("0.25", "NaN"), "row 3, column 'load': 'NaN' is not a number"),
        (CLEAN.replace("1.5,20", "NaN,NaN"), "row 2, column 'air temp'"),
        (CLEAN.replace("1.5,20", "1.5 K,$20"), "row 2, column 'air temp'"),
        (CLEAN.replace("-2,0.25,off", "K,kg,"), "row 3, column 'air temp'"),
        (CLEAN.replace("0.25", "1_0"), "'1_0' is not a number"),
        (CLEAN.replace("0.25", "1e39"), "float32 can hold"),
        (CLEAN.replace("off", ""), "row 3, column 'kind': the label is missing"),
        ("title\n\n" + CLEAN.replace("7", "7 kg"), "row 6, column 'load'"),
        (CLEAN.replace(",", ";").replace(".", ","), "row 2, column 'air temp'.*set 'decimal = comma'"),
        (CLEAN.replace("0.25", "0,25"), "row 3: has 4 cells, but the header has 3.*decimal"),
        (CLEAN.replace("0.25,", ""), "row 3: has 2 cells"),
        (CLEAN.replace("off", '"off'), "row 3: .*quotes"),
        (CLEAN.replace("kind", "kinds"), "no column 'kind'; did you mean 'kinds'"),
        (CLEAN.replace("air temp", "load"), "the column 'load' twice"),
        ("title\n" * 80 + CLEAN, "skip_rows"),
        (CLEAN.encode("utf-16"), "set 'encoding'"),
        (CLEAN.replace("off", "aus\xe9").encode("cp1252"), "row 3, column 'kind'.*'encoding'"),
        (CLEAN + "1,2,idle\n", "3 classes .*but the model has 2 outputs"),
        (CLEAN.replace("20", '"1,300"'), "set 'thousands = load:comma'"),
        ("x," * 3000 + CLEAN, "has 3003 columns"),
        (CLEAN + "1" * 50_000, "row 5: is past the limit"),
        ("air temp,load,kind\n", "no rows"),
        ("", "is empty"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_bad_file_is_reported_with_its_place(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"model\.ini:3: .*t\.csv.*{message}"):
        table(tmp_path, text)


def test_a_last_row_of_totals_is_pointed_out(tmp_path):
    with pytest.warns(NNTrainerWarning, match="row 4 is read as data"):
        table(tmp_path, "day,a,kind\nMon,1,2\nTue,3,4\nTotal,9,6\n", signature("1", "1", False), features="a")


@pytest.mark.parametrize(
    "summary",
    ["302.5,27.25,Total\n", "302.5,,TOTAL:", "100.83,9.1,Mean\n", "$302.50,27.25,Sum\n101,9.08,Average"],
)
@pytest.mark.parametrize("is_comma", [False, True])
def test_a_row_of_sums_or_means_is_skipped(tmp_path, summary, is_comma):
    text = CLEAN.replace("-2", "1") + summary
    text = text.replace(",", ";").replace(".", ",") if is_comma else text
    with pytest.warns(NNTrainerWarning, match=r"row [56] .* is skipped, since it holds the sums or means"):
        loaded = table(tmp_path, text, decimal="comma" if is_comma else "point")
    assert len(loaded[0]) == 3


def test_a_running_total_at_the_end_of_a_block_is_data(tmp_path, monkeypatch):
    monkeypatch.setattr("nntrainer_cli.data.sources.text_reader.TEXT_BLOCK_BYTES", 8)
    text = "day,a,kind\nMon,1,2\nTue,3,4\nTotal,4,6\n" + "Wed,1,2\n" * 3
    assert len(table(tmp_path, text, signature("1", "1", False), features="a")[0]) == 6


def test_hourly_stamps_need_a_date_order(tmp_path):
    text = "at,kind\n2024033114,1\n2024033123,2\n2024040100,3\n"
    keys = {"features": "at", "dates": "at:trend"}
    with pytest.raises(
        InputError, match=r"row 2, column 'at': '2024033114' .* or Unix times; set 'date_order'"
    ):
        table(tmp_path, text, signature("1", "1", False), **keys)
    days, _ = table(tmp_path, text, signature("1", "1", False), date_order="ymd", **keys)
    assert days.ravel()[-1] == 19_814


def test_a_keyword_in_the_label_column_gets_a_warning_unless_it_is_a_class(tmp_path):
    with pytest.warns(NNTrainerWarning, match="row 5 is read as data"):
        table(tmp_path, CLEAN + "1,2,Total\n", signature("2", "3"))
    assert len(table(tmp_path, "a,b,kind\n1,1,average\n3,3,good\n2,2,average\n")[0]) == 3


@pytest.mark.parametrize("text", ['{"x": 1, "kind": "on"}\n{"y": 2}\n', '[{"x": 1, "kind": "on"}, {"y": 2}]'])
def test_json_without_any_feature_is_an_error_despite_imputation(tmp_path, text):
    with pytest.raises(InputError, match="has none of the columns a, b; its keys are: x, kind, y"):
        table(tmp_path, text, features="a, b", fill_missing="true")


def test_integers_that_equal_the_means_by_coincidence_are_data(tmp_path):
    with pytest.warns(NNTrainerWarning, match="row 4 is read as data"):
        assert len(table(tmp_path, "a,b,kind\n1,1,good\n3,3,good\n2,2,average\n")[0]) == 3


def test_a_thousands_separator_is_not_taken_for_a_decimal_point(tmp_path):
    with pytest.raises(InputError, match=r"'1\.234' is not a number"):
        table(tmp_path, "a;b;kind\n1.234;1,5;x\n", decimal="comma")


@pytest.mark.parametrize(
    ("labels", "outputs", "classes", "expected"),
    [
        ("2 0 1.0", "3", ["0", "1", "2"], np.eye(3)[[2, 0, 1]]),
        ("10 9 -1", "3", ["-1", "9", "10"], np.eye(3)[[2, 1, 0]]),
        ("yes no yes", "1", ["no", "yes"], [[1], [0], [1]]),
    ],
)
def test_labels_become_sorted_classes(tmp_path, labels, outputs, classes, expected):
    write_rows(tmp_path / "t.csv", "a,kind", enumerate(labels.split()))
    sets, stored = load_all(tmp_path, signature("1", outputs), train=CSV)
    assert list(stored.keys["classes"]) == classes
    assert_array_equal(sets["train"][1][:, 0, 0], expected)


def test_regression_on_several_columns(tmp_path):
    x, y = table(tmp_path, "u,a,v\n1.5,2,-3\n", signature("1", "2", classifies=False), label="v, u")
    assert (x.ravel().tolist(), y.ravel().tolist()) == ([2], [-3, 1.5])


def test_another_set_may_order_its_columns_differently_but_not_bring_new_classes(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN)
    (tmp_path / "u.csv").write_text("kind;note;load;air temp\non;fine;20;1.5\n")
    split_names = {"train": CSV, "test": {"type": "csv", "path": "u.csv"}}
    sets, _ = load_all(tmp_path, MODEL, **split_names)
    assert_array_equal(sets["test"], [array[:1] for array in sets["train"]])
    (tmp_path / "u.csv").write_text("air temp,load,kind\n1,2,of\n")
    with pytest.raises(
        InputError, match="row 2, column 'kind': 'of' is not one of the classes; did you mean 'off'"
    ):
        load_all(tmp_path, MODEL, **split_names)


def test_rows_1_to_4_give_two_windows_with_the_label_of_their_last_row(tmp_path):
    x, y = table(
        tmp_path, "a,kind\n1,10\n2,20\n3,30\n4,40\n", signature("1:3:1", "1", False), window=3, stride=1
    )
    assert x.reshape(2, 3).tolist() == [[1, 2, 3], [2, 3, 4]]
    assert y.ravel().tolist() == [30, 40]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [("1:3:2", [1, -1, 2, -2, 3, -3]), ("6", [1, -1, 2, -2, 3, -3]), ("2:1:3", [1, 2, 3, -1, -2, -3])],
)
def test_a_window_takes_the_shape_of_the_input(tmp_path, shape, expected):
    text = "a,b,kind\n11,19,0\n12,18,0\n13,17,0\n"
    x, _ = table(tmp_path, text, signature(shape, "1", False), window=3, mean="10, 20")
    assert x.ravel().tolist() == expected


def test_an_input_that_fits_no_window_is_told_what_would(tmp_path):
    with pytest.raises(
        InputError, match=r"2:1:3 \(conv1d\) or 1:3:2 \(recurrent\), but the model's is 1:2:3"
    ):
        table(tmp_path, CLEAN, signature("1:2:3", "2"), window=3)


def test_no_window_crosses_a_file_or_a_group_even_if_groups_are_interleaved(tmp_path):
    directory = tmp_path / "[logs]"
    directory.mkdir()
    write_rows(directory / "1.csv", "a,unit,kind", [(n + 100 * (n % 2), "pq"[n % 2], 0) for n in range(10)])
    write_rows(directory / "2.csv", "a,unit,kind", [(n, "p", 0) for n in (50, 51, 52)])
    keys = CSV | {"path": "*.csv", "window": 2, "stride": 2, "group": "unit"}
    model = signature("1:2:1", "1", False)
    x, _ = load(directory, model, **keys)
    assert x.reshape(-1, 2).tolist() == [[0, 2], [4, 6], [50, 51], [101, 103], [105, 107]]
    x, sources = stream(sections(directory, model, train=keys), directory / "1.csv")
    assert x.reshape(-1, 2).tolist() == [[0, 2], [101, 103], [4, 6], [105, 107]]
    assert [(source.row, source.group) for source in sources] == [(4, "p"), (5, "q"), (8, "p"), (9, "q")]


@pytest.mark.parametrize("group", [{}, {"group": "unit"}])
def test_splitting_comes_before_windowing(tmp_path, group):
    write_rows(tmp_path / "t.csv", "a,unit,kind", [(n, n // 100, n // 500) for n in range(1000)])
    keys = CSV | {"features": "a", "window": 5, "valid_split": 0.2} | group
    sets, _ = load_all(tmp_path, signature("1:5:1", "2"), train=keys)
    train, valid = (set(sets[split_name][0].ravel()) for split_name in ("train", "valid"))
    assert not train & valid
    assert (len(train), len(valid), sum(row < 500 for row in valid)) == (800, 200, 100)
    assert all((np.diff(arrays[0], axis=2) == 1).all() for arrays in sets.values())
    if group:
        assert len({row // 100 for row in valid}) == 2


def test_statistics_come_from_the_training_rows_and_serve_everywhere(tmp_path):
    values = np.random.default_rng(0).normal(size=3000) + 1e9
    write_rows(tmp_path / "t.csv", "a,b,kind", [(value, 7, n % 2) for n, value in enumerate(values.tolist())])
    keys = CSV | {"normalize": "true", "valid_split": 0.5}
    sets, stored = load_all(tmp_path, MODEL, train=keys)
    train, valid = (
        sets[split_name][0].reshape(-1, 2).astype(np.float64) for split_name in ("train", "valid")
    )
    assert_allclose([train.mean(axis=0), train.std(axis=0)], [[0, 0], [1, 0]], atol=1e-5)
    assert abs(valid[:, 0].mean()) > 1e-3
    for data, record in (
        (
            sections(tmp_path, MODEL),
            Preprocessing.from_record(json.loads(json.dumps(stored.to_record())), "w"),
        ),
        (sections(tmp_path, MODEL, train=keys), None),
    ):
        found = stream(data, tmp_path / "t.csv", record, batch=64)[0]
        assert_array_equal(np.sort(found[:, 0, 0, 0]), np.sort([*train[:, 0], *valid[:, 0]]))


def test_normalizing_by_range(tmp_path):
    x, _ = table(tmp_path, "a,b,kind\n2,-1,p\n4,0,q\n10,1,p\n", normalize="minmax")
    assert x.reshape(3, 2).tolist() == [[0, 0], [0.25, 0.5], [1, 1]]


def test_a_first_row_of_numbers_is_not_swallowed_as_a_header(tmp_path):
    (tmp_path / "t.csv").write_text("1,2\n3,4\n")
    with pytest.raises(InputError, match="expected a header"):
        stream(sections(tmp_path, MODEL), tmp_path / "t.csv")


def test_a_row_that_may_be_data_is_not_passed_over_in_silence(tmp_path):
    with pytest.warns(NNTrainerWarning, match=r"row 2 \(ERR, ERR, on\) is passed over as units"):
        assert len(table(tmp_path, CLEAN.replace("1.5,20", "ERR,ERR"))[0]) == 2


def test_a_group_that_is_shorter_than_the_window_is_counted(tmp_path):
    with pytest.warns(NNTrainerWarning, match="1 file.* fewer than 2 rows"):
        table(tmp_path, "a,unit,kind\n1,p,0\n2,p,1\n3,q,0\n", window=2, group="unit")


def test_an_exact_name_wins_over_another_spelling(tmp_path):
    text, one = "t,T,kind\n1,2,3\n", signature("1", "1", False)
    assert table(tmp_path, text, signature("2", "1", False))[0].ravel().tolist() == [1, 2]
    assert table(tmp_path, text, signature("2", "1", False), features="T, t")[0].ravel().tolist() == [2, 1]
    assert [array.item() for array in table(tmp_path, "t,T\n1,2\n", one, label="T")] == [1, 2]
    with pytest.raises(InputError, match="no column 't' apart from"):
        table(tmp_path, "T\n2\n", one, features="t", label="T")
    with pytest.raises(InputError, match="as 'Ab' and 'aB'; name one exactly"):
        table(tmp_path, "Ab,aB,kind\n1,2,3\n", one, features="ab")
