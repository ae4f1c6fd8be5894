"""`init` for a directory of audio clips for each class."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.features.audio import DEFAULT_SAMPLE_RATE, AudioFeature
from nntrainer_cli.data.sources.directory import DirectoryListing
from nntrainer_cli.data.suffixes import AUDIO_SUFFIXES, IMAGE_SUFFIXES
from nntrainer_cli.scaffold.file_names import add_prefix_split, find_shared_prefix
from nntrainer_cli.scaffold.imbalance import ClassCounts, add_class_keys
from nntrainer_cli.scaffold.networks import SIZES, Output, add_input, add_normalized_convolution, add_output
from nntrainer_cli.scaffold.request import Request, list_classes
from nntrainer_cli.scaffold.template import ModelTemplate, Noted, class_list, describe_classes
from nntrainer_cli.scaffold.training import add_training, create_template

LOOKED_AT = 100
#: In seconds. Recordings that are longer than the first are cut into parts of the second.
_LONGEST_CLIP, _PART = 4.0, 2.0
#: Beyond so many frames, they are spread further apart.
_MAX_FRAMES = 128


@dataclass(frozen=True)
class Hearing:
    """What the model takes of an audio clip."""

    rate: int
    seconds: float

    @staticmethod
    def of(described: Sequence[tuple[int, float]], may_split: bool) -> Hearing:
        """From some files' rates and lengths: long enough for nine in ten of those that are clips."""
        clips = sorted(seconds for _, seconds in described if seconds <= _LONGEST_CLIP)
        if 2 * len(clips) < len(described):
            seconds = _PART if may_split else _LONGEST_CLIP
        else:
            seconds = max(0.5, math.ceil(4 * clips[len(clips) * 9 // 10] - 0.1) / 4)
        rate = min(DEFAULT_SAMPLE_RATE, max(rate for rate, _ in described))
        return Hearing(rate, max(seconds, 128 / rate))

    @property
    def dims(self) -> Dims:
        return Dims(1, 1, round(self.rate * self.seconds))

    def augmentation(self) -> dict[str, object]:
        return {
            "time_shift": Noted(f"{self.seconds / 8:.3g}", "seconds, either way"),
            "noise": Noted(0.003, "white noise up to this RMS; full scale is 1"),
        }

    def add_spectrogram(self, template: ModelTemplate) -> int:
        """Add the input and its spectrogram, and return the number of bands."""
        size = max(64, 1 << int(0.025 * self.rate).bit_length())
        hop, bands = max(1, self.rate // 100, self.dims.width // _MAX_FRAMES), min(40, size // 6)
        add_input(template, self.dims, f"{self.seconds:g} s")
        template.add(
            "spectrogram", type="log_mel", sample_rate=self.rate, n_fft=size, hop_length=hop, n_mels=bands
        )
        return bands

    def add_layers(self, template: ModelTemplate, output: Output, divisor: int) -> None:
        """Convolutions over the spectrogram. The last spans all bands, and its strongest response in time counts."""
        bands = self.add_spectrogram(template)
        template.add("level", type="batch_normalization", axis=1, momentum=0.9)
        for number, filters in enumerate((16, 32, 64), 1):
            shape: dict[str, object] = {"kernel_size": "5,3", "stride": 2, "padding": "2,1"}
            if number == 3:
                shape = {"kernel_size": f"5,{-(-bands // 4)}", "padding": "2,0"}
            add_normalized_convolution(
                template, f"conv{number}", f"norm{number}", filters=filters // divisor, **shape
            )
        template.add("strongest", type="pooling2d", pooling="global_max", flatten=True)
        template.add("drop", type="dropout", dropout_rate=0.1)
        add_output(template, output)
        template.decided["model"] = "3 convolutions over a mel spectrogram, trained from scratch"


def described(paths: Iterable[Path]) -> list[tuple[int, float]]:
    """The rate and the length of the first few."""
    AudioFeature.import_decoder(Origin("init").error)
    from nntrainer_cli.data.decoders.audio import describe

    return [describe(path, Origin(str(path))) for path in islice(paths, LOOKED_AT)]


def recognises(request: Request) -> bool:
    """Either kind of directory may have a few files of the other."""
    suffixes = Counter(path.suffix.lower() for path in request.data.rglob("*"))
    return sum(suffixes[each] for each in AUDIO_SUFFIXES) > sum(suffixes[each] for each in IMAGE_SUFFIXES)


def create_templates(request: Request) -> Iterator[ModelTemplate]:
    request.accept("a directory of audio files")
    sets, listing = (
        request.sets(),
        DirectoryListing(AudioFeature.import_decoder(Origin(str(request.data)).error)),
    )
    directories, classes = list_classes(listing, sets["train"])
    by_class = [described(listing.files(directory)) for directory in directories]
    counts = [sum(1 for _ in listing.files(directory)) for directory in directories]
    hearing = Hearing.of([each for found in by_class for each in found], True)
    parts = [statistics.median(seconds for _, seconds in found) / hearing.seconds for found in by_class]
    splits = max(parts) > 2
    samples = sum(count * (math.ceil(n) if splits else 1) for count, n in zip(counts, parts, strict=True))
    title = f"Tells the class of an audio clip like those in {request.data_name}."
    decided = {
        "data": f"{sum(counts)} files, as {hearing.seconds:g} s of mono at {hearing.rate} Hz",
        "longer files": "cut into parts" if splits else "cut to their loudest part",
        "task": f"classify {describe_classes(classes)}",
    }
    long_clips = Noted("split" if splits else "loudest", "of a file that is longer than the input")
    keys = {"classes": class_list(classes), "long_clips": long_clips} | hearing.augmentation()
    batch_size = 32 if samples > 1000 else 16
    prefix = find_shared_prefix(listing, directories)
    for divisor, batch_divisor in SIZES:
        template = create_template(request, title, decided, "sound", sets, **keys)
        add_prefix_split(template, sets, prefix)
        add_training(template, samples, batch_size // batch_divisor, "cross", epochs=(10, 50))
        hearing.add_layers(template, Output(len(classes)), divisor)
        add_class_keys(template, ClassCounts.of_directories(classes, directories, counts))
        yield template
