"""`eval --exact-match`: generates the last answer of each sample greedily, and compares it with the sample's."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data.progress import report_progress
from nntrainer_cli.data.text_set import TextSet
from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.engines.target import Target
from nntrainer_cli.errors import InputError
from nntrainer_cli.jobs.generate import open_tokenizer
from nntrainer_cli.jobs.generation.generator import Generator
from nntrainer_cli.jobs.generation.planning import ContextRange, fit_generation, get_slot_range
from nntrainer_cli.jobs.generation.request import Prompt, Request
from nntrainer_cli.memory.plan import MemoryOptions, Plan, make_plan
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.tasks.metrics.exact_match import ExactMatch
from nntrainer_cli.training.batching.generation import add_generation
from nntrainer_cli.training.data_loader import Samples

_MODEL_ERROR = "exact match scores generated answers, so it needs a language model"


def plan_exact_match(
    model: CompiledModel, workload: Workload, target: Target, memory_options: MemoryOptions
) -> Plan:
    """Return a plan for the evaluation `workload`, which also generates as many answers at a time as fit."""
    length = model.require_text_settings(_MODEL_ERROR).max_length
    return fit_generation(
        lambda size: add_generation(workload, model, *size),
        lambda extended, options: make_plan(model, extended, target, options),
        memory_options,
        ContextRange(length, length, length),
        get_slot_range(None),
    )


def _create_requests(data: TextSet, tokenizer: Tokenizer) -> Iterator[tuple[Request, str]]:
    """Yield the request for each sample's last run of supervised tokens, and the text of that run."""
    for stored in data.read_sequences():
        stop = max(np.flatnonzero(stored >= 0).tolist(), default=len(stored) - 1) + 1
        start = int(np.flatnonzero(stored[: stop - 1] < 0)[-1]) + 1
        token_ids = np.maximum(stored, ~stored).tolist()
        answer_ids = [each for each in token_ids[start:stop] if each not in tokenizer.stop_tokens]
        # The same text may take more tokens than the tokenizer gives it.
        yield Request(Prompt(token_ids[:start]), 2 * (stop - start) + 8), tokenizer.decode(answer_ids).strip()


def score_exact_match(run: Run, data: Samples) -> ExactMatch:
    """An answer matches if it ends with a stop token, and differs at most in the whitespace around it."""
    run.plan.model.require_text_settings(_MODEL_ERROR)
    assert isinstance(data, TextSet)
    if all(stored[1:].min() >= 0 for stored in data.read_sequences()):
        raise InputError("exact match needs prompts with answers, but the data is plain text")
    tokenizer = open_tokenizer(run.plan.model, run.preprocessing)
    generator, requests = Generator(run, tokenizer), _create_requests(data, tokenizer)
    # By request: the expected text, and the text so far.
    texts: dict[Request, tuple[str, str]] = {}
    match_count = finished_count = 0
    while finished_count < data.samples:
        for request, expected in islice(requests, generator.slot_count - len(texts)):
            generator.submit(request)
            texts[request] = expected, ""
        for update in generator.step():
            expected, text = texts[update.request]
            texts[update.request] = expected, (text := text + update.text)
            if update.result or not expected.startswith(text.strip()):
                generator.cancel(update.request)
                del texts[update.request]
                has_stopped = update.result is not None and update.result.stopped_by == "stop_token"
                match_count += has_stopped and text.strip() == expected
                finished_count += 1
                report_progress("generating", "samples", finished_count, data.samples)
    return ExactMatch(match_count)
