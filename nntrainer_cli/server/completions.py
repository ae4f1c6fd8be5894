"""OpenAI's chat and text completions, from one generator that batches all requests."""

from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from nntrainer_cli.data import Preprocessing
from nntrainer_cli.data.text_samples import Sampler
from nntrainer_cli.errors import warn
from nntrainer_cli.jobs.generate import (
    ContextLengthError,
    GenerationSettings,
    RequestFactory,
    check_stop_strings,
    encode_prompt,
    open_tokenizer,
)
from nntrainer_cli.jobs.generation.constraint import MAX_SCHEMA_CHARACTERS
from nntrainer_cli.jobs.generation.generator import Generator, Update
from nntrainer_cli.jobs.generation.planning import (
    CacheSize,
    fit_generation,
    get_context_limit,
    get_open_context_range,
    get_slot_range,
)
from nntrainer_cli.jobs.generation.request import Prompt, Request
from nntrainer_cli.memory.plan import MemoryOptions, Plan
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.ops.random import make_key
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.server.completion_requests import (
    CHAT_PARAMETERS,
    MAX_CHOICE_COUNT,
    TEXT_PARAMETERS,
    CompletionBody,
    blame_parameter,
    parse_body,
)
from nntrainer_cli.server.completion_responses import CompletionWriter, describe_response
from nntrainer_cli.server.job import Job
from nntrainer_cli.server.openapi import describe_object, describe_operation
from nntrainer_cli.server.service import Service
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.training.batching.generation import PENDING_REQUESTS_PER_SLOT, create_generation_workload

_CHAT_PATH, _TEXT_PATH = "/v1/chat/completions", "/v1/completions"
_DEFAULT_SLOT_COUNT = 8
#: What a job keeps of its parameters, as Python objects: stop strings, biases and the schemas of tools.
_JOB_BYTES = 1 << 20


@dataclass(eq=False)
class _Completion:
    """An active job. It has a request for each of its choices."""

    job: Job
    writer: CompletionWriter
    #: Those that the generator does not have yet, each after its index.
    unsubmitted: deque[tuple[int, Request]]
    index_by_request: dict[Request, int] = field(default_factory=dict)


