"""What the passes work from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.compiler.parameters import Parameters
from nntrainer_cli.engines.engine import Engine
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.ops.tensor import Array

#: What a schedule does.
#: - train: one whole update.
#: - accumulate, apply: for a batch that is run in parts, the gradients of one part, and the update after the last.
#: - eval: the loss, with layers behaving as in inference. score: the same, and the outputs. infer: the outputs alone.
#: - generate: feeds more tokens into a language model's caches, and gives the logits after the last.
#: - train features, eval features: only the frozen front of `cache_features`, as training and evaluation run it.
Mode = Literal[
    "train", "accumulate", "apply", "eval", "score", "infer", "generate", "train features", "eval features"
]


@dataclass(frozen=True, eq=False)
class CompileOptions:
    """All that the passes need to know. With a mode and a number of samples, it fixes every bit of the results."""

    model: CompiledModel
    parameters: Parameters
    engine: Engine
    #: The labels that are fed as class ids.
    class_labels: frozenset[str] = frozenset()
    #: The processes that share each training batch.
    ranks: int = 1
    #: The samples in a full training batch if `ranks` is above 1, else 0.
    shared_batch_size: int = 0
    #: The layers whose outputs are cached. Training and `eval` then take those as their inputs.
    frozen_front: frozenset[str] = frozenset()
    #: As `Workload.inference_layers`.
    inference_layers: bool = False
    #: The weights of an int8 model by name, if they are known before planning. Only an export knows them.
    sources: Mapping[str, Callable[[int, int], Array]] | None = None

    @property
    def graph(self) -> NetworkGraph:
        return self.model.graph

    @property
    def half_activations(self) -> bool:
        return self.model.settings.model_tensor_type[1] == "FP16"

    @property
    def bf16(self) -> bool:
        return self.model.settings.compute_type == "BF16"

    @property
    def int8(self) -> bool:
        return self.graph.has_int8_layers

    @property
    def scaled(self) -> bool:
        """Whether gradients carry a loss scale, which they need as float16. Totals over parts are float32."""
        return self.half_activations and not self.parameters.accumulates
