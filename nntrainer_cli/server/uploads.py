"""A request's files. They are stored under names of the server's choosing, so a request can name no path."""

import base64
import binascii
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import multipart

from nntrainer_cli.data.disk_arrays import Origin, get_spool_directory
from nntrainer_cli.data.sources.detection import detect_signature
from nntrainer_cli.data.suffixes import (
    AUDIO_SUFFIXES,
    CONLL_SUFFIXES,
    IMAGE_SUFFIXES,
    PLAIN_TABLE_SUFFIXES,
)
from nntrainer_cli.errors import InputError
from nntrainer_cli.server.errors import HttpError
from nntrainer_cli.server.job import Job

MAX_FILE_COUNT = 1000
_MAX_NAME_CHARACTERS = 255
_COPY_BYTES = 64 << 10
#: The only part of a client's file name that is used.
_SUFFIXES = {*PLAIN_TABLE_SUFFIXES, *CONLL_SUFFIXES, *IMAGE_SUFFIXES, *AUDIO_SUFFIXES, ".npy", ".npz", ".txt"}
#: Images and audio are identified by their content, so one suffix serves all their formats.
SUFFIX_BY_MEDIA_TYPE = {
    "text/csv": ".csv",
    "text/tab-separated-values": ".tsv",
    "application/json": ".json",
    "application/jsonl": ".jsonl",
    "application/x-ndjson": ".jsonl",
    "image/*": ".png",
    "audio/*": ".wav",
    "application/octet-stream": "",
}
_DATA_URL = re.compile(r"data:([\w.+/-]{0,100})(?:;[\w.=-]{1,100}){0,4}?;base64,", re.ASCII)


def find_suffix(media_type: str) -> str | None:
    """Return None for a type that is no upload, and an empty string for one that says nothing."""
    return SUFFIX_BY_MEDIA_TYPE.get(media_type, SUFFIX_BY_MEDIA_TYPE.get(f"{media_type.partition('/')[0]}/*"))


def _get_base_name(name: str) -> str:
    return name.replace("\\", "/").rpartition("/")[2]


def _decode_data_url(url: str) -> tuple[str, bytes]:
    """Return the media type and the content."""
    if not (match := _DATA_URL.match(url)):
        raise InputError(
            f"{url!r:.80} is not a file of this request, and the server opens no path or URL; send the content as "
            "data:;base64,... or as a part of multipart/form-data"
        )
    try:
        return match[1].lower(), base64.b64decode(url[match.end() :])
    except (binascii.Error, ValueError) as error:
        raise InputError(f"the data URL is not base64: {error}") from None


class Upload(NamedTuple):
    path: Path
    #: What the client calls it.
    name: str


