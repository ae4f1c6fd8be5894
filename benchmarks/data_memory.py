"""Resident memory that each reader adds, at a given size of data and at ten times that, beside its promise.

python -m benchmarks.data_memory [SAMPLES]
"""

import gzip
import struct
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from nntrainer_cli.config.ini import read_ini
from nntrainer_cli.config.values import Dims
from nntrainer_cli.data import DataSections, Signature, epoch_order
from nntrainer_cli.system.heap import release_freed_memory
from nntrainer_cli.system.overheads import STARTUP_CODE_BYTES

IMAGE, BATCH = Dims(1, 16, 16), 32
#: The input's shape and the keys of [train_set].
CASES = {
    "file": (IMAGE, {"type": "file", "path": "d.dat"}),
    "numpy": (IMAGE, {"type": "numpy", "path": "d.npz", "valid_split": 0.1}),
    "idx": (IMAGE, {"type": "idx", "path": "d-images-idx3.gz"}),
    "csv": (Dims(1, 1, 3), {"type": "csv", "path": "d.csv", "normalize": "true", "valid_split": 0.1}),
    "csv, windows": (
        Dims(2, 1, 4),
        {"type": "csv", "path": "d.csv", "window": 4, "group": "unit", "valid_split": 0.1},
    ),
    **{
        suffix: (Dims(1, 1, 3), {"type": "csv", "path": f"d.{suffix}", "valid_split": 0.1})
        for suffix in ("json", "parquet", "xlsx", "csv.gz", "csv.bz2", "jsonl.xz", "json.zst", "zip")
    },
    "images": (IMAGE, {"type": "images", "path": "photos", "decode_memory": "2MiB"}),
}


def write_data(directory: Path, samples: int, kind: str, name: str) -> None:
    labels = (np.arange(samples) % 2).astype(np.uint8)
    pixels = (np.arange(samples * IMAGE.size) % 251).astype(np.uint8).reshape(samples, *IMAGE[1:])
    if kind == "file":
        np.hstack([pixels.reshape(samples, -1), np.eye(2)[labels]], dtype="<f4").tofile(directory / "d.dat")
    elif kind == "numpy":
        np.savez_compressed(directory / "d.npz", x=pixels, y=labels)
    elif kind == "idx":
        for file_name, array in (("d-images-idx3.gz", pixels), ("d-labels-idx1.gz", labels)):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (directory / file_name).write_bytes(gzip.compress(header + array.tobytes(), 1))
    elif kind == "csv":
        from tests.data.sources.formats import WRITERS

        rows = ((n % 97 + 0.5, n % 89, n % (samples // 10), "ab"[n % 2]) for n in range(samples))
        columns = dict(zip(("a", "b", "unit", "label"), map(list, zip(*rows, strict=True)), strict=True))
        (directory / name).write_bytes(WRITERS[name.removeprefix("d")](columns))
    else:
        from PIL import Image

        for index in range(samples // 10):
            path = directory / "photos" / str(index % 2) / f"{index}.{('jpg', 'png', 'bmp')[index % 3]}"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[index]).save(path)


def _status_bytes(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(key))


def read_an_epoch(model: Path, case: str) -> None:
    """In a fresh process: print what opening the data and one shuffled epoch add, and what was promised."""
    dims = CASES[case][0]
    inputs, labels = np.ones((BATCH, *dims), np.float32), np.ones((BATCH, 1, 1, 2), np.float32)
    section = read_ini(model)["train_set"]
    # Free heap that the imports left resident would hide part of what a reader takes.
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # the high-water mark starts again
    before, mapped_before = _status_bytes("VmRSS"), _status_bytes("RssFile")
    sections = DataSections({"train": section}, Signature({"x": dims}, {"y": Dims(1, 1, 2)}, True))
    with closing(sections.open(0)) as data:
        for dataset in data.sets.values():
            for start in range(0, dataset.samples, BATCH):
                indices = epoch_order(dataset.samples, 0, 1, start, BATCH)
                dataset.read(indices, [inputs[: len(indices)]], [labels[: len(indices)]], 1)
    promised = sum(each.size_bytes for each in sections.memory_overheads())
    has_large_folios = mapped_before > STARTUP_CODE_BYTES + (1 << 20)
    folio_bytes = _status_bytes("RssFile") - mapped_before if has_large_folios else 0
    print(_status_bytes("VmHWM") - before, promised, folio_bytes)


def measure(case: str, samples: int) -> tuple[int, ...]:
    """Return the bytes added, the bytes promised, and the part of the first that is code in large folios.

    Freshly installed libraries are mapped in folios of up to 2 MiB, whatever a reader uses of them. The process's
    overhead covers those, and `tests/memory` checks the sum. Images are a tenth as many as `samples`.
    """
    keys = CASES[case][1]
    with tempfile.TemporaryDirectory() as directory:
        write_data(Path(directory), samples, keys["type"], keys["path"])
        model = Path(directory, "model.ini")
        model.write_text("[train_set]\n" + "".join(f"{key} = {value}\n" for key, value in keys.items()))
        root = Path(__file__).parents[1]
        command = [sys.executable, "-m", "benchmarks.data_memory", "--child", str(model), case]
        return tuple(map(int, subprocess.check_output(command, cwd=root).split()))


def main(samples: int = 20_000) -> None:
    print(f"{'KiB':14}{samples:>10}{'promised':>10}{10 * samples:>10}{'promised':>10}")
    for case in CASES:
        sizes = (size for count in (samples, 10 * samples) for size in measure(case, count)[:2])
        print(f"{case:14}" + "".join(f"{size >> 10:10}" for size in sizes))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        read_an_epoch(Path(sys.argv[2]), sys.argv[3])
    else:
        main(*map(int, sys.argv[1:]))
