"""What `init` reports."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class InitResult:
    #: The model file.
    model: Path
    #: What was decided, by topic, and what of the data is not used, with the reason.
    decided: Mapping[str, str]
    left_out: Mapping[str, str]
    parameters: int
    predicted_peak_rss_bytes: int
    #: The model file of the trained model that was replaced, if there was one.
    previous: Path | None = None
