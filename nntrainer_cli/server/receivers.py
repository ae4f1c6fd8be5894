"""The responses of /predict and /v1/embeddings. Both are written as the outputs come."""

import base64
import io
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from nntrainer_cli.data import LocationColumns
from nntrainer_cli.formats.float_text import format_rows
from nntrainer_cli.jobs.infer import OutputBuffer
from nntrainer_cli.jobs.predictions import Decoder, OutputSchema, Predictions
from nntrainer_cli.jobs.writers import JsonWriter
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.ops.text_layout import text_length
from nntrainer_cli.server.errors import HttpError
from nntrainer_cli.server.job import Job
from nntrainer_cli.server.shared_batch import Receiver

#: OpenAI's limit on the texts of one request.
MAX_EMBEDDING_INPUTS = 2048


def _end_response(job: Job, fields: dict[str, Any]) -> None:
    """Close the list that is being written, and add `fields` and any warnings to the object around it."""
    if job.warnings:
        fields = fields | {"warnings": job.warnings}
    job.write(f"], {json.dumps(fields)[1:]}".encode() if fields else b"]}")
    job.finish()


class _ResponseWriter(JsonWriter):
    """Writes to a job, and calls each uploaded file by the client's name for it."""

    def __init__(self, job: Job, schema: OutputSchema) -> None:
        super().__init__(io.BytesIO(), schema)
        self._job = job

    def write(self, batch: Predictions) -> None:
        if not batch.row_count:
            return
        if names := self._job.file_names:
            fields = batch.locations.fields
            for field in fields.keys() & {"file", "group"}:
                fields[field] = list(map(names.get, fields[field], fields[field], strict=True))
        super().write(batch)

    def _write_text(self, chunks: Iterable[str]) -> None:
        for chunk in chunks:
            self._job.write(chunk.encode())


class PredictionReceiver(Receiver):
    def __init__(self, job: Job, decoder: Decoder) -> None:
        super().__init__(job)
        self._writer = _ResponseWriter(job, decoder.schema)
        self._buffer = OutputBuffer(decoder, self._writer.write)

    def add_outputs(self, locations: LocationColumns, outputs: list[Array]) -> None:
        self._buffer.add(locations, outputs)

    def finish(self) -> None:
        self._buffer.flush()
        if not self._writer.samples:
            self.job.write(b'{"predictions": [')
        _end_response(self.job, {})


class EmbeddingReceiver(Receiver):
    def __init__(self, job: Job, model_name: str, dimension_count: int, padding_token: int) -> None:
        super().__init__(job)
        self._model_name, self._dimension_count, self._padding_token = (
            model_name,
            dimension_count,
            padding_token,
        )
        self._is_base64 = False
        self._text_count = self._written_count = self._token_count = 0

    def read_texts(self) -> list[str]:
        """Parse and check the request."""
        request = self.job.read_json()
        if not isinstance(request, dict):
            raise HttpError(400, "expected a JSON object with the key 'input'")
        if (encoding := request.get("encoding_format")) not in (None, "float", "base64"):
            raise HttpError(400, f"expected 'float' or 'base64', not {encoding!r:.40}", "encoding_format")
        if request.get("dimensions") not in (None, self._dimension_count):
            raise HttpError(
                400, f"this model's embeddings have {self._dimension_count} dimensions", "dimensions"
            )
        texts = request.get("input")
        texts = [texts] if isinstance(texts, str) else texts
        if not (isinstance(texts, list) and 0 < len(texts) <= MAX_EMBEDDING_INPUTS):
            raise HttpError(
                400, f"'input' must be a string, or a list of 1 to {MAX_EMBEDDING_INPUTS}", "input"
            )
        for index, text in enumerate(texts):
            if not isinstance(text, str):  # Token ids would be those of the client's tokenizer.
                raise HttpError(
                    400, f"input[{index}] is {text!r:.40}; expected a string, not token ids", "input"
                )
        self._is_base64, self._text_count = encoding == "base64", len(texts)
        self.job.write(b'{"object": "list", "data": [')
        return texts

    def count_tokens(self, inputs: list[Array]) -> None:
        self._token_count += sum(text_length(ids, self._padding_token) for ids in inputs[0][:, 0, 0])

    def add_outputs(self, locations: LocationColumns, outputs: list[Array]) -> None:
        for output in outputs[0]:
            vector = np.ascontiguousarray(output, "<f4").reshape(1, -1)
            if not np.isfinite(vector).all():
                raise HttpError(422, f"the embedding of input[{self._written_count}] is not finite", "input")
            if self._is_base64:
                embedding = f'"{base64.b64encode(vector.data).decode()}"'
            else:
                embedding = f"[{format_rows(vector, ', ')[0]}]"
            separator, index = ", " if self._written_count else "", self._written_count
            self.job.write(
                f'{separator}{{"object": "embedding", "index": {index}, "embedding": {embedding}}}'.encode()
            )
            self._written_count += 1

    def finish(self) -> None:
        if self._written_count != self._text_count:
            raise HttpError(
                400, "the model reads text pairs, so it has no embedding of a single text", "input"
            )
        usage = {"prompt_tokens": self._token_count, "total_tokens": self._token_count}
        _end_response(self.job, {"model": self._model_name, "usage": usage})
