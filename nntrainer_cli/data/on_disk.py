"""Sorting and look-up in a fixed amount of memory, by way of SQLite's unlinked temporary databases."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import repeat

import numpy as np

from nntrainer_cli.data.disk_arrays import disk_failure
from nntrainer_cli.ops.tensor import Array


@contextmanager
def _database(table: str) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect("")) as database:
            database.executescript(
                f"PRAGMA page_size = 1024; PRAGMA cache_size = -512; PRAGMA journal_mode = OFF; CREATE TABLE {table}"
            )
            yield database
    except sqlite3.OperationalError as error:
        raise disk_failure(error) from None


def sorted_on_disk(items: Iterable[tuple[bytes, bytes]]) -> Iterator[tuple[bytes, bytes]]:
    """Pairs of key and value, by key. Those with equal keys keep their order."""
    with _database("items (key, value)") as database:
        database.executemany("INSERT INTO items VALUES (?, ?)", items)
        # The index holds keys alone, so the sorter's memory does not depend on the size of the values.
        database.execute("CREATE INDEX by_key ON items (key)")
        for key, value in database.execute("SELECT key, value FROM items ORDER BY key, rowid"):  # noqa: UP028
            yield key, value


class Shelf:
    """Bytes by name."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def put(self, name: bytes, value: bytes) -> None:
        self._database.execute("INSERT OR REPLACE INTO items VALUES (?, ?)", (name, value))

    def get(self, name: bytes) -> bytes:
        """Empty if nothing was put there."""
        found = self._database.execute("SELECT value FROM items WHERE key = ?", (name,)).fetchone()
        return bytes(found[0]) if found else b""


@contextmanager
def shelf_on_disk() -> Iterator[Shelf]:
    with _database("items (key PRIMARY KEY, value)") as database:
        yield Shelf(database)


class Tally:
    """How often each name occurs in each of several columns. A number stands for each name."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def meet(self, column: int, code: float, name: str) -> bool:
        """Assign `code` to `name`. Return False if another name has it."""
        row = column, code, name
        if self._database.execute("INSERT OR IGNORE INTO items VALUES (?, ?, ?, 0)", row).rowcount:
            return True
        query = "SELECT 1 FROM items WHERE part = ? AND code = ? AND name = ?"
        return bool(self._database.execute(query, row).fetchone())

    def count(self, column: int, codes: Array) -> None:
        distinct, counts = np.unique_counts(codes)
        self._database.executemany(
            "UPDATE items SET uses = uses + ? WHERE part = ? AND code = ?",
            zip(counts.tolist(), repeat(column), distinct.tolist()),
        )

    def commonest(self, column: int, maximum: int) -> list[str]:
        query = "SELECT name FROM items WHERE part = ? AND uses ORDER BY uses DESC, name LIMIT ?"
        return [name for (name,) in self._database.execute(query, (column, maximum))]


@contextmanager
def tally_on_disk() -> Iterator[Tally]:
    with _database("items (part, code, name, uses, PRIMARY KEY (part, code)) WITHOUT ROWID") as database:
        yield Tally(database)
