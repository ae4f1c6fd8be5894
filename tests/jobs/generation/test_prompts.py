"""Prompts from files and standard input, and the size of the KV cache."""

import json

import pytest

from nntrainer_cli import InputError, Model
from nntrainer_cli.jobs.generation.planning import ContextRange, fit_generation, get_slot_range
from nntrainer_cli.jobs.generation.prompt_file import parse_prompt_entry
from nntrainer_cli.jobs.options import Options
from nntrainer_cli.memory.plan import MemoryOptions, make_plan
from nntrainer_cli.training.batching.generation import create_generation_workload
from tests.interchange.huggingface.decoders.support import imported
from tests.support import compiled, get_stated_minimum, measured, nntrainer

PROMPTS = ["the sun, on the way", "x", "Grüß dich", *(f"the {'a' * count}" for count in range(20))]
OPTIONS = "--json", "--max-tokens", 5, "--temperature", 1


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return imported(tmp_path_factory.mktemp("model"), "llama3")


@pytest.fixture(scope="module")
def expected(model):
    api = Model.load(model)
    return [api.generate(prompt, max_tokens=5, temperature=1).tokens for prompt in PROMPTS]


def get_tokens(outcome):
    return [json.loads(line)["tokens"] for line in outcome.out.splitlines()]


def create_chat(prompt):
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": "answer"}]}


FILES = {
    "p.txt": "\ufeff" + "\r\n\r\n".join(PROMPTS),
    "p.jsonl": "\n".join(json.dumps(create_chat(prompt)) for prompt in PROMPTS),
    "p.json": json.dumps([{"prompt": prompt, "completion": "answer"} for prompt in PROMPTS]),
    "p.csv": "id,Prompt\n" + "".join(f'1,"{prompt}"\n' for prompt in PROMPTS),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_results_of_single_prompts_in_order(model, expected, tmp_path, name):
    (path := tmp_path / name).write_text(FILES[name], newline="")
    assert (
        get_tokens(nntrainer("generate", model, "--prompts", path, "--batch-size", 2, *OPTIONS)) == expected
    )


def test_standard_input_is_one_prompt_or_a_list(model, expected):
    assert (
        get_tokens(nntrainer("generate", model, "--prompts", "-", *OPTIONS, stdin=FILES["p.txt"])) == expected
    )
    outcome = nntrainer("generate", model, "-", "--raw", *OPTIONS, stdin="one\r\ntwo\r\n")
    assert get_tokens(outcome) == get_tokens(nntrainer("generate", model, "one\ntwo", "--raw", *OPTIONS))
    assert "is empty" in nntrainer("generate", model, "-", stdin="\n", status=2).err


def test_a_record_keeps_its_system_message_and_history():
    record = {"query": "b", "input": "c", "system_prompt": "s", "history": [["q", "a"]], "output": "d"}
    assert [message["content"] for message in parse_prompt_entry(record).prompt] == ["s", "q", "a", "b\n\nc"]


def test_the_api_generates_a_batch(model, expected):
    api = Model.load(model)
    assert [each.tokens for each in api.generate_batch(PROMPTS, max_tokens=5, temperature=1)] == expected
    with pytest.raises(InputError, match="must be a list"):
        api.generate_batch("one")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", f"a\n{'x' * 200}", "p.txt:2: the prompt has 219 tokens"),
        ("p.txt", '{"prompt": "a"}', "name it .jsonl"),
        ("p.jsonl", '{"prompt": "a"}\n{"other": "b"}', "p.jsonl:2: expected a 'prompt' or 'messages'"),
        ("p.txt", "\n", "has no prompts"),
    ],
)
def test_a_bad_file_is_rejected_before_any_output(model, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    outcome = nntrainer("generate", model, "--prompts", tmp_path / name, status=2)
    assert message in outcome.err and not outcome.out


def test_the_context_is_not_limited_by_max_length(model):
    arguments = "generate", model, "x" * 40, "--json", "--set", "model.max_length=16"
    result = nntrainer(*arguments).json
    assert (result["prompt_tokens"] + len(result["tokens"]), result["stopped_by"]) == (128, "max_length")
    api = Model.load(model, {"model.max_length": 16})
    assert len(api.generate("x", raw=True, max_tokens=3).tokens) == 3
    assert api.generate("x" * 40).tokens == result["tokens"]
    assert api.generate("x" * 40, context_length=61).tokens == result["tokens"][:2]
    assert "has only 128 positions" in nntrainer(*arguments, "--context-length", 129, status=2).err


@pytest.mark.parametrize(
    ("batch_size", "first_sizes", "last_size"),
    [(None, [(4096, 8), (4096, 4), (2048, 4)], (1024, 1)), (8, [(4096, 8), (2048, 8), (1024, 8)], (1024, 8))],
)
def test_a_budget_lowers_the_default_slots_and_then_the_context(model, batch_size, first_sizes, last_size):
    compiled_model = compiled(model)
    target = Options(threads=1).target(compiled_model)

    def fit(budget_bytes):
        return fit_generation(
            lambda size: create_generation_workload(compiled_model, *size),
            lambda workload, options: make_plan(compiled_model, workload, target, options),
            MemoryOptions(budget_bytes),
            ContextRange(1024, 2048, 4096),
            get_slot_range(batch_size, 8),
        )

    plan, sizes = fit(None), []
    while plan.fits:
        sizes.append((plan.workload.cache_length, plan.workload.slot_count))
        plan = fit(plan.layout.predicted_peak_rss_bytes - (3 << 20))
    assert sizes[:3] == first_sizes and sizes[-1] == last_size


@pytest.mark.slow
def test_a_long_file_under_a_schema_stays_within_the_minimum_budget(model, tmp_path):
    (path := tmp_path / "p.jsonl").write_text('{"prompt": "the sun"}\n' * 300)
    (schema := tmp_path / "schema.json").write_text('{"type": "string", "maxLength": 3}')
    arguments = (
        "generate",
        model,
        "--prompts",
        path,
        "--json-schema",
        schema,
        "--max-tokens",
        4,
        "--threads",
        1,
    )
    budget_bytes = get_stated_minimum(*arguments)
    outcome, peak_bytes = measured(*arguments, "--memory-budget", budget_bytes)
    assert outcome.out.count("\n") == 300 and peak_bytes <= budget_bytes
