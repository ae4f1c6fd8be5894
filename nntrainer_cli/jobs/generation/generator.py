"""Continuous batching: each step runs the next token of every running request, and a chunk of their prompts."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.errors import InternalError, NNTrainerError
from nntrainer_cli.jobs.generation.request import Generation, Request
from nntrainer_cli.jobs.generation.sequence import TokenSequence
from nntrainer_cli.jobs.generation.slots import SlotPool, count_common_prefix
from nntrainer_cli.ops.tensor import INDEX, Array
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.training.batching.capacity import select_capacity
from nntrainer_cli.training.batching.generation import PENDING_REQUESTS_PER_SLOT

#: A request waits for a running one to cache their common prefix if that saves at least this many tokens.
_MIN_AWAITED_TOKENS = 8
#: A step of fewer rows takes about as long as reading the weights, so splitting it gains nothing.
_MIN_SPLIT_ROWS = 16


class Update(NamedTuple):
    """What one step added to a request's output."""

    request: Request
    text: str
    #: One of these is set in the request's last update.
    result: Generation | None = None
    error: NNTrainerError | None = None

    def get_result(self) -> Generation | None:
        """Return `result`, or raise `error`."""
        if self.error:
            raise self.error
        return self.result


class Generator:
    """Runs any number of requests, as many at a time as the plan has slots. It is not thread-safe.

    After the weights have changed, call `invalidate_cache`.
    """

    def __init__(self, run: Run, tokenizer: Tokenizer, context_limit: int | None = None) -> None:
        """`context_limit` shortens the context that the plan has."""
        self._run, self._tokenizer = run, tokenizer
        cache_length, self.slot_count = run.plan.workload.cache_length, run.plan.workload.slot_count
        self.context_length = min(cache_length, context_limit or cache_length)
        self._capacities = sorted(rows for mode, rows in run.plan.schedules if mode == "generate")
        self._slots = SlotPool(run)
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, TokenSequence] = {}
        for capacity in self._capacities:
            run.program("generate", capacity)

    @property
    def request_count(self) -> int:
        """The number of requests that are waiting or running."""
        return len(self._waiting) + len(self._running)

    def submit(self, request: Request) -> None:
        if not 0 < len(request.prompt.token_ids) < self.context_length:
            raise InternalError(f"the prompt must have 1 to {self.context_length - 1} tokens")
        self._waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Drop `request`, unless it has finished. Its tokens stay in the cache for later requests."""
        if sequence := self._running.pop(request, None):
            self._slots.release(sequence.slot)
        elif request in self._waiting:
            self._waiting.remove(request)

    def invalidate_cache(self) -> None:
        """Forget all cached tokens. A running request computes its own again."""
        self._slots.invalidate()

    def step(self) -> list[Update]:
        """Run the model once. Return an update for each request that got a token."""
        start_seconds = time.perf_counter()
        row_counts = self._allocate_rows(self._admit_requests())
        if not row_counts:
            return []
        updates, texts = [], {}
        for sequence, logits in self._run_model(row_counts).items():
            try:
                texts[sequence] = sequence.sample_token(logits)
            except NNTrainerError as error:
                updates.append(Update(sequence.request, "", error=error))
        for sequence in row_counts:
            sequence.add_seconds(time.perf_counter() - start_seconds)
        for sequence, text in texts.items():
            updates.append(
                Update(sequence.request, text, sequence.create_result() if sequence.stopped_by else None)
            )
        for update in updates:
            if update.result or update.error:
                self.cancel(update.request)
        return updates

    def _admit_requests(self) -> dict[TokenSequence, int]:
        """Give the free slots to waiting requests, in order.

        If one waits for a prefix of a recurrent model, return the sequence that computes it, and the prefix's
        length. The sequence must pause there for its state to be copied.
        """
        while self._waiting and self._slots.free_count:
            request = self._waiting[0]
            # The last token must run, for its logits.
            prefix_ids = np.array(request.prompt.token_ids[:-1], INDEX)
            min_length = self._slots.find_prefix(prefix_ids)[1] + _MIN_AWAITED_TOKENS
            for sequence in self._running.values():
                length = count_common_prefix(sequence.token_ids, prefix_ids)
                if length >= min_length and length > len(sequence.slot.token_ids):
                    return {sequence: length} if self._slots.is_recurrent else {}
            slot = self._slots.acquire(prefix_ids)
            self._running[request] = TokenSequence(request, slot, self._tokenizer, self.context_length)
            self._waiting.popleft()
        return {}

    def _select_row_count(self) -> int:
        """Return the most rows of this step. It fills a smaller schedule rather than padding much of a larger one."""
        count = min(sum(each.uncached_count for each in self._running.values()), self._capacities[-1])
        capacity = select_capacity(self._capacities, count)
        half = capacity // 2
        is_wasteful = 4 * count < 3 * capacity and half >= max(2 * len(self._running), _MIN_SPLIT_ROWS)
        return half if is_wasteful and half in self._capacities else capacity

    def _allocate_rows(self, max_lengths: dict[TokenSequence, int]) -> dict[TokenSequence, int]:
        """Return the number of rows of each sequence in this step. Decoding goes before prompts."""
        row_counts, free_count = {}, self._select_row_count()
        for sequence in sorted(self._running.values(), key=lambda each: each.uncached_count > 1):
            self._slots.set_sequence_length(sequence.slot, len(sequence.token_ids))
            length = max_lengths.get(sequence, len(sequence.token_ids))
            length = min(length, self._slots.get_pause_length(sequence.slot) or length)
            if count := min(length - len(sequence.slot.token_ids), free_count):
                row_counts[sequence] = count
                free_count -= count
        return row_counts

    def _run_model(self, row_counts: dict[TokenSequence, int]) -> dict[TokenSequence, Array]:
        """Return the logits of the sequences that are now fully cached."""
        program = self._run.program("generate", select_capacity(self._capacities, sum(row_counts.values())))
        token_ids, positions, slots, last_rows, *lengths = (each.reshape(-1) for each in program.inputs)
        token_ids[:], positions[:], slots[:], last_rows[:] = 0, -1, -1, 0
        end_row = 0
        for index, (sequence, count) in enumerate(row_counts.items()):
            self._slots.prepare_run(sequence.slot, count)
            start, rows = len(sequence.slot.token_ids), slice(end_row, end_row + count)
            token_ids[rows] = sequence.token_ids[start : start + count]
            positions[rows], slots[rows] = range(start, start + count), sequence.slot.index
            for each in lengths:
                each[rows] = len(sequence.token_ids)
            end_row, last_rows[index] = rows.stop, rows.stop - 1
        try:
            program.run()
        except BaseException:
            self.invalidate_cache()  # a recurrent state may be partly updated
            raise
        for sequence, count in row_counts.items():
            sequence.slot.token_ids = sequence.token_ids[: len(sequence.slot.token_ids) + count]
        logits = program.results["logits"].reshape(len(last_rows), -1)
        return {each: row for each, row in zip(row_counts, logits, strict=False) if not each.uncached_count}

    def generate(self, request: Request, receive: Callable[[str], object] | None = None) -> Generation:
        """Run `request` alone. `receive` is called with each new chunk of text."""
        self.submit(request)
        try:
            while True:
                for update in self.step():
                    if update.text and receive:
                        receive(update.text)
                    if result := update.get_result():
                        return result
        finally:
            self.cancel(request)

    def generate_all(self, requests: Iterable[Request]) -> Iterator[Generation]:
        """Yield the results of `requests` in order. Only a bounded number of either is held at a time."""
        iterator, max_pending = iter(requests), PENDING_REQUESTS_PER_SLOT * self.slot_count
        pending: dict[Request, Update] = {}
        try:
            while True:
                count = min(self.slot_count - self.request_count, max_pending - len(pending))
                for request in islice(iterator, count):
                    self.submit(request)
                    pending[request] = Update(request, "")
                if not pending:
                    return
                pending |= {update.request: update for update in self.step()}
                while pending and (result := pending[first := next(iter(pending))].get_result()):
                    del pending[first]
                    yield result
        finally:
            for request in pending:
                self.cancel(request)
