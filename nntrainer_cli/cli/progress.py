"""Showing a training run: bars on a terminal, one plain line an epoch elsewhere."""

import os
import sys
from collections.abc import Callable
from typing import Any

from nntrainer_cli.cli.output import print_diagnostic, status_line
from nntrainer_cli.runtime.history import EpochRecord
from nntrainer_cli.runtime.metrics import Metrics
from nntrainer_cli.runtime.progress import Progress
from nntrainer_cli.system import overheads
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.training.loop import Observer


def bar_overheads() -> list[MemoryOverhead]:
    """What importing tqdm adds."""
    return [MemoryOverhead("progress bars", overheads.PROGRESS_BAR_BYTES)] if sys.stderr.isatty() else []


def in_words(metrics: Metrics) -> str:
    """With several heads, the first one's accuracy is shown under its name alone."""
    parts = [f"loss {metrics.loss:.6g}"]
    for name, value in metrics.values.items():
        if name != "accuracy":
            parts.append(f"{name} {value:.6g}")
        elif not metrics.heads:
            parts.append(f"{name} {value:.2%}")
    heads = "; ".join(f"{name}: {in_words(head)}" for name, head in (metrics.heads or {}).items())
    return ", ".join(parts) + (f" [{heads}]" if heads else "")


class Display(Observer):
    def __init__(self) -> None:
        self._bar: Any = None
        self._speed = ""

    def resumed(self, progress: Progress | None) -> None:
        if progress is None:
            print_diagnostic("no checkpoint yet: starting afresh")
        else:
            position = (
                f"in epoch {progress.epoch + 1}" if progress.position else f"after epoch {progress.epoch}"
            )
            print_diagnostic(f"resuming {position}, at update {progress.iteration}")

    def pass_started(self, split_name: str, epoch: int, last_epoch: int, batches: int) -> None:
        self.close()
        status_line.erase()
        self._speed = ""
        if sys.stderr.isatty():
            import threading

            from tqdm import tqdm

            # Its default lock loads multiprocessing, and its monitor is one more thread.
            tqdm.set_lock(threading.RLock())
            tqdm.monitor_interval = 0
            has_epoch = split_name not in ("test", "features")
            title = f"epoch {epoch}/{last_epoch} {split_name}" if has_epoch else split_name
            # A serial console reports a size of zero, on which tqdm would draw nothing.
            columns, lines = os.get_terminal_size(sys.stderr.fileno())
            self._bar = tqdm(
                total=batches,
                desc=title,
                unit="batch",
                leave=False,
                ncols=(columns or 80) - 1,
                nrows=lines or 24,
            )

    def speed_known(self, tokens_per_s: float | None) -> None:
        self._speed = f", {tokens_per_s:.0f} tokens/s" if tokens_per_s else ""
        if tokens_per_s and self._bar is not None:  # with batches a second too, 80 columns would cut it off
            self._bar.bar_format = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"

    def batch_done(self, so_far: Callable[[], Metrics] | None) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(in_words(so_far()) + self._speed if so_far else "", refresh=False)
            self._bar.update()

    def epoch_done(self, record: EpochRecord, last_epoch: int) -> None:
        self.close()
        train = f"train {in_words(record.train)}" if record.train.samples else "before training"
        valid = f" | valid {in_words(record.valid)}" if record.valid else ""
        print_diagnostic(f"epoch {record.epoch}/{last_epoch}: {train}{valid} | {record.seconds:.1f} s")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
