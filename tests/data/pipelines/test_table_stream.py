"""Tables are parsed a batch of columns at a time, and no result depends on where a batch ends."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nntrainer_cli.data import InferenceBatch, Preprocessing
from nntrainer_cli.data.sources import text_reader
from nntrainer_cli.errors import InputError
from tests.data.support import load, sections, signature, stream

CSV = {"type": "csv", "path": "t.csv", "features": "a, b", "classes": "p, q"}
BAD_ROWS = "a,b,label\n1,2,p\n3,x,q\n5,6,p\ny,8,q\n9\n11,12,p\n"


@pytest.fixture(autouse=True, params=[4, 32, 1024])
def text_block_bytes(request, monkeypatch):
    monkeypatch.setattr(text_reader, "TEXT_BLOCK_BYTES", request.param)


def stream_bad_rows(directory, rows, on_bad_row):
    (directory / "t.csv").write_text(BAD_ROWS)
    data = sections(directory, signature("2", "2"), train=CSV)
    batch = InferenceBatch(
        [np.zeros((1, 1, 1, 2), np.float32)], lambda locations: rows.append(locations[0].row)
    )
    batch.skipped = on_bad_row
    data.create_section_for(
        directory / "t.csv", data.for_use(Preprocessing.from_keys({"scale": ()}))
    ).fill_batch(batch, None)


def test_the_first_bad_row_is_reported_whatever_its_column(tmp_path):
    rows = []
    with pytest.raises(InputError, match="row 3, column 'b': 'x' is not a number"):
        stream_bad_rows(tmp_path, rows, None)
    assert rows == [2]
    with pytest.raises(InputError, match="row 3, column 'b': 'x' is not a number"):
        load(tmp_path, signature("2", "2"), **CSV)


def test_skipped_rows_are_reported_in_order(tmp_path):
    events = []
    stream_bad_rows(tmp_path, events, lambda error: events.append(str(error).split(", ", 1)[1][:5]))
    assert events == [2, "row 3", 4, "row 5", "row 6", 7]


def test_streamed_windows_of_interleaved_groups_equal_the_stored_ones(tmp_path):
    groups = np.random.default_rng(0).choice(["u", "u", "u", "v"], 60)
    lines = [f"{row},{-row},{group},{'pq'[row % 2]}" for row, group in enumerate(groups)]
    (tmp_path / "t.csv").write_text("\n".join(["a,b,unit,label", *lines]))
    model, keys = signature("1:4:2", "2"), CSV | {"group": "unit", "window": 4, "stride": 3}
    windows, locations = stream(sections(tmp_path, model, train=keys), tmp_path / "t.csv")
    order = np.argsort([location.group for location in locations], kind="stable")
    assert_array_equal(windows[order], load(tmp_path, model, **keys)[0])
    assert [location.row for location in locations] == (windows[:, 0, -1, 0] + 2).tolist()
