"""Preparing chat data and training by DPO, beside `datasets` and TRL.

    python -m benchmarks.chats [--alpaca alpaca_data.json] [--pairs train.jsonl.gz test.jsonl.gz] [--peer-python PATH]

`--alpaca` takes the file of tatsu-lab/stanford_alpaca. Each side reads it, applies the chat template, tokenizes it and
masks the prompts, in a process of its own that also loads the model.

`--pairs` takes two files of anthropics/hh-rlhf. The first `--pair-count` pairs of each whose texts have at most
`--max-characters` train and test. Both sides train LoRA of rank 8 for one epoch with `init`'s settings, and no
validation.
"""

import argparse
import gzip
import json
import re
import sys
import tempfile
from itertools import islice
from pathlib import Path

from benchmarks.language import NNTRAINER, print_heading, run
from benchmarks.speed import HERE, figure, print_row
from nntrainer_cli.config.model_file import read_model_file

OPENING = """
import sys
from nntrainer_cli import Model
print(Model.load(sys.argv[1], threads=int(sys.argv[2])).train(steps=0).steps)
"""


def run_peer(options, *arguments):
    command = options.peer_python, HERE / "trl_peer.py", options.source.removeprefix("hf:"), options.threads
    return run(*command, *arguments)


def time_preparation(options, directory):
    init = run(
        *NNTRAINER, "init", options.alpaca, "--from", directory / "base", "-o", directory / "sft", "--json"
    )
    opening = run(sys.executable, "-c", OPENING, directory / "sft/model.ini", options.threads)
    outcomes = {"nntrainer init": init, "nntrainer train, up to the first update": opening}
    if options.peer_python:
        outcomes["datasets and SFTTrainer"] = run_peer(options, "prepare", options.alpaca)
    print_heading("Preparation", "Seconds", "Peak MiB")
    for name, outcome in outcomes.items():
        print_row(name, f"{outcome.seconds:.1f}", figure(outcome.peak_mib))


def write_short_pairs(source, target, count, max_characters):
    with gzip.open(source, "rt", encoding="utf-8") as lines:
        short_lines = (line for line in lines if max(map(len, json.loads(line).values())) <= max_characters)
        target.write_text("".join(islice(short_lines, count)), encoding="utf-8")
    return target


def time_dpo(options, directory):
    train_path, test_path = (
        write_short_pairs(source, directory / name, count, options.max_characters)
        for source, name, count in zip(options.pairs, ("a.jsonl", "b.jsonl"), options.pair_count, strict=True)
    )
    model, common = directory / "dpo/model.ini", ("--threads", options.threads, "--json")
    run(*NNTRAINER, "init", train_path, "--from", directory / "base", "-o", model.parent, "--json")
    model.write_text(
        re.sub(r"(?m)^(valid_split|early_stopping_patience|save_best_path) .*", "", model.read_text())
    )
    print_heading("DPO", "Pairs/s", "Whole seconds", "Peak MiB", "Test reward accuracy")
    for budget in options.budgets:
        budget_options = () if budget == "none" else ("--memory-budget", budget)
        report, peak, seconds = run(*NNTRAINER, "train", model, "--epochs", 1, *common, *budget_options)
        accuracy = ""
        if options.pair_count[1] and budget == options.budgets[0]:
            accuracy = f"{run(*NNTRAINER, 'eval', model, '--data', test_path, *common).report['reward_accuracy']:.1%}"
        rate = report["train"]["samples"] / report["seconds"]
        print_row(f"nntrainer, budget {budget}", f"{rate:.2f}", f"{seconds:.1f}", figure(peak), accuracy)
    learning_rate = read_model_file(model).scheduler.text("max_learning_rate")
    for setting in options.settings if options.peer_python else ():
        report, peak, seconds = run_peer(options, "dpo", train_path, learning_rate, setting)
        print_row(f"TRL, {setting}", f"{report['pairs_per_s']:.2f}", f"{seconds:.1f}", figure(peak), "")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", nargs="?", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--alpaca", type=Path)
    parser.add_argument("--pairs", type=Path, nargs=2)
    parser.add_argument("--pair-count", type=int, nargs=2, default=(300, 130), help="to train and to test")
    parser.add_argument("--max-characters", type=int, default=160)
    parser.add_argument("--budgets", nargs="+", default=["none"])
    parser.add_argument("--settings", nargs="+", default=["float32", "float32 checkpointing", "bfloat16"])
    parser.add_argument("--peer-python", type=Path, help="a Python that has TRL and PEFT")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        run(*NNTRAINER, "import", options.source, "-o", Path(name, "base"), "--json")
        if options.alpaca:
            time_preparation(options, Path(name))
        if options.pairs:
            time_dpo(options, Path(name))


if __name__ == "__main__":
    main()
