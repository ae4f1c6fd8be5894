"""`Model.generate`: its arguments, and a plan whose KV cache holds its prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

from nntrainer_cli.api import arguments
from nntrainer_cli.api.arguments import MAX_COUNT, check_optional
from nntrainer_cli.config.limits import MAX_INTEGER
from nntrainer_cli.errors import InputError
from nntrainer_cli.jobs.generate import GenerationSettings, RequestFactory, encode_prompt
from nntrainer_cli.jobs.generation.generator import Generator
from nntrainer_cli.jobs.generation.planning import (
    CacheSize,
    SlotRange,
    fit_generation,
    get_context_limit,
    get_known_context_range,
    get_known_slot_range,
)
from nntrainer_cli.jobs.generation.request import DEFAULT_MAX_TOKENS, Request
from nntrainer_cli.jobs.generation.tools import parse_tools
from nntrainer_cli.memory.budget_check import check_budget
from nntrainer_cli.memory.plan import make_plan
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.training.batching.generation import add_generation, has_constraints


class GenerationOptions(TypedDict, total=False):
    raw: bool
    max_tokens: int
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    tools: Sequence[Mapping[str, Any]] | None
    json_schema: Mapping[str, Any] | None
    context_length: int | None


def _parse_settings(
    default_seed: int,
    *,
    raw: Any = False,
    max_tokens: Any = DEFAULT_MAX_TOKENS,
    seed: Any = None,
    stop: Any = None,
    tools: Any = None,
    json_schema: Any = None,
    **sampling: Any,
) -> GenerationSettings:
    if unknown_names := sampling.keys() - {"temperature", "top_k", "top_p", "repetition_penalty"}:
        raise TypeError(f"generate() got an unexpected keyword argument '{min(unknown_names)}'")
    if not isinstance(stop, str | list | tuple | None):
        raise InputError("stop must be a string or a list of strings")
    if not isinstance(json_schema, Mapping | None):
        raise InputError("json_schema must be a dict, such as the model_json_schema() of a Pydantic model")
    return GenerationSettings(
        arguments.flag("raw", raw),
        arguments.whole("max_tokens", max_tokens, 1, MAX_INTEGER),
        sampling,
        default_seed if seed is None else arguments.whole("the seed", seed, 0, MAX_COUNT),
        [stop] if isinstance(stop, str) else stop or (),
        parse_tools(tools) if tools else (),
        json_schema=json_schema,
    )


def _grow_cache(
    run: Run, requests: Sequence[Request], limit: int, is_explicit: bool, slots: SlotRange
) -> None:
    """Move `run` to a plan with a larger cache, if `requests` can use one and it fits."""
    model, old, target = run.plan.model, run.plan.workload, run.plan.engine.target
    prompt_length = max(len(request.prompt.token_ids) for request in requests)
    contexts = get_known_context_range(model, limit, prompt_length, requests[0].max_tokens)
    is_constrained = has_constraints(old) or bool(requests[0].constraint)
    length = limit if is_explicit else contexts.maximum
    is_sufficient = length <= old.cache_length and is_constrained == has_constraints(old)
    if is_sufficient and slots.maximum <= old.slot_count:
        return
    # Powers of two, so that a growing conversation is planned only a few times.
    maximum = max(min(1 << (length - 1).bit_length(), limit), old.cache_length)
    contexts = contexts._replace(preferred=length, maximum=maximum)
    held_bytes = run.get_persistent_bytes()  # The old weights stay until they are copied.

    def create_workload(size: CacheSize) -> Workload:
        return add_generation(old, model, *size, is_constrained).needing(
            MemoryOverhead("generation", held_bytes)
        )

    plan = fit_generation(
        create_workload,
        lambda workload, options: make_plan(model, workload, target, options),
        run.plan.memory_options,
        contexts,
        slots._replace(maximum=max(slots.maximum, old.slot_count)),
    )
    is_usable = prompt_length < old.cache_length and is_constrained == has_constraints(old)
    is_shorter = plan.workload.cache_length < min(length, old.cache_length)
    if is_usable and slots.minimum <= old.slot_count and (is_shorter or not plan.fits):
        return
    check_budget(plan)
    run.move_to(plan)


def prepare_generation(
    run: Run,
    factory: RequestFactory,
    prompts: Sequence[Any],
    batch_size: int | None,
    options: Mapping[str, Any],
) -> tuple[Generator, list[Request]]:
    """Return a generator for `batch_size` of `prompts` at a time, and their requests."""
    options, tokenizer = dict(options), factory.tokenizer
    context_length = options.pop("context_length", None)
    context_length = check_optional(arguments.whole, "context_length", context_length, 2, MAX_INTEGER)
    settings = _parse_settings(run.seed, **options)
    limit = get_context_limit(run.plan.model, tokenizer, context_length)
    base = factory.create_request(settings)
    requests = [replace(base, prompt=encode_prompt(tokenizer, each, limit, settings)) for each in prompts]
    if requests:
        _grow_cache(
            run, requests, limit, bool(context_length), get_known_slot_range(batch_size, len(requests))
        )
    return Generator(run, tokenizer, limit), requests
