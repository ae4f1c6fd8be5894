"""The model file that `import` and `init` would write for a language model, from its config alone."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from nntrainer_cli.errors import warn
from nntrainer_cli.interchange.huggingface.config_only import assume_checkpoint
from nntrainer_cli.interchange.huggingface.hub import locate_metadata
from nntrainer_cli.interchange.huggingface.importing import convert_checkpoint
from nntrainer_cli.interchange.ini_text import ini_bytes
from nntrainer_cli.scaffold.text import DEFAULT_BATCH_SIZE, DEFAULT_LENGTH, DEFAULT_RANK
from nntrainer_cli.scaffold.training import VALID_SHARE


@contextmanager
def assume_job(source: Path, storage: str | None, rank: int | None, length: int | None) -> Iterator[Path]:
    """Yield a temporary model file that tunes `source`, a Hugging Face directory or hf:OWNER/NAME.

    Its weights and data do not exist. `rank` and `length` default to those of `init`.
    With a `rank` of 0 it only generates.
    """
    checkpoint = assume_checkpoint(locate_metadata(source), str(source))
    if "tokenizer.json" not in checkpoint.files:
        warn(f"{source}: has no tokenizer.json, so the tokenizer's vocabulary is not in the estimate")
        checkpoint = replace(checkpoint, files={**checkpoint.files, "tokenizer.json": b"{}"})
    with tempfile.TemporaryDirectory() as directory:
        conversion = convert_checkpoint(checkpoint, Path(directory), storage, force=False)
        length = length or min(DEFAULT_LENGTH, conversion.graph.settings.max_length)
        sections = {"Model": {"extends": conversion.model.name, "max_length": str(length)}}
        if rank := DEFAULT_RANK if rank is None else rank:
            keys = {
                "lora_rank": rank,
                "lora_alpha": 2 * rank,
                "batch_size": DEFAULT_BATCH_SIZE,
                "clip_grad_by_norm": 1,
            }
            sections["Model"] |= {key: str(value) for key, value in keys.items()}
            sections["Optimizer"] = {"type": "adamw"}
            sections["train_set"] = {"type": "text", "path": "train.jsonl", "valid_split": str(VALID_SHARE)}
        job = Path(directory, "tuning.ini")
        for path, content in {**conversion.files, job: ini_bytes(sections, "")}.items():
            path.write_bytes(content or b"")
        yield job
