"""The table of `train --profile`."""

from collections import defaultdict

from nntrainer_cli.cli.output import table
from nntrainer_cli.runtime.program import Profile


def profile_rows(seconds: Profile, steps: int) -> list[dict[str, str | float]]:
    """Time per update for each layer and phase, in order of first use."""
    groups: defaultdict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for (layer, phase, kernel), spent in seconds.items():
        groups[layer, phase][kernel] = spent
    return [
        {
            "layer": layer,
            "phase": phase,
            "ms": 1000 * sum(kernels.values()) / max(steps, 1),
            "kernels": ", ".join(kernels),
        }
        for (layer, phase), kernels in groups.items()
    ]


def profile_table(rows: list[dict[str, str | float]]) -> str:
    phases: defaultdict[str | float, float] = defaultdict(float)
    for row in rows:
        phases[row["phase"]] += float(row["ms"])
    total = sum(phases.values()) or 1.0
    lines = [(row["layer"] or "(model)", row["phase"], float(row["ms"]), row["kernels"]) for row in rows]
    lines += [("all layers", phase, ms, "") for phase, ms in phases.items()]
    body = [(layer, phase, f"{ms:.3f}", f"{ms / total:.1%}", kernels) for layer, phase, ms, kernels in lines]
    return table([("layer", "phase", "ms", "share", "kernels"), *body], left=(0, 1, 4))
