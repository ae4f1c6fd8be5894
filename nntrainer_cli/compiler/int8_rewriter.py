"""The state of the int8 pass: which float tensors of the trace exist as codes, and in which layout."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import NamedTuple

from nntrainer_cli.compiler.derived import ConstantOperand, FilterSource, KernelConstants
from nntrainer_cli.compiler.layout import Layout, trace_declared_order
from nntrainer_cli.compiler.options import CompileOptions
from nntrainer_cli.graph.weight import Weight
from nntrainer_cli.ops.activation import Activation
from nntrainer_cli.ops.elementwise import Affine
from nntrainer_cli.ops.int8 import Bounds, Dequantize, FakeQuantize, Int8Kernel, Quantization
from nntrainer_cli.ops.int8_activation import Int8Lookup
from nntrainer_cli.ops.kernel import Call, Kernel
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.selection import Clip
from nntrainer_cli.ops.tensor import Buffer, Shape, Tensor

type Order = tuple[int, ...]

CHANNELS_LAST = (0, 2, 3, 1)
#: The orders in which a tensor of four axes may be stored, the preferred one first.
_IMAGE_ORDERS = (CHANNELS_LAST, *((0, *axes) for axes in permutations((1, 2, 3))))
_UNBOUNDED = -math.inf, math.inf
_CLAMP_RANGES: dict[Kernel, tuple[float, float]] = {
    Activation("relu"): (0, math.inf),
    Activation("relu6"): (0, 6),
    Affine(): _UNBOUNDED,
}


class StaysFloatError(Exception):
    """A call has no int8 form. The one argument is the reason, in words."""


@dataclass(frozen=True)
class Codes:
    """The int8 form of a float tensor."""

    #: A row for each sample.
    tensor: Tensor
    layout: Layout
    quantization: Quantization

    def get_sample_shape(self, x: Tensor) -> Shape:
        """Return one sample's part of the shape of `x`, a view of the float tensor."""
        row_count, remainder = divmod(x.shape[0], self.tensor.shape[0])
        if remainder:
            raise StaysFloatError("it computes across samples")
        return row_count, *x.shape[1:]

    def permute_layout(self, x: Tensor, order: Order) -> Layout | None:
        return self.layout.permute(self.get_sample_shape(x), order)


class Constant(NamedTuple):
    """The output of a `weight` layer that has a quantization: the same codes for every sample."""

    weight: Weight
    quantization: Quantization


class Epilogue(NamedTuple):
    """The markers and clamps after a call, which its int8 kernel performs when it stores its result."""

    #: The float tensor that the last of `calls` gives.
    result: Tensor
    quantization: Quantization
    bounds: Bounds
    calls: tuple[Call, ...]


def get_clamp_range(kernel: Kernel) -> tuple[float, float] | None:
    """Return the limits of a kernel that does nothing but clamp its input."""
    if isinstance(kernel, Clip):
        return kernel.low, kernel.high
    return _CLAMP_RANGES.get(kernel) if isinstance(kernel, Activation | Affine) else None


