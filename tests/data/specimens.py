"""A small valid file of each format, and what must hold when any bytes stand in its place."""

import io
import warnings
from dataclasses import dataclass, field

import numpy as np
import soundfile
from PIL import ExifTags, Image

from nntrainer_cli.errors import InputError
from tests.data.sources.formats import WRITERS, to_csv
from tests.data.support import idx_bytes, load_all, sections, signature, stream

X = np.arange(6 * 12, dtype=np.uint8).reshape(6, 3, 2, 2)
Y = np.arange(6, dtype=np.uint8) % 2


def _saved(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def _image(kind, mode="RGB", **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image = Image.fromarray(X.reshape(4, 6, 3)).convert(mode)
    return _saved(lambda file: image.save(file, kind, exif=exif, **options))


def _audio(kind):
    return _saved(lambda file: soundfile.write(file, X.reshape(-1, 2) / 99, 22050, format=kind))


@dataclass
class Specimen:
    name: str
    content: bytes
    keys: dict
    beside: dict = field(default_factory=dict)
    shape: str = "3:2:2"

    def try_with(self, directory, content):
        """How many of training and inference accept `content`. They may only fail with an InputError."""
        for name, data in (self.beside | {self.name: content}).items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(data)
        model, keys = signature(self.shape, "2"), {"path": self.name, "valid_split": 0.5} | self.keys
        uses = (
            lambda: [
                array for arrays in load_all(directory, model, train=keys)[0].values() for array in arrays
            ],
            lambda: stream(sections(directory, model, train=keys), directory / self.name)[:1],
        )
        accepted = 0
        for use in uses:
            try:
                with warnings.catch_warnings(action="ignore"):
                    arrays = use()
            except InputError:
                continue
            assert all(np.isfinite(array).all() for array in arrays)
            accepted += 1
        return accepted


_NUMPY, _IDX = {"type": "numpy"}, {"type": "idx", "labels": "y"}
_IMAGES, _OTHER_CLASS = {"type": "images", "path": "p"}, {"p/b/b.png": _image("PNG")}
_AUDIO = {"type": "sound", "path": "p"}
_ROWS = "".join(f'{n / 4},-{n}e1,"{"ab"[n // 4 % 2]}",u{n // 4}\n' for n in range(16))
_TABLE = f"A title\r\nx, y,label,unit\n{_ROWS}".encode()
_COLUMNS = {"x": [n / 4 for n in range(16)], "y": list(range(16)), "label": ["a", "b"] * 8}
_TWO_COLUMNS = {"type": "csv", "features": "x, y"}

SPECIMENS = {
    "raw": Specimen(
        "d.dat", np.hstack([X.reshape(6, -1), np.eye(2)[Y]])[:5].astype("<f4").tobytes(), {"type": "file"}
    ),
    "npy": Specimen(
        "d.npy",
        _saved(lambda file: np.save(file, np.asfortranarray(X, np.float32))),
        _NUMPY | {"labels": "y.npy"},
        {"y.npy": _saved(lambda file: np.save(file, Y))},
    ),
    "npz": Specimen("d.npz", _saved(lambda file: np.savez(file, x=X, y=Y)), _NUMPY),
    "packed npz": Specimen("d.npz", _saved(lambda file: np.savez_compressed(file, x=X, y=Y)), _NUMPY),
    "idx": Specimen("d.idx", idx_bytes(X), _IDX, {"y": idx_bytes(Y)}),
    "packed idx": Specimen("d.idx.gz", idx_bytes(X, True), _IDX, {"y": idx_bytes(Y)}),
    "csv": Specimen("d.csv", _TABLE, {"type": "csv", "features": "x, y", "normalize": "true"}, shape="2"),
    "windows": Specimen(
        "d.csv", _TABLE, {"type": "csv", "features": "x, y", "group": "unit", "window": 3}, shape="2:1:3"
    ),
    **{
        suffix: Specimen(f"d{suffix}", write(_COLUMNS), _TWO_COLUMNS, shape="2")
        for suffix, write in WRITERS.items()
        if suffix != ".csv"
    },
    "no header": Specimen(
        "d.csv",
        _ROWS.encode(),
        _TWO_COLUMNS | {"header": "false", "column_names": "x, y, label, unit"},
        shape="2",
    ),
    "row names": Specimen(
        "d.csv", to_csv({"": [0] * 16} | _COLUMNS)[1:], _TWO_COLUMNS | {"row_names": "true"}, shape="2"
    ),
    "jpeg": Specimen("p/a/a.jpg", _image("JPEG", progressive=True), _IMAGES, _OTHER_CLASS),
    "png": Specimen("p/a/a.png", _image("PNG", "RGBA"), _IMAGES, _OTHER_CLASS),
    "wav": Specimen("p/a/a.wav", _audio("WAV"), _AUDIO, {"p/b/b.wav": _audio("WAV")}, "20"),
    "flac": Specimen("p/a/a.flac", _audio("FLAC"), _AUDIO, {"p/b/b.wav": _audio("WAV")}, "20"),
    "bmp": Specimen("p/a/a.bmp", _image("BMP"), _IMAGES, _OTHER_CLASS),
}
