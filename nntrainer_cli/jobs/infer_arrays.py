"""Running a model on a Python caller's arrays. A small model takes microseconds, so every line here counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.training.arrays import Arrays, checked_inputs
from nntrainer_cli.training.batching import select_batcher
from nntrainer_cli.training.batching.capacity import fit_to_tokens
from nntrainer_cli.training.batching.fixed import FixedBatcher
from nntrainer_cli.training.numbers import SAFE_SQUARES

_FLOAT32 = np.dtype(np.float32)


def _run_batch(run: Run, arrays: Sequence[Array]) -> list[Array]:
    program = run.program("infer", len(arrays[0]))
    for index, input_buffer in enumerate(program.inputs):
        input_buffer[...] = arrays[index].reshape(input_buffer.shape)
    fit_to_tokens(run, program).run()
    return [array.copy() for array in program.results.values()]


def infer_arrays(run: Run, given: Arrays) -> list[Array]:
    """The model's outputs for any number of samples, which are run a batch at a time."""
    select_batcher(run.plan.model).check_input("arrays")
    arrays = checked_inputs(run.plan.model.signature, given)
    samples, rows = len(arrays[0]), run.plan.workload.rows
    if not run.bound_program(("infer", samples)):
        run.expect(FixedBatcher(run).get_pass_keys("infer", samples))
    if samples <= rows:
        return _run_batch(run, arrays)
    parts = [_run_batch(run, [x[start : start + rows] for x in arrays]) for start in range(0, samples, rows)]
    return [np.concatenate(outputs) for outputs in zip(*parts, strict=True)]


def has_fast_path(run: Run) -> bool:
    """Whether the model takes one array of plain numbers and gives one, with no swap file to look after."""
    plan, signature = run.plan, run.plan.model.signature
    has_indices = signature.indices or signature.index_parts
    if has_indices or plan.workload.token_capacity_count or plan.memory_options.swap:
        return False
    schedule = plan.schedules["infer", plan.workload.rows]
    return [input_buffer.dtype for input_buffer in schedule.input_buffers] == [_FLOAT32] and len(
        schedule.results
    ) == 1


def infer_on_fast_path(run: Run, given: Any) -> Array | None:
    """The output of a repeated call, without the full checks, which last as long as a small model does. Else None.

    Such a call passes one float32 array, as many samples as an earlier one, and values that are plainly finite.
    """
    if type(given) is not np.ndarray or given.dtype is not _FLOAT32 or given.ndim < 2:
        return None
    program = run.bound_program(("infer", len(given)))
    if program is None:
        return None
    input_buffer = program.inputs[0]
    if given.shape != input_buffer.shape and (given.ndim != 2 or given.size != input_buffer.size):
        return None
    if not run.plan.engine.copy_finite(input_buffer, given):
        input_buffer[...] = given.reshape(input_buffer.shape)
        if not float(np.vdot(input_buffer, input_buffer)) < SAFE_SQUARES:
            return None
    program.run()
    return program.results["output0"].copy()
