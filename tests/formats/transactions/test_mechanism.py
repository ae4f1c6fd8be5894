"""The transaction itself, interrupted at every operation, on file systems with and without links."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from nntrainer_cli.errors import InputError, NNTrainerError
from nntrainer_cli.formats.atomic import (
    copy_file,
    hold_locks,
    remove_file,
    reserve_file,
    transaction,
    write_file,
)
from tests.formats.transactions.faults import (
    FAULTS,
    intercept_operations,
    list_leftovers,
    read_visible_files,
    run_with_fault,
)

OLD = {"key": b"old key", "sub/changed": b"old", "gone/stale": b"stale", "sub/notes": b"the user's"}
NEW = {
    "key": b"new key",
    "sub/changed": b"new",
    "added/file": b"added",
    "backup": b"old key",
    "sub/notes": b"the user's",
}


def write_old_files(directory):
    shutil.rmtree(directory, ignore_errors=True)
    for name, content in OLD.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def write_new_files(directory):
    try:
        with transaction():
            reserve_file(directory / "key", with_subdirectories=True)
            for name in ("key", "sub/changed", "added/file"):
                write_file(directory / name, NEW[name])
            copy_file(directory / "key", directory / "backup")
            remove_file(directory / "gone/stale")
    except NNTrainerError as error:
        return error.exit_status
    return 0


def refuse_link(*arguments, **options):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))


@pytest.mark.parametrize(
    "fault", ["sigkill", *(pytest.param(name, marks=pytest.mark.slow) for name in ("full_disk", "sigterm"))]
)
@pytest.mark.parametrize("missing", [(), ("link", "symlink")], ids=["links", "no-links"])
def test_a_fault_at_any_operation_leaves_the_old_or_the_new_files(tmp_path, monkeypatch, fault, missing):
    directory, operations, outcomes = tmp_path / "out", count(), set()
    for name in missing:
        monkeypatch.setattr(os, name, refuse_link)
    write_old_files(directory)
    with monkeypatch.context() as patch:
        intercept_operations(patch, directory, operations.__next__)
        assert write_new_files(directory) == 0
    for index in range(next(operations)):
        write_old_files(directory)
        status = run_with_fault(monkeypatch, directory, lambda: write_new_files(directory), fault, index)
        files = read_visible_files(directory)
        assert status in FAULTS[fault] and (status or files == NEW), index
        if files not in (OLD, NEW):
            assert missing and "key" not in files, index
            assert files.items() <= OLD.items() or files.items() <= NEW.items(), index
        reserve_file(directory / "key")
        recovered = read_visible_files(directory)
        assert recovered in ((files,) if files in (OLD, NEW) else (OLD, NEW)), index
        assert not list_leftovers(directory), index
        outcomes.add(recovered == NEW)
    assert outcomes == {False, True}


@pytest.mark.slow
def test_a_kill_during_recovery_changes_nothing(tmp_path, monkeypatch):
    directory, operations = tmp_path / "out", count()
    with monkeypatch.context() as patch:
        intercept_operations(patch, write_old_files(directory), operations.__next__)
        write_new_files(directory)
    for first_index in range(0, next(operations), 7):
        write_old_files(directory)
        run_with_fault(monkeypatch, directory, lambda: write_new_files(directory), "sigkill", first_index)
        files = read_visible_files(directory)
        for index in count():
            status = run_with_fault(
                monkeypatch, directory, lambda: reserve_file(directory / "key") or 0, "sigkill", index
            )
            assert read_visible_files(directory) == files
            if status == 0:
                break
        assert not list_leftovers(directory)


def test_the_writer_of_one_file_recovers_the_commit_that_it_belongs_to(tmp_path, monkeypatch):
    directory = tmp_path / "out"
    for index in count():
        write_old_files(directory)
        run_with_fault(monkeypatch, directory, lambda: write_new_files(directory), "sigkill", index)
        if (directory / "sub/changed").is_symlink():
            break
    write_file(directory / "sub/changed", b"third")
    assert read_visible_files(directory) == OLD | {"sub/changed": b"third"}
    assert not list_leftovers(directory)


@pytest.mark.parametrize("spelling", [".", "../alias"])
def test_the_directory_itself_and_its_parent_stay_untouched(tmp_path, monkeypatch, spelling):
    """So it may be the working directory, a symbolic link, a mount point, or in an unwritable parent."""
    directory = write_old_files(tmp_path / "out")
    (tmp_path / "alias").symlink_to(directory)
    monkeypatch.chdir(directory)
    inode, parent_time = directory.stat().st_ino, tmp_path.stat().st_mtime_ns
    assert write_new_files(type(directory)(spelling)) == 0
    assert read_visible_files(directory) == NEW
    assert (directory.stat().st_ino, tmp_path.stat().st_mtime_ns) == (inode, parent_time)
    assert not (directory / "gone").exists()


def test_a_lock_excludes_other_writers_of_that_file_only(tmp_path):
    with hold_locks(), ThreadPoolExecutor(1) as other_writer:
        reserve_file(tmp_path / "a")
        with pytest.raises(InputError, match="another run is writing it"):
            other_writer.submit(reserve_file, tmp_path / "a").result()
        other_writer.submit(write_file, tmp_path / "b", b"b").result()
    assert [path.name for path in tmp_path.iterdir()] == ["b"]
