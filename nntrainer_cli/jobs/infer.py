"""Running a run's weights on files, and passing the outputs on as they come."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import DataSections, InferenceBatch, LocationColumns, Preprocessing, Signature
from nntrainer_cli.data.batcher import AudioStreamOptions
from nntrainer_cli.data.dataset import Texts
from nntrainer_cli.data.limits import MAX_KEPT_CHARACTERS, MAX_ROW_CHARACTERS
from nntrainer_cli.errors import InputError, RunError
from nntrainer_cli.jobs.predictions import MAX_CHUNK_VALUES, Decoder, Predictions
from nntrainer_cli.jobs.workloads import plain_workload, reading, sections_within
from nntrainer_cli.memory.plan import MemoryOptions
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.runtime.program import Program
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.training.batching.capacity import fit_to_tokens

#: The cells that `keep` passes on, until their batch has run and until they are written.
_KEPT_BYTES = 4 * (2 * MAX_KEPT_CHARACTERS + MAX_ROW_CHARACTERS)
#: Outputs are buffered no longer than this and one batch, so that a slow model's results appear as they come.
_MAX_BUFFERING_SECONDS = 0.05
NAN_CAUSE = "the model's output is NaN; check the weights and the input's scale"


def _few(rows: int) -> int:
    """Up to this many samples run faster one by one than in a batch that is filled up with copies."""
    return rows // 8


def _batching_overhead(signature: Signature, rows: int, keeps: bool) -> MemoryOverhead:
    """The samples that wait to be run one by one, and where each of a batch came from."""
    waiting = _few(rows) * 4 * sum(dims.size for dims in signature.inputs.values())
    return MemoryOverhead("data readers", waiting + 256 * rows + keeps * (_KEPT_BYTES + 512 * rows))


def inference_workload(
    model: CompiledModel,
    memory_options: MemoryOptions,
    paths: Collection[Path],
    preprocessing: Preprocessing | None,
) -> Workload:
    """Of the `infer` command, which runs full batches, or a few samples one by one."""
    workload = replace(plain_workload(model, "infer"), smaller_batches=1)
    workload = workload.needing(
        _batching_overhead(model.signature, workload.rows, bool(model.data.kept_columns())),
        model.data.names_overhead(preprocessing),
        model.estimate_task_memory(),
    )
    return reading(workload, model, memory_options, paths, opens_first=False)


class BatchRunner:
    """Runs batches of any size. Two programs serve them all, so that memory does not grow with their variety."""

    def __init__(self, run: Run, decoder: Decoder) -> None:
        rows = run.plan.workload.rows
        self._run, self._decoder, self._max_single_count = run, decoder, _few(rows)
        run.expect([("infer", 1)] if _few(rows) else [])
        self._full = run.program("infer", rows)
        #: The caller fills them from the front.
        self.inputs = self._full.inputs

    def compute_outputs(self, sample_count: int) -> Iterator[tuple[slice, list[Array]]]:
        """Yield consecutive parts of the first samples of `inputs`, with converted outputs that the next overwrites."""
        if sample_count > self._max_single_count:
            yield slice(0, sample_count), self._run_full_batch(sample_count)
            return
        waiting = [array[:sample_count].copy() for array in self.inputs]
        for index in range(sample_count):
            single = self._run_sample(waiting, index)
            outputs = self._decoder.convert_outputs(list(single.results.values()), single.inputs[0])
            yield slice(index, index + 1), outputs

    def compute_together(self, inputs: list[Array]) -> list[Array]:
        """Return the converted outputs for up to a batch of `inputs`, until the next call. It may copy them."""
        sample_count = len(inputs[0])
        if sample_count > self._max_single_count:
            for array, values in zip(self.inputs, inputs, strict=True):
                array[:sample_count] = values
            return self._run_full_batch(sample_count)
        if sample_count == 1:
            return self._decoder.convert_outputs(
                list(self._run_sample(inputs, 0).results.values()), inputs[0]
            )
        parts = [
            [y.copy() for y in self._run_sample(inputs, n).results.values()] for n in range(sample_count)
        ]
        return self._decoder.convert_outputs(list(map(np.concatenate, zip(*parts, strict=True))), inputs[0])

    def _run_full_batch(self, sample_count: int) -> list[Array]:
        for array in self.inputs:
            array[sample_count:] = array[0]
        fit_to_tokens(self._run, self._full).run()
        results = [array[:sample_count] for array in self._full.results.values()]
        return self._decoder.convert_outputs(results, self.inputs[0][:sample_count])

    def _run_sample(self, inputs: list[Array], index: int) -> Program:
        single = self._run.program("infer", 1)
        for position, array in enumerate(single.inputs):
            array[0] = inputs[position][index]
        fit_to_tokens(self._run, single).run()
        return single


def find_nan_sample(outputs: list[Array]) -> int | None:
    """Return the index of the first sample that has a NaN."""
    for output in outputs:
        if math.isnan(
            output.item(output.argmax())
        ):  # `argmax` stops at a NaN, and is faster to call than `max`.
            return next(row for row in range(len(output)) if any(np.isnan(y[row].max()) for y in outputs))
    return None


class OutputBuffer:
    """Regroups the batches of a model into chunks of `MAX_CHUNK_VALUES`, which are decoded and passed to `receive`."""

    def __init__(self, decoder: Decoder, receive: Callable[[Predictions], None]) -> None:
        self._decoder, self._receive = decoder, receive
        # A single output may be ranked as two classes.
        self._capacity = max(1, MAX_CHUNK_VALUES // max(2, decoder.schema.value_count))
        self._outputs: list[list[Array]] = []
        self._locations, self._kept_characters, self._deadline = LocationColumns(), 0, 0.0

    def add(self, locations: LocationColumns, outputs: list[Array]) -> None:
        count, capacity = locations.sample_count, self._capacity
        if self._locations.sample_count + count > capacity:
            self.flush()
        if count >= capacity:
            for start in range(0, count, capacity):
                chunk = slice(start, start + capacity)
                self._receive(self._decoder.decode_outputs(locations[chunk], [y[chunk] for y in outputs]))
            return
        self._outputs.append([output.copy() for output in outputs])
        self._locations.extend(locations)
        self._kept_characters += locations.count_kept_characters()
        if self._kept_characters > MAX_KEPT_CHARACTERS or time.monotonic() > self._deadline:
            self.flush()

    def flush(self) -> None:
        locations, parts = self._locations, self._outputs
        self._locations, self._outputs, self._kept_characters = LocationColumns(), [], 0
        if parts:
            outputs = list(map(np.concatenate, zip(*parts, strict=True)))
            self._receive(self._decoder.decode_outputs(locations, outputs))
        self._deadline = time.monotonic() + _MAX_BUFFERING_SECONDS


def feed_inputs(
    sections: DataSections,
    inputs: Iterable[Path | Texts],
    preprocessing: Preprocessing,
    labelled: bool | None,
    batcher: InferenceBatch,
) -> None:
    """The tables of a model with a `time_step` are passed together, since one may continue another."""
    if preprocessing.source.get("time_step"):
        from nntrainer_cli.data.sections.table import CsvSection
        from nntrainer_cli.data.sections.table_streams import stream_files

        inputs = list(inputs)
        paths = [each for each in inputs if isinstance(each, Path)]
        if len(paths) == len(inputs) > 1:
            first, *others = (sections.create_section_for(path, preprocessing) for path in paths)
            if isinstance(first, CsvSection) and all(isinstance(each, CsvSection) for each in others):
                stream_files(first, paths, batcher)
                return
    for given in inputs:
        if isinstance(given, Path):
            sections.create_section_for(given, preprocessing).fill_batch(batcher, labelled)
        else:
            sections.feed_texts(given, preprocessing, batcher)


def infer(
    run: Run,
    inputs: Iterable[Path | Texts],
    preprocessing: Preprocessing,
    labelled: bool | None,
    decoder: Decoder,
    receive: Callable[[Predictions], None],
    streams: bool = False,
    stream_options: AudioStreamOptions | None = None,
    skipped: Callable[[InputError], None] | None = None,
    piped_table: bool = False,
) -> None:
    """Run every sample of the inputs, which are paths or lists of texts. A batch is valid while `receive` has it.

    `labelled` says whether raw files also hold labels.
    With `skipped`, a table's bad rows are reported to it and passed over.
    If it `streams`, the samples before a bad one are answered before the error is raised.
    """
    sections = sections_within(run.plan)
    runner, buffer = BatchRunner(run, decoder), OutputBuffer(decoder, receive)

    def run_batch(sources: LocationColumns) -> None:
        for part, outputs in runner.compute_outputs(len(sources)):
            locations = sources if len(outputs[0]) == len(sources) else sources[part]
            if (bad := find_nan_sample(outputs)) is not None:
                if streams and bad:
                    buffer.add(locations[:bad], [output[:bad] for output in outputs])
                buffer.flush()
                raise RunError(NAN_CAUSE, location=str(locations[bad]))
            buffer.add(locations, outputs)

    batcher = InferenceBatch(runner.inputs, run_batch, buffer.flush)
    batcher.stream_options, batcher.skipped = stream_options or AudioStreamOptions(), skipped
    batcher.piped_table = piped_table
    try:
        feed_inputs(sections, inputs, preprocessing, labelled, batcher)
    except InputError:
        if streams:
            batcher.flush()
        buffer.flush()
        raise
    batcher.flush()
