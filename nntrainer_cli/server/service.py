"""The interface between the HTTP server and what computes its responses."""

from collections import deque
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.memory.plan import MemoryOptions, Plan
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.server.job import Job
from nntrainer_cli.server.limits import Limits
from nntrainer_cli.tasks.outputs import OutputOptions


class ServiceOptions(NamedTuple):
    #: The model's id in the API.
    name: str
    seed: int
    memory_options: MemoryOptions
    #: The option `--batch-size`.
    batch_size: int | None
    limits: Limits
    output_options: OutputOptions = OutputOptions()
    #: The option `--context-length`.
    context_length: int | None = None


class Service:
    """Only one thread at a time calls its methods."""

    #: The routes that it answers, all with POST.
    paths: Collection[str] = ()
    #: Whether `step` finishes every job in its queue. The event loop may then call it itself, while that is fast.
    finishes_in_one_step = False

    def __init__(self, model: CompiledModel, options: ServiceOptions) -> None:
        self.model, self.options = model, options

    @property
    def has_active_jobs(self) -> bool:
        """Whether it has taken jobs that are not finished. `step` is called for as long as it has."""
        return False

    def create_workload(self, preprocessing: Preprocessing | None) -> Workload:
        """Return all that the service needs. `Limits` covers the requests' bodies, and parsing one of them."""
        raise NotImplementedError

    def create_plan(
        self, preprocessing: Preprocessing | None, plan_workload: Callable[[Workload, MemoryOptions], Plan]
    ) -> Plan:
        """`plan_workload` adds the server's own overheads. A service that tries several workloads overrides this."""
        return plan_workload(self.create_workload(preprocessing), self.options.memory_options)

    def bind(self, run: Run) -> None:
        """Start to use the weights and the preprocessing of `run`: at start-up, and after each reload.

        No job is active then. If it raises after a reload, it is called again with the previous weights.
        """
        raise NotImplementedError

    def describe_operations(self) -> dict[str, dict[str, Any]]:
        """Return the OpenAPI operation of each of `paths`. It is called after `bind`."""
        raise NotImplementedError

    def step(self, queue: deque[Job]) -> None:
        """Take as many jobs from the left of `queue` as there is capacity for, and do a bounded amount of work."""
        raise NotImplementedError

    def abort(self) -> None:
        """Forget the active jobs, which have been failed because `step` raised."""
