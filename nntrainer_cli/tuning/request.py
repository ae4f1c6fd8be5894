"""What a search is asked to do, and what it reports."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

DEFAULT_MAX_MEMBERS, MAX_MEMBERS = 30, 100


@dataclass(frozen=True)
class ExportLimits:
    """Limits on `export --format c` with these options. None is no limit."""

    ram_bytes: int | None = None
    flash_bytes: int | None = None
    target: str = "portable"
    inference_only: bool = False

    def __bool__(self) -> bool:
        return self.ram_bytes is not None or self.flash_bytes is not None


@dataclass(frozen=True)
class TuneRequest:
    """The search ends at `time_limit_seconds` or after `trial_count` trials, whichever is first."""

    model: Path
    output_directory: Path
    time_limit_seconds: float | None = None
    trial_count: int | None = None
    #: As in `read_model_file`.
    overrides: Mapping[str, str | None] = field(default_factory=dict)
    #: By `SECTION.KEY`, where the section may be a pattern: `LOW..HIGH`, or a list of values.
    ranges: Mapping[str, str] = field(default_factory=dict)
    only_ranges: bool = False
    export_limits: ExportLimits = ExportLimits()
    max_members: int = DEFAULT_MAX_MEMBERS
    resume: bool = False
    force: bool = False
    plugins: tuple[Path, ...] = ()
    check_memory: bool = False
    #: The `time.monotonic` from which the time limit counts.
    start_time: float = field(default_factory=time.monotonic)


class Sizes(NamedTuple):
    """What the planner predicts for a model."""

    weight_bytes: int
    #: Of the process that trains it.
    peak_bytes: int
    #: Of its C export, if that has limits.
    ram_bytes: int | None = None
    flash_bytes: int | None = None


#: stopped: it was clearly behind an earlier trial. rejected: the planner did not let it train.
#: skipped: it would not have ended in time. unfinished: the time ran out.
type Status = Literal["complete", "stopped", "rejected", "failed", "skipped", "unfinished"]


@dataclass(frozen=True)
class TrialRecord:
    #: Trial 0 is the untouched model file.
    index: int
    status: Status
    #: The ranking metric, over `fold_count` folds. Only those of complete trials are comparable.
    value: float | None
    fold_count: int
    sizes: Sizes | None
    #: The values that differ from the model file, by the name of their dimension.
    settings: Mapping[str, Any]
    reason: str = ""

    def to_json(self) -> dict[str, Any]:
        record = asdict(self)
        del record["sizes"]
        return record | (self.sizes._asdict() if self.sizes else {})


@dataclass(frozen=True)
class TuneResult:
    model: Path
    weights: Path
    table: Path
    plot: Path
    metric: str
    goal: Literal["max", "min"]
    #: Of the result, and of the untouched file. They are out-of-fold if `fold_count` is above 1.
    value: float | None
    baseline_value: float | None
    fold_count: int
    #: The trial of each network in the result.
    members: Sequence[int]
    weight_bytes: int
    #: The names of the dimensions, each with its value in the model file, if it has one.
    dimensions: Mapping[str, Any]
    trials: Sequence[TrialRecord]
    seconds: float

    def to_json(self) -> dict[str, Any]:
        record = {key: str(value) if isinstance(value, Path) else value for key, value in vars(self).items()}
        return record | {"trials": [trial.to_json() for trial in self.trials]}


class TuneObserver:
    """Receives the events of a search. The methods do nothing; override those of interest."""

    def search_started(self, metric: str, fold_count: int, resumed_job_count: int) -> None: ...

    def trial_done(self, record: TrialRecord) -> None:
        """Trials are reported in order."""
