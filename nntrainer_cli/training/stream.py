"""A Python caller's iterable of batches, which each epoch reads once, in order."""

import sys
from collections.abc import Generator, Iterable, Iterator, Sized
from typing import Any

from nntrainer_cli.data import Signature
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.training.arrays import ArraySamples, join_batches, listed


class BatchStream(ArraySamples):
    """Each item of `batches` is a pair of inputs and labels. As a set, it is its `first` item, for the checks."""

    def __init__(self, signature: Signature, batches: Iterable[Any], first: Any) -> None:
        self._signature, self._batches = signature, batches
        arrays = self._read_arrays(0, first)
        super().__init__(signature, *self._split_arrays(arrays))

    @property
    def is_repeatable(self) -> bool:
        return not isinstance(self._batches, Iterator)

    def estimate_sample_count(self) -> int | None:
        """Return the samples of an epoch if all items are like the first, or None if the iterable has no length."""
        try:
            return len(self._batches) * self.samples if isinstance(self._batches, Sized) else None
        except TypeError:  # PyTorch's DataLoader has the method even if its data set has no length.
            return None

    def class_counts(self, index: int = 0) -> Array:
        raise InputError("the classes of an iterable of batches cannot be counted; list the 'class_weights'")

    def fingerprint(self) -> dict[str, str]:
        return {"samples": "an iterable of batches"}

    def _split_arrays(self, arrays: list[Array]) -> tuple[list[Array], list[Array]]:
        return arrays[: len(self._signature.inputs)], arrays[len(self._signature.inputs) :]

    def _read_arrays(self, index: int, item: Any) -> list[Array]:
        """Return the checked inputs of the item at `index`, followed by its labels."""
        signature = self._signature
        try:
            if not (isinstance(item, tuple | list) and len(item) == 2):
                raise InputError(f"expected a pair of inputs and labels, not {item!r:.60}")
            inputs, labels = (
                listed(item[0], signature.inputs, "input"),
                listed(item[1], signature.labels, "label"),
            )
            ArraySamples(signature, inputs, labels)
        except InputError as error:
            raise InputError(f"batch {index} (counting from 0): {error}") from None
        return inputs + labels

    def read_sets(self, batch_size: int) -> Generator[ArraySamples]:
        """Yield all samples, in sets whose size is a multiple of `batch_size`, except for the last."""
        pending: list[list[Array]] = []
        pending_count = 0
        for index, item in enumerate(self._batches):
            arrays = self._read_arrays(index, item)
            if pending and [each.shape[1:] for each in pending[0]] != [each.shape[1:] for each in arrays]:
                raise InputError(f"batch {index} (counting from 0) has other shapes than the one before it")
            pending_count += len(arrays[0])
            if stop := pending_count // batch_size * batch_size:
                arrays, pending, pending_count = join_batches([*pending, arrays]), [], pending_count - stop
                yield ArraySamples(self._signature, *self._split_arrays([each[:stop] for each in arrays]))
            if pending_count:  # A copy, since the iterable may reuse its buffers.
                pending.append([each[stop:].copy() for each in arrays])
        if pending:
            yield ArraySamples(self._signature, *self._split_arrays(join_batches(pending)))

    def read_all(self) -> ArraySamples:
        return next(self.read_sets(sys.maxsize))
