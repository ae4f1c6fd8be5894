"""The values that an exported model starts with."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.formats.sources import WeightSource, array_source
from nntrainer_cli.graph.weight import Weight
from nntrainer_cli.jobs.persistence.preprocessing import of_backbones
from nntrainer_cli.jobs.persistence.weights import load_weights, trained_weights
from nntrainer_cli.layers.loss import FormulaLoss
from nntrainer_cli.memory.plan import Plan
from nntrainer_cli.ops.tensor import Array, Buffer
from nntrainer_cli.runtime.arena import Arena
from nntrainer_cli.runtime.run import Start, starting_values
from nntrainer_cli.runtime.weight_store import WeightStore
from nntrainer_cli.training.batching import select_batcher


def start_of(model: CompiledModel, weights: Path | None, trains: bool, seed: int) -> Start:
    """With the preprocessing for new data. A model that trains may start without weights, as `train` does."""
    if not trains:
        start = trained_weights(model, weights)
    else:
        start = (
            load_weights(model, weights, trains=True)
            if weights
            else Start({}, preprocessing=of_backbones(model))
        )
    if trains and model.graph.has_int8_layers:
        from nntrainer_cli.graph.int8 import require_int8_weights

        require_int8_weights(model.graph, start.sources)
    stored = start.preprocessing or Preprocessing()
    if select_batcher(model).prediction_mode == "infer":
        stored = model.data.for_use(stored, seed)
    sources = dict(start.sources) | (_class_weights(model, stored, seed) if trains else {})
    return replace(start, sources=sources, preprocessing=stored)


def collect_sources(model: CompiledModel, start: Start, seed: int) -> dict[str, WeightSource]:
    """Return the source of every weight: that of `start`, else that of a backbone or an initializer."""
    return starting_values(model.graph, seed, start.sources) | dict(start.sources)


def _class_weights(model: CompiledModel, stored: Preprocessing, seed: int) -> dict[str, WeightSource]:
    """Balanced ones are those of the training set, and stay so on the device."""

    def counts(layer: FormulaLoss, index: int) -> Array:
        if "train" not in model.data.split_names:
            raise layer.error(
                "class_weights", "'balanced' needs a [train_set] to count; else list the weights"
            )
        with closing(model.data.open(seed, stored, ["train"])) as data:
            return data.sets["train"].class_counts(index)

    return {
        node.weights["class_weights"].name: array_source(
            node.layer.class_weight_values(partial(counts, node.layer, index))
        )
        for index, node in enumerate(model.graph.labels)
        if isinstance(node.layer, FormulaLoss) and node.layer.class_weights
    }


class StoredWeights:
    """The bytes of the persistent tensors at the start."""

    def __init__(self, plan: Plan, start: Start, seed: int) -> None:
        parameters, arena = plan.compile_options.parameters, Arena(plan)
        store_type = WeightStore
        if plan.compile_options.int8 or parameters.derived:
            from nntrainer_cli.runtime.derived_store import DerivedStore

            store_type = DerivedStore
        self._store = store_type(parameters, arena, None, ())
        self._store.write_all(collect_sources(plan.model, start, seed))
        #: As the kernels read them.
        self.values: dict[Buffer, Array] = {
            t.buffer: arena.host_view(t).fetched().reshape(-1).view(np.uint8)
            for t in parameters.tensors.values()
        }

    def read_source(self, weight: Weight) -> bytes:
        """Return a weight behind derived constants as a weight file holds it, with any scales before the codes."""
        chunks = self._store.read(weight.name, raw=True)
        if not weight.has_int8_codes:
            chunks = (chunk.astype("<f8" if weight.file_type else "<f4") for chunk in chunks)
        return b"".join(chunk.tobytes() for chunk in chunks)
