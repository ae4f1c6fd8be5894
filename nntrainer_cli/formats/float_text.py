"""Formatting an array of float32 as `str` formats each value, at several times its speed."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from nntrainer_cli.ops.tensor import Array

#: For fewer values, `str` takes less time than the NumPy calls.
_MIN_VALUE_COUNT = 192
#: A scaled value has an error below 1e-6. One that is this close to a rounding boundary is left to `str`.
_MARGIN = 1e-5
_MIN_EXPONENT, _MAX_EXPONENT = -46, 39
#: The decimal exponents that NumPy writes in positional notation.
_MIN_POSITIONAL, _MAX_POSITIONAL = -4, 5
#: A value's characters are four 8-byte words, with NULs in between: a prefix such as `-0.00`; twice three digits that
#: may each have a point after them; and three digits with an exponent.
_WIDTH = 32


def _pack_words(texts: Iterable[str], word_count: int) -> Array:
    return np.array(list(texts), f"S{8 * word_count}").view(np.uint64)


def _create_template(exponent: int) -> str:
    """Return the characters that all values with the decimal `exponent` have, such as the zeros of `100.0`."""
    prefix, required, suffix = "", "\0.", ""
    if not _MIN_POSITIONAL <= exponent <= _MAX_POSITIONAL:
        suffix = f"e{exponent:+03}"
    elif exponent < 0:
        prefix, required = "0.".ljust(1 - exponent, "0"), ""
    else:
        required = "0\0" * exponent + "0.0"
    words = ("\0" + prefix, required[:6], required[6:12], required[12:].ljust(3, "\0") + suffix)
    return "".join(word.ljust(8, "\0") for word in words)


class _Tables(NamedTuple):
    #: By decimal exponent, from `_MIN_EXPONENT`.
    powers: Array
    templates: Array
    #: The word of three digits without their trailing zeros and, from index 1000, with them.
    spaced_digits: Array
    last_digits: Array


@cache
def _get_tables() -> _Tables:
    exponents = range(_MIN_EXPONENT, _MAX_EXPONENT + 1)
    groups = [f"{number:03}" for number in range(1000)]
    trimmed = [group.rstrip("0") for group in groups]
    return _Tables(
        np.array([float(f"1e{exponent}") for exponent in exponents]),
        _pack_words(map(_create_template, exponents), 4).reshape(-1, 4),
        _pack_words(map("\0".join, trimmed + groups), 1),
        _pack_words(trimmed, 1),
    )


def _find_shortest_digits(magnitudes: Array) -> tuple[Array, Array, Array]:
    """Return the nearest of the shortest decimals that round to each of `magnitudes`, which are positive and normal.

    It is given as nine digits, padded with zeros, and an exponent. The third result is False where it may be wrong.
    """
    powers, bits = _get_tables().powers, magnitudes.view(np.int32)
    exponents = ((bits >> 23) - 127) * 1233 >> 12  # 1233 / 4096 is about log10(2).
    exponents += magnitudes >= powers.take(exponents + (1 - _MIN_EXPONENT))
    scales = (1e8 / powers).take(exponents - _MIN_EXPONENT)
    scaled = magnitudes * scales
    low, high = ((scaled + (bits + step).view(np.float32) * scales) * 0.5 for step in (-1, 1))
    below, last = low.astype(np.int32), high.astype(np.int32)
    is_exact = (np.abs(low - below - 0.5) < 0.5 - _MARGIN) & (np.abs(high - last - 0.5) < 0.5 - _MARGIN)
    # The interval is shorter than 1000, so a multiple of 1000 in it is the only one, whatever further zeros it has.
    units = np.ones(len(bits), np.int32)
    for unit in (10, 100, 1000):
        units += (last // unit > below // unit) * np.int32(unit - unit // 10)
    scaled /= units
    nearest = np.rint(scaled)
    digits = nearest.astype(np.int32) * units
    is_exact &= (np.abs(scaled - nearest) < 0.5 - _MARGIN) & (digits > below) & (digits <= last)
    # A value just under a power of ten may round up to it.
    return digits, exponents, is_exact & (digits >= 10**8) & (digits < 10**9)


def _create_characters(values: Array) -> Array:
    """Return uint8 [len(values), _WIDTH]: the characters of each value, with NULs in between."""
    magnitudes = np.abs(values)
    is_normal, is_zero = (magnitudes > 1e-37) & (magnitudes < 1e38), magnitudes == 0
    magnitudes[~is_normal] = 1
    digits, exponents, is_exact = _find_shortest_digits(magnitudes)
    digits *= is_normal
    first_three, first_six = digits // 10**6, digits // 1000
    middle, last = first_six - first_three * 1000, digits - first_six * 1000
    tables, has_last = _get_tables(), last > 0
    # The bits of `0` are part of every digit, so a digit replaces a template's zero.
    words = tables.templates.take(exponents - _MIN_EXPONENT, axis=0)
    words[:, 1] |= tables.spaced_digits.take(first_three + 1000 * (has_last | (middle > 0)), mode="clip")
    words[:, 2] |= tables.spaced_digits.take(middle + 1000 * has_last)
    words[:, 3] |= tables.last_digits.take(last)
    characters: Array = words.view(np.uint8)
    characters[:, 0] = (values.view(np.int32) < 0) * np.uint8(ord("-"))
    is_positional = (exponents >= _MIN_POSITIONAL) & (exponents <= _MAX_POSITIONAL)
    is_exact &= is_positional | (digits // 10**8 * 10**8 < digits)  # `1e+06` has no point.

    if len(others := np.flatnonzero(~((is_exact & is_normal) | is_zero))):
        texts = np.array(list(map(str, values[others])), f"S{_WIDTH}")
        characters[others] = texts.view(np.uint8).reshape(-1, _WIDTH)
    return characters


def format_floats(values: Array) -> list[str]:
    """Return the text of each of `values`, which has the fewest digits that give the value again."""
    if values.size < _MIN_VALUE_COUNT:
        return list(map(str, values.flat))
    return format_rows(values.reshape(-1, 1), "")


def format_rows(values: Array, separator: str) -> list[str]:
    """Return each row of `values` [n, k] as the texts of `format_floats`, joined by `separator`."""
    if values.size < _MIN_VALUE_COUNT or values.dtype != np.float32:
        return [separator.join(map(str, row)) for row in values]
    separator_bytes = np.frombuffer(separator.encode() or b"\0", np.uint8)
    characters = np.empty((*values.shape, _WIDTH + len(separator_bytes)), np.uint8)
    characters[..., :_WIDTH] = _create_characters(values.ravel()).reshape(*values.shape, _WIDTH)
    characters[..., _WIDTH:] = separator_bytes
    characters[:, -1, _WIDTH:] = 0
    characters[:, -1, -1] = ord("\n")
    return characters.tobytes().translate(None, b"\0").decode().splitlines()
