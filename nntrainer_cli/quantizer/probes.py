"""Running a marked model in float32 on training samples, with a callback on each tensor that will be quantized."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nntrainer_cli.compiler.forward import trace_forward
from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.compiler.passes import PASSES, run_passes
from nntrainer_cli.data import epoch_order
from nntrainer_cli.data.progress import report_progress
from nntrainer_cli.engines.target import Target
from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.memory.plan import MemoryOptions, Plan, make_compile_options, plan_schedules
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.ops.int8 import FakeQuantize, Quantization
from nntrainer_cli.ops.kernel import Kernel
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.quantizer.markers import MarkedModel, Marker, get_linear_marker
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.training.data_loader import Samples

#: May change the tensor in place. It is a view as batch:channel:height:width, whatever its order in memory.
type Callback = Callable[[Array], None]

#: A batch has at most so many values in its marked tensors, unless one sample has more.
_MAX_BATCH_VALUES = 1 << 22
#: What a callback's work on one value counts as, in floating-point operations of a matmul.
_FLOPS_PER_VALUE = 64


@dataclass(frozen=True, eq=False)
class Probe(Kernel):
    """y = x, and then the callback that `callbacks` has for `marker` at that time, if any, on y."""

    marker: Marker
    callbacks: Mapping[Marker, Callback]
    #: Where the channels are: the compiler changes it for a channels-last tensor.
    axis: int = 1
    in_place = ((0, 0),)
    along_axis = True
    has_effect = True

    def run(self, x: Array, y: Array) -> None:
        if not np.may_share_memory(x, y):
            np.copyto(y, x.reshape(y.shape))
        if callback := self.callbacks.get(self.marker):
            callback(np.moveaxis(y, self.axis, 1))


def _end_at_logits(model: CompiledModel) -> CompiledModel:
    """A softmax or a sigmoid would hide the error of every sample that it is sure of."""
    graph = copy.copy(model.graph)

    def find_logits(node: LayerNode) -> list[LayerNode]:
        is_squashing = node.layer.owns_activation and node.layer.activation in ("softmax", "sigmoid")
        sources = node.inputs if node.layer.takes_label or is_squashing else ()
        return [each for source in sources for each in find_logits(graph.by_name[source.name])] or [node]

    graph.outputs = list(dict.fromkeys(each for node in graph.outputs for each in find_logits(node)))
    return replace(model, graph=graph)


class ProbedModel:
    """Its batch size and its cost follow from the model alone, so a budget changes no result."""

    def __init__(self, marked: MarkedModel) -> None:
        # The trace marks each tensor with its quantization, so a distinct scale identifies it.
        linear = map(get_linear_marker, marked.get_matrix_sections())
        markers = dict.fromkeys((*marked.limits, *marked.fixed, *linear))
        self._markers = {float(index): marker for index, marker in enumerate(markers, 1)}
        identifiers = {marker: Quantization(scale, 0) for scale, marker in self._markers.items()}
        self._editable = marked.apply(identifiers, "FAKE_INT8").freeze_layers(marked.model.layers)
        self.callbacks: dict[Marker, Callback] = {}
        #: Of one sample. It is known once there is a plan.
        self.flops = 0

    def make_plan(self, workload: Workload, target: Target, memory_options: MemoryOptions) -> Plan:
        """Plan inference on batches of at most the size in `workload`."""
        model = _end_at_logits(self._editable.compile())
        options = make_compile_options(model, workload, target)
        calls = trace_forward(options, "infer", 1).calls
        value_count = sum(call.inputs[0].size for call in calls if isinstance(call.kernel, FakeQuantize))
        self.flops = sum(call.kernel.flops(*call.inputs) for call in calls) + _FLOPS_PER_VALUE * value_count
        rows = max(1, min(workload.rows, _MAX_BATCH_VALUES // value_count))
        schedule = trace_forward(options, "infer", rows)
        schedule.drop_dead_calls()
        for call in schedule.calls:
            if isinstance(call.kernel, FakeQuantize):
                call.kernel = Probe(self._markers[call.kernel.scale], self.callbacks)
        run_passes(PASSES, schedule, options, "infer")
        schedule.trace.close()
        workload = replace(workload, batch_size=rows, micro_batch_size=rows)
        return plan_schedules(options, workload, memory_options, {("infer", rows): schedule})


class ProbedRun:
    """`run` is of a plan of `model`. Samples are drawn at random from `samples`, without augmentation."""

    def __init__(self, model: ProbedModel, run: Run, samples: Samples) -> None:
        self.model, self.run, self.samples = model, run, samples
        self.rows = run.plan.workload.rows
        self._sources: Mapping[str, WeightSource] = {}

    def set_weights(self, sources: Mapping[str, WeightSource]) -> None:
        self._sources = sources
        self.run.write(sources)

    @contextmanager
    def replace_weights(self, sources: Mapping[str, WeightSource]) -> Iterator[None]:
        """Inside the block, `sources` replace some of the weights."""
        self.run.write(sources)
        yield
        self.run.write({name: self._sources[name] for name in sources})

    def run_batches(
        self, sample_count: int, callbacks: Mapping[Marker, Callback], draw: int = 0
    ) -> Iterator[list[Array]]:
        """Yield each batch's outputs. `draw` selects the samples, and an incomplete batch repeats its own."""
        self.model.callbacks.clear()
        self.model.callbacks.update(callbacks)
        program = self.run.program("infer", self.rows)
        for start in range(0, sample_count, self.rows):
            count = min(self.rows, sample_count - start)
            indices = epoch_order(self.samples.samples, self.run.seed, draw, start, count)
            self.samples.read(np.resize(indices, self.rows), program.inputs, (), None)
            program.run()
            yield list(program.results.values())

    def observe(self, sample_count: int, callbacks: Mapping[Marker, Callback], draw: int = 0) -> None:
        """Run the batches only for their `callbacks`."""
        for index, _ in enumerate(self.run_batches(sample_count, callbacks, draw), 1):
            report_progress("calibrating", "samples", index * self.rows, sample_count)


def _round_values(quantization: Quantization, x: Array) -> None:
    """As `FakeQuantize` but for ties, in a fraction of its NumPy body's time."""
    scale, zero_point = np.float32(quantization.scale), quantization.zero_point
    values = x.ravel("K")
    np.rint(np.divide(values, scale, out=values), out=values)
    np.multiply(values.clip(-128 - zero_point, 127 - zero_point, out=values), scale, out=values)


def create_rounders(quantizations: Mapping[Marker, Quantization]) -> dict[Marker, Callback]:
    return {marker: partial(_round_values, each) for marker, each in quantizations.items()}
