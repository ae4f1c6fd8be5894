"""A JSON array with a flat object for each row. Rows count from 1."""

from collections.abc import Iterator
from itertools import groupby

from nntrainer_cli.data.sources.json_elements import read_elements
from nntrainer_cli.data.sources.json_records import NOT_AN_OBJECT, JsonSource
from nntrainer_cli.data.sources.records import Records


class JsonArraySource(JsonSource):
    def _read_records(self) -> Iterator[Records]:
        for elements in read_elements(
            self._text, self._decoder, self.dialect.max_row_characters, self.origin
        ):
            for element_type, run in groupby(elements, type):
                records = list(run)
                self.row += len(records)
                rows = range(self.row - len(records), self.row)
                if element_type is dict:
                    yield rows, records
                else:
                    for row in rows:
                        self._reject_row(row, NOT_AN_OBJECT)
