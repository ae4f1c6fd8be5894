"""Adapting the readers' errors and warnings to `init`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from nntrainer_cli.errors import InputError


@contextmanager
def report_data_messages() -> Iterator[None]:
    """Say how `init` takes a key that an error suggests. A warning that repeats is issued once."""
    try:
        with warnings.catch_warnings(record=True) as records:
            yield
    except InputError as error:
        if not error.suggested_key:
            raise
        hint = f"With init, that is --set train_set.{error.suggested_key}=VALUE"
        raise InputError(str(error), hint=hint) from None
    finally:
        for message, category in dict.fromkeys((str(each.message), each.category) for each in records):
            warnings.warn(message, category, stacklevel=1)
