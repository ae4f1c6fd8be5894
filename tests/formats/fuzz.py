"""Coverage-guided fuzzing of the weight readers. Needs `atheris`, and is not part of the test suite.

python -m tests.formats.fuzz KIND [-max_total_time=60]
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["nntrainer_cli"]):
    from tests.formats.specimens import content_of, try_with

if __name__ == "__main__":
    kind, *options = sys.argv[1:]
    with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryDirectory() as directory:
        Path(corpus, kind).write_bytes(content_of(kind))
        atheris.Setup(
            [sys.argv[0], corpus, "-timeout=10", *options], partial(try_with, kind, Path(directory))
        )
        atheris.Fuzz()
