"""What `nntrainer generate` keeps from one prompt to the next."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from nntrainer_cli.cli.options import Common
from nntrainer_cli.cli.output import print_diagnostic, print_fragment, print_json, print_result
from nntrainer_cli.config.values import format_size
from nntrainer_cli.data.text_samples import Sampler
from nntrainer_cli.data.tokenizer import Messages
from nntrainer_cli.errors import BudgetError, warn
from nntrainer_cli.jobs.generate import (
    GenerationSettings,
    RequestFactory,
    encode_prompt,
    open_tokenizer,
)
from nntrainer_cli.jobs.generation.generator import Generator
from nntrainer_cli.jobs.generation.planning import (
    CacheSize,
    fit_generation,
    get_context_limit,
    get_known_context_range,
    get_known_slot_range,
    get_open_context_range,
)
from nntrainer_cli.jobs.generation.request import Generation, Prompt
from nntrainer_cli.jobs.generation.tools import Tools
from nntrainer_cli.jobs.persistence.weights import trained_weights
from nntrainer_cli.memory.plan import make_plan
from nntrainer_cli.memory.process import rss_bytes
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.system import overheads
from nntrainer_cli.system.mapped_code import release_startup_code
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.training.batching.generation import create_generation_workload

#: For each reason that cuts a completion short.
HINT_BY_STOP_REASON = {"max_tokens": "--max-tokens N allows more", "max_length": "the context is full"}
_LONG_PROMPT_CHARACTERS = 1 << 15


class Session:
    """The model with its tokenizer, and the options that apply to all prompts."""

    def __init__(
        self,
        common: Common,
        path: Path,
        weights: Path | None,
        settings: GenerationSettings,
        system: str | None,
        context_length: int | None,
    ) -> None:
        self.common, self.settings, self._system = common, settings, system
        self._model = model = common.compile(path)
        self._target, self._memory_options = common.target(model), common.memory_options(model)
        self._start = trained_weights(model, weights)
        self._tokenizer = open_tokenizer(model, self._start.preprocessing)
        self.is_chat = bool(self._tokenizer.template) and not settings.raw
        if not self.is_chat and (system is not None or settings.tools):
            option = "--tools" if settings.tools else "--system"
            raise click.UsageError(f"{option} needs a chat template, and cannot go with --raw")
        self.request = RequestFactory(model, self._tokenizer).create_request(settings)
        if not self.request.sampling.temperature and any(map(settings.sampling.get, ("top_k", "top_p"))):
            warn("--top-k and --top-p have no effect at a temperature of 0")
        self._has_explicit_limit = context_length is not None
        self._context_limit = get_context_limit(model, self._tokenizer, context_length)
        self._draw_count = 0

    @property
    def max_characters(self) -> int:
        return Sampler.max_characters(self._context_limit)

    def _check_tokenizing_memory(self, prompt: str | Messages) -> None:
        """A prompt is tokenized before there is a plan to check. A short one is left to that, which has the minimum."""
        texts = [prompt] if isinstance(prompt, str) else [each.get("content", "") for each in prompt]
        length, budget_bytes = sum(map(len, texts)), self._memory_options.budget_bytes
        if budget_bytes and _LONG_PROMPT_CHARACTERS < length <= self.max_characters:
            size_bytes = rss_bytes() + overheads.BYTES_PER_PROMPT_CHARACTER * length
            if size_bytes > budget_bytes:
                raise BudgetError(
                    f"tokenizing the prompt's {length} characters needs {format_size(size_bytes)}, which is over the "
                    "budget; shorten the prompt, or raise --memory-budget"
                )

    def encode(
        self, prompt: str | Messages, tools: Tools = (), variables: Mapping[str, Any] | None = None
    ) -> Prompt:
        """`tools`, and a system message in `prompt`, override the options. `variables` are the template's."""
        if (system := self._system) is not None:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            has_system = messages[0]["role"] == "system"
            prompt = messages if has_system else [{"role": "system", "content": system}, *messages]
        self._check_tokenizing_memory(prompt)
        settings = replace(
            self.settings, tools=tools or self.settings.tools, template_variables=variables or {}
        )
        return encode_prompt(self._tokenizer, prompt, self._context_limit, settings)

    def create_generator(
        self, prompt_length: int = 0, prompt_count: int = 1, reader_bytes: int = 0
    ) -> Generator:
        """`prompt_length` is that of the longest prompt, or 0 if the prompts are not known."""
        model, limit = self._model, self._context_limit
        slots = get_known_slot_range(self.common.batch_size, prompt_count)
        if prompt_length:
            contexts = get_known_context_range(model, limit, prompt_length, self.settings.max_tokens)
        else:
            contexts = get_open_context_range(model, limit, self._has_explicit_limit)

        def create_workload(size: CacheSize) -> Workload:
            workload = create_generation_workload(
                model, *size, prompt_length, loads_first=True, is_constrained=bool(self.request.constraint)
            )
            return workload.needing(
                *self._start.memory_overheads, MemoryOverhead("data readers", reader_bytes)
            )

        plan = fit_generation(
            create_workload,
            lambda workload, options: make_plan(model, workload, self._target, options),
            self._memory_options,
            contexts,
            slots,
        )
        release_startup_code(min_bytes=0)  # Most of it only loaded the tokenizer and made the plan.
        run, self._context_limit = self.common.begin(plan, self._start), plan.workload.cache_length
        if self._context_limit < contexts.maximum:
            print_diagnostic(f"note: the memory limits the context to {self._context_limit} tokens")
        if plan.workload.slot_count < slots.maximum:
            print_diagnostic(f"note: the memory limits the batch size to {plan.workload.slot_count}")
        return Generator(run, self._tokenizer)

    def complete(self, generator: Generator, prompt: Prompt) -> Generation:
        request = replace(self.request, prompt=prompt, first_draw=self._draw_count)
        result = generator.generate(request, None if self.common.as_json else print_fragment)
        self._draw_count += len(result.tokens)
        if self.common.as_json:
            print_json(result.to_json())
            return result
        if result.text or not result.tool_calls:
            print_result()
        for call in result.tool_calls:
            print_json(call)
        if hint := HINT_BY_STOP_REASON.get(result.stopped_by):
            print_diagnostic(f"note: cut off after {len(result.tokens)} tokens; {hint}")
        return result
