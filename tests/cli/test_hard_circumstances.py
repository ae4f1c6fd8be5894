"""The command where streams, threads, directories and file systems let it down."""

import errno
import os
import shlex
import shutil
import stat
import subprocess
import sys
import threading
from importlib.machinery import EXTENSION_SUFFIXES

import pytest

from nntrainer_cli.engines.threads import can_start_threads
from tests.formats.transactions.faults import read_visible_files
from tests.support import COMMAND, ENVIRONMENT, ROOT, needs_native, nntrainer
from tests.training.runs import SAVES, files_in, settings, write_run

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and Linux's limits")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    nntrainer("train", write_run(directory, SAVES))
    return directory


def shell(line, directory, **options):
    """`$run` is the command, and `$gone` a pipe whose reader has left."""
    reader, writer = os.pipe()
    os.close(reader)
    line = line.replace("$run", f"exec {shlex.join(COMMAND)}").replace("$gone", str(writer))
    options = {"env": ENVIRONMENT, "timeout": 120, "pass_fds": [writer]} | options
    with open(writer, "wb"):
        return subprocess.run(["bash", "-c", line], cwd=directory, capture_output=True, text=True, **options)


@needs_linux
@pytest.mark.parametrize("streams", ["2>&-", "2>/dev/full", "2>&$gone", "<&- >&$gone"])
def test_training_goes_on_with_no_one_listening(trained, tmp_path, streams):
    write_run(tmp_path, SAVES)
    result = shell(f"$run train model.ini {streams}", tmp_path)
    assert result.returncode == 0 and "error" not in result.stderr.lower()
    assert files_in(tmp_path / "out") == files_in(trained / "out")


@needs_linux
def test_a_mistake_keeps_its_status_with_no_one_listening(tmp_path):
    assert shell("$run train absent.ini 2>/dev/full", tmp_path).returncode == 2


@needs_linux
@pytest.mark.parametrize(
    "line",
    [
        "eval model.ini --json >/dev/full",
        "infer model.ini valid.npz >&-",
        "--help >/dev/full",
        "--version >&-",
    ],
)
def test_results_that_cannot_be_written_get_one_line(trained, line):
    result = shell(f"$run {line}", trained)
    assert result.returncode == 1
    assert result.stderr.startswith("error: cannot write the results to") and result.stderr.count("\n") == 1


def test_predictions_end_quietly_when_their_reader_leaves(trained):
    result = shell("$run infer model.ini valid.npz >&$gone", trained)
    assert (result.returncode, result.stderr) == (141, "")


def test_a_deleted_working_directory(trained, tmp_path):
    model, leave = write_run(tmp_path, SAVES), "mkdir gone && cd gone && rmdir ../gone && $run train"
    assert shell(f"{leave} {model}", tmp_path).returncode == 0
    assert files_in(tmp_path / "out") == files_in(trained / "out")
    rejected = shell(f"{leave} {model} --save here.bin", tmp_path)
    assert rejected.returncode and "the working directory is gone" in rejected.stderr
    assert rejected.stderr.count("\n") == 1


@needs_linux
def test_training_needs_no_thread(tmp_path, engine):
    """A new thread's stack is as large as the limit on the first one's, and here no such stack fits."""
    limits = "ulimit -s 40000000 && ulimit -v 30000000 || exit 77"
    model = ROOT / "configs/fashion_mlp.ini"
    result = shell(
        f"{limits}; $run train {model} --smoke --batch-size 512 --threads 3 --engine {engine}", tmp_path
    )
    if result.returncode == 77:
        pytest.skip("the limit on the stack cannot be raised")
    assert result.returncode == 0 and "3 updates" in result.stdout, result.stderr


def test_trying_for_threads_leaves_none_behind():
    before = set(threading.enumerate())
    assert can_start_threads(5) and set(threading.enumerate()) <= before


def failing(monkeypatch, function, number, directories_only=False):
    real = getattr(os, function)

    def fail(descriptor, *rest):
        if directories_only and not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            return real(descriptor, *rest)
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, function, fail)


@needs_linux
@pytest.mark.filterwarnings("ignore:the swap directory")
@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP])
def test_a_file_system_that_cannot_sync_or_reserve(trained, tmp_path, monkeypatch, number):
    failing(monkeypatch, "fsync", number)
    failing(monkeypatch, "posix_fallocate", number)
    nntrainer("train", write_run(tmp_path, SAVES), "--log", tmp_path / "log.jsonl", *settings(fsu=True))
    assert (tmp_path / "out/last.bin").read_bytes() == (trained / "out/last.bin").read_bytes()
    assert (tmp_path / "log.jsonl").read_text().count("\n") == 3


def test_a_directory_that_cannot_be_synced_fails_the_save(tmp_path, monkeypatch):
    failing(monkeypatch, "fsync", errno.EIO, directories_only=True)
    failed = nntrainer("train", write_run(tmp_path, SAVES), status=1)
    assert not read_visible_files(tmp_path / "out")
    assert "last.bin: Input/output error; any earlier file is unchanged" in failed.err


@needs_native
def test_kernel_modules_that_cannot_load(tmp_path):
    package = shutil.copytree(ROOT / "nntrainer_cli", tmp_path / "nntrainer_cli", ignore=lambda *_: ["csrc"])
    for module in (package / "engines/native").glob(f"*{EXTENSION_SUFFIXES[-1]}"):
        if not module.name.startswith("_cpu"):
            module.write_text("built for another machine")
    write_run(tmp_path)
    for line, expected in (("--version", "engine numpy"), ("train model.ini --smoke", "on numpy")):
        result = shell(f"$run {line}", tmp_path)
        assert result.returncode == 0 and expected in result.stdout
        assert result.stderr.count("warning: the native engine cannot be loaded") == 1
