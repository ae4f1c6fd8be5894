"""Nested values that arrive in another form than JSON objects: as text in a cell, or as a Python caller's objects."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from nntrainer_cli.errors import InputError

#: What differs between JSON and the `repr` of Python's containers. NumPy omits the commas between the items.
_PYTHON_TOKEN = re.compile(
    r"""'[^'\\]*+(?:\\.[^'\\]*+)*+'|"[^"\\]*+(?:\\.[^"\\]*+)*+"|None|True|False|}\s*+(?={)""", re.DOTALL
)
_JSON_TOKENS = {"None": "null", "True": "true", "False": "false"}


def _convert_python_token(match: re.Match[str]) -> str:
    if (token := match[0])[0] in "'\"":
        return json.dumps(token[1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape"))
    return _JSON_TOKENS.get(token, "},")


def parse_literal(text: str) -> Any:
    """Parse JSON, or the `repr` that pandas writes to a CSV file for a list. Raises the ValueError of JSON."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError as json_error:
        try:
            return json.loads(_PYTHON_TOKEN.sub(_convert_python_token, text))
        except ValueError, RecursionError:
            raise json_error from None


def parse_json_field[T](value: Any, expected_type: type[T], name: str) -> T:
    """Return `value`, parsed first if it is a string. An `expected_type` of list stands for a list of objects."""
    if isinstance(value, str):
        try:
            value = parse_literal(value)
        except ValueError as error:
            raise InputError(f"{name} is a string that is not valid JSON: {error}") from None
    if not isinstance(value, expected_type) or (
        isinstance(value, list)
        and expected_type is list
        and not all(isinstance(item, dict) for item in value)
    ):
        raise InputError(f"{name} must be {'a list of objects' if expected_type is list else 'an object'}")
    return value


def convert_to_json(value: Any) -> Any:
    """Return a Python caller's `value` as JSON would hold it. A data frame's missing values become None."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): convert_to_json(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(convert_to_json, value))
    is_missing = (
        math.isnan(value) if isinstance(value, float) else type(value).__name__ in ("NAType", "NaTType")
    )
    return None if is_missing else value
