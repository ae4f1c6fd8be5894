"""Escaping users' text for a terminal and for a spreadsheet."""

import re

CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
#: Matches the start of a formula, which a plain negative number is not.
_FORMULA = re.compile(r"^(?!-[0-9]*(?:\.[0-9]+)?\Z)\s*[-=+@]")
_NEEDS_QUOTES = re.compile('[",;]')
NEEDS_CSV_ESCAPE = re.compile("|".join(each.pattern for each in (CONTROL_CHARACTER, _FORMULA, _NEEDS_QUOTES)))


def escape_controls(text: str) -> str:
    return CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def escape_csv_cell(text: str) -> str:
    """Return the user's text as a CSV cell. An apostrophe keeps a spreadsheet from taking it for a formula."""
    text = escape_controls(text)
    if _FORMULA.match(text):
        text = "'" + text
    # Where the list separator is a semicolon, a spreadsheet starts a cell after each, quotes or not.
    text = re.sub(r';(?=[\s"]*[-=+@])', ";'", text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
