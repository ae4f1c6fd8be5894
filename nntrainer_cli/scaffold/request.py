"""What `init` was asked for."""

import os
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from nntrainer_cli.config.ini import plain_name
from nntrainer_cli.config.section import Entry, Section, SourceLocation
from nntrainer_cli.data.classes import sorted_classes
from nntrainer_cli.data.sources.directory import DirectoryListing
from nntrainer_cli.errors import InputError

TASK_NAMES = (
    "classify",
    "regress",
    "forecast",
    "anomaly",
    "detect",
    "locate",
    "tag",
    "similarity",
    "preference",
)
_SET_NAMES = {"train": ("train", "training"), "valid": ("valid", "val", "validation"), "test": ("test",)}


@dataclass(frozen=True)
class Request:
    """None leaves the choice to `init`."""

    data: Path
    directory: Path
    label: str | None = None
    task: str | None = None
    #: Empty if no column identifies an entity.
    group: str | None = None
    window: int | None = None
    horizon: int | None = None
    #: Of `--horizon FIRST..LAST`.
    first_step: int | None = None
    #: Of `--from`.
    pretrained: str | None = None
    #: A template file, or the model whose template it is.
    chat_template: str | None = None
    memory_budget: int | None = None
    #: Keys to write whatever is decided, by `section.key`.
    overrides: Mapping[str, str] = field(default_factory=dict)
    force: bool = False
    #: The keys of [train_set] that reading the data has shown to be needed.
    detected: Mapping[str, str] = field(default_factory=dict)

    @property
    def model_path(self) -> Path:
        return self.directory / "model.ini"

    @property
    def import_directory(self) -> Path:
        """Where the model of `--from` goes, if it is in another format."""
        return self.directory / "pretrained"

    @property
    def tokenizer_directory(self) -> Path:
        """Where the tokenizer of `--from` is copied to, with the template of `--chat-template`."""
        return self.directory / "tokenizer"

    @property
    def data_name(self) -> str:
        return self.data.resolve().name

    def accept(self, what: str, *options: str, tasks: tuple[str, ...] = ("classify",)) -> None:
        """Reject any option but these, which are named as the fields are. `what` is the kind of data."""
        for name in ("label", "group", "window", "horizon", "pretrained", "chat_template"):
            if getattr(self, name) is not None and name not in options:
                option = "from" if name == "pretrained" else name.replace("_", "-")
                raise InputError(f"--{option} does not apply to {what}")
        if self.task and self.task not in tasks:
            expected = f"; expected {' or '.join(tasks)}" if tasks else ""
            raise InputError(f"--task {self.task} does not apply to {what}{expected}")

    def overridden(self, section: str) -> dict[str, str]:
        targets = ((plain_name(target).rpartition("."), text) for target, text in self.overrides.items())
        keys = {key: text.strip() for (name, _, key), text in targets if name == section}
        return {**self.detected, **keys} if section == "train_set" else keys

    def train_section(self, **keys: str) -> Section:
        """For a reader that looks at the data as [train_set] will: these keys, and those of `--set`."""
        location = SourceLocation(Path("--set"))
        entries = {key: Entry(text, location) for key, text in (keys | self.overridden("train_set")).items()}
        return Section("train_set", location, entries).without("text", "pair")  # which only one reader has

    def written(self, path: Path) -> str:
        """As the model file names it: relative, so that the two can move together, unless they lie far apart."""
        real, home = os.path.realpath(path.parent) + os.sep + path.name, os.path.realpath(self.directory)
        real = os.path.normpath(real)
        return real if os.path.commonpath([real, home]) == os.sep else os.path.relpath(real, home)

    def sets(self, *suffixes: str) -> dict[str, Path]:
        """By role. A directory may hold `train`, `valid` and `test`, as directories or with one of these suffixes."""
        names = {entry.name.lower(): entry for entry in self.data.iterdir()} if self.data.is_dir() else {}
        found = {
            split_name: names[stem + suffix]
            for split_name, stems in _SET_NAMES.items()
            for stem in stems
            for suffix in ("", *suffixes)
            if stem + suffix in names and (suffix or names[stem].is_dir())
        }
        return found if "train" in found else {"train": self.data}


def list_classes(listing: DirectoryListing, root: Path) -> tuple[list[Path], list[str]]:
    """Return the class directories under `root` and the sorted class names."""
    directories = list(listing.filled_directories(root))
    if (count := len(directories)) < 2:
        raise InputError(
            f"{root}: expected a directory of {listing.kind.noun}s for each class, and found {count}"
        )
    return directories, sorted_classes([unicodedata.normalize("NFC", path.name) for path in directories])
