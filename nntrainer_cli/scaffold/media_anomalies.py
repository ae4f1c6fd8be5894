"""`init --task anomaly` for a directory of images or of audio clips."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.features.audio import AudioFeature
from nntrainer_cli.data.features.image import ImageFeature
from nntrainer_cli.data.sections.flagged_directories import NORMAL_DIRECTORIES
from nntrainer_cli.data.sources.anomaly_paths import ANOMALY, flag_files
from nntrainer_cli.data.sources.directory import DirectoryListing, FileKind
from nntrainer_cli.errors import InputError
from nntrainer_cli.scaffold import audio, images
from nntrainer_cli.scaffold.audio import LOOKED_AT, Hearing, described
from nntrainer_cli.scaffold.images import input_for
from nntrainer_cli.scaffold.logs import choose_false_alarm_rate
from nntrainer_cli.scaffold.networks import SIZES, add_input
from nntrainer_cli.scaffold.pretrained import Backbone
from nntrainer_cli.scaffold.request import Request
from nntrainer_cli.scaffold.template import ModelTemplate, Noted
from nntrainer_cli.scaffold.training import VALID_SHARE, add_training, create_template

#: With fewer samples, a larger fraction is held out for the threshold.
_FEW_SAMPLES, _FEW_VALID_SHARE = 800, 0.25
_MIN_FILES = 4


@dataclass
class _NormalFiles:
    request: Request
    sets: dict[str, Path]
    #: A few of the training files, from all over the directory.
    examples: list[Path]
    count: int
    anomaly_count: int

    @staticmethod
    def find(request: Request, kind: FileKind) -> _NormalFiles:
        sets, names = request.sets(), request.overridden("train_set").get("normal")
        normal = [name.strip() for name in names.split(",")] if names else NORMAL_DIRECTORIES
        examples: list[Path] = []
        count, anomaly_count, stride = 0, 0, 1
        for path, flag in flag_files(DirectoryListing(kind), sets["train"], normal):
            if flag == ANOMALY:
                anomaly_count += 1
                continue
            if not count % stride:
                examples.append(path)
            count += 1
            if len(examples) == LOOKED_AT:
                examples, stride = examples[::2], 2 * stride
        if count < _MIN_FILES:
            raise InputError(
                f"{sets['train']}: has {count} normal {kind.noun}(s) and {anomaly_count} anomalies; expected at least "
                f"{_MIN_FILES} normal ones. --set train_set.normal=NAME names their directory"
            )
        return _NormalFiles(request, sets, examples, count, anomaly_count)

    def create_template(self, data_type: str, description: str, sample_count: int) -> ModelTemplate:
        share = _FEW_VALID_SHARE if sample_count < _FEW_SAMPLES else VALID_SHARE
        rate = choose_false_alarm_rate(share * sample_count)
        template = create_template(
            self.request,
            f"Finds what is unlike the normal files of {self.request.data_name}.",
            {
                "data": f"{self.count} normal files, as {description}",
                "task": f"find anomalies, with false alarms on {rate.value:.0%} of the normal samples",
            },
            data_type,
            self.sets,
            false_alarm_rate=rate,
            valid_split=None if "valid" in self.sets else share,
        )
        if self.anomaly_count:
            template.left_out[f"{self.anomaly_count} file(s)"] = "which are anomalies, and serve only eval"
        return template


def _add_score(template: ModelTemplate, target: str) -> None:
    remark = "the score is their mean squared difference"
    template.add("score", type="reconstruction_error", input_layers=Noted(f"output, {target}", remark))


def _add_autoencoder(template: ModelTemplate, target: str, size: int, width: int) -> None:
    """For the flat section `target`, of `size` values."""
    template.add("encode", type="fully_connected", unit=width, activation="relu")
    template.add(
        "bottleneck", type="fully_connected", unit=Noted(16, "too few to pass on what it has not seen")
    )
    template.add("decode", type="fully_connected", unit=width, activation="relu")
    template.add("output", type="fully_connected", unit=size, weight_initializer="zeros")
    _add_score(template, target)


def _create_image_templates(request: Request) -> Iterator[ModelTemplate]:
    request.accept("a directory of photos", "pretrained", tasks=("anomaly",))
    files = _NormalFiles.find(request, ImageFeature.import_decoder(InputError))
    dims, backbone = input_for(files.examples), Backbone.of(request)
    dims = backbone.input_dims if backbone else dims
    for divisor, batch_divisor in SIZES:
        template = files.create_template("images", f"{dims} (channels, height, width)", files.count)
        if backbone:
            template.add("train_set", **backbone.get_pixel_keys(), **backbone.get_framing_keys())
            backbone.add_training(template, files.count, 8, batch_divisor, "")
            backbone.add_layers(template)
            target = template.add("features", type="layer_normalization", axis=3, trainable="false")
            features = backbone.model.graph.features().output_dims[0]
            _add_autoencoder(
                template, target, features.channel if features.channel > 1 else features.width, 128
            )
            backbone.finish(template)
            template.decided["model"] = f"an autoencoder of the features of {request.pretrained}"
        else:
            batch_size = (32 if files.count > 500 else 16) // batch_divisor
            add_training(template, files.count, batch_size, "", 0.001, epochs=(10, 60))
            add_input(template, dims, "channels:height:width")
            _add_autoencoder(template, template.add("pixels", type="flatten"), dims.size, 64 // divisor)
            template.decided["model"] = "an autoencoder of the pixels, trained from scratch"
        yield template


def _create_audio_templates(request: Request) -> Iterator[ModelTemplate]:
    request.accept("a directory of audio files", tasks=("anomaly",))
    files = _NormalFiles.find(request, AudioFeature.import_decoder(Origin(str(request.data)).error))
    examples = described(files.examples)
    hearing = Hearing.of(examples, True)
    part_count = statistics.median(seconds for _, seconds in examples) / hearing.seconds
    is_split = part_count > 2
    sample_count = files.count * (math.ceil(part_count) if is_split else 1)
    for divisor, batch_divisor in SIZES:
        template = files.create_template(
            "sound", f"{hearing.seconds:g} s of mono at {hearing.rate} Hz", sample_count
        )
        long_clips = Noted("split" if is_split else "loudest", "of a file that is longer than the input")
        template.add("train_set", long_clips=long_clips)
        add_training(template, sample_count, 16 // batch_divisor, "", epochs=(10, 50))
        band_count, width = hearing.add_spectrogram(template), 128 // divisor
        template.add("bands", type="permute", direction="3,1,2")
        statistics_keys = {"axis": 1, "momentum": 0.9, "trainable": "false", "update_statistics": True}
        target = template.add("standardized", type="batch_normalization", **statistics_keys)
        template.add("encode", type="conv1d", filters=width, kernel_size=5, padding="same", activation="relu")
        bottleneck = Noted(min(8, band_count // 3), "too few to pass on what it has not heard")
        template.add("bottleneck", type="conv1d", filters=bottleneck, kernel_size=1)
        template.add("decode", type="conv1d", filters=width, kernel_size=1, activation="relu")
        template.add("output", type="conv1d", filters=band_count, kernel_size=1)
        _add_score(template, target)
        template.decided["model"] = "an autoencoder of each frame of a mel spectrogram, trained from scratch"
        yield template


def recognises(request: Request) -> bool:
    return request.task == "anomaly" and (audio.recognises(request) or images.recognises(request))


def create_templates(request: Request) -> Iterator[ModelTemplate]:
    return (_create_audio_templates if audio.recognises(request) else _create_image_templates)(request)
