"""Replacing several files of a directory in one atomic step, while the directory and its other files stay.

The staging directory holds the tree `new`, the tree `old` with hard links to the files that will change, and the
symbolic link `current`, which points to `old`. A commit

1. replaces each output with a symbolic link through `current`, which changes no content,
2. points `current` to `new`, which switches all outputs with one rename, and
3. replaces each symbolic link with the file that it points to, or removes it if it dangles.

On a file system without links, it moves the old files to `old`, creates the marker `committed`, and moves the new
files in. The key file leaves first and arrives last, so an incomplete output cannot be used.

`recover` completes or reverts an interrupted commit from the state on disk alone.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from nntrainer_cli.formats.durable import is_link_unsupported, sync_directory
from nntrainer_cli.formats.locks import get_hidden_path, get_owner_name


def _walk_tree(tree: Path, prefix: Path = Path()) -> Iterator[tuple[Path, bool]]:
    """Yield the relative path of each entry, and whether it is a directory. A directory follows its contents."""
    if tree.is_dir() and not tree.is_symlink():
        with os.scandir(tree) as entries:
            for entry in entries:
                if is_directory := entry.is_dir(follow_symlinks=False):
                    yield from _walk_tree(tree / entry.name, prefix / entry.name)
                yield prefix / entry.name, is_directory


def _list_files(tree: Path) -> Iterator[Path]:
    return (name for name, is_directory in _walk_tree(tree) if not is_directory)


def _list_directories(tree: Path) -> list[Path]:
    return [name for name, is_directory in _walk_tree(tree) if is_directory]


def _remove_tree(tree: Path) -> None:
    """`shutil.rmtree` would import the compression libraries, which are resident memory."""
    if tree.is_symlink() or not tree.is_dir():
        tree.unlink(missing_ok=True)
        return
    while any(_walk_tree(tree)):  # some file systems skip entries of a directory that changes during a scan
        for name, is_directory in _walk_tree(tree):
            (_remove_tree if is_directory else os.unlink)(tree / name)
    tree.rmdir()


def _make_parent(path: Path) -> Path:
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True)
    return path


def find_staging_key(path: Path) -> Path | None:
    """Return the key file of the unfinished commit that `path` is a symbolic link into, if it is one."""
    parts = path.readlink().parts if os.path.islink(path) else ()
    for index, part in enumerate(parts):
        if (name := get_owner_name(part)) and parts[index + 1 : index + 2] == ("current",):
            return Path(os.path.realpath(path.parent.joinpath(*parts[:index]))) / name
    return None


class StagingArea:
    """Pending changes to files in the directory of `key`, or below it. The caller holds the lock on `key`."""

    def __init__(self, key: Path) -> None:
        self.key, self.directory = key, key.parent
        self._root = get_hidden_path(key, "staging")
        self._old, self._new, self._current = self._root / "old", self._root / "new", self._root / "current"
        self._marker = self._root / "committed"
        self._removed: set[Path] = set()
        #: Whether readers see the new files.
        self.is_switched = False

    def stage_file(self, path: Path) -> Path:
        """Return where the new version of `path` is to be created. It discards a version that was staged before."""
        if (staged := self.get_staged_path(path)).exists():
            staged.unlink()
        return _make_parent(staged)

    def get_staged_path(self, path: Path) -> Path:
        return self._new / path.relative_to(self.directory)

    def stage_removal(self, path: Path) -> None:
        self._removed.add(path.relative_to(self.directory))

    def _list_changes(self) -> Iterator[Path]:
        return chain(
            _list_files(self._new), (name for name in self._removed if not (self._new / name).exists())
        )

    def commit(self) -> None:
        """Switch to the staged files. Call `recover` afterwards, whether this succeeds or fails."""
        changes = self._list_changes()
        first, second = next(changes, None), next(changes, None)
        del changes
        if first is None:
            return
        if second is None:
            if (self._new / first).exists():
                os.replace(self._new / first, _make_parent(self.directory / first))
            else:
                (self.directory / first).unlink()
            self.is_switched = True
            sync_directory((self.directory / first).parent)
            return
        try:
            self._link_old_files()
        except OSError as error:
            if not is_link_unsupported(error):
                raise
            self._current.unlink(missing_ok=True)
            _remove_tree(self._old)
            self._switch_by_moving()
        else:
            self._switch_by_linking()

    def _link_old_files(self) -> None:
        self._old.mkdir(parents=True)
        self._current.symlink_to(self._old.name)
        os.link(self._current, self._root / "probe", follow_symlinks=False)  # step 3 needs hard links
        for name in self._list_changes():
            if (self.directory / name).exists():
                os.link(self.directory / name, _make_parent(self._old / name))

    def _switch_by_linking(self) -> None:
        self._sync_staged_trees()
        temporary = self._root / "link"
        for name in self._list_changes():
            temporary.symlink_to(self._get_link_text(name))
            os.replace(temporary, _make_parent(self.directory / name))
        self._sync_outputs()
        temporary.symlink_to(self._new.name)
        os.replace(temporary, self._current)
        self.is_switched = True
        sync_directory(self._root)

    def _switch_by_moving(self) -> None:
        for name in sorted(self._list_changes(), key=lambda name: name != Path(self.key.name)):
            if (self.directory / name).exists():
                os.replace(self.directory / name, _make_parent(self._old / name))
        self._sync_staged_trees()
        self._sync_outputs()
        self._marker.mkdir()
        self.is_switched = True
        sync_directory(self._root)

    def _sync_staged_trees(self) -> None:
        for tree in filter(Path.is_dir, (self._old, self._new)):
            for name in (*_list_directories(tree), Path()):
                sync_directory(tree / name)
        sync_directory(self._root)

    def _sync_outputs(self) -> None:
        for name in {*_list_directories(self._old), *_list_directories(self._new), Path()}:
            if (self.directory / name).is_dir():
                sync_directory(self.directory / name)

    def _get_link_text(self, name: Path) -> Path:
        return Path(*[".."] * (len(name.parts) - 1), self._root.name, self._current.name, name)

    def _is_redirected(self, name: Path) -> bool:
        path = self.directory / name
        return path.is_symlink() and path.readlink() == self._get_link_text(name)

    def recover(self) -> None:
        """Make the outputs regular files again, all old or all new, and remove the staging directory."""
        if not self._root.is_symlink() and (self._old.is_dir() or self._marker.is_dir()):
            has_links = self._current.is_symlink()
            is_new = self._current.readlink().name == self._new.name if has_links else self._marker.is_dir()
            kept, dropped = (self._new, self._old) if is_new else (self._old, self._new)
            if has_links:
                self._resolve_links(kept, dropped)
            else:
                self._move_files(kept)
            self._sync_outputs()
            for name in _list_directories(dropped):
                with suppress(OSError):  # it has other files
                    (self.directory / name).rmdir()
            # Before `current` and the marker, without which the old files would be restored.
            _remove_tree(self._old)
        if os.path.lexists(self._root):
            _remove_tree(self._root)
        self._removed.clear()

    def _resolve_links(self, kept: Path, dropped: Path) -> None:
        """The file stays in `kept` too, for a reader that is following its symbolic link at this moment."""
        temporary = self._root / "link"
        if os.path.lexists(temporary):
            temporary.unlink()
        for name in filter(self._is_redirected, _list_files(kept)):
            os.link(kept / name, temporary)
            os.replace(temporary, self.directory / name)
        for name in filter(self._is_redirected, _list_files(dropped)):
            (self.directory / name).unlink()

    def _move_files(self, kept: Path) -> None:
        for name in sorted(_list_files(kept), key=lambda name: name == Path(self.key.name)):
            if not os.path.lexists(self.directory / name):
                os.replace(kept / name, _make_parent(self.directory / name))
