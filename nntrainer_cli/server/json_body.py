"""Parsing a request's JSON within the memory that `Limits` sets aside for it."""

import json
from typing import Any

from nntrainer_cli.server.errors import HttpError
from nntrainer_cli.server.limits import CHUNK_BYTES, JSON_OBJECT_FACTOR

#: The most bytes of Python objects that each structural character stands for.
_BYTES_BY_CHARACTER = {"{": 200, ":": 160, "[": 160, ",": 80}
SIZE_HINT = "send less in each request, or start the server with a larger --max-json-size"


def _check_value_count(text: str, max_json_bytes: int) -> None:
    """Reject a `text` such as `[{}, {}, ...]`, whose objects take dozens of times its size."""
    if len(text) <= CHUNK_BYTES:
        return
    object_bytes = sum(text.count(each) * size_bytes for each, size_bytes in _BYTES_BY_CHARACTER.items())
    if object_bytes > JSON_OBJECT_FACTOR * max_json_bytes:
        raise HttpError(413, f"the body has too many JSON values; {SIZE_HINT}")


def parse_json(content: bytes, max_json_bytes: int) -> Any:
    try:
        text = content.decode().removeprefix("\ufeff")
        _check_value_count(text, max_json_bytes)
        return json.loads(text)
    except UnicodeDecodeError as error:
        raise HttpError(400, f"the body is not UTF-8 text, at byte {error.start}") from None
    except json.JSONDecodeError as error:
        location = f"line {error.lineno}, column {error.colno}"
        raise HttpError(400, f"the body is not JSON: {error.msg.removesuffix(' at')} at {location}") from None
    except RecursionError:
        raise HttpError(400, "the body's JSON is nested too deeply") from None
    except ValueError:
        raise HttpError(400, "the body's JSON has an integer with too many digits") from None
