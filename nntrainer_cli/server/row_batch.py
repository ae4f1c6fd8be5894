"""The fast path for requests of a few table rows, which are encoded, run, decoded and formatted together.

Each of those steps takes about as long for one row as for dozens. Whatever needs an error or a warning is left to
`SharedBatch`, which gives it a location.
"""

import io
from collections.abc import Iterable
from typing import TYPE_CHECKING

from nntrainer_cli.data import LocationColumns
from nntrainer_cli.errors import InputError
from nntrainer_cli.jobs.infer import BatchRunner, find_nan_sample
from nntrainer_cli.jobs.predictions import MAX_CHUNK_VALUES, Decoder, create_records
from nntrainer_cli.jobs.raw import RawReader
from nntrainer_cli.jobs.writers import JsonLinesWriter
from nntrainer_cli.server.errors import HttpError
from nntrainer_cli.server.job import Job

if TYPE_CHECKING:
    from nntrainer_cli.data.pipelines.table_row import RowEncoder

#: For more rows, the column path is faster.
_MAX_REQUEST_ROWS = 64


class RowBatch:
    def __init__(self, reader: RawReader, runner: BatchRunner, decoder: Decoder) -> None:
        self._reader, self._runner, self._decoder = reader, runner, decoder
        self._capacity = min(len(runner.inputs[0]), MAX_CHUNK_VALUES // max(2, decoder.schema.value_count))
        self._file = io.BytesIO()
        self._writer = JsonLinesWriter(self._file, decoder.schema)
        self._encoder: RowEncoder | None = None
        ranking = decoder.schema.find_column("ranking")
        #: `create_records` is faster than the writer for one row, but has only the best class.
        self._ranks_classes = bool(ranking and ranking.shape[1] > 1)

    def answer_jobs(self, jobs: Iterable[Job]) -> None:
        """Finish those of `jobs` that need nothing else."""
        waiting: list[tuple[Job, int]] = []
        numbers: list[float] = []
        locations = None
        for job in jobs:
            if not (parsed := self._parse_request(job)):
                continue
            row_count = parsed[1].sample_count
            if locations is not None and locations.sample_count + row_count <= self._capacity:
                numbers += parsed[0]
                locations.extend(parsed[1])
            else:
                if locations is not None:
                    self._answer_batch(waiting, numbers, locations)
                waiting, (numbers, locations) = [], parsed
            waiting.append((job, row_count))
        if locations is not None:
            self._answer_batch(waiting, numbers, locations)

    def _parse_request(self, job: Job) -> tuple[list[float], LocationColumns] | None:
        if not job.body.is_in_memory:
            return None
        try:
            data = job.read_json()
            rows = data if type(data) is list else [data]
            if len(rows) > min(_MAX_REQUEST_ROWS, self._capacity):
                return None
            result = None
            for row_number, row in enumerate(rows, 1):
                encoder = self._reader.find_row_encoder(row)
                if not (encoder and (parsed := encoder.parse_row(list(row.values()), row_number))):
                    return None
                if result:
                    result[0].extend(parsed[0])
                    result[1].extend(parsed[1])
                result, self._encoder = result or parsed, encoder
        except HttpError, InputError:
            return None
        return result

    def _answer_batch(
        self, jobs: list[tuple[Job, int]], numbers: list[float], locations: LocationColumns
    ) -> None:
        assert self._encoder is not None
        outputs = self._runner.compute_together([self._encoder.encode_rows(numbers)])
        if find_nan_sample(outputs) is not None:
            return
        predictions = self._decoder.decode_outputs(locations, outputs)
        if predictions.row_count == 1 and not self._ranks_classes:
            jobs[0][0].send_json({"predictions": create_records(self._decoder.schema, predictions)})
            return
        self._file.seek(0)
        self._file.truncate()
        self._writer.write(predictions)
        lines, start = self._file.getvalue().split(b"\n"), 0
        for job, row_count in jobs:
            job.write(b'{"predictions": [%b]}' % b", ".join(lines[start : start + row_count]))
            job.finish()
            start += row_count
