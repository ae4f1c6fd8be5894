"""Passing the body of a request to the sources and features that `infer` uses."""

import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from nntrainer_cli.data import DataSections, LocationColumns, Preprocessing
from nntrainer_cli.data.dataset import Signature
from nntrainer_cli.data.disk_arrays import samples_per_chunk
from nntrainer_cli.data.features.file import cell_resolver
from nntrainer_cli.data.sections.model_features import has_file_columns
from nntrainer_cli.data.suffixes import AUDIO_SUFFIXES, IMAGE_SUFFIXES, PLAIN_TABLE_SUFFIXES
from nntrainer_cli.errors import InputError, quietly
from nntrainer_cli.jobs.infer import feed_inputs
from nntrainer_cli.jobs.raw import RawReader
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.server.errors import HttpError
from nntrainer_cli.server.job import Job
from nntrainer_cli.server.json_body import SIZE_HINT
from nntrainer_cli.server.limits import JSON_OBJECT_FACTOR
from nntrainer_cli.server.shared_batch import SharedBatch
from nntrainer_cli.server.uploads import SUFFIX_BY_MEDIA_TYPE, Upload, Uploads, find_suffix
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.training.arrays import checked_inputs

_ROW_CACHE_BYTES = 2 << 20
#: A cell while its rows are parsed: a reference, offsets and a number.
_CELL_BYTES = 32
_LIST_OF_OBJECTS = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[\s*\{")


def list_upload_formats(sections: DataSections, preprocessing: Preprocessing) -> list[Path]:
    """Return a path that stands for each kind of file that the model can read, its own kind first."""
    suffixes = [".png", ".npy", ".csv"]
    if sections.accepts_texts:
        suffixes = [".txt", ".csv", ".npy"]
    elif has_file_columns(preprocessing) or preprocessing.get_input("table").get("features"):
        suffixes = [".csv", ".npy"]
    elif sections.type_of(Path("-")) == "sound":
        suffixes = [".wav", ".npy"]
    paths = []
    for suffix in suffixes:
        with suppress(InputError), quietly():
            sections.create_section_for(path := Path(f"/dev/null/upload{suffix}"), preprocessing)
            paths.append(path)
    return paths


def _get_sample_bytes(signature: Signature) -> int:
    return 4 * sum(dims.size for dims in signature.inputs.values())


def estimate_reader_memory(signature: Signature) -> MemoryOverhead:
    """`RawReader` fills a chunk of samples, and passes on a copy. It also caches the cells of single rows."""
    sample_bytes = _get_sample_bytes(signature)
    return MemoryOverhead(
        "data readers", 2 * sample_bytes * samples_per_chunk(sample_bytes) + _ROW_CACHE_BYTES
    )


def _check_texts(items: list[Any]) -> None:
    for row, item in enumerate(items, 1):
        is_pair = isinstance(item, list) and list(map(type, item)) == [str, str]
        if type(item) is not type(items[0]) or not (is_pair or isinstance(item, str | dict)):
            cause = f"is {item!r:.40}; expected a list of all texts, all pairs of texts, or all objects"
            raise HttpError(400, f"the texts, row {row}: {cause}")


def _to_numbers(samples: list[Any], subject: str) -> Array:
    """The types are checked first, because NumPy would give every value the size of the longest string."""
    with suppress(ValueError):
        if {int, float, bool}.issuperset(map(type, np.array(samples, object).ravel())):
            return np.asarray(samples)
    raise HttpError(400, f"{subject}: expected arrays of the same shape, with only numbers in them")


class RequestReader:
    def __init__(self, sections: DataSections, preprocessing: Preprocessing) -> None:
        self._sections, self._preprocessing = sections, preprocessing
        self._signature = sections.signature
        self.raw = RawReader(sections, preprocessing, samples_per_chunk(_get_sample_bytes(self._signature)))
        self.formats = list_upload_formats(sections, preprocessing)
        self._feature_count = len(preprocessing.get_input("table").get("features", ()))
        self._has_file_columns = has_file_columns(preprocessing)
        #: Whether a JSON object is a row of a table, as opposed to the arrays of a sample by input name.
        self.reads_rows = bool(
            sections.accepts_texts
            or self._has_file_columns
            or preprocessing.get_input("table").get("features")
        )
        #: Whether it has no column of texts or files, so that a `RowEncoder` may read it.
        self.reads_plain_rows = self.reads_rows and not (sections.accepts_texts or self._has_file_columns)
        self.reads_media = not self.reads_rows and self.formats[0].suffix in (".png", ".wav")

    def feed_request(self, job: Job, batch: SharedBatch) -> None:
        """Pass each sample of `job` to `batch`."""
        with ExitStack() as resources:
            uploads = Uploads(job, resources, self.formats[0].suffix)
            resources.enter_context(cell_resolver.set(uploads.resolve_cell))
            if job.media_type == "multipart/form-data":
                uploads.add_parts()
            elif find_suffix(job.media_type) is None:
                accepted = ", ".join((*SUFFIX_BY_MEDIA_TYPE, "multipart/form-data"))
                raise HttpError(415, f"Content-Type is {job.media_type!r:.100}; expected one of {accepted}")
            elif job.media_type != "application/json":
                uploads.add_body("the upload")
            elif self._is_streamed(job):
                uploads.add_body("the rows")
            else:
                self._feed_json(job, uploads, batch)
            self._feed_files(uploads.files, batch)

    def _is_streamed(self, job: Job) -> bool:
        """A long list of rows is read as a JSON file is, whose limit on a row leaves no capacity for a data URL."""
        if self._has_file_columns or not self.reads_rows or job.body.is_in_memory:
            return False
        return bool(_LIST_OF_OBJECTS.match(job.body.read_chunk(0)))

    def _feed_files(self, files: list[Upload], batch: SharedBatch) -> None:
        sections = self._sections
        if self._has_file_columns and files:  # The other files are those that the tables name.
            files = [each for each in files if each.path.suffix in (*PLAIN_TABLE_SUFFIXES, ".npz")]
            if not files:
                raise HttpError(
                    400, "the model reads a table that names its files; upload one as CSV or JSON too"
                )
        accepted_types = set(map(sections.type_of, self.formats if files else ()))
        for path, name in files:
            is_media = sections.accepts_texts and path.suffix in (*IMAGE_SUFFIXES, *AUDIO_SUFFIXES)
            if is_media or sections.type_of(path) not in accepted_types:
                suffixes = ", ".join(each.suffix for each in self.formats)
                raise HttpError(
                    415, f"{name}: the model cannot read this kind of file; expected one like {suffixes}"
                )
        feed_inputs(sections, [each.path for each in files], self._preprocessing, False, batch)

    def _feed_json(self, job: Job, uploads: Uploads, batch: SharedBatch) -> None:
        data = job.read_json()
        if not isinstance(data, list | dict | str):
            raise HttpError(400, f"expected a JSON list, not {data!r:.40}")
        # `RawReader` would take a string for a path.
        items: list[Any] = data if isinstance(data, list) else [data]
        if not items:
            return
        # A row has a cell for each feature, even if its object is empty.
        if len(items) * self._feature_count * _CELL_BYTES > JSON_OBJECT_FACTOR * job.limits.max_json_bytes:
            raise HttpError(413, f"the body has too many rows; {SIZE_HINT}")
        if self._sections.accepts_texts:
            _check_texts(items)
        elif all(isinstance(item, str) for item in items):
            if not self.reads_media:
                raise HttpError(400, "the model reads no texts; expected a JSON list of rows")
            uploads.add_data_urls(items)
            return
        else:
            self._check_item_types(items)
        self.feed_data(items if self.reads_rows else self._to_arrays(items), batch)

    def _check_item_types(self, items: list[Any]) -> None:
        is_object = isinstance(items[0], dict)
        for row, item in enumerate(items, 1):
            if isinstance(item, dict) != is_object:
                raise HttpError(
                    400, f"the rows, row {row}: expected the same type as the first row, not {item!r:.40}"
                )

    def _to_arrays(self, samples: list[Any]) -> Any:
        """Turn samples that have an array for each input into an array of samples for each input."""
        signature = self._signature
        if not isinstance(samples[0], dict) and len(signature.inputs) == 1:
            return _to_numbers(samples, "the samples")
        keys = {name: signature.names_of(name)[0] for name in signature.inputs}
        for index, sample in enumerate(samples):
            if not (isinstance(sample, dict) and sample.keys() >= set(keys.values())):
                raise HttpError(
                    400,
                    f"sample {index}: expected an object of {', '.join(keys.values())}",
                )
        return {
            name: _to_numbers([sample[key] for sample in samples], f"the input {key!r}")
            for name, key in keys.items()
        }

    def feed_data(
        self,
        data: list[Any] | dict[str, Any],
        batch: SharedBatch,
        observe: Callable[[list[Array]], None] | None = None,
    ) -> None:
        """Pass on texts, rows or arrays. `observe` sees the model's inputs for each chunk of them."""

        def add_samples(inputs: list[Array], locations: LocationColumns) -> None:
            inputs = checked_inputs(self._signature, inputs)
            if observe:
                observe(inputs)
            batch.add_encoded(inputs, locations)

        self.raw.read_batches(data, add_samples)
