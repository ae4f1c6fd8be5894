"""What can go wrong, with the exit status of each kind, and the one way to warn."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class NNTrainerError(Exception):
    """A failure whose message is complete: the command prints it without a traceback.

    The message is `location: cause. hint`. A caller that rewords it reads these fields and never parses the text.
    `suggested_key` is the key of a data section that the message tells the user to set.
    """

    exit_status = 1

    def __init__(
        self, cause: str, *, location: object = None, hint: str = "", suggested_key: str = ""
    ) -> None:
        self.cause = cause
        self.location = location
        self.hint = hint
        self.suggested_key = suggested_key
        super().__init__(self.format_message())

    def format_message(self, *, with_location: bool = True, with_hint: bool = True) -> str:
        message = f"{self.location}: {self.cause}" if self.location and with_location else self.cause
        return f"{message}. {self.hint}" if self.hint and with_hint else message


class RunError(NNTrainerError):
    """The run failed after it had started: a NaN, a full disk."""


class InputError(NNTrainerError):
    """A mistake in the usage, the model file, a weight file or the data."""

    exit_status = 2


class BudgetError(NNTrainerError):
    """The run does not fit the memory budget, or the machine."""

    exit_status = 3

    def __init__(self, message: str, minimum_budget_bytes: int | None = None) -> None:
        super().__init__(message)
        self.minimum_budget_bytes = minimum_budget_bytes


class InternalError(Exception):
    """A broken invariant: our fault, not the user's, so it keeps its traceback."""


class StopTraining(Exception):
    """A callback raises it to end training early. It is no error."""


class NNTrainerWarning(UserWarning):
    """Something was accepted that the user should know about."""


#: If set, it receives this context's warnings, which a thread that works ahead must not give yet.
warning_hook = ContextVar[Callable[[str], None] | None]("warning_hook", default=None)


def warn(message: str) -> None:
    if hook := warning_hook.get():
        hook(message)
    else:
        warnings.warn(message, NNTrainerWarning, stacklevel=2)


_quiet = ContextVar("quiet", default=False)


class _MatchesWhileQuiet(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _quiet.get()


class _Quieted(Warning, metaclass=_MatchesWhileQuiet):
    """As the category of a filter, it stands for any warning inside `quietly`, and for none outside."""


@contextmanager
def quietly() -> Iterator[None]:
    """Drop this thread's warnings. `warnings.catch_warnings` in two threads can drop everyone's, for good."""
    if not warnings.filters or warnings.filters[0][2] is not _Quieted:
        warnings.simplefilter("ignore", _Quieted)
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def suggest(word: str, accepted: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest accepted one, and all if they are few."""
    import difflib

    words = sorted(accepted)
    nearest = difflib.get_close_matches(word[:100], words, n=1)
    hints = [f"did you mean '{nearest[0]}'?"] if nearest else []
    if 0 < len(words) <= 80:
        hints.append(f"(accepted: {', '.join(words)})")
    return " ".join(hints) or "no name like it exists"
