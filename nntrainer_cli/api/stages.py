"""The stages of a `Model`, and its weights."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import TYPE_CHECKING, Concatenate, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from nntrainer_cli.api import arguments
from nntrainer_cli.api.arguments import PathLike, check_optional
from nntrainer_cli.api.fork_safe_lock import ForkSafeLock
from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.config.limits import MAX_INTEGER
from nntrainer_cli.config.model_file import ModelFile, read_model_file
from nntrainer_cli.errors import InputError, suggest
from nntrainer_cli.formats.sources import array_source, source_chunks, zeros
from nntrainer_cli.interchange.backbones import compile_with_backbones
from nntrainer_cli.jobs.options import Options
from nntrainer_cli.jobs.persistence import weights as weight_files
from nntrainer_cli.jobs.workloads import library_workload
from nntrainer_cli.memory.plan import Plan, make_plan
from nntrainer_cli.memory.process import process_bytes
from nntrainer_cli.memory.report import MemoryReport, memory_report
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.training.numbers import usable_numbers
from nntrainer_cli.training.signals import held_interruptions

if TYPE_CHECKING:
    from nntrainer_cli.jobs.generate import RequestFactory
    from nntrainer_cli.jobs.predict import Predictor
    from nntrainer_cli.training.guard import Guard

#: Where the weights came from. "default file" is the file that the commands load, read without being asked for.
#: The initializers' values are "undecided" until they have made a prediction, since that file may yet replace them.
type WeightOrigin = Literal["undecided", "initializers", "default file", "caller"]


def with_lock[M: StagedModel, **P, R](
    method: Callable[Concatenate[M, P], R],
) -> Callable[Concatenate[M, P], R]:
    """All calls share one arena, so each waits for the one before."""

    @wraps(method)
    def call(self: M, /, *positional: P.args, **named: P.kwargs) -> R:
        with self._lock.lock():
            self._predicting = None
            if self._started:
                self._started.settle()
            return method(self, *positional, **named)

    return call


class StagedModel:
    """The part of `Model` that takes a model file through its stages, and holds the plan and the weights."""

    def __init__(self, file: ModelFile, options: Options, gives_embeddings: bool = False) -> None:
        """Use `Model.load`."""
        self._file, self._options, self._gives_embeddings = file, options, gives_embeddings
        self._batch_size = file.settings.batch_size
        self._compiled: CompiledModel | None = None
        #: A compiled model, and its truncation at the embedding, which replaces it for one call of `embed`.
        self._embedding_model: tuple[CompiledModel, CompiledModel] | None = None
        self._started: Run | None = None
        #: The run, from a call of `infer` until that of any other method, if the next may take the fast path.
        self._predicting: Run | None = None
        self._predictor: Predictor | None = None
        self._request_factory: RequestFactory | None = None
        self._initialized = False
        #: Whether the caller accepted the initializers' values, by calling `initialize` or `allocate`.
        self._accepts_initial_weights = False
        self._weight_origin: WeightOrigin = "undecided"
        #: Whether the weights were loaded, set or trained, as opposed to only learned from scratch by `learn`.
        self._has_trained_weights = False
        #: From a guarded `learn` until the next `train`. The plan is for guarded updates while it is set.
        self._guard: Guard | None = None
        self._has_trained = False
        self._was_interrupted = False
        #: Whether `train` is running. Another call can then come only from a callback or a signal handler.
        self._is_training = False
        self._lock = ForkSafeLock()

    @classmethod
    def load(
        cls,
        path: PathLike,
        overrides: Mapping[str, object] | None = None,
        *,
        engine: str | None = None,
        threads: int | None = None,
        planner: str | None = None,
        seed: int = 0,
        memory_budget: int | str | None = None,
        swap: PathLike | None = None,
        storage_speed: int | str | None = None,
        device: str | int | None = None,
        embeddings: bool = False,
    ) -> Self:
        """Read a model file. `overrides` maps `section.key` to a value, or to None to unset it.

        With `embeddings`, `infer` and `predict` give what the head reads, as with `nntrainer infer --embeddings`.
        """
        options = arguments.create_options(
            engine=engine,
            threads=threads,
            planner=planner,
            seed=seed,
            memory_budget=memory_budget,
            swap=swap,
            storage_speed=storage_speed,
            device=device,
        )
        file = read_model_file(arguments.path("the model file", path), arguments.format_overrides(overrides))
        return cls(file, options, arguments.flag("embeddings", embeddings))

    @with_lock
    def compile(self, training: bool | None = None) -> Self:
        """Build the graph, for training (by default if the file has what that needs) or for inference alone."""
        if self._initialized:
            raise InputError("the model is initialized already; load it again to compile it another way")
        requested = check_optional(arguments.flag, "training", training)
        options = replace(self._options, process_bytes=process_bytes())
        model = compile_with_backbones(self._file)
        if self._gives_embeddings:
            model = model.ending_at_features()
        self._target, self._memory_options = options.target(model), options.memory_options(model)
        self._trains = not model.why_untrainable() if requested is None else requested
        self._compiled = model
        return self

    @with_lock
    def initialize(self) -> Self:
        """Fix the shapes and the weights, for no batch size in particular. Nothing is allocated yet."""
        self._finalize_model()
        self._accepts_initial_weights = True
        return self

    def _finalize_model(self) -> None:
        if self._compiled is None:
            self.compile()
        self._initialized = True

    @property
    def _model(self) -> CompiledModel:
        self._finalize_model()
        assert self._compiled is not None
        return self._compiled

    @property
    def _run(self) -> Run:
        """With a plan for the current sizes."""
        model, run = self._model, self._started
        is_guarded = self._guard is not None
        if run and run.plan.model is model:
            workload = run.plan.workload
            if workload.batch_size == self._batch_size and workload.inference_layers == is_guarded:
                return run
        plan = self._make_plan(is_guarded)
        self._started = run = run or Run(plan, self._options.seed)
        run.move_to(plan)
        return run

    def _make_plan(self, is_guarded: bool) -> Plan:
        model = self._model
        workload = library_workload(model, self._memory_options, self._trains, self._batch_size)
        if is_guarded:
            from nntrainer_cli.jobs.learn import adapt_workload_to_guard

            workload = adapt_workload_to_guard(workload, model)
        return make_plan(model, workload, self._target, self._memory_options)

    def _load_default_weights(self, required: bool) -> None:
        """Load the weight file that the commands would load, unless the weights already came from elsewhere.

        If there is no such file and `required` is set, raises InputError for a model that nobody initialized.
        """
        if self._weight_origin != "undecided":
            return
        if required and not self._accepts_initial_weights:
            path = weight_files.default_weights(
                self._model, "call load_weights(), or initialize() for untrained weights"
            )
        else:
            path = weight_files.find_trained_weights(self._model)
        if path:
            self.load_weights(path)
            self._weight_origin = "default file"
        elif required:
            self._weight_origin = "initializers"

    def _load_weights_for_arrays(self) -> None:
        """For `infer` and `evaluate`, which also serve model files that name no weight file."""
        settings = self._file.settings
        self._load_default_weights(required=bool(settings.save_best_path or settings.save_path))

    def _require_initialized(self, what: str) -> None:
        if not self._initialized:
            raise InputError(f"call initialize() before setting the {what}")

    def _require_idle(self, method_name: str) -> None:
        if self._is_training:
            raise InputError(f"{method_name}() cannot be called while train() runs; raise StopTraining first")

    def _require_trainable(self) -> None:
        model = self._model
        if not self._trains:
            raise model.settings.error(
                None, model.why_untrainable() or "the model was compiled for inference"
            )

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def finished_epochs(self) -> int:
        return self._started.progress.epoch if self._started else 0

    @property
    def finished_steps(self) -> int:
        """The updates that the weights have had."""
        return self._started.progress.iteration if self._started else 0

    @property
    @with_lock
    def input_shapes(self) -> dict[str, tuple[int, int, int]]:
        """Channel, height and width of each input, in the order in which they are passed."""
        return dict(self._model.signature.inputs)

    @property
    @with_lock
    def label_shapes(self) -> dict[str, tuple[int, int, int]]:
        return dict(self._model.signature.labels)

    @with_lock
    def set_batch_size(self, batch_size: int) -> Self:
        """Plan anew. Weights and optimizer state are kept."""
        self._require_idle("set_batch_size")
        self._require_initialized("batch size")
        self._batch_size = arguments.whole("the batch size", batch_size, 1, MAX_INTEGER)
        return self

    @with_lock
    def set_input_shape(self, shape: Sequence[int] | Mapping[str, Sequence[int]]) -> Self:
        """A new sequence length or image size, by input name if there are several. The weights must still fit."""
        self._require_idle("set_input_shape")
        self._require_initialized("input shape")
        names = self._model.signature.inputs
        if not isinstance(shape, Mapping) and len(names) > 1:
            raise InputError(f"give the shapes by name; the inputs are: {', '.join(names)}")
        shapes = (
            arguments.by_name("shape", shape) if isinstance(shape, Mapping) else dict.fromkeys(names, shape)
        )
        for name in shapes.keys() - names.keys():
            raise InputError(f"the model has no input '{name}'; {suggest(name, names)}")
        self._compiled = self._model.resized({name: arguments.dims(sizes) for name, sizes in shapes.items()})
        return self

    @with_lock
    def memory_report(self) -> MemoryReport:
        """The plan for the current sizes. It allocates nothing."""
        return memory_report(self._run.plan)

    @with_lock
    def allocate(self) -> Self:
        """Map the arena. The first time, the weights get their starting values."""
        self._run.allocate()
        self._accepts_initial_weights = True
        return self

    @with_lock
    def deallocate(self) -> Self:
        """Give back all memory but the weights and the optimizer's state. The plan is kept."""
        self._require_idle("deallocate")
        if self._started:
            self._started.release()
        return self

    @with_lock
    def load_weights(self, path: PathLike, skip: Collection[str] = ()) -> Self:
        """From a `.bin` or `.safetensors` file. `skip` has name patterns of layers to leave as they are."""
        self._require_idle("load_weights")
        model, file = self._model, arguments.path("the weight file", path)
        skip = arguments.texts("skip", skip)
        start = weight_files.load_weights(model, file, skip, self._trains)
        self._guard = None
        run = self._run
        with held_interruptions():
            run.write(dict.fromkeys(weight_files.optimizer_state(model), zeros))
            run.start_from(start)
            self._has_trained = False
            self._weight_origin = "caller"
            self._has_trained_weights = not skip or self._has_trained_weights
        return self

    @with_lock
    def save(self, path: PathLike) -> None:
        """Write the weights atomically: as safetensors if the name ends so, else in NNTrainer's format."""
        file = arguments.path("the weight file", path)
        self._load_default_weights(required=False)
        run = self._run
        with held_interruptions():
            weight_files.save_as(run, file)

    @with_lock
    def get_weights(self) -> dict[str, Array]:
        """Copies, by names of the form `layer:role`."""
        self._load_default_weights(required=False)
        store, weights = self._run.weights, self._model.graph.weights
        return {
            name: store.copy(name).reshape(weight.shape) for name, weight in weights.items() if weight.saved
        }

    @with_lock
    def set_weights(self, values: Mapping[str, ArrayLike]) -> Self:
        """Replace some or all weights. If one is rejected, none changes. Those of int8 layers cannot be changed."""
        given = arguments.by_name("the weights", values)
        if self._model.graph.has_int8_layers:
            self._load_default_weights(required=False)  # No array can give the int8 layers their codes.
        weights, encodings = self._model.graph.weights, self._run.plan.compile_options.parameters.encodings
        arrays = {name: usable_numbers(f"the weight '{name}'", value) for name, value in given.items()}
        for name, array in arrays.items():
            if name not in weights:
                raise InputError(f"the model has no weight '{name}'; {suggest(name, weights)}")
            if array.shape != weights[name].shape:
                raise InputError(f"'{name}' has shape {weights[name].shape}, not {array.shape}")
            if weights[name].file_type and not np.array_equal(
                array.reshape(-1), self._run.weights.copy(name)
            ):
                raise InputError(
                    f"'{name}' belongs to an int8 layer; change the float32 model, and run 'nntrainer quantize' again"
                )
        sources = {
            name: array_source(array.astype(np.result_type(array, np.float32)))
            for name, array in arrays.items()
            if not weights[name].file_type
        }
        for name in sources.keys() & encodings.keys():
            chunks = partial(source_chunks, sources[name], weights[name].size)
            for _ in encodings[name].encode(chunks, f"'{name}'")[1]:
                pass  # it raises for a value beyond the range of the weight's type
        self._run.write(sources)
        self._has_trained_weights = True
        self._weight_origin = "caller"
        return self
