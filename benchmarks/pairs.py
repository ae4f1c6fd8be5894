"""`init`'s untouched files for text pairs, beside the same columns joined into one text.

    python -m benchmarks.pairs DIRECTORY --label COLUMN [--from MODEL] [--set SECTION.KEY=VALUE]...

The directory has train and test tables with two columns of text, such as STS-B, SICK or MRPC. A label of numbers also
gets a row for `--task similarity`.
"""

import argparse
import os
import tempfile

from benchmarks.language import NNTRAINER, run

_METRICS = ("accuracy", "r2", "spearman")


def evaluate_init(arguments, *options):
    """Return the result of `eval` after training."""
    options += tuple(f"--set={each}" for each in arguments.set)
    options += ("--from", arguments.encoder) if arguments.encoder else ()
    with tempfile.TemporaryDirectory() as output:
        run(
            *NNTRAINER,
            "init",
            arguments.directory,
            "--label",
            arguments.label,
            *options,
            "-o",
            output,
            "--json",
        )
        common = f"{output}/model.ini", "--threads", arguments.threads, "--json"
        run(*NNTRAINER, "train", *common)
        return run(*NNTRAINER, "eval", *common)[0]


def print_row(name, result):
    metric = next(each for each in _METRICS if each in result)
    print(f"| {name} | {metric} | {result[metric]:.3f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument("--label", required=True)
    parser.add_argument("--from", dest="encoder", help="an encoder, in place of a model from scratch")
    parser.add_argument("--set", action="append", default=[], help="a key for init")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    print("| Model | Metric | On the test set |\n|---|---|--:|")
    print_row("Joined", evaluate_init(arguments, "--set=train_set.pair=false"))
    print_row("Default", result := evaluate_init(arguments))
    if "accuracy" not in result:
        print_row("--task similarity", evaluate_init(arguments, "--task=similarity"))


if __name__ == "__main__":
    main()
