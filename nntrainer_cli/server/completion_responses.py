"""Writes completions in OpenAI's format: one JSON object, or server-sent events."""

import json
import os
import time
from typing import Any

from nntrainer_cli.jobs.generation.request import Generation
from nntrainer_cli.jobs.generation.tools import create_message_call
from nntrainer_cli.server.completion_requests import CompletionOptions
from nntrainer_cli.server.job import Job
from nntrainer_cli.server.openapi import Schema, describe_array, describe_object


def describe_response(is_chat: bool) -> Schema:
    text: Schema = {"type": "string"}
    count: Schema = {"type": "integer"}
    function = describe_object({"name": text, "arguments": text})
    calls = describe_array(describe_object({"id": text, "type": text, "function": function}))
    message = describe_object({"role": text, "content": {"type": ["string", "null"]}, "tool_calls": calls})
    output = {"message": message} if is_chat else {"text": text}
    choice = describe_object({"index": count, "finish_reason": text, **output})
    usage = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), count)
    usage["prompt_tokens_details"] = describe_object({"cached_tokens": count})
    fields = {"id": text, "object": text, "created": count, "model": text, "usage": describe_object(usage)}
    return describe_object(fields | {"choices": describe_array(choice)}, "choices")


def _get_finish_reason(result: Generation) -> str:
    if result.stopped_by in ("max_tokens", "max_length"):
        return "length"
    return "tool_calls" if result.tool_calls else "stop"


class CompletionWriter:
    """The choices of a response that is not streamed are written in order, each as soon as it can be."""

    def __init__(self, job: Job, options: CompletionOptions, model_name: str, choice_count: int) -> None:
        self._job, self._options, self._choice_count = job, options, choice_count
        chat_type = "chat.completion.chunk" if options.is_stream else "chat.completion"
        self._header = {
            "id": f"{'chatcmpl' if options.is_chat else 'cmpl'}-{os.urandom(12).hex()}",
            "object": chat_type if options.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0
        #: The JSON of the finished choices that wait for an earlier one, by index.
        self._held_choices: dict[int, bytes] = {}
        self.written_count = 0
        if not options.is_stream:
            job.write(json.dumps(self._header | {"choices": []}).removesuffix("]}").encode())
            return
        job.start_stream()
        for index in range(choice_count if options.is_chat else 0):
            self._send_choice(index, {"delta": {"role": "assistant", "content": ""}})

    def _send_event(self, fields: dict[str, Any]) -> None:
        self._job.write(f"data: {json.dumps(self._header | fields)}\n\n".encode())

    def _send_choice(self, index: int, fields: dict[str, Any]) -> None:
        self._send_event({"choices": [{"index": index, "logprobs": None, "finish_reason": None} | fields]})

    def write_text(self, index: int, text: str) -> None:
        if text and self._options.is_stream:
            self._send_choice(
                index, {"delta": {"content": text}} if self._options.is_chat else {"text": text}
            )

    def finish_choice(self, index: int, result: Generation) -> None:
        """The last choice also ends the response."""
        self._completion_tokens += len(result.tokens)
        if index % self._options.choices_per_prompt == 0:
            self._prompt_tokens += result.prompt_tokens
            self._cached_tokens += result.cached_tokens
        call_limit = None if self._options.allows_parallel_calls else 1
        calls = [create_message_call(call) for call in result.tool_calls[:call_limit]]
        if self._options.is_stream:
            self._finish_streamed_choice(index, result, calls)
        else:
            self._finish_whole_choice(index, result, calls)
        if self.written_count == self._choice_count:
            self._finish_response()

    def _finish_streamed_choice(self, index: int, result: Generation, calls: list[dict[str, Any]]) -> None:
        for call_index, call in enumerate(calls):
            self._send_choice(index, {"delta": {"tool_calls": [{"index": call_index} | call]}})
        output: dict[str, Any] = {"delta": {}} if self._options.is_chat else {"text": ""}
        self._send_choice(index, output | {"finish_reason": _get_finish_reason(result)})
        self.written_count += 1

    def _finish_whole_choice(self, index: int, result: Generation, calls: list[dict[str, Any]]) -> None:
        message: dict[str, Any] = {"role": "assistant", "content": result.text}
        if calls:
            message |= {"content": result.text or None, "tool_calls": calls}
        output = {"message": message} if self._options.is_chat else {"text": result.text}
        choice = {"index": index, **output, "logprobs": None, "finish_reason": _get_finish_reason(result)}
        self._held_choices[index] = json.dumps(choice).encode()
        while content := self._held_choices.pop(self.written_count, None):
            self._job.write(b", " + content if self.written_count else content)
            self.written_count += 1

    def _finish_response(self) -> None:
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
        if not self._options.is_stream:
            self._job.write(f'], "usage": {json.dumps(usage)}}}'.encode())
        else:
            if self._options.includes_usage:
                self._send_event({"choices": [], "usage": usage})
            self._job.write(b"data: [DONE]\n\n")
        self._job.finish()
