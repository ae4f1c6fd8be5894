"""Moves the element-wise work that follows a convolution or a batch normalisation into that call.

The call that takes on the work is the "host", and the one that disappears is the "guest". The guest's work is then
done earlier, so its other inputs must exist by the time of the host.

This covers the forward and the backward pass. It runs after the gradients were derived, so a value that the backward
pass needs has a second reader, and is not fused away.
"""

from dataclasses import replace

from nntrainer_cli.ops.activation import Activation, ActivationGradient
from nntrainer_cli.ops.batch_norm import Normalize, StoredMoments
from nntrainer_cli.ops.channels_last import GATE, RESIDUAL, Convolve
from nntrainer_cli.ops.elementwise import Add
from nntrainer_cli.ops.fused import FoldNormalization, FusedNormalize
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Tensor

_GATES = ActivationGradient("relu"), ActivationGradient("relu6")


class _Fusion:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.producers = schedule.producers()
        self.sole_readers = schedule.get_sole_readers()
        self.positions = {call: position for position, call in enumerate(schedule.calls)}
        self.mutations = {
            t.buffer: self.positions[call] for call in schedule.calls[::-1] for t in call.mutated
        }
        self.folds: dict[Call, Call] = {}

    def rewrite(self) -> None:
        remaining = [call for call in self.schedule.restart() if not self._absorbed(call)]
        for call in remaining:
            self.schedule.calls.extend([self.folds[call], call] if call in self.folds else [call])
        self.schedule.drop_dead_calls()

    def _absorbed(self, call: Call) -> bool:
        for position, tensor in enumerate(call.inputs[: 2 if isinstance(call.kernel, Add) else 1]):
            host = self._host(tensor)
            if host is not None and self._join(host, call, position):
                host.outputs = (call.outputs[0].reshape(*host.outputs[0].shape),)
                self.producers[call.outputs[0].buffer] = host
                return True
        return False

    def _host(self, tensor: Tensor | None) -> Call | None:
        """The convolution or normalisation that makes this tensor, if only one call reads it."""
        if tensor is None or tensor.buffer not in self.sole_readers:
            return None
        call = self.producers.get(tensor.buffer)
        if call is None or not isinstance(call.kernel, Convolve | Normalize | FusedNormalize):
            return None
        return call if tensor.dtype == "float32" else None

    def _ready(self, tensor: Tensor, host: Call, guest: Call) -> bool:
        """Whether the tensor already has, when the host runs, the value that the guest would have read."""
        producer = self.producers.get(tensor.buffer)
        exists = producer is None or self.positions[producer] < self.positions[host]
        unchanged = self.mutations.get(tensor.buffer, len(self.positions)) > self.positions[guest]
        return exists and unchanged and tensor.dtype == "float32"

    def _join(self, host: Call, guest: Call, position: int) -> bool:
        """Change the host so that it also does the guest's work, and return whether that was possible.

        A host does its extra steps in a fixed order: scale and shift, then add, then relu or relu's gradient.
        """
        kernel, inputs = host.kernel, host.inputs
        if isinstance(kernel, Normalize):
            kernel, inputs = FusedNormalize(kernel.axis, kernel.epsilon), (*inputs, None)
        assert isinstance(kernel, Convolve | FusedNormalize)
        if kernel.relu or any(inputs[GATE:]):
            return False
        if guest.kernel in (Activation("relu"), Activation("relu6")):
            capped = guest.kernel == Activation("relu6")
            host.kernel, host.inputs = replace(kernel, relu=True, capped=capped), inputs
            return True
        if isinstance(guest.kernel, Normalize):
            return isinstance(kernel, Convolve) and self._fold(host, kernel, guest, guest.kernel)
        if isinstance(guest.kernel, Add) and inputs[RESIDUAL] is None:
            slot, other = RESIDUAL, guest.inputs[1 - position]
        elif guest.kernel in _GATES and isinstance(kernel, Convolve):
            slot, other = GATE, guest.inputs[1]
            kernel = replace(kernel, capped=guest.kernel == ActivationGradient("relu6"))
        else:
            return False
        # A residual may be overwritten in place, which would spoil it as another input.
        if not self._ready(other, host, guest) or any(t and t.buffer is other.buffer for t in inputs):
            return False
        host.kernel, host.inputs = kernel, (*inputs[:slot], other, *inputs[slot + 1 :])
        return True

    def _fold(self, host: Call, convolve: Convolve, guest: Call, normalize: Normalize) -> bool:
        """With stored statistics a normalisation is a scale and a shift of each channel."""
        x, moments, gamma, beta = guest.inputs
        stored = self.producers[moments.buffer]
        source, w, scale, bias, residual, _ = host.inputs
        if not isinstance(stored.kernel, StoredMoments) or convolve.transposed or scale or residual:
            return False
        if x != host.outputs[0] or normalize.axis != (1 if convolve.geometry.planar else 3):
            return False
        weights = (*stored.inputs, gamma, beta)
        if not all(self._ready(tensor, host, guest) for tensor in weights):
            return False
        with self.schedule.trace.at(guest.layer, guest.phase):
            scale, shift = FoldNormalization(normalize.epsilon).emit(*weights, bias)
        self.folds[host] = self.schedule.calls.pop()
        host.inputs = (source, w, scale, shift, None, None)
        return True


def fuse_into_images(schedule: Schedule) -> None:
    _Fusion(schedule).rewrite()
