"""Arrays that a Python caller passes as inputs and labels."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data import Signature
from nntrainer_cli.data.disk_arrays import samples_per_chunk
from nntrainer_cli.data.features.scaling import find_index_error
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.blocks import row_blocks
from nntrainer_cli.ops.tensor import INDEX, Array
from nntrainer_cli.training.numbers import usable_numbers

#: One array with the samples along its first axis, or one for each input (or label), in order or by name.
Arrays = ArrayLike | Sequence[ArrayLike] | Mapping[str, ArrayLike]


def listed(given: Arrays, expected: Mapping[str, Dims], what: str) -> list[Array]:
    arrays: list[object]
    if isinstance(given, np.ndarray):
        arrays = [given]
    elif isinstance(given, Mapping):
        arrays = [given[name] for name in expected if name in given] if len(given) == len(expected) else []
    elif isinstance(given, list | tuple) and (
        len(expected) > 1 or all(isinstance(a, np.ndarray) for a in given)
    ):
        arrays = list(given)
    else:
        arrays = [given]
    if len(arrays) != len(expected):
        raise InputError(f"the model takes {len(expected)} {what}(s), one for each of: {', '.join(expected)}")
    may_mask = what == "input" and len(expected) > 1
    converted = []
    for index, name in enumerate(expected):
        converted.append(array := usable_numbers(f"the {what} '{name}'", arrays[index], may_mask))
        if not array.ndim or not len(array):
            raise InputError(f"the {what} '{name}' must be an array of numbers with at least one sample")
    return converted


def join_batches(batches: Sequence[list[Array]]) -> list[Array]:
    """Concatenate the first arrays of all `batches`, the second ones, and so on."""
    return batches[0] if len(batches) == 1 else list(map(np.concatenate, zip(*batches, strict=True)))


def fits(shape: Sequence[int], dims: Sequence[int]) -> bool:
    """Whether a sample of this shape has the wanted `dims`: it is flat, or differs only in axes of size 1.

    Any other shape of the same size is rejected, because reshaping it could silently mix up its axes.
    """
    sizes = [size for size in shape if size != 1]
    return sizes in ([size for size in dims if size != 1], [math.prod(dims)])


def _check_shape(name: str, array: Array, samples: int, dims: Dims, *others: Sequence[int]) -> None:
    if len(array) != samples:
        raise InputError(f"'{name}' has {len(array)} samples, and the first input has {samples}")
    shape = array.shape[1:]
    if shape != dims and not fits(shape, dims) and not any(fits(shape, other) for other in others):
        raise InputError(f"'{name}' takes samples of shape {dims}, not {shape}")


def checked_inputs(signature: Signature, inputs: Arrays) -> list[Array]:
    """An array for each input of the model, all with the same number of samples."""
    arrays = listed(inputs, signature.inputs, "input")
    for index, (name, dims) in enumerate(signature.inputs.items()):
        array = arrays[index]
        _check_shape(name, array, len(arrays[0]), dims)
        use, parts = signature.indices.get(name), signature.index_parts.get(name, ())
        if (use or parts) and (message := find_index_error(array.reshape(len(array), -1), use, parts)):
            raise InputError(message)
    return arrays


def _as_class_ids(label: Array, width: int) -> Array | None:
    """The classes of one-hot rows; None if any row is something else."""
    rows = label.reshape(-1, width)
    for (block,) in row_blocks(rows):
        if not ((block == 1).sum(axis=1) == 1).all() or np.count_nonzero(block) != len(block):
            return None
    classes: Array = rows.argmax(axis=1).reshape(len(label), -1)
    return classes


class ArraySamples:
    """The values are used as they are. A classifier's label may also be given as class indices."""

    def __init__(self, signature: Signature, inputs: Arrays, labels: Arrays | None = None) -> None:
        self._inputs = checked_inputs(signature, inputs)
        self._labels = [] if labels is None else listed(labels, signature.labels, "label")
        self._dims = list(signature.labels.values())
        self.samples = len(self._inputs[0])
        #: For each label, its class ids; None unless it was given as those or as one-hot rows.
        self._classes = [
            self._checked_label(signature, name, array)
            for name, array in zip(signature.labels, self._labels, strict=False)
        ]

    def _checked_label(self, signature: Signature, name: str, array: Array) -> Array | None:
        dims = signature.labels[name]
        index_shapes = [dims[:2]] if signature.accepts_class_indices(name) else []
        _check_shape(name, array, self.samples, dims, *index_shapes)
        if fits(array.shape[1:], dims):
            return _as_class_ids(array, dims.width) if name in signature.class_labels else None
        if not np.all((array >= 0) & (array < dims.width) & (array % 1 == 0)):
            raise InputError(
                f"the class indices of '{name}' must be whole numbers from 0 to {dims.width - 1}"
            )
        return array

    def dense_labels(self) -> list[bool]:
        return [classes is None for classes in self._classes]

    def read(
        self, indices: Array, inputs: Sequence[Array], labels: Sequence[Array], epoch: int | None
    ) -> None:
        for array, out in zip(self._inputs, inputs, strict=True):
            out[...] = array[indices].reshape(out.shape)
        for array, classes, out in zip(self._labels, self._classes, labels, strict=False):
            values = (array if classes is None else classes)[indices]
            if values.size != out.size:
                values = values[..., None] == np.arange(out.shape[3])
            out[...] = values.reshape(out.shape)

    def fingerprint(self) -> dict[str, str]:
        checksums = {
            f"{what} {index}": f"{zlib.crc32(np.ascontiguousarray(array).data):08x}"
            for what, arrays in (("input", self._inputs), ("label", self._labels))
            for index, array in enumerate(arrays)
        }
        return {"samples": str(self.samples)} | checksums

    def label_chunks(self, index: int) -> Iterator[Array]:
        classes, dims = self._classes[index], self._dims[index]
        label, step = self._labels[index] if classes is None else classes, samples_per_chunk(4 * dims.size)
        for start in range(0, self.samples, step):
            chunk = label[start : start + step].astype(np.float32 if classes is None else INDEX)
            yield chunk.reshape(len(chunk), *dims[:2], -1)

    def class_counts(self, index: int = 0) -> Array:
        classes, width = self._classes[index], self._dims[index].width
        label = self._labels[index] if classes is None else classes
        if classes is None and width > 1:
            counts: Array = label.reshape(-1, width).sum(axis=0)
            return counts
        return np.bincount(np.rint(label).astype(np.intp).reshape(-1), minlength=max(2, width))
