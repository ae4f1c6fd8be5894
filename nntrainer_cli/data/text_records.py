"""From a record in any published form to the fields of one standard form. Each key is read, ignored or rejected.

The forms are `messages`; `prompt` and `completion`, both texts or both messages; `text`; and `prompt`, `chosen` and
`rejected`, all texts or all messages. Any may have the `TEMPLATE_KEYS`. A pair of texts whose prompt was implicit
also has `is_formatted`, since no chat template applies to it.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from operator import eq
from typing import Any

from nntrainer_cli.data.cells import column_key
from nntrainer_cli.data.chat_messages import is_message, parse_messages
from nntrainer_cli.data.json_text import parse_json_field
from nntrainer_cli.data.text_columns import STANDARD_NAMES, ColumnMapping, resolve_columns
from nntrainer_cli.data.tokenizer import Messages
from nntrainer_cli.errors import InputError

type Fields = dict[str, Any]

#: Keys of a record that become variables of the chat template.
TEMPLATE_KEYS = ("tools", "chat_template_kwargs")
#: The roles that select each form, in order of precedence, and the other roles that it reads.
_FORMS = {
    ("chosen", "rejected"): ("prompt", "messages", "system", "history"),
    ("messages",): ("system",),
    ("prompt", "completion"): ("system", "history"),
    ("text",): (),
}
#: Under these keys an empty text is a value. Under any other it is a missing one.
_EMPTY_TEXT_KEYS = ("prompt", "completion", "text", "chosen", "rejected")
#: Keys of a message that `ignore` never removes, because a record may have metadata of the same name.
_PROTECTED_MESSAGE_KEYS = ("role", "content", "from", "value", "weight")


class EmptyRecordError(InputError):
    """The record has the columns of a form, but one of them is empty. It is left out and counted."""


def is_empty(value: Any) -> bool:
    """Whether dropping `value` loses nothing. False and 0 are not empty."""
    return value in (None, "", [], {})


def format_ignore_hint(key: str, ignored_keys: Collection[str]) -> str:
    value = ",".join(sorted({*ignored_keys, key[:100]}))
    return (
        f"to drop it, write 'ignore = {value}' in the data section (for init: --set train_set.ignore={value})"
    )


def find_form(roles: Collection[str]) -> tuple[str, ...]:
    """Return the roles that select the form of a record with `roles`, or none."""
    return next((form for form in _FORMS if all(role in roles for role in form)), ())


def _convert_to_text(value: Any, key: str) -> str:
    if type(value) not in (str, int, float):
        raise InputError(f"'{key}' must be text")
    return str(value)


def _repeats_messages(prompt: str | Messages, messages: Messages) -> bool:
    """Whether `prompt` is the content of one of `messages`, or a list of the first ones."""
    if isinstance(prompt, str):
        return not prompt or any(prompt.strip() == each.get("content", "").strip() for each in messages)
    return prompt == messages[: len(prompt)]


def _wrap_text(value: str | Messages, role: str) -> Messages:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def count_common_items(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the common prefix."""
    return sum(takewhile(bool, map(eq, first, second, strict=False)))


def _split_common_prompt(chosen: Any, rejected: Any) -> Fields:
    """Find an implicit prompt as TRL does. Each answer keeps at least its last item, and a space that precedes it."""
    common_length = count_common_items(chosen, rejected)
    if common_length in (len(chosen), len(rejected)) or chosen[common_length - 1 : common_length] == " ":
        common_length = max(common_length - 1, 0)
    return {
        "prompt": chosen[:common_length],
        "chosen": chosen[common_length:],
        "rejected": rejected[common_length:],
    }


