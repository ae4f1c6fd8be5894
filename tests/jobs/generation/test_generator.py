"""Continuous batching, and the reuse of cached prefixes."""

from dataclasses import replace

import pytest

from nntrainer_cli.compiler.model import compile_model
from nntrainer_cli.config.model_file import read_model_file
from nntrainer_cli.jobs.generate import open_tokenizer
from nntrainer_cli.jobs.generation.generator import Generator
from nntrainer_cli.jobs.generation.request import Prompt, Request
from nntrainer_cli.jobs.options import Options
from nntrainer_cli.jobs.persistence.weights import trained_weights
from nntrainer_cli.jobs.sampling import Sampling
from nntrainer_cli.memory.plan import MemoryOptions, make_plan
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.training.batching.generation import create_generation_workload
from tests.interchange.huggingface.decoders.support import imported

PREFIX = list(range(100, 160))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return imported(tmp_path_factory.mktemp("model"), "qwen3 with windows")


@pytest.fixture(scope="module", params=["lfm2", "qwen3_5"])
def hybrid_model(request, tmp_path_factory):
    return imported(tmp_path_factory.mktemp("model"), request.param)


def create_generator(model, slot_count, swap=None, engine=None, context_length=100):
    options = Options(engine, threads=1)
    compiled = compile_model(read_model_file(model))
    workload = create_generation_workload(compiled, context_length, slot_count)
    plan = make_plan(compiled, workload, options.target(compiled), MemoryOptions(swap=swap))
    run = Run(plan.smallest() if swap else plan, checked=True)
    run.start_from(trained_weights(compiled, None))
    return Generator(run, open_tokenizer(compiled, None))


def create_requests():
    prompts = [[*PREFIX, 7], [*PREFIX, 8, 9], [5], [*PREFIX[:20], 3], list(range(300, 390)), [*PREFIX, 7]]
    return [
        Request(Prompt(token_ids), 4 + 3 * index, Sampling(temperature=index % 2), seed=index)
        for index, token_ids in enumerate(prompts)
    ]


def generate_without_cache(generator, request):
    generator.invalidate_cache()
    return generator.generate(request).tokens


@pytest.mark.parametrize("swaps", [False, True])
def test_batched_requests_get_the_tokens_of_single_ones(model, tmp_path, swaps, engine):
    single = create_generator(model, 1)
    expected = [generate_without_cache(single, request) for request in create_requests()]
    results = list(
        create_generator(model, 3, tmp_path if swaps else None, engine).generate_all(create_requests())
    )
    assert [result.tokens for result in results] == expected
    assert [result.cached_tokens for result in results[:5]] == [0, 60, 0, 20, 0]
    assert results[4].stopped_by == "max_length"


@pytest.mark.parametrize("swaps", [False, True])
def test_a_recurrent_state_is_copied_but_never_rewound(hybrid_model, tmp_path, swaps, engine):
    generator, requests = (
        create_generator(hybrid_model, 3, tmp_path if swaps else None, engine),
        create_requests(),
    )
    results = list(generator.generate_all(requests))
    assert [result.cached_tokens for result in results[:4]] == [0, 60, 0, 0]
    next_turn = Request(Prompt([*requests[-1].prompt.token_ids, *results[-1].tokens, 11]), 3)
    results.append(generator.generate(next_turn))
    assert results[-1].cached_tokens == results[-1].prompt_tokens - 2
    single = create_generator(hybrid_model, 1)
    assert [each.tokens for each in results] == [
        generate_without_cache(single, r) for r in (*requests, next_turn)
    ]


@pytest.mark.parametrize(
    ("slot_count", "cached_counts"), [(1, [0, 48, 48, 48, 0, 0]), (2, [0, 51, 78, 0, 0, 55])]
)
def test_a_prompt_that_diverges_restores_a_snapshot_or_starts_again(hybrid_model, slot_count, cached_counts):
    """With one slot, a snapshot follows a chunk of 48 tokens. With more, a chunk ends where the snapshot belongs."""
    rewritten = [*PREFIX[:57], *range(200, 230)]
    prompts = [
        *(PREFIX, rewritten, rewritten),
        *([*PREFIX[:55], *range(400, 440)], [*PREFIX[:40], *range(500, 530)], rewritten),
    ]
    generator, single = create_generator(hybrid_model, slot_count), create_generator(hybrid_model, 1)
    for token_ids, cached_count in zip(prompts, cached_counts, strict=True):
        result = generator.generate(request := Request(Prompt(token_ids), 4))
        assert (result.cached_tokens, result.tokens) == (
            cached_count,
            generate_without_cache(single, request),
        )
    generator.invalidate_cache()
    assert generator.generate(Request(Prompt(rewritten), 1)).cached_tokens == 0


def test_the_snapshot_stays_in_a_prefix_that_prompts_share(hybrid_model):
    generator = create_generator(hybrid_model, 1, context_length=210)
    prompts = (Prompt([*range(100, 210), *range(first, first + 90)]) for first in (300, 400, 500, 600))
    assert [generator.generate(Request(prompt, 1)).cached_tokens for prompt in prompts] == [0, 0, 96, 96]


def test_cancelling_frees_the_slot_and_keeps_its_prefix(model):
    generator = create_generator(model, 1)
    running = Request(Prompt(PREFIX[:30]), 50)
    waiting = replace(running)
    for request in (running, waiting):
        generator.submit(request)
    assert [update.request for update in generator.step()] == [running]
    for request in (running, waiting):
        generator.cancel(request)
    assert (generator.request_count, generator.step()) == (0, [])
    assert generator.generate(replace(running, max_tokens=1)).cached_tokens == 29
