"""Numbers with a currency, a unit, a percent sign or thousands separators."""

import re
import unicodedata
from typing import NamedTuple

#: The unit of a count that may be abbreviated, as in `5k`.
DIMENSIONLESS = "1"
MAGNITUDES = {
    **dict.fromkeys(("k", "K", "thousand"), 1e3),
    **dict.fromkeys(("M", "mn", "million"), 1e6),
    **dict.fromkeys(("B", "bn", "billion"), 1e9),
}
_CURRENCY_CODES = (
    "USD|EUR|GBP|JPY|CNY|RMB|INR|CHF|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|RUB|TRY|BRL|MXN|ZAR|KRW|SGD|HKD|AED|IDR|"
    r"Rs\.?|Rp\.?|kr\.?|zł|Kč"
)
_CURRENCY = re.compile(rf"[A-Z]{{0,3}}[$¢-¥฿\u20a0-\u20c0]|{_CURRENCY_CODES}")
_QUANTITY = re.compile(
    rf"(?P<open>\(?) ?(?P<sign>[-+]?) ?(?P<currency>{_CURRENCY.pattern})? ?(?P<inner_sign>[-+(]?) ?"
    r"(?P<digits>[.,]?[0-9](?:[0-9]|[.,' ][0-9])*)(?P<exponent>[eE][-+]?[0-9]+)?(?P<inner_close>\)?) ?"
    r"(?P<suffix>(?:[^\W\d_]|[%‰°/$¢-¥฿\u20a0-\u20c0])(?:[^\d()]|(?<=[^\W\d]|\^)[23](?!\d)){0,19}?)? ?"
    r"(?P<close>\)?)(?P<trailing_sign>-?)"
)
#: Groups of three digits or, as in India, of two before the last three.
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([.,' ])(?:[0-9]{3}\1)*[0-9]{3}|[1-9][0-9]?,(?:[0-9]{2},)+[0-9]{3}")
_PUNCTUATION = str.maketrans("\u2212\u2013\u2019\u02bc", "--''")
#: For each dimension, the size of each unit. Spellings of one unit are joined by `|`.
_DIMENSIONS: tuple[dict[str, float], ...] = (
    {"mg": 1e-3, "g|gram": 1, "kg|Kg|KG|kgs|kilogram": 1e3, "oz": 28.349523125, "lb|lbs|LB|LBS": 453.59237},
    {"mm": 1e-3, "cm|CM": 0.01, "m|meter|metre": 1, "km|Km|KM": 1e3}
    | {"in|inch|inches": 0.0254, "ft|feet": 0.3048, "mi|mile": 1609.344},
    {"ms": 1e-3, "s|sec|second": 1, "min|minute": 60, "h|hr|hrs|hour": 3600, "day": 86400, "week": 604800},
    {"month": 1, "yr|yrs|year": 12},
    {"ml|mL": 1, "cl|cL": 10, "l|L": 1e3},
    {"mW": 1e-3, "W": 1, "kW": 1e3, "MW": 1e6},
    {"Wh": 1, "kWh": 1e3, "MWh": 1e6},
    {"Hz": 1, "kHz": 1e3, "MHz": 1e6, "GHz": 1e9},
    {"km/h|kph": 1, "m/s": 3.6, "mph": 1.609344},
    {"%": 10, "‰": 1},
    *({spellings: 1.0} for spellings in ("$|USD|US$", "€|EUR", "£|GBP", "₹|INR|Rs", "°C", "°F", "°")),
)
_UNITS = {
    unit: (dimension, size)
    for dimension, sizes in enumerate(_DIMENSIONS)
    for spellings, size in sizes.items()
    for unit in spellings.split("|")
}


class Quantity(NamedTuple):
    """The parts of a cell. `digits` still has its separators, and `unit` lacks the `magnitude`."""

    is_negative: bool
    digits: str
    exponent: str
    magnitude: str
    unit: str


def normalize_unit(unit: str) -> str:
    """Drop whitespace, a final full stop and the plural of a word."""
    unit = "".join(unicodedata.normalize("NFKC", unit).split()).removesuffix(".")
    is_word = unit.isalpha() and len(unit) > 3 and (unit.islower() or unit.istitle() or unit.isupper())
    return (unit.lower() if unit.lower() in _UNITS else unit.lower().removesuffix("s")) if is_word else unit


def is_known_unit(unit: str) -> bool:
    return unit in _UNITS or bool(_CURRENCY.match(unit))


def split_quantity(text: str) -> Quantity | None:
    """Split a cell such as `-$1,200`, `(5%)` or `1.234,5 €`. Return None if it is no single number."""
    text = " ".join(unicodedata.normalize("NFKC", text.replace("º", "°")).translate(_PUNCTUATION).split())
    if not (match := _QUANTITY.fullmatch(text)):
        return None
    signs = match["open"] + match["sign"] + match["inner_sign"] + match["trailing_sign"]
    if len(signs) > 1 or match["inner_close"] + match["close"] != (")" if signs == "(" else ""):
        return None
    currency, suffix = match["currency"] or "", (match["suffix"] or "").strip()
    prefixes = (each for each in MAGNITUDES if suffix.startswith(each))
    magnitude = next((each for each in prefixes if _is_currency_or_empty(suffix.removeprefix(each))), "")
    unit = normalize_unit(currency + suffix.removeprefix(magnitude))
    return Quantity(signs in ("-", "("), match["digits"], match["exponent"] or "", magnitude, unit)


def _is_currency_or_empty(text: str) -> bool:
    return not text or bool(_CURRENCY.fullmatch(text.strip()))


def remove_grouping(digits: str, decimal_mark: str) -> str | None:
    """Return `digits` as `float` reads them, or None if their separators do not suit `decimal_mark`."""
    whole, point, fraction = digits.partition(decimal_mark)
    if (point and not fraction.isdigit()) or not (not whole or whole.isdigit() or _GROUPED.fullmatch(whole)):
        return None
    return re.sub("[.,' ]", "", whole) + ("." + fraction if point else "")


class NumberFormat(NamedTuple):
    """How one column writes its numbers. A plain number is taken to be in `unit`."""

    decimal_comma: bool
    #: Whether digits may be grouped: by spaces, by apostrophes, or by the mark that is not the decimal one.
    is_grouped: bool
    unit: str

    def parse(self, text: str) -> float | None:
        if parts := self.split(text):
            return float(parts[0]) * parts[1]
        # A spreadsheet's accounting format writes zero as a dash beside the currency.
        is_zero = _CURRENCY.fullmatch(self.unit) and "".join(text.split()) in (
            f"{self.unit}-",
            f"-{self.unit}",
        )
        return 0.0 if is_zero else None

    def split(self, text: str) -> tuple[str, float] | None:
        """Return the unsigned number in `text` as `float` reads it, and the factor for its sign and its unit."""
        if not (quantity := split_quantity(text)):
            return None
        digits = quantity.digits
        plain = remove_grouping(digits, "," if self.decimal_comma else ".")
        if not self.is_grouped and plain != digits.replace(",", "."):
            return None
        if plain is None and re.fullmatch(r"[0-9]*\.[0-9]+", digits):  # This point cannot separate thousands.
            plain = digits
        factor = self.get_factor(quantity)
        if plain is None or factor is None:
            return None
        return plain + quantity.exponent, -factor if quantity.is_negative else factor

    def get_factor(self, quantity: Quantity) -> float | None:
        own, unit = normalize_unit(self.unit), quantity.unit
        if quantity.magnitude + unit in ("", own):
            return 1.0
        if quantity.magnitude and not (own == DIMENSIONLESS or _CURRENCY.match(own)):
            return None
        factor = MAGNITUDES.get(quantity.magnitude, 1.0)
        if unit in ("", own):
            return factor
        if unit in _UNITS and own in _UNITS and _UNITS[unit][0] == _UNITS[own][0]:
            return factor * _UNITS[unit][1] / _UNITS[own][1]
        return None


def suggest_format(text: str, column: str, number_format: NumberFormat) -> tuple[str, str]:
    """Return the end of the error about `text`, which `number_format` cannot read, and the key that it suggests."""
    if not (quantity := split_quantity(text)):
        return "", ""
    if number_format.get_factor(quantity) is None:
        if number_format.unit:
            return f" in the column's unit, {number_format.unit}, or in one that converts to it", ""
        return f"; if that is its unit, set 'units = {column}:{quantity.unit or DIMENSIONLESS}'", "units"
    marks = ",." if number_format.decimal_comma else ".,"
    mark = next((mark for mark in marks if remove_grouping(quantity.digits, mark)), "")
    if number_format.is_grouped or not mark:
        return " with the separators of its column", ""
    if mark != marks[0] and not _GROUPED.match(quantity.digits):
        return "; see the key 'decimal'", ""
    separator = "comma" if mark == "." else "point"
    return (
        f"; to read thousands separators and parentheses, set 'thousands = {column}:{separator}'",
        "thousands",
    )