class RecordParser:
    """`columns` and `ignored_keys` are the keys of the data section. `role_names` maps more speakers to roles."""

    def __init__(
        self,
        columns: ColumnMapping | None = None,
        ignored_keys: Collection[str] = (),
        role_names: Mapping[str, str] | None = None,
    ) -> None:
        self.ignored_keys, self._role_names = ignored_keys, role_names or {}
        self._declared = columns or {}
        self._ignored_spellings = set(map(column_key, ignored_keys))
        self._resolve_keys = lru_cache(64)(self._resolve_keys_uncached)

    def _resolve_keys_uncached(self, keys: tuple[str, ...]) -> tuple[ColumnMapping, list[str]]:
        """Return the roles of `keys`, and those keys that have none and are not ignored."""
        names = [key for key in keys if column_key(key) not in self._ignored_spellings]
        mapping = resolve_columns(names, self._declared)
        return mapping, [name for name in names if not any(name in each for each in mapping.values())]

    def parse_record(self, record: Any) -> Fields:
        """A list is the `messages` of a chat, and a string is a `text`."""
        if not isinstance(record, dict):
            record = {"messages" if isinstance(record, list) else "text": record}
        if isinstance(request := record.get("input"), dict) and "messages" in request:  # OpenAI's preferences
            record = request | {key: value for key, value in record.items() if key != "input"}
        keys = (k for k, v in record.items() if not is_empty(v) or (v == "" and k in _EMPTY_TEXT_KEYS))
        mapping, unread_keys = self._resolve_keys(tuple(keys))
        if not (form := find_form(mapping)):
            raise self._create_form_error(record)
        fields = self._read_fields(record, mapping)
        read_roles = (*form, *_FORMS[form], "tools")
        for role in [role for role in fields if role not in read_roles]:
            if not self._is_redundant(role, fields):
                unread_keys = [*unread_keys, *mapping[role]]
            del fields[role]
        for key in unread_keys:
            if key in TEMPLATE_KEYS:
                fields[key] = record[key]
            elif not (
                is_empty(record[key]) or (key == "label" and record[key] is True and form != ("text",))
            ):
                raise InputError(self._describe_unread_key(key, record[key], form, mapping))
        return self._create_pair(fields) if "chosen" in form else self._add_context(fields)

    def _create_form_error(self, record: Fields) -> InputError:
        mapping, _ = self._resolve_keys(tuple(record))
        if form := find_form(mapping):
            empty_role = next(role for role in form if all(is_empty(record[key]) for key in mapping[role]))
            return EmptyRecordError(f"{mapping[empty_role][0]!r} is empty")
        details = f", not {', '.join(map(repr, record)):.200}" if record else ""
        return InputError(
            f"expected an object with 'messages', or 'prompt' and 'completion', or 'chosen' and 'rejected', or "
            f"'text'{details}; name other columns with those keys in the data section, as in 'prompt = COLUMN'"
        )

    def _describe_unread_key(
        self, key: str, value: Any, form: tuple[str, ...], mapping: ColumnMapping
    ) -> str:
        hint = format_ignore_hint(key, self.ignored_keys)
        if key == "label" and value is False:
            return f"'label' is false, which marks an answer that must not be learned; remove such lines, or, {hint}"
        for role in (role for role in form if column_key(key) in STANDARD_NAMES[role]):
            if role not in self._declared:
                return (
                    f"both {mapping[role][0]!r} and {key!r} could be the {role}; write '{role} = COLUMN' in the data "
                    f"section, and list the other in 'ignore' (for init: --set train_set.{role}=COLUMN)"
                )
        if "prompt" in form:
            columns = ",".join((*mapping["prompt"], key[:100]))
            return f"{key!r:.100} would not be learned; to append it, write 'prompt = {columns}', or, {hint}"
        return f"{key!r:.100} would not be learned; move its content into {mapping[form[0]][0]!r}, or, {hint}"

    def _read_fields(self, record: Fields, mapping: ColumnMapping) -> Fields:
        fields: Fields = {}
        for role, (key, *other_keys) in mapping.items():
            value = record[key]
            if other_keys:
                parts = (_convert_to_text(record[each], each) for each in (key, *other_keys))
                fields[role] = "\n\n".join(filter(None, parts))
            elif role == "tools":
                fields[role] = self._parse_tools(value, key, mapping)
            elif role == "history":
                fields[role] = self._parse_history(value, key)
            elif role == "messages" or (isinstance(value, list | dict) and role not in ("text", "system")):
                fields[role] = self._parse_messages(value, key)
            else:
                fields[role] = _convert_to_text(value, key)
        return fields

    def _parse_messages(self, value: Any, key: str) -> Messages:
        if isinstance(value, str):
            value = parse_json_field(value, list, f"'{key}'")
        messages = [value] if is_message(value) else value
        if self.ignored_keys and isinstance(messages, list):
            messages = list(map(self._remove_ignored_keys, messages))
        return parse_messages(messages, key, self._role_names)

    def _remove_ignored_keys(self, message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        return {
            k: v for k, v in message.items() if k not in self.ignored_keys or k in _PROTECTED_MESSAGE_KEYS
        }

    def _parse_history(self, value: Any, key: str) -> Messages:
        """Alpaca's earlier turns: pairs of a prompt and its completion, or messages."""
        turns = parse_json_field(value, object, f"'{key}'")
        if turns == []:
            return []
        if not (isinstance(turns, list) and all(isinstance(turn, list) for turn in turns)):
            return self._parse_messages(turns, key)
        if any(len(turn) != 2 for turn in turns):
            raise InputError(f"each item of '{key}' must be a pair of a prompt and its completion")
        pairs = (pair for turn in turns for pair in zip(("user", "assistant"), turn, strict=True))
        return [{"role": role, "content": _convert_to_text(text, key)} for role, text in pairs]

    def _parse_tools(self, value: Any, key: str, mapping: ColumnMapping) -> list[Any]:
        """OpenAI's `functions` and ShareGPT's tools are bare schemas, which get the wrapper that templates expect."""
        tools = parse_json_field(value, list, f"'{key}'")
        if key == "tools" and mapping.get("messages", ("messages",)) == ("messages",):
            return tools
        return [{"type": "function", "function": tool} if "name" in tool else tool for tool in tools]

    @staticmethod
    def _is_redundant(role: str, fields: Fields) -> bool:
        """Whether the field of `role` only repeats others, as the formatted `text` of Alpaca does."""
        value = fields[role]
        if role in ("prompt", "completion") and "messages" in fields:
            return _repeats_messages(value, fields["messages"])
        if role == "text" and isinstance(prompt := fields.get("prompt"), str):
            texts = (*prompt.split("\n\n"), fields.get("completion"))
            return all(isinstance(text, str) and text.strip() in value for text in texts)
        return False

    @staticmethod
    def _pop_context(fields: Fields, messages: Messages) -> Messages:
        """Remove `system` and `history` from `fields`, and return them as the messages that precede `messages`."""
        system = _wrap_text(fields.pop("system", []), "system")
        return [*([] if system == messages[:1] else system), *fields.pop("history", ())]

    def _add_context(self, fields: Fields) -> Fields:
        if "messages" in fields:
            messages = [*self._pop_context(fields, fields["messages"]), *fields["messages"]]
            return fields | {"messages": messages}
        if "text" in fields:
            return fields
        prompt, completion = (
            _wrap_text(fields["prompt"], "user"),
            _wrap_text(fields["completion"], "assistant"),
        )
        context = self._pop_context(fields, prompt)
        if not (isinstance(fields["prompt"], str) and isinstance(fields["completion"], str)):
            return fields | {"prompt": [*context, *prompt], "completion": completion}
        if context:  # The answers of the history are learned too.
            del fields["prompt"], fields["completion"]
            fields["messages"] = [*context, *prompt, *completion]
        return fields

    def _create_pair(self, fields: Fields) -> Fields:
        chosen, rejected, messages = fields["chosen"], fields["rejected"], fields.pop("messages", None)
        if isinstance(chosen, str) != isinstance(rejected, str):
            raise InputError("'chosen' and 'rejected' must both be texts, or both be messages")
        if messages and messages != chosen:
            if not _repeats_messages(fields.get("prompt", ""), messages):
                raise InputError("'prompt' and 'messages' are two different prompts; list one in 'ignore'")
            fields["prompt"] = messages
        prompt = fields.get("prompt")
        is_whole_chat = isinstance(chosen, list) and chosen[0]["role"] != "assistant"
        if prompt is None or (is_whole_chat and _repeats_messages(prompt, chosen)):
            fields |= _split_common_prompt(chosen, rejected)
            if isinstance(chosen, str):
                fields["is_formatted"] = True
        prompt = _wrap_text(fields["prompt"], "user")
        if (context := self._pop_context(fields, prompt)) or not isinstance(fields["prompt"], type(chosen)):
            fields |= {key: _wrap_text(fields[key], "assistant") for key in ("chosen", "rejected")}
            fields["prompt"] = [*context, *prompt]
        if fields["prompt"] == []:
            raise InputError(
                "there is no 'prompt', and 'chosen' and 'rejected' start with different messages"
            )
        return fields
