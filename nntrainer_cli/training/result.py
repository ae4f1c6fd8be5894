"""The result of a training run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nntrainer_cli.runtime.history import EpochRecord, fields_to_json
from nntrainer_cli.runtime.metrics import Metrics


@dataclass(frozen=True, slots=True)
class TrainResult:
    """`train`, `valid` and `test` are of the last weights. `steps` counts the updates of this call alone."""

    engine: str
    steps: int
    step_ms: float | None
    seconds: float
    arena_bytes: int
    predicted_peak_rss_bytes: int
    peak_rss_bytes: int
    train: Metrics | None
    valid: Metrics | None
    test: Metrics | None
    #: Of the whole run, also what came before a resumption.
    history: Sequence[EpochRecord]
    stopped_early: bool = False
    #: The number of the signal that ended the run before its time.
    signal: int | None = None
    #: For a language model: all tokens of the samples, over the time of the updates.
    tokens_per_s: float | None = None
    #: The epoch with the best validation result, which `save_best_path` keeps, and that result.
    best_epoch: int | None = None
    best_valid: Metrics | None = None
    #: The test result of the best epoch. It is known if those weights are the last, or if `train` has saved them.
    best_test: Metrics | None = None
    settings: dict[str, Any] | None = None

    def to_json(self) -> dict[str, Any]:
        return fields_to_json(self) | {"history": [record.to_json() for record in self.history]}
