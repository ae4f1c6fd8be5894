"""Constrained decoding: llguidance gives the tokens that can continue a JSON value or a tool call."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.errors import InputError
from nntrainer_cli.jobs.generation.tool_calls import CallFormat, ToolSchemas
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.system.extras import import_extra

MAX_SCHEMA_CHARACTERS = 1 << 16
#: These bound a matcher's memory, which `overheads.MATCHER_BYTES` states.
_LIMITS = {"max_lexer_states": 10_000, "max_grammar_size": 6000, "initial_lexer_fuel": 300_000}
#: Without whitespace between values, since a small model may otherwise write it until its token limit.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
#: Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on.
_BYTE_BY_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(code): byte for code, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE_BYTES}), 256)
}


class _Vocabulary:
    """The tokenizer as llguidance's `TokenizerWrapper` takes it. Loading tokenizer.json would hold a second copy."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer, self._text_ids = tokenizer, tokenizer.encode("a", starts=False)
        self._prefix = tokenizer.decode(self._text_ids)
        self.eos_token_id = tokenizer.stop_tokens[0]
        self.special_token_ids: list[int] = []
        self.tokens = [self._get_bytes(token_id) for token_id in range(size)]

    def _get_bytes(self, token_id: int) -> bytes:
        text = self._tokenizer.decode([*self._text_ids, token_id]).removeprefix(self._prefix)
        if not text or token_id in self._tokenizer.stop_tokens:
            self.special_token_ids.append(token_id)
            return f"<[{token_id}]>".encode()
        if "\ufffd" not in text:
            return text.encode()
        token = self._tokenizer.get_token(token_id)  # it has a part of a character
        if match := re.fullmatch("<0x([0-9A-F]{2})>", token):
            return bytes.fromhex(match[1])
        if all(character in _BYTE_BY_CHARACTER for character in token):
            return bytes(_BYTE_BY_CHARACTER[character] for character in token)
        return text.encode()

    def __call__(self, data: bytes) -> list[int]:
        return self._tokenizer.encode_continuation(data.decode(), context="\n")


def _write_json_rule(schema: Mapping[str, Any]) -> str:
    def reject_external_reference(node: dict[str, Any]) -> dict[str, Any]:
        if isinstance(reference := node.get("$ref"), str) and not reference.startswith("#"):
            raise InputError(
                f"the JSON schema has '$ref': {reference!r:.80}; only a reference within the schema, which starts "
                "with #, is supported"
            )
        return node

    try:
        text = json.dumps({**schema, "x-guidance": _JSON_OPTIONS}, allow_nan=False)
        json.loads(text, object_hook=reject_external_reference)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the JSON schema is not valid JSON: {error}") from None
    return f"%json {text}"


def _write_call_rules(schemas: ToolSchemas, call_format: CallFormat | None) -> list[str]:
    """Return the rules of `calls`: what follows a start marker, as JSON."""
    rules, alternatives = [], []
    for index, (name, schema) in enumerate(schemas.items()):
        opening = f'{{"name": {json.dumps(name)}, "arguments": '
        alternatives.append(f'{json.dumps(opening)} arguments_{index} "}}"')
        closed_schema = {"type": "object", "additionalProperties": False, **schema}
        rules.append(f"arguments_{index}: {_write_json_rule(closed_schema)}")
    calls = '"[" call "]"' if call_format and call_format.is_list else "call"
    return [f'calls: "\\n"? {calls}', f"call: {' | '.join(alternatives)}", *rules]


def _get_error(matcher: Any) -> str:
    return str(matcher.get_error()).partition("\n")[0][:300]


class Constraint:
    """The state of one output in a grammar.

    With a `trigger`, the grammar applies after each occurrence of that text, and the rest of the output is free.
    """

    def __init__(self, matcher: Any, trigger: str = "") -> None:
        self._matcher, self._trigger = matcher, trigger
        self._is_active, self._recent_text = not trigger, ""

    def copy(self) -> Constraint:
        return Constraint(self._matcher.deep_copy(), self._trigger)

    def _check_state(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"the JSON schema is too complex to follow: {_get_error(self._matcher)}")

    def mask_logits(self, logits: Array) -> None:
        if not self._is_active:
            return
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check_state()
        np.putmask(logits, np.unpackbits(~bits, count=len(logits), bitorder="little").view(bool), -np.inf)

    def add_token(self, token_id: int, text: str) -> None:
        if self._is_active:
            self._matcher.consume_token(token_id)
            self._check_state()
            if self._trigger and self._matcher.is_stopped():
                self._matcher.reset()
                self._is_active = False
        else:
            recent_text = self._recent_text + text
            self._is_active = recent_text.rstrip().endswith(self._trigger)
            self._recent_text = "" if self._is_active else recent_text[-len(self._trigger) :]


class ConstraintCompiler:
    def __init__(self, tokenizer: Tokenizer, vocabulary_size: int) -> None:
        if not tokenizer.stop_tokens:
            raise InputError("a JSON schema needs a model with a stop token, and this one has none")
        self._tokenizer = tokenizer
        self._library: Any = import_extra("llguidance")
        vocabulary = _Vocabulary(tokenizer, vocabulary_size)
        self._vocabulary = self._library.LLTokenizer(
            self._library.TokenizerWrapper(vocabulary),
            eos_token=list(tokenizer.stop_tokens),
            slices=self._library.LLTokenizer.json_slices(),
        )
        vocabulary.tokens.clear()  # the library has copied them

    def _create_matcher(self, rules: Collection[str]) -> Any:
        if (length := sum(map(len, rules))) > MAX_SCHEMA_CHARACTERS:
            raise InputError(f"the JSON schema has {length} characters; the limit is {MAX_SCHEMA_CHARACTERS}")
        grammar = self._library.LLMatcher.grammar_from_lark("\n".join(rules))
        limits = self._library.LLParserLimits(**_LIMITS, verbose_errors=False)
        matcher = self._library.LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            cause = re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", _get_error(matcher))
            raise InputError(f"the JSON schema is not supported: {cause}")
        return matcher

    def compile_output(
        self, schema: Mapping[str, Any] | None, tool_schemas: ToolSchemas, call_format: CallFormat | None
    ) -> Constraint:
        """Constrain the whole output to a JSON value of `schema`, or to a call of one of `tool_schemas`."""
        alternatives, rules = [], []
        if schema is not None:
            alternatives.append("answer")
            rules.append(f"answer: {_write_json_rule(schema)}")
        if tool_schemas:
            marker_ids = self._tokenizer.encode_continuation(
                call_format.start_marker if call_format else "", "\n"
            )
            alternatives.append(" ".join([*(f"<[{token_id}]>" for token_id in marker_ids), "calls"]))
            rules += _write_call_rules(tool_schemas, call_format)
        return Constraint(self._create_matcher([f"start: {' | '.join(alternatives)}", *rules]))

    def compile_calls(self, tool_schemas: ToolSchemas, call_format: CallFormat) -> Constraint:
        """Constrain only the calls that the model starts by itself."""
        rules = ["start: calls", *_write_call_rules(tool_schemas, call_format)]
        return Constraint(self._create_matcher(rules), call_format.start_marker)
