"""The log of a run: a line of JSON for each epoch."""

import json
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from nntrainer_cli.errors import InputError, RunError
from nntrainer_cli.formats.atomic import atomic_write
from nntrainer_cli.formats.durable import sync_file
from nntrainer_cli.runtime.history import EpochRecord, History

_LONGEST_LINE_BYTES = 64 << 10


def _is_metrics(value: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(value.get("heads", {}), dict)):
        return False
    return all(map(_is_metrics, value.get("heads", {}).values()))


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the record of each epoch. Raises InputError for a line that holds none."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE_BYTES), ""), 1):
                if line.strip():
                    yield _parse_record(line, f"{path}:{number}")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read the log: {getattr(error, 'strerror', error)}", location=path) from None


def _parse_record(line: str, location: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        record: dict[str, Any] = json.loads(line)
        match record:
            case {"epoch": int(), "train": train} if _is_metrics(train) and _is_metrics(
                record.get("valid", {})
            ):
                return record
    raise InputError(
        "expected a line of JSON with 'epoch' and 'train', as train --log writes it", location=location
    )


class Log:
    """The first write replaces the file, and later ones add to it, so that `tail -F` can follow.

    A line has the epoch's record and the best epoch so far. The first also has the settings.
    """

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self._path, self._settings = path, settings
        self._written: int | None = None
        self._best: EpochRecord | None = None

    def show(self, history: History) -> None:
        """Bring the file up to this history, which only ever grows."""
        if self._written is None:
            self._rewrite(self._lines(history, 0))
        elif len(history) > self._written:
            self._append(b"".join(self._lines(history, self._written)))
        self._written = len(history)

    def catch_up(self, history: History) -> None:
        """On resuming, bring the file up to the checkpoint. It keeps its old settings until the run's next save."""
        self._rewrite(self._lines(history, 0), keep_old=True)
        self._best = None

    def _lines(self, history: History, first: int) -> Iterator[bytes]:
        for index in range(first, len(history)):
            self._best = history.select_best(self._best, index, self._settings.get("early_stopping_start", 0))
            line = history[index].to_json() | ({"best_epoch": self._best.epoch} if self._best else {})
            yield json.dumps(line | ({} if index else {"settings": self._settings})).encode() + b"\n"

    def _rewrite(self, lines: Iterable[bytes], keep_old: bool = False) -> None:
        """Replace the file. A checkpoint holds no timings, so an epoch's seconds are taken from its old line."""
        with atomic_write(self._path) as file, closing(self._old_lines()) as old_lines:
            for line in lines:
                old = next(old_lines, b"")
                timed = (
                    re.match(rb'(.*?), "seconds": [-+.\de]+(?=[,}])', old) if old.endswith(b"}\n") else None
                )
                if timed and line.startswith(timed[1]) and not line.startswith(b', "seconds"', timed.end(1)):
                    line = old if keep_old else timed[0] + line[timed.end(1) :]
                file.write(line)

    def _old_lines(self) -> Generator[bytes]:
        with suppress(OSError), self._path.open("rb") as file:
            while line := file.readline(_LONGEST_LINE_BYTES):
                yield line

    def _append(self, lines: bytes) -> None:
        try:
            with self._path.open("ab", buffering=0) as file:
                size_bytes = file.tell()
                if file.write(lines) < len(lines):
                    file.truncate(size_bytes)
                    raise OSError(0, "there is no room for it")
                sync_file(file.fileno())
        except OSError as error:
            raise RunError(f"cannot add to {self._path}: {error.strerror}") from None
