"""Cut the shipped slice out of Fashion-MNIST.

    python datasets/fashion/make.py [FOLDER]

FOLDER holds the four original IDX files; the default is where Debian's dataset-fashion-mnist puts them.
"""

import gzip
import sys
from pathlib import Path

import numpy as np

#: The source, and which of each class's images in it, counted in file order.
SLICES = {
    "train": ("train", slice(0, 800)),
    "valid": ("train", slice(800, 900)),
    "test": ("t10k", slice(0, 200)),
}


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def main(source: Path) -> None:
    for name, (part, requested) in SLICES.items():
        images = read_idx(source / f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = read_idx(source / f"{part}-labels-idx1-ubyte.gz", 8)
        chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[requested] for label in range(10)]))
        np.savez_compressed(Path(__file__).with_name(f"{name}.npz"), x=images[chosen], y=labels[chosen])


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist"))
