"""Variable-length batches run in the program of the smallest token capacity that holds their tokens.

The capacity follows from the data alone, never from the budget or from what is bound, so neither changes a result.
"""

from bisect import bisect_left
from collections.abc import Sequence

from nntrainer_cli.runtime.program import Program
from nntrainer_cli.runtime.run import Run

#: For lengths that are not known in advance: multiples of 16 up to 128, and then four in each doubling.
DEFAULT_CAPACITIES = (*range(16, 64, 16), *(step << shift for shift in range(4, 32) for step in range(4, 8)))


def select_capacity(capacities: Sequence[int], token_count: int) -> int:
    """Return the smallest of the ascending `capacities` that is at least `token_count`."""
    return capacities[bisect_left(capacities, token_count)]


def fit_to_tokens(run: Run, program: Program) -> Program:
    """Return the program to run on the padded texts in the input buffers of `program`; itself if there are none.

    The two have their input buffers and their results at the same addresses.
    """
    graph = run.plan.model.graph
    if not (stream := graph.text_stream):
        return program
    from nntrainer_cli.ops.text_layout import LayOut, text_length

    # A schedule that starts from cached features reads no text.
    if not any(isinstance(call.kernel, LayOut) for call in program.schedule.calls):
        return program
    samples = program.inputs[graph.inputs.index(stream.entry)]
    texts = samples.reshape(-1, samples.shape[3])
    capacity = select_capacity(DEFAULT_CAPACITIES, sum(text_length(text, stream.padding) for text in texts))
    tokens_per_row = -(-capacity // len(texts))
    return (
        run.program(program.mode, len(samples), tokens_per_row)
        if tokens_per_row < texts.shape[1]
        else program
    )
