"""The schedule: a flat list of calls, and the tensors through which a run talks to it."""

from collections import defaultdict
from dataclasses import dataclass, field

from nntrainer_cli.ops.kernel import Call, Trace
from nntrainer_cli.ops.tensor import Buffer, Tensor


@dataclass(eq=False)
class Schedule:
    """A position in `calls` is an execution order. Values are written once; only persistent ones mutate.

    A pass rewrites it in place. To trace new calls, it takes the old list with `restart()` and then,
    inside `trace.at(layer, phase)`, calls kernels or appends old calls to `calls`.
    """

    trace: Trace
    training: bool
    #: Filled before a run: the model's inputs, then its labels.
    input_buffers: list[Tensor] = field(default_factory=list)
    #: Read after a run, by name. A pass that replaces one keeps its shape and its row-major order.
    results: dict[str, Tensor] = field(default_factory=dict)
    #: The scalars that the gradient pass starts from, each with its divisor per sample. Empty after it.
    losses: list[tuple[Tensor, float]] = field(default_factory=list)
    #: Whether a run leaves the input buffers unchanged. If not, their memory is reused after their last read.
    preserves_inputs: bool = True

    @property
    def calls(self) -> list[Call]:
        return self.trace.calls

    def restart(self) -> list[Call]:
        """Empty the schedule and return the calls it had."""
        calls, self.trace.calls = self.trace.calls, []
        return calls

    def kept(self) -> set[Buffer]:
        """Buffers that something other than a call reads, so that no pass may fuse them away."""
        return {tensor.buffer for tensor in (*self.results.values(), *(total for total, _ in self.losses))}

    def get_final_tensors(self) -> list[Tensor]:
        """Return the tensors that must be intact after a run."""
        return [*(self.input_buffers if self.preserves_inputs else ()), *self.results.values()]

    def producers(self) -> dict[Buffer, Call]:
        return {tensor.buffer: call for call in self.calls for tensor in call.writes}

    def readers(self) -> defaultdict[Buffer, list[Call]]:
        """The calls that read each buffer, in order, once for each time that they name it."""
        readers: defaultdict[Buffer, list[Call]] = defaultdict(list)
        for call in self.calls:
            for tensor in call.reads:
                readers[tensor.buffer].append(call)
        return readers

    def get_sole_readers(self) -> dict[Buffer, Call]:
        """The buffers that a fusion may remove, each with its reader: they are read once, and are not `kept`."""
        kept = self.kept()
        return {x: calls[0] for x, calls in self.readers().items() if len(calls) == 1 and x not in kept}

    def drop_dead_calls(self) -> None:
        """Remove the pure calls whose outputs nothing needs."""
        needed = self.kept()
        calls = []
        for call in reversed(self.calls):
            for y in call.outputs:
                if y and y.buffer in needed:
                    break
            else:
                if call.pure:
                    continue
            needed.update([x.buffer for x in call.inputs if x])
            calls.append(call)
        self.trace.calls = calls[::-1]

    def dump(self) -> list[str]:
        """A line per call: position, phase, layer, outputs, kernel and inputs."""

        def show(tensors: list[Tensor]) -> str:
            return ", ".join(f"{t.buffer.name}[{'x'.join(map(str, t.shape))}]" for t in tensors)

        return [
            f"{position:5} {call.phase:10} {call.layer}: "
            + (f"{show(call.writes)} = " if call.writes else "")
            + f"{call.kernel.name}({show(call.reads)})"
            for position, call in enumerate(self.calls)
        ]
