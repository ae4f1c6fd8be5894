"""Directories of images or audio, which may hold normal samples and anomalies in place of classes."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np

from nntrainer_cli.config.properties import prop
from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.keys.common import AnomalyKeys
from nntrainer_cli.data.keys.stored import Part
from nntrainer_cli.data.sections.directories import DirectorySection
from nntrainer_cli.data.sources.anomaly_paths import ANOMALY, flag_files
from nntrainer_cli.data.sources.directory import DirectoryListing, DirectorySource
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.data.splitting.split import select_sides
from nntrainer_cli.ops.tensor import Array

NORMAL_DIRECTORIES = ("normal", "good", "ok", "healthy")


class _PathFlagFeature(Feature):
    def parse(self, batch: SourceBatch) -> Array:
        return np.array(batch["flag"], np.float32)[:, None]


class FlaggedDirectorySection(AnomalyKeys, DirectorySection):
    """With `false_alarm_rate`, a file's label is its flag. Anomalies are never trained on."""

    format_keys: ClassVar[tuple[str, ...]] = ("normal",)

    normal: tuple[str, ...] = prop(
        NORMAL_DIRECTORIES,
        doc="With `false_alarm_rate`, the names of the directories of normal files. Others beside them hold anomalies.",
    )

    def check(self) -> None:
        super().check()
        labels = [(self.signature.head(name), dims.size) for name, dims in self.signature.labels.items()]
        if self.false_alarm_rate and labels != [("values", 1)]:
            raise self.error(
                "false_alarm_rate", f"for {self.noun}, the model must end in reconstruction_error"
            )
        if self.is_training and self.given("normal") and not self.false_alarm_rate:
            raise self.error("normal", "is for anomalies, so it needs 'false_alarm_rate'")

    def get_unfitted_parts(self) -> set[Part]:
        return set() if self.false_alarm_rate else super().get_unfitted_parts()

    def reads_file(self, path: Path) -> bool:
        """Without classes, a file directly in `path` is read too."""
        return super().reads_file(path) or bool(
            self.false_alarm_rate
            and path.resolve().parent == self.find_path().resolve()
            and self.import_decoder().accepts(str(path))
        )

    def open_source(
        self, root: Path, listing: DirectoryListing, labelled: bool
    ) -> tuple[DirectorySource, dict[str, tuple[Feature, Origin]]]:
        if not (labelled and self.false_alarm_rate):
            return super().open_source(root, listing, labelled)
        source = DirectorySource(listing, root, ("path", "flag"), flag_files(listing, root, self.normal))
        return source, {"flags": (_PathFlagFeature(self.label_dims), self.get_origin(root))}

    def list_sample_names(self) -> Iterator[str]:
        if not self.false_alarm_rate:
            return super().list_sample_names()
        listing, root = DirectoryListing(self.import_decoder(), self.get_origin), self.find_path()
        return (str(path.relative_to(root)) for path in listing.files(root))

    def hold_out_anomalies(self, train: Dataset, valid: Dataset) -> tuple[Dataset, Dataset]:
        """Move the anomalies of a split to its validation side, where they count only for the metrics of `eval`."""
        if not self.false_alarm_rate:
            return train, valid
        flags = train.labels[0].array

        def assign_samples() -> Iterator[tuple[Array, bool]]:
            for dataset in (train, valid):
                assert dataset.selection
                normal_count = 0
                for _, indices in dataset.selection.chunks():
                    is_anomaly = flags.take(indices[:, 0])[:, 0] == ANOMALY
                    normal_count += int(np.count_nonzero(~is_anomaly))
                    yield indices[~is_anomaly, 0], dataset is valid
                    yield indices[is_anomaly, 0], True
                if not normal_count:
                    raise flags.origin.error(
                        f"has too few normal {self.noun} for both sides of 'valid_split'"
                    )

        return select_sides(train, assign_samples())
