"""Generation with a quantized language model, beside llama.cpp.

    python -m benchmarks.generation [SOURCE...] [--storages Q4_K_M Q8_0] [--lengths 256 4096] [--text FILE]

SOURCE is hf:OWNER/NAME, a Hugging Face directory, or a directory that `import` or `random_llama.py` wrote, which
keeps its storage types. Both programs get the same weights, a prompt of each length, and then generate 32 tokens.
Each figure comes from a process of its own, and a peak is that whole process's. The sides take turns, and each has its
best round. llama.cpp has its best setting for each column, and only the settings that lead in a column go on to the
next length. Its llama-batched-bench times the prompt and the tokens after it in one pass, where llama-bench takes two.

"Read" is the rate at which generation goes through the weights and the KV cache, beside that at which the same number
of threads can scan a buffer of that size.

With --text, it instead compares perplexities on a text file, in samples of 512 tokens.
"""

import argparse
import json
import mmap
import os
import re
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.language import print_heading, run
from benchmarks.processes import NNTRAINER, run_command, run_nntrainer
from benchmarks.speed import figure, print_row, processor

NEW_TOKEN_COUNT, SAMPLE_LENGTH = 32, 512
#: By whether llama.cpp uses flash attention and a BLAS library.
LLAMA_SETTINGS = {
    "flash": ("--flash-attn", "on", "--no-op-offload"),
    "flash-blas": ("--flash-attn", "on", "--op-offload"),
    "plain": ("--flash-attn", "off", "--no-op-offload"),
    "blas": ("--flash-attn", "off", "--op-offload"),
}


class Measurement(NamedTuple):
    prompt_rate: float
    generation_rate: float
    peak_mib: float


def select_best(measurements):
    prompt_rates, generation_rates, peaks = zip(*measurements, strict=True)
    return Measurement(max(prompt_rates), max(generation_rates), min(peaks))


def prepare_model(source, storage, directory):
    """Return the model file and a GGUF file of the same weights. Those that `directory` has already are reused."""
    model = Path(source, "model.ini")
    if not model.exists():
        model = directory / f"{Path(source).name}-{storage}" / "model.ini"
    if not model.exists():
        run_nntrainer("import", source, "-o", model.parent, "--quantize", storage)
    gguf = directory / f"{model.parent.name}.gguf"
    if not gguf.exists():
        run_nntrainer("export", model, "-o", gguf)
    return model, gguf


def measure_nntrainer(model, compute_type, length, threads):
    prompt = "".join(
        f" {'abcd'[index % 4]}" for index in range(length)
    )  # a cycle, so that no stop token follows
    settings = (
        "--set",
        f"model.compute_type={compute_type}",
        "--set",
        f"model.max_length={length + NEW_TOKEN_COUNT}",
    )
    options = "--raw", "--temperature", 0, "--max-tokens", NEW_TOKEN_COUNT, "--threads", threads, "--json"
    report, peak_mib, _ = run(*NNTRAINER, "generate", model, prompt, *settings, *options)
    if abs(report["prompt_tokens"] - length) > 1 or len(report["tokens"]) < NEW_TOKEN_COUNT:
        raise SystemExit(
            f"{model}: ran {report['prompt_tokens']} tokens and generated {len(report['tokens'])}"
        )
    return Measurement(report["prompt_tokens_per_s"], report["tokens_per_s"], peak_mib)


def measure_llama_cpp(gguf, setting, length, threads):
    sizes = "-npp", length, "-ntg", NEW_TOKEN_COUNT, "-npl", 1, "-c", length + NEW_TOKEN_COUNT, "-t", threads
    report, peak_mib, _ = run(
        "llama-batched-bench", "-m", gguf, *sizes, *LLAMA_SETTINGS[setting], "--output-format", "jsonl"
    )
    return Measurement(report["speed_pp"], report["speed_tg"], peak_mib)


def count_read_bytes(model, length):
    """Return the bytes of the matrices and of a float16 KV cache that one token of a dense, tied model reads."""
    config = json.loads(model.with_name("config.json").read_text(encoding="utf-8"))
    head_count = config["num_attention_heads"]
    width = config.get("num_key_value_heads", head_count) * config.get(
        "head_dim", config["hidden_size"] // head_count
    )
    return model.with_suffix(".safetensors").stat().st_size + 4 * config["num_hidden_layers"] * width * length


