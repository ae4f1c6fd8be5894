"""The frozen body of an int8 model that trains. It runs apart, on one sample at a time, and gives an embedding.

Updates start from the embeddings, so the batch size does not multiply the body's activations, and firmware can keep
a sample for later epochs in a few bytes. library/body.c is the other half.
"""

from collections.abc import Sequence
from dataclasses import replace

from nntrainer_cli.compiler.forward import trace_forward
from nntrainer_cli.compiler.options import CompileOptions, Mode
from nntrainer_cli.errors import InputError
from nntrainer_cli.interchange.c import text
from nntrainer_cli.memory.layout import Key
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.ops.schedule import Schedule

BODY_MODE: Mode = "eval features"
BODY_KEY: Key = BODY_MODE, 1


def split_body(options: CompileOptions, workload: Workload) -> tuple[CompileOptions, Workload]:
    """Return both with a schedule for the body, if the model has one whose output depends on its input alone."""
    if not (options.int8 and workload.trains) or workload.tokens:
        return options, workload
    from nntrainer_cli.compiler.frozen_front import frozen_front

    try:
        body = frozen_front(options.graph, trace_forward(options, "train", 2), {})
    except InputError:  # The first layer has adapters, or plain updates augment the input.
        return options, workload
    return replace(options, frozen_front=body), replace(workload, unlike=(*workload.unlike, BODY_KEY))


def list_embedding_parts(body: Schedule | None) -> list[int]:
    """Return the bytes of each tensor that `body` passes on. An embedding holds them one after another."""
    return [tensor.buffer.size_bytes for tensor in body.results.values()] if body else []


def format_embedding_buffers(part_sizes: Sequence[int], offsets: Sequence[object]) -> list[str]:
    """Return an `InputBuffer` of library/plan.h for each part, which a schedule reads at its entry of `offsets`."""
    return [
        text.braces(
            [f".first = {sum(part_sizes[:index])}, .size = {size}, .offset = {offset}, .is_embedded = true"]
        )
        for index, (size, offset) in enumerate(zip(part_sizes, offsets, strict=True))
    ]
