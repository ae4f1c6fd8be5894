"""The reference model of DPO, which replaces the trained weights while it runs and so needs no memory."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from nntrainer_cli.data.disk_arrays import DiskArray, Origin, Spool
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.base import get_base_fingerprint, matches_fingerprint
from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.formats.weights import match_weights, open_weights
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.runtime.run import Run, starting_values


def open_reference_weights(graph: NetworkGraph) -> dict[str, WeightSource]:
    """Return the tensors of `reference_weights` by name, or none without that key."""
    if not (path := graph.settings.reference_weights):
        return {}
    try:
        file = open_weights(path, graph.nodes, graph.settings.shared_weight_position)
        if file.base and not matches_fingerprint(file.base, get_base_fingerprint(graph)):
            raise InputError(f"{path}: was trained from another file than 'weights'")
        return match_weights(
            file, {name: each for name, each in graph.weights.items() if name in file.tensors}
        )
    except InputError as error:
        raise graph.settings.error("reference_weights", error.format_message(with_hint=False)) from None


class _WeightStash:
    """Holds weights in an unlinked file. It stays open for as long as a run may stream one of them from it."""

    def __init__(self) -> None:
        weakref.finalize(self, (files := ExitStack()).close)
        self._spool = Spool(files)

    def store_weight(self, run: Run, name: str) -> WeightSource:
        offset_bytes = self._spool.size_bytes
        for chunk in run.weights.read(name, raw=True):
            self._spool.write(np.ascontiguousarray(chunk).data)
        return partial(self._read_values, offset_bytes, chunk.dtype)

    def _read_values(self, offset_bytes: int, dtype: np.dtype[Any], start: int, count: int) -> Array:
        self._spool.flush()
        offset_bytes += start * dtype.itemsize
        array = DiskArray(self._spool.file, Origin("the trained weights"), dtype, 1, (count,), offset_bytes)
        array.read_into(np.zeros(1, np.int64), values := np.empty(count, dtype))
        return values


class ReferenceModel:
    """The model file's `weights`, without any adapter, and over them its `reference_weights`."""

    def __init__(self, run: Run) -> None:
        graph, self._run = run.plan.model.graph, run
        own_sources = open_reference_weights(graph)
        sources = starting_values(graph, run.seed, ()) | own_sources
        # An adapter has no effect once the factor that starts at zero is zero again.
        self._sources = {
            name: sources[name]
            for name, weight in graph.weights.items()
            if name in own_sources
            or (
                weight.initializer == "zeros"
                if weight.is_adapter
                else weight.trainable or name in run.written
            )
        }

    @contextmanager
    def load_weights(self) -> Iterator[None]:
        """Give the run the reference's weights, and afterwards its own again. Call it between programs."""
        stash = _WeightStash()
        trained_sources = {name: stash.store_weight(self._run, name) for name in self._sources}
        try:
            self._run.weights.write_all(self._sources)
            yield
        finally:
            self._run.weights.write_all(trained_sources)
