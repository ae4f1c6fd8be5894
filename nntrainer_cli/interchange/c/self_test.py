"""What this machine computes for the made-up samples of library/self_test.c."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from nntrainer_cli.engines.choice import this_machine
from nntrainer_cli.errors import InputError
from nntrainer_cli.interchange.c.arena import FEWEST_TOKENS, workload_of
from nntrainer_cli.interchange.c.input_buffers import InputBuffer
from nntrainer_cli.memory.plan import MemoryOptions, Plan, make_plan
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.runtime.program import Program
from nntrainer_cli.runtime.run import Run, Start
from nntrainer_cli.training.batching.capacity import fit_to_tokens
from nntrainer_cli.training.batching.fixed import FixedBatcher
from nntrainer_cli.training.trainer import NotFiniteError, Trainer

_SAMPLES, _VALUES_OF_OUTPUT = 8, 16


@dataclass
class Expectation:
    #: An output's number, a position in it, and the value there.
    outputs: list[tuple[int, int, float]] = field(default_factory=list)
    #: 0 if training is not tested: on such samples, this model has no finite loss.
    samples: int = 0
    losses: tuple[float, float] = 0.0, 0.0


def _made_up(input_buffer: InputBuffer, sample: int, count: int) -> Array:
    counters = np.arange(count, dtype=np.uint32) + np.uint32(sample * 40503 + input_buffer.first + 1)
    bits = counters * np.uint32(2654435761)
    bits = (bits ^ bits >> 15) * np.uint32(2246822519) >> 8
    values: Array = bits % input_buffer.index_limit if input_buffer.index_limit else bits * 2.0**-24
    if input_buffer.codes:
        values = input_buffer.codes.quantization.dequantize((bits >> 16).astype(np.int32) - 128)
    values[[position for position, _ in input_buffer.indices]] = 0
    return values


@dataclass
class _DataLoader:
    input_buffers: Sequence[InputBuffer]
    has_positions: bool

    def fill(self, program: Program, start: int, following: int | None = None) -> bool:
        arrays = [*program.inputs, *program.labels]
        if self.has_positions:
            positions = arrays.pop(1)
            positions[...] = np.arange(len(positions))
            arrays = [array.reshape(1, -1) for array in arrays]
        for input_buffer, array in zip(self.input_buffers, arrays, strict=False):
            for row, values in enumerate(array):
                values[...] = _made_up(input_buffer, start + row, values.size).reshape(values.shape)
        return True


def get_tolerance(plan: Plan) -> float:
    """Return the error that the self-test accepts, relative to the largest value. It is less than one int8 code."""
    options = plan.compile_options
    if options.model.settings.uses_quantization and any(
        map(_rounds_computed_floats, plan.schedules.values())
    ):
        return 0.1  # Another machine's last digit can give another code, whose effect later layers amplify.
    return 0.02 if options.half_activations or options.bf16 else 0.001


def _rounds_computed_floats(schedule: Schedule) -> bool:
    from nntrainer_cli.ops.int8 import FakeQuantize, Quantize

    producers = schedule.producers()
    return any(
        isinstance(call.kernel, Quantize | FakeQuantize) and call.inputs[0].buffer in producers
        for call in schedule.calls
    )


def expectation(
    plan: Plan,
    start: Start,
    seed: int,
    prediction_buffers: Sequence[InputBuffer],
    training_buffers: Sequence[InputBuffer],
) -> Expectation:
    """It plans anew for the few samples of the test, so it needs less memory than the exported `plan`."""
    model, exported, expected = plan.model, plan.workload, Expectation()
    token_count = exported.tokens and min(FEWEST_TOKENS, model.settings.max_length)
    samples = 1 if token_count else min(model.settings.batch_size, _SAMPLES)
    rows = token_count or samples
    workload = replace(
        workload_of(model, exported.trains, exported.inference_layers, samples), tokens=token_count
    )
    run = Run(make_plan(model, workload, this_machine("native"), MemoryOptions()), seed)
    loader = _DataLoader(training_buffers, has_positions=token_count > 0)
    run.start_from(replace(start, progress=replace(start.progress)))
    if ("infer", 1) in run.plan.schedules:
        program = run.program("infer", 1)
        _DataLoader(prediction_buffers, has_positions=False).fill(program, 0)
        try:
            fit_to_tokens(run, program).run()
        except InputError:  # The model computes indices, and these samples give invalid ones.
            return expected
        for index, output in enumerate(program.results.values()):
            positions = range(0, output.size, -(-output.size // _VALUES_OF_OUTPUT))
            values = ((at, float(output.flat[at])) for at in positions)
            expected.outputs += [(index, at, value) for at, value in values if math.isfinite(value)]
    if exported.trains:
        batcher = FixedBatcher(run)  # The loader fills every row, also where rows are tokens.
        run.expect([] if token_count else batcher.get_update_keys(rows))
        trainer, losses = Trainer(batcher), []
        with suppress(NotFiniteError):
            for _ in range(2):
                losses.append(trainer.update(loader, 0, rows).loss / rows)
                run.progress.count_update()
            expected.samples, expected.losses = samples, (losses[0], losses[1])
    return expected
