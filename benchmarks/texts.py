"""`init`'s untouched files for text classification, beside TF-IDF with logistic regression.

    python -m benchmarks.texts [--peer-python PATH] [--from MODEL] [DIRECTORY...]

A directory has train.csv and test.csv, whose last two columns are the text and its class. The default is
datasets/reviews. The peer needs scikit-learn. Times are of whole processes, and ours include `init`.
"""

import argparse
import csv
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.language import NNTRAINER, run

REVIEWS = Path(__file__).absolute().parent.parent / "datasets/reviews"


def read_columns(path):
    """Return the names and the cells of the last two columns."""
    with path.open(encoding="utf-8", newline="") as file:
        header, *rows = (row[-2:] for row in csv.reader(file))
    return header, list(zip(*rows, strict=True))


def score_tf_idf(directory):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.pipeline import make_pipeline

    model = make_pipeline(
        TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True),
        LogisticRegressionCV(Cs=[1, 3, 10, 30, 100], cv=3),
    )
    model.fit(*read_columns(directory / "train.csv")[1])
    return {"accuracy": model.score(*read_columns(directory / "test.csv")[1])}


def score_init(directory, options, thread_count):
    """Return the test accuracy of the best epoch, and the seconds."""
    label = read_columns(directory / "test.csv")[0][1]
    with tempfile.TemporaryDirectory() as output:
        *_, init_seconds = run(
            *NNTRAINER, "init", directory, "--label", label, *options, "-o", output, "--json"
        )
        result, _, seconds = run(
            *NNTRAINER, "train", f"{output}/model.ini", "--threads", thread_count, "--json"
        )
    return result["best_test"]["accuracy"], init_seconds + seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directories", nargs="*", type=Path, default=[REVIEWS])
    parser.add_argument("--from", dest="encoder", help="an encoder, in place of a model from scratch")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(score_tf_idf(arguments.directories[0])))
        return
    options, differences = ["--from", arguments.encoder] if arguments.encoder else [], []
    print("| Data | TF-IDF | nntrainer | TF-IDF's time over ours |\n|---|--:|--:|--:|")
    for directory in arguments.directories:
        peer, _, peer_seconds = run(arguments.peer_python, "-m", "benchmarks.texts", "--child", directory)
        accuracy, seconds = score_init(directory, options, arguments.threads)
        differences.append(accuracy - peer["accuracy"])
        print(
            f"| {directory.name} | {peer['accuracy']:.1%} | {accuracy:.1%} | {peer_seconds / seconds:.2f} |",
            flush=True,
        )
    print(f"\nMean difference: {100 * statistics.mean(differences):+.1f} points")


if __name__ == "__main__":
    main()
