"""For an export, whose frozen weights are known: removes the int8 channels that no result depends on.

A channel goes if each convolution that reads it either has only zero weights for it, or can add it to its bias
because the filter that produces it is all zero. No code of the remaining channels changes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from nntrainer_cli.compiler.derived import FilterFileReader, KernelConstants, SourceGetter
from nntrainer_cli.compiler.options import CompileOptions
from nntrainer_cli.ops.int8 import FilterReader, Filters
from nntrainer_cli.ops.int8_activation import Int8Lookup
from nntrainer_cli.ops.int8_convolution import Int8Convolve, Packing
from nntrainer_cli.ops.int8_image import Int8Mean, Int8Pad, Int8Pool, Int8Upsample
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Array, Buffer, Tensor

#: Routines read channels four at a time, so the number that is kept is a multiple of this.
_CHANNEL_MULTIPLE = 4


def _create_reader(filters: Filters) -> FilterReader:
    return lambda start, stop: Filters(*(part[start:stop] for part in filters))


@dataclass(frozen=True)
class _RewrittenConstants(KernelConstants):
    """The constants of a convolution whose filters are no longer those of its weights."""

    #: The bytes of the three arrays of `Filters`, by which the schedules of a plan share the constants.
    values: tuple[bytes, ...] = ()

    def fill(self, get_source: SourceGetter, *constants: Array) -> None:
        assert isinstance(self.kernel, Int8Convolve)
        codes, bias, scales = self.values
        filters = Filters(
            np.frombuffer(codes, np.int8).reshape(self.kernel.codes_shape),
            np.frombuffer(bias, np.int32),
            np.frombuffer(scales, np.float32),
        )
        self.kernel.fill_constants(_create_reader(filters), *constants)


class _Region(NamedTuple):
    """The calls that a convolution's output channels reach before they are mixed."""

    producer: Call
    #: Those that treat each channel apart, each after the one that it reads.
    channelwise: list[Call]
    #: The convolutions that mix them.
    consumers: list[Call]


def _is_channelwise(call: Call, channel_count: int) -> bool:
    kernel, x = call.kernel, call.inputs[0]
    if isinstance(kernel, Int8Lookup):
        return True
    if x.shape[-1] != channel_count:
        return False
    match kernel:
        case Int8Convolve(geometry=geometry, residual=None):
            return geometry.groups == geometry.filters == channel_count
        case Int8Mean(axis=axis):
            return axis < len(x.shape) - 1
        case Int8Pad(widths=widths):
            return not any(widths[-1])
    return isinstance(kernel, Int8Pool | Int8Upsample)


def _mixes_channels(call: Call) -> bool:
    return isinstance(call.kernel, Int8Convolve) and call.kernel.geometry.groups == 1


def _find_region(
    producer: Call, readers: Mapping[Buffer, list[Call]], results: set[Buffer]
) -> _Region | None:
    """Return None if anything else reads the channels. A consumer may read several pixels as one, flattened."""
    region, channel_count = _Region(producer, [], []), producer.outputs[0].shape[-1]
    buffers = [producer.outputs[0].buffer]
    for buffer in buffers:
        if buffer in results:
            return None
        for call in readers[buffer]:
            if any(x.buffer is buffer for x in call.reads[1:]):
                return None
            if _mixes_channels(call) and call.inputs[0].shape[-1] % channel_count == 0:
                region.consumers.append(call)
            elif _is_channelwise(call, channel_count):
                region.channelwise.append(call)
                buffers.append(call.outputs[0].buffer)
            else:
                return None
    return region


def _has_zero_filters(filters: Filters) -> Any:
    return ~filters.codes.any(axis=(1, 2, 3))


