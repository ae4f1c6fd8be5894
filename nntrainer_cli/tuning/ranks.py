"""Running jobs on MPI ranks. The leader searches, and hands out a job for each rank in rounds."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import Context
from pathlib import Path

from nntrainer_cli.formats.atomic import atomic_write
from nntrainer_cli.training.distributed.group import ProcessGroup
from nntrainer_cli.tuning.trial import Job, JobResult, Training
from nntrainer_cli.tuning.workers import run_here

#: Every rank receives each chunk.
_CHUNK_BYTES = 128 << 10


class RankPool:
    """As `WorkerPool`. Ranks need share no file system: each has a `directory` of its own."""

    def __init__(self, prepare_job: Callable[[Job], Training], group: ProcessGroup, directory: Path) -> None:
        self._prepare_job, self._group, self._directory = prepare_job, group, directory
        self._jobs: list[Job] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    @property
    def is_full(self) -> bool:
        return len(self._jobs) >= self._group.size

    def submit_job(self, job: Job) -> None:
        self._jobs.append(job)

    def collect_results(self) -> list[tuple[Job, JobResult]]:
        """Run a round of the leader's jobs. Every rank calls it, until the leader has none and the result is empty."""
        group = self._group
        jobs, self._jobs = group.gather(self._jobs)[0], []
        own = run_here(self._prepare_job(jobs[group.rank])) if group.rank < len(jobs) else None
        results = filter(None, group.gather(own))
        for rank, job in enumerate(jobs[1:], 1):
            paths = job.get_weights_path(self._directory), job.get_outputs_path(self._directory)
            Context().run(self._move_files, paths, rank)
        return list(zip(jobs, results, strict=True))

    def _move_files(self, paths: Sequence[Path], rank: int) -> None:
        """Move those of `paths` that `rank` has to the leader."""
        group = self._group
        for path in paths:
            if not group.gather(path.exists())[rank]:
                continue
            with ExitStack() as files:
                source = files.enter_context(path.open("rb")) if group.rank == rank else None
                destination = files.enter_context(atomic_write(path)) if group.leads else None
                while chunk := group.gather(source.read(_CHUNK_BYTES) if source else b"")[rank]:
                    if destination:
                        destination.write(chunk)
            if source:
                path.unlink()
