"""A stage in a thread of its own gives the results, errors and warnings of a single thread."""

import threading
import warnings
from contextlib import closing

import pytest

from nntrainer_cli.data import limits
from nntrainer_cli.data.progress import progress_hook, report_progress
from nntrainer_cli.data.read_ahead import read_ahead
from nntrainer_cli.data.sources import csv, text_reader
from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.system import overheads
from tests.data.support import read, sections, signature, stream

TABLE = {"type": "csv", "path": "t.csv", "label": "kind", "features": "x, city, day"}
TABLE |= {"categories": "city:3", "dates": "day:trend", "normalize": "true", "valid_split": 0.25}


def test_messages_and_the_error_arrive_with_their_items():
    def produce_items():
        for index in range(6):
            warn(f"warning {index}")
            report_progress("items", "rows", index)
            yield threading.current_thread()
        raise InputError("the end")

    events, threads = [], set()
    token = progress_hook.set(lambda progress: events.append(progress.done))
    try:
        with warnings.catch_warnings(), pytest.raises(InputError, match="the end"):
            warnings.simplefilter("always")
            warnings.showwarning = lambda message, *_: events.append(str(message))
            for thread in read_ahead(produce_items()):
                events.append("item")
                threads.add(thread)
    finally:
        progress_hook.reset(token)
    assert events == [event for index in range(6) for event in (f"warning {index}", index, "item")]
    assert len(threads) == 2


@pytest.mark.parametrize("bad_row", ["", "oops,b,2024-01-01,no\n", "1,b\n"])
def test_table_is_the_same_with_a_thread(tmp_path, monkeypatch, bad_row):
    monkeypatch.setattr(limits, "MIN_READ_AHEAD_BYTES", 0)
    monkeypatch.setattr(text_reader, "TEXT_BLOCK_BYTES", 256)
    rows = [
        f"{index / 7:.3f},{'abc'[index % 3]},2024-01-{index % 28 + 1:02},{('no', 'yes')[index % 2]}\n"
        for index in range(400)
    ]
    path = tmp_path / "t.csv"
    path.write_text("".join(["x,city,day,kind\n", *rows]))
    data = sections(tmp_path, signature("5", "2"), train=TABLE)
    with closing(data.open(0)) as opened:
        stored = opened.preprocessing
    path.write_text("".join(["x,city,day,kind\n", *rows[:300], bad_row, *rows[300:]]))
    threads, split_rows = set(), csv.split_rows
    monkeypatch.setattr(
        csv, "split_rows", lambda *each: threads.add(threading.get_ident()) or split_rows(*each)
    )

    def read_sets(data):
        with closing(data.open(0)) as opened:
            return [array.tobytes() for dataset in opened.sets.values() for array in read(dataset)]

    def stream_rows(data):
        inputs, locations = stream(data, path, stored)
        return inputs.tobytes(), locations

    def get_outcome(function, worker_bytes):
        threads.clear()
        try:
            return function(data.within(True, 0, 1, worker_bytes))
        except InputError as error:
            return str(error)

    for function in (read_sets, stream_rows):
        expected = get_outcome(function, overheads.TABLE_READ_AHEAD_BYTES - 1)
        assert len(threads) == 1 and ("row 302" in expected) == bool(bad_row)
        assert get_outcome(function, overheads.TABLE_READ_AHEAD_BYTES) == expected
        assert len(threads) == 2
