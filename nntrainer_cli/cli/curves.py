"""Has the curves of runs drawn by a process of its own, outside the trainer's memory."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nntrainer_cli.errors import InputError, RunError
from nntrainer_cli.formats.atomic import atomic_write
from nntrainer_cli.system.extras import require_extra
from nntrainer_cli.system.file_status import same_file
from nntrainer_cli.training.log import read_log

FORMATS = (".png", ".svg", ".pdf")
_CHUNK_BYTES = 64 << 10
_MAX_RUN_COUNT = 20


class Curves(NamedTuple):
    """One run."""

    name: str
    #: A record for each epoch, as in a log.
    records: Iterable[dict[str, Any]]
    stopped_early: bool = False


def parse_logs(arguments: Sequence[str], outputs: Iterable[Path | None]) -> list[Curves]:
    """Validate the logs that `arguments` name as `[NAME=]LOG`, none of which may be among the command's `outputs`."""
    if len(arguments) >= _MAX_RUN_COUNT:
        raise InputError(
            f"expected fewer than {_MAX_RUN_COUNT} logs, since more colours cannot be told apart"
        )
    runs, written = [], [*filter(None, outputs)]
    for argument in arguments:
        name, _, text = (
            ("", "", argument) if os.path.exists(argument) or "=" not in argument else argument.partition("=")
        )
        if any(same_file(Path(text), path) for path in written):
            raise InputError(
                f"{text} is both a log to plot and an output of this command; choose another name"
            )
        if not sum(1 for _ in read_log(Path(text))):
            raise InputError("the log has no epochs", location=text)
        runs.append(Curves(name or text.removesuffix(".jsonl"), read_log(Path(text))))
    return runs


def check_plot(path: Path, option: str = "--plot") -> None:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"{option} {path}: expected a name that ends in one of {', '.join(FORMATS)}")
    require_extra("matplotlib", lambda message: InputError(message, location=option))


def write_plot(path: Path, title: str, runs: Sequence[Curves]) -> None:
    """The artist reads the job from one pipe and writes the image, led by its size, to another."""
    (job_out, job_in), (image_out, image_in) = os.pipe(), os.pipe()
    command = [sys.executable, "-P", str(Path(__file__).with_name("plot_artist.py"))]
    pipes = [(os.POSIX_SPAWN_DUP2, job_out, 0), (os.POSIX_SPAWN_DUP2, image_in, 1)]
    failure = RunError(f"drawing {path} failed; no other file is affected")
    try:
        if os.waitpid(os.posix_spawn(sys.executable, command, os.environ, file_actions=pipes), 0)[1]:
            raise failure
    except OSError as error:
        raise RunError(f"{failure} ({error.strerror})") from None
    os.close(job_out)
    os.close(image_in)
    with open(image_out, "rb") as image, atomic_write(path) as file:
        with open(job_in, "w") as job:
            header = [title, path.suffix.lower()[1:], [(run.name, run.stopped_early) for run in runs]]
            print(json.dumps(header), file=job)
            for index, run in enumerate(runs):
                for record in run.records:
                    print(json.dumps([index, record]), file=job)
        size_bytes = int.from_bytes(image.read(8), "little")
        while chunk := image.read(_CHUNK_BYTES):
            file.write(chunk)
        if not size_bytes or file.tell() != size_bytes:
            raise failure
