"""Running one stage of a pipeline in a thread of its own, a few items ahead of the next stage.

The stage runs in order, so it may have state. Its warnings, progress reports and error reach the consumer with the
item that they precede, so results and messages are those of a single thread.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from nntrainer_cli.data.progress import progress_hook
from nntrainer_cli.errors import warn, warning_hook
from nntrainer_cli.system.heap import retain_freed_memory
from nntrainer_cli.system.worker import Future, Worker

#: The items that are produced before a thread is worth starting, and those that it may be ahead by.
_SERIAL_COUNT, _DEPTH = 2, 2
#: More than the temporary arrays of one item.
_RETAINED_BYTES = 8 << 20


@dataclass
class _Outcome[T]:
    #: The calls that the producer's warnings and progress reports stand for.
    deferred_calls: list[Callable[[], None]] = field(default_factory=list)
    #: Empty at the end, and after an error.
    items: list[T] = field(default_factory=list)
    error: BaseException | None = None


def _advance[T](items: Iterator[T], outcome: _Outcome[T]) -> None:
    warning_hook.set(lambda message: outcome.deferred_calls.append(partial(warn, message)))
    if hook := progress_hook.get():
        progress_hook.set(lambda progress: outcome.deferred_calls.append(partial(hook, progress)))
    try:
        outcome.items.extend(islice(items, 1))
    except BaseException as error:
        outcome.error = error


def read_ahead[T](items: Iterator[T]) -> Generator[T]:
    """Yield `items`, which must never wait for input. Close the result before anything that `items` uses."""
    yield from islice(items, _SERIAL_COUNT)
    retain_freed_memory(_RETAINED_BYTES)
    worker = Worker()
    pending: deque[tuple[_Outcome[T], Future]] = deque()
    try:
        while True:
            while len(pending) < _DEPTH:
                outcome = _Outcome[T]()
                pending.append(
                    (outcome, worker.submit(partial(copy_context().run, _advance, items, outcome)))
                )
            outcome, future = pending.popleft()
            worker.wait(future)
            for call in outcome.deferred_calls:
                call()
            if outcome.error:
                raise outcome.error
            if not outcome.items:
                return
            yield outcome.items.pop()
    finally:
        worker.wait()
