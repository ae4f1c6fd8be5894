"""The data sections of a model file, taken together."""

import copy
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nntrainer_cli.config.section import Entry, Section, SourceLocation
from nntrainer_cli.data.batcher import InferenceBatch
from nntrainer_cli.data.dataset import Data, Dataset, Signature, Texts
from nntrainer_cli.data.disk_arrays import CHUNK_BYTES
from nntrainer_cli.data.keys.stored import Part
from nntrainer_cli.data.limits import MAX_CLASS_NAME_CHARACTERS
from nntrainer_cli.data.preprocessing import Preprocessing, split_head_items
from nntrainer_cli.data.sections.registry import SECTIONS
from nntrainer_cli.data.sections.section import DataSection
from nntrainer_cli.data.splitting.split import Splitter
from nntrainer_cli.data.suffixes import (
    AUDIO_SUFFIXES,
    IMAGE_SUFFIXES,
    PLAIN_TABLE_SUFFIXES,
    TABLE_SUFFIXES,
    get_table_suffix,
)
from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.system import overheads
from nntrainer_cli.system.heap import release_freed_memory
from nntrainer_cli.system.memory_estimate import MemoryOverhead

if TYPE_CHECKING:
    from nntrainer_cli.data.caller_data import RecordBatches
    from nntrainer_cli.data.splitting.folds import Fold

SPLIT_NAMES = ("train", "valid", "test")
_TYPE_BY_SUFFIX = {
    **dict.fromkeys((".npy", ".npz"), "numpy"),
    **dict.fromkeys((suffix for suffix in TABLE_SUFFIXES if suffix.count(".") == 1), "csv"),
    **dict.fromkeys((".dat", ".raw", ".bin"), "file"),
    **dict.fromkeys(IMAGE_SUFFIXES, "images"),
    **dict.fromkeys(AUDIO_SUFFIXES, "sound"),
}
#: The keys that spell out what a section would find in its data.
_KEYS_OF: dict[Part, str] = {
    "columns": "'features'",
    "statistics": "'mean' and 'std'",
    "classes": "'classes'",
}


def _open_split(
    train: DataSection,
    files: ExitStack,
    known: Preprocessing,
    seed: int,
    clusters_duplicates: bool | None,
    fold: Fold | None,
) -> tuple[Dataset, Dataset, Preprocessing]:
    """Return both sides of `valid_split`, and `known` with the state that reproduces them."""
    fraction = train.valid_split or (fold and 1 / fold.total)
    assert fraction
    if clusters_duplicates is None:
        clusters_duplicates = "split_seed" not in known.source or "split_duplicates" in known.source
    splitter = Splitter(fraction, known.source.get("split_seed", seed), clusters_duplicates, fold)
    sides, known = train.open_split(files, splitter), known.drop_parts(["split"])
    sides[1].is_split_off = not fold
    state = {"split_seed": splitter.seed}
    if splitter.dropped_count:
        cause = (
            f"{splitter.dropped_count} row(s) are not trained on, since a validation group has copies of them"
        )
        warn(train.about("valid_split", cause))
    if splitter.has_duplicates and clusters_duplicates:
        state["split_duplicates"] = True
    elif splitter.has_duplicates:
        cause = "the weights were trained on a split with copies on both sides, so validation metrics are too good"
        warn(train.about("valid_split", f"{cause}; a new run keeps copies on one side"))
    return *sides, replace(known, source={**known.source, **state})


def _get_size_bytes(path: Path) -> float:
    """Return infinity for a pipe, a directory or a pattern."""
    return os.path.getsize(path) if os.path.isfile(path) else math.inf


