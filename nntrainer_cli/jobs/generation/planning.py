"""Chooses the context length and the number of slots, within the model's positions and the memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.errors import InputError
from nntrainer_cli.layers.tokens import PositionEmbedding
from nntrainer_cli.memory.plan import MemoryOptions, Plan
from nntrainer_cli.memory.process import available_bytes
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.training.batching.generation import get_text_settings

#: For a conversation or a server, whose prompts are not known in advance: the default context length, and the length
#: below which it is lowered only after the number of slots.
_DEFAULT_CONTEXT_LENGTH, _PREFERRED_CONTEXT_LENGTH = 4096, 1024
#: With fewer slots than this, a step gains less from batching than it loses by reading weights from their file.
_PREFERRED_SLOT_COUNT = 4
_DEFAULT_SLOT_COUNT = 16


class CacheSize(NamedTuple):
    context_length: int
    slot_count: int


class ContextRange(NamedTuple):
    """The context lengths that a job can use. Below `preferred`, it would rather give up slots."""

    minimum: int
    preferred: int
    maximum: int


class SlotRange(NamedTuple):
    minimum: int
    maximum: int


def get_slot_range(batch_size: int | None, max_default: int = _DEFAULT_SLOT_COUNT) -> SlotRange:
    """An explicit `batch_size` is never lowered, since the last bits of float32 logits depend on it."""
    return SlotRange(batch_size, batch_size) if batch_size else SlotRange(1, max_default)


def get_known_slot_range(batch_size: int | None, prompt_count: int) -> SlotRange:
    return SlotRange(*(min(count, prompt_count) for count in get_slot_range(batch_size)))


def _find_position_count(model: CompiledModel, tokenizer: Tokenizer) -> int | None:
    layers = (node.layer for node in model.graph.nodes)
    if counts := [layer.max_timestep for layer in layers if isinstance(layer, PositionEmbedding)]:
        return min(counts)
    config = tokenizer.optional("config.json")
    config = text_config if isinstance(text_config := config.get("text_config"), dict) else config
    count = config.get("max_position_embeddings")
    return count if type(count) is int else None


def get_context_limit(model: CompiledModel, tokenizer: Tokenizer, context_length: int | None) -> int:
    """Return `context_length` after checking it or, by default, the number of positions that the model has."""
    position_count = _find_position_count(model, tokenizer)
    limit = max(position_count or 0, get_text_settings(model).max_length)
    if context_length and position_count and context_length > limit:
        raise InputError(f"the context length is {context_length}, but the model has only {limit} positions")
    return context_length or limit


def get_open_context_range(model: CompiledModel, limit: int, is_explicit: bool) -> ContextRange:
    """For prompts that are not known in advance. An explicit `limit` is never lowered."""
    if is_explicit:
        return ContextRange(limit, limit, limit)
    minimum = get_text_settings(model).max_length
    preferred, maximum = (
        max(min(length, limit), minimum) for length in (_PREFERRED_CONTEXT_LENGTH, _DEFAULT_CONTEXT_LENGTH)
    )
    return ContextRange(minimum, preferred, maximum)


def get_known_context_range(
    model: CompiledModel, limit: int, prompt_length: int, max_tokens: int
) -> ContextRange:
    """For prompts of up to `prompt_length` tokens. A budget may cut a completion only beyond `max_length`."""
    maximum, max_length = min(prompt_length + max_tokens, limit), get_text_settings(model).max_length
    minimum = max_length if prompt_length < max_length else prompt_length + max_length
    return ContextRange(min(minimum, maximum), maximum, maximum)


def _iterate_sizes(contexts: ContextRange, slots: SlotRange) -> Iterator[CacheSize]:
    """Yield ever smaller sizes, down to the minimum of both ranges."""
    yield (size := CacheSize(contexts.maximum, slots.maximum))
    for min_length, min_count in (
        (contexts.maximum, max(_PREFERRED_SLOT_COUNT, slots.minimum)),
        (contexts.preferred, slots.minimum),
        (contexts.minimum, slots.minimum),
    ):
        while size.context_length > min_length:
            yield (size := size._replace(context_length=max(size.context_length // 2, min_length)))
        while size.slot_count > min_count:
            yield (size := size._replace(slot_count=max(size.slot_count // 2, min_count)))


def _estimate_variable_bytes(plan: Plan, workload: Workload) -> int:
    """Return the memory that depends on the cache size of `workload`, from a `plan` for another size."""
    parameters, slot_bytes = plan.compile_options.parameters, 0
    for name in parameters.caches:
        size_bytes = parameters.tensors[name].buffer.size_bytes // parameters.slot_count
        if name not in parameters.recurrent_states:
            size_bytes = size_bytes * workload.cache_length // plan.workload.cache_length
        slot_bytes += size_bytes
    overhead_bytes = sum(each.size_bytes for each in workload.memory_overheads if not each.before_arena)
    return workload.slot_count * slot_bytes + overhead_bytes


def fit_generation(
    create_workload: Callable[[CacheSize], Workload],
    plan_workload: Callable[[Workload, MemoryOptions], Plan],
    memory_options: MemoryOptions,
    contexts: ContextRange,
    slots: SlotRange,
) -> Plan:
    """Return the plan with the largest cache that suits the budget or, without one, the machine.

    If even the smallest cache does not fit the budget, so does the plan not.
    """
    sizes = list(_iterate_sizes(contexts, slots))
    if len(sizes) == 1:
        return plan_workload(create_workload(sizes[0]), memory_options)
    largest = plan_workload(create_workload(sizes[0]), MemoryOptions(planner=memory_options.planner))
    peak_bytes, device = largest.layout.predicted_peak_rss_bytes, largest.engine.target.device
    machine_bytes = device.memory_bytes if device else available_bytes() or peak_bytes
    limit_bytes = min(memory_options.budget_bytes or machine_bytes, machine_bytes)
    if peak_bytes <= limit_bytes and not memory_options.swap:
        return replace(largest, memory_options=memory_options)

    base_bytes = peak_bytes - _estimate_variable_bytes(largest, largest.workload)
    peaks = {size: base_bytes + _estimate_variable_bytes(largest, create_workload(size)) for size in sizes}
    parameters = largest.compile_options.parameters
    streamable_bytes = sum(parameters.tensors[name].buffer.size_bytes for name in largest.streamable)
    if memory_options.budget_bytes is None:
        streamable_bytes = 0
    del largest, parameters

    def plan_first(candidates: list[CacheSize]) -> Plan:
        for size in candidates:
            if (plan := plan_workload(create_workload(size), memory_options)).fits:
                return plan
            del plan
        return plan_workload(create_workload(sizes[-1]), memory_options)

    fitting_sizes = [size for size in sizes if peaks[size] - streamable_bytes <= limit_bytes]
    resident_sizes = [
        size
        for size in fitting_sizes
        if peaks[size] <= limit_bytes
        and (size.context_length >= contexts.preferred or contexts.preferred < contexts.maximum)
        and size.slot_count >= min(slots.maximum, _PREFERRED_SLOT_COUNT)
    ]
    streaming_sizes = [size for size in fitting_sizes[:-1] if size.context_length <= contexts.preferred]
    return plan_first(list(dict.fromkeys(resident_sizes + streaming_sizes)))
