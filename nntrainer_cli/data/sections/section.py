"""What all data sections share: the common keys, their checks, and the location of their files."""

import copy
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from nntrainer_cli.config.properties import Configurable
from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.augment import Augmentation
from nntrainer_cli.data.batcher import InferenceBatch
from nntrainer_cli.data.dataset import Dataset, Signature, Texts
from nntrainer_cli.data.disk_arrays import CHUNK_BYTES, Origin
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.features.scaling import Scaling
from nntrainer_cli.data.features.transforms import Standardize
from nntrainer_cli.data.keys import FIELDS
from nntrainer_cli.data.keys.common import CommonKeys
from nntrainer_cli.data.keys.stored import Part
from nntrainer_cli.data.limits import MAX_CLASS_NAME_CHARACTERS
from nntrainer_cli.data.preprocessing import Preprocessing, State, split_head_items
from nntrainer_cli.data.sections.inheritance import inherit_keys
from nntrainer_cli.data.splitting.split import Splitter, split_samples
from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.graph.pixel_grid import pixel_grid
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.system import overheads
from nntrainer_cli.system.file_status import same_file

if TYPE_CHECKING:
    from nntrainer_cli.data.caller_data import RecordBatches

#: An alias is evaluated lazily, whereas the annotations of a class with keys are read at run time.
type OptionalRecords = RecordBatches | None


def create_scaling(signature: Signature, name: str, keys: State) -> Scaling:
    """Return the scaling of the input `name` by the keys `scale` and, for the first input, `mean` and `std`."""
    index, scales = list(signature.inputs).index(name), keys.get("scale") or (1.0,)
    mean, std = ((), ()) if index else (keys.get("mean", ()), keys.get("std", ()))
    transform = Standardize(
        signature.inputs[name], scales[index % len(scales)], mean, std, signature.rounds_inputs
    )
    return Scaling(transform, signature.indices.get(name), signature.index_parts.get(name, ()))


def estimate_buffer_bytes(shapes: Iterable[Dims]) -> int:
    """Return the memory of reading samples of `shapes`: a few chunks, and copies of the largest sample."""
    return overheads.READER_BYTES + 8 * CHUNK_BYTES + 20 * max(dims.size for dims in shapes)


