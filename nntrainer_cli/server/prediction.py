"""The service of /predict and /v1/embeddings, for every model but a language model."""

import gc
from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import partial

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.data.limits import BUDGETED_DECODING_BYTES
from nntrainer_cli.errors import InputError, quietly
from nntrainer_cli.jobs.infer import BatchRunner, inference_workload
from nntrainer_cli.jobs.persistence.preprocessing import get_preprocessing
from nntrainer_cli.jobs.predictions import Decoder
from nntrainer_cli.jobs.writers import writing_overhead
from nntrainer_cli.memory.plan import Plan, make_plan
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.runtime.arena import shares_persistent_pool
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.server.errors import HttpError
from nntrainer_cli.server.job import Job
from nntrainer_cli.server.openapi import Schema
from nntrainer_cli.server.prediction_schemas import describe_embeddings, describe_predict
from nntrainer_cli.server.receivers import EmbeddingReceiver, PredictionReceiver
from nntrainer_cli.server.request_reader import RequestReader, estimate_reader_memory, list_upload_formats
from nntrainer_cli.server.row_batch import RowBatch
from nntrainer_cli.server.service import Service, ServiceOptions
from nntrainer_cli.server.shared_batch import SharedBatch
from nntrainer_cli.system import overheads
from nntrainer_cli.system.extras import import_extra
from nntrainer_cli.system.heap import release_freed_memory
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.tasks.outputs import OutputOptions

_PREDICT, _EMBEDDINGS = "/predict", "/v1/embeddings"
#: After a larger body, its objects are freed before the next one is parsed, even those in reference cycles.
_LARGE_BODY_BYTES = 64 << 10


class _Endpoint:
    """A plan of the run, and how its inputs are read and its outputs decoded."""

    def __init__(self, run: Run, plan: Plan, options: OutputOptions) -> None:
        self.plan = plan
        # Under a budget, `infer` lends the memory of Pillow's rarer decoders to an image until a file needs them. One
        # client's file would then lower the others' limit, so the server plans for both, and loads them at once.
        is_budgeted = plan.memory_options.budget_bytes is not None
        sections = plan.model.data.within(
            is_budgeted, BUDGETED_DECODING_BYTES + overheads.OTHER_DECODERS_BYTES
        )
        self.preprocessing = sections.for_use(get_preprocessing(run), run.seed)
        if is_budgeted and self.preprocessing.get_input("image"):
            import_extra("PIL.Image")
            from nntrainer_cli.data.decoders.image import load_all_formats

            load_all_formats()
        self.reader = RequestReader(sections, self.preprocessing)
        self.decoder = Decoder(plan.model, self.preprocessing, options)
        if sentences := plan.model.signature.sentences:
            from nntrainer_cli.data.tokenizer import Tokenizer

            checksum = self.preprocessing.get_input("text").get("tokenizer")
            Tokenizer(sentences.tokenizer, sentences.vocabulary).require(checksum, self.preprocessing.origin)
            with suppress(InputError), quietly():
                self.reader.raw.read_samples(["a", "b"])  # Loads the tokenizer before the first request.