def measure_bandwidth(size_bytes, threads):
    """Return the best of eight scans, in bytes per second. The buffer has huge pages, as the arena does."""
    mapping = mmap.mmap(-1, size_bytes // 8 * 8, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    mapping.madvise(mmap.MADV_HUGEPAGE)
    words = np.frombuffer(mapping, np.int64)
    words.fill(1)
    durations = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(8):
            start_seconds = time.perf_counter()
            list(pool.map(np.max, np.array_split(words, threads)))
            durations.append(time.perf_counter() - start_seconds)
    return size_bytes / min(durations)


def compare_speed(options, model, gguf):
    settings = options.settings if shutil.which("llama-batched-bench") else []
    for length in options.lengths:
        ours, theirs = {each: [] for each in options.compute_types}, {setting: [] for setting in settings}
        for _ in range(options.rounds):
            for compute_type, measurements in ours.items():
                measurements.append(measure_nntrainer(model, compute_type, length, options.threads))
            for setting, measurements in theirs.items():
                measurements.append(measure_llama_cpp(gguf, setting, length, options.threads))
        rows = {f"nntrainer, {name}": select_best(measurements) for name, measurements in ours.items()}
        if best := {setting: select_best(measurements) for setting, measurements in theirs.items()}:
            settings = sorted({max(best, key=lambda setting: best[setting][column]) for column in (0, 1)})
            rows[f"llama.cpp, {' or '.join(settings)}"] = select_best(best.values())
        read_bytes = count_read_bytes(model, length)
        # In a process of its own, because a child's peak starts at its parent's.
        with ProcessPoolExecutor(1) as pool:
            bandwidth = pool.submit(measure_bandwidth, read_bytes, options.threads).result()
        for name, row in rows.items():
            rates = f"{row.generation_rate * read_bytes / 1e9:.1f} of {bandwidth / 1e9:.1f}"
            print_row(
                model.parent.name, str(length), name, *map(figure, row), rates if "INT8" in name else ""
            )


def compare_perplexity(options, source, storage, directory):
    model, gguf = prepare_model(source, storage, directory)
    evaluation = "eval", model, "--data", options.text, "--threads", options.threads
    evaluation += "--set", f"model.max_length={SAMPLE_LENGTH}"
    perplexities = [
        run_nntrainer(*evaluation, "--set", f"model.compute_type={each}")["perplexity"]
        for each in ("FP32", "INT8")
    ]
    their_gguf = directory / f"llama-quantize-{gguf.name}"
    run_command(
        "llama-quantize", prepare_model(source, "BF16", directory)[1], their_gguf, storage, options.threads
    )
    for path in (gguf, their_gguf):
        process = run_command(
            "llama-perplexity", "-m", path, "-f", options.text, "-c", SAMPLE_LENGTH, "-t", options.threads
        )
        perplexities.append(float(re.search(r"PPL = ([\d.]+)", process.stdout + process.stderr)[1]))
    print_row(model.parent.name, *(f"{each:.2f}" for each in perplexities))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("sources", nargs="*", default=["hf:HuggingFaceTB/SmolLM2-135M-Instruct"])
    add("--storages", nargs="+", default=["Q4_K_M", "Q8_0"])
    add("--lengths", nargs="+", type=int, default=[256, 4096], help="of the prompt, in tokens")
    add("--compute-types", nargs="+", choices=["INT8", "FP32"], default=["INT8", "FP32"])
    add("--settings", nargs="*", choices=LLAMA_SETTINGS, default=list(LLAMA_SETTINGS), help="of llama.cpp")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--rounds", type=int, default=3)
    add("--text", type=Path, help="compare perplexities on this file")
    add("--directory", type=Path, help="keep the models here, and reuse them")
    options = parser.parse_args()
    print(f"{processor()}, {options.threads} threads.")
    if options.text:
        print_heading(
            "Model", "eval, FP32", "eval, INT8", "llama-perplexity, our file", "llama-quantize's file"
        )
    else:
        titles = "Prompt, tokens/s", "Generating, tokens/s", "Peak MiB", "Read, GB/s"
        print_heading("Model", "Prompt length", "Program", *titles)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.directory or Path(temporary_directory)
        for source in options.sources:
            for storage in [None] if Path(source, "model.ini").exists() else options.storages:
                if options.text:
                    compare_perplexity(options, source, storage, directory)
                else:
                    compare_speed(options, *prepare_model(source, storage, directory))


if __name__ == "__main__":
    main()
