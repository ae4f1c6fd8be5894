"""Tuning a language model, beside PEFT where that is installed.

    python -m benchmarks.language [SOURCE] [--budgets none 160MiB] [--cache warm evicted] [--peer-python PATH]

SOURCE is hf:OWNER/NAME, a Hugging Face directory, or a directory that `import` or `random_llama.py` wrote.

Tuning is LoRA of rank 8 on all projections with AdamW, one sample of 256 tokens at a time. The product does a whole
job: it reads a text file, trains and saves. Each figure comes from a process of its own, and a peak is that whole
process's. The sides take turns, and each has its best round. Run it on a quiet machine.

With `--cache evicted`, the weight file is dropped from the page cache five times a second, so even the backward pass
reads from storage. "Of best" is the rate of the update's matmuls, as a share of the fastest single matmul: first
without, then with the matmuls that a budget has it recompute.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from benchmarks.processes import ENVIRONMENT, rerun_on_avx2
from benchmarks.speed import CONTENDING, HERE, MIB, figure, has_bfloat16, print_row, processor

TOKENS = 256
NNTRAINER = [sys.executable, "-m", "nntrainer_cli"]
PEER_SETTINGS = ("float32", "float32 autocast", "bfloat16", "bfloat16 checkpointing")
EVICTION_INTERVAL_SECONDS = 0.2
PROBE = [sys.executable, "-m", "benchmarks.probe"]
TUNING = f"""
[Model]
extends = {{model}}
max_length = {TOKENS}
lora_rank = 8
batch_size = 1
epochs = 1
save_path = tuned.safetensors
[Optimizer]
type = adamw
[train_set]
type = text
path = text.jsonl
"""


class Outcome(NamedTuple):
    report: dict
    peak_mib: float
    seconds: float


def run(*command):
    command, began = list(map(str, command)), time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=ENVIRONMENT) as process,
    ):
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
    return Outcome(json.loads(output), usage.ru_maxrss / 1024, time.perf_counter() - began)


def print_heading(*titles):
    print()
    print_row(*titles)
    print_row("---", *["--:"] * (len(titles) - 1))


def import_model(options, directory):
    """Return the model file. A source that is already imported keeps its storage type."""
    if (model := Path(options.source, "model.ini")).exists():
        return model.resolve()
    run(*NNTRAINER, "import", options.source, "-o", directory / "base", "--quantize", "BF16", "--json")
    return directory / "base/model.ini"


def write_job(options, directory, model):
    """Each sample is truncated to `max_length` tokens. Its words vary, since they select the experts of a mixture."""
    words = sorted(
        set(re.findall("[a-z]+", (HERE.parent / "docs/architecture.md").read_text(encoding="utf-8")))
    )
    texts = (" ".join(random.Random(step).choices(words, k=TOKENS)) for step in range(options.steps))
    lines = (json.dumps({"text": text}) + "\n" for text in texts)
    (directory / "text.jsonl").write_text("".join(lines), encoding="utf-8")
    (directory / "tune.ini").write_text(TUNING.format(model=model), encoding="utf-8")
    return directory / "tune.ini"


@contextmanager
def keep_evicted(path):
    """Drop the file at `path` from the page cache repeatedly, as a machine without free memory would."""
    stopped = threading.Event()

    def evict_until_stopped():
        while not stopped.wait(EVICTION_INTERVAL_SECONDS):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    with path.open("rb") as file:
        os.fsync(file.fileno())  # dirty pages cannot be dropped
        thread = threading.Thread(target=evict_until_stopped)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()


def peer_commands(options, *more):
    if not options.peer_python:
        return {}
    start = options.peer_python, HERE / "peft_peer.py", options.source.removeprefix("hf:")
    sizes = "--steps", options.steps, "--tokens", TOKENS, "--threads", options.threads
    return {f"PEFT, {setting}": (*start, setting, *sizes, *more) for setting in options.settings}


class Setting(NamedTuple):
    command: tuple
    #: A size or "none" for the product, and None for a peer.
    budget: str | None = None
    is_evicted: bool = False


def list_swap_options(options):
    return ["--swap", options.swap] if options.swap else []


def list_settings(options, job):
    ours, settings = (*NNTRAINER, "train", job, "--threads", options.threads, "--json"), {}
    for budget in options.budgets:
        if budget == "none":
            settings["nntrainer"] = Setting(ours, budget)
            continue
        for cache in options.cache:
            command = *ours, "--memory-budget", budget, *list_swap_options(options)
            settings[f"nntrainer in {budget}, {cache}"] = Setting(command, budget, cache == "evicted")
    if has_bfloat16() and "none" in options.budgets and not options.no_bf16:
        settings["nntrainer, BF16 matmul"] = Setting((*ours, "--set", "model.compute_type=BF16"), "none")
    return settings | {name: Setting(command) for name, command in peer_commands(options).items()}


def tuning(options, directory):
    model = import_model(options, directory)
    job, threads = write_job(options, directory, model), ("--threads", options.threads)
    contenders = settings = list_settings(options, job)
    outcomes = {name: [] for name in settings}
    for _ in range(options.rounds):
        for name, setting in contenders.items():
            (directory / "tuned.safetensors").unlink(missing_ok=True)
            with keep_evicted(model.with_suffix(".safetensors")) if setting.is_evicted else nullcontext():
                outcomes[name].append(run(*setting.command))
        step_ms = {name: min(each.report["step_ms"] for each in runs) for name, runs in outcomes.items()}
        fastest_peer = min((ms for name, ms in step_ms.items() if not settings[name].budget), default=0)
        contenders = {
            n: s for n, s in settings.items() if s.budget or step_ms[n] <= CONTENDING * fastest_peer
        }
    machine = run(*PROBE, *threads).report
    best_gflops = max(machine["gflops"], machine["blas_gflops"])
    counts = {
        budget: run(*PROBE, job, *threads, "--budget", budget, *list_swap_options(options)).report
        for budget in options.budgets
    }
    print(
        f"Best matmul: {best_gflops:.0f} GFLOP/s. An update has {counts[options.budgets[0]]['flops'] / 1e9:.0f} GFLOP."
    )
    print_heading(
        "Tuning", "Tokens/s", "Peak MiB", "Of best", "With recomputation", "Seconds outside the steps"
    )
    for name, runs in outcomes.items():
        outside = min(each.seconds - options.steps * each.report["step_ms"] / 1000 for each in runs)
        peak = max(each.peak_mib for each in runs)
        flop_counts = counts.get(settings[name].budget, {}).values()
        shares = [f"{count / step_ms[name] / 1e6 / best_gflops:.0%}" for count in flop_counts] or ["", ""]
        print_row(name, figure(1000 * TOKENS / step_ms[name]), figure(peak), *shares, f"{outside:.1f}")


def tuning_on_a_gpu(options, directory):
    job = write_job(options, directory, import_model(options, directory))
    ours = job, "--engine", "opencl", "--json"
    plan = run(*NNTRAINER, "inspect-memory", *ours).report
    reports = {"nntrainer": plan | run(*NNTRAINER, "train", *ours).report}
    reports |= {name: run(*line).report for name, line in peer_commands(options, "--device", "cuda").items()}
    print_heading("Tuning", "Tokens/s", "Device MiB")
    for name, report in reports.items():
        print_row(name, figure(1000 * TOKENS / report["step_ms"]), figure(report["device_bytes"] / MIB))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("source", nargs="?", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--budgets", nargs="+", default=["none", "160MiB"], help="sizes, or `none`")
    add(
        "--cache",
        nargs="+",
        choices=["warm", "evicted"],
        default=["warm"],
        help="the weight file, under a budget",
    )
    add("--no-bf16", action="store_true", help="leave out compute_type = BF16")
    add("--avx2-only", action="store_true", help="time both sides as on a processor without AVX-512")
    add("--swap", help="a directory that runs under a budget may swap to")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--steps", type=int, default=3, help="the updates of which a round takes the median")
    add("--rounds", type=int, default=3)
    add("--peer-python", help="an interpreter that has PEFT")
    usual = (
        PEER_SETTINGS if has_bfloat16() else ["float32"]
    )  # the others are very slow without the instructions
    add("--settings", nargs="*", choices=PEER_SETTINGS, default=usual, help="of PEFT")
    add("--gpu", action="store_true", help="on OpenCL beside PEFT on CUDA")
    options = parser.parse_args()
    if options.avx2_only:
        sys.exit(rerun_on_avx2("benchmarks.language", "--no-bf16", "--settings", "float32"))
    print(f"{processor()}, {options.threads} threads, {options.source}.")
    with tempfile.TemporaryDirectory() as name:
        (tuning_on_a_gpu if options.gpu else tuning)(options, Path(name))


if __name__ == "__main__":
    main()
