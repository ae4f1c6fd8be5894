"""A run carries out a plan. It has all that changes: the arena, the bound calls, the weights and the progress."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any

from nntrainer_cli.compiler.options import Mode
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.errors import InternalError, warn
from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.memory.budget_check import check_budget, check_machine
from nntrainer_cli.memory.layout import Key
from nntrainer_cli.memory.plan import Plan
from nntrainer_cli.memory.tensor_pool import UnlikeError
from nntrainer_cli.memory.verifier import verify
from nntrainer_cli.ops.kernel import Step
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.runtime.arena import Arena
from nntrainer_cli.runtime.program import Profile, Program
from nntrainer_cli.runtime.progress import Progress
from nntrainer_cli.runtime.transfers import Transfers
from nntrainer_cli.runtime.weight_store import WeightStore
from nntrainer_cli.system.heap import release_freed_memory
from nntrainer_cli.system.memory_estimate import MemoryOverhead


@dataclass(frozen=True)
class Start:
    """What a run goes on from: the contents of a weight file or a checkpoint."""

    #: Persistent tensors, by name.
    sources: Mapping[str, WeightSource]
    progress: Progress = field(default_factory=Progress)
    #: None for weights that no file gave.
    preprocessing: Preprocessing | None = None
    #: What holding all this takes, for the plan to count.
    memory_overheads: tuple[MemoryOverhead, ...] = ()


class _Memory:
    """All that belongs to one plan, once it is allocated."""

    def __init__(self, plan: Plan, old: _Memory | None) -> None:
        for pool in plan.layout.pools.values():
            verify(pool)
        release_freed_memory()
        plan.engine.start()
        self.plan = plan
        self.arena: Arena = Arena(plan, old.arena if old else None)
        swap = plan.memory_options.swap if plan.layout.strategy.may_store else None
        store_type = WeightStore
        if plan.compile_options.int8:
            from nntrainer_cli.runtime.derived_store import DerivedStore

            store_type = DerivedStore
        self.weights = store_type(plan.compile_options.parameters, self.arena, swap, plan.streamable)
        self.transfers = Transfers(plan.layout, self.weights)
        self.step = self.arena.host_view(plan.compile_options.parameters.step)
        self.step.array[[Step.SAMPLES, Step.LOSS_SCALE, Step.FIRST_PART]] = 1
        #: By the arguments of `Run.program`, in the order of their last use.
        self.programs: dict[tuple[Mode, int, int], Program] = {}

    def release(self) -> None:
        self.programs.clear()
        self.arena.release()


def starting_values(graph: NetworkGraph, seed: int, given: Container[str]) -> dict[str, WeightSource]:
    """Those of the initializers and, unless all weights are `given`, of the backbones."""
    sources: dict[str, WeightSource] = {
        name: partial(w.initial_values, seed) for name, w in graph.weights.items()
    }
    if graph.has_int8_layers:
        from nntrainer_cli.compiler.derived import create_initial_codes

        sources |= create_initial_codes(graph.weights.values(), seed)
    if graph.pretrained and any(w.saved and name not in given for name, w in graph.weights.items()):
        from nntrainer_cli.formats.pretrained import backbone_sources

        sources |= backbone_sources(graph)
    return sources


def _alone(values: Array) -> None:
    raise InternalError("the plan is for several processes, and the run has no way to reach them")


class Run:
    """Nothing is allocated until something needs it, so that data can be opened first, in the same memory.

    `add_up` replaces a flat array by its sum over all processes. With `checked`, dead bytes are filled with NaN.
    """

    def __init__(
        self,
        plan: Plan,
        seed: int = 0,
        *,
        add_up: Callable[[Array], None] = _alone,
        checked: bool = False,
        profiles: bool = False,
    ) -> None:
        self.plan, self.seed, self._add_up, self._checked = plan, seed, add_up, checked
        self.progress = Progress()
        self.preprocessing: Preprocessing | None = None
        #: Of the calls of training.
        self.profile: Profile | None = defaultdict(float) if profiles else None
        #: The persistent tensors that were given other values than those that the model starts with.
        self.written: set[str] = set()
        self._pending: dict[str, WeightSource] = {}  # values to write at the next allocation
        self._memory: _Memory | None = None
        if plan.compile_options.bf16 and not plan.engine.has_bf16():
            cause = (
                f"the engine {plan.engine.describe()} has no BF16 instructions on this processor, so products are "
                "rounded in the same way but are no faster than FP32"
            )
            warn(plan.model.settings.about("compute_type", cause))

    def start_from(self, start: Start) -> None:
        self.progress, self.preprocessing = start.progress, start.preprocessing
        self.write(start.sources)

    def write(self, sources: Mapping[str, WeightSource]) -> None:
        """Set persistent tensors, by name: now if they are allocated, else when they are."""
        self._pending |= sources
        self.written.update(sources)
        if self._memory and self._memory.plan is self.plan:
            self._allocated()

    def move_to(self, plan: Plan) -> None:
        """Go on with another plan for the same weights. They and the optimizer's state carry over."""
        self.plan = plan

    def expect(self, keys: Iterable[Key], dense_labels: Sequence[bool] = ()) -> None:
        """Make sure, before a job starts, that the plan can run its batches.

        `keys` are the modes and sizes that the job will run. `dense_labels` says, for each label, whether the data
        has whole rows of probabilities and not just class ids.

        A plan has room for any smaller batch. A new one is made only for what it could not know: a plug-in whose
        calls depend on the batch size, or such dense labels from a Python caller.
        """
        signature = self.plan.model.signature
        if dense := self.plan.compile_options.class_labels.intersection(
            compress(signature.labels, dense_labels)
        ):
            self._amend(dense_labels=self.plan.workload.dense_labels | dense)
        for key in dict.fromkeys(keys):
            try:
                if self._memory and self._memory.plan is self.plan:
                    self.program(*key)
                else:
                    self.plan.placement(*key)
            except UnlikeError:
                self._amend(unlike=(*self.plan.workload.unlike, key))

    def _amend(self, **changes: Any) -> None:
        plan = self.plan.for_workload(replace(self.plan.workload, **changes))
        check_budget(plan)
        self.move_to(plan)

    def allocate(self) -> None:
        """Take all of the arena, and bind the main schedule. Raises BudgetError if the plan does not fit."""
        self.program(*next(iter(self.plan.schedules)))

    def get_persistent_bytes(self) -> int:
        """Return the size of the persistent pool that is allocated now."""
        return self._memory.plan.layout.persistent_bytes if self._memory else 0

    def release(self) -> None:
        """Give back everything but the persistent tensors."""
        if self._memory:
            self._memory.release()

    def settle(self) -> None:
        """Called before each method of `Model`: Ctrl-C may have left transfers running, or the program may have
        forked.
        """
        if self._memory and self._memory.weights.file:
            self._memory.weights.file.require_own()
            self._memory.transfers.wait()

    @property
    def weights(self) -> WeightStore:
        memory = self._allocated()
        # The store also serves `step`. Send it first, or a read from a device would overwrite the host's newer copy.
        memory.step.sent()
        return memory.weights

    def set_step(self, values: Mapping[Step, float]) -> None:
        """Set entries of the `step` tensor, such as the learning rate, which every program reads when it runs."""
        step = self._allocated().step.array
        for position, value in values.items():
            step[position] = value

    def program(self, mode: Mode, rows: int, tokens_per_row: int = 0) -> Program:
        """The program for `rows` rows, up to the plan's full size. It is bound at its first use.

        `tokens_per_row` limits the mean length of padded texts; 0 is the input's full length. Bound calls take memory,
        so of the programs that are smaller than the planned ones, only the most recently used are kept.
        """
        memory, key = self._allocated(), (mode, rows, tokens_per_row)
        memory.programs[key] = program = memory.programs.pop(key, None) or self._bind_program(memory, *key)
        return program

    def bound_program(self, key: Key) -> Program | None:
        """The program, if it is ready to run."""
        memory = self._memory
        return memory.programs.get((*key, 0)) if memory is not None and memory.plan is self.plan else None

    def prefetch(self, program: Program) -> list[Array] | None:
        """A second set of the program's input buffers; None if the plan has no room for it."""
        return self._allocated().arena.prefetch([*program.inputs, *program.labels])

    def _bind_program(self, memory: _Memory, mode: Mode, rows: int, tokens_per_row: int) -> Program:
        plan = self.plan
        planned = {(*key, 0) for key in plan.schedules}
        if (mode, rows, tokens_per_row) not in planned:
            smaller = [key for key in memory.programs if key[0] == mode and key not in planned]
            capacity = plan.workload.smaller_sizes((mode, plan.workload.rows))
            for key in smaller[: max(len(smaller) + 1 - capacity, 0)]:
                del memory.programs[key]
        create_placement = partial(plan.placement, mode, rows, tokens_per_row)
        resources = plan.engine, memory.arena, memory.step, memory.transfers, self._add_up
        try:
            return Program(mode, create_placement, *resources, self._checked, self.profile)
        except UnlikeError:
            if not tokens_per_row:
                raise
            return self.program(mode, rows)  # The full length holds any texts.

    def _allocated(self) -> _Memory:
        """The memory of the current plan, allocated if need be, with the pending values written.

        They stay pending until all are in place, so after a failure or Ctrl-C the next call writes them again.
        """
        memory = self._memory
        if not memory or memory.plan is not self.plan:
            memory = self._new_memory(memory)
        if self._pending or memory is not self._memory:
            memory.weights.write_all(self._pending)
        self._memory, self._pending = memory, {}
        return memory

    def _new_memory(self, old: _Memory | None) -> _Memory:
        check_budget(self.plan)
        self.release()
        check_machine(self.plan)
        if not old:
            self._pending = starting_values(self.plan.model.graph, self.seed, self._pending) | self._pending
            if self.plan.workload.trains and self.plan.model.graph.base:
                from nntrainer_cli.formats.base import get_base_fingerprint

                get_base_fingerprint(self.plan.model.graph)  # now: the file may be overwritten before a save
        memory = _Memory(self.plan, old)
        if old:
            memory.weights.take_from(old.weights)
        memory.step.array[Step.SEED] = self.seed
        return memory
