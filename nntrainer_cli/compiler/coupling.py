"""Whether a batch can be split, over steps or over processes, without changing the result."""

from typing import NamedTuple

from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.schedule import Schedule


class Coupling(NamedTuple):
    """How a layer makes one sample's result depend on the others in its batch."""

    #: What does so, for an error message.
    words: str
    #: Whether it does so only through sums, which processes can add up within a step.
    summed: bool


def coupled_layers(graph: NetworkGraph, forward: Schedule) -> dict[str, Coupling]:
    """The layers that couple samples, by name. A sum over samples counts, unless it only leads to a scalar loss."""
    readers, found = forward.readers(), {}

    def spreads(call: Call) -> bool:
        return bool(call.mutated) or any(y.size > 1 for y in call.writes)

    for call in forward.calls:
        sums = [call.outputs[position] for position in call.kernel.batch_sums if call.outputs[position]]
        if any(spreads(reader) for y in sums for reader in readers[y.buffer]):
            found[call.layer] = Coupling(f"the layer '{call.layer}' ({graph.by_name[call.layer].type})", True)
        elif call.kernel.mixes_samples:
            found[call.layer] = Coupling(f"the kernel {call.kernel.name} of [{call.layer}]", False)
    gathering = {call.layer for call in forward.calls if call.kernel.name == "GatherBatch"}
    for node in graph.nodes:
        if setting := node.layer.spans_samples:
            found[node.name] = Coupling(f"{setting} in [{node.name}]", node.name in gathering)
    return found


def check_splittable(graph: NetworkGraph, forward: Schedule, over_steps: bool, over_processes: bool) -> None:
    settings = graph.settings
    for name, coupling in coupled_layers(graph, forward).items():
        cause = f"{coupling.words} computes over the whole batch"
        if over_processes and not coupling.summed:
            raise graph.by_name[name].layer.error(None, f"{cause}, so processes cannot share one")
        if over_steps and not settings.micro_batch_statistics:
            raise settings.error(
                "micro_batch",
                f"{cause}, so running it in parts changes the result; "
                "set 'micro_batch_statistics = true' to accept that",
            )
