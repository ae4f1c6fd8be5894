"""The spellings of a date or a time. A cell's pattern is its text with each digit replaced by 0."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

_MONTHS = "january february march april may june july august september october november december"
_TIME = re.compile(
    r"(?:^\s*|[\st,_]+|(?<=/0000):)(?P<hour>00?):(?P<minute>00)(?::(?P<second>00)(?:[.,](?P<fraction>0{1,9})0*)?)?"
    r"\s*(?P<meridiem>[ap]m)?\s*(?P<zone>z|utc|gmt)?"
    r"(?:(?P<sign>[-+])(?P<zone_hour>00)(?::?(?P<zone_minute>00))?)?\s*$"
)
_WEEKDAY = r"\s*(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}[,. ]+)?"
_NAME, _SEPARATOR, _YEAR = "(?P<name>[a-z]{3,9})", "[-/. ]+", "[-/., ]+(?P<year>0000|00)"
_DATES = [
    re.compile(rf"{_WEEKDAY}{date}\s*")
    for date in (
        rf"(?P<year>0000){_SEPARATOR}(?:(?P<month>00?)|{_NAME})[-/., ]+(?P<day>0{{1,4}})",
        rf"(?P<year>0000)(?:[-/ ][-/. ]*|m)(?:(?P<month>00?)|{_NAME})",
        rf"(?P<day>0{{1,3}})(?P<separator>{_SEPARATOR})(?P<month>00?){_YEAR}",
        rf"(?P<day>0{{1,3}})(?:st|nd|rd|th)?{_SEPARATOR}{_NAME}{_YEAR}",
        rf"{_NAME}{_SEPARATOR}(?P<day>00?)(?:st|nd|rd|th)?{_YEAR}",
        rf"(?:{_NAME}|(?P<month>00?))[-/, ]+(?P<year>0000)",
        r"(?P<year>0000)-(?P<ordinal>000)",
        r"(?P<year>0000)[- ]?q(?P<quarter>0)",
        r"q(?P<quarter>0)[- ](?P<year>0000)",
        r"(?P<year>0000)(?:(?P<month>00)(?:(?P<day>00)(?:(?P<hour>00)(?P<minute>00)(?P<second>00))?)?)?",
        r"(?P<serial>00000)(?:\.(?P<day_fraction>0{1,11})0*)?",
        r"(?P<unix>0{9,10})(?:\.(?P<fraction>0{1,9})0*|(?P<subsecond>(?:000){1,3})(?:\.0)?)?",
    )
]
#: The fields that consist of digits.
DIGIT_FIELDS = (
    *("year", "month", "day", "ordinal", "quarter", "unix", "serial", "day_fraction"),
    *("hour", "minute", "second", "fraction", "zone_hour", "zone_minute"),
)


class Traits(NamedTuple):
    """What a pattern says apart from its digits. Each is an int, or an array with an int for each cell."""

    #: Added to the digits of each field, so they are the value of a field that has none.
    year: Any = 0
    month: Any = 0
    day: Any = 0
    has_short_year: Any = 0
    #: The fields `day` and `month` are two numbers in the order of the text, which may be the other way round.
    is_swappable: Any = 0
    #: 1 if the fields `day` and `year` may be the other way round, and 2 if that is as likely, as in 23-01-05.
    year_first_rank: Any = 0
    has_ordinal: Any = 0
    has_quarter: Any = 0
    #: 1 for am and 2 for pm.
    meridiem: Any = 0
    fraction_divisor: Any = 1
    #: The sign of the UTC offset; 0 if there is none.
    zone_sign: Any = 0
    #: Of a spreadsheet's serial date, the divisor of `day_fraction`. 0 for any other spelling.
    day_divisor: Any = 0
    #: 10 or 12 if the digits of a Unix time may instead be a compact stamp, 2024033114 or 202403311405.
    stamp_length: Any = 0


class Layout(NamedTuple):
    #: The start and the exclusive end of each of `DIGIT_FIELDS` that the pattern has.
    spans: dict[str, tuple[int, int]]
    traits: Traits


def _find_month(name: str) -> int:
    return next((index for index, month in enumerate(_MONTHS.split(), 1) if month.startswith(name)), 0)


@lru_cache(maxsize=256)
def find_layout(pattern: bytes) -> Layout | None:
    """Return where the fields are in the cells that have `pattern`, or None if it is no known spelling."""
    # Byte offsets are kept: a no-break space becomes as many spaces as it has bytes.
    text = pattern.lower().replace(b"\xc2\xa0", b"  ").replace(b"\xe2\x80\xaf", b"   ").decode("latin-1")
    time = _TIME.search(text)
    date_text = text[: time.start()] if time else text
    date = next(filter(None, (each.fullmatch(date_text) for each in _DATES)), None)
    if not (date or (time and not date_text)):
        return None
    spans = {
        name: match.span(name)
        for match in filter(None, (date, time))
        for name, value in match.groupdict().items()
        if value
    }
    if "subsecond" in spans:
        spans["fraction"] = spans["subsecond"]
    words = {name: text[start:end] for name, (start, end) in spans.items()}
    has_short_year, is_swappable = words.get("year") == "00", "separator" in words
    may_lead_with_year = is_swappable and has_short_year and words["day"] == "00"
    unix_length = len(words.get("unix", "") + words.get("subsecond", ""))
    is_stamp = (
        unix_length in (10, 12) and not time and ("subsecond" in words or len(words.get("fraction", "")) < 2)
    )
    traits = Traits(
        year=0 if "year" in words else 1970,
        month=_find_month(words["name"]) if "name" in words else int("month" not in words),
        day=int("day" not in words),
        has_short_year=int(has_short_year),
        is_swappable=int(is_swappable),
        year_first_rank=1 + (words["separator"] == "-") if may_lead_with_year else 0,
        has_ordinal=int("ordinal" in words),
        has_quarter=int("quarter" in words),
        meridiem=("", "am", "pm").index(words.get("meridiem", "")),
        fraction_divisor=10 ** len(words.get("fraction", "")),
        zone_sign=-1
        if words.get("sign") == "-"
        else int(not words.keys().isdisjoint(("sign", "zone", "unix"))),
        day_divisor=10 ** len(words.get("day_fraction", "")) * ("serial" in words),
        stamp_length=unix_length * is_stamp,
    )
    return Layout({name: spans[name] for name in DIGIT_FIELDS if name in spans}, traits)
