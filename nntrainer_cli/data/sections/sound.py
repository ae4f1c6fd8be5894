"""`type = sound`, and the audio feature of any section."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from typing import Literal

import numpy as np

from nntrainer_cli.config.properties import prop
from nntrainer_cli.data.batcher import InferenceBatch
from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.data.decoders.amplitude import get_max_amplitude
from nntrainer_cli.data.disk_arrays import DiskArray, Spool
from nntrainer_cli.data.features.audio import DEFAULT_SAMPLE_RATE, AudioFeature
from nntrainer_cli.data.features.scaling import Scaling
from nntrainer_cli.data.keys.media import AudioKeys
from nntrainer_cli.data.locations import SampleLocation
from nntrainer_cli.data.pipelines.files import store_batches, stream_files
from nntrainer_cli.data.pipelines.series import Series
from nntrainer_cli.data.sections.flagged_directories import FlaggedDirectorySection
from nntrainer_cli.data.sections.registry import register_section
from nntrainer_cli.data.sections.section import DataSection
from nntrainer_cli.data.sources.directory import FileKind
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.data.splitting.split import Splitter, chunk_indices, select_sides
from nntrainer_cli.errors import warn


def create_audio_feature(
    section: DataSection, scaling: Scaling, column: str, directory: str = "."
) -> AudioFeature:
    """Return the feature that the `AudioKeys` of `section` describe."""
    assert isinstance(section, AudioKeys)
    dims, model_rate = scaling.transform.dims, section.signature.sample_rate
    rate = section.sample_rate or model_rate or DEFAULT_SAMPLE_RATE
    if dims.height != 1:
        raise section.get_origin(section.path.name).error(
            f"audio needs an input of channels:1:samples, such as 1:1:{rate}, but the model's is {dims}"
        )
    if model_rate and rate != model_rate:
        subject = "the audio is read" if section.given("sample_rate") else "the weights were trained"
        raise section.error(
            "sample_rate", f"{subject} at {rate} Hz, but the model has sample_rate = {model_rate}"
        )
    if section.time_shift * rate >= dims.width:
        raise section.error("time_shift", f"expected seconds, less than the input's {dims.width / rate:g}")
    max_amplitude = get_max_amplitude(section.max_amplitude, section.scale)
    return AudioFeature(column, scaling, rate, directory, section.time_shift, section.noise, max_amplitude)


def _locate_clips(sample_rate: int, rows: SourceBatch) -> list[SampleLocation]:
    return [SampleLocation(str(rows["path"][0]), time=round(rows["start"][0] / sample_rate, 6))]


def _count_clips(batches: Iterable[SourceBatch], lengths: Spool) -> Iterator[SourceBatch]:
    """Pass on `batches` of one clip each, and write each file to `lengths` as a group of a `Series`."""
    for _, clips in groupby(batches, lambda batch: batch["path"][0]):
        clip_count = 0
        for clip in clips:
            clip_count += 1
            yield clip
        lengths.write(struct.pack("=qq", clip_count, True))


@register_section("sound")
class SoundSection(AudioKeys, FlaggedDirectorySection):
    """Audio files that soundfile reads, in a directory per class. The model's input is `channels:1:samples`."""

    format_keys = ("long_clips",)
    feature_type, noun = AudioFeature, "clips"

    long_clips: Literal["loudest", "split"] = prop(
        "loudest", doc="Of a file that is longer than the input: use its loudest part, or all its parts."
    )

    def check(self) -> None:
        for key in filter(self.given, ("flip", "shift")):
            raise self.error(key, "is for images; audio has 'time_shift' and 'noise'")
        super().check()

    def create_feature(self) -> AudioFeature:
        return create_audio_feature(self, self.create_scaling(), "clip")

    def import_decoder(self) -> FileKind:
        return AudioFeature.import_decoder(self.get_origin(self.path.name).error)

    def open(self, files: ExitStack, labelled: bool) -> Dataset:
        return self._store_clips(files, labelled)[0]

    def _store_clips(self, files: ExitStack, labelled: bool) -> tuple[Dataset, DiskArray]:
        """Return the set, and the number of clips in each file."""
        root, feature, length = self.locate_path(), self.create_feature(), self.input_dims.width
        origin, lengths = self.get_origin(root), Spool(files)
        with self.list_files(root) as listing:
            from nntrainer_cli.data.sources.audio import AudioSource

            paths, labels = self.open_source(root, listing, labelled)
            hop = length if self.long_clips == "split" else 0
            source = AudioSource(paths, feature.decoder, length, hop, worker_count=self.worker_count)
            batches = _count_clips(source.read_batches(1), lengths)
            dataset = store_batches(
                batches,
                {"clips": (feature, origin), **labels},
                files,
                locate=partial(_locate_clips, feature.sample_rate),
            )
        dataset.skipped_rows = listing.skipped_count
        if source.long_file_count and not self.given("long_clips"):
            warn(
                origin.about(
                    f"{source.long_file_count} file(s), such as {source.first_long_file}, are far longer than the "
                    f"input, and only their loudest {length / feature.sample_rate:g} s is used; "
                    "set 'long_clips' to 'split' or 'loudest'"
                )
            )
        return dataset, lengths.array(origin, np.int64, (2,))

    def open_split(self, files: ExitStack, splitter: Splitter) -> tuple[Dataset, Dataset]:
        """Split by file, so that no part of a recording is validated while another is trained on."""
        dataset, lengths = self._store_clips(files, True)
        if lengths.samples < 2:
            raise lengths.origin.error("'valid_split' needs at least 2 files")
        self.group_by_prefix(splitter)
        series = Series(lengths, dataset.samples, lengths.samples, 1)
        classes = dataset.labels[0].array if self.classes else None
        runs = series.split_runs(dataset.inputs, classes, len(self.classes) or 1, splitter)
        sides = ((each, side) for clips, side in runs for each in chunk_indices(clips))
        return self.hold_out_anomalies(*select_sides(dataset, sides))

    def fill_batch(self, batch: InferenceBatch, labelled: bool | None) -> None:
        """A clip is treated as in training. A longer recording, or a pipe, slides past the input."""
        feature, length = self.create_feature(), self.input_dims.width
        (hop_seconds, raw_rate), rate = batch.stream_options, feature.sample_rate

        with self.list_files(self.path) as listing:
            from nntrainer_cli.data.sources.audio import AudioSource

            paths = self.open_source(self.path, listing, False)[0]
            hop = max(1, round(hop_seconds * rate) if hop_seconds else length // 4)
            source = AudioSource(
                paths, feature.decoder, length, hop, not hop_seconds, raw_rate, batch.flush, self.worker_count
            )
            stream_files(source, feature, batch, partial(_locate_clips, rate))
