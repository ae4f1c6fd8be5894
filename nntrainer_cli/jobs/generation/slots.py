"""Tracks which tokens each slot of the KV cache holds, so that a shared prefix is computed once."""

import math
from dataclasses import dataclass, field

import numpy as np

from nntrainer_cli.ops.tensor import INDEX, Array
from nntrainer_cli.runtime.run import Run

#: The next turn of a chat may lack up to so many of a prompt's last tokens, such as Qwen's empty reasoning block.
_REWRITTEN_TOKENS = 8


def count_common_prefix(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    mismatches = np.flatnonzero(first[:length] != second[:length])
    return int(mismatches[0]) if mismatches.size else length


@dataclass(eq=False)
class Slot:
    index: int
    #: The tokens whose keys, values and recurrent state the slot holds.
    token_ids: Array = field(default_factory=lambda: np.empty(0, INDEX))
    #: How many of the model's `long_text_threshold`s the sequence exceeded when those values were computed.
    length_class: int = 0
    #: A snapshot is a copy of the recurrent state after the first `snapshot_length` tokens, from which the slot can
    #: continue differently. It is taken between two runs, as late as `snapshot_limit` tokens allow.
    snapshot_length: int = 0
    snapshot_limit: int = 0
    prompt_length: int = 0

    def truncate(self, length: int) -> None:
        self.token_ids = self.token_ids[:length]
        if self.snapshot_length > length:
            self.snapshot_length = 0


class SlotPool:
    def __init__(self, run: Run) -> None:
        self._run, self._parameters = run, run.plan.compile_options.parameters
        self._slots = [Slot(index) for index in range(run.plan.workload.slot_count)]
        #: The least recently used comes first.
        self._free_slots = list(self._slots)
        #: Whether a layer keeps a recurrent state, which is valid only for all the tokens of its slot.
        self.is_recurrent = bool(self._parameters.recurrent_states)
        self._keeps_snapshots = self.is_recurrent and run.plan.workload.keeps_snapshots
        self._thresholds = {node.layer.long_text_threshold for node in run.plan.model.graph.nodes} - {0}

    @property
    def free_count(self) -> int:
        return len(self._free_slots)

    def _count_reusable(self, slot: Slot, token_ids: Array) -> int:
        count = count_common_prefix(slot.token_ids, token_ids)
        if self.is_recurrent and count < len(slot.token_ids):
            return slot.snapshot_length if slot.snapshot_length <= count else 0
        return count

    def find_prefix(self, token_ids: Array) -> tuple[Slot, int]:
        """Return the slot with the longest reusable prefix of `token_ids`, preferably a free one, and its length."""
        counts = {slot: self._count_reusable(slot, token_ids) for slot in (*self._free_slots, *self._slots)}
        return max(counts.items(), key=lambda item: item[1])

    def acquire(self, token_ids: Array) -> Slot:
        """Return a free slot that holds the longest cached prefix of `token_ids`.

        The slot that has the prefix is taken if it is free and keeps at least half of its tokens. Otherwise the
        prefix is copied to the least recently used one.
        """
        source, count = self.find_prefix(token_ids)
        is_reused = count and source in self._free_slots and 2 * count >= len(source.token_ids)
        target = source if is_reused else self._free_slots[0]
        target.snapshot_limit, target.prompt_length = self._plan_snapshot(token_ids), len(token_ids)
        self._set_length_class(target, source.length_class)
        if (start := self._count_reusable(target, token_ids)) < count:
            self._copy_prefix(source, target, start, count)
        elif self.is_recurrent and 0 < count < len(target.token_ids):
            self._copy_prefix(target, target, count, count)
        target.truncate(count)
        target.token_ids = token_ids[:count]
        self._free_slots.remove(target)
        return target

    def _set_length_class(self, slot: Slot, length_class: int) -> None:
        if slot.length_class != length_class:
            slot.truncate(0)
            slot.length_class = length_class

    def set_sequence_length(self, slot: Slot, length: int) -> None:
        """Empty `slot` if a sequence of `length` tokens needs other values for the tokens that it holds."""
        self._set_length_class(slot, sum(length > threshold for threshold in self._thresholds))

    def _plan_snapshot(self, token_ids: Array) -> int:
        """Return the most tokens that a snapshot for the prompt `token_ids` should have.

        The next turn of a chat keeps all but the end of the prompt. But a prompt that shares only its first part
        with an earlier one, such as a system message, is likely to be followed by more of its kind.
        """
        counts = {slot: count_common_prefix(slot.token_ids, token_ids) for slot in self._slots}
        closest, count = max(counts.items(), key=lambda item: item[1])
        is_shared_prefix = len(token_ids) // 2 <= count < closest.prompt_length - _REWRITTEN_TOKENS
        return min(count if is_shared_prefix else len(token_ids), len(token_ids) - _REWRITTEN_TOKENS)

    def get_pause_length(self, slot: Slot) -> int | None:
        """Return the length at which the next run in `slot` should end, so that a snapshot can be taken there.

        Only a plan for several slots has the small schedules in which the rest of the prompt then runs cheaply.
        """
        is_worthwhile = slot.snapshot_limit - len(slot.token_ids) > _REWRITTEN_TOKENS
        return (
            slot.snapshot_limit if self._keeps_snapshots and len(self._slots) > 1 and is_worthwhile else None
        )

    def prepare_run(self, slot: Slot, token_count: int) -> None:
        """Call this before `token_count` more tokens run in `slot`. It saves the state if they pass its limit."""
        length = len(slot.token_ids)
        if self._keeps_snapshots and 0 < length <= slot.snapshot_limit < length + token_count:
            slot.snapshot_length = 0  # in case the copy is interrupted
            self._copy_states(slot.index, len(self._slots) + slot.index)
            slot.snapshot_length = length

    def _copy_prefix(self, source: Slot, target: Slot, start: int, stop: int) -> None:
        """Give `target`, which has the keys and values before `start`, all that `source` has for `stop` tokens."""
        is_snapshot = stop < len(source.token_ids)
        target.truncate(0)  # in case the copy is interrupted
        self._copy_states(source.index + (len(self._slots) if is_snapshot else 0), target.index)
        for name in self._parameters.caches - self._parameters.recurrent_states if start < stop else ():
            _, capacity, width = self._parameters.tensors[name].shape
            source_start, target_start = (
                (slot.index * capacity + start) * width for slot in (source, target)
            )
            self._run.weights.copy_within(name, source_start, target_start, (stop - start) * width)

    def _copy_states(self, source_index: int, target_index: int) -> None:
        for name in self._parameters.recurrent_states:
            size = math.prod(self._parameters.tensors[name].shape[1:])
            self._run.weights.copy_within(name, source_index * size, target_index * size, size)

    def release(self, slot: Slot) -> None:
        self._free_slots.append(slot)

    def invalidate(self) -> None:
        for slot in self._slots:
            slot.truncate(0)
