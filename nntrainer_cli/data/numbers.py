"""Numbers in text that people write."""

import re

_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


def parse_number(text: str, decimal_comma: bool) -> float | None:
    """None unless it is a plain number: a thousands separator could be taken for a decimal one."""
    text = text.strip().replace("\u2212", "-")
    if decimal_comma:
        text = "" if "." in text else text.replace(",", ".")
    return float(text) if _NUMBER.fullmatch(text) else None
