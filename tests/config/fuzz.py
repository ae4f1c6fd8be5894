"""Coverage-guided fuzzing of model files, up to the plan. Needs `atheris`, and is not part of the test suite.

python -m tests.config.fuzz [-max_total_time=60]
"""

import sys
import tempfile
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(
    include=["nntrainer_cli.config", "nntrainer_cli.graph", "nntrainer_cli.layers"]
):
    from nntrainer_cli import Model, NNTrainerError
    from tests.samples import MODEL
    from tests.support import ROOT


def plan(path, content):
    path.write_bytes(content)
    with warnings.catch_warnings(action="ignore"), suppress(NNTrainerError):
        Model.load(path).memory_report()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryDirectory() as directory:
        for number, text in enumerate([MODEL, *map(Path.read_text, ROOT.glob("configs/*.ini"))]):
            lines = (line.partition("#")[0].strip() for line in text.splitlines())
            Path(corpus, str(number)).write_text("\n".join(filter(None, lines)))
        atheris.Setup(
            [sys.argv[0], corpus, "-timeout=20", *sys.argv[1:]], partial(plan, Path(directory, "m.ini"))
        )
        atheris.Fuzz()
