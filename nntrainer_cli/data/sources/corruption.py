"""Turning whatever a library raises for a corrupt file into an `InputError`."""

from collections.abc import Iterator
from contextlib import contextmanager

from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.errors import InputError


@contextmanager
def report_corruption(origin: Origin, description: str) -> Iterator[None]:
    """`description` names the format. A panic in a Rust library is no `Exception`, and has no importable type."""
    try:
        yield
    except InputError:
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise origin.error(
            f"cannot be read as {description} ({cause}); is it truncated or corrupt?"
        ) from None
