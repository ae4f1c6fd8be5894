"""`type = files`: a table whose rows name image or audio files, beside other features and several heads' labels."""

import os
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path

from nntrainer_cli.data.cells import column_key
from nntrainer_cli.data.features.audio import AudioFeature
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.features.file import FileFeature
from nntrainer_cli.data.features.image import ImageFeature
from nntrainer_cli.data.features.scaling import Scaling
from nntrainer_cli.data.features.transforms import Standardize
from nntrainer_cli.data.keys.table_inputs import FileColumnKeys
from nntrainer_cli.data.pipelines.table import TablePipeline
from nntrainer_cli.data.prefetch import Prefetcher
from nntrainer_cli.data.preprocessing import Preprocessing
from nntrainer_cli.data.sections.images import create_image_feature
from nntrainer_cli.data.sections.inheritance import resolve_pixel_scale
from nntrainer_cli.data.sections.registry import register_section
from nntrainer_cli.data.sections.section import estimate_buffer_bytes
from nntrainer_cli.data.sections.sound import create_audio_feature
from nntrainer_cli.data.sections.table import TableSection
from nntrainer_cli.data.sections.table_features import create_labels
from nntrainer_cli.data.sources.patterns import matches
from nntrainer_cli.data.sources.table import TableSource

#: The keys that have an effect only beside another.
_DEPENDENT_KEYS = {
    "features": (
        *("scale", "mean", "std", "normalize"),
        *("categories", "bins", "balance_bins", "dates", "fill_missing", "flag_missing", "ignore"),
    ),
    "pictures": (
        *("picture_mean", "picture_std", "resize", "fit", "resample"),
        *("decode_memory", "flip", "shift"),
    ),
    "sounds": ("sample_rate", "time_shift", "noise"),
}


@register_section("files")
class FileTableSection(FileColumnKeys, TableSection):
    """A table as for `csv`, with a sample in each row. Each column of files feeds an input, and `features` one more."""

    def reads_file(self, path: Path) -> bool:
        """Include an existing image or audio file whose name, with or without its suffix, ends a cell."""
        if super().reads_file(path):
            return True
        if not (path.name.lower().endswith(ImageFeature.suffixes + AudioFeature.suffixes) and path.is_file()):
            return False
        names = "|".join(map(re.escape, (path.name, path.stem)))
        mention = re.compile(rf"(?<![\w.-])({names})(?![\w./\\-])")
        for directory, tables in map(matches, self.get_candidate_paths()):
            for table in filter(os.path.isfile, map(directory.joinpath, tables)):
                with open(table, encoding=self.encoding, errors="replace") as file:
                    lines = iter(partial(file.readline, self.dialect.max_row_characters), "")
                    if any(map(mention.search, lines)):
                        return True
        return False

    def adopt(self, preprocessing: Preprocessing) -> None:
        """The statistics of weights that were trained on images alone, as a backbone's, apply to `pictures`."""
        if self.pictures:
            preprocessing = resolve_pixel_scale(self, preprocessing, ("picture_mean", "picture_std"))
        stored, image = preprocessing.get_input("array"), preprocessing.get_input("image")
        has_columns = any(map(preprocessing.keys.get, ("pictures", "sounds", "features")))
        if self.pictures and "scale" in stored and not has_columns:
            factor = 255 * (stored["scale"] or (1,))[0]
            state = {key: image[key] for key in ("resize", "fit", "resample") if key in image}
            state["picture_mean"] = tuple(value / factor for value in stored.get("mean") or (0,))
            state["picture_std"] = tuple(value / factor for value in stored.get("std") or (1,))
            preprocessing = preprocessing.drop_parts(["statistics"]).update_input("image", state)
        super().adopt(preprocessing)

    def check(self) -> None:
        if not (self.pictures or self.sounds or self.text):
            raise self.error(None, "name the columns of files in 'pictures' or 'sounds', or use 'type = csv'")
        for key in ("window", "stride", "horizon", "false_alarm_rate"):
            if self.given(key) or getattr(self, key) != self.properties()[key].default:
                raise self.error(
                    key, "is for logs; a table of files has a sample in each row, with its label"
                )
        for required, keys in _DEPENDENT_KEYS.items():
            for key in () if getattr(self, required) else filter(self.given, keys):
                raise self.error(key, f"is for '{required}', and there are none")
        super().check()
        create_labels(self)
        for feature in self.create_decoding_features() if self.is_training else ():
            self.keep_state(feature)

    def create_text_inputs(self) -> dict[str, Feature]:
        return {}

    def _match_inputs(self) -> tuple[list[str], str | None]:
        """Return the input of each column of files, and that of `features`. Names decide, and then shapes."""
        columns, sentences = (*self.pictures, *self.sounds), self.signature.sentences
        text_input = sentences.input if sentences and self.text else None
        inputs = {name: dims for name, dims in self.signature.inputs.items() if name != text_input}
        if len(inputs) != len(columns) + bool(self.features):
            beside = " beside its text_input" if text_input else ""
            raise self.error(
                "features",
                f"the model has {len(inputs)} input(s){beside}; expected one for each of the {len(columns)} "
                "column(s) of files, and one more only with 'features'",
            )
        by_alias = {column_key(alias): name for name in inputs for alias in self.signature.names_of(name)}
        matched = [by_alias.pop(column_key(column), None) for column in columns]
        free = [name for name in inputs if name not in matched]
        table_input = min(free, key=lambda name: inputs[name].size) if self.features else None
        free = sorted(
            (name for name in free if name != table_input), key=lambda name: inputs[name].height == 1
        )
        return [name or free.pop(0) for name in matched], table_input

    def get_table_input(self) -> str | None:
        return self._match_inputs()[1]

    def _create_image(self, column: str, name: str) -> ImageFeature:
        dims = self.signature.inputs[name]
        self.check_statistics(dims, "picture_mean", "picture_std")
        scaling = Scaling(Standardize(dims, 1 / 255, self.picture_mean, self.picture_std))
        return create_image_feature(self, scaling, bool(self.picture_std), column, directory=self.folder)

    def _create_audio(self, column: str, name: str) -> AudioFeature:
        return create_audio_feature(
            self, Scaling(Standardize(self.signature.inputs[name])), column, self.folder
        )

    def _create_own_inputs(self) -> dict[str, Feature]:
        """Return the features of the columns that each feed an input of their own."""
        inputs, names = self.create_text_inputs(), iter(self._match_inputs()[0])
        for columns, create in ((self.pictures, self._create_image), (self.sounds, self._create_audio)):
            inputs |= {name: create(column, name) for column, name in zip(columns, names, strict=False)}
        return inputs

    def create_inputs(self) -> dict[str, Feature]:
        return super().create_inputs() | self._create_own_inputs()

    def create_pipeline(self, source: TableSource, labelled: bool) -> TablePipeline:
        pipeline = super().create_pipeline(source, labelled)
        for feature in pipeline.inputs.values():
            if isinstance(feature, FileFeature):
                feature.import_decoder(partial(self.error, "path"))
        pipeline.preload_batches = partial(
            Prefetcher(self.worker_count).preload_batches, list(pipeline.inputs.values())
        )
        return pipeline

    def create_decoding_features(self) -> Collection[Feature]:
        return self._create_own_inputs().values()

    def estimate_resident_bytes(self) -> int:
        shapes = [each.dims for each in self.create_decoding_features() if isinstance(each, FileFeature)]
        return (
            super().estimate_resident_bytes()
            + 2048 * sum(dims.width for dims in list(self.signature.labels.values())[1:])
            + sum(estimate_buffer_bytes([dims]) for dims in shapes)
        )
