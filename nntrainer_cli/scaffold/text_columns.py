"""Choosing the role of each column of a language model's records: by `--set` and `--label`, by name, then by order."""

from collections.abc import Collection, Iterable, Mapping
from enum import IntEnum
from itertools import filterfalse
from typing import Any, NamedTuple

from nntrainer_cli.data.cells import column_key
from nntrainer_cli.data.chat_messages import is_message
from nntrainer_cli.data.numbers import parse_number
from nntrainer_cli.data.text_columns import STANDARD_NAMES, ColumnMapping, is_metadata_key, resolve_columns
from nntrainer_cli.data.text_records import TEMPLATE_KEYS, find_form, is_empty
from nntrainer_cli.errors import InputError, suggest, warn
from nntrainer_cli.scaffold.template import few

_MAX_COLUMNS = 100
#: These may say whether a record is to be learned, so their numbers are never dropped unasked.
_SELECTING_KEYS = ("label", "weight")


class ColumnType(IntEnum):
    """A column has the highest type among its values."""

    EMPTY = 0
    NUMBER = 1
    TEXT = 2
    MESSAGES = 3


class ColumnChoice(NamedTuple):
    mapping: ColumnMapping
    #: The columns for `ignore`, each with the reason.
    ignored: dict[str, str]


def _get_value_type(value: Any) -> ColumnType:
    if is_empty(value):
        return ColumnType.EMPTY
    if isinstance(value, list) and is_message(value[0]):
        return ColumnType.MESSAGES
    is_number = isinstance(value, str) and len(value) < 32 and parse_number(value, False) is not None
    return ColumnType.NUMBER if is_number or type(value) in (int, float) else ColumnType.TEXT


def profile_columns(records: Iterable[Any]) -> dict[str, ColumnType]:
    """Return the type of each column, in the order of their first appearance."""
    types: dict[str, ColumnType] = {}
    for record in records:
        for key, value in record.items() if isinstance(record, dict) else ():
            if (known := types.get(key, ColumnType.EMPTY)) < ColumnType.TEXT and len(types) < _MAX_COLUMNS:
                types[key] = max(known, _get_value_type(value))
    return types


def _list_unused(types: Mapping[str, ColumnType], mapping: ColumnMapping) -> list[str]:
    used_names = {*TEMPLATE_KEYS, *(name for columns in mapping.values() for name in columns)}
    return [name for name in types if name not in used_names]


def _assign_by_order(types: Mapping[str, ColumnType], mapping: ColumnMapping) -> ColumnMapping:
    """Complete a `mapping` that has no form, if exactly as many columns remain as roles."""
    if "completion" in mapping or "prompt" in mapping:  # A column named `text` is then one like any other.
        mapping = {role: columns for role, columns in mapping.items() if role != "text"}
    names = [name for name in _list_unused(types, mapping) if not is_metadata_key(name) and types[name]]
    text_names = [name for name in names if types[name] >= ColumnType.TEXT]
    roles = [role for role in ("prompt", "completion") if role not in mapping]
    # Beside a `target`, even `source` is no metadata.
    last_names = [
        name for name in _list_unused(types, mapping) if types[name] >= ColumnType.TEXT and len(roles) == 1
    ]
    for candidates in (text_names, names, last_names):
        if len(candidates) == len(roles):
            if len(roles) == 2:
                first, second = candidates
                warn(
                    f"by their order, {first!r} is the prompt and {second!r} the completion; --label changes that"
                )
            return {**mapping, **{role: (name,) for role, name in zip(roles, candidates, strict=True)}}
    if len(text_names) == 1:
        return {
            **mapping,
            "messages" if types[text_names[0]] == ColumnType.MESSAGES else "text": (*text_names,),
        }
    if not text_names:
        return mapping  # Reading the first record reports what it lacks.
    options = {"prompt": "--set train_set.prompt=COLUMN", "completion": "--label COLUMN"}
    raise InputError(
        f"cannot tell which of the columns {few(text_names)} is the {' and which the '.join(roles)}; "
        f"pass {' and '.join(options[role] for role in roles)}"
    )


def _explain_ignored(name: str, column_type: ColumnType, declared: ColumnMapping) -> str:
    """Return why the unused column `name` may be ignored, or an empty string if it may hold something to learn."""
    if is_metadata_key(name):
        return "is metadata"
    if column_key(name) in _SELECTING_KEYS or not column_type:
        return ""
    if column_type == ColumnType.NUMBER:
        return "holds only numbers"
    roles = {*declared, *(("chosen", "rejected") if "completion" in declared else ())}
    is_alternative = any(column_key(name) in STANDARD_NAMES[role] for role in roles)
    return "was not selected" if is_alternative or find_form(declared) else ""


def choose_columns(
    types: Mapping[str, ColumnType], declared: ColumnMapping, ignored_keys: Collection[str], needs_pairs: bool
) -> ColumnChoice:
    """`declared` and `ignored_keys` are what the user has set."""
    for name in (name for columns in declared.values() for name in columns):
        if column_key(name) not in map(column_key, types):
            raise InputError(f"has no column '{name}'; {suggest(name, types)}")
    ignored_spellings = set(map(column_key, ignored_keys))
    types = {name: each for name, each in types.items() if column_key(name) not in ignored_spellings}
    mapping = resolve_columns(list(types), declared)
    if needs_pairs and "chosen" not in find_form(mapping):
        raise InputError(
            f"has no columns 'chosen' and 'rejected' among {few(list(types))}; name them with "
            "--set train_set.chosen=COLUMN and --set train_set.rejected=COLUMN"
        )
    if "chosen" in find_form(mapping) and not mapping.keys() & {"prompt", "messages"}:
        names = [name for name in _list_unused(types, mapping) if types[name] >= ColumnType.TEXT]
        if len(names := list(filterfalse(is_metadata_key, names))) == 1:
            mapping = {**mapping, "prompt": (*names,)}
    elif not find_form(mapping) or (find_form(mapping) == ("text",) and "completion" in declared):
        mapping = _assign_by_order(types, mapping)
    unused_names = _list_unused(types, mapping)
    if find_form(declared) or "completion" in declared:  # Such as `rejected`, beside `completion = chosen`.
        extra_roles = mapping.keys() - {*declared, "prompt", "system", "history", "tools"}
        unused_names += [name for role in sorted(extra_roles) for name in mapping[role]]
        mapping = {role: columns for role, columns in mapping.items() if role not in extra_roles}
    reasons = {name: _explain_ignored(name, types[name], declared) for name in unused_names}
    # With an undecided alternative, the role stays undeclared, so that reading reports the ambiguity.
    ambiguous_keys = {column_key(name) for name, reason in reasons.items() if types[name] and not reason}
    ambiguous_roles = {role for role in mapping if ambiguous_keys.intersection(STANDARD_NAMES[role])}
    return ColumnChoice(
        {role: columns for role, columns in mapping.items() if role not in ambiguous_roles},
        {name: reason for name, reason in reasons.items() if reason},
    )
