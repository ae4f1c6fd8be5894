"""Keeps images channels-last from one convolution or pooling to the next, which the compiled kernels prefer.

Layers declare images as batch:channel:height:width. Each call that is rewritten is followed by a `Permute` that gives
its output in that declared order, so every other call stays valid. Where nothing reads that output, the `Permute` is
later dropped as a dead call.

In this file "turned" means channels-last, and "planar" means that a kernel works on the declared order.
"""

import math
from dataclasses import replace
from typing import Any

from nntrainer_cli.engines.engine import Engine
from nntrainer_cli.ops.activation import Activation
from nntrainer_cli.ops.batch_norm import Moments, Normalize
from nntrainer_cli.ops.channels_last import FILTER_AXES, MAX_CELLS, Convolve, Geometry, Pool
from nntrainer_cli.ops.convolution import Conv2d, Conv2dInputGradient
from nntrainer_cli.ops.elementwise import Permute
from nntrainer_cli.ops.kernel import Call, Kernel, Operands
from nntrainer_cli.ops.pooling import AveragePool2d, GlobalAveragePool, MaxPool2d
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.ops.window import Window

CHANNELS_LAST = (0, 2, 3, 1)
_BACK = Permute(CHANNELS_LAST).inverse()


def _transposed(kernel: Any) -> Any:
    """The same kernel, with its `axis` where that lies in a channels-last image."""
    return replace(kernel, axis=CHANNELS_LAST.index(kernel.axis))


class _Layout:
    def __init__(self, schedule: Schedule, engine: Engine) -> None:
        self.schedule, self.engine = schedule, engine
        self.producers = schedule.producers()
        self.readers = schedule.readers()
        #: The channels-last form of each declared tensor that has one.
        self.transposed: dict[Tensor, Tensor] = {}
        #: The declared tensors that were computed channels-last, so that this form costs no copy.
        self.created_transposed: set[Tensor] = set()

    def rewrite(self) -> None:
        for call in self.schedule.restart():
            with self.schedule.trace.at(call.layer, call.phase):
                if not self._lowered(call):
                    self.schedule.calls.append(call)

    def _lowered(self, call: Call) -> bool:
        """Trace a channels-last version of the call, and return True; or return False to leave it as it is."""
        kernel = call.kernel
        if isinstance(kernel, Moments | Normalize):
            return self._normalization(call, kernel)
        if any(tensor.dtype != "float32" for tensor in call.reads):
            return False
        if isinstance(kernel, Conv2d | Conv2dInputGradient):
            return self._convolution(call, kernel)
        if isinstance(kernel, MaxPool2d | AveragePool2d | GlobalAveragePool):
            return self._pooling(call, kernel)
        if not self.created_transposed.intersection(call.reads) or any(len(t.shape) != 4 for t in call.reads):
            return False
        if kernel.along_axis:
            kernel = _transposed(kernel)
        elif not self.engine.keeps_channels_last(kernel):
            return False
        return self._emit(call, kernel, tuple(map(self._channels_last, call.inputs)))

    def _moves_nothing(self, tensor: Tensor, axes: tuple[int, ...]) -> bool:
        return self.schedule.trace.choose(Permute(axes).is_reshape(tensor.shape))

    def _producer(self, tensor: Tensor) -> Call | None:
        """The call that made the tensor under this very shape."""
        call = self.producers.get(tensor.buffer)
        return call if call is not None and call.outputs[0] == tensor else None

    def _permuted(self, tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
        """The tensor with its axes permuted. Permutations that led to it are merged into this one."""
        while (call := self._producer(tensor)) is not None and isinstance(call.kernel, Permute):
            tensor, axes = call.inputs[0], tuple(call.kernel.axes[axis] for axis in axes)
        if self._moves_nothing(tensor, axes):
            return tensor.reshape(*(tensor.shape[axis] for axis in axes))
        return Permute(axes)(tensor)

    def _channels_last(self, image: Tensor) -> Tensor:
        if image not in self.transposed:
            self.transposed[image] = self._permuted(image, CHANNELS_LAST)
        return self.transposed[image]

    def _emit(self, call: Call, kernel: Kernel, inputs: Operands) -> bool:
        """Stand in for `call` with a kernel whose first output is channels-last."""
        declared: Tensor = call.outputs[0]
        new = self.schedule.trace.record(kernel, inputs)
        if self._moves_nothing(declared, CHANNELS_LAST):
            new.outputs = (declared.reshape(*new.outputs[0].shape), *new.outputs[1:])
        else:
            self.schedule.calls.append(Call(_BACK, new.outputs[:1], (declared,), call.layer, call.phase))
        self.transposed[declared] = new.outputs[0]
        self.created_transposed.add(declared)
        return True

    def _convolution(self, call: Call, kernel: Conv2d | Conv2dInputGradient) -> bool:
        source, w, bias = call.inputs
        transposed = isinstance(kernel, Conv2dInputGradient)
        batch, channels, height, width = (call.outputs[0] if transposed else source).shape
        geometry = Geometry(
            kernel.window(w.shape), batch, (height, width), channels, w.shape[0], kernel.groups
        )
        others = (self._permuted(w, FILTER_AXES), None, bias, None, None)
        if not self.engine.convolves_planar(geometry):
            return self._emit(call, Convolve(geometry, transposed), (self._channels_last(source), *others))
        planar = Convolve(replace(geometry, planar=True), transposed)
        self.schedule.calls.append(replace(call, kernel=planar, inputs=(source, *others)))
        return True

    def _pooling(self, call: Call, kernel: MaxPool2d | AveragePool2d | GlobalAveragePool) -> bool:
        (x,) = call.inputs
        batch, channels, height, width = x.shape
        window = Window((height, width)) if isinstance(kernel, GlobalAveragePool) else kernel.window
        average = not isinstance(kernel, MaxPool2d)
        if not average and math.prod(window.size) > MAX_CELLS:
            return False
        before_relu = None if average else self._before_relu(x)
        geometry = Geometry(window, batch, (height, width), channels, channels)
        pool, x = Pool(geometry, average, relu=before_relu is not None), before_relu or x
        if x in self.created_transposed or not self.engine.pools_planar(geometry):
            return self._emit(call, pool, (self._channels_last(x),))
        new = self.schedule.trace.record(replace(pool, geometry=replace(geometry, planar=True)), (x,))
        new.outputs = (call.outputs[0], new.outputs[1])
        return True

    def _before_relu(self, tensor: Tensor) -> Tensor | None:
        """The input of the relu that made the tensor, if only one call reads the tensor."""
        call = self._producer(tensor)
        if call is None or call.kernel != Activation("relu") or len(self.readers[tensor.buffer]) > 1:
            return None
        source: Tensor = call.inputs[0]
        return source

    def _normalization(self, call: Call, kernel: Moments | Normalize) -> bool:
        x, *others = call.inputs
        if x not in self.created_transposed:
            return False
        kernel = _transposed(kernel)
        if isinstance(kernel, Normalize):
            return self._emit(call, kernel, (self.transposed[x], *others))
        self.schedule.calls.append(replace(call, kernel=kernel, inputs=(self.transposed[x],)))
        return True


def lay_out_images(schedule: Schedule, engine: Engine) -> None:
    _Layout(schedule, engine).rewrite()
