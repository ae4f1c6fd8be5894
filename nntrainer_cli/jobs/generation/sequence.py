"""The state of one running request: its tokens, its sampling and its text."""

import numpy as np

from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.errors import RunError
from nntrainer_cli.jobs.generation.output_text import Detokenizer, StopFilter
from nntrainer_cli.jobs.generation.request import Generation, Request, StopReason
from nntrainer_cli.jobs.generation.slots import Slot
from nntrainer_cli.jobs.generation.tool_calls import MARKERS, ToolCall, ToolCallFilter
from nntrainer_cli.ops.tensor import INDEX, Array


class TokenSequence:
    def __init__(self, request: Request, slot: Slot, tokenizer: Tokenizer, context_length: int) -> None:
        self.request, self.slot = request, slot
        self._stop_tokens = tokenizer.stop_tokens
        self._length = self._prompt_length = len(request.prompt.token_ids)
        self._cached_count = len(slot.token_ids)
        self._buffer = np.empty(min(self._length + request.max_tokens, context_length), INDEX)
        self._buffer[: self._length] = request.prompt.token_ids
        visible_texts = (*request.stop_strings, *(MARKERS if request.tool_schemas else ()))
        self._detokenizer = Detokenizer(tokenizer, request.prompt.is_continued, visible_texts)
        self._constraint = request.constraint.copy() if request.constraint else None
        self._call_filter = ToolCallFilter(request.tool_schemas) if request.tool_schemas else None
        self._tool_calls: list[ToolCall] = []
        self._stop_filter = StopFilter(request.stop_strings)
        self._chunks: list[str] = []
        self._prefill_seconds = self._decode_seconds = 0.0
        self.stopped_by: StopReason | None = None

    @property
    def token_ids(self) -> Array:
        return self._buffer[: self._length]

    @property
    def uncached_count(self) -> int:
        return self._length - len(self.slot.token_ids)

    @property
    def _generated_count(self) -> int:
        return self._length - self._prompt_length

    def add_seconds(self, seconds: float) -> None:
        """Count the time of a step, after its token is sampled."""
        if self._generated_count > 1:
            self._decode_seconds += seconds
        else:
            self._prefill_seconds += seconds

    def sample_token(self, logits: Array) -> str:
        """Append the next token, set `stopped_by` if it is the last, and return the new text. It changes `logits`."""
        if not np.isfinite(logits.max()):
            raise RunError("the model's output is not finite; check the weights")
        request = self.request
        request.logit_offsets.add_to(logits, self.token_ids[self._prompt_length :])
        if self._constraint:
            self._constraint.mask_logits(logits)
        draw = request.first_draw + self._generated_count
        text = self._append_token(request.sampling.choose(logits, self.token_ids, request.seed, draw))
        self._chunks.append(self._filter_text(text))
        return self._chunks[-1]

    def _append_token(self, token_id: int) -> str:
        self._buffer[self._length] = token_id
        self._length += 1
        if token_id in self._stop_tokens:
            self.stopped_by = "stop_token"
            return self._detokenizer.flush()
        text = self._detokenizer.add_token(token_id)
        if self._constraint:
            self._constraint.add_token(token_id, text)
        if self._length < len(self._buffer):
            return text
        self.stopped_by = "max_tokens" if self._generated_count == self.request.max_tokens else "max_length"
        return text + self._detokenizer.flush()

    def _filter_text(self, text: str) -> str:
        """Remove what follows a stop string, and the tool calls."""
        text = self._stop_filter.filter(text)
        if self._stop_filter.remainder:
            self.stopped_by = "stop_string"
        if self.stopped_by:
            text += self._stop_filter.flush()
        if self._call_filter:
            text = self._call_filter.filter(text)
            if self.stopped_by:
                rest, self._tool_calls = self._call_filter.finish()
                text += rest
        return text

    def create_result(self) -> Generation:
        assert self.stopped_by
        return Generation(
            "".join(self._chunks),
            self.token_ids[self._prompt_length :].tolist(),
            self._prompt_length,
            self._prompt_length / self._prefill_seconds,
            (self._generated_count - 1) / self._decode_seconds if self._decode_seconds else None,
            self.stopped_by,
            self._cached_count,
            self._tool_calls,
        )
