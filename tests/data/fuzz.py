"""Coverage-guided fuzzing of a reader. Needs `atheris`, and is not part of the test suite.

python -m tests.data.fuzz KIND [-max_total_time=60]
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["nntrainer_cli.data", "zipfile", "gzip"]):
    from nntrainer_cli.data.decoders import image  # noqa: F401
    from nntrainer_cli.data.sections.registry import SECTIONS
    from tests.data.specimens import SPECIMENS

    SECTIONS.import_built_ins()


def main(kind, *options):
    specimen = SPECIMENS[kind]
    with tempfile.TemporaryDirectory() as directory:
        corpus = Path(directory, "corpus")
        corpus.mkdir()
        (corpus / "specimen").write_bytes(specimen.content)
        arguments = [sys.argv[0], str(corpus), "-timeout=10", "-rss_limit_mb=1024", *options]
        atheris.Setup(arguments, lambda content: specimen.try_with(Path(directory), content))
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
