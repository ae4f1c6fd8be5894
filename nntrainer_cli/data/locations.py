"""Where samples came from: the location of one, and those of many as columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

from nntrainer_cli.data.preprocessing import Preprocessing

#: What a kept cell counts as, beside its characters.
_CELL_OVERHEAD_CHARACTERS = 16


class SampleLocation(NamedTuple):
    file: str
    #: Of an array, counting from 0.
    sample: int | None = None
    #: Of a table, as an editor counts; the last row of a window.
    row: int | None = None
    group: str | None = None
    #: Of a forecast: the date or time that it is for.
    forecast_time: str | None = None
    #: Of an audio clip: the second at which the window starts.
    time: float | None = None
    #: The sample itself, if it was given as a text and not in a file.
    text: str | None = None

    def __str__(self) -> str:
        if self.text is not None:
            return self.text
        fields = zip(self._fields[1:], self[1:], strict=True)
        return ", ".join((self.file, *(f"{name} {value}" for name, value in fields if value is not None)))


def list_location_fields(preprocessing: Preprocessing) -> list[str]:
    """Return the fields that a table's samples have beside `file` and `row`."""
    head = preprocessing.get_head()
    is_single_step = head.get("horizon") and head.get("first_step") in (None, head["horizon"])
    is_present = {
        "group": preprocessing.source.get("group"),
        "forecast_time": preprocessing.source.get("time_step") and is_single_step,
    }
    return list(filter(is_present.get, is_present))


@dataclass(slots=True)
class LocationColumns(Sequence[SampleLocation]):
    """Each list has `sample_count` values, with None where one does not apply. A list of only None may be absent."""

    sample_count: int = 0
    #: By the name of a field of `SampleLocation`.
    fields: dict[str, list[Any]] = field(default_factory=dict)
    #: By column name: the cells of a table that its `keep` key passes on.
    kept: dict[str, list[Any]] = field(default_factory=dict)
    #: What the data section tells the task about each sample, such as an image's original size. It is never printed.
    metadata: list[Any] = field(default_factory=list)

    @staticmethod
    def collect(locations: Sequence[SampleLocation]) -> LocationColumns:
        if isinstance(locations, LocationColumns):
            return locations
        columns = zip(SampleLocation._fields, zip(*locations, strict=True), strict=False)
        count = len(locations)
        return LocationColumns(count, {name: list(own) for name, own in columns if own.count(None) < count})

    @staticmethod
    def number_samples(file: str, indices: range) -> LocationColumns:
        """Return the locations of the samples of an array at `indices`."""
        return LocationColumns(len(indices), {"file": [file] * len(indices), "sample": list(indices)})

    def __len__(self) -> int:
        return self.sample_count

    def __getitem__(self, index: Any) -> Any:
        """A slice gives `LocationColumns`."""
        fields = {name: column[index] for name, column in self.fields.items()}
        if not isinstance(index, slice):
            return SampleLocation(**fields)
        kept = {name: column[index] for name, column in self.kept.items()}
        return LocationColumns(len(range(self.sample_count)[index]), fields, kept, self.metadata[index])

    def __iter__(self) -> Iterator[SampleLocation]:
        columns = (self.fields.get(name) or repeat(None, len(self)) for name in SampleLocation._fields)
        return map(SampleLocation, *columns, strict=True)

    def select_samples(self, indices: Sequence[int]) -> LocationColumns:
        fields, kept = (
            {name: list(map(column.__getitem__, indices)) for name, column in columns.items()}
            for columns in (self.fields, self.kept)
        )
        metadata = list(map(self.metadata.__getitem__, indices)) if self.metadata else []
        return LocationColumns(len(indices), fields, kept, metadata)

    def extend(self, other: LocationColumns) -> None:
        for columns, added in (self.fields, other.fields), (self.kept, other.kept):
            for name in added:
                if name not in columns:
                    columns[name] = [None] * self.sample_count
            for name, column in columns.items():
                column += added.get(name) or [None] * other.sample_count
        if self.metadata or other.metadata:
            self.metadata = self.metadata or [None] * self.sample_count
            self.metadata += other.metadata or [None] * other.sample_count
        self.sample_count += other.sample_count

    def get_present_fields(self) -> dict[str, list[Any]]:
        """Return a copy of `fields`, in the order of `SampleLocation`."""
        return {name: self.fields[name] for name in SampleLocation._fields if name in self.fields}

    def count_kept_characters(self) -> int:
        """Return the size of the kept cells, for comparison with `MAX_KEPT_CHARACTERS`."""
        size = 0
        for column in self.kept.values():
            size += sum(map(len, filter(None, column))) + _CELL_OVERHEAD_CHARACTERS * len(column)
        return size
