"""The input and the result of one generation."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from nntrainer_cli.jobs.generation.constraint import Constraint
from nntrainer_cli.jobs.generation.tool_calls import ToolCall, ToolSchemas
from nntrainer_cli.jobs.sampling import LogitOffsets, Sampling

DEFAULT_MAX_TOKENS = 256

type StopReason = Literal["stop_token", "stop_string", "max_tokens", "max_length"]


class Prompt(NamedTuple):
    token_ids: Sequence[int]
    #: Whether the output continues the prompt's text, so that a leading space is part of it.
    is_continued: bool = False


@dataclass(frozen=True, eq=False)
class Request:
    """Requests compare by identity, so a request is also the handle of its generation."""

    prompt: Prompt
    max_tokens: int = DEFAULT_MAX_TOKENS
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    #: The index of the first random number in the stream of `seed`.
    first_draw: int = 0
    #: The output ends before the first occurrence of any of these.
    stop_strings: Sequence[str] = ()
    #: The tools whose calls are parsed from the output.
    tool_schemas: ToolSchemas = field(default_factory=dict)
    #: In its initial state. Each generation advances a copy.
    constraint: Constraint | None = None
    logit_offsets: LogitOffsets = field(default_factory=LogitOffsets)


@dataclass(frozen=True)
class Generation:
    text: str
    #: The generated token ids, including a stop token. `text` excludes it.
    tokens: list[int]
    prompt_tokens: int
    prompt_tokens_per_s: float
    #: Of the tokens after the first, which comes with the prompt; None if there are none.
    tokens_per_s: float | None
    #: `max_length` means that the context is full.
    stopped_by: StopReason
    #: The tokens of the prompt that the KV cache already held.
    cached_tokens: int = 0
    #: The calls of tools in the output, which `text` excludes.
    tool_calls: list[ToolCall] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
