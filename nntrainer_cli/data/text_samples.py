"""From a text or a chat to tokens, and which of them a model is to learn."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from nntrainer_cli.data.chat_messages import PLACEHOLDER, remove_duplicate_tokens
from nntrainer_cli.data.json_text import parse_json_field
from nntrainer_cli.data.text_records import (
    TEMPLATE_KEYS,
    Fields,
    RecordParser,
    count_common_items,
    format_ignore_hint,
    is_empty,
)
from nntrainer_cli.data.tokenizer import REASONING_KEYS, Messages, Tokenizer
from nntrainer_cli.errors import InputError

#: Keys of a message that a template need not render, by role. Those of a tool only refer to its call.
_STRUCTURAL_KEYS = {"assistant": ("weight",), "tool": ("tool_call_id", "name")}
_RESERVED_VARIABLES = ("self", "messages", "add_generation_prompt", "answer_follows")
#: For a template that writes today's date. Samples that changed overnight could not be resumed or scored again.
_TODAY = datetime(2024, 7, 26)  # the default of the templates of Llama 3


class Sample(NamedTuple):
    tokens: list[int]
    supervised: list[bool]
    truncated: bool = False


def _alike(a: str, b: str) -> int:
    """How many characters both start with."""
    return bisect_left(range(1, len(b) + 1), True, key=lambda length: not a.startswith(b[:length]))


class Sampler:
    """A sample is tokenised once, as a whole, and its supervised tokens are found by the characters that they cover."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_length: int,
        parser: RecordParser | None = None,
        masks_chats: bool = True,
        templates_texts: bool = True,
    ) -> None:
        """Without `masks_chats`, a chat has no supervised token, and its template is applied only once.

        With `templates_texts`, a prompt that is a text becomes a user's message, and its answer an assistant's.
        """
        self._parser = parser or RecordParser()
        self._ignored_keys, self._masks_chats = self._parser.ignored_keys, masks_chats
        self._templates_texts = templates_texts
        self._tokenizer, self._max_length = tokenizer, max_length
        #: A token that ended an answer, and that would not stop generation.
        self.unstopped = ""
        #: The (role, key) pairs that the template is known to render. A record's own keys have the role "".
        self._rendered_keys = {("user", "content"), ("assistant", "content")}

    @staticmethod
    def max_characters(max_length: int) -> int:
        """Text beyond this would be truncated anyway, so it is not tokenised."""
        return 1024 + 16 * max_length

    def of_record(self, record: Any) -> Sample:
        fields = self._parser.parse_record(record)
        if "chosen" in fields:
            raise InputError(
                "is preference data ('chosen' and 'rejected'), which needs 'objective = dpo' in [Model]; to train on "
                "the preferred answers alone, write 'completion = chosen' and 'ignore = rejected' in the data section"
            )
        if "messages" in fields:
            return self._of_chat(fields["messages"], 0, self._parse_variables(fields))
        if "text" in fields:
            self._reject_template_keys(fields)
            return self._of_text("", fields["text"])
        prompt, completion = self._convert_to_turns(fields, "completion")
        if isinstance(prompt, str):
            return self._of_text(prompt, completion)
        return self._of_chat([*prompt, *completion], len(prompt), self._parse_variables(fields))

    def encode_pair(self, record: Any) -> list[Sample]:
        """Return the chosen and the rejected sequence. As in TRL, all that follows the prompt is supervised."""
        fields = self._parser.parse_record(record)
        if "chosen" not in fields:
            raise InputError("expected 'chosen' and 'rejected', since [Model] has 'objective = dpo'")
        prompt, *answers = self._convert_to_turns(fields, "chosen", "rejected")
        maximum = self.max_characters(self._max_length)
        if isinstance(prompt, str):
            prompt_ids = self._tokenizer.encode_plain(prompt[:maximum], add_suffix=False)
            samples = [self._of_text("", prompt + answer) for answer in answers]
        else:
            variables, samples = self._parse_variables(fields), []
            for answer in answers:
                messages, text = self._render_checked([*prompt, *answer], variables)
                tokens = self._tokenizer.encode(text[:maximum], starts=False)
                samples.append(self._cut(tokens, [], len(text) <= maximum))
            prompt_text = self._render(messages[: len(prompt)], variables, answer_follows=True)
            prompt_ids = self._tokenizer.encode(prompt_text[:maximum], starts=False)
        start = max(1, min(count_common_items(prompt_ids, each.tokens) for each in samples))
        return [each._replace(supervised=[i >= start for i in range(len(each.tokens))]) for each in samples]

    def _render_checked(self, messages: Messages, variables: dict[str, Any]) -> tuple[Messages, str]:
        """Return `messages` without the special tokens that the template writes too, and their text."""
        messages = remove_duplicate_tokens(
            messages, self._tokenizer, lambda chat: self._render(chat, variables)
        )
        text = self._render(messages, variables)
        self._require_rendered(messages, variables, text)
        return messages, text

    def _convert_to_turns(self, fields: Fields, *answer_keys: str) -> list[Any]:
        """Return the prompt and the answers: as messages if the chat template applies to them, else as texts."""
        prompt, answers = fields["prompt"], [fields[key] for key in answer_keys]
        if not isinstance(prompt, str):
            return [prompt, *answers]
        # A prompt that starts with a special token has been through the template already.
        is_formatted = fields.get("is_formatted") or self._tokenizer.starts_with_special_token(prompt)
        if is_formatted or not (self._templates_texts and self._tokenizer.template):
            self._reject_template_keys(fields)
            return [prompt, *answers]
        turns = ("user", prompt), *(("assistant", answer) for answer in answers)
        return [[{"role": role, "content": content}] for role, content in turns]

    def _reject_template_keys(self, fields: Fields) -> None:
        for key in filter(fields.get, TEMPLATE_KEYS):
            raise InputError(f"'{key}' is for a chat template, and none is applied; {self._format_hint(key)}")

    def _format_hint(self, key: str) -> str:
        return format_ignore_hint(key, self._ignored_keys)

    def _parse_variables(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the template variables of a record, as TRL passes them."""
        tools = fields.get("tools")
        variables = parse_json_field(fields.get("chat_template_kwargs", {}), dict, "'chat_template_kwargs'")
        source = self._tokenizer.select_template(bool(tools))
        for name, value in variables.items():
            is_read = name not in _RESERVED_VARIABLES and name in re.findall(r"\w+", source)
            if not (is_read or is_empty(value) or name in self._ignored_keys):
                raise InputError(
                    f"{name!r:.100} in 'chat_template_kwargs' is no option of the chat template of "
                    f"{self._tokenizer.directory}; {self._format_hint(name)}"
                )
        dropped_names = {*self._ignored_keys, *_RESERVED_VARIABLES}
        variables = {name: value for name, value in variables.items() if name not in dropped_names}
        return {"tools": tools or None} | variables

    def of_stream(self, pieces: Iterable[str]) -> Iterator[Sample]:
        """One long text. Each sample starts with the last token of the one before, so that all are predicted."""
        tokens: list[int] = []
        for index, piece in enumerate(pieces):
            tokens += (
                self._tokenizer.encode_continuation(piece)
                if index
                else self._tokenizer.encode_plain(piece, add_suffix=False)
            )
            while len(tokens) >= self._max_length:
                yield Sample(tokens[: self._max_length], [False] + [True] * (self._max_length - 1))
                del tokens[: self._max_length - 1]
        if len(tokens := self._ended(tokens)) > 1:
            yield Sample(tokens, [False] + [True] * (len(tokens) - 1))

    def _ended(self, tokens: list[int]) -> list[int]:
        if not (stops := self._tokenizer.stop_tokens):
            raise InputError(
                f"{self._tokenizer.directory}: no end token is known; name one as eos_token in tokenizer_config.json"
            )
        suffix_ids = self._tokenizer.special_affixes[1]
        end_ids = suffix_ids if stops[0] in suffix_ids else [stops[0], *suffix_ids]
        return tokens if self._tokenizer.has_affix(tokens, end_ids, at_end=True) else tokens + end_ids

    def _cut(self, tokens: list[int], supervised: list[bool], whole: bool) -> Sample:
        limit = self._max_length
        return Sample(tokens[:limit], [False, *supervised[1:limit]], len(tokens) > limit or not whole)

    def _of_text(self, prompt: str, completion: str) -> Sample:
        text = (prompt + completion)[: self.max_characters(self._max_length)]
        whole = len(text) == len(prompt) + len(completion)
        tokens = self._tokenizer.encode_plain(text, add_suffix=False)
        prompt_ids = self._tokenizer.encode_plain(text[: len(prompt)], add_suffix=False)
        first = self._tokenizer.within(tokens, prompt_ids)[0] if prompt else 0
        if whole:
            tokens = self._ended(tokens)
            first = min(first, len(tokens) - 1)
        supervised = [index >= first for index in range(len(tokens))]
        return self._cut(tokens, supervised, whole)

    def _of_chat(self, messages: Messages, first: int, variables: dict[str, Any]) -> Sample:
        """The answers from message `first` on, but those of weight 0.

        Each lies where the text changes when a mark is put in its place. It also takes in what the template writes
        between the prompt and the answer, such as Qwen3's empty thoughts, because the model will have to write that.
        """
        answers = [n for n, message in enumerate(messages) if message["role"] == "assistant" and n >= first]
        if not answers:
            raise InputError("the chat has no message of the role 'assistant', so there is nothing to learn")
        for number in (n for n in answers if messages[n].get("weight") not in (None, 0, 1)):
            raise InputError(f"the 'weight' of message {number + 1} must be 0 or 1")
        messages, text = self._render_checked(messages, variables)
        maximum = self.max_characters(self._max_length)
        tokens = self._tokenizer.encode(text[:maximum], starts=False)
        supervised = [False] * len(tokens)
        for number in (n for n in answers if self._masks_chats and messages[n].get("weight") != 0):
            marked = [
                *messages[:number],
                {"role": "assistant", "content": PLACEHOLDER},
                *messages[number + 1 :],
            ]
            other = self._render(marked, variables)
            if (start := _alike(text, other)) > maximum:
                break
            end = len(text) - _alike(text[start:][::-1], other[start:][::-1])
            if text != other:  # else the template leaves this turn out
                if number and text[:start].startswith(
                    prompt := self._render(messages[:number], variables, True)
                ):
                    start = len(prompt)
                begin = self._tokenizer.within(tokens, self._tokenizer.encode(text[:start], starts=False))[0]
                end_ids = self._tokenizer.encode(text[: min(end, maximum)], starts=False)
                after = self._past_end(tokens, self._tokenizer.within(tokens, end_ids)[1])
                supervised[begin:after] = [True] * (after - begin)
        return self._cut(tokens, supervised, len(text) <= maximum)

    def _render(self, messages: Messages, variables: dict[str, Any], answer_follows: bool = False) -> str:
        return self._tokenizer.render(
            messages, answer_follows, **{"strftime_now": _TODAY.strftime} | variables
        )

    def _renders_key(self, messages: Messages, index: int, key: str, variables: dict[str, Any]) -> bool:
        """Whether the value of `key` in message `index` changes the rendered chat."""
        removed_keys = REASONING_KEYS if key in REASONING_KEYS else (key,)
        changed = {name: value for name, value in messages[index].items() if name not in removed_keys}
        if key == "content":
            changed["content"] = PLACEHOLDER
        probe = [*messages[:index], changed, *messages[index + 1 :]]
        # Many templates render reasoning only in the last turn.
        lengths = (len(messages), index + 1) if key in REASONING_KEYS else (len(messages),)
        try:
            return any(
                self._render(probe[:n], variables) != self._render(messages[:n], variables) for n in lengths
            )
        except InputError:  # the template requires the key
            return True

    def _require_rendered(self, messages: Messages, variables: dict[str, Any], text: str) -> None:
        """Templates skip the roles and keys that they do not know. Each is tested where it first appears."""
        error_prefix = f"the chat template of {self._tokenizer.directory} would leave out"
        if variables["tools"] and ("", "tools") not in self._rendered_keys:
            text_without_tools = None
            with suppress(InputError):  # the template requires them
                text_without_tools = self._render(messages, variables | {"tools": None})
            if text_without_tools == text:
                hint = f"give init a template with tools (--chat-template), or, {self._format_hint('tools')}"
                raise InputError(f"{error_prefix} 'tools'; {hint}")
            self._rendered_keys.add(("", "tools"))
        for index, message in enumerate(messages):
            role = message["role"]
            for key, value in message.items():
                is_exempt = key == "role" or key in _STRUCTURAL_KEYS.get(role, ()) or is_empty(value)
                is_exempt |= key == "weight" and value == 0  # Only an assistant's messages are learned.
                if is_exempt or (role, key) in self._rendered_keys:
                    continue
                if self._renders_key(messages, index, key, variables):
                    self._rendered_keys.add((role, key))
                elif key == "content":
                    raise InputError(f"{error_prefix} '{role}', the role of message {index + 1}")
                else:
                    raise InputError(
                        f"{error_prefix} {key!r:.100} of message {index + 1}; {self._format_hint(key)}"
                    )

    def _past_end(self, tokens: list[int], after: int) -> int:
        """From the place after an answer to that after its end token, if only blank space lies between."""
        for number, token in enumerate(tokens[after:], after):
            if token in self._tokenizer.stop_tokens:
                return number + 1
            if shown := self._tokenizer.decode([token], special=True).strip():
                self.unstopped = repr(shown)
                return after if self._tokenizer.decode([token]) else number + 1
        return after
