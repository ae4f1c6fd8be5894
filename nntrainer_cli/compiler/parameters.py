"""The tensors that outlive a step, and how a trace sees each weight."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nntrainer_cli.graph.weight import Weight
from nntrainer_cli.graph.weight_types import storage_of
from nntrainer_cli.ops.elementwise import Permute
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.kernel import STEP
from nntrainer_cli.ops.packed import Expand
from nntrainer_cli.ops.tensor import Buffer, Kind, Shape, Spec, Tensor
from nntrainer_cli.system import overheads
from nntrainer_cli.system.memory_estimate import MemoryOverhead

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from nntrainer_cli.compiler.derived import Contents, Derivation


class Panelled(NamedTuple):
    """A weight that is stored in panels (`compiler/panels.py`), as it would be without them."""

    shape: Shape
    to_declared: Permute | None
    #: The one that is cut: the first or the last.
    axis: int


class Parameters:
    """The weights, the optimizer's state and the gradient totals, as they lie in memory.

    State has its weight's shape and order of axes, and is named after it: `fc:weight:m`. An FP16 weight that trains
    is kept as a float32 "master", which layers see rounded. Other FP16 and quantised weights are kept as bytes.

    `filter_axes` is the order in which a convolution filter's axes lie in memory. None keeps the order that layers
    declare.
    """

    def __init__(
        self,
        weights: Iterable[Weight],
        dtype: DTypeLike,
        filter_axes: tuple[int, ...] | None,
        slots: Sequence[str] = (),
        accumulates: bool = False,
        training: bool = True,
        cache_length: int = 0,
        slot_count: int = 1,
        keeps_snapshots: bool = False,
        cache_dtype: DTypeLike | None = None,
    ) -> None:
        self.dtype = np.dtype(dtype)
        self.step = Tensor.new("step", "state", STEP)
        self.tensors = {"step": self.step}
        #: For a tensor that is not stored in declared order: the permutation that restores it.
        self.to_declared: dict[str, Permute] = {}
        #: The weights that are stored in panels.
        self.panelled: dict[str, Panelled] = {}
        #: For a weight that is held as bytes: what they mean.
        self.encodings: dict[str, Encoding] = {}
        #: The weights that layers see rounded to float16.
        self.masters: set[str] = set()
        self.accumulates, self._slots = accumulates, tuple(slots)
        self._weights = tuple(weights)
        #: The names of the tensors in which generation keeps `slot_count` sequences. Tracing adds them.
        self.caches: set[str] = set()
        #: Those of `caches` that have no axis of positions.
        self.recurrent_states: set[str] = set()
        self._cache_length, self.slot_count = cache_length, slot_count
        self._state_count = slot_count * (2 if keeps_snapshots else 1)
        self._cache_dtype = np.dtype(cache_dtype or dtype)
        #: The derived constants of int8 kernels, by name. The int8 pass adds them to `tensors`.
        self.derived: dict[str, Derivation] = {}
        self._derivations: dict[Contents, Derivation] = {}
        #: The frozen weights that are kept as their sources: those of int8 layers, and those behind derived constants.
        self.source_weights = {weight.name: weight for weight in self._weights if weight.file_type}
        #: The tensors of those that no call reads. They are not in `tensors`, and take no memory.
        self.unstored: dict[str, Tensor] = {}
        self._read_buffers: set[Buffer] = set()
        for weight in self._weights:
            storage = storage_of(weight)
            if storage == "FP16" and weight.trainable and training:
                self.masters.add(weight.name)
            elif storage != "FP32":
                self._add_encoded(weight, storage)
                continue
            axes = filter_axes if weight.is_filter else None
            self._add(weight, weight.name, "weight" if weight.saved else "state", axes)
            if weight.trainable:
                for slot in slots:
                    self._add(weight, f"{weight.name}:{slot}", "optimizer", axes)
                if accumulates:
                    self._add(weight, f"{weight.name}:total", "state", axes)

    def _add(self, weight: Weight, name: str, kind: Kind, axes: tuple[int, ...] | None) -> None:
        shape = tuple(weight.shape[axis] for axis in axes) if axes else weight.shape
        self.tensors[name] = Tensor.new(name, kind, Spec(shape, self.dtype), weight.owner)
        if axes:
            self.to_declared[name] = Permute(axes).inverse()

    def _add_encoded(self, weight: Weight, storage: str) -> None:
        encoding = self.encodings[weight.name] = Encoding(storage, weight.shape)
        spec = Spec((encoding.size_bytes,), np.uint8)
        self.tensors[weight.name] = Tensor.new(weight.name, "weight", spec, weight.owner)

    def store_in_panels(self, name: str, axis: int, columns: int) -> None:
        """Cut an axis into pieces of `columns`. A new first axis counts the pieces, and the last runs along one."""
        old, permute = self.tensors[name], self.to_declared.get(name)
        others = [each for each in range(len(old.shape)) if each != axis]
        self.tensors[name] = old.reshape(-1, *(old.shape[each] for each in others), columns)
        self.panelled[name] = Panelled(old.shape, permute, axis)
        moved = {axis: (0, len(old.shape))} | {each: (place,) for place, each in enumerate(others, 1)}
        order = permute.axes if permute else sorted(moved)
        self.to_declared[name] = Permute(tuple(chain.from_iterable(moved[each] for each in order)))

    def is_stored_like(self, other: Parameters, name: str) -> bool:
        """Whether the same bytes mean the same values in both."""
        mine, theirs = (
            (each.tensors[name].spec, each.to_declared.get(name), each.encodings.get(name))
            for each in (self, other)
        )
        return mine == theirs

    def request_cache(self, layer: str, role: str, width: int) -> Tensor:
        return self._request_slots(
            layer, role, (self.slot_count, self._cache_length, width), self._cache_dtype
        )

    def request_recurrent_state(self, layer: str, role: str, shape: Shape) -> Tensor:
        self.recurrent_states.add(f"{layer}:{role}")
        return self._request_slots(layer, role, (self._state_count, *shape), self.dtype)

    def _request_slots(self, layer: str, role: str, shape: Shape, dtype: DTypeLike) -> Tensor:
        if (name := f"{layer}:{role}") not in self.caches:
            self.caches.add(name)
            self.tensors[name] = Tensor.new(name, "state", Spec(shape, dtype), layer)
        return self.tensors[name]

    def request_derived(self, contents: Contents, layer: str) -> tuple[Tensor, ...]:
        """Return the derived constants that hold `contents`. The first request creates them, in the name of `layer`."""
        from nntrainer_cli.compiler.derived import Derivation

        if contents not in self._derivations:
            tensors = tuple(
                Tensor.new(f"{layer}:constant{index}", "weight", spec, layer)
                for index, spec in enumerate(contents.get_specs(), len(self.derived))
            )
            self._derivations[contents] = Derivation(contents, tensors)
            self.tensors |= {tensor.buffer.name: tensor for tensor in tensors}
            self.derived |= {tensor.buffer.name: self._derivations[contents] for tensor in tensors}
            self.source_weights |= {weight.name: weight for weight in contents.get_weights()}
        return self._derivations[contents].tensors

    def get_contents(self, constant: Tensor) -> Contents:
        """Return what the derived `constant` was requested for, also if it has been dropped."""
        return next(contents for contents, each in self._derivations.items() if constant in each.tensors)

    def drop_unread_derived(self, buffers: Collection[Buffer]) -> None:
        """Drop the derived constants that are not among `buffers`, for good: a later request adds none of them."""
        for name in [name for name in self.derived if self.tensors[name].buffer not in buffers]:
            del self.derived[name], self.tensors[name]

    def store_if_read(self, buffers: Collection[Buffer]) -> None:
        """Of `source_weights`, keep in `tensors` those that are among `buffers`, now or in an earlier call."""
        for name, weight in self.source_weights.items():
            tensor = self.stored(weight)
            if tensor.buffer in buffers:
                self._read_buffers.add(tensor.buffer)
                self.tensors[name] = self.unstored.pop(name, tensor)
            elif tensor.buffer not in self._read_buffers:
                self.unstored[name] = self.tensors.pop(name, tensor)

    def overhead(self) -> MemoryOverhead:
        """For each tensor's description, its place and its entry in a file's header, and for deriving constants."""
        size_bytes = overheads.BYTES_PER_PARAMETER_TENSOR * (len(self.tensors) + len(self.unstored))
        if self._derivations:
            size_bytes += overheads.INT8_BYTES + max(each.estimate_memory() for each in self._derivations)
        return MemoryOverhead("schedules", size_bytes)

    def stored(self, weight: Weight) -> Tensor:
        return self.tensors.get(weight.name) or self.unstored[weight.name]

    def trainable(self) -> dict[Buffer, Weight]:
        return {self.stored(weight).buffer: weight for weight in self._weights if weight.trainable}

    def state(self, weight: Weight) -> list[Tensor]:
        """The optimizer's tensors for a trainable weight."""
        return [self.tensors[f"{weight.name}:{slot}"] for slot in self._slots]

    def total(self, weight: Weight) -> Tensor:
        """Where the gradients of the parts of a batch are added up."""
        return self.tensors[f"{weight.name}:total"]

    def present(self, weight: Weight) -> Tensor:
        """The weight as its layer declared it: traces the calls that decode, round or permute the stored tensor."""
        stored, permute = self.stored(weight), self.to_declared.get(weight.name)
        if weight.name in self.encodings:
            return Expand(self.encodings[weight.name], self.dtype.name)(stored)
        if weight.name in self.panelled:
            shape, permute, axis = self.panelled[weight.name]
            panels = stored.reshape(stored.shape[0], -1, stored.shape[-1])
            stored = Permute((1, 0, 2) if axis else (0, 2, 1))(panels).reshape(*shape)
        if weight.name in self.masters:
            from nntrainer_cli.ops.arithmetic import RoundToHalf

            stored = RoundToHalf()(stored)
        if weight.rounded_axis is not None:
            from nntrainer_cli.ops.int8_rounding import RoundChannels

            axis = weight.rounded_axis
            stored = RoundChannels(permute.axes[axis] if permute else axis)(stored)
        return permute(stored) if permute else stored