class Int8Rewriter:
    """Traces int8 calls in place of float ones. A float tensor is dequantized only when a float call reads it."""

    def __init__(self, schedule: Schedule, options: CompileOptions, float_layers: Iterable[str]) -> None:
        """No call of `float_layers` becomes part of an epilogue."""
        self.schedule, self.options = schedule, options
        self.producers = schedule.producers()
        self.sole_readers = schedule.get_sole_readers()
        excluded = set(float_layers)
        self.sole_readers = {x: call for x, call in self.sole_readers.items() if call.layer not in excluded}
        self.values: dict[Buffer, Codes | Constant] = {}
        #: The float calls that an earlier int8 call has performed.
        self.fused_calls: set[Call] = set()
        #: The float buffers that no call writes so far, each with the layer that gave its codes.
        self._unwritten: dict[Buffer, str] = {}
        self._permuted: dict[tuple[Buffer, Layout], Tensor] = {}

    def get_value(self, x: Tensor | None) -> Codes | Constant:
        if x is None or x.buffer not in self.values:
            producer = self.producers.get(x.buffer) if x else None
            source = f"'{self.get_section_name(producer.layer)}'" if producer else "the model input"
            raise StaysFloatError(f"it reads float32 values, because {source} has no quantization")
        return self.values[x.buffer]

    def get_codes(self, x: Tensor) -> Codes:
        value = self.get_value(x)
        if isinstance(value, Constant):
            raise StaysFloatError("its input is a constant")
        return value

    def get_section_name(self, layer: str) -> str:
        return self.options.graph.by_name[layer].origin or layer

    def find_epilogue(self, y: Tensor, quantization: Quantization | None = None) -> Epilogue:
        """Follow `y` through the clamps, and the markers of one quantization, that are its only readers.

        `quantization` is that of a kernel that cannot change its input's. Without it, a marker is required.
        """
        (low, high), calls = _UNBOUNDED, list[Call]()
        marked = (
            Epilogue(y, quantization, quantization.compute_bounds(low, high), ()) if quantization else None
        )
        while reader := self.sole_readers.get(y.buffer):
            if isinstance(reader.kernel, FakeQuantize):
                if marked and reader.kernel.quantization != marked.quantization:
                    return marked  # The clamps since then apply at the new scale.
                quantization = reader.kernel.quantization
            elif limits := get_clamp_range(reader.kernel):
                low, high = (min(max(limit, limits[0]), limits[1]) for limit in (low, high))
            else:
                break
            y = reader.outputs[0]
            calls.append(reader)
            if quantization and isinstance(reader.kernel, FakeQuantize):
                marked = Epilogue(y, quantization, quantization.compute_bounds(low, high), tuple(calls))
        if quantization is None:
            raise StaysFloatError("it has no 'quantization' key")
        return Epilogue(y, quantization, quantization.compute_bounds(low, high), tuple(calls))

    def select_order(self, *operands: Tensor) -> Order:
        """Return the order of axes in which the fewest codes of `operands`, of one rank, have to be moved."""

        def count_moved(order: Order) -> int:
            layouts = ((codes, codes.permute_layout(x, order)) for x, codes in variables)
            return sum(
                codes.tensor.shape[1] for codes, layout in layouts if not (layout and layout.is_contiguous)
            )

        variables = [(x, value) for x in operands if isinstance(value := self.get_value(x), Codes)]
        if not variables:
            raise StaysFloatError("its inputs are constants")
        rank = len(operands[0].shape)
        return min(_IMAGE_ORDERS if rank == 4 else [tuple(range(rank))], key=count_moved)

    def permute(self, x: Tensor, order: Order) -> Codes:
        """Return the codes of `x` with its axes in `order`. They are moved only if no layout describes that."""
        codes = self.get_codes(x)
        if not (layout := codes.permute_layout(x, order)):
            codes = self.make_contiguous(codes)
            layout = codes.permute_layout(x, order)
        assert layout is not None
        return replace(codes, layout=layout)

    def make_contiguous(self, codes: Codes) -> Codes:
        layout, (batch_size, sample_size) = codes.layout, codes.tensor.shape
        if layout.is_contiguous:
            return codes
        key = codes.tensor.buffer, layout
        if key not in self._permuted:
            self._permuted[key] = trace_declared_order(codes.tensor, layout)
        tensor = self._permuted[key].reshape(batch_size, sample_size)
        return Codes(tensor, Layout.create((sample_size,)), codes.quantization)

    def load(self, x: Tensor, order: Order, quantization: Quantization | None = None) -> Tensor:
        """Return the codes of `x` as a tensor with its axes in `order`, requantized to `quantization` if given.

        A constant has one sample.
        """
        value = self.get_value(x)
        if isinstance(value, Constant):
            shape = value.weight.size // math.prod(x.shape[1:]), *x.shape[1:]
            operand = ConstantOperand(value.weight, value.quantization, shape, order)
            (tensor,) = self.options.parameters.request_derived(operand, self.schedule.trace.layer)
        else:
            tensor = self.make_contiguous(self.permute(x, order)).tensor
            tensor = tensor.reshape(*(x.shape[axis] for axis in order))
        if quantization in (None, value.quantization):
            return tensor
        assert quantization is not None
        return self.emit(Int8Lookup("none", value.quantization, quantization), tensor)

    def emit(self, kernel: Int8Kernel, *inputs: Tensor | None, filters: FilterSource | None = None) -> Tensor:
        """Trace `kernel` on `inputs` and its derived constants."""
        if not kernel.get_constant_specs():
            return kernel(*inputs)
        # Batches of every size share the constants.
        geometry = getattr(kernel, "geometry", None)
        unbatched = replace(kernel, geometry=replace(geometry, batch=1)) if geometry else kernel  # type: ignore[type-var]
        contents = KernelConstants(unbatched, filters)
        return kernel(*inputs, *self.options.parameters.request_derived(contents, self.schedule.trace.layer))

    def store(self, y: Tensor, codes: Codes | Constant) -> None:
        """Record that `codes` replace the float tensor `y`, which no call writes."""
        self.values[y.buffer] = codes
        self._unwritten[y.buffer] = self.schedule.trace.layer

    def store_result(self, epilogue: Epilogue, tensor: Tensor, order: Order, batch_size: int) -> None:
        """Record that `tensor` is the result of `epilogue`. Its axes are the declared ones in `order`."""
        stored_shape = tensor.shape[0] // batch_size, *tensor.shape[1:]
        shape = tuple(stored_shape[order.index(axis)] for axis in range(len(order)))
        self.store_with_layout(epilogue, tensor.reshape(batch_size, -1), Layout.create(shape, order))

    def store_with_layout(self, epilogue: Epilogue, tensor: Tensor, layout: Layout) -> None:
        self.store(epilogue.result, Codes(tensor, layout, epilogue.quantization))
        self.fused_calls.update(epilogue.calls)

    def get_batch_size(self, operands: Sequence[Tensor]) -> int:
        return next(value.tensor.shape[0] for x in operands if isinstance(value := self.get_value(x), Codes))

    def dequantize(self, buffers: Iterable[Buffer]) -> None:
        """Write those of the float `buffers` that exist only as codes."""
        for buffer in buffers:
            if buffer in self._unwritten:
                layer, codes = self._unwritten.pop(buffer), self.values[buffer]
                assert isinstance(codes, Codes)
                with self.schedule.trace.at(layer, "forward"):
                    tensor = self.make_contiguous(codes).tensor
                outputs = (Tensor(buffer, tensor.shape),)
                self.schedule.calls.append(
                    Call(Dequantize(codes.quantization), (tensor,), outputs, layer, "forward")
                )

    def keep(self, call: Call) -> None:
        """Leave `call` in float32."""
        self.dequantize(x.buffer for x in call.reads)
        self.schedule.calls.append(call)
