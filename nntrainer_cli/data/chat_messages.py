"""Validating chat messages and tool definitions, and converting them to the form that chat templates expect."""

from collections.abc import Callable, Mapping
from typing import Any

from nntrainer_cli.data.json_text import parse_json_field
from nntrainer_cli.data.tokenizer import Messages, Tokenizer
from nntrainer_cli.errors import InputError

ROLES = ("system", "developer", "user", "assistant", "tool")
#: The role of each speaker of ShareGPT, of Gemini and of OpenAI's function calling.
_ROLE_BY_NAME = {
    **{role: role for role in ROLES},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
#: Replaces a message's content, to locate it in the rendered chat. It is a Unicode noncharacter, so texts lack it.
PLACEHOLDER = "\ufdd0"


class _ToolArguments(dict[str, Any]):
    """Arguments parsed from a JSON string. A template that prints or concatenates them gets that string."""

    _json_text = "{}"

    def __str__(self) -> str:
        return self._json_text

    def __add__(self, other: str) -> str:
        return self._json_text + other

    def __radd__(self, other: str) -> str:
        return other + self._json_text


def _parse_tool_call(tool_call: dict[str, Any], location: str) -> dict[str, Any]:
    if isinstance(function := tool_call.get("function"), dict):
        return tool_call | {"function": _parse_tool_call(function, location)}
    if not isinstance(json_text := tool_call.get("arguments"), str):
        return tool_call
    json_text = json_text.strip() or "{}"
    arguments = _ToolArguments(parse_json_field(json_text, dict, f"'arguments' of a tool call in {location}"))
    arguments._json_text = json_text
    return tool_call | {"arguments": arguments}


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _get_part_text(part: Any, location: str) -> str:
    match part:
        case {"type": kind, "text": str(text)} | {"type": kind, "value": str(text)} if (
            kind in _TEXT_PART_TYPES
        ):
            return text
        case {"type": kind} if kind not in _TEXT_PART_TYPES:
            raise InputError(f"{location} has a content part of type {kind!r:.40}; only text is supported")
    raise InputError(f"each content part of {location} needs a 'type' and a 'text'")


def _convert_function_calls(value: Any, location: str) -> list[dict[str, Any]]:
    """Return the `tool_calls` for one function call, or for a list of parallel ones."""
    calls = parse_json_field(value, object, f"the function call of {location}")
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise InputError(f"the function call of {location} needs a 'name' and 'arguments'")
    return [{"type": "function", "function": call} for call in calls]


def _parse_message(message: Any, location: str, role_names: Mapping[str, str]) -> dict[str, Any]:
    items = message.items() if isinstance(message, dict) else ()
    parsed = {key: value for key, value in items if value is not None}
    for key, sharegpt_key in (("role", "from"), ("content", "value")):
        if key not in parsed and sharegpt_key in parsed:
            parsed[key] = parsed.pop(sharegpt_key)
    name = str(parsed.get("role", "")).strip().lower()
    if not (role := role_names.get(name) or _ROLE_BY_NAME.get(name)):
        hint = f", not {name!r:.40}; the key 'roles' of a data section maps other names" if name else ""
        raise InputError(f"{location} needs a 'role', one of {', '.join(ROLES)}{hint}")
    parsed["role"] = role
    if isinstance(parts := parsed.get("content"), list):
        parsed["content"] = "".join(_get_part_text(part, location) for part in parts)
    if name == "function_call":
        parsed["function_call"], parsed["content"] = parsed.get("content", ""), ""
    if "function_call" in parsed and not parsed.get("tool_calls"):
        parsed["tool_calls"] = _convert_function_calls(parsed.pop("function_call"), location)
    if parsed.get("tool_calls"):
        tool_calls = parse_json_field(parsed["tool_calls"], list, f"'tool_calls' of {location}")
        parsed["tool_calls"] = [_parse_tool_call(tool_call, location) for tool_call in tool_calls]
    if not isinstance(parsed.get("content", "" if parsed.get("tool_calls") else None), str):
        raise InputError(f"{location} needs a 'content' that is text")
    return parsed


def parse_messages(
    messages: Any, key: str = "messages", role_names: Mapping[str, str] | None = None
) -> Messages:
    """Validate the value of `key`, in OpenAI's form or ShareGPT's. `role_names` has more speakers, in lower case.

    Null fields are removed, as in Transformers, content parts are joined, and tool calls become objects.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"'{key}' must be a list of messages, each with a 'role' and a 'content'")
    return [
        _parse_message(message, f"message {number}", role_names or {})
        for number, message in enumerate(messages, 1)
    ]


def remove_duplicate_tokens(
    messages: Messages, tokenizer: Tokenizer, render: Callable[[Messages], str]
) -> Messages:
    """Remove a BOS from the start of each content, and a stop token from its end, if `render` writes that token too."""
    result = list(messages)
    bos_text, stop_texts = tokenizer.named("bos_token") or "", tokenizer.stop_texts
    for index, message in enumerate(messages):
        content = message.get("content", "")
        has_bos = bool(bos_text) and content.startswith(bos_text)
        if not (has_bos or content.rstrip().endswith(stop_texts)):
            continue
        probe = [*messages[:index], {**message, "content": PLACEHOLDER}, *messages[index + 1 :]]
        text_before, _, text_after = render(probe).partition(PLACEHOLDER)
        if text_before.startswith(bos_text):
            content = content.removeprefix(bos_text)
        for stop_text in filter(text_after.lstrip().startswith, stop_texts):
            if content.rstrip().endswith(stop_text):
                content = content.rstrip().removesuffix(stop_text)
        result[index] = {**message, "content": content}
    return result
