"""The ways to form a batch. A model's graph decides which `Batcher` it gets, and only that one is imported."""

from typing import TYPE_CHECKING

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.training.distributed.group import ProcessGroup

if TYPE_CHECKING:
    from nntrainer_cli.training.batching.batcher import Batcher


def select_batcher(model: CompiledModel) -> type[Batcher]:
    if model.graph.rows_are_tokens and model.settings.objective == "dpo":
        from nntrainer_cli.training.batching.preference import PreferenceBatcher

        return PreferenceBatcher
    if model.graph.rows_are_tokens:
        from nntrainer_cli.training.batching.packed import PackedBatcher

        return PackedBatcher
    from nntrainer_cli.training.batching.fixed import FixedBatcher

    return FixedBatcher


def create_batcher(run: Run, group: ProcessGroup | None = None) -> Batcher:
    return select_batcher(run.plan.model)(run, group)
