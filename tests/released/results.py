"""Parsing the output of commands, and listing the differences between two results."""

import json
import math
import re
from decimal import Decimal

#: JSON fields that hold a time, a speed or a memory size.
MEASUREMENT_FIELD = re.compile(r".*(_bytes|_ms|_per_s|seconds)")
NUMBER = re.compile(r"(-?\d+\.\d+(?:e[-+]?\d+)?)")


def remove_measurements(value):
    if isinstance(value, dict):
        return {
            key: remove_measurements(item)
            for key, item in value.items()
            if not MEASUREMENT_FIELD.fullmatch(key)
        }
    return list(map(remove_measurements, value)) if isinstance(value, list) else value


def parse_output(arguments, stdout):
    """Return the JSON object without its measurements if `arguments` has --json, else the list of lines."""
    return remove_measurements(json.loads(stdout)) if "--json" in arguments else stdout.splitlines()


def is_close(expected, actual, tolerance):
    """Compare two scalars. In a string, a decimal number may also differ by one unit in its last digit."""
    if tolerance and isinstance(expected, str) and isinstance(actual, str):
        expected_parts, actual_parts = NUMBER.split(expected), NUMBER.split(actual)
        return expected_parts[::2] == actual_parts[::2] and all(
            math.isclose(float(first), float(second), rel_tol=tolerance, abs_tol=tolerance / 10)
            or abs(Decimal(first) - Decimal(second)) <= Decimal(1).scaleb(Decimal(first).as_tuple().exponent)
            for first, second in zip(expected_parts[1::2], actual_parts[1::2], strict=True)
        )
    if isinstance(expected, float) and isinstance(actual, float):
        are_nan = math.isnan(expected) and math.isnan(actual)
        return are_nan or math.isclose(expected, actual, rel_tol=tolerance, abs_tol=tolerance / 10)
    return expected == actual


def find_differences(expected, actual, tolerance=0.0, allow_new_keys=False, location=""):
    """Yield a line for each difference between two JSON values.

    Floats may differ by the relative `tolerance`, or by a tenth of it in absolute terms.
    """
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in expected | actual:
            if key not in actual:
                yield f"{location}.{key}: missing; expected {expected[key]!r:.200}"
            elif key in expected:
                options = tolerance, allow_new_keys, f"{location}.{key}"
                yield from find_differences(expected[key], actual[key], *options)
            elif not allow_new_keys:
                yield f"{location}.{key}: new, with the value {actual[key]!r:.200}"
    elif isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            yield f"{location}: expected {len(expected)} items, got {len(actual)}"
        for index, pair in enumerate(zip(expected, actual, strict=False)):
            yield from find_differences(*pair, tolerance, allow_new_keys, f"{location}[{index}]")
    elif not is_close(expected, actual, tolerance):
        yield f"{location}: expected {expected!r:.200}, got {actual!r:.200}"
