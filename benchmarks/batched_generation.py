"""Batched generation beside llama.cpp: `generate --prompts` and llama-batched-bench, `serve` and llama-server.

    python -m benchmarks.batched_generation [SOURCE] [--storage Q8_0] [--batch-sizes 1 8] [--directory DIR]

Both programs get the same weights. Each sequence has a prompt of 64 tokens of its own, and generates 64.
The first table has one batch, and the rate of its decoding steps. In the second, as many clients as slots each send
two requests to /v1/completions over loopback, and the rate is the generated tokens over the time of all requests,
prompts included. The sides take turns, and each has its best round. For each column, llama.cpp has the setting that
is best in the first table.
"""

import argparse
import json
import os
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from benchmarks.generation import LLAMA_SETTINGS, prepare_model
from benchmarks.language import print_heading, run
from benchmarks.processes import NNTRAINER, run_command
from benchmarks.serving import start_server
from benchmarks.speed import figure, print_row, processor

PROMPT_LENGTH = NEW_TOKEN_COUNT = 64
CONTEXT_LENGTH = 256
REQUESTS_PER_CLIENT = 2


def create_prompt(index):
    """Return a count that a model goes on with. With SmolLM2's tokenizer it has `PROMPT_LENGTH` tokens."""
    first = 100 + 53 * index % 870
    return " ".join(f"{number}," for number in range(first, first + 13))


def check_token_counts(counts):
    if set(counts) != {NEW_TOKEN_COUNT}:
        raise SystemExit(f"expected {NEW_TOKEN_COUNT} tokens in each completion, not {counts}")


def measure_prompts(model_arguments, batch_size, directory):
    (path := directory / "prompts.txt").write_text("\n".join(map(create_prompt, range(batch_size))))
    options = (
        "--raw",
        "--temperature",
        0,
        "--max-tokens",
        NEW_TOKEN_COUNT,
        "--batch-size",
        batch_size,
        "--json",
    )
    output = run_command(*NNTRAINER, "generate", *model_arguments, "--prompts", path, *options).stdout
    results = list(map(json.loads, output.splitlines()))
    check_token_counts([len(result["tokens"]) for result in results])
    # The last sequence decodes when no prompt is left, as all do in llama-batched-bench.
    return batch_size * results[-1]["tokens_per_s"]


def measure_batched_bench(model_arguments, batch_size, _):
    sizes = (
        "-npp",
        PROMPT_LENGTH,
        "-ntg",
        NEW_TOKEN_COUNT,
        "-npl",
        batch_size,
        "-c",
        batch_size * CONTEXT_LENGTH,
    )
    return run("llama-batched-bench", *model_arguments, *sizes, "--output-format", "jsonl")[0]["speed_tg"]


def measure_server(command, client_count):
    with start_server(*command) as server, ThreadPoolExecutor(client_count) as pool:

        def complete(index):
            body = {"prompt": create_prompt(index), "max_tokens": NEW_TOKEN_COUNT, "temperature": 0}
            return server.request_json("POST", "/v1/completions", json.dumps(body))["usage"][
                "completion_tokens"
            ]

        while (
            server.request_json("GET", "/health").get("status") != "ok"
        ):  # llama-server answers while it loads
            time.sleep(0.1)
        start_seconds = time.perf_counter()
        counts = list(pool.map(complete, range(REQUESTS_PER_CLIENT * client_count)))
        seconds = time.perf_counter() - start_seconds
    check_token_counts(counts)
    return sum(counts) / seconds


def measure_serve(model_arguments, client_count, _):
    options = "--batch-size", client_count, "--context-length", CONTEXT_LENGTH
    return measure_server((*NNTRAINER, "serve", *model_arguments, *options), client_count)


def measure_llama_server(model_arguments, client_count, _):
    options = "-np", client_count, "-c", client_count * CONTEXT_LENGTH, "--host", "127.0.0.1", "--log-disable"
    return measure_server(("llama-server", *model_arguments, *options), client_count)


def print_table(title, measure_ours, measure_theirs, options, directory, settings_by_size):
    """Return llama.cpp's best setting for each batch size, in the form of `settings_by_size`."""
    model, gguf = prepare_model(options.source, options.storage, directory)
    ours, theirs = defaultdict(list), defaultdict(list)
    for _, size in product(range(options.rounds), options.batch_sizes):
        for compute_type in options.compute_types:
            arguments = model, "--set", f"model.compute_type={compute_type}", "--threads", options.threads
            ours[compute_type, size].append(measure_ours(arguments, size, directory))
        for setting in settings_by_size[size]:
            arguments = "-m", gguf, "-t", options.threads, *setting
            theirs[size].append((measure_theirs(arguments, size, directory), setting))
    print_heading(title, *(f"{size} at a time" for size in options.batch_sizes))
    for each in options.compute_types:
        print_row(f"nntrainer, {each}", *(figure(max(ours[each, size])) for size in options.batch_sizes))
    print_row("llama.cpp", *(figure(max(results)[0]) for results in theirs.values()))
    return {size: [max(results)[1]] for size, results in theirs.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("source", nargs="?", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--storage", default="Q8_0")
    add("--batch-sizes", nargs="+", type=int, default=[1, 8])
    add("--compute-types", nargs="+", choices=["INT8", "FP32"], default=["INT8", "FP32"])
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--rounds", type=int, default=1)
    add("--directory", type=Path, help="keep the models here, and reuse them")
    options = parser.parse_args()
    print(f"{processor()}, {options.threads} threads.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.directory or Path(temporary_directory)
        settings = dict.fromkeys(options.batch_sizes, LLAMA_SETTINGS.values())
        for table in (
            ("Decoding a batch, tokens/s", measure_prompts, measure_batched_bench),
            ("Serving, tokens/s", measure_serve, measure_llama_server),
        ):
            settings = print_table(*table, options, directory, settings)


if __name__ == "__main__":
    main()
