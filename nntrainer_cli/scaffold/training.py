"""The sections that say how to train, and on what."""

import math
from collections.abc import Mapping
from pathlib import Path

from nntrainer_cli.scaffold.request import Request
from nntrainer_cli.scaffold.template import ModelTemplate, Noted

VALID_SHARE = 0.15


def create_template(
    request: Request,
    title: str,
    decided: dict[str, str],
    data_type: str,
    sets: Mapping[str, Path],
    /,
    **keys: object,
) -> ModelTemplate:
    """Return a template with its data sections. Without a validation set, one is split off.

    `keys` go to [train_set], from which the others take them.
    """
    template = ModelTemplate(title, dict(decided))
    for split_name, path in sets.items():
        template.add(f"{split_name}_set", type=data_type, path=request.written(path))
    template.add("train_set", **keys)
    if "valid" not in sets and "valid_split" not in keys:
        template.add("train_set", valid_split=VALID_SHARE)
    share = float(template.sections["train_set"].get("valid_split", 0))
    template.decided.setdefault("validation", f"{share:.0%} of the samples" if share else str(sets["valid"]))
    if "test" in sets:
        template.decided["test"] = str(sets["test"])
    return template


def add_training(
    template: ModelTemplate,
    samples: int,
    batch_size: int,
    loss: str,
    rate: float = 0.003,
    updates: int = 2000,
    epochs: tuple[int, int] = (8, 60),
    weight_decay: float = 0.01,
) -> None:
    """About so many `updates`, within these bounds on the `epochs`, at a rate that falls over the whole run."""
    batches = math.ceil(
        samples * (1 - float(template.sections["train_set"].get("valid_split", 0))) / batch_size
    )
    last_epoch = min(max(math.ceil(updates / batches), epochs[0]), epochs[1])
    patience = max(4, last_epoch // 3)
    template.add(
        "Model",
        epochs=last_epoch,
        batch_size=batch_size,
        loss=loss,
        early_stopping_patience=Noted(patience, "epochs without a lower validation loss"),
        save_best_path=Noted("model.safetensors", "what infer and eval use"),
        save_path=Noted("last.safetensors", "what --resume continues from"),
    )
    template.add("Optimizer", type="adamw", weight_decay=weight_decay)
    template.add(
        "LearningRateScheduler",
        type=Noted("linear", "the rate falls over all epochs of the run"),
        max_learning_rate=rate,
        min_learning_rate=f"{rate / 50:.2g}",
    )
    template.decided["training"] = f"at most {last_epoch} epochs in batches of {batch_size}, keeping the best"
