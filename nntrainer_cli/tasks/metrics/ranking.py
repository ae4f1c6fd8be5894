"""Metrics over all thresholds: ROC AUC and average precision. They are exact, through a sort on disk."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from nntrainer_cli.ops.blocks import row_blocks
from nntrainer_cli.ops.loss import predicted_classes
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.system import overheads
from nntrainer_cli.tasks.metrics.metric import Batch, Gather, Metric, Scalar, Totals
from nntrainer_cli.tasks.metrics.records import RecordBuffer

#: Past this many scores, which fill 1 GiB on disk, the metrics are left out.
MAX_SCORES = 1 << 28
_MAX_CODE = 0xFFFF_FFFF


class Thresholds(NamedTuple):
    """A block of distinct scores, ordered by column and then from the highest score down."""

    columns: Array
    scores: Array
    #: The numbers of positives and of negatives with exactly this score.
    positives: Array
    negatives: Array
    #: Those with at least this score.
    true_positives: Array
    false_positives: Array


def _count_ties(blocks: Iterable[Array]) -> Iterator[Array]:
    """Group sorted keys by all but their lowest bit. Yield int64 [3, groups]: the prefix, odd count and size."""
    pending = np.empty((3, 0), np.int64)
    for keys in filter(len, blocks):
        prefixes = keys >> 1
        starts = np.flatnonzero(np.diff(prefixes, prepend=-1))
        groups = np.stack(
            [prefixes[starts], np.add.reduceat(keys & 1, starts), np.diff(starts, append=len(keys))]
        )
        if pending.size and pending[0, 0] == groups[0, 0]:
            groups[1:, :1] += pending[1:]
        elif pending.size:
            yield pending
        if len(starts) > 1:
            yield groups[:, :-1]
        pending = groups[:, -1:].copy()
    if pending.size:
        yield pending


class Ranking(Metric):
    """Ranks each class against the rest, and averages over the classes that have both positives and negatives.

    Of two exclusive classes, only `positive_index` is ranked. The baseline gives every sample the same score.
    """

    scalars = (
        Scalar("roc_auc", "ROC AUC", ".4f", "max", is_secondary=True),
        Scalar("average_precision", "average precision", ".4f", "max", is_secondary=True),
    )
    joins_batches = True

    def __init__(
        self, width: int, is_multilabel: bool = False, positive_index: int = 1, has_sort_memory: bool = False
    ) -> None:
        """`has_sort_memory` says that the plan already counts a sort, whose memory is free by now."""
        self._is_multilabel, self._has_sort_memory = is_multilabel, has_sort_memory
        #: The class of each ranked column.
        self.classes = np.arange(width) if is_multilabel or width > 2 else np.array([positive_index])
        self._clear()

    def _clear(self) -> None:
        #: A code is a score's float32 bits without the sign, inverted so that the highest sorts first, followed by
        #: whether the sample is a positive.
        self._codes = RecordBuffer(np.uint32, len(self.classes))
        self.row_count = 0

    def _add_codes(self, blocks: Iterable[Array]) -> None:
        for codes in blocks:
            self.row_count += len(codes)
            if self.row_count * len(self.classes) <= MAX_SCORES:
                self._codes.append(codes)

    def _encode(self, outputs: Array, labels: Array) -> Array:
        is_positive = (
            labels >= 0.5 if self._is_multilabel else predicted_classes(labels)[:, None] == self.classes
        )
        if outputs.shape[1] > len(self.classes):
            outputs = outputs[:, self.classes]
        elif not self._is_multilabel and outputs.shape[1] == 1 and not self.classes[0]:
            outputs = 1 - outputs
        codes: Array = (~outputs.astype(np.float32, copy=False).view(np.uint32) << 1) | is_positive
        return codes

    def update(self, batch: Batch) -> None:
        self._add_codes(self._encode(*pair) for pair in row_blocks(batch.outputs, batch.labels))

    def merge(self, other: Self) -> None:
        self._add_codes(other._codes.read_blocks())
        self.row_count += other.row_count - other._codes.row_count

    def merge_ranks(self, gather: Gather) -> Self:
        row_counts, codes = gather(self.row_count), self._codes
        if len(row_counts) > 1:
            self._clear()
            self._add_codes(codes.gather_blocks(gather))
            self.row_count = sum(row_counts)
        return self

    def count_positives(self) -> tuple[Array, Array]:
        """Return, for each column, the number of positives and the code of the lowest one."""
        counts, last_codes = np.zeros(len(self.classes), np.int64), np.zeros(len(self.classes), np.uint32)
        for codes in self._codes.read_blocks():
            indices = np.flatnonzero((codes & 1).astype(bool))
            columns = indices % len(counts)
            np.add.at(counts, columns, 1)
            np.maximum.at(last_codes, columns, codes.reshape(-1)[indices])
        return counts, last_codes

    def read_thresholds(self, positive_counts: Array, last_codes: Array) -> Iterator[Thresholds]:
        """Yield each column's scores, given the result of `count_positives`.

        Negatives below all positives change no metric, and are not sorted. With many classes, that is most scores.
        """
        from nntrainer_cli.data.external_sort import sort_records

        key_counts = np.zeros(len(self.classes), np.int64)

        def read_keys() -> Iterator[Array]:
            for codes in self._codes.read_blocks():
                indices = np.flatnonzero(codes <= last_codes)
                columns = indices % len(key_counts)
                np.add.at(key_counts, columns, 1)
                yield ((columns << 32) | codes.reshape(-1)[indices])[:, None]

        seen, offsets = np.zeros((2, 1), np.int64), None
        for groups in _count_ties(keys[:, 0] for keys, _ in sort_records(read_keys())):
            if offsets is None:  # The sort has read every key by now.
                offsets = np.cumsum([positive_counts, key_counts], axis=1) - [positive_counts, key_counts]
            columns, positives, sizes = groups[0] >> 31, groups[1], groups[2]
            cumulative = np.cumsum(groups[1:], axis=1) + seen
            seen = cumulative[:, -1:].copy()
            true_positives, predicted = cumulative - offsets.take(columns, axis=1)
            scores = (~groups[0] & _MAX_CODE >> 1).astype(np.uint32).view(np.float32)
            yield Thresholds(
                columns, scores, positives, sizes - positives, true_positives, predicted - true_positives
            )

    @property
    def is_complete(self) -> bool:
        return self.row_count * len(self.classes) <= MAX_SCORES

    def compute(self, totals: Totals) -> dict[str, Any]:
        if not self.is_complete or math.isnan(totals.loss):
            return {}
        positives, last_codes = self.count_positives()
        negatives = self.row_count - positives
        if not (is_defined := (positives > 0) & (negatives > 0)).any():
            return {}
        inversions, precisions = np.zeros((2, len(positives)))
        for block in self.read_thresholds(positives, last_codes):
            np.add.at(
                inversions, block.columns, block.positives * (block.false_positives - block.negatives / 2)
            )
            precision = block.true_positives / (block.true_positives + block.false_positives)
            np.add.at(precisions, block.columns, block.positives * precision)
        positives, negatives = positives[is_defined], negatives[is_defined]
        return {
            "roc_auc": 1 - float((inversions[is_defined] / positives / negatives).mean()),
            "average_precision": float((precisions[is_defined] / positives).mean()),
            "baseline": {"roc_auc": 0.5, "average_precision": float(positives.mean()) / self.row_count},
        }

    def estimate_memory(self) -> int:
        """The sort is the one that finds duplicate samples."""
        sort_bytes = overheads.DUPLICATE_SEARCH_CODE_BYTES + overheads.DUPLICATE_SEARCH_BYTES
        return 128 * len(self.classes) + (0 if self._has_sort_memory else sort_bytes)

    def get_note(self, result: Mapping[str, Any]) -> str | None:
        if self.is_complete:
            return None
        return f"ROC AUC and average precision are left out for more than {MAX_SCORES} scores (samples x classes)"
