"""Padded texts run in the program of the smallest token capacity, from one bounded cache."""

import numpy as np
import pytest

from nntrainer_cli.memory.tensor_pool import UnlikeError
from nntrainer_cli.ops.text_layout import LayOut
from nntrainer_cli.training.batching.capacity import fit_to_tokens
from tests.support import run_of

ENCODER = """
[Model]
batch_size = 4
max_length = 256
[tokens]
type = text_input
[embed]
type = token_embedding
vocabulary = 8
unit = 4
[pool]
type = token_pooling
"""


def fit_texts(run, lengths):
    program = run.program("infer", len(lengths))
    texts = program.inputs[0].reshape(len(lengths), -1)
    texts[...] = np.where(np.arange(256) < np.array(lengths)[:, None], 1 + np.arange(256) % 7, 0)
    return fit_to_tokens(run, program)


def count_token_rows(program):
    calls = program.placement.schedule.calls
    return next(call.outputs[0].size for call in calls if isinstance(call.kernel, LayOut))


@pytest.mark.parametrize(
    ("lengths", "expected_rows"),
    [([1, 1, 1, 13], 16), ([1, 1, 1, 14], 32), ([100, 20, 8, 1], 160), ([20, 20, 20], 66), ([250] * 4, 1024)],
)
def test_the_smallest_capacity_gives_the_outputs_of_the_full_length(lengths, expected_rows):
    run = run_of(ENCODER, ["infer"], checked=True)
    program = fit_texts(run, lengths)
    assert count_token_rows(program) == expected_rows
    program.run()
    outputs = program.results["output0"].copy()
    fit_texts(run, lengths)
    (full := run.program("infer", len(lengths))).run()
    np.testing.assert_array_equal(outputs, full.results["output0"])


def test_only_the_most_recently_used_programs_stay_bound():
    run = run_of(ENCODER, ["infer"])
    limit = run.plan.workload.smaller_sizes(("infer", 4))
    lengths = [[length] * 4 for length in range(4, 4 * (limit + 2), 4)]
    programs = [fit_texts(run, each) for each in lengths]
    assert len(set(programs)) == limit + 1
    assert [fit_texts(run, each) for each in lengths[1:]] == programs[1:]
    assert fit_texts(run, lengths[0]) is not programs[0]


def test_a_capacity_with_other_calls_falls_back_to_the_full_length(monkeypatch):
    def reject_placement(*arguments):
        raise UnlikeError

    monkeypatch.setattr("nntrainer_cli.memory.smaller_batch.place_inside", reject_placement)
    run = run_of(ENCODER, ["infer"])
    assert fit_texts(run, [3] * 4) is run.program("infer", 4)