class PredictionService(Service):
    finishes_in_one_step = True

    def __init__(self, model: CompiledModel, options: ServiceOptions) -> None:
        for task in model.tasks:
            task.check_options(options.output_options)
        gives_embeddings = options.output_options.embeddings
        super().__init__(model.ending_at_features() if gives_embeddings else model, options)
        graph, signature = model.graph, model.signature
        is_encoder = model.data.accepts_texts and len(signature.inputs) == 1 and not signature.token_labels
        self.paths = (_PREDICT, _EMBEDDINGS) if is_encoder else (_PREDICT,)
        self._outputs_embeddings = is_encoder and (gives_embeddings or graph.outputs == [graph.features()])
        #: A bi-encoder's head has no weights, so a second plan without it can use the same ones.
        self._has_second_plan = is_encoder and graph.outputs[0].layer.compares_inputs and not gives_embeddings
        self._endpoints: dict[str, _Endpoint] = {}
        self._active: tuple[_Endpoint, SharedBatch] | None = None
        self._row_batch: RowBatch | None = None

    def create_workload(self, preprocessing: Preprocessing | None) -> Workload:
        model, options = self.model, self.options
        stored = preprocessing or Preprocessing()
        formats = list_upload_formats(model.data, stored)
        workload = inference_workload(model, options.memory_options, formats, preprocessing)
        if options.memory_options.budget_bytes is not None and (
            stored.get_input("image") or any(path.suffix == ".png" for path in formats)
        ):
            workload = workload.needing(MemoryOverhead("data readers", overheads.OTHER_DECODERS_BYTES))
        workload = workload.needing(
            writing_overhead(model, options.output_options.top), estimate_reader_memory(model.signature)
        )
        if self._has_second_plan:
            size_bytes = overheads.SECOND_PLAN_BYTES_PER_NODE * len(model.graph.nodes)
            workload = workload.needing(MemoryOverhead("schedules", size_bytes))
        # A decoding thread would not see the request's `cell_resolver`.
        return replace(workload, worker_bytes=0, prefetch_limit_bytes=0)

    def bind(self, run: Run) -> None:
        plans = {path: endpoint.plan for path, endpoint in self._endpoints.items()} or self._create_plans(
            run.plan
        )
        options = {_PREDICT: self.options.output_options, _EMBEDDINGS: OutputOptions(embeddings=True)}
        endpoints = {path: _Endpoint(run, plan, options[path]) for path, plan in plans.items()}
        if self._outputs_embeddings:
            endpoints[_EMBEDDINGS] = endpoints[_PREDICT]
        self._run, self._endpoints, self._active, self._row_batch = run, endpoints, None, None
        endpoint = endpoints[_PREDICT]
        runner = self._activate(endpoint).runner
        if endpoint.reader.reads_plain_rows:
            self._row_batch = RowBatch(endpoint.reader.raw, runner, endpoint.decoder)

    def _create_plans(self, plan: Plan) -> dict[str, Plan]:
        if self._has_second_plan:
            model = plan.model.ending_at_features()
            second = make_plan(model, plan.workload, plan.engine.target, plan.memory_options)
            if second.fits and shares_persistent_pool(plan, second):
                return {_PREDICT: plan, _EMBEDDINGS: second}
        return {_PREDICT: plan}

    def describe_operations(self) -> dict[str, Schema]:
        endpoint = self._endpoints[_PREDICT]
        operations = {
            _PREDICT: describe_predict(
                self.model, endpoint.preprocessing, endpoint.reader, endpoint.decoder.schema
            )
        }
        if _EMBEDDINGS in self._endpoints:
            operations[_EMBEDDINGS] = describe_embeddings()
        return operations

    def _activate(self, endpoint: _Endpoint) -> SharedBatch:
        """Return the batch of `endpoint`. Another endpoint's batch is run first, and its memory is released."""
        if self._active and self._active[0] is not endpoint:
            self._active[1].flush()
            self._active = None
        if not self._active:
            self._run.move_to(endpoint.plan)
            runner = BatchRunner(self._run, endpoint.decoder)
            endpoint.plan = self._run.plan
            self._active = endpoint, SharedBatch(runner)
        return self._active[1]

    def step(self, queue: deque[Job]) -> None:
        jobs = list(queue)
        queue.clear()
        if self._row_batch:
            self._row_batch.answer_jobs(jobs)
            if not (jobs := [job for job in jobs if not job.is_finished]):
                return
        for job in sorted(jobs, key=lambda job: job.path):
            if job.path not in self._endpoints:
                job.fail(
                    HttpError(400, "the model's output is no embedding; start the server with --embeddings")
                )
            else:
                self._add_job(job, self._endpoints[job.path])
            if job.body.size_bytes > _LARGE_BODY_BYTES:
                gc.collect()
                release_freed_memory()
        if self._active:
            self._active[1].flush()

    def abort(self) -> None:
        self._active = None

    def _add_job(self, job: Job, endpoint: _Endpoint) -> None:
        batch, reader = self._activate(endpoint), endpoint.reader
        retained_bytes = 0 if reader.reads_media else job.body.size_bytes
        if job.path == _PREDICT:
            feed = partial(reader.feed_request, job, batch)
            batch.add_request(PredictionReceiver(job, endpoint.decoder), feed, retained_bytes)
            return
        sentences = endpoint.plan.model.signature.sentences
        assert sentences is not None
        receiver = EmbeddingReceiver(
            job, self.options.name, endpoint.decoder.schema.value_count, sentences.padding
        )
        batch.add_request(
            receiver,
            lambda: reader.feed_data(receiver.read_texts(), batch, receiver.count_tokens),
            retained_bytes,
        )
