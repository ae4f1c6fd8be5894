"""A batch that holds the samples of several requests. Each request is read, decoded and failed on its own."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from nntrainer_cli.data import InferenceBatch, LocationColumns
from nntrainer_cli.data.locations import SampleLocation
from nntrainer_cli.jobs.infer import NAN_CAUSE, BatchRunner, find_nan_sample
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.server.errors import HttpError
from nntrainer_cli.server.job import Job

#: The locations of waiting samples refer to their texts, so a batch runs once its requests have this many bytes.
_MAX_WAITING_BYTES = 64 << 10


class Receiver:
    """Turns the outputs for one request into its response."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def add_outputs(self, locations: LocationColumns, outputs: list[Array]) -> None:
        """`outputs` are valid only during the call."""
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError


class SharedBatch(InferenceBatch):
    def __init__(self, runner: BatchRunner) -> None:
        # A reference cycle would keep the arena of a plan that the run has left.
        super().__init__(runner.inputs, partial(SharedBatch._run_samples, weakref.proxy(self)))
        self.runner = runner
        #: The owners of the waiting samples, in order. No locations mark the end of a request.
        self._segments: deque[tuple[Receiver, LocationColumns | None]] = deque()
        self._waiting_bytes = 0

    def add_request(self, receiver: Receiver, feed: Callable[[], None], retained_bytes: int) -> None:
        """`feed` passes the request's samples to this batch. Their locations keep `retained_bytes` alive."""
        self._receiver = receiver
        try:
            with receiver.job.catch_errors():
                feed()
        finally:
            del self._receiver
        self._segments.append((receiver, None))
        self._waiting_bytes += retained_bytes + 256 * len(receiver.job.file_names)
        if self._waiting_bytes > _MAX_WAITING_BYTES:
            self.flush()
        self._finish_requests()

    def add_encoded(self, inputs: Sequence[Array], locations: LocationColumns) -> None:
        start = 0
        while start < len(locations):
            outs = self.next_rows(len(locations) - start)
            stop = start + len(outs[0])
            for array, out in zip(inputs, outs, strict=True):
                out[...] = array[start:stop].reshape(out.shape)
            self.filled(locations[start:stop])
            start = stop

    def filled(self, locations: Sequence[SampleLocation]) -> None:
        job = self._receiver.job
        if job.is_cancelled or job.is_finished:
            raise HttpError(400, "the request has ended")  # Stops reading; no client sees it.
        if locations:
            self._segments.append((self._receiver, added := LocationColumns.collect(locations)))
            super().filled(added)

    def _finish_requests(self) -> None:
        while self._segments and self._segments[0][1] is None:
            receiver = self._segments.popleft()[0]
            if not receiver.job.is_finished:
                with receiver.job.catch_errors():
                    receiver.finish()

    def _run_samples(self, locations: LocationColumns) -> None:
        self._waiting_bytes = 0
        try:
            for _, outputs in self.runner.compute_outputs(len(locations)):
                self._distribute_outputs(outputs)
        except Exception as error:
            while self._segments:
                if not (job := self._segments.popleft()[0].job).is_finished:
                    job.fail(error)

    def _distribute_outputs(self, outputs: list[Array]) -> None:
        start, sample_count = 0, len(outputs[0])
        while start < sample_count:
            self._finish_requests()
            receiver, locations = self._segments.popleft()
            assert locations is not None
            if len(locations) > (capacity := sample_count - start):
                self._segments.appendleft((receiver, locations[capacity:]))
                locations = locations[:capacity]
            own = [output[start : start + len(locations)] for output in outputs]
            start += len(locations)
            if not receiver.job.is_finished:
                with receiver.job.catch_errors():
                    if (bad := find_nan_sample(own)) is not None:
                        raise HttpError(422, f"{locations[bad]!s:.200}: {NAN_CAUSE}")
                    receiver.add_outputs(locations, own)
        self._finish_requests()
