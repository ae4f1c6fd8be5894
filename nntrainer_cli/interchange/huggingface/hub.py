"""`import` of a Hugging Face model, from a directory or by a download into the Hub client's own cache."""

import glob
import os
from dataclasses import replace
from pathlib import Path

from nntrainer_cli.data.tokenizer import TOKENIZER_FILES, TOOL_TEMPLATE_FILE
from nntrainer_cli.errors import InputError, RunError
from nntrainer_cli.interchange.huggingface.directory import (
    INDEX_FILE,
    WEIGHTS_FILE,
    read_config,
    weight_paths,
)
from nntrainer_cli.interchange.huggingface.family import any_family_of
from nntrainer_cli.interchange.huggingface.importing import import_checkpoint, read_directory
from nntrainer_cli.interchange.ir.result import ImportResult
from nntrainer_cli.interchange.registry import HUB_PREFIX
from nntrainer_cli.system.extras import require_extra

#: The HTTP client overflows on a timeout that does not fit a C int of milliseconds.
_MAX_TIMEOUT_SECONDS = 86400
_METADATA_PATTERNS = (
    *TOKENIZER_FILES,
    TOOL_TEMPLATE_FILE,
    INDEX_FILE,
    "added_tokens.json",
    "vocab.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "*sentence_*.json",
    "*_Pooling/config.json",
    "*_Normalize/config.json",
)


def download_files(repository: str, *patterns: str) -> Path:
    """Download the files of `repository` that match the glob `patterns`, and return the snapshot's directory.

    `repository` is OWNER/NAME, or OWNER/NAME@REVISION with a branch, a tag or a commit.
    """
    name, separator, revision = repository.partition("@")
    if separator and not revision:
        raise InputError(f"hf:{repository}: expected a branch, a tag or a commit after '@'")
    require_extra("huggingface_hub")
    os.environ.setdefault("HF_HUB_DISABLE_XET", "1")  # that downloader buffers hundreds of megabytes
    from huggingface_hub import constants, errors, snapshot_download

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        return Path(
            snapshot_download(name, revision=revision or None, allow_patterns=list(patterns), max_workers=2)
        )
    except Exception as error:  # the library passes on the exceptions of its HTTP client
        is_input_error = isinstance(error, errors.HFValidationError | errors.HfHubHTTPError)
        cause = " ".join(str(error).split())
        raise (InputError if is_input_error else RunError)(
            f"hf:{repository}: cannot download it: {cause:.400}"
        ) from error


def download_model(repository: str) -> Path:
    """Return the model's directory. The weights are downloaded only if the architecture is supported."""
    directory = download_files(repository, *_METADATA_PATTERNS)
    config = read_config(directory)
    any_family_of(config).describe(config)
    config.finish()
    # A branch may move between two downloads. The directory is named after the commit.
    pinned = f"{repository.partition('@')[0]}@{directory.name}"
    download_files(pinned, WEIGHTS_FILE)
    missing_shards = [glob.escape(path.name) for path in weight_paths(directory) if not path.exists()]
    return download_files(pinned, *missing_shards) if missing_shards else directory


def _get_repository(source: Path) -> str | None:
    name = source.as_posix()
    return name.removeprefix(HUB_PREFIX) if name.startswith(HUB_PREFIX) else None


def locate_metadata(source: Path) -> Path:
    """Return the directory with the config and the tokenizer of `source`. No weights are downloaded."""
    repository = _get_repository(source)
    return source if repository is None else download_files(repository, *_METADATA_PATTERNS)


def import_pretrained(source: Path, target: Path, force: bool, quantize: str | None = None) -> ImportResult:
    """`source` is a directory that Transformers saved, or hf:OWNER/NAME with an optional @REVISION."""
    if (repository := _get_repository(source)) is None:
        return import_checkpoint(read_directory(source, str(source)), target, quantize, force)
    directory = download_model(repository)
    checkpoint = read_directory(directory, HUB_PREFIX + repository.partition("@")[0])
    return import_checkpoint(replace(checkpoint, commit=directory.name), target, quantize, force)
