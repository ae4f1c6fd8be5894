"""The progress of long reads: what the sources report, and when a command draws it."""

import gzip
import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

from nntrainer_cli.cli.read_bar import format_progress
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.progress import ReadProgress, progress_hook
from nntrainer_cli.data.sources.text import read_records, read_text
from tests.data.support import load, signature
from tests.data.test_prefetch import write_images
from tests.support import ENVIRONMENT, nntrainer

TABLE = "x,y\n" + "".join(f"{index * 7 % 101 / 3},{'ab'[index * 7 % 101 > 50]}\n" for index in range(101))
PROGRAM = "from nntrainer_cli.cli import main, read_bar; read_bar.DELAY_SECONDS = {}; main.main()"
ERASE = "\r\x1b[K"


@pytest.fixture
def reports():
    reports = []
    with progress_hook.set(reports.append):
        yield reports


def run_on_terminal(directory, *arguments, delay_seconds=0, stdout=subprocess.DEVNULL):
    """Return what the command writes to the terminal of its standard error."""
    reader, writer = pty.openpty()
    command = [sys.executable, "-c", PROGRAM.format(delay_seconds), *arguments]
    environment = ENVIRONMENT | {"TERM": "xterm"}
    subprocess.run(
        command, cwd=directory, stdout=stdout, stderr=writer, env=environment, check=True, timeout=120
    )
    os.write(writer, b"end")
    text = b""
    while not text.endswith(b"end"):
        text += os.read(reader, 1 << 16)
    os.close(reader), os.close(writer)
    return text.decode()


def test_format():
    assert format_progress(ReadProgress("a.csv", "bytes", 1 << 20, 4 << 20)) == (
        "a.csv:  25% |#####               | 1.0 MiB/4.0 MiB"
    )
    assert format_progress(ReadProgress("pipe", "rows", 1234)) == "pipe: 1,234 rows"
    assert format_progress(ReadProgress("x" * 99, "files", 9, lambda: 8)).endswith("#| 8/8 files")


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
def test_a_table_reports_the_bytes_of_its_file(tmp_path, reports, name):
    size_bytes = (tmp_path / name).write_bytes(
        gzip.compress(TABLE.encode()) if ".gz" in name else TABLE.encode()
    )
    load(tmp_path, signature("1", "2"), type="csv", path=name, label="y")
    assert (str(tmp_path / name), "bytes", size_bytes, size_bytes) in reports


def test_a_directory_reports_its_files(tmp_path, reports):
    write_images(tmp_path / "photos", 5)
    load(tmp_path, signature("3:100:100", "2"), type="images", path="photos")
    assert [(each.done, each.total()) for each in reports] == [(2, 5), (4, 5), (5, 5)]


def test_an_array_reports_its_samples(tmp_path, reports):
    np.savez(tmp_path / "a.npz", x=np.zeros((3000, 2), np.float32), y=np.arange(3000) % 2)
    load(tmp_path, signature("2", "2"), type="numpy", path="a.npz")
    assert ("samples", 2048, 3000) in [each[1:] for each in reports]


@pytest.mark.parametrize(
    ("name", "read"), [("a.txt", read_text), ("a.jsonl", read_records), ("a.json", read_records)]
)
def test_the_text_of_a_language_model_reports_its_bytes(tmp_path, reports, name, read):
    record = {"text": "one two"}
    content = {"a.txt": "one two", "a.jsonl": json.dumps(record), "a.json": json.dumps([record])}[name]
    (tmp_path / name).write_text(content)
    assert len(list(read(tmp_path / name, Origin(name)))) == 1
    assert reports == [(name, "bytes", len(content), len(content))]


@pytest.mark.slow
def test_commands_draw_and_erase_the_bar_only_where_it_disturbs_no_output(tmp_path):
    (tmp_path / "t.csv").write_text(TABLE)
    infer = "infer", "m/model.ini", "t.csv"
    for arguments in (
        ("init", "t.csv", "-o", "m", "--label", "y"),
        ("train", "m/model.ini", "--steps", "1"),
        ("eval", "m/model.ini"),
        (*infer, "-o", "p.csv"),
    ):
        text = run_on_terminal(tmp_path, *arguments)
        assert "t.csv: 100% |####" in text and text.rindex(ERASE) > text.rindex("|####")
    assert "%" not in run_on_terminal(tmp_path, *infer, "-o", "q.csv", delay_seconds=1000)
    assert "%" not in run_on_terminal(tmp_path, *infer, "-o", "r.csv", "--json")
    assert "%" not in run_on_terminal(tmp_path, *infer, stdout=subprocess.PIPE)
    assert "\r" not in nntrainer("eval", tmp_path / "m/model.ini").err
