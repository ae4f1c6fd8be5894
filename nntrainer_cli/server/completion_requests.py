"""Validates the bodies of OpenAI's chat and text completions. A parameter that cannot be honoured is an error."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from nntrainer_cli.config.limits import MAX_INTEGER
from nntrainer_cli.data.chat_messages import parse_messages
from nntrainer_cli.data.tokenizer import REASONING_KEYS, Messages
from nntrainer_cli.errors import InputError
from nntrainer_cli.jobs.generate import ContextLengthError, GenerationSettings, parse_template_variables
from nntrainer_cli.jobs.generation.tools import Tools, get_tool_schemas, parse_tools
from nntrainer_cli.jobs.sampling import LIMITS, LogitOffsets
from nntrainer_cli.server.errors import HttpError
from nntrainer_cli.server.openapi import Schema

#: The most completions of one request: its prompts times `n`.
MAX_CHOICE_COUNT = 64
_MAX_BIAS_COUNT = 1024
#: OpenAI's default for a text completion. A chat completion may fill the context.
_DEFAULT_TEXT_TOKENS = 16
_SAMPLING_NAMES = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_MESSAGE_KEYS = {
    *("role", "content", "name", "tool_calls", "tool_call_id", "function_call", "refusal", "parsed"),
    *REASONING_KEYS,
}
_PYTHON_TYPES = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}


def _describe(*types: str, **constraints: object) -> Schema:
    return {"type": list(types), **constraints}


def _describe_range(type_name: str, minimum: float, maximum: float) -> Schema:
    return _describe(type_name, minimum=minimum, maximum=maximum)


#: These schemas both validate a request and describe it. An `enum` lists the values that have no effect.
_COMMON_PARAMETERS: dict[str, Schema] = {
    **{
        name: _describe_range("integer" if name == "top_k" else "number", *LIMITS[name])
        for name in _SAMPLING_NAMES
    },
    "model": _describe("string"),
    "user": _describe("string"),
    "max_tokens": _describe_range("integer", 1, MAX_INTEGER),
    "n": _describe_range("integer", 1, MAX_CHOICE_COUNT),
    "seed": _describe_range("integer", -(2**63), 2**64 - 1),
    "stop": _describe("string", "array"),
    "stream": _describe("boolean"),
    "stream_options": _describe("object"),
    "presence_penalty": _describe_range("number", -2, 2),
    "frequency_penalty": _describe_range("number", -2, 2),
    "logit_bias": _describe("object"),
    "response_format": _describe("object"),
}
CHAT_PARAMETERS = _COMMON_PARAMETERS | {
    "messages": _describe("array"),
    "max_completion_tokens": _describe_range("integer", 1, MAX_INTEGER),
    "tools": _describe("array"),
    "tool_choice": _describe("string", "object"),
    "parallel_tool_calls": _describe("boolean"),
    "chat_template_kwargs": _describe("object"),
    "safety_identifier": _describe("string"),
    "prompt_cache_key": _describe("string"),
    "logprobs": _describe("boolean", enum=[False]),
    "top_logprobs": _describe("integer", enum=[0]),
    "store": _describe("boolean", enum=[False]),
    "modalities": _describe("array", enum=[["text"]]),
    "service_tier": _describe("string", enum=["auto", "default"]),
}
TEXT_PARAMETERS = _COMMON_PARAMETERS | {
    "prompt": _describe("string", "array"),
    "echo": _describe("boolean", enum=[False]),
    "best_of": _describe("integer", enum=[1]),
    "suffix": _describe("string", enum=[""]),
}


@dataclass(frozen=True)
class CompletionOptions:
    """How a response is written."""

    is_chat: bool
    is_stream: bool
    includes_usage: bool
    choices_per_prompt: int
    allows_parallel_calls: bool


@dataclass(frozen=True)
class CompletionBody:
    #: Each is a text, a chat, or a list of token ids.
    prompts: Sequence[Any]
    settings: GenerationSettings
    logit_offsets: LogitOffsets
    options: CompletionOptions


@contextmanager
def blame_parameter(name: str | None) -> Iterator[None]:
    """Turn an InputError into the response that names the parameter."""
    try:
        yield
    except InputError as error:
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
        raise HttpError(400, str(error), name, code) from None


def _create_error(name: str, problem: str, code: str = "invalid_value") -> HttpError:
    return HttpError(400, f"'{name:.100}' {problem}", name[:100], code)


def _check_parameter(name: str, value: Any, schema: Schema | None) -> None:
    if schema is None:
        raise _create_error(name, "is not a supported parameter", "unsupported_parameter")
    if not any(type(value) in _PYTHON_TYPES[each] for each in schema["type"]):
        raise _create_error(name, f"must be of type {' or '.join(schema['type'])}", "invalid_type")
    if "minimum" in schema and not schema["minimum"] <= value <= schema["maximum"]:
        raise _create_error(name, f"must be from {schema['minimum']} to {schema['maximum']}")
    if "enum" in schema and value not in schema["enum"]:
        raise _create_error(name, f"is not supported with the value {value!r:.50}", "unsupported_value")


def _parse_chat(messages: list[Any]) -> Messages:
    for number, message in enumerate(messages, 1):
        items = message.items() if isinstance(message, dict) else ()
        if unknown_keys := [key for key, value in items if value and key not in _MESSAGE_KEYS]:
            raise InputError(f"message {number} has {unknown_keys[0]!r:.50}, which is not supported")
    return parse_messages(messages)


def _parse_prompts(prompt: str | list[Any], vocabulary_size: int) -> Sequence[Any]:
    prompts = [prompt] if isinstance(prompt, str) or (prompt and type(prompt[0]) is int) else prompt

    def is_valid(each: Any) -> bool:
        has_ids = isinstance(each, list) and all(
            type(id_) is int and 0 <= id_ < vocabulary_size for id_ in each
        )
        return isinstance(each, str) or (has_ids and bool(each))

    if not (prompts and all(map(is_valid, prompts))):
        raise InputError(f"'prompt' must be a string, token ids below {vocabulary_size}, or a list of either")
    return prompts


def _parse_tools(fields: Mapping[str, Any]) -> tuple[Tools, Sequence[str]]:
    """Return the tools that the model sees, and the names of those of which it must call one."""
    with blame_parameter("tools"):
        tools = parse_tools(fields["tools"]) if fields.get("tools") else ()
    names = list(get_tool_schemas(tools))
    match fields.get("tool_choice", "auto"):
        case "auto":
            return tools, ()
        case "none":
            return (), ()
        case "required" if names:
            return tools, names
        case {"type": "function", "function": {"name": name}} if name in names:
            return tools, [name]
    raise _create_error("tool_choice", "must be 'auto' or 'none' or, with 'tools', 'required' or one of them")


def _parse_response_format(value: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    match value:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_object"} if len(value) == 1:
            return {"type": "object"}
    problem = (
        "must have the type 'text', 'json_object', or 'json_schema' with an object as 'json_schema.schema'"
    )
    raise _create_error("response_format", problem)


def _parse_biases(biases: Mapping[str, Any], vocabulary_size: int) -> dict[int, float]:
    if len(biases) > _MAX_BIAS_COUNT:
        raise _create_error("logit_bias", f"may have at most {_MAX_BIAS_COUNT} entries")
    for key, bias in biases.items():
        if not (key.isdecimal() and len(key) < 10 and int(key) < vocabulary_size):
            raise _create_error(
                "logit_bias", f"has the key {key!r:.50}; expected an id below {vocabulary_size}"
            )
        _check_parameter("logit_bias", bias, _describe_range("number", -100, 100))
    return {int(key): float(bias) for key, bias in biases.items()}


def _parse_options(fields: Mapping[str, Any], is_chat: bool) -> CompletionOptions:
    stream_options = {
        "include_usage": _describe("boolean"),
        "include_obfuscation": _describe("boolean", enum=[False]),
    }
    for name, value in fields.get("stream_options", {}).items():
        if value is not None:
            _check_parameter(f"stream_options.{name}", value, stream_options.get(name))
    return CompletionOptions(
        is_chat,
        fields.get("stream", False),
        bool(fields.get("stream_options", {}).get("include_usage")),
        fields.get("n", 1),
        fields.get("parallel_tool_calls", True),
    )


def _parse_settings(fields: Mapping[str, Any], is_chat: bool, default_seed: int) -> GenerationSettings:
    with blame_parameter("chat_template_kwargs"):
        variables = parse_template_variables(fields.get("chat_template_kwargs", {}))
    stop = fields.get("stop", ())
    max_tokens = fields.get("max_tokens", MAX_INTEGER if is_chat else _DEFAULT_TEXT_TOKENS)
    tools, required_tools = _parse_tools(fields)
    return GenerationSettings(
        raw=not is_chat,
        max_tokens=fields.get("max_completion_tokens", max_tokens),
        sampling={name: fields.get(name) for name in _SAMPLING_NAMES},
        seed=fields.get("seed", default_seed) % 2**64,
        stop_strings=[stop] if isinstance(stop, str) else stop,
        tools=tools,
        required_tools=required_tools,
        json_schema=_parse_response_format(fields.get("response_format")),
        template_variables=variables,
    )


def parse_body(body: Any, is_chat: bool, vocabulary_size: int, default_seed: int) -> CompletionBody:
    """A parameter whose value is null counts as absent."""
    if not isinstance(body, dict):
        raise HttpError(400, "the body must be a JSON object")
    fields = {name: value for name, value in body.items() if value is not None}
    for name, value in fields.items():
        _check_parameter(name, value, (CHAT_PARAMETERS if is_chat else TEXT_PARAMETERS).get(name))
    if (name := "messages" if is_chat else "prompt") not in fields:
        raise _create_error(name, "is required", "missing_required_parameter")
    with blame_parameter(name):
        prompts = [_parse_chat(fields[name])] if is_chat else _parse_prompts(fields[name], vocabulary_size)
    options = _parse_options(fields, is_chat)
    if len(prompts) * options.choices_per_prompt > MAX_CHOICE_COUNT:
        raise _create_error("prompt", f"times 'n' gives over {MAX_CHOICE_COUNT} completions")
    logit_offsets = LogitOffsets(
        fields.get("presence_penalty", 0),
        fields.get("frequency_penalty", 0),
        _parse_biases(fields.get("logit_bias", {}), vocabulary_size),
    )
    return CompletionBody(prompts, _parse_settings(fields, is_chat, default_seed), logit_offsets, options)
