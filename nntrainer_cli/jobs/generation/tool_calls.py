"""Parses the tool calls in a model's output, in the formats that chat templates ask for."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypedDict

from nntrainer_cli.jobs.generation.output_text import StopFilter

#: The JSON schema of each tool's parameters, by the tool's name.
type ToolSchemas = Mapping[str, Mapping[str, Any]]


class ToolCall(TypedDict):
    name: str
    arguments: dict[str, Any]


class CallFormat(NamedTuple):
    start_marker: str
    end_marker: str = ""
    #: Whether one pair of markers encloses a list of calls.
    is_list: bool = False
    #: What a template that asks for this format may contain in place of `start_marker`.
    template_hint: str = ""


_CALL_FORMATS = (
    CallFormat("<tool_call>", "</tool_call>"),  # Qwen, SmolLM3, Granite 4
    CallFormat("<|tool_call|>", "<|/tool_call|>", True, "<|tool|>"),  # Granite 3, Phi-4-mini
    CallFormat("[TOOL_CALLS]", is_list=True),  # Mistral
    CallFormat("<|tool_call_start|>", "<|tool_call_end|>", True, "List of tools: "),  # LFM2
    CallFormat("<function_calls>", "</function_calls>"),  # OLMo 3
    CallFormat("<|tool_call>", "<tool_call|>"),  # Gemma 4
)
#: Llama 3 starts a call with this marker or with none.
_START_MARKERS = (*(each.start_marker for each in _CALL_FORMATS), "<|python_tag|>")
_END_MARKERS = tuple(each.end_marker for each in _CALL_FORMATS if each.end_marker)
_GEMMA_QUOTE = '<|"|>'
#: The special tokens that a call may contain.
MARKERS = (*_START_MARKERS, *_END_MARKERS, _GEMMA_QUOTE, "[CALL_ID]", "[ARGS]")
_MARKER_PATTERN = re.compile(f"({'|'.join(map(re.escape, (*_START_MARKERS, *_END_MARKERS)))})")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_PARSING_ERRORS = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


def find_call_format(template: str) -> CallFormat | None:
    """Return the format that the source of a chat template asks for; None for JSON without markers."""
    for each in _CALL_FORMATS:
        if each.start_marker in template or (each.template_hint and each.template_hint in template):
            return each
    return None


def _parse_json_calls(body: str) -> Iterator[tuple[Any, Any]]:
    while body:
        value, end = json.JSONDecoder().raw_decode(body)
        body = body[end:].lstrip(" \r\n;,")
        for call in value if isinstance(value, list) else [value]:
            match call:
                case {"function": {"name": name, **rest}} | {"name": name, **rest} if not (
                    rest.keys() - {"arguments", "parameters", "id", "type"}
                ):
                    arguments = rest.get("arguments", rest.get("parameters", {}))
                    yield name, json.loads(arguments) if isinstance(arguments, str) else arguments
                case _:
                    raise ValueError("the object is not a call")


class _ConstantReplacer(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _evaluate_literal(node: ast.expr) -> Any:
    """Evaluate a literal of Python or JSON. Any other expression is a ValueError."""
    return ast.literal_eval(_ConstantReplacer().visit(node))


def _parse_python_calls(body: str, schemas: ToolSchemas) -> Iterator[tuple[Any, Any]]:
    """Parse `[f(a=1), g()]`, or one call on each line."""
    name_by_identifier = {name.replace("-", "_"): name for name in schemas if "-" in name}
    for identifier, name in name_by_identifier.items():
        body = body.replace(f"{name}(", f"{identifier}(")
    for statement in ast.parse(body).body:
        value = statement.value if isinstance(statement, ast.Expr) else None
        for call in value.elts if isinstance(value, ast.List) else [value]:
            if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
                raise ValueError("expected a call with keyword arguments")
            identifier = ast.unparse(call.func)
            arguments = {each.arg: _evaluate_literal(each.value) for each in call.keywords}
            yield name_by_identifier.get(identifier, identifier), arguments


def _parse_xml_arguments(body: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    """Values have no quotes in this format, so the schema tells a string from a number."""
    arguments = {}
    for name, text in re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", body, re.DOTALL):
        arguments[name] = text
        definition = dict(schema.get("properties", {}).get(name) or {})
        types = [each.get("type") for each in (definition, *map(dict, definition.get("anyOf", ())))]
        if "string" not in str(types):
            with suppress(*_PARSING_ERRORS):
                arguments[name] = _evaluate_literal(ast.parse(text.strip(), mode="eval").body)
    return arguments


def _parse_gemma_arguments(body: str) -> Any:
    """Parse JSON whose keys have no quotes, and whose strings lie between `_GEMMA_QUOTE`s without escapes."""
    pieces = body.split(_GEMMA_QUOTE)
    pieces[1::2] = map(repr, pieces[1::2])
    pieces[::2] = (re.sub(r"(?<=[{,])\s*([^{}\[\],:]+?)\s*:", r'"\1":', each) for each in pieces[::2])
    return _evaluate_literal(ast.parse("".join(pieces), mode="eval").body)


def _parse_body(body: str, schemas: ToolSchemas) -> Iterator[tuple[Any, Any]]:
    """Yield the name and the arguments of each call between two markers."""
    if re.match(r"\[?\s*{", body):
        yield from _parse_json_calls(body)
    elif body.startswith("<function=") and body.endswith("</function>"):
        for name, arguments in re.findall(r"<function=([^>]+)>(.*?)</function>", body, re.DOTALL):
            yield name, _parse_xml_arguments(arguments, schemas.get(name, {}))
    elif match := re.fullmatch(r"call:([^{]+)({.*})", body, re.DOTALL):
        yield match[1], _parse_gemma_arguments(match[2])
    elif match := re.fullmatch(r"([\w.-]+)(?:\[CALL_ID]\w*)?\[ARGS](.*)", body, re.DOTALL):
        yield match[1], json.loads(match[2])
    else:
        yield from _parse_python_calls(body, schemas)


def _parse_calls(body: str, schemas: ToolSchemas) -> list[ToolCall]:
    """Return no calls unless all of `body` is valid, and calls only tools of `schemas`."""
    with suppress(*_PARSING_ERRORS):
        pairs = json.loads(json.dumps(list(_parse_body(body.strip(), schemas)), allow_nan=False))
        if all(name in schemas and isinstance(arguments, dict) for name, arguments in pairs):
            return [ToolCall(name=name, arguments=arguments) for name, arguments in pairs]
    return []


def split_tool_calls(text: str, schemas: ToolSchemas) -> tuple[str, list[ToolCall]]:
    """Return the text outside valid calls, and those calls. The start of `text` may be a call without a marker."""
    pieces, content, calls = ["", *_MARKER_PATTERN.split(text)], "", list[ToolCall]()
    follows_call = False
    for marker, body in zip(pieces[::2], pieces[1::2], strict=True):
        if marker in _END_MARKERS:
            content += body if follows_call else marker + body
            follows_call = False
        else:
            new_calls = _parse_calls(body, schemas)
            calls += new_calls
            follows_call = bool(new_calls)
            content += "" if new_calls else marker + body
    return content if content.strip() or not calls else "", calls


class ToolCallFilter:
    """Passes on the text before the first call, and holds back the rest until the output ends."""

    def __init__(self, schemas: ToolSchemas) -> None:
        self._schemas = schemas
        self._marker_filter = StopFilter(_START_MARKERS)
        #: The whole output, for as long as it may be a call without a marker.
        self._opening: str | None = ""

    def filter(self, text: str) -> str:
        if self._opening is not None:
            self._opening += text
            if self._opening.lstrip()[:1] in ("", "{", "["):
                return ""
            text, self._opening = self._opening, None
        return self._marker_filter.filter(text)

    def finish(self) -> tuple[str, list[ToolCall]]:
        """Return the rest of the text, and the calls."""
        held_text = self._opening or self._marker_filter.flush() + self._marker_filter.remainder
        return split_tool_calls(held_text, self._schemas)


def format_tool_calls(calls: Sequence[Mapping[str, Any]], call_format: CallFormat | None) -> str:
    """Write `calls` as JSON between the markers of `call_format`."""
    start_marker, end_marker, is_list, _ = call_format or CallFormat("")
    values = [calls] if is_list else calls
    return "\n".join(start_marker + json.dumps(each, ensure_ascii=False) + end_marker for each in values)
