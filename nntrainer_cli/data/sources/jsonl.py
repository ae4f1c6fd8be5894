"""JSON Lines with one flat object on each line."""

from collections.abc import Iterator
from pathlib import PurePath

from nntrainer_cli.data.sources.json_records import NOT_AN_OBJECT, JsonSource
from nntrainer_cli.data.sources.records import Record, Records
from nntrainer_cli.data.suffixes import get_content_suffix
from nntrainer_cli.errors import InputError


class JsonLinesSource(JsonSource):
    def _read_records(self) -> Iterator[Records]:
        for rows, lines in self._read_lines():
            records = self._decode_objects(",\n".join(lines))
            if (
                rows[0] == 1
                and records
                and all(isinstance(each, dict | list) for each in records[0].values())
            ):
                self._reject_single_object("has only nested values")
            if records and len(records) == len(rows):
                yield rows, records
            else:
                yield from self._parse_lines(rows, lines, self._parse_line)

    def _parse_line(self, line: str) -> Record:
        try:
            record = self._decoder.decode(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"is not JSON ({getattr(error, 'msg', error)})") from None
        if not isinstance(record, dict):
            raise InputError(NOT_AN_OBJECT)
        return record

    def _reject_single_object(self, cause: str) -> None:
        """A `.json` file whose first line is no row is a single object, such as pandas writes by default."""
        if get_content_suffix(PurePath(self.origin.name)) == ".json":
            raise self.origin.error(
                f"is not a JSON array of rows, and line 1 {cause:.80}; expected an object for each row, as from "
                "pandas' orient='records'"
            )

    def _reject_row(self, row: int, message: str, suggested_key: str = "") -> None:
        if row == 1:
            self._reject_single_object(message.partition(";")[0])
        super()._reject_row(row, message)
