"""What the architectures with a mixture of experts share."""

from itertools import chain
from typing import Any

from nntrainer_cli.errors import InputError
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.gguf.architecture import Architecture
from nntrainer_cli.interchange.huggingface import experts
from nntrainer_cli.interchange.huggingface.family import Config, Tensors
from nntrainer_cli.interchange.ir.tensors import ExternalTensor
from nntrainer_cli.layers.experts import ExpertGateUp

_ROUTER, _GATE, _UP, _DOWN = (
    f"ffn_{name}.weight" for name in ("gate_inp", "gate_exps", "up_exps", "down_exps")
)
#: What the layers need. A file may have its two halves apart.
_GATE_UP = "ffn_gate_up_exps.weight"


def name_expert_tensors(router: str) -> dict[str, str]:
    """Return the entries of `tensor_names`. `router` is as for `build_experts`."""
    module = router.rpartition(".")[0]
    names = {router: _ROUTER, f"{module}.{experts.GATE_UP}": _GATE_UP, f"{module}.{experts.DOWN}": _DOWN}
    return {f"model.layers.{{}}.{layer}.weight": f"blk.{{}}.{name}" for layer, name in names.items()}


def import_expert_tensors(config: Config, tensors: Tensors, count: int) -> None:
    """Convert the matrices of `count` experts in each block to the stacks of the layers."""

    def pop_stack(name: str) -> ExternalTensor:
        if name not in tensors:
            raise InputError(f"{config.origin}: has no tensor '{name}'")
        return experts.flatten_experts(tensors.pop(name), count, config.origin, name)

    for block in experts.find_modules(tensors, _DOWN):
        if block + _GATE_UP in tensors:
            tensors |= {block + name: pop_stack(block + name) for name in (_GATE_UP, _DOWN)}
            continue
        gate, up, down = (pop_stack(block + name) for name in (_GATE, _UP, _DOWN))
        if (gate.shape, gate.storage) != (up.shape, up.storage):
            raise InputError(
                f"{config.origin}: '{block}{_GATE}' is {gate.storage} {gate.shape} and '{block}{_UP}' is "
                f"{up.storage} {up.shape}; expected one type and shape for both"
            )
        pairs = zip(experts.split_rows(gate, count), experts.split_rows(up, count), strict=True)
        tensors[block + _GATE_UP] = ExternalTensor.concatenate(list(chain.from_iterable(pairs)))
        tensors[block + _DOWN] = down


def export_expert_tensors(tensors: Tensors) -> None:
    for block in experts.find_modules(tensors, _ROUTER):
        count = tensors[block + _ROUTER].shape[0]
        halves = list(experts.split_rows(tensors.pop(block + _GATE_UP), 2 * count))
        stacks = {
            _GATE: ExternalTensor.concatenate(halves[::2]),
            _UP: ExternalTensor.concatenate(halves[1::2]),
            _DOWN: tensors[block + _DOWN],
        }
        tensors |= {block + name: experts.unflatten_experts(stack, count) for name, stack in stacks.items()}


class MixtureOfExperts(Architecture):
    """Every block has experts, and the softmax is over the selected ones."""

    def read_config(self, metadata: Config, tensors: Tensors) -> dict[str, Any]:
        return super().read_config(metadata, tensors) | {
            "num_local_experts": metadata.get("expert_count", int),
            "num_experts_per_tok": metadata.get("expert_used_count", int),
        }

    def write_metadata(self, config: Config, graph: NetworkGraph, tensors: Tensors) -> dict[str, Any]:
        layer = next(node.layer for node in graph.nodes if isinstance(node.layer, ExpertGateUp))
        counts = {"expert_count": layer.matrix_count, "expert_used_count": layer.top_k}
        return super().write_metadata(config, graph, tensors) | counts

    def import_tensors(self, config: Config, tensors: Tensors) -> None:
        super().import_tensors(config, tensors)
        import_expert_tensors(config, tensors, config.get("num_local_experts", int))

    def export_tensors(self, config: Config, tensors: Tensors) -> None:
        super().export_tensors(config, tensors)
        if experts.find_modules(tensors, "ffn_down.weight"):
            raise self.error(config, "needs experts in every block, and this model has a dense one")
        export_expert_tensors(tensors)
