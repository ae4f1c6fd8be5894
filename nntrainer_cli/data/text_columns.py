"""The roles of the columns of a language model's records, and the names that published data sets give them."""

import re
from collections.abc import Iterable, Mapping, Sequence

from nntrainer_cli.data.cells import column_key

#: The columns of each role. Only `prompt` may have several, which are joined.
type ColumnMapping = Mapping[str, tuple[str, ...]]

#: By role, in order of precedence.
STANDARD_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input"),
    "completion": ("completion", "output", "response", "answer", "reply", "solution", "target"),
    "chosen": ("chosen", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "non_preferred_output"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "text": ("text",),
}
#: These continue a prompt that has a standard name, as in Alpaca and Dolly.
_PROMPT_CONTINUATIONS = ("input", "context")
#: Keys that identify or classify a sample, and say nothing about what is to be learned from it.
_METADATA_KEY = re.compile(
    r"(\w+_)?(id|uuid|idx|index|url|hash)|source|dataset|split|category|topic|domain|tags|lang|language|license"
    r"|date|timestamp|created_at|meta|metadata|parallel_tool_calls|(chosen|rejected)_(model|score|rating)",
    re.IGNORECASE | re.ASCII,
)


def is_metadata_key(key: str) -> bool:
    """Whether `init` may list `key` in `ignore`."""
    return bool(_METADATA_KEY.fullmatch(column_key(key)))


def _find_columns(expected_names: Iterable[str], names: Sequence[str]) -> list[str]:
    """Return those of `names` that match `expected_names`, in the order of the latter. An exact match wins."""
    by_key = {column_key(name): name for name in reversed(names)}
    matches = (name if name in names else by_key.get(column_key(name)) for name in expected_names)
    return [name for name in matches if name is not None]


def resolve_columns(names: Sequence[str], declared: ColumnMapping) -> ColumnMapping:
    """Return the roles of the columns `names`. A role whose `declared` columns are all absent takes a standard name."""
    mapping = {role: found for role, each in declared.items() if (found := tuple(_find_columns(each, names)))}
    unused_names = [name for name in names if not any(name in columns for columns in mapping.values())]
    for role, standard_names in STANDARD_NAMES.items():
        if role not in mapping and (columns := _find_columns(standard_names, unused_names)[:1]):
            if role == "prompt":
                columns += _find_columns(_PROMPT_CONTINUATIONS, unused_names)
            mapping[role] = tuple(dict.fromkeys(columns))
    return mapping
