"""How to run, as opposed to what: the choices that the commands and `Model.load` share."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.engines.choice import this_machine, usable_cores
from nntrainer_cli.engines.target import Target
from nntrainer_cli.errors import InputError, suggest, warn
from nntrainer_cli.memory import process
from nntrainer_cli.memory.plan import MemoryOptions
from nntrainer_cli.memory.planners import DEFAULT_PLANNER, PLANNERS


@dataclass(frozen=True)
class Options:
    """None leaves the choice to the model file or the default."""

    engine: str | None = None
    threads: int | None = None
    planner: str | None = None
    seed: int = 0
    memory_budget: int | None = None
    swap: Path | None = None
    storage_speed: int | None = None
    device: str | None = None
    #: What the process held before it read the model file.
    process_bytes: int = field(default_factory=process.process_bytes)

    def target(self, model: CompiledModel, local_ranks: int = 1) -> Target:
        """This machine and this process. `local_ranks` processes share its cores."""
        threads = max(1, usable_cores() // local_ranks) if self.threads is None else self.threads
        target = self._asked_by_layers(model, threads) or this_machine(self.engine, threads, self.device)
        return replace(target, process_bytes=self.process_bytes)

    def _asked_by_layers(self, model: CompiledModel, threads: int) -> Target | None:
        """`engine = gpu` on any layer puts the whole model there: moving single layers loses to the CPU."""
        asking = next((node for node in model.graph.nodes if node.layer.engine == "gpu"), None)
        if asking is None or self.engine or self.device is not None:
            return None
        from nntrainer_cli.engines.gpu.devices import API_NAMES
        from nntrainer_cli.engines.gpu.driver import NoDeviceError

        causes = []
        for engine, api in API_NAMES.items():
            try:
                return this_machine(engine, threads)
            except NoDeviceError as error:
                causes.append(f"For {api}, {error}")
        warn(
            f"the layer '{asking.name}' has engine = gpu, but the model runs on the CPU. {'. '.join(causes)}"
        )
        return None

    def memory_options(self, model: CompiledModel) -> MemoryOptions:
        settings = model.settings
        planner = self.planner or (DEFAULT_PLANNER if settings.memory_optimization else "basic")
        if planner not in PLANNERS:
            raise InputError(f"unknown planner '{planner}'; {suggest(planner, PLANNERS)}")
        memory_options = MemoryOptions(
            settings.memory_budget if self.memory_budget is None else self.memory_budget,
            self.swap or ((settings.fsu_path or model.file.path.parent) if settings.fsu else None),
            planner,
            self.storage_speed or settings.storage_speed or MemoryOptions.storage_bytes_per_second,
        )
        if self.storage_speed and memory_options.budget_bytes is None and not memory_options.swap:
            warn(
                "--storage-speed has no effect, since nothing leaves the memory without --memory-budget or --swap"
            )
        return memory_options
