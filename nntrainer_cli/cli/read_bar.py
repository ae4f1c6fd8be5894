"""The progress bar of a long read. It is drawn without tqdm, whose import would raise the minimum budget."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from nntrainer_cli.cli.output import status_line
from nntrainer_cli.config.values import format_size
from nntrainer_cli.data.progress import ReadProgress, progress_hook

#: From the first report to the first drawing, and between drawings.
DELAY_SECONDS, INTERVAL_SECONDS = 0.5, 0.1
_BAR_CELLS, _MAX_NAME_CHARACTERS = 20, 24


def format_progress(progress: ReadProgress) -> str:
    name, unit, done, total = progress
    total = total() if callable(total) else total
    if len(name) > _MAX_NAME_CHARACTERS:
        name = f"...{name[3 - _MAX_NAME_CHARACTERS :]}"
    counts = (min(done, total), total) if total else (done,)
    amount = "/".join(format_size(count) if unit == "bytes" else f"{count:,}" for count in counts)
    amount += "" if unit == "bytes" else f" {unit}"
    if not total:
        return f"{name}: {amount}"
    cells = "#" * (_BAR_CELLS * counts[0] // total)
    return f"{name}: {100 * counts[0] // total:3}% |{cells:{_BAR_CELLS}}| {amount}"


@contextmanager
def show_read_progress(is_enabled: bool) -> Iterator[None]:
    """Draw what the sources report, if standard error is a terminal. The bar is erased on exit."""
    deadline: float | None = None

    def draw_bar(progress: ReadProgress) -> None:
        nonlocal deadline
        if deadline is None:
            deadline = time.monotonic() + DELAY_SECONDS
        if time.monotonic() >= deadline:
            status_line.draw(format_progress(progress))
            deadline = time.monotonic() + INTERVAL_SECONDS

    is_shown = is_enabled and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    with progress_hook.set(draw_bar if is_shown else None):
        try:
            yield
        finally:
            status_line.erase()
