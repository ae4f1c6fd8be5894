"""Going back to the weights of `save_best_path`, to score them."""

from pathlib import Path

from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.formats.weights import match_weights, open_weights
from nntrainer_cli.graph.weight_types import is_constant
from nntrainer_cli.runtime.history import EpochRecord
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.training.distributed.group import ProcessGroup


def restore_best(run: Run, group: ProcessGroup, path: Path, best: EpochRecord) -> bool:
    """False if the file does not hold that epoch's weights. Only the leader needs to see it."""
    model = run.plan.model
    saved = {name: weight for name, weight in model.graph.weights.items() if weight.saved}
    changed = [name for name, weight in saved.items() if not is_constant(weight)]
    sources: dict[str, WeightSource] = {}
    if group.leads and path.exists():
        file = open_weights(path, model.graph.nodes, model.settings.shared_weight_position)
        if file.counters and file.counters.iteration == best.steps:
            held = {name: saved[name] for name in saved if name in file.tensors or name in changed}
            sources = match_weights(file, held, ())
    if not group.largest(len(sources)):
        return False

    def shared(name: str) -> WeightSource:
        return lambda start, count: group.from_leader(sources[name](start, count) if sources else None)

    run.write({name: shared(name) for name in changed})
    return True
