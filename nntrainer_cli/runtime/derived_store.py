"""The weight store of an int8 model, which also computes the derived constants."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from nntrainer_cli.compiler.derived import Derivation, FilterFileReader, KernelConstants
from nntrainer_cli.compiler.parameters import Parameters
from nntrainer_cli.formats.sources import WeightSource, array_source, source_chunks
from nntrainer_cli.ops.encoding import Encoded
from nntrainer_cli.ops.int8 import FilterReader
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.runtime.arena import Arena
from nntrainer_cli.runtime.weight_store import WeightStore


class DerivedStore(WeightStore):
    """Packed filters are the only copy in memory, so the frozen weights behind them are read from their sources."""

    def __init__(
        self, parameters: Parameters, arena: Arena, swap: Path | None, streamable: Collection[str]
    ) -> None:
        super().__init__(parameters, arena, swap, streamable)
        self._originals: dict[str, WeightSource] = {}
        self._stale = set(parameters.derived.values())

    def write(self, name: str, source: WeightSource) -> None:
        if name in self.parameters.source_weights:
            self._originals[name] = source
        if name in self.parameters.tensors:
            super().write(name, source)

    def write_all(self, sources: Mapping[str, WeightSource]) -> None:
        super().write_all(sources)
        for name in sources.keys() & self.parameters.unstored.keys():
            self.write(name, sources[name])
        for derivation in dict.fromkeys(self.parameters.derived.values()):
            weights = derivation.contents.get_weights()
            if derivation in self._stale or any(weight.name in sources for weight in weights):
                self._derive(derivation)

    def _derive(self, derivation: Derivation) -> None:
        others: dict[str, Array] = {}
        self._stale.add(derivation)
        self._store(
            derivation.main_tensor.buffer.name,
            lambda array: others.update(derivation.fill(self._originals.__getitem__, array)),
        )
        for name, values in others.items():
            self._store(name, partial(np.copyto, src=values))
        self._stale.remove(derivation)

    def _fill(self, name: str, array: Array, source: WeightSource) -> None:
        """A constant that lives outside the arena and the swap file is derived again for each use."""
        if derivation := self.parameters.derived.get(name):
            derivation.fill(self._originals.__getitem__, array)
        else:
            super()._fill(name, array, source)

    def read(self, name: str, raw: bool = False) -> Iterable[Array]:
        if name not in self._originals:
            return super().read(name, raw)
        source, weight = self._originals[name], self.parameters.source_weights[name]
        if raw and weight.has_int8_codes and isinstance(source, Encoded):
            return source.iterate_bytes()
        return source_chunks(source, weight.size)

    def get_filter_reader(self, name: str) -> FilterReader:
        """Return the reader of the filters from which the constant `name` is derived, in its kernel's order."""
        contents = self.parameters.derived[name].contents
        assert isinstance(contents, KernelConstants) and contents.filters is not None
        return FilterFileReader(contents.filters, self._originals.__getitem__)

    def take_from(self, old: WeightStore) -> None:
        """The constants are derived again unless the arena, or the old store, has the same ones."""
        assert isinstance(old, DerivedStore)
        for name, source in old._originals.items():
            self.write(name, source)
        for name in old.parameters.tensors:
            if name in old._originals or name in old.parameters.derived:
                continue
            if name in self.parameters.source_weights:
                self.write(name, array_source(old.copy(name)))
            elif name in self.parameters.tensors:
                self._take_tensor(old, name)
        for derivation in dict.fromkeys(self.parameters.derived.values()):
            previous = old.parameters.derived.get(derivation.names[0])
            if previous and previous not in old._stale and previous.is_like(derivation):
                for name in derivation.names:
                    if name not in self._sources and not self._is_inherited(name):
                        self._store(name, partial(np.copyto, src=old._stored(name)))
                self._stale.remove(derivation)
