"""A model's weights as a checkpoint's tensors: their names, shapes and types."""

from collections import defaultdict
from collections.abc import Sequence

from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.graph.weight import Weight
from nntrainer_cli.interchange.ir.tensors import TORCH_ROLES
from nntrainer_cli.ops.tensor import Shape
from nntrainer_cli.quantization.types import QUANTIZATION_TYPES


def by_tensor(graph: NetworkGraph) -> dict[str, list[Weight]]:
    """Under each name that a checkpoint has, the weight or, for a token table, its slices. Adapters are left out."""
    groups = defaultdict(list)
    for name, weight in graph.weights.items():
        if weight.saved and not weight.is_adapter:
            role = weight.role.partition(".")[0]
            groups[f"{name.partition(':')[0]}.{TORCH_ROLES.get(role, role)}"].append(weight)
    return dict(groups)


def whole_shape(slices: Sequence[Weight]) -> Shape:
    return sum(weight.shape[0] for weight in slices), *slices[0].shape[1:]


def is_projection(graph: NetworkGraph, weight: Weight) -> bool:
    return weight.role == "weight" and graph.by_name[weight.owner].type == "linear"


def storage_for(requested: str, width: int, otherwise: str) -> str:
    """Blocks must not run from one row into the next, or a GGUF file could not hold them."""
    choices = filter(None, (requested, QUANTIZATION_TYPES[requested].fallback))
    return next((name for name in choices if width % QUANTIZATION_TYPES[name].block_size == 0), otherwise)
