"""The types of values in a model file. A parser raises ValueError with what it would accept."""

import math
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from nntrainer_cli.config.ini import plain_name
from nntrainer_cli.config.limits import MAX_ELEMENTS, MAX_INTEGER, MAX_SCALE, MIN_SCALE


@dataclass(frozen=True)
class ValueType:
    """Attach one to a property with `Annotated` to give it a syntax of its own."""

    description: str
    parse: Callable[[str], Any]


class Dims(NamedTuple):
    """The shape of one sample."""

    channel: int
    height: int
    width: int

    @property
    def size(self) -> int:
        return self.channel * self.height * self.width

    def __str__(self) -> str:
        return f"{self.channel}:{self.height}:{self.width}"


class Connection(NamedTuple):
    """Output number `output` of the layer `name`."""

    name: str
    output: int = 0

    def __str__(self) -> str:
        return f"{self.name}({self.output})" if self.output else self.name


def parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError("expected true or false")
    return text.lower() == "true"


def parse_int(text: str) -> int:
    match = re.fullmatch(r"([-+]?[0-9]{1,30})(\.0*)?", text)
    if not match:
        raise ValueError("expected a whole number in plain digits, such as 1000")
    if abs(int(match[1])) > MAX_INTEGER:
        raise ValueError(f"expected a whole number of at most {MAX_INTEGER}")
    return int(match[1])


def parse_float(text: str) -> float:
    match = re.fullmatch(r"([-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?)f?", text.lower())
    if not match:
        hint = ", with a decimal point and not a comma" if "," in text else ""
        raise ValueError(f"expected a number such as 0.5 or 1e-4{hint}")
    if abs(float(match[1])) > 3.4028235e38:
        raise ValueError("expected a number that float32 can hold")
    return float(match[1])


def split_list(text: str) -> list[str]:
    """The items of `a, b` or `[a, b]`."""
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    items = [item.strip() for item in text.split(",")]
    if "" in items:
        raise ValueError("expected a list with one value between each pair of commas")
    return items


def parse_pair(text: str) -> tuple[int, int]:
    items = split_list(text)
    if len(items) > 2 or not all(re.fullmatch(r"\+?[0-9]+(\.0*)?", item) for item in items):
        raise ValueError("expected 'height,width', or one whole number for both")
    return parse_int(items[0]), parse_int(items[-1])


def parse_shape(text: str) -> tuple[int, int, int, int]:
    """One to four sizes, aligned to the right of batch:channel:height:width."""
    parts = [part.strip() for part in text.strip("[]").split(":")]
    if len(parts) > 4 or not all(re.fullmatch("[0-9]{1,30}", part) and int(part) > 0 for part in parts):
        raise ValueError(
            "expected channel:height:width, positive whole numbers joined by ':', such as 3:32:32"
        )
    batch, channel, height, width = [1] * (4 - len(parts)) + [int(part) for part in parts]
    if channel * height * width > MAX_ELEMENTS:
        raise ValueError(f"expected at most {MAX_ELEMENTS} values in a sample")
    return batch, channel, height, width


def parse_dims(text: str) -> Dims:
    return Dims(*parse_shape(text)[1:])


def parse_name(text: str) -> str:
    name = plain_name(text)
    if not re.fullmatch(r"\w[-\w./]{0,999}", name):
        raise ValueError("expected a name of letters, digits and - _ . / that starts with a letter or digit")
    return name


def parse_connection(text: str) -> Connection:
    match = re.fullmatch(r"(.*)\(([0-9]{1,9})\)", plain_name(text))
    return Connection(parse_name(match[1]), int(match[2])) if match else Connection(parse_name(text))


_UNITS = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024))
}


def parse_size(text: str) -> int:
    """`128MiB`, `1.5GB` or plain bytes."""
    match = re.fullmatch(r"([0-9]{1,30}(?:\.[0-9]+)?)\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS:
        raise ValueError("expected a size such as 128MiB, 1.5GB or a number of bytes")
    return math.floor(float(match[1]) * _UNITS[match[2]])


def parse_quantization(text: str) -> tuple[float, int]:
    """`SCALE, ZERO_POINT`. The scale is rounded to float32."""
    items = split_list(text)
    if len(items) != 2:
        raise ValueError("expected a scale and a zero point, such as 0.0235, -128")
    scale, zero_point = parse_float(items[0]), parse_int(items[1])
    if not MIN_SCALE <= scale <= MAX_SCALE:
        raise ValueError(f"expected a scale from {MIN_SCALE:g} to {MAX_SCALE:g}")
    if not -128 <= zero_point <= 127:
        raise ValueError("expected a zero point from -128 to 127")
    return struct.unpack("f", struct.pack("f", scale))[0], zero_point


def format_quantization(scale: float, zero_point: int) -> str:
    """The inverse of `parse_quantization`: nine digits identify a float32."""
    return f"{scale:.9g}, {zero_point}"


def format_size(size_bytes: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if abs(size_bytes) >> power:
            return f"{size_bytes / (1 << power):.1f} {unit}"
    return f"{size_bytes} B"


Pair = Annotated[tuple[int, int], ValueType("pair", parse_pair)]
Name = Annotated[str, ValueType("name", parse_name)]
Size = Annotated[int, ValueType("size", parse_size)]
ScaleAndZeroPoint = Annotated[tuple[float, int], ValueType("scale, zero point", parse_quantization)]

BASIC_TYPES: dict[Any, ValueType] = {
    bool: ValueType("bool", parse_bool),
    int: ValueType("int", parse_int),
    float: ValueType("float", parse_float),
    str: ValueType("text", str),
    Dims: ValueType("shape", parse_dims),
    Connection: ValueType("connection", parse_connection),
}
