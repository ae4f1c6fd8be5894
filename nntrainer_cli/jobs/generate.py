"""The job of generating text: from a user's prompts and settings to requests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.data.chat_messages import parse_messages, remove_duplicate_tokens
from nntrainer_cli.data.json_text import parse_json_field
from nntrainer_cli.data.text_samples import Sampler
from nntrainer_cli.data.tokenizer import Messages, Tokenizer
from nntrainer_cli.errors import InputError
from nntrainer_cli.jobs.generation.constraint import Constraint, ConstraintCompiler
from nntrainer_cli.jobs.generation.request import DEFAULT_MAX_TOKENS, Prompt, Request
from nntrainer_cli.jobs.generation.tool_calls import find_call_format
from nntrainer_cli.jobs.generation.tools import (
    Tools,
    get_function,
    get_tool_schemas,
    inline_tool_calls,
    render_with_tools,
)
from nntrainer_cli.jobs.sampling import Sampling
from nntrainer_cli.training.batching.generation import get_text_settings

_MAX_STOP_COUNT, _MAX_STOP_CHARACTERS = 64, 1024
_RESERVED_VARIABLES = {"self", "messages", "tools", "xml_tools", "add_generation_prompt", "answer_follows"}


class ContextLengthError(InputError):
    """A prompt does not fit the context."""

    def __init__(self, size: str, context_length: int) -> None:
        super().__init__(
            f"the prompt has {size}, which leaves no room for an answer in a context of {context_length} tokens"
        )


@dataclass(frozen=True)
class GenerationSettings:
    """What applies to every prompt of a command, of a call, or of an HTTP request."""

    #: Whether a text is continued as it is, without the chat template.
    raw: bool = False
    max_tokens: int = DEFAULT_MAX_TOKENS
    #: Fields of `Sampling`. One that is absent or None has the model's value.
    sampling: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    stop_strings: Sequence[str] = ()
    tools: Tools = ()
    #: If any, the output must be a call of one of the tools with these names.
    required_tools: Sequence[str] = ()
    json_schema: Mapping[str, Any] | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)

    @property
    def has_strict_tools(self) -> bool:
        return any(get_function(tool).get("strict") is True for tool in self.tools)

    @property
    def constrains_output(self) -> bool:
        """Whether a grammar applies from the first token."""
        return self.json_schema is not None or bool(self.required_tools)


def open_tokenizer(
    model: CompiledModel, stored: Preprocessing | None, loaded: Tokenizer | None = None
) -> Tokenizer:
    text = get_text_settings(model)
    tokenizer = loaded or Tokenizer(text.tokenizer, text.vocabulary)
    if stored:
        tokenizer.require(stored.get_input("text").get("tokenizer"), stored.origin)
    tokenizer.encode("", starts=False)  # loads it
    return tokenizer


def parse_template_variables(value: Any) -> Mapping[str, Any]:
    variables = parse_json_field(value, dict, "'chat_template_kwargs'")
    if reserved_names := variables.keys() & _RESERVED_VARIABLES:
        raise InputError(f"'chat_template_kwargs' cannot set '{min(reserved_names)}'")
    return variables


def check_stop_strings(stop_strings: Sequence[object]) -> None:
    if len(stop_strings) > _MAX_STOP_COUNT or not all(
        isinstance(each, str) and 0 < len(each) <= _MAX_STOP_CHARACTERS for each in stop_strings
    ):
        raise InputError(
            f"'stop' takes up to {_MAX_STOP_COUNT} strings of 1 to {_MAX_STOP_CHARACTERS} characters"
        )


def _render_chat(tokenizer: Tokenizer, prompt: str | Messages, settings: GenerationSettings) -> str:
    messages = parse_messages(
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, "prompt"
    )
    template = tokenizer.select_template(bool(settings.tools))
    if "developer" not in template:  # A template may drop a role that it does not know.
        messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
    messages = inline_tool_calls(template, messages)
    messages = remove_duplicate_tokens(messages, tokenizer, tokenizer.render)
    variables = dict(settings.template_variables)
    if settings.constrains_output:  # The grammar allows no reasoning, so the template must not open any.
        variables["enable_thinking"] = False
    if settings.tools:
        return render_with_tools(tokenizer, messages, settings.tools, variables)
    return tokenizer.render(messages, answer_follows=True, **variables)


def encode_prompt(
    tokenizer: Tokenizer,
    prompt: str | Messages,
    context_length: int,
    settings: GenerationSettings | None = None,
) -> Prompt:
    """Unless `settings.raw`, a text is a user's message. A chat template brings its own start token."""
    settings = settings or GenerationSettings()
    if settings.raw and not isinstance(prompt, str):
        raise InputError("a raw prompt must be text")
    is_plain = isinstance(prompt, str) and (settings.raw or not tokenizer.template)
    if is_plain and settings.tools:
        raise InputError("tools need a chat template, and cannot go with a raw prompt")
    text = prompt if is_plain and isinstance(prompt, str) else _render_chat(tokenizer, prompt, settings)
    if len(text) > (max_characters := Sampler.max_characters(context_length)):
        raise ContextLengthError(f"over {max_characters} characters", context_length)
    token_ids = tokenizer.encode_plain(text) if is_plain else tokenizer.encode(text, starts=False)
    if len(token_ids) >= context_length:
        raise ContextLengthError(f"{len(token_ids)} tokens", context_length)
    if not token_ids:
        raise InputError("the prompt is empty, and the model has no token to start with")
    return Prompt(token_ids, is_plain and bool(tokenizer.decode(token_ids)))


class RequestFactory:
    """Validates settings for one model, and keeps what constrained decoding loads."""

    def __init__(self, model: CompiledModel, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.vocabulary_size = tokenizer, get_text_settings(model).vocabulary

    @cached_property
    def _compiler(self) -> ConstraintCompiler:
        return ConstraintCompiler(self.tokenizer, self.vocabulary_size)

    def _compile_constraint(self, settings: GenerationSettings) -> Constraint | None:
        if not (settings.constrains_output or settings.has_strict_tools):
            return None
        schemas = get_tool_schemas(settings.tools)
        call_format = find_call_format(self.tokenizer.select_template(has_tools=True)) if schemas else None
        if settings.required_tools:
            required_schemas = {name: schemas[name] for name in settings.required_tools}
            return self._compiler.compile_output(None, required_schemas, call_format)
        if settings.json_schema is not None:
            return self._compiler.compile_output(settings.json_schema, schemas, call_format)
        if not call_format:
            raise InputError(
                "a tool's 'strict' is not supported: this model has no marker that starts a call"
            )
        return self._compiler.compile_calls(schemas, call_format)

    def create_request(self, settings: GenerationSettings) -> Request:
        """Return the request for `settings`, with an empty prompt for the caller to replace."""
        check_stop_strings(settings.stop_strings)
        return Request(
            Prompt(()),
            settings.max_tokens,
            Sampling.of(self.tokenizer.generation, settings.sampling),
            settings.seed,
            stop_strings=settings.stop_strings,
            tool_schemas=get_tool_schemas(settings.tools),
            constraint=self._compile_constraint(settings),
        )
