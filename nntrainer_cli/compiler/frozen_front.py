"""For `cache_features`: cuts the forward calls in two, after the frozen layers at the front.

The outputs of that front, the "features", depend on the input alone, so they can be computed once and stored.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from nntrainer_cli.compiler.coupling import coupled_layers
from nntrainer_cli.compiler.options import CompileOptions
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Buffer, Tensor


def frozen_front(graph: NetworkGraph, forward: Schedule, augmentation: Mapping[str, Any]) -> frozenset[str]:
    """The layers whose outputs are the same each time that a sample comes round.

    Raises InputError unless that covers every frozen weight which lies before all trainable ones.
    """
    reject = partial(graph.settings.error, "cache_features")
    if augmentation:
        raise reject(f"'{next(iter(augmentation))}' in [train_set] changes the input from epoch to epoch")
    causes = {
        call.layer: f"the layer '{call.layer}' {'is random in training' if call.pure else 'changes as it trains'}"
        for call in forward.calls
        if not call.pure or any(x.buffer is forward.trace.step.buffer for x in call.reads)
    }
    for name, coupling in coupled_layers(graph, forward).items():
        causes[name] = f"{coupling.words} uses statistics of the batch"
    # For each layer that has nothing trainable before it: why its output varies between epochs, or "".
    varies: dict[str, str] = {}
    for node in graph.nodes:
        trains = node.layer.takes_label or any(weight.trainable for weight in node.weights.values())
        if trains or any(source.name not in varies for source in node.inputs):
            continue
        inherited = next((varies[source.name] for source in node.inputs if varies[source.name]), "")
        varies[node.name] = inherited or causes.get(node.name, "")
        if node.weights and varies[node.name]:
            raise reject(f"{varies[node.name]}, so the frozen '{node.name}' gives other features each epoch")
    costly = {call.layer for call in forward.calls if call.kernel.flops(*call.inputs)}
    if not any(graph.by_name[name].weights or (name in costly and not varies[name]) for name in varies):
        raise reject(
            "no frozen layer comes before those that train; freeze the first ones with 'freeze' in [Model]"
        )
    return frozenset(name for name, cause in varies.items() if not cause)


def _cut(schedule: Schedule, front: Collection[str]) -> tuple[set[Call], list[Tensor]]:
    """The calls of the front, and the features: those of its outputs, and of the inputs, that later calls read.

    A feature is a layer's output in whatever layout the engine chose. Samples come first in all of them, so it is
    returned as one flat row for each sample.
    """
    made = dict.fromkeys(tensor.buffer for tensor in schedule.input_buffers if tensor.buffer.kind == "input")
    calls: set[Call] = set()
    needed: set[Buffer] = schedule.kept()
    for call in schedule.calls:
        if call.layer in front and any(x.buffer in made for x in call.reads):
            calls.add(call)
            made |= dict.fromkeys(y.buffer for y in call.writes)
        else:
            needed.update(x.buffer for x in call.reads)
    # Int8 codes are a quarter of the size, so a last conversion to float32 is left to the rest.
    read_in_front = {x.buffer for call in calls for x in call.reads}
    for call in [call for call in calls if call.kernel.name == "Dequantize"]:
        if call.outputs[0].buffer not in read_in_front:
            calls.remove(call)
            del made[call.outputs[0].buffer]
            needed.add(call.inputs[0].buffer)
    samples = schedule.input_buffers[0].shape[0]
    return calls, [Tensor(buffer, (samples, buffer.size // samples)) for buffer in made if buffer in needed]


def keep_front(schedule: Schedule, options: CompileOptions) -> None:
    """Reduce the schedule to the calls that compute the features, which become its results."""
    calls, features = _cut(schedule, options.frozen_front)
    schedule.results, schedule.losses = {f"feature{i}": y for i, y in enumerate(features)}, []
    schedule.trace.calls = [call for call in schedule.calls if call in calls or call.pure]


def keep_rest(schedule: Schedule, options: CompileOptions) -> None:
    """Reduce the schedule to the calls that follow the features, which become its inputs."""
    calls, features = _cut(schedule, options.frozen_front)
    schedule.input_buffers = features + [
        tensor for tensor in schedule.input_buffers if tensor.buffer.kind != "input"
    ]
    for feature in features:
        feature.buffer.kind = "input"
    schedule.trace.calls = [call for call in schedule.calls if call not in calls]