class CompletionService(Service):
    paths = (_CHAT_PATH, _TEXT_PATH)

    _factory: RequestFactory
    _generator: Generator
    _completions: list[_Completion]
    _size: CacheSize
    _job_count = 0

    @property
    def has_active_jobs(self) -> bool:
        return bool(self._completions)

    def _create_sized_workload(self, size: CacheSize) -> Workload:
        job_bytes = _JOB_BYTES + MAX_CHOICE_COUNT * size.context_length * array("i").itemsize
        workload = create_generation_workload(self.model, *size, loads_first=True, is_constrained=True)
        return workload.needing(MemoryOverhead("generation", size.slot_count * job_bytes))

    def create_workload(self, preprocessing: Preprocessing | None) -> Workload:
        """Return the workload that `create_plan` chose."""
        return self._create_sized_workload(self._size)

    def create_plan(
        self, preprocessing: Preprocessing | None, plan_workload: Callable[[Workload, MemoryOptions], Plan]
    ) -> Plan:
        model, options = self.model, self.options
        self._factory = RequestFactory(model, open_tokenizer(model, preprocessing))
        self._factory.create_request(
            GenerationSettings()
        )  # rejects a generation_config.json that is not supported
        limit = get_context_limit(model, self._factory.tokenizer, options.context_length)
        contexts = get_open_context_range(model, limit, options.context_length is not None)
        slots = get_slot_range(options.batch_size, _DEFAULT_SLOT_COUNT)

        plan = fit_generation(
            self._create_sized_workload, plan_workload, options.memory_options, contexts, slots
        )
        self._size = size = CacheSize(plan.workload.cache_length, plan.workload.slot_count)
        if plan.fits and size != (contexts.maximum, slots.maximum):
            warn(
                f"the memory limits the server to a batch size of {size.slot_count}, and to a context of "
                f"{size.context_length} tokens"
            )
        return plan

    def bind(self, run: Run) -> None:
        """A new generator knows nothing of the cache, which the previous weights computed."""
        self._generator = Generator(
            run, open_tokenizer(self.model, run.preprocessing, self._factory.tokenizer)
        )
        self._completions = []

    def describe_operations(self) -> dict[str, dict[str, Any]]:
        chat, text = describe_object(CHAT_PARAMETERS, "messages"), describe_object(TEXT_PARAMETERS, "prompt")
        return {
            _CHAT_PATH: describe_operation("Complete a chat", chat, describe_response(is_chat=True)),
            _TEXT_PATH: describe_operation("Continue a text", text, describe_response(is_chat=False)),
        }

    def step(self, queue: deque[Job]) -> None:
        self._drop_ended_jobs()
        for completion in self._completions:
            self._submit_requests(completion)
        while queue and self._has_free_slot():
            job = queue.popleft()
            with job.catch_errors():
                self._completions.append(completion := self._start_completion(job))
                self._submit_requests(completion)
        owners = {request: each for each in self._completions for request in each.index_by_request}
        for update in self._generator.step():
            _write_update(owners[update.request], update)
        self._drop_ended_jobs()

    def abort(self) -> None:
        self._drop_ended_jobs()

    def _has_free_slot(self) -> bool:
        return self._generator.request_count < self._generator.slot_count

    def _drop_ended_jobs(self) -> None:
        for completion in [
            each for each in self._completions if each.job.is_finished or each.job.is_cancelled
        ]:
            for request in completion.index_by_request:
                self._generator.cancel(request)
            completion.job.finish()
            self._completions.remove(completion)

    def _submit_requests(self, completion: _Completion) -> None:
        """A choice starts only within a window after the first unwritten one, which bounds the results held."""
        started_count = completion.unsubmitted[0][0] if completion.unsubmitted else 0
        for _ in range(started_count, completion.writer.written_count + PENDING_REQUESTS_PER_SLOT):
            if not (completion.unsubmitted and self._has_free_slot()):
                return
            index, request = completion.unsubmitted.popleft()
            self._generator.submit(request)
            completion.index_by_request[request] = index

    def _encode_prompt(self, prompt: Any, body: CompletionBody) -> Prompt:
        tokenizer, context_length = self._factory.tokenizer, self._generator.context_length
        if body.options.is_chat or isinstance(prompt, str):
            token_ids, is_continued = encode_prompt(tokenizer, prompt, context_length, body.settings)
        elif len(prompt) < context_length:
            token_ids, is_continued = prompt, bool(tokenizer.decode(prompt))
        else:
            raise ContextLengthError(f"{len(prompt)} tokens", context_length)
        return Prompt(array("i", token_ids), is_continued)

    def _start_completion(self, job: Job) -> _Completion:
        is_chat, context_length = job.path == _CHAT_PATH, self._generator.context_length
        self._job_count += 1
        default_seed = make_key(self.options.seed, self._job_count)
        body = parse_body(job.read_json(), is_chat, self._factory.vocabulary_size, default_seed)
        settings, choice_count = body.settings, body.options.choices_per_prompt
        with blame_parameter("messages" if is_chat else "prompt"):
            # The estimate has no memory for rendering a chat that is far too long.
            if is_chat and job.body.size_bytes > 2 * (
                Sampler.max_characters(context_length) + MAX_SCHEMA_CHARACTERS
            ):
                raise ContextLengthError(f"{job.body.size_bytes} bytes of JSON", context_length)
            prompts = [self._encode_prompt(prompt, body) for prompt in body.prompts]
        with blame_parameter("stop"):
            check_stop_strings(settings.stop_strings)
        with blame_parameter("tools" if settings.json_schema is None else "response_format"):
            base = replace(self._factory.create_request(settings), logit_offsets=body.logit_offsets)
        seeds = [base.seed, *(make_key(base.seed, "choice", index) for index in range(1, choice_count))]
        requests = [replace(base, prompt=prompt, seed=seed) for prompt in prompts for seed in seeds]
        writer = CompletionWriter(job, body.options, self.options.name, len(requests))
        return _Completion(job, writer, deque(enumerate(requests)))


def _write_update(completion: _Completion, update: Update) -> None:
    if completion.job.is_finished:  # Another of its choices has failed.
        return
    with completion.job.catch_errors():
        completion.writer.write_text(completion.index_by_request[update.request], update.text)
        if result := update.get_result():
            completion.writer.finish_choice(completion.index_by_request.pop(update.request), result)
