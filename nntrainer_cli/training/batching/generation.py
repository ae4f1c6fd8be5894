"""The schedules of generation: a prompt runs in chunks, and each new token in one row, with a KV cache."""

import math
from dataclasses import replace

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data.dataset import TextSettings
from nntrainer_cli.data.text_samples import Sampler
from nntrainer_cli.data.tokenizer_memory import estimate_tokenizer_bytes
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.system import overheads
from nntrainer_cli.system.memory_estimate import MemoryOverhead

#: The most tokens of a prompt that are run at once, and the number used if its length is not known in advance.
_MAX_CHUNK_TOKENS, _DEFAULT_CHUNK_TOKENS = 256, 48
#: Int8 matmuls decode their weights again after so many rows, so a longer chunk would only take more memory.
_MAX_INT8_CHUNK_TOKENS = 128
#: The rows of the largest schedule, if there are several slots.
_BATCHED_ROW_COUNT = 128
#: Results are returned in order, so a slow request holds up those behind it: at most so many for each slot.
PENDING_REQUESTS_PER_SLOT = 8
#: A token's id as a Python integer in a list, and its text.
_BYTES_PER_REQUEST_TOKEN = 64
_CONSTRAINT_CAUSE = "constrained decoding"
_OWN_CAUSES = ("tokenizer", "generation", _CONSTRAINT_CAUSE)


def get_text_settings(model: CompiledModel) -> TextSettings:
    return model.require_text_settings(
        "is no language model, which would end in a next_token layer; use infer"
    )


def has_constraints(workload: Workload) -> bool:
    return any(overhead.cause == _CONSTRAINT_CAUSE for overhead in workload.memory_overheads)


def add_generation(
    workload: Workload,
    model: CompiledModel,
    context_length: int = 0,
    slot_count: int = 1,
    is_constrained: bool = False,
) -> Workload:
    """Return `workload`, extended so that the model can also generate. This replaces an earlier such extension."""
    alone = create_generation_workload(model, context_length, slot_count, is_constrained=is_constrained)
    if workload.modes == alone.modes:
        return replace(alone, batch_size=workload.batch_size)
    other_overheads = [each for each in workload.memory_overheads if each.cause not in _OWN_CAUSES]
    return replace(
        workload,
        unlike=(*(key for key in workload.unlike if key[0] != "generate"), *alone.planned()),
        cache_length=alone.cache_length,
        slot_count=slot_count,
        keeps_snapshots=True,
        memory_overheads=(*other_overheads, *alone.memory_overheads),
    )


def _select_capacities(
    context_length: int, slot_count: int, prompt_length: int, max_chunk_size: int
) -> list[int]:
    """Return the row counts of the schedules in descending order. The first takes the chunks of prompts."""
    if slot_count > 1:  # The next token of every slot, and a chunk of the prompts.
        row_count = max(2 * slot_count, _BATCHED_ROW_COUNT)
        return [row_count, *(1 << shift for shift in reversed(range((row_count - 1).bit_length())))]
    chunk_size = min(_DEFAULT_CHUNK_TOKENS, context_length)
    if prompt_length:
        chunk_size = math.ceil(prompt_length / math.ceil(prompt_length / max_chunk_size))
    return sorted({chunk_size, 1}, reverse=True)


def create_generation_workload(
    model: CompiledModel,
    context_length: int = 0,
    slot_count: int = 1,
    prompt_length: int = 0,
    loads_first: bool = False,
    is_constrained: bool = False,
) -> Workload:
    """Plan `slot_count` sequences of `context_length` tokens, which is `max_length` by default.

    `prompt_length` is that of the longest prompt, if it is known. With `loads_first`, the tokenizer is loaded before
    the arena is allocated. With `is_constrained`, every slot may follow a JSON schema.
    """
    text = get_text_settings(model)
    context_length = context_length or text.max_length
    max_chunk_size = _MAX_INT8_CHUNK_TOKENS if model.graph.has_dynamic_int8 else _MAX_CHUNK_TOKENS
    rows, *smaller_sizes = _select_capacities(context_length, slot_count, prompt_length, max_chunk_size)
    max_characters = Sampler.max_characters(prompt_length or context_length)
    encoding_bytes = overheads.BYTES_PER_PROMPT_CHARACTER * max_characters
    vocabulary_bytes, loading_bytes = estimate_tokenizer_bytes(text.tokenizer)
    pending_count = 1 + PENDING_REQUESTS_PER_SLOT * slot_count * (slot_count > 1)
    memory_overheads: tuple[MemoryOverhead, ...] = (
        MemoryOverhead("tokenizer", loading_bytes, before_arena=loads_first),
        MemoryOverhead("tokenizer", overheads.TOKENIZER_IMPORT_BYTES + vocabulary_bytes + encoding_bytes),
        MemoryOverhead(
            "generation", overheads.SAMPLING_BYTES + overheads.SAMPLING_BYTES_PER_TOKEN * text.vocabulary
        ),
        MemoryOverhead("generation", _BYTES_PER_REQUEST_TOKEN * pending_count * context_length),
    )
    if is_constrained:
        size_bytes = overheads.GRAMMAR_LIBRARY_BYTES + overheads.GRAMMAR_BYTES_PER_TOKEN * text.vocabulary
        memory_overheads += (
            MemoryOverhead(_CONSTRAINT_CAUSE, size_bytes + overheads.MATCHER_BYTES * slot_count),
        )
    return Workload(
        ("generate",),
        1,
        1,
        tokens=rows,
        cache_length=context_length,
        slot_count=slot_count,
        keeps_snapshots=not prompt_length,
        unlike=tuple(("generate", size) for size in smaller_sizes),
        memory_overheads=memory_overheads,
    )
