"""Loading the weights again when their file changes."""

import os
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.config.values import format_size
from nntrainer_cli.data.disk_arrays import get_spool_directory
from nntrainer_cli.errors import InputError, NNTrainerError
from nntrainer_cli.formats.sources import source_chunks
from nntrainer_cli.formats.weights import is_safetensors, side_file, weight_files
from nntrainer_cli.jobs.persistence.weights import find_trained_weights, load_weights
from nntrainer_cli.runtime.run import Run, Start, starting_values
from nntrainer_cli.server.model_thread import ModelThread
from nntrainer_cli.server.service import Service
from nntrainer_cli.system import overheads
from nntrainer_cli.system.heap import release_freed_memory
from nntrainer_cli.system.memory_estimate import MemoryOverhead

#: A file is loaded once it has been unchanged for this long.
_POLL_SECONDS = 0.25
#: What new weights may need beyond the first ones, as for longer class names.
_GROWTH_BYTES = 1 << 20

#: The path of the weights, and the identity, size and times of each of its files.
type Version = tuple[Path | None, list[tuple[int, int, int, int]]]


def _get_header_bytes(path: Path) -> int:
    """Return the size of the JSON that opening the weights parses."""
    with suppress(OSError):
        if not is_safetensors(path):
            return os.path.getsize(side_file(path))
        with open(path, "rb") as file:
            return min(int.from_bytes(file.read(8), "little"), os.path.getsize(path))
    return 0


class WeightWatcher:
    """Watches `path` or, if that is None, the file that training saves.

    The run reads from a private copy, since a budget may make it read its weights again in each step, and since the
    previous weights must be restored if the new ones are rejected.
    """

    def __init__(self, model: CompiledModel, path: Path | None, log: Callable[[str], None]) -> None:
        self._model, self._path, self._log = model, path, log
        self._loaded_version = self._get_version()
        path = self._loaded_version[0]
        self._header_bytes = _get_header_bytes(path) if path else 0
        self._is_stopping = threading.Event()

    def estimate_memory(self) -> MemoryOverhead:
        """The new header and preprocessing are resident beside the old ones."""
        header_bytes = overheads.BYTES_PER_HEADER_BYTE * self._header_bytes
        return MemoryOverhead("reloading weights", header_bytes + 2 * _GROWTH_BYTES)

    def _get_version(self) -> Version:
        path, stamps = self._path or find_trained_weights(self._model), []
        for file in weight_files(path) if path else ():
            with suppress(OSError):
                status = os.stat(file)
                stamps.append((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return path, stamps

    def load_copy(self, path: Path) -> Start:
        with tempfile.TemporaryFile(dir=get_spool_directory()) as copy:
            return load_weights(self._model, path, copy=copy)

    def start(
        self, run: Run, weights: Start, service: Service, thread: ModelThread, bind: Callable[[], None]
    ) -> None:
        """`run` has `weights`. `bind` makes `service` use the run's weights."""
        self._run, self._weights, self._service, self._thread, self._bind = (
            run,
            weights,
            service,
            thread,
            bind,
        )
        self._planned_bytes = self._sum_overheads(weights)
        self._poller = threading.Thread(target=self._poll_file, name="reload", daemon=True)
        self._poller.start()

    def stop(self) -> None:
        self._is_stopping.set()
        self._poller.join()

    def _poll_file(self) -> None:
        previous = self._loaded_version
        while not self._is_stopping.wait(_POLL_SECONDS):
            version = self._get_version()
            path, stamps = version
            if path and stamps and version == previous != self._loaded_version:
                self._loaded_version = version
                try:
                    self._reload(path, version)
                except Exception as error:
                    cause = (
                        error.format_message(with_hint=False) if isinstance(error, NNTrainerError) else error
                    )
                    self._log(f"warning: the previous weights stay in use: {cause}")
                release_freed_memory()
            previous = version

    def _reload(self, path: Path, version: Version) -> None:
        header_growth = overheads.BYTES_PER_HEADER_BYTE * (_get_header_bytes(path) - self._header_bytes)
        self._check_growth(path, 2 * header_growth)
        weights = self.load_copy(path)
        if self._get_version() != version:  # The record may be of other weights. The next poll tries again.
            return
        assert weights.preprocessing is not None
        if weights.preprocessing.lost and (old := self._weights.preprocessing) and old.keys and not old.lost:
            raise InputError(f"{path} has no stored preprocessing")
        for name, source in weights.sources.items():  # Reading checks that the values are finite.
            deque(source_chunks(source, self._model.graph.weights[name].size), 0)
        done: Future[None] = Future()
        self._thread.call_exclusively(partial(self._switch_weights, path, weights, done))
        done.result()
        self._log(f"loaded the new weights of {path}")

    def _sum_overheads(self, weights: Start) -> int:
        workload = self._service.create_workload(weights.preprocessing)
        return sum(each.size_bytes for each in (*workload.memory_overheads, *weights.memory_overheads))

    def _check_growth(self, path: Path, growth_bytes: int) -> None:
        plan = self._run.plan
        if (budget_bytes := plan.memory_options.budget_bytes) is not None:
            excess_bytes = plan.layout.predicted_peak_rss_bytes + growth_bytes - _GROWTH_BYTES - budget_bytes
            if excess_bytes > 0:
                raise InputError(f"{path} needs {format_size(excess_bytes)} more than the memory budget")

    def _switch_weights(self, path: Path, weights: Start, done: Future[None]) -> None:
        try:
            self._check_growth(path, self._sum_overheads(weights) - self._planned_bytes)
            try:
                self._write_weights(weights)
            except Exception:
                self._write_weights(self._weights)
                raise
        except Exception as error:
            done.set_exception(error)
        else:
            self._weights = weights
            done.set_result(None)

    def _write_weights(self, weights: Start) -> None:
        """A tensor that only earlier weights had, as when an adapter follows a whole model, gets its first value."""
        run, sources = self._run, dict(weights.sources)
        if stale_names := run.written - sources.keys():
            initial = starting_values(self._model.graph, run.seed, sources)
            sources |= {name: initial[name] for name in stale_names}
        run.start_from(replace(weights, sources=sources))
        self._bind()