class DataSections:
    """Checks the keys at once, and touches no file until asked to open one."""

    def __init__(self, sections: Mapping[str, Section], signature: Signature) -> None:
        self.signature, self._capacity = signature, (False, 0, 0, 0)
        self._sections: dict[str, DataSection] = {}
        for split_name in SPLIT_NAMES:
            if split_name in sections:
                self._sections[split_name] = self._create(sections[split_name], split_name, ("train",))
        train = self._sections.get("train")
        for split_name, section in self._sections.items():
            if split_name == "train":
                section.check()
                continue
            for key in filter(section.given, section.training_keys):
                if key == "valid_split":
                    raise section.error(key, "belongs in [train_set]")
                warn(section.about(key, "no effect outside [train_set]"))
            if (section.buffer_size or 1) > 1 and train and (train.buffer_size or 1) == 1:
                warn(section.about("buffer_size", "no effect here; set it in [train_set]"))
            copy.copy(section).adopt(self._get_written_preprocessing())
        if train and train.valid_split and "valid" in self._sections:
            raise train.error("valid_split", "there is also a validation section; keep one")
        self._index_sections()

    def _index_sections(self) -> None:
        train = self._sections.get("train")
        self.split_names = tuple(
            split_name
            for split_name in SPLIT_NAMES
            if split_name in self._sections or (split_name == "valid" and train and train.valid_split)
        )
        self.training_section = train
        self.drop_last = bool(train and train.drop_last)
        self.false_alarm_rate: float | None = getattr(train, "false_alarm_rate", None)
        self.buffer_size = train.buffer_size if train else None

    def _create(self, ini_section: Section, split_name: str, lenders: Iterable[str]) -> DataSection:
        """A section that also has the format keys of the first section of its type among `lenders`."""
        type_name = ini_section.text("type").lower()
        for lender in map(self._sections.get, lenders):
            if lender and lender.section.text("type").lower() == type_name:
                entries = lender.section.only(*lender.format_keys).entries | ini_section.entries
                ini_section = replace(ini_section, entries=entries)
                break
        section = SECTIONS.create(ini_section)
        if self.signature.text and type_name != "text":
            raise ini_section.error("type", "a language model reads 'type = text'")
        if type_name == "text" and not self.signature.text:
            raise ini_section.error("type", "text needs a model with a next_token layer")
        section.bind(self.signature, split_name)
        return section

    def within(
        self, budgeted: bool, idle_bytes: int = 0, worker_count: int = 0, worker_bytes: int = 0
    ) -> DataSections:
        """The same sections, for a run with or without a budget, under which less is set aside for images.

        `idle_bytes` are counted in the predicted peak, and not in use while the data is opened. So are
        `worker_count` decoding threads of `worker_bytes` each.
        """
        sections = copy.copy(self)
        sections._capacity = budgeted, idle_bytes, worker_count, worker_bytes
        return sections

    def with_records(self, records: Mapping[str, RecordBatches]) -> DataSections:
        """Return sections that read a caller's `records`, by split name, with the keys of the model file.

        Of the file's own sets only the validation set stays, unless `records` has one.
        """
        first = next(iter(self._sections.values()), None)
        if not (first and first.accepts_records):
            actual = f"has 'type = {first.section.text('type')}'" if first else "is missing"
            raise InputError(
                f"rows, data frames and texts are read with the keys of a [train_set] of tables or texts, and the "
                f"model's {actual}; pass arrays and labels"
            )
        sections = copy.copy(self)
        sections._sections = {name: each for name, each in self._sections.items() if name != "test"}
        for split_name, batches in records.items():
            section = copy.copy(first)
            if split_name != first.split_name:
                section = self._create(first.section.only("type", "path"), split_name, (first.split_name,))
            section.records = batches
            if "valid" in records:
                section.valid_split = None
            sections._sections[split_name] = section
        sections._index_sections()
        return sections

    def augmentation(self) -> dict[str, Any]:
        """The keys of [train_set] that change a sample from epoch to epoch."""
        train = self._sections.get("train")
        keys = ("flip", "shift", "crop", "flip_vertical", "zoom", "brightness", "time_shift", "noise")
        return {key: value for key in keys if (value := getattr(train, key, None))}

    def describe_preprocessing(self, preprocessing: Preprocessing) -> dict[str, Any]:
        """Return the keys of `preprocessing`. Lists of `HEAD:VALUE` items keep the spelling of [train_set]."""
        keys = {key: value for key, value in preprocessing.to_keys().items() if value != []}
        for key in keys.keys() & {"head_classes", "head_labels"}:
            written = getattr(self.training_section, key, ())
            if split_head_items(written) == split_head_items(keys[key]):
                keys[key] = written
        return keys

    def kept_columns(self) -> tuple[str, ...]:
        """Those that a table named on the command line passes on to the predictions."""
        tables = [section for section in self._sections.values() if "keep" in section.format_keys]
        return tuple(getattr(tables[-1], "keep", ())) if tables else ()

    def dense_labels(self, paths: Iterable[Path] = ()) -> frozenset[str]:
        """The labels that the loss could take as class ids, and that some set or path does not give so."""
        sections = self._get_counted_sections(paths) if self.signature.class_labels else []
        return self.signature.class_labels.intersection(
            name for each in sections for name in each.get_dense_labels()
        )

    def _get_counted_sections(self, paths: Iterable[Path]) -> list[DataSection]:
        # The largest path stands for its type. The memory of a table that is not plain text depends on the file.
        by_type = {
            path
            if get_table_suffix(path).lower() not in ("", *PLAIN_TABLE_SUFFIXES)
            else self.type_of(path): path
            for path in sorted(paths, key=_get_size_bytes)
        }
        sections = [*self._sections.values(), *map(self._create_for_path, by_type.values())]
        return [
            self._adopt(r, Preprocessing() if r.split_name == "train" else self._get_written_preprocessing())
            for r in sections
        ]

    def _get_written_preprocessing(self) -> Preprocessing:
        """As far as the keys of [train_set] settle it."""
        return self._sections["train"].get_preprocessing() if "train" in self._sections else Preprocessing()

    def memory_overheads(self, paths: Iterable[Path] = ()) -> list[MemoryOverhead]:
        """For reading the sections, and any of `paths`."""
        sections = self._get_counted_sections(paths)
        if not sections:
            return []
        imports = {type(section): section.estimate_import_bytes() for section in sections}
        splits = any(section.valid_split for section in sections)
        # An open set keeps those of its arrays in memory that fit one chunk.
        arrays = (len(sections) + splits) * (len(self.signature.inputs) + len(self.signature.labels) + 1)
        compares_samples = splits or len(self._sections) > 1
        reading_bytes = (
            max(sum(imports.values()), overheads.SPOOL_IMPORT_BYTES * compares_samples)
            + max(each.estimate_resident_bytes() + each.estimate_decoding_bytes() for each in sections)
            + arrays * CHUNK_BYTES
        )
        opening_bytes = max(section.estimate_opening_bytes() for section in sections)
        if compares_samples and not any(section.covers_duplicate_search for section in sections):
            reading_bytes += overheads.DUPLICATE_SEARCH_CODE_BYTES
            opening_bytes = max(opening_bytes, overheads.DUPLICATE_SEARCH_BYTES)
        return [
            MemoryOverhead("data readers", reading_bytes),
            MemoryOverhead("opening the data", opening_bytes, True),
        ]

    def estimate_workers(self, paths: Iterable[Path] = ()) -> tuple[int, int | None]:
        """Return the memory of one worker, or 0 if neither the sections nor `paths` can use one, and their maximum."""
        sections = self._get_counted_sections(paths)
        features = (each.create_decoding_features() for each in sections)
        sizes = (sum(feature.estimate_memory().worker_bytes for feature in each) for each in features)
        read_ahead_bytes = max((each.estimate_read_ahead_bytes() for each in sections), default=0)
        if decoding_bytes := max(sizes, default=0):
            return max(decoding_bytes + overheads.DECODING_THREAD_BYTES, read_ahead_bytes), None
        return read_ahead_bytes, 1

    def names_overhead(self, stored: Preprocessing | None) -> MemoryOverhead:
        """For writing out every class's name once, as a table or as JSON. Unknown names count as the longest."""
        sections = list(self._sections.values())
        names = (stored and stored.get_head().get("classes")) or next(
            (r.classes for r in sections if r.classes), ()
        )
        if names:
            characters = len(names) * max(map(len, names))
        else:
            classes = sum(dims.width for dims in self.signature.labels.values())
            characters = (
                classes * MAX_CLASS_NAME_CHARACTERS * any(section.finds_classes for section in sections)
            )
        return MemoryOverhead("class names", overheads.BYTES_PER_CLASS_NAME_CHARACTER * characters)

    def _adopt(self, section: DataSection, preprocessing: Preprocessing) -> DataSection:
        section = section.with_capacity(*self._capacity)
        section.adopt(preprocessing)
        return section

    def for_training(self, stored: Preprocessing) -> Preprocessing:
        """What training keeps of the preprocessing of its starting weights. `open` fits the rest."""
        train = self._sections["train"]
        kept = stored.drop_parts(train.refit)
        if (kept.keys, kept.lost) != (stored.keys, stored.lost):
            parts = " and ".join(dict.fromkeys(train.refit))
            warn(train.about("refit", f"the {parts} are fitted again, as asked, not taken from the weights"))
        self._report_lost(kept)
        return kept

    def for_use(self, stored: Preprocessing, seed: int = 0) -> Preprocessing:
        """How to treat new input: as `stored` says and, where it says nothing, as the first section's keys do."""
        if not self._sections:
            return stored
        self._report_lost(stored)
        first = self._adopt(next(iter(self._sections.values())), stored)
        if not (stored.keys or stored.lost):  # Nothing was trained, so nothing can be contradicted.
            first.fit_preprocessing(seed)
        return stored.merge(first.get_preprocessing())

    def _report_lost(self, stored: Preprocessing) -> None:
        """Today's data need not be what the weights were trained on, so it cannot stand in for their record."""
        first = next(iter(self._sections.values()))
        lost = sorted(stored.lost & first.get_unfitted_parts())
        if not lost:
            return
        cause = f"{stored.origin} has no stored preprocessing, so its {' and '.join(lost)} are not known"
        hint = (
            f"restore its record (a .bin has it in NAME.bin.json), write {', '.join(_KEYS_OF[part] for part in lost)} "
            f"in [{first.section.name}], or train with 'refit = {', '.join(lost)}'"
        )
        if "statistics" in lost:
            raise first.error("normalize", f"{cause}; {hint}")
        warn(first.about(None, f"{cause}, and each file is taken as it comes; {hint}"))

    def open(
        self,
        seed: int,
        known: Preprocessing | None = None,
        split_names: Collection[str] | None = None,
        clusters_duplicates: bool | None = None,
        fold: Fold | None = None,
    ) -> Data:
        """Open and check the sets of `split_names` (by default all). The training set settles what is not `known`.

        `clusters_duplicates` is that of the `Splitter`. By default the split is the one that `known` was trained on.
        With `fold`, the sets are its two sides of the training section, as `train` and `valid`.
        """
        available = SPLIT_NAMES[:2] if fold else self.split_names
        requested = [name for name in available if split_names is None or name in split_names]
        known = known or Preprocessing()
        sets: dict[str, Dataset] = {}
        with ExitStack() as opened:
            train = self._sections.get("train")
            if train and any(
                split_name == "train" or split_name not in self._sections for split_name in requested
            ):
                known = known.drop_parts(["files"] if train.valid_split else ["files", "split"])
                train = self._adopt(train, known)
                files = opened.enter_context(ExitStack())
                if train.valid_split or fold:
                    if known.origin and "split_seed" not in known.source and "train" not in requested:
                        cause = f"{known.origin} has no stored split, so it may have trained on these"
                        warn(train.about("valid_split", f"{cause}; score it on a [test_set], or with --data"))
                    sets["train"], sets["valid"], known = _open_split(
                        train, files, known, seed, clusters_duplicates, fold
                    )
                else:
                    sets["train"] = train.open(files, bool(self.signature.labels))
                sets["train"].augmentation, sets["train"].seed = train.create_augmentation(), seed
                known = train.get_preprocessing().merge(known)
            for split_name in requested:
                if split_name not in sets:
                    section = self._adopt(self._sections[split_name], known)
                    sets[split_name] = section.open(
                        opened.enter_context(ExitStack()), bool(self.signature.labels)
                    )
                    known = known if "train" in sets else known.merge(section.get_preprocessing())
            self._warn_shared_samples({name: sets[name] for name in requested})
            opened.pop_all()
        release_freed_memory()
        return Data({split_name: sets[split_name] for split_name in requested}, known)

    def _warn_shared_samples(self, sets: Mapping[str, Dataset]) -> None:
        """Count the copies across `sets`. Sections that name the same path do so on purpose, and count once."""
        names_by_path: dict[object, str] = {}
        for name, section in self._sections.items():
            if name in sets:
                names_by_path.setdefault(section.get_data_key() if section.given("path") else name, name)
        names = list(names_by_path.values())
        if len(names) < 2:
            return
        from nntrainer_cli.data.splitting.overlap import count_shared_samples

        counts = count_shared_samples([sets[name] for name in names])
        for (first, earlier), (second, name) in combinations(enumerate(names), 2):
            if count := counts[first, second]:
                cause = (
                    f"{count} of its {sets[name].samples} samples are copies of samples in the {earlier} set"
                )
                warn(self._sections[name].about("path", f"{cause}, so its metrics are too good; remove them"))

    def section_reading(self, path: Path) -> str | None:
        """The name of a section that reads this file, or would if it existed."""
        return next(
            (section.section.name for section in self._sections.values() if section.reads_file(path)), None
        )

    def type_of(self, path: Path) -> str:
        """The format of a file named on the command line, by its name or else by the sections."""
        if self.signature.text:
            return "text"
        if self.holds_texts(path):
            return "tags" if self.signature.token_labels else "sentences"
        if self.signature.box_labels and _TYPE_BY_SUFFIX.get(path.suffix.lower()) not in ("numpy", "file"):
            return "boxes"
        kinds = {section.section.text("type").lower() for section in self._sections.values()}
        if "files" in kinds and (str(path) == "-" or get_table_suffix(path)):
            return "files"
        if (os.path.isdir(path) or str(path) == "-") and ("sound" in kinds or self.signature.sample_rate):
            return "sound"
        if os.path.isdir(path) and getattr(self.training_section, "directory_column", None):
            return "csv"
        if os.path.isdir(path) or path.suffix.lower() in IMAGE_SUFFIXES:
            return "masks" if self.signature.pixel_labels else "images"
        if str(path) == "-" or get_table_suffix(path):
            return "csv"
        if path.suffix.lower() in _TYPE_BY_SUFFIX:
            return _TYPE_BY_SUFFIX[path.suffix.lower()]
        if re.search(r"[-._](idx\d?|ubyte)\b", path.name.lower()):
            return "idx"
        for section in self._sections.values():
            kind = section.section.text("type").lower()
            if kind != "file" or (section.path.suffix == path.suffix):  # Any bytes would pass as raw samples.
                return kind
        raise InputError(
            f"{path}: cannot tell the format from the name; expected a directory, an IDX file "
            f"or one of {', '.join(_TYPE_BY_SUFFIX)}"
        )

    @property
    def accepts_texts(self) -> bool:
        """Whether an input may be given as raw text, which `feed_texts` encodes."""
        return bool(self.signature.sentences)

    def holds_texts(self, path: Path) -> bool:
        """Whether `path` is read as raw texts, as opposed to arrays of token ids."""
        return self.accepts_texts and _TYPE_BY_SUFFIX.get(path.suffix.lower()) not in ("numpy", "file")

    def is_sentence(self, given: str) -> bool:
        """Whether an input of a model of texts is a text itself: it has several words, and names no file."""
        is_file = os.path.lexists(given) or Path(given).suffix.lower() in (*_TYPE_BY_SUFFIX, ".txt")
        return self.accepts_texts and len(given.split()) > 1 and not is_file

    def feed_texts(self, texts: Texts, preprocessing: Preprocessing, batch: InferenceBatch) -> None:
        self.create_section_for(Path("-"), preprocessing).feed_texts(texts, batch)

    def _create_for_path(self, path: Path) -> DataSection:
        location = SourceLocation(Path())
        entries = {"type": Entry(self.type_of(path), location), "path": Entry(str(path), location)}
        return self._create(Section("", location, entries), "", reversed(SPLIT_NAMES))

    def create_section_for(self, path: Path, preprocessing: Preprocessing) -> DataSection:
        """A section for a file named on the command line, which treats it as training did."""
        return self._adopt(self._create_for_path(path), preprocessing)

    def open_path(self, path: Path, preprocessing: Preprocessing) -> Data:
        """Open labelled data that is named on the command line, as the test set. The caller closes the result."""
        section = self.create_section_for(path, preprocessing)
        with ExitStack() as opened:
            dataset = section.open(opened.enter_context(ExitStack()), True)
            opened.pop_all()
        return Data({"test": dataset}, preprocessing.merge(section.get_preprocessing()))
