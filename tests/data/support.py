"""Data sections and files made in a test's directory."""

import gzip
import struct
from contextlib import closing

import numpy as np

from nntrainer_cli.config.section import Entry, Section, SourceLocation
from nntrainer_cli.config.values import parse_dims
from nntrainer_cli.data import DataSections, InferenceBatch, Preprocessing, Signature


def signature(inputs, labels, classifies=True):
    """From shapes separated by blanks."""
    return Signature(
        {f"in{n}": parse_dims(text) for n, text in enumerate(inputs.split())},
        {f"out{n}": parse_dims(text) for n, text in enumerate(labels.split())},
        classifies,
    )


def sections(directory, model, **split_names):
    """As if written in folder/model.ini, with the header on line 1 and a key on each line after it."""
    file = directory / "model.ini"
    written = {
        split_name: Section(
            f"{split_name}_set",
            SourceLocation(file, 1),
            {
                key: Entry(str(value), SourceLocation(file, line))
                for line, (key, value) in enumerate(keys.items(), 2)
            },
        )
        for split_name, keys in split_names.items()
    }
    return DataSections(written, model)


def read(dataset, indices=None, epoch=None):
    """The inputs, then the labels."""
    indices = np.arange(dataset.samples) if indices is None else np.array(indices)
    inputs, labels = (
        [np.full((len(indices), *field.dims), np.nan, np.float32) for field in fields]
        for fields in (dataset.inputs, dataset.labels)
    )
    dataset.read(indices, inputs, labels, epoch)
    return [*inputs, *labels]


def load_all(directory, model, seed=0, stored=None, **split_names):
    """Each role's arrays, and the preprocessing."""
    with closing(sections(directory, model, **split_names).open(seed, stored)) as data:
        return {split_name: read(dataset) for split_name, dataset in data.sets.items()}, data.preprocessing


def load(directory, model, **keys):
    return load_all(directory, model, train=keys)[0]["train"]


def stream(data, path, stored=None, labelled=None, batch=3):
    """What inference would see of the first input, and where each sample came from."""
    inputs = [np.zeros((batch, *dims), np.float32) for dims in data.signature.inputs.values()]
    rows, sources = [], []

    def run(batch_sources):
        rows.append(inputs[0][: len(batch_sources)].copy())
        sources.extend(batch_sources)

    batcher = InferenceBatch(inputs, run)
    data.create_section_for(path, data.for_use(stored or Preprocessing())).fill_batch(batcher, labelled)
    batcher.flush()
    return np.concatenate(rows), sources


def idx_bytes(array, packed=False):
    code = {"u1": 8, "i2": 11, "f4": 13}[array.dtype.str[1:]]
    content = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
    content += array.astype(array.dtype.newbyteorder(">")).tobytes()
    return gzip.compress(content, mtime=0) if packed else content
