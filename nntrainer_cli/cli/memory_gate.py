"""`inspect-memory --baseline`: failing a build whose plan has grown."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from nntrainer_cli.config.values import format_size
from nntrainer_cli.errors import InputError
from nntrainer_cli.memory.report import MemoryReport

_LISTED = 20


@dataclass(frozen=True)
class Gate:
    """It compares arenas, which are exact, and not predicted peaks, which depend on the Python installed."""

    path: Path
    arena_bytes: int
    bytes_by_layer: dict[str, int]
    max_growth: float

    @staticmethod
    def read(path: Path, max_growth: str) -> Gate:
        percentage = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)\s*%|0", max_growth.strip())
        if not percentage:
            raise InputError(f"--max-growth {max_growth}: expected a percentage with its sign, such as 2%")
        try:
            baseline = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"{path}: cannot read the baseline: {error}") from None
        match baseline:
            case {"arena_bytes": int(arena), "bytes_by_layer": dict(layers)} if arena > 0 and all(
                isinstance(size, int) for size in layers.values()
            ):
                return Gate(path, arena, layers, float(percentage[1] or 0) / 100)
        raise InputError(f"{path}: expected the output of 'nntrainer inspect-memory --json'")

    def judge(self, report: MemoryReport) -> str | None:
        """What is wrong, if anything."""
        if report.arena_bytes <= self.arena_bytes * (1 + self.max_growth):
            return None
        before = self.bytes_by_layer
        grown = {name: size - before.get(name, 0) for name, size in report.bytes_by_layer.items()}
        names = sorted((name for name in grown if grown[name] > 0), key=lambda name: -grown[name])
        lines = [
            f"the arena grew by {report.arena_bytes / self.arena_bytes - 1:.1%} over {self.path}, from "
            f"{format_size(self.arena_bytes)} to {format_size(report.arena_bytes)}; {self.max_growth:.1%} is allowed",
            *(
                f"  {name or '(model)'}: +{format_size(grown[name])}{'' if name in before else ' (new)'}"
                for name in names[:_LISTED]
            ),
        ]
        return "\n".join(lines + ([f"  and {len(names) - _LISTED} more layers"] if names[_LISTED:] else []))
