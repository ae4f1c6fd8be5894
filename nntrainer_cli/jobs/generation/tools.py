"""Validates tool definitions, and passes them to a chat template."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nntrainer_cli.data.tokenizer import Messages, Tokenizer
from nntrainer_cli.errors import InputError
from nntrainer_cli.jobs.generation.tool_calls import (
    ToolCall,
    ToolSchemas,
    find_call_format,
    format_tool_calls,
)

type Tools = Sequence[Mapping[str, Any]]


def get_function(tool: Mapping[str, Any]) -> Any:
    """Return the function of a tool or of a call. OpenAI's form nests it, and other forms do not."""
    return tool.get("function", tool)


def parse_tools(value: Any) -> Tools:
    """Validate a list of tools, one tool, or an object with the list as `tools`."""
    if isinstance(value, dict):
        value = value.get("tools", [value])
    if not isinstance(value, list | tuple) or not value:
        raise InputError("'tools' must be a list of at least one function definition")
    names = set()
    for number, tool in enumerate(value, 1):
        if not isinstance(tool, dict) or tool.get("type", "function") != "function":
            raise InputError(f"tool {number} must be an object whose 'type' is 'function'")
        function = get_function(tool)
        name = function.get("name") if isinstance(function, dict) else None
        if not (name and isinstance(name, str)) or name in names:
            raise InputError(f"tool {number} needs a 'name' that no other tool has")
        names.add(name)
        parameters = function.get("parameters") or {}
        if not (isinstance(parameters, dict) and isinstance(parameters.get("properties", {}), dict)):
            raise InputError(f"'parameters' of tool {number} must be the JSON schema of an object")
    return value


def get_tool_schemas(tools: Tools) -> ToolSchemas:
    return {each["name"]: each.get("parameters") or {} for each in map(get_function, tools)}


def create_message_call(call: ToolCall) -> dict[str, Any]:
    """Return `call` as an entry of a message's `tool_calls`. Mistral's templates require an id of 9 characters."""
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return {"id": os.urandom(5).hex()[:9], "type": "function", "function": function}


def inline_tool_calls(template: str, messages: Messages) -> Messages:
    """For a template that does not read `tool_calls`, write them into the content, as the model did."""
    if "tool_calls" in template:
        return messages
    result = [dict(message) for message in messages]
    for message in result:
        if calls := [get_function(call) for call in message.pop("tool_calls", ())]:
            text = format_tool_calls(calls, find_call_format(template))
            message["content"] = message.get("content", "") + text
    return result


def _iterate_conventions(
    messages: Messages, tools: Tools
) -> Iterator[tuple[Messages, Messages, dict[str, Any]]]:
    """For each way in which templates read tools, yield the messages without and with them, and the variables."""
    yield messages, messages, {"tools": tools}
    yield messages, messages, {"xml_tools": tools}  # SmolLM3
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    json_text = json.dumps(list(map(get_function, tools)), ensure_ascii=False)
    system = {**messages[0], "tools": json_text, "functions": json_text}  # Phi-4-mini, OLMo 3
    yield messages, [system, *messages[1:]], {}


def render_with_tools(
    tokenizer: Tokenizer, messages: Messages, tools: Tools, variables: Mapping[str, Any]
) -> str:
    """Return the prompt for `messages` and `tools`. A template that leaves the tools out is an error."""
    for plain_messages, tool_messages, tool_variables in _iterate_conventions(messages, tools):
        try:
            plain_text = tokenizer.render(plain_messages, True, **variables)
        except InputError:
            if not tool_variables:  # the template takes no system message
                break
            plain_text = ""
        if (text := tokenizer.render(tool_messages, True, **{**variables, **tool_variables})) != plain_text:
            return text
    raise InputError("the model's chat template ignores 'tools', so the model would not see them")
