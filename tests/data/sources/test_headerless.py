import pytest

from nntrainer_cli.errors import InputError
from tests.data.support import load, load_all, sections, signature, stream

MODEL = signature("2", "2")
ROWS = "on,1.5,20\noff,-2,0.25\non,300,7\n"
VALUES = [[1.5, 20], [-2, 0.25], [300, 7]]
R_TABLE = '"kind","x","y"\n' + "".join(f'"{index}",{row}\n' for index, row in enumerate(ROWS.split()))
NUMBERED = {"header": "false", "label": "column1"}
NAMED = {"header": "false", "column_names": "kind, x, y", "label": "kind"}
ROW_NAMES = {"row_names": "true", "label": "kind"}


def write_table(directory, text):
    (directory / "t.csv").write_text(text)
    return {"type": "csv", "path": "t.csv"}


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        (ROWS, NUMBERED),
        (ROWS, NAMED),
        ("A title\n\n" + ROWS, NUMBERED | {"skip_rows": 1}),
        (ROWS.replace(",", ";").replace(".", ","), NUMBERED | {"decimal": "comma"}),
        (R_TABLE, ROW_NAMES),
        ("kind,x,y\n" + ROWS, ROW_NAMES),
        ("kind,x,y\n" + ROWS.replace("\n", ",\n"), ROW_NAMES),
    ],
)
def test_incomplete_header_gives_the_clean_result(tmp_path, text, keys):
    x, y = load(tmp_path, MODEL, **write_table(tmp_path, text), **keys)
    assert x.reshape(3, 2).tolist() == VALUES
    assert y.reshape(3, 2).tolist() == [[0, 1], [1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        (NUMBERED, ROWS),
        (NUMBERED, "1.5,20\n-2,0.25\n300,7\n"),
        (NAMED, "1.5,20\n-2,0.25\n300,7\n"),
        (NAMED, ROWS),
        (NAMED, "y,x\n20,1.5\n0.25,-2\n7,300\n"),
    ],
)
def test_inference_needs_no_label_column(tmp_path, keys, text):
    keys = write_table(tmp_path, ROWS) | keys
    (tmp_path / "new.csv").write_text(text)
    stored = load_all(tmp_path, MODEL, train=keys)[1]
    x, _ = stream(sections(tmp_path, MODEL, train=keys), tmp_path / "new.csv", stored)
    assert x.reshape(3, 2).tolist() == VALUES


@pytest.mark.parametrize(("text", "key"), [(ROWS, "header"), (R_TABLE, "row_names")])
def test_error_suggests_the_key(tmp_path, text, key):
    with pytest.raises(InputError, match=f"'{key} = ") as caught:
        load(tmp_path, MODEL, **write_table(tmp_path, text), label="kind")
    assert caught.value.suggested_key == key
