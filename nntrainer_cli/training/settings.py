"""The settings that are in force during a run, for its result and its log."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nntrainer_cli.config.properties import Configurable
from nntrainer_cli.config.section import Section
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.training.loop import LoopSettings

_LONGEST_TEXT = 200


def _values(part: Configurable, keys: Iterable[str]) -> dict[str, Any]:
    """Without paths, so that the record does not depend on where a run is kept."""
    values = {key: getattr(part, key) for key in keys}
    return {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in values.items()
        if value is not None and not isinstance(value, Path)
    }


def _texts(section: Section, keys: Iterable[str]) -> dict[str, str]:
    return {key: section.text(key)[:_LONGEST_TEXT] for key in keys}


def settings_in_force(run: Run, loop: LoopSettings) -> dict[str, Any]:
    """The options, the written keys of [Model] and [train_set], the optimizer and its rate with their defaults,
    and each key of a layer that overrides the file.
    """
    plan, model = run.plan, run.plan.model
    found = _values(model.settings, filter(model.settings.given, model.settings.properties())) | {
        "epochs": loop.last_epoch,
        "steps": loop.steps,
        "batch_size": plan.workload.batch_size,
        "seed": run.seed,
        "shuffle": loop.shuffle,
        "engine": plan.engine.describe(),
        "threads": plan.engine.threads,
        "ranks": plan.workload.ranks,
        "memory_budget": plan.memory_options.budget_bytes,
    }
    if rates := model.rate_schedule:
        kind = rates.section.text("type", type(rates).__name__).lower()
        found["schedule"] = {"type": kind} | _values(rates, rates.properties())
    if optimizer := model.optimizer:
        own = (key for key in optimizer.properties() if key not in ("learning_rate", "warmup_steps"))
        found["optimizer"] = {"type": optimizer.section.text("type", "adam").lower()} | _values(
            optimizer, own
        )
    if data := model.file.data.get("train"):
        found["train_set"] = _texts(data, data.without("path", "masks").entries)
    found["layers"] = {
        section.name: _texts(section, keys)
        for section in model.file.layers
        if (keys := [key for key, entry in section.entries.items() if entry.location.line is None])
    }
    return {key: value for key, value in found.items() if value not in (None, {})}
