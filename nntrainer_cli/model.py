"""`Model`: training, evaluating and using a model from Python."""

import gc
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from nntrainer_cli.api import arguments
from nntrainer_cli.api.arguments import MAX_COUNT, check_optional
from nntrainer_cli.api.callbacks import CallbackObserver, StepRecord
from nntrainer_cli.api.data_sets import create_scored_set, create_training_sets
from nntrainer_cli.api.stages import StagedModel, with_lock
from nntrainer_cli.config.limits import MAX_INTEGER
from nntrainer_cli.data.caller_data import RecordBatches
from nntrainer_cli.errors import InputError
from nntrainer_cli.jobs.evaluate import evaluate, require_loss
from nntrainer_cli.jobs.infer_arrays import has_fast_path, infer_arrays, infer_on_fast_path
from nntrainer_cli.jobs.persistence.preprocessing import get_preprocessing
from nntrainer_cli.jobs.train import TrainRequest, train
from nntrainer_cli.memory.budget_check import check_budget
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.runtime.history import EpochRecord
from nntrainer_cli.runtime.metrics import Metrics
from nntrainer_cli.tasks.task import Task
from nntrainer_cli.training.arrays import Arrays, ArraySamples
from nntrainer_cli.training.batching import select_batcher
from nntrainer_cli.training.result import TrainResult
from nntrainer_cli.training.stream import BatchStream

if TYPE_CHECKING:
    from nntrainer_cli.api.generation import GenerationOptions
    from nntrainer_cli.jobs.generation.generator import Generator
    from nntrainer_cli.jobs.generation.request import Generation, Request
    from nntrainer_cli.jobs.predict import Predictor


