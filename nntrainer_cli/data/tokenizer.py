"""A model's tokenizer and chat template, from a directory of the files that Transformers saves."""

import json
import os
import zlib
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

from nntrainer_cli.errors import InputError
from nntrainer_cli.system.extras import require_extra
from nntrainer_cli.system.heap import release_freed_memory

Messages = Sequence[Mapping[str, Any]]
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
    "config.json",
)
#: The template that Transformers selects for a chat with tools.
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
#: The keys of a message that hold its reasoning, in order of precedence.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
MAX_FILE_BYTES = 256 << 20
#: A template may give this many characters, and so many for each that its messages have.
_MAX_ADDED_CHARACTERS, _MAX_REPEATS = 1 << 16, 8


def read_bytes(path: Path) -> bytes:
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise OSError(0, f"expected a file of at most {MAX_FILE_BYTES >> 20} MiB there")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}") from None


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(value := read_json_value(path), dict):
        raise InputError(f"{path}: expected a JSON object")
    return value


def checksum_of(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"


def _alias_reasoning(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Copy a message's reasoning to both keys that templates read, as Transformers does."""
    for key in filter(message.__contains__, REASONING_KEYS):
        return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeError:
        raise InputError("the text holds a character that is not valid Unicode") from None


class Tokenizer:
    """Each file is read when it is first needed. `vocabulary` is the number of tokens that the model has."""

    def __init__(self, directory: Path, vocabulary: int) -> None:
        self.directory, self._vocabulary = directory, vocabulary

    def optional(self, name: str) -> dict[str, Any]:
        return read_json(self.directory / name) if os.path.exists(self.directory / name) else {}

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self.optional("special_tokens_map.json") | self.optional("tokenizer_config.json")

    @cached_property
    def generation(self) -> dict[str, Any]:
        return self.optional("generation_config.json") or self.optional("config.json")

    @cached_property
    def checksum(self) -> str:
        return checksum_of(read_bytes(self.directory / "tokenizer.json"))

    def require(self, checksum: str | None, origin: str) -> None:
        """Refuse to stand in for the tokenizer that some weights go with."""
        if checksum and checksum != self.checksum:
            raise InputError(
                f"{self.directory / 'tokenizer.json'}: is not the tokenizer of {origin or 'the weights'}; "
                "name that one as 'tokenizer' in [Model]"
            )

    @cached_property
    def _library(self) -> Any:
        require_extra("tokenizers")
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        import tokenizers

        path = self.directory / "tokenizer.json"
        try:
            library: Any = tokenizers.Tokenizer.from_file(str(path))
            library.truncation = library.padding = None
            library = library.compile()
        except Exception as error:  # the library has no class of its own for these
            raise InputError(f"{path}: not a valid tokenizer: {error}") from None
        release_freed_memory()
        return library

    def encode(self, text: str, starts: bool) -> list[int]:
        """With `starts`, the tokenizer adds its start token, if it has one."""
        _require_unicode(text)
        return self._check_ids(self._library.encode(text, add_special_tokens=starts).ids)

    def encode_pair(self, first: str, second: str, maximum: int) -> tuple[list[int], list[int], bool]:
        """Return the token ids and segment ids of the pair template, and whether the longer text was truncated."""
        _require_unicode(first + second)
        encoding = self._library.encode((first, second))
        if is_truncated := len(encoding.ids) > maximum:
            from tokenizers import Truncation

            encoding = self._library.encode((first, second), truncation=Truncation(maximum))
        return self._check_ids(encoding.ids), encoding.type_ids, is_truncated

    def _check_ids(self, tokens: list[int]) -> list[int]:
        if (highest := max(tokens, default=0)) >= self._vocabulary:
            raise InputError(
                f"{self.directory}: the tokenizer gives token {highest}, and the model has {self._vocabulary}"
            )
        return tokens

    @cached_property
    def special_affixes(self) -> tuple[list[int], list[int]]:
        """The IDs of the special tokens that the tokenizer adds before a text, and after it."""
        token_ids, text_ids = self.encode("a", True), self.encode("a", False)
        for start in reversed(range(len(token_ids) - len(text_ids) + 1)):
            if token_ids[start : start + len(text_ids)] == text_ids:
                return token_ids[:start], token_ids[start + len(text_ids) :]
        return [], []

    def has_affix(self, token_ids: Sequence[int], affix_ids: list[int], at_end: bool = False) -> bool:
        """Whether `token_ids` start, or end, with `affix_ids`, apart from whitespace."""
        direction = -1 if at_end else 1
        ordered_ids = dropwhile(
            lambda id_: self.decode([id_], special=True).isspace(), token_ids[::direction]
        )
        return list(islice(ordered_ids, len(affix_ids))) == affix_ids[::direction]

    def encode_plain(self, text: str, add_suffix: bool = True) -> list[int]:
        """Encode `text` for a language model, adding only those of `special_affixes` that it does not have."""
        prefix_ids, suffix_ids = self.special_affixes
        token_ids = self.encode(text, starts=False)
        if add_suffix and not self.has_affix(token_ids, suffix_ids, at_end=True):
            token_ids += suffix_ids
        return token_ids if self.has_affix(token_ids, prefix_ids) else prefix_ids + token_ids

    def encode_continuation(self, text: str, context: str = "a") -> list[int]:
        """Encode `text` as it would follow `context`, without the space that SentencePiece prepends to a text."""
        context_ids, token_ids = self.encode(context, False), self.encode(context + text, False)
        if token_ids[: len(context_ids)] == context_ids:
            return token_ids[len(context_ids) :]
        return self.encode(text, False)

    def starts_with_special_token(self, text: str) -> bool:
        return text.lstrip().startswith(self._special_texts)

    @cached_property
    def _special_texts(self) -> tuple[str, ...]:
        return tuple(token.content for token in self._library.added_tokens.values() if token.special)

    def encode_within(self, text: str, maximum: int) -> tuple[list[int], bool]:
        """With the special tokens at both ends, and whether some before the last ones had to be left out."""
        if len(tokens := self.encode(text, True)) <= maximum:
            return tokens, False
        suffix_ids = self.special_affixes[1]
        return tokens[: maximum - len(suffix_ids)] + suffix_ids, True

    def within(self, tokens: Sequence[int], prefix_ids: Sequence[int]) -> tuple[int, int]:
        """Of the tokens of a text: how many lie wholly in the prefix `prefix_ids`, and how many at least in part.

        The prefix may have other tokens on its own, so it is their characters that are counted.
        """

        def characters(some: Sequence[int]) -> int:
            whole = (text := self.decode(some, special=True)).rstrip("\ufffd")
            return len(whole) + (whole != text)

        expected, count = characters(prefix_ids), len(prefix_ids)
        if tokens[:count] == prefix_ids and characters(tokens[: count + 1]) > expected:
            return count, count
        count = bisect_right(
            range(1, len(tokens) + 1), expected, key=lambda count: characters(tokens[:count])
        )
        return count, min(count + (characters(tokens[:count]) < expected), len(tokens))

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return str(self._library.decode(list(tokens), skip_special_tokens=not special))

    def get_token(self, token_id: int) -> str:
        """Return the token as the vocabulary spells it."""
        return str(self._library.id_to_token(token_id))

    def named(self, name: str) -> str | None:
        """The text of a token that the settings name, such as `eos_token`."""
        value = self.settings.get(name)
        value = value.get("content") if isinstance(value, dict) else value
        return value if isinstance(value, str) else None

    def number_of(self, name: str) -> int | None:
        """Of a token that the settings name."""
        text = self.named(name)
        token_id: int | None = self._library.token_to_id(text) if text else None
        return token_id

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """The first is the one that ends a text."""
        given = self.generation.get("eos_token_id")
        tokens = [self.number_of("eos_token"), *(given if isinstance(given, list) else [given])]
        return tuple(dict.fromkeys(t for t in tokens if type(t) is int and 0 <= t < self._vocabulary))

    @cached_property
    def stop_texts(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.decode([id_], special=True) for id_ in self.stop_tokens)))

    def _read_template(self, name: str, file_name: str) -> str | None:
        """Template files take precedence over all templates in tokenizer_config.json."""
        if os.path.exists(path := self.directory / file_name):
            return read_bytes(path).decode("utf-8-sig", "replace")
        if os.path.exists(self.directory / "chat_template.jinja"):
            return None
        templates = self.settings.get("chat_template")
        if isinstance(templates, list):
            templates = {
                str(each.get("name")): each.get("template") for each in templates if type(each) is dict
            }
        source = (templates if isinstance(templates, dict) else {"default": templates}).get(name)
        return source if isinstance(source, str) else None

    @cached_property
    def template(self) -> str | None:
        return self._read_template("default", "chat_template.jinja")

    @cached_property
    def tool_template(self) -> str | None:
        return self._read_template("tool_use", TOOL_TEMPLATE_FILE)

    def select_template(self, has_tools: bool) -> str:
        """Return the source of the chat template that Transformers would apply."""
        if not (source := (has_tools and self.tool_template) or self.template):
            raise InputError(
                f"{self.directory}: the model has no chat template, so it takes plain text only; "
                "init gives it one with --chat-template"
            )
        return source

    @cached_property
    def _compile_template(self) -> Callable[[str], Any]:
        require_extra("jinja2")
        from nntrainer_cli.data.chat_template import compile_template

        return cache(compile_template)

    @cached_property
    def _template_defaults(self) -> dict[str, Any]:
        """The variables that every template gets. A special token that the model lacks stays undefined."""
        extra_tokens = self.settings.get("extra_special_tokens")
        tokens = {name: self.named(name) for name in self.settings if name.endswith("_token")}
        tokens |= extra_tokens if isinstance(extra_tokens, dict) else {}
        return {"tools": None, "documents": None} | {name: text for name, text in tokens.items() if text}

    def render(self, messages: Messages, answer_follows: bool = False, **more: Any) -> str:
        """Apply the chat template to `messages`, with the template variables `more`."""
        source = self.select_template(bool(more.get("tools")))
        variables = self._template_defaults | more
        variables |= {
            "messages": list(map(_alias_reasoning, messages)),
            "add_generation_prompt": answer_follows,
        }
        pieces, length, input_length = [], 0, 0
        try:
            for piece in self._compile_template(source).generate(variables):
                pieces.append(piece)
                if (length := length + len(piece)) > _MAX_ADDED_CHARACTERS:
                    input_length = input_length or len(str([messages, more]))
                    if length > _MAX_ADDED_CHARACTERS + _MAX_REPEATS * input_length:
                        raise ValueError("it gives far more text than the messages have")
        except InputError:
            raise
        except Exception as error:  # a template can raise whatever Python's operators do
            has_calls = any(message.get("tool_calls") for message in messages)
            if has_calls and "tool_calls" not in source:
                raise InputError(
                    "has 'tool_calls', which the model's chat template does not support; start from a model whose "
                    "template does, or remove such chats"
                ) from None
            raise InputError(f"the chat template of {self.directory} failed: {error}") from None
        return "".join(pieces)