class Uploads:
    """The files of `job`, until `resources` is closed. `default_suffix` is for a file of unknown type."""

    def __init__(self, job: Job, resources: ExitStack, default_suffix: str) -> None:
        self._job, self._resources, self._default_suffix = job, resources, default_suffix
        self._directory: Path | None = None
        self.files: list[Upload] = []
        self._cell_by_path: dict[Path, str] = {}

    def _create_path(self, file_name: str) -> Path:
        if self._directory is None:
            self._directory = Path(
                tempfile.mkdtemp(prefix="nntrainer-", dir=get_spool_directory())
            ).absolute()
            self._resources.callback(shutil.rmtree, self._directory, ignore_errors=True)
        return self._directory / file_name

    def _create_file(self, name: str, media_type: str) -> IO[bytes]:
        if len(self.files) == MAX_FILE_COUNT:
            raise HttpError(413, f"the request is past the limit of {MAX_FILE_COUNT} files")
        suffix = PurePosixPath(name).suffix.lower()
        suffix = suffix if suffix in _SUFFIXES else find_suffix(media_type) or ""
        path = self._create_path(f"{len(self.files):04}{suffix}")
        self.files.append(Upload(path, name[-_MAX_NAME_CHARACTERS:]))
        return open(path, "xb")

    def add_body(self, name: str) -> None:
        with self._create_file(name, self._job.media_type) as file, self._job.body.open_reader() as body:
            shutil.copyfileobj(body, file, _COPY_BYTES)
        self._identify_files()

    def add_data_urls(self, urls: list[str]) -> None:
        for index, url in enumerate(urls):
            try:
                media_type, content = _decode_data_url(url)
            except InputError as error:
                raise InputError(error.cause, location=f"item {index} (counting from 0)") from None
            with self._create_file(f"item {index}", media_type) as file:
                file.write(content)
        self._identify_files()

    def add_parts(self) -> None:
        """Store each file of a `multipart/form-data` body."""
        try:
            with ExitStack() as open_file:
                for event in self._parse_parts():
                    if isinstance(event, multipart.MultipartSegment):
                        open_file.close()
                        file = open_file.enter_context(self._create_part(event))
                    elif event:
                        file.write(event)
        except multipart.MultipartError as error:
            raise HttpError(400, f"the multipart body is malformed: {error}") from None
        if not self.files:
            raise HttpError(400, "the multipart body has no file")
        self._identify_files()

    def _parse_parts(self) -> Iterator[multipart.MultipartSegment | bytes | None]:
        boundary = multipart.parse_options_header(self._job.content_type)[1].get("boundary", "")
        with multipart.PushMultipartParser(boundary) as parser, self._job.body.open_reader() as body:
            yield from parser.parse_blocking(body.read, _COPY_BYTES)

    def _create_part(self, segment: multipart.MultipartSegment) -> IO[bytes]:
        if segment.filename is None:
            raise HttpError(
                400, f"the field {segment.name!r:.100} is not a file; with curl, write -F file=@PATH"
            )
        return self._create_file(segment.filename or "the upload", segment.content_type or "")

    def _identify_files(self) -> None:
        """Reject what would expand, give each file a suffix, and let messages use the client's names."""
        for index, (path, name) in enumerate(self.files):
            with open(path, "rb") as file:
                signature, is_array = detect_signature(file), file.read(6) == b"\x93NUMPY"
            if signature and not (signature == "zip" and _is_stored_npz(path)):
                raise HttpError(
                    415,
                    f"{name}: is compressed ({signature}), so its size has no bound; send it uncompressed: a table "
                    "as CSV or JSON, arrays from numpy.save or numpy.savez",
                )
            suffix = ".npz" if signature else ".npy" if is_array else path.suffix or self._default_suffix
            path = path.rename(path.with_suffix(suffix))
            self.files[index] = Upload(path, name)
            # The second is a table's `file_column`.
            self._job.file_names |= {str(path): name, f"{path.parent.name}/{path.name}": name}

    def resolve_cell(self, cell: str) -> Path:
        """Return the file for a table's cell: the upload of that name, or the content of a data URL.

        The latter is overwritten by the next call.
        """
        if not cell.startswith("data:") and (paths := self._find_files(cell)):
            if len(paths) > 1:
                raise InputError(f"{cell!r:.200} matches {len(paths)} uploaded files; give each its own name")
            self._claim_file(paths[0], cell)
            return paths[0]
        content, path = _decode_data_url(cell)[1], self._create_path("cell")
        path.write_bytes(content)
        self._job.file_names[str(path)] = "the data URL"
        return path

    def _find_files(self, cell: str) -> list[Path]:
        """Clients drop the directories from a file's name, and a table may omit its suffix."""
        base_name = _get_base_name(cell)
        return (
            [path for path, name in self.files if name == cell]
            or [path for path, name in self.files if name == base_name]
            or [path for path, name in self.files if os.path.splitext(name)[0] in (cell, base_name)]
        )

    def _claim_file(self, path: Path, cell: str) -> None:
        """Without its directories, one file could stand for both `cats/1.png` and `dogs/1.png`."""
        if (first := self._cell_by_path.setdefault(path, cell[:1000])) != cell[:1000]:
            raise InputError(
                f"{cell!r:.200} and {first!r:.200} match the same uploaded file; send each under its cell's full name"
            )


def _is_stored_npz(path: Path) -> bool:
    from zipfile import ZIP_STORED

    from nntrainer_cli.data.sources.npy import Archive

    with ExitStack() as files:
        members = Archive(path, Origin("the archive"), files).members.values()
        return bool(members) and all(each.compress_type == ZIP_STORED for each in members)