class _Pruner:
    """`filters` has the current filters of each convolution. Its calls get new constants only at the end."""

    def __init__(self, schedule: Schedule, options: CompileOptions, get_source: SourceGetter) -> None:
        self._options = options
        self._contents: dict[Call, KernelConstants] = {}
        self.filters: dict[Call, Filters] = {}
        self._changed_calls: set[Call] = set()
        for call in schedule.calls:
            if isinstance(call.kernel, Int8Convolve):
                contents = options.parameters.get_contents(call.inputs[-1])
                assert isinstance(contents, KernelConstants) and contents.filters
                self._contents[call] = contents
                self.filters[call] = FilterFileReader(contents.filters, get_source)(
                    0, call.kernel.geometry.filters
                )

    def _run_numpy_body(self, call: Call, x: Array) -> Array:
        kernel: Any = call.kernel
        residual, read_filters = [], None
        if isinstance(kernel, Int8Convolve):
            kernel = replace(kernel, packing=Packing())
            residual, read_filters = [None], _create_reader(self.filters[call])
        constants = [np.empty(*spec) for spec in kernel.get_constant_specs()]
        kernel.fill_constants(read_filters, *constants)
        y, *scratch = (np.empty(*spec) for spec in (call.outputs[0].spec, *kernel.scratch(*call.inputs)))
        kernel.run(x.reshape(call.inputs[0].shape), *residual, *constants, y, *scratch)
        return y

    def _compute_constant_codes(self, region: _Region) -> dict[Buffer, tuple[Array, Array]]:
        """For the outputs in `region`: which channels do not depend on the input, and the codes for one input."""
        x = region.producer.inputs[0]
        outputs = {x.buffer: (np.zeros(1, bool), np.zeros(x.shape, np.int8))}
        for call in (region.producer, *region.channelwise):
            is_constant, codes = outputs[call.inputs[0].buffer]
            if call in self.filters:
                is_constant = is_constant | _has_zero_filters(self.filters[call])
            outputs[call.outputs[0].buffer] = is_constant, self._run_numpy_body(call, codes)
        return outputs

    def _find_foldable_inputs(self, region: _Region) -> dict[Call, tuple[Array, Array]]:
        """For each consumer: which input channels add a constant to its sums, and their codes less the zero point."""
        sources = (
            self.filters[call] for call in (region.producer, *region.channelwise) if call in self.filters
        )
        if not any(_has_zero_filters(filters).any() for filters in sources):
            return {}
        outputs, foldable = self._compute_constant_codes(region), {}
        for call in region.consumers:
            assert isinstance(call.kernel, Int8Convolve)
            geometry, (is_constant, codes) = call.kernel.geometry, outputs[call.inputs[0].buffer]
            steps = codes.reshape(-1, geometry.channels).astype(np.int16) - call.kernel.input.zero_point
            is_uniform = (steps == (0 if any(geometry.window.padding) else steps[0])).all(axis=0)
            foldable[call] = is_uniform & np.resize(is_constant, geometry.channels), steps[0]
        return foldable

    def prune_region(self, region: _Region) -> None:
        channel_count = region.producer.outputs[0].shape[-1]
        foldable, is_kept = self._find_foldable_inputs(region), np.zeros(channel_count, bool)
        for call in region.consumers:
            is_read = self.filters[call].codes.any(axis=(0, 1, 2))
            if call in foldable:
                is_read &= ~foldable[call][0]
            is_kept |= is_read.reshape(-1, channel_count).any(axis=0)
        missing_count = -is_kept.sum() % _CHANNEL_MULTIPLE if is_kept.any() else _CHANNEL_MULTIPLE
        is_kept[np.flatnonzero(~is_kept)[:missing_count]] = True
        if is_kept.all():
            return
        for call in region.consumers:
            codes, bias, scales = self.filters[call]
            is_input_kept = np.resize(is_kept, codes.shape[-1])
            if call in foldable:
                steps = foldable[call][1] * ~is_input_kept
                bias = (bias + codes.sum(axis=(1, 2), dtype=np.int64) @ steps).astype(np.int32)
            self._replace_filters(call, Filters(codes[..., is_input_kept], bias, scales))
        for call in (region.producer, *region.channelwise):
            if call in self.filters:
                self._replace_filters(call, Filters(*(part[is_kept] for part in self.filters[call])))
        _resize_region(region, int(is_kept.sum()), channel_count)

    def _replace_filters(self, call: Call, filters: Filters) -> None:
        self.filters[call] = filters
        self._changed_calls.add(call)

    def request_constants(self, call: Call) -> None:
        """Give `call` the constants for its current filters, in a smaller layout if they all have one scale."""
        kernel, filters = call.kernel, self.filters[call]
        assert isinstance(kernel, Int8Convolve)
        packing = self._options.engine.select_int8_packing(kernel) or kernel.packing
        if (filters.scales == filters.scales[0]).all():
            packing = packing.share_scale()
        if call not in self._changed_calls and packing == kernel.packing:
            return
        call.kernel = kernel = replace(kernel, packing=packing)
        unbatched = replace(kernel, geometry=replace(kernel.geometry, batch=1))
        values = tuple(part.tobytes() for part in filters)
        contents = _RewrittenConstants(unbatched, self._contents[call].filters, values)
        call.inputs = (*call.inputs[:2], *self._options.parameters.request_derived(contents, call.layer))


def _resize_region(region: _Region, kept_count: int, channel_count: int) -> None:
    """Give the calls of `region` tensors and geometries with `kept_count` channels in place of `channel_count`."""

    def resize_shape(x: Tensor) -> Sequence[int]:
        return *x.shape[:-1], x.shape[-1] * kept_count // channel_count

    tensors: dict[Buffer, Tensor] = {}
    for call in (region.producer, *region.channelwise, *region.consumers):
        kernel: Any = call.kernel
        x, y, sizes = call.inputs[0], call.outputs[0], {}
        if call is not region.producer:
            call.inputs = (tensors[x.buffer].reshape(*resize_shape(x)), *call.inputs[1:])
            sizes["channels"] = call.inputs[0].shape[-1]
        if call not in region.consumers:
            tensors[y.buffer] = Tensor.new(
                y.buffer.name, y.buffer.kind, y.like(*resize_shape(y)), y.buffer.layer
            )
            call.outputs = (tensors[y.buffer],)
            sizes["filters"] = kept_count
        if isinstance(kernel, Int8Convolve | Int8Pool):
            groups = kept_count if kernel.geometry.groups > 1 else 1
            call.kernel = replace(kernel, geometry=replace(kernel.geometry, **sizes, groups=groups))


def prune_channels(schedule: Schedule, options: CompileOptions) -> None:
    """Later calls go first, so that a channel that only feeds removed ones is removed too."""
    assert options.sources
    pruner = _Pruner(schedule, options, options.sources.__getitem__)
    readers, results = schedule.readers(), schedule.kept()
    for call in reversed(schedule.calls):
        if (
            _mixes_channels(call)
            and call.inputs[1] is None
            and (region := _find_region(call, readers, results))
        ):
            pruner.prune_region(region)
    for call in pruner.filters:
        pruner.request_constants(call)