class Model(StagedModel):
    """A model file on its way through `load`, `compile`, `initialize` and `allocate`.

    A method that needs a later stage goes there by itself, except that sizes can only be set once the
    model is initialized. A mistake raises `InputError`, a failed run `RunError`, too little memory `BudgetError`.
    Until the caller loads, sets or trains weights, every method but `train` uses those that the commands would load.
    Any thread may call any method; the calls take turns.
    """

    @with_lock
    def train(
        self,
        inputs: object = None,
        labels: object = None,
        *,
        valid: object = None,
        epochs: int | None = None,
        steps: int | None = None,
        shuffle: bool = True,
        resume: bool = False,
        on_step: Callable[[StepRecord], object] | None = None,
        on_epoch: Callable[[EpochRecord], object] | None = None,
    ) -> TrainResult:
        """Train on arrays, an iterable of batches, raw rows, a data frame or chats; by default on the file's data.

        A further call trains on from there. With `resume`, the run saved at `save_path` is continued up to epoch
        number `epochs`. A callback may raise `StopTraining`.
        Ctrl-C takes effect between two updates, and a further call then finishes that epoch as its first.
        """
        self._require_idle("train")
        epochs = check_optional(arguments.whole, "epochs", epochs, 0, MAX_COUNT)
        steps = check_optional(arguments.whole, "steps", steps, 0, MAX_COUNT)
        shuffle, resume = arguments.flag("shuffle", shuffle), arguments.flag("resume", resume)
        observer = CallbackObserver(
            check_optional(arguments.function, "on_step", on_step),
            check_optional(arguments.function, "on_epoch", on_epoch),
        )
        self._require_trainable()
        with ExitStack() as files:
            sets, records = create_training_sets(self._model, inputs, labels, valid, files)
            if epochs is None and isinstance(stream := sets.get("train"), BatchStream):
                epochs = None if stream.is_repeatable else 1
            request = TrainRequest(
                self._begin_training(epochs, resume), steps, shuffle, resume=resume, records=records
            )
            self._is_training = True
            try:
                result = train(self._run, request, observer, sets or None)
            finally:
                self._is_training, self._predicting = False, None
        self._was_interrupted = False
        return result

    def _begin_training(self, epochs: int | None, resume: bool) -> int:
        """Return the number of the last epoch."""
        if self._weight_origin == "default file":
            # As with the command, the result must not depend on a file that an earlier run left.
            self.deallocate()
            self._started = None
            gc.collect()
        self._weight_origin = "caller"
        self._has_trained_weights = True
        self._guard = None
        progress = self._run.progress
        # In the model file, `epochs` is the number of the last epoch, which matters under `continue_train`.
        done = progress.epoch if (self._has_trained or epochs is not None) and not resume else 0
        self._has_trained = True
        if not self._was_interrupted:
            progress.stale_epochs = 0
        self._was_interrupted = True
        return done + (self._model.settings.epochs if epochs is None else epochs)

    @with_lock
    def evaluate(self, inputs: object = None, labels: object = None, *, exact_match: bool = False) -> Metrics:
        """Score on what `train` takes or on a file; by default on the test set, else on the validation set."""
        require_loss(self._model)
        exact_match = arguments.flag("exact_match", exact_match)
        with ExitStack() as files:
            is_path = isinstance(inputs, str | os.PathLike) and labels is None
            data = (
                arguments.path("the data", inputs)
                if is_path
                else create_scored_set(self._model, inputs, labels, files)
            )
            self._load_weights_for_arrays()
            if isinstance(data, RecordBatches):
                return evaluate(self._run, None, data, exact_match)[0]
            return evaluate(self._run, data, None, exact_match)[0]

    @with_lock
    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        stream: Callable[[str], object] | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Generation:
        """A language model's answer to a user's message, or to a list of messages with a `role` and a `content`.

        `stream` is called with each new piece of text. The `options` are those of the command.
        """
        if not (stream is None or callable(stream)):
            raise InputError("stream must be a function that takes text")
        generator, [request] = self._prepare_generation([prompt], 1, options)
        return generator.generate(request, stream)

    @with_lock
    def generate_batch(
        self,
        prompts: Iterable[str | Sequence[Mapping[str, Any]]],
        *,
        batch_size: int | None = None,
        **options: Unpack[GenerationOptions],
    ) -> list[Generation]:
        """Return what `generate` gives for each of `prompts`. `batch_size` (by default up to 16) run at a time."""
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise InputError("prompts must be a list, of texts or of lists of messages")
        if batch_size is not None:
            batch_size = arguments.whole("batch_size", batch_size, 1, MAX_INTEGER)
        generator, requests = self._prepare_generation(list(prompts), batch_size, options)
        return list(generator.generate_all(requests))

    def _prepare_generation(
        self, prompts: Sequence[object], batch_size: int | None, options: GenerationOptions
    ) -> tuple[Generator, list[Request]]:
        from nntrainer_cli.api.generation import prepare_generation
        from nntrainer_cli.jobs.generate import RequestFactory, open_tokenizer
        from nntrainer_cli.training.batching.generation import get_text_settings

        get_text_settings(self._model)  # It raises for a model that cannot generate.
        self._load_default_weights(required=True)
        factory = self._request_factory
        tokenizer = open_tokenizer(
            self._model, get_preprocessing(self._run), factory.tokenizer if factory else None
        )
        self._request_factory = factory or RequestFactory(self._model, tokenizer)
        return prepare_generation(self._run, self._request_factory, prompts, batch_size, options)

    def _get_predictor(self, requires_weights: bool = False) -> Predictor:
        if self._predictor is None:
            select_batcher(self._model).check_input("raw data")
        self._load_default_weights(requires_weights)
        run = self._run
        if self._predictor is None or not self._predictor.is_valid_for(run):
            from nntrainer_cli.jobs.predict import Predictor

            self._predictor = Predictor(run)
        return self._predictor

    @property
    @with_lock
    def preprocessing(self) -> dict[str, Any]:
        """What was fitted and is stored with the weights: columns, categories, statistics, classes. A copy."""
        self._load_default_weights(required=False)
        return get_preprocessing(self._run).to_keys()

    @with_lock
    def preprocess(self, data: object) -> Array | list[Array]:
        """What `infer` takes, from raw data: a file's path, a table's rows, or arrays as a file would hold them."""
        inputs, _ = self._get_predictor().reader.read_samples(data)
        return inputs[0] if len(inputs) == 1 else inputs

    @with_lock
    def predict(self, data: object) -> list[dict[str, Any]]:
        """For raw data, a dict for each sample, as a line of `nntrainer infer --format jsonl` is."""
        return self._get_predictor(requires_weights=True).predict(self._run, data)

    @with_lock
    def predict_array(self, data: object) -> Array:
        """For raw data, the first output as [samples, values]: calibrated probabilities, or values in their units."""
        _, (output, *_) = self._get_predictor(requires_weights=True).compute_outputs(self._run, data)
        return output.reshape(len(output), -1)

    @with_lock
    def embed(self, data: object) -> Array:
        """For raw data, what the model's head reads, as [samples, values]. It uses the present weights."""
        self._require_idle("embed")
        self._load_default_weights(required=True)
        model = self._model
        if self._embedding_model is None or self._embedding_model[0] is not model:
            self._embedding_model = model, model if self._gives_embeddings else model.ending_at_features()
        self._compiled = self._embedding_model[1]
        try:
            outputs = infer_arrays(self._run, self._get_predictor().reader.read_samples(data)[0])
        finally:
            self._compiled = model
        return np.hstack([each.reshape(len(each), -1) for each in outputs])

    def _start_guard(self, task: Task) -> None:
        """Switch to guarded updates, if the model has trained weights to protect and its file allows them."""
        from nntrainer_cli.training.guard import create_guard, select_guard

        if config := select_guard(self._model, self._has_trained_weights):
            plan = self._make_plan(is_guarded=True)
            check_budget(plan)
            self._run.move_to(plan)
            self._guard = create_guard(config, task)

    @with_lock
    def learn(self, data: object, labels: object = None) -> float:
        """One update for each batch of raw data, which may be one sample. Returns the loss before; writes no file.

        Labels are class names or values in their own units. Rows that have the label's column need none apart.
        Trained weights get guarded updates, unless the model file has `online_updates = plain`.
        """
        from nntrainer_cli.jobs.learn import learn_samples

        self._require_idle("learn")
        model, predictor = self._model, self._get_predictor()
        preprocessing = predictor.preprocessing
        self._require_trainable()
        inputs, sources = predictor.reader.read_samples(data)
        task = model.bind_tasks(preprocessing)[0]
        if not task.raises_alarms:
            targets = predictor.reader.read_labels(labels, data, sources)
        elif labels is None:
            targets = inputs if task.labels_are_inputs else [np.zeros((len(inputs[0]), 1, 1, 1), np.float32)]
        else:
            raise InputError("a model that finds anomalies learns from normal samples, without labels")
        samples = ArraySamples(model.signature, inputs, targets)
        if self._guard is None:
            self._start_guard(task)
        self._run.preprocessing = preprocessing
        self._weight_origin = "caller"
        return learn_samples(self._run, samples, self._guard)

    def infer(self, inputs: Arrays) -> Array | list[Array]:
        """The output as [samples, channel, height, width], or a list if the model has several.

        Any number of samples is run, a batch at a time. The values go in as they are; `predict` takes raw data.
        """
        with self._lock.lock():
            if self._predicting and (output := infer_on_fast_path(self._predicting, inputs)) is not None:
                return output
            return self._infer(inputs)

    @with_lock
    def _infer(self, inputs: Arrays) -> Array | list[Array]:
        self._load_weights_for_arrays()
        outputs = infer_arrays(self._run, inputs)
        self._predicting = self._run if has_fast_path(self._run) else None
        return outputs[0] if len(outputs) == 1 else outputs