class DataSection(CommonKeys, Configurable):
    """The INI front end of a data set. Its keys create a source and features, and a pipeline connects them."""

    #: The keys that pass from training to the other sets and to inference: the `FIELDS` that the class inherits.
    preprocessing_keys: ClassVar[tuple[str, ...]]
    #: The resident memory of the modules that the type imports.
    import_bytes: ClassVar[int] = 0
    #: Whether the estimate of parsing also covers the search for duplicates, which follows it.
    covers_duplicate_search: ClassVar[bool] = False
    #: Whether the data names the classes.
    finds_classes: ClassVar[bool] = False
    #: Whether it can read `records`.
    accepts_records: ClassVar[bool] = False

    signature: Signature
    #: "train", "valid" or "test"; empty for a file named on the command line, which has no section.
    split_name = "train"
    #: A Python caller's data, which replaces `path`.
    records: OptionalRecords = None
    #: The argument of `adopt`.
    adopted = Preprocessing()
    #: Whether the run has a memory budget.
    is_budgeted = False
    #: Memory that opening may use beyond its estimate.
    idle_bytes = 0
    #: The threads that may decode files ahead of the reading one, and the memory that the plan has for each.
    worker_count = worker_bytes = 0

    def __init_subclass__(cls) -> None:
        """Collect the keys of all base classes."""
        cls.preprocessing_keys = tuple(key for key, field in FIELDS.items() if issubclass(cls, field.owner))
        for name in ("format_keys", "training_keys"):
            keys = (key for base in reversed(cls.__mro__) for key in vars(base).get(name, ()))
            setattr(cls, name, tuple(dict.fromkeys(keys)))

    def bind(self, signature: Signature, split_name: str) -> None:
        self.signature, self.split_name = signature, split_name

    def with_capacity(self, is_budgeted: bool, idle_bytes: int, worker_count: int, worker_bytes: int) -> Self:
        section = copy.copy(self)
        section.is_budgeted, section.idle_bytes = is_budgeted, idle_bytes
        section.worker_count, section.worker_bytes = worker_count, worker_bytes
        return section

    @property
    def is_training(self) -> bool:
        return self.split_name == "train"

    @property
    def input_dims(self) -> Dims:
        """The shape of the model's first input."""
        return next(iter(self.signature.inputs.values()))

    @property
    def label_dims(self) -> Dims:
        """The shape of the model's first label."""
        return next(iter(self.signature.labels.values()))

    # Reading

    def open(self, files: ExitStack, labelled: bool) -> Dataset:
        """Validate the data and make it readable. Whatever must be closed later is entered in `files`."""
        raise NotImplementedError

    def open_split(self, files: ExitStack, splitter: Splitter) -> tuple[Dataset, Dataset]:
        return split_samples(self.open(files, True), self.signature.classifies, splitter)

    def fill_batch(self, batch: InferenceBatch, labelled: bool | None) -> None:
        """Pass every sample's inputs to `batch`. `labelled` says whether a file that cannot tell holds labels too."""
        with ExitStack() as files:
            batch.add_all(self.open(files, False), str(self.path))

    def feed_texts(self, texts: Texts, batch: InferenceBatch) -> None:
        """As `fill_batch`, for a caller's strings. Only the sections of a model that `accepts_texts` have it."""
        raise NotImplementedError

    def encode_labels(self, table: Any, labels: Any, name: str) -> Array | None:
        """Return the labels of a caller's texts, if they depend on the tokenizer. `table` is None for strings."""
        return None

    def get_dense_labels(self) -> Collection[str]:
        """Return the labels that will not be class ids. It may read a file's header, and never fails."""
        return ()

    def create_decoding_features(self) -> Collection[Feature]:
        """Return the features that decode files or tokenize texts, whose memory is counted."""
        return ()

    def estimate_import_bytes(self) -> int:
        by_type = {
            type(each): each.estimate_memory().import_bytes for each in self.create_decoding_features()
        }
        return self.import_bytes + sum(by_type.values())

    def estimate_resident_bytes(self) -> int:
        """Return the memory of reading, without imports and decoding."""
        inputs, labels = self.signature.inputs.values(), self.signature.labels.values()
        return estimate_buffer_bytes((*inputs, *labels)) + self.estimate_class_bytes(labels)

    def estimate_read_ahead_bytes(self) -> int:
        """Return the memory of a thread that parses rows ahead, or 0 if it has none."""
        return 0

    def estimate_decoding_bytes(self) -> int:
        return sum(each.estimate_memory().resident_bytes for each in self.create_decoding_features())

    def estimate_class_bytes(self, labels: Iterable[Dims]) -> int:
        # A name may have four bytes for each character, and is kept in a few tables.
        name_bytes = 4 * MAX_CLASS_NAME_CHARACTERS + 512 if self.finds_classes else 0
        return (64 + name_bytes) * sum(
            (*(dims.width for dims in labels), *self.signature.box_labels.values())
        )

    def estimate_opening_bytes(self) -> int:
        """Return the additional memory that is released before `open` returns."""
        return max(
            (each.estimate_memory().parsing_bytes for each in self.create_decoding_features()), default=0
        )

    # Preprocessing

    def adopt(self, preprocessing: Preprocessing) -> None:
        """Treat input as the training that fitted `preprocessing` did."""
        self.adopted = preprocessing
        inherit_keys(self, preprocessing)
        self.check()

    def inherits(self, key: str) -> bool:
        """Whether training continues with the value of `key` that came with its weights."""
        return self.is_training and bool(self.adopted.keys.get(key))

    def keep_state(self, feature: Feature) -> None:
        """Take over what `feature` has fitted."""
        vars(self).update(feature.get_state())

    def get_keys(self) -> dict[str, Any]:
        """Return the preprocessing keys, with None for one that is not fitted. Training fits the empty ones too."""
        return {
            key: getattr(self, key) or (FIELDS[key].unapplied if self.is_training else None)
            for key in self.preprocessing_keys
        }

    def get_preprocessing(self) -> Preprocessing:
        return Preprocessing.from_keys(self.get_keys())

    def get_unfitted_parts(self) -> set[Part]:
        """Return the parts of the preprocessing that the keys leave to the data."""
        return set()

    def fit_preprocessing(self, seed: int) -> None:
        """Fit those parts, without keeping the data open."""

    def create_scaling(self, name: str | None = None) -> Scaling:
        """Return the scaling of the input `name`, by default the first."""
        return create_scaling(self.signature, name or next(iter(self.signature.inputs)), vars(self))

    def create_augmentation(self) -> Augmentation | None:
        """The image is the first input that has rows. Inputs and labels with its layout are moved with it."""
        if not (self.flip or self.shift):
            return None
        inputs, signature = self.signature.inputs, self.signature
        image = next((dims for dims in inputs.values() if dims.height > 1), self.input_dims)
        if self.shift >= min(image.height, image.width):
            raise self.error("shift", f"expected less than the height and width of the input {image}")
        if signature.box_labels:
            from nntrainer_cli.data.box_augmentation import BoxAugmentation

            if len(inputs) + len(signature.labels) > 2:
                raise self.error(
                    "flip" if self.flip else "shift", "boxes move only in a model of one input and label"
                )
            return BoxAugmentation(self.flip, self.shift, ())
        grids = [pixel_grid(image, d, False) if d == image or d.height > 1 else None for d in inputs.values()]
        grids += [
            pixel_grid(image, dims, signature.head(name) == "classes" or bool(self.classes))
            for name, dims in signature.labels.items()
        ]
        for name, grid in zip((*inputs, *signature.labels), grids, strict=True):
            if self.shift and grid and grid[1:3] != image[1:]:
                raise self.error(
                    "shift", f"'{name}' has another resolution than {image}, and cannot move with it"
                )
        return Augmentation(self.flip, self.shift, tuple(grids))

    # Checks

    def check(self) -> None:
        """Check the keys against the model. No file is read."""
        self.check_scaling(list(self.signature.inputs.values()))
        self.create_augmentation()
        self.check_classes()

    def check_scaling(self, inputs: list[Dims]) -> None:
        if len(self.scale) not in (0, 1, len(inputs)):
            raise self.error("scale", f"{len(self.scale)} factors for {len(inputs)} inputs")
        self.check_statistics(inputs[0], "mean", "std")

    def check_statistics(self, dims: Dims, *keys: str) -> None:
        for key in keys:
            count = len(getattr(self, key))
            if count and count not in (dims.channel, dims.size) and dims.width % count:
                raise self.error(
                    key, f"{count} values of '{key}' for the input {dims}; give one, or one per channel"
                )

    def check_classes(self) -> None:
        labels = list(self.signature.labels.values())
        if repeated := [name for name, count in Counter(self.classes).items() if count > 1]:
            raise self.error("classes", f"'{repeated[0]}' is there twice")
        if self.classes and labels:
            box_class_count = self.signature.box_labels.get(next(iter(self.signature.labels)))
            if len(self.classes) != (box_class_count or max(2, labels[0].width)):
                output_count = box_class_count or labels[0].width
                raise self.error(
                    "classes", f"{len(self.classes)} classes, but the model has {output_count} outputs"
                )
        heads = dict(zip(self.signature.head_names()[1:], labels[1:], strict=True))
        classes_by_head = split_head_items(self.head_classes)
        if classes_by_head.keys() - heads.keys():
            others = ", ".join(heads) or "none"
            raise self.error("head_classes", f"expected HEAD:CLASS; the heads after the first are: {others}")
        for head, names in classes_by_head.items():
            if not len(names) == len(set(names)) == (expected := max(2, heads[head].width)):
                raise self.error("head_classes", f"expected {expected} different classes for '{head}'")

    def require_single_input(self, data_name: str) -> None:
        inputs, labels = len(self.signature.inputs), len(self.signature.labels)
        if inputs > 1 or labels > 1:
            raise self.error(
                "path",
                f"{data_name} feed one input and one label, but the model has {inputs} and {labels}; use a NumPy file",
            )

    # Files

    def error(self, key: str | None, message: str) -> InputError:
        return super().error(key, message) if self.split_name else InputError(message)

    def get_origin(self, path: Path | str, key: str = "path") -> Origin:
        """A model file that `init` has yet to write is not named, and neither is the way from it to `path`."""
        if self.records:
            return Origin("the training rows" if self.is_training else f"the {self.split_name} rows")
        if not self.section.location.display_name:
            return Origin(str(path), partial(self.about, key))
        start, parent, rest = str(path).rpartition(f"..{os.sep}")
        path, directory = Path(os.path.realpath(start + parent), rest) if parent else Path(path), Path.cwd()
        return Origin(str(path.relative_to(directory) if path.is_relative_to(directory) else path))

    def get_candidate_paths(self, key: str = "path", item: str = "") -> tuple[Path, Path]:
        """Return the path of `key`, or of its `item`, beside the model file and under the working directory."""
        entry = self.section.entries[self._written[key]]
        typed, file = Path(os.path.expanduser(item or entry.text)), entry.location.file
        return (file.resolve() if file.is_symlink() else file).parent / typed, typed

    def find_path(self, key: str = "path", item: str = "") -> Path:
        """As `locate_path`, without a warning."""
        candidates = self.get_candidate_paths(key, item)
        return next(filter(os.path.exists, candidates), candidates[0])

    def locate_path(
        self, key: str = "path", item: str = "", exists: Callable[[Path], bool] = os.path.exists
    ) -> Path:
        """Return the first candidate path that `exists`, with a warning if it is not beside the model file."""
        if not self.split_name:
            return Path(item) if item else self.path
        beside, typed = self.get_candidate_paths(key, item)
        if exists(beside) or not exists(typed):
            return beside
        if self.section.entries[self._written[key]].location.line is not None:
            warn(
                self.about(key, "not found beside the model file; using the one under the working directory")
            )
        return typed

    def get_data_key(self) -> object:
        """Return a hashable value that is equal for sections that read the same samples."""
        return self.records or self.find_path()

    def reads_file(self, path: Path) -> bool:
        """Whether `path` is part of the section's data, or would be if it existed."""
        return self.given("path") and same_file(path, self.find_path())
