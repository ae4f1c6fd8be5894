"""The data of a search. It is opened once, and again only for a trial that changes how it is read."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import Data, DataSections, Dataset
from nntrainer_cli.data.disk_arrays import Spool
from nntrainer_cli.data.splitting.folds import Fold
from nntrainer_cli.errors import InputError, quietly
from nntrainer_cli.jobs.persistence.preprocessing import of_backbones
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tuning.architecture import get_window

_FOLD_COUNT = 5
#: A larger validation set ranks trials well enough alone.
_MAX_FOLDED_VALID_SAMPLES = 1500
#: To compare windows, the position of each validation sample is held in memory.
_MAX_ALIGNED_SAMPLES = 1 << 15
MAX_OPEN_VARIANTS = 4


def get_data_key(model: CompiledModel) -> Hashable:
    """Models with equal keys read the same samples with the same preprocessing."""
    sections = tuple(
        (name, key, each.text(key)) for name, each in model.file.data.items() for key in sorted(each.entries)
    )
    signature = model.signature
    return (
        sections,
        tuple(signature.inputs.values()),
        tuple(signature.labels.values()),
        signature.text,
        signature.sentences,
    )


def _get_window_ends(dataset: Dataset, window: int) -> Array:
    """Return the row after each sample's window, which identifies its label whatever the window is."""
    assert dataset.selection
    ends: Array = np.concatenate([starts[:, 0] for _, starts in dataset.selection.chunks()]) + window
    return ends


@dataclass
class Variant:
    """The sets of the models that have one data key."""

    data: Data
    #: The sets of each fold. The first are those of `train`, and all have its preprocessing.
    folds: list[Mapping[str, Dataset]] = field(default_factory=list)

    def get_sets(self, fold: int) -> dict[str, Dataset]:
        """Return copies, whose read-ahead blocks go with them."""
        return {name: replace(dataset) for name, dataset in self.folds[fold].items()}


class TrialData:
    """Gives every trial the validation samples of `model`, which `sections` read."""

    def __init__(self, model: CompiledModel, sections: DataSections, seed: int, is_budgeted: bool) -> None:
        self._model, self._seed, self._is_budgeted = model, seed, is_budgeted
        self._first = Variant(sections.open(seed, sections.for_training(of_backbones(model))))
        #: In the order of their opening.
        self._variants = {get_data_key(model): self._first}
        #: If windows are compared: the ends of those that every trial is validated on.
        self._window_ends: Array | None = None
        self.fingerprint = {name: each.fingerprint() for name, each in self._first.data.sets.items()}
        self.fold_count = 1
        train, valid = self._first.data.sets.values()
        self.valid_sample_count = valid.samples
        is_cheap = get_window(model) == 1 and all(each.feature.is_tabular for each in train.inputs)
        if train.select_fold and is_cheap and valid.samples <= _MAX_FOLDED_VALID_SAMPLES:
            self.fold_count = _FOLD_COUNT

    def close(self) -> None:
        for variant in self._variants.values():
            variant.data.close()

    def _open_variant(self, model: CompiledModel) -> Variant:
        if (key := get_data_key(model)) not in self._variants:
            if len(self._variants) == MAX_OPEN_VARIANTS:
                self._variants.pop(list(self._variants)[1]).data.close()
            with quietly():
                sections = model.data.within(self._is_budgeted)
                self._variants[key] = Variant(
                    sections.open(self._seed, sections.for_training(of_backbones(model)))
                )
        return self._variants[key]

    def select_windows(self, models: Mapping[int, CompiledModel]) -> list[int]:
        """Return the windows of `models` that can be validated on the same labels, and settle those labels.

        They are the validation samples of the longest window that leaves at least half of them. A shorter window
        takes the last rows of each, provided that its own split holds them out too.
        """
        own_window, valid = get_window(self._model), self._first.data.sets["valid"]
        if valid.samples > _MAX_ALIGNED_SAMPLES or not valid.selection:
            return [own_window]
        ends = {own_window: _get_window_ends(valid, own_window)}
        for window, model in models.items():
            with suppress(InputError):  # The series are too short for it.
                other = self._open_variant(model).data.sets["valid"]
                if other.checksums == valid.checksums and other.samples <= 2 * _MAX_ALIGNED_SAMPLES:
                    ends[window] = _get_window_ends(other, window)
        stride = getattr(self._model.data.training_section, "stride", 1)

        def is_held_out(rows: Array, window: int) -> bool:
            preceding = np.searchsorted(ends[window], rows, "right") - 1
            return bool(((preceding >= 0) & (rows - ends[window][preceding] < stride)).all())

        longest = max(
            window
            for window, rows in ends.items()
            if 2 * len(rows) >= valid.samples and is_held_out(rows, own_window)
        )
        self._window_ends, self.fold_count = ends[longest], 1
        return sorted(window for window in ends if window <= longest and is_held_out(ends[longest], window))

    def _align_validation(self, valid: Dataset, window: int) -> Dataset:
        """Return `valid` with the samples that all trials share. Raises InputError if it has other samples."""
        first = self._first.data.sets["valid"]
        if self._window_ends is not None and valid.selection and valid.checksums == first.checksums:
            if np.array_equal(_get_window_ends(valid, window), self._window_ends):
                return valid
            (spool := Spool(valid.files)).write((self._window_ends - window).data)
            return replace(valid, selection=spool.array(valid.selection.origin, np.int64), label_history=None)
        keys = ("samples", "selection", "classes", "tokens")
        if any(valid.fingerprint().get(key) != self.fingerprint["valid"].get(key) for key in keys):
            raise InputError("it changes the validation samples, so its metric would not be comparable")
        return valid

    def get_variant(self, model: CompiledModel) -> Variant:
        """Raises InputError if `model` cannot be validated on the same samples as the others."""
        variant = self._open_variant(model)
        if variant.folds:
            return variant
        train, valid = variant.data.sets.values()
        folds = [{"train": train, "valid": self._align_validation(valid, get_window(model))}]
        try:
            for number in range(self.fold_count - 1):
                assert train.select_fold
                with quietly():
                    training, held_out = train.select_fold(Fold(number, self.fold_count - 1, "training"))
                folds.append(
                    {"train": replace(train, selection=training), "valid": replace(valid, selection=held_out)}
                )
        except InputError:  # There are too few groups.
            if self._first.folds:
                raise
            self.fold_count = 1
        variant.folds += folds[: self.fold_count]
        return variant
