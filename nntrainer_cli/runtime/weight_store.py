"""The values of the persistent tensors, wherever they are: the arena, the swap file, or their source."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nntrainer_cli.compiler.parameters import Parameters
from nntrainer_cli.engines.memory_pool import HostView
from nntrainer_cli.formats.sources import CHUNK, WeightSource, array_source, source_chunks, zeros
from nntrainer_cli.ops.encoding import Encoded, Encoding
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.runtime.arena import Arena

if TYPE_CHECKING:
    from nntrainer_cli.runtime.swap_file import SwapFile


def _chunks(array: Array) -> Iterator[Array]:
    """Views of at most CHUNK elements that go through the array in order."""
    if count := CHUNK * len(array) // array.size:
        return (array[start : start + count] for start in range(0, len(array), count))
    return chain.from_iterable(map(_chunks, array))


def _read_from(source: WeightSource, offset: int, start: int, count: int) -> Array:
    return source(offset + start, count)


class WeightStore:
    """Reads and writes persistent tensors by name. They start as zeros.

    A tensor that lives outside the arena is read and written by way of the start of the transient pool, which is free
    between steps. A `streamable` one is never stored at all: its source is read again for each use.
    """

    def __init__(
        self, parameters: Parameters, arena: Arena, swap: Path | None, streamable: Collection[str]
    ) -> None:
        self.parameters, self._arena = parameters, arena
        absent = {name: t.buffer.size_bytes for name, t in parameters.tensors.items() if not arena.holds(t)}
        self._sources: dict[str, WeightSource] = {name: zeros for name in absent if name in streamable}
        #: The sources, by name, whose bytes were found free of NaN.
        self._checked: dict[str, WeightSource] = {}
        #: The same for a weight that is read in parts, with a bit for each part that was checked.
        self._checked_parts: dict[str, tuple[WeightSource, int]] = {}
        self.file: SwapFile | None = None
        self._slots: dict[str, int] = {}
        if swap:
            from nntrainer_cli.runtime import swap_file

            self.file = swap_file.SwapFile(swap)
            self._slots = self.file.reserve({name: absent[name] for name in absent if name not in streamable})

    def mover(self, name: str, write: bool, host_view: HostView) -> Callable[[], None]:
        """A function that copies a tensor from outside the arena into `host_view` or, with `write`, the other way."""
        if name in self._sources:
            return partial(self._stream, name, host_view)
        assert self.file is not None
        return partial(self.file.transfer, write, self._slots[name], host_view)

    def _stream(self, name: str, host_view: HostView) -> None:
        self._fill(name, host_view.array.reshape(self.parameters.tensors[name].shape), self._sources[name])
        host_view.sent()

    def is_streamed(self, name: str) -> bool:
        return name in self._sources

    def stream_parts(
        self, name: str, host_view: HostView, part_count: int, selected: Collection[int]
    ) -> None:
        """Read the `selected` ones of a streamed weight's equal parts, and leave the rest of `host_view` undefined."""
        source, encoding = self._sources[name], self.parameters.encodings.get(name)
        parts = host_view.array.reshape(part_count, -1)
        if (
            isinstance(source, Encoded)
            and source.read_codes
            and encoding
            and encoding.has_bytes_of(source.encoding)
        ):
            checked_source, checked_bits = self._checked_parts.get(name, (None, 0))
            checked_bits = checked_bits if checked_source is source else 0
            part_encoding = Encoding(encoding.storage, (encoding.size // part_count,))
            for index in sorted(selected):
                source.read_codes(parts[index], index * parts.shape[1])
                if not checked_bits >> index & 1:
                    deque(part_encoding.over(parts[index], source.origin).checked_codes(), 0)
                    checked_bits |= 1 << index
            self._checked_parts[name] = source, checked_bits
        elif encoding or name in self.parameters.to_declared:
            self._fill(name, host_view.array.reshape(self.parameters.tensors[name].shape), source)
        else:
            for index in sorted(selected):
                self._fill(name, parts[index], partial(_read_from, source, index * parts.shape[1]))
        host_view.sent()

    def write(self, name: str, source: WeightSource) -> None:
        """An FP16 or quantised weight is encoded on the way, unless the source gives its bytes, as uint8."""
        if name in self._sources:
            self._sources[name] = source
            return
        self._store(name, lambda array: self._fill(name, array, source))

    def write_all(self, sources: Mapping[str, WeightSource]) -> None:
        """Write those of `sources` that this plan has, by name."""
        for name in filter(sources.__contains__, self.parameters.tensors):
            self.write(name, sources[name])

    def _store(self, name: str, fill: Callable[[Array], None]) -> None:
        host_view = self._arena.host_view(self.parameters.tensors[name])
        fill(host_view.array)
        host_view.sent()
        if name in self._slots:
            self.mover(name, True, host_view)()

    def _stored(self, name: str) -> Array:
        """The tensor with its axes in stored order. The array is valid only until the next tensor is asked for."""
        host_view = self._arena.host_view(self.parameters.tensors[name])
        if name in self._slots or name in self._sources:
            self.mover(name, False, host_view)()
        return host_view.fetched()

    def read(self, name: str, raw: bool = False) -> Iterable[Array]:
        """Flat pieces in declared order. Use each before asking for the next, or for another tensor.

        An FP16 or quantised weight gives its values or, if `raw`, its bytes.
        """
        array = self._stored(name)
        if name in self.parameters.encodings and not raw:
            return self.parameters.encodings[name].over(array)
        return (chunk.reshape(-1) for chunk in self._chunks(name, array))

    def copy(self, name: str, raw: bool = False) -> Array:
        """The whole tensor as a new flat array, outside the plan."""
        return np.concatenate([chunk.copy() for chunk in self.read(name, raw)])

    def copy_within(self, name: str, source_start: int, target_start: int, count: int) -> None:
        """Copy `count` elements of a tensor to another range of it, which does not overlap them."""
        tensor = self.parameters.tensors[name]
        if self._arena.holds(tensor):
            target = self._arena.create_range_view(tensor, target_start, count)
            np.copyto(target.array, self._arena.create_range_view(tensor, source_start, count).fetched())
            target.sent()
            return
        values = self._stored(name).reshape(-1)
        values[target_start : target_start + count] = values[source_start : source_start + count]
        self.mover(name, True, self._arena.host_view(tensor))()

    def take_from(self, old: WeightStore) -> None:
        """Carry over the tensors that an earlier layout of the same model had, except the caches of generation."""
        for name in filter(old.parameters.tensors.__contains__, self.parameters.tensors):
            if name not in self.parameters.caches:
                self._take_tensor(old, name)

    def _is_inherited(self, name: str) -> bool:
        return self._arena.inherits and self._arena.holds(self.parameters.tensors[name])

    def _take_tensor(self, old: WeightStore, name: str) -> None:
        if self._is_inherited(name):
            return
        if name in old._sources:
            self.write(name, old._sources[name])
        elif name not in self._sources and self.parameters.is_stored_like(old.parameters, name):
            self._store(name, partial(np.copyto, src=old._stored(name)))
        else:
            array = old.copy(name, raw=True) if name in old.parameters.to_declared else old._stored(name)
            encoding = old.parameters.encodings.get(name)
            self.write(name, encoding.over(array) if encoding else array_source(array))

    def _chunks(self, name: str, array: Array) -> Iterator[Array]:
        permute = self.parameters.to_declared.get(name)
        return _chunks(array.transpose(permute.axes) if permute else array.reshape(-1))

    def _fill(self, name: str, array: Array, source: WeightSource) -> None:
        """Fill `array`, which is in stored order, from a source that gives the declared order.

        Encoded bytes are copied as they are if they have the right type. Floats for an encoded weight are encoded.
        """
        start, encoding = 0, self.parameters.encodings.get(name)
        if (
            encoding
            and isinstance(source, Encoded)
            and source.read_codes
            and encoding.has_bytes_of(source.encoding)
        ):
            scales, codes = encoding.split(array)
            scales[...] = source.checked_scales()
            source.read_codes(codes, 0)
            if self._checked.get(name) is not source:
                deque(encoding.over(array, source.origin).checked_codes(), 0)
                self._checked |= {name: source} if name in self._sources else {}
            return
        if encoding and source(0, 1).dtype != np.uint8:
            scales, codes = encoding.split(array)
            scales[...], chunks = encoding.encode(partial(source_chunks, source, encoding.size), f"'{name}'")
            for chunk in chunks:
                codes[start : start + chunk.size] = chunk
                start += chunk.size
            return
        for chunk in self._chunks(name, array):
            chunk[...] = source(start, chunk.size).reshape(chunk.shape)
            start += chunk.size
