"""The directory `trials`, from which a search resumes: a record of each finished job, and the best jobs' files."""

import json
import os
import re
import sys
import zlib
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path

from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.atomic import report_write_errors, write_file
from nntrainer_cli.tuning.request import Sizes
from nntrainer_cli.tuning.scoring import Score
from nntrainer_cli.tuning.space import Point
from nntrainer_cli.tuning.trial import Job, JobResult

_JOB_FILE = re.compile(r"(\d+)-\d+\.(safetensors|outputs)")


def compute_checksum(paths: Iterable[Path]) -> int:
    checksum = 0
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            while chunk := file.read(1 << 16):
                checksum = zlib.crc32(chunk, checksum)
    return checksum


class Store:
    """`search.json` identifies the search. `jobs.jsonl` gains a line for each job, after its files are on the disk."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.state_path, self._journal_path = directory / "search.json", directory / "jobs.jsonl"
        self._results: dict[tuple[int, int], tuple[Point, JobResult]] = {}
        self._sizes: dict[tuple[int, str], Sizes] = {}
        self.identity: str | None = None
        #: Of the model that the search has written, if it has.
        self.result_checksum: int | None = None
        with suppress(OSError, ValueError, KeyError, TypeError):
            state = json.loads(self.state_path.read_bytes())
            self.identity, self.result_checksum = state["identity"], state["result_checksum"]

    def write_state(self, result_checksum: int | None = None) -> None:
        state = {"identity": self.identity, "result_checksum": result_checksum}
        write_file(self.state_path, json.dumps(state).encode())

    def start_search(self, identity: str) -> None:
        """Forget any earlier search."""
        with report_write_errors(self.directory):
            self.directory.mkdir(exist_ok=True)
            self._journal_path.unlink(missing_ok=True)
            self.remove_files(range(sys.maxsize))
        self.identity = identity
        self.write_state()

    def resume_search(self) -> None:
        """A line that a kill has cut short is ignored, and its job runs again."""
        try:
            lines = self._journal_path.read_bytes().splitlines() if self._journal_path.exists() else []
        except OSError as error:
            raise InputError(f"cannot read {self._journal_path}: {error.strerror}") from None
        for line in lines:
            with suppress(ValueError, TypeError):
                trial, fold, point, sizes, (status, curve, score, *_) = json.loads(line)
                self._results[trial, fold] = point, JobResult(status, curve, score and Score(*score))
                self._sizes[trial, repr(point)] = Sizes(*sizes)

    @property
    def job_count(self) -> int:
        """Of the jobs that were found on resuming."""
        return len(self._results)

    def find_result(self, job: Job) -> JobResult | None:
        point, result = self._results.get((job.trial, job.fold), (None, None))
        return result if point == job.point else None

    def find_sizes(self, trial: int, point: Point) -> Sizes | None:
        return self._sizes.get((trial, repr(point)))

    def add_result(self, job: Job, sizes: Sizes | None, result: JobResult) -> None:
        """A job that failed or ran out of time is not recorded, so resuming runs it again."""
        if result.status in ("complete", "stopped", "skipped"):
            with report_write_errors(self._journal_path), self._journal_path.open("a") as journal:
                journal.write("\n" + json.dumps([job.trial, job.fold, job.point, sizes, result]))

    def remove_files(self, trials: Container[int]) -> None:
        """Remove the weights and the outputs of `trials`."""
        for name in os.listdir(self.directory):
            if (match := _JOB_FILE.fullmatch(name)) and int(match[1]) in trials:
                (self.directory / name).unlink(missing_ok=True)
