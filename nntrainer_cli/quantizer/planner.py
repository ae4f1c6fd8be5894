"""The plans of the steps of `quantize`. Each counts, beside its own memory, what the job holds between the steps."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse
from operator import attrgetter

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.jobs.evaluate import evaluation_workload
from nntrainer_cli.jobs.options import Options
from nntrainer_cli.jobs.workloads import plain_workload, reading, training_workload
from nntrainer_cli.memory.budget_check import check_budget
from nntrainer_cli.memory.plan import Plan, make_plan
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.ops.int8 import Quantization
from nntrainer_cli.quantizer.bias_correction import MAX_CORRECTION_BATCHES
from nntrainer_cli.quantizer.histogram import HISTOGRAM_BYTES
from nntrainer_cli.quantizer.markers import MarkedModel, Marker
from nntrainer_cli.quantizer.output import OutputDirectory
from nntrainer_cli.quantizer.output_error import COMPARISON_BYTES
from nntrainer_cli.quantizer.probes import ProbedModel
from nntrainer_cli.quantizer.request import QuantizeRequest
from nntrainer_cli.quantizer.training import create_trainable_model
from nntrainer_cli.runtime.run import Run, Start
from nntrainer_cli.system import overheads
from nntrainer_cli.system.heap import release_freed_memory
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.training.distributed.group import ProcessGroup


def _release_last_step() -> None:
    """A finished run has reference cycles, and holds its arena until they are collected."""
    gc.collect()
    release_freed_memory()


class StepPlanner:
    def __init__(
        self,
        model: CompiledModel,
        marked: MarkedModel,
        request: QuantizeRequest,
        options: Options,
        start: Start,
        observer_overheads: Sequence[MemoryOverhead],
    ) -> None:
        """`model` and `start` are the float32 model and its weights."""
        self._model, self._marked, self._request, self._start = model, marked, request, start
        self.seed = options.seed
        self._target, self._memory_options = options.target(model), options.memory_options(model)
        channel_count = sum(section.channel_count for section in marked.get_matrix_sections())
        input_count = sum(each.matrix.shape[1 - each.output_axis] for each in marked.get_matrix_sections())
        adapter_size = max(
            (weight.size for weight in model.graph.weights.values() if weight.is_adapter), default=0
        )
        size_bytes = (
            overheads.QUANTIZER_BYTES
            + overheads.QUANTIZER_BYTES_PER_NODE * len(model.graph.nodes)
            + (overheads.QUANTIZER_BYTES_PER_CHANNEL + 4 * MAX_CORRECTION_BATCHES) * channel_count
            + 24 * (input_count + adapter_size)  # factors of equalization and of LoRA, in float64
            + HISTOGRAM_BYTES * len(marked.limits)
            + COMPARISON_BYTES * len(model.graph.outputs)
        )
        self._overheads = [
            MemoryOverhead("quantization", size_bytes),
            model.overhead(),
            *model.backbone_overheads(),
            *start.memory_overheads,
            *(observer_overheads if request.epochs else ()),
        ]

    def _make_plan(self, model: CompiledModel, workload: Workload) -> Plan:
        _release_last_step()
        return make_plan(model, workload.needing(*self._overheads), self._target, self._memory_options)

    def _create_inference_workload(self, model: CompiledModel) -> Workload:
        return reading(plain_workload(model, "infer"), model, self._memory_options, opens_first=True)

    def plan_evaluation(self, model: CompiledModel) -> Plan:
        if not model.graph.labels:
            return self._make_plan(model, self._create_inference_workload(model))
        return self._make_plan(
            model, evaluation_workload(model, self._memory_options, None, self._start.preprocessing)
        )

    def plan_calibration(self, probed: ProbedModel) -> Plan:
        _release_last_step()
        workload = self._create_inference_workload(self._model)
        workload = workload.needing(*self._overheads, self._model.estimate_task_memory())
        return probed.make_plan(replace(workload, prefetch_limit_bytes=0), self._target, self._memory_options)

    def plan_training(self, quantizations: Mapping[Marker, Quantization]) -> Plan:
        model = create_trainable_model(self._marked, quantizations, self._request.learning_rate).compile()
        workload = training_workload(model, self._memory_options, ProcessGroup(), self._request.epochs or 0)
        return self._make_plan(model, workload)

    def plan_int8_evaluation(self, output: OutputDirectory) -> Plan:
        """Before calibration, whose results change neither the calls nor the data sections."""
        return self.plan_evaluation(
            output.create_int8_model(self._marked, self._marked.create_placeholders()).compile()
        )

    def _generate_plans(self, output: OutputDirectory) -> Iterator[Plan]:
        yield self.plan_int8_evaluation(output)
        yield self.plan_evaluation(self._model)
        yield self.plan_calibration(ProbedModel(self._marked))
        if self._request.epochs:
            yield self.plan_training(self._marked.create_placeholders())

    def check_plans(self, output: OutputDirectory) -> None:
        """Before any work, reject a GPU, and a budget that some step exceeds, with the minimum for all steps."""
        if self._memory_options.budget_bytes is None and not self._target.device:
            return
        exceeding = filterfalse(attrgetter("fits"), self._generate_plans(output))
        if largest := max(exceeding, key=attrgetter("layout.predicted_peak_rss_bytes"), default=None):
            check_budget(largest)

    def create_run(self, plan: Plan, start: Start) -> Run:
        run = Run(plan, self.seed, checked=self._request.check_memory)
        run.start_from(start)
        return run
