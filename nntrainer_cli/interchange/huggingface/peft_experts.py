"""How PEFT saves adapters on experts and routers, which it treats as parameters (`target_parameters`), not modules."""

import re
from collections.abc import Collection, Mapping

import numpy as np

from nntrainer_cli.errors import InputError
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.huggingface.decoder import BLOCKS
from nntrainer_cli.interchange.huggingface.experts import DOWN, GATE_UP
from nntrainer_cli.interchange.huggingface.family import Config, Sections, Tensors, each_copy
from nntrainer_cli.interchange.ir.tensors import ExternalTensor
from nntrainer_cli.layers.experts import ExpertProjection, ExpertRouter
from nntrainer_cli.ops.tensor import Array

#: The key in `rank_pattern` and `alpha_pattern` with which PEFT doubles both, where `target_modules` has gate_proj
#: and up_proj.
GATE_UP_PATTERN = r".*\.gate_up_proj"
_PATTERN_FIELDS = ("rank_pattern", "alpha_pattern")
_PER_EXPERT_NAME = re.compile(r"(.*\.)experts\.0\.(gate|down)_proj\.lora_A\.weight")


def get_parameter_name(graph: NetworkGraph, layer: str) -> str | None:
    """Return PEFT's name for the parameter of `layer`, or None if PEFT adapts that as a module."""
    if isinstance(graph.by_name[layer].layer, ExpertRouter):
        return f"{layer}.weight"
    return layer if isinstance(graph.by_name[layer].layer, ExpertProjection) else None


def get_module_name(layer: str, adapted_layers: Collection[str]) -> str:
    """PEFT wraps the module of the experts once for each adapted parameter, with the gate's wrapper innermost."""
    if not layer.endswith((GATE_UP, DOWN)):
        return layer
    module = layer.rpartition(".")[0]
    return (
        f"{module}.base_layer"
        if layer.endswith(GATE_UP) and f"{module}.down_proj" in adapted_layers
        else module
    )


def name_tensors_by_layer(graph: NetworkGraph, tensors: Tensors, prefix: str) -> None:
    """The inverse of `get_module_name`, in place. The shapes tell which parameter a lone wrapper adapts."""
    for node in graph.nodes:
        if not node.name.endswith((GATE_UP, DOWN)):
            continue
        module = prefix + node.name.rpartition(".")[0]
        for wrapper in (f"{module}.base_layer", module):
            a, b = names = [f"{wrapper}.lora_{factor}.weight" for factor in "AB"]
            sizes = node.weights["weight.0"].shape[1], node.output_dims[0].width
            if a in tensors and b in tensors and (*tensors[a].shape[1:], *tensors[b].shape[:1]) == sizes:
                tensors |= {name.replace(wrapper, prefix + node.name): tensors.pop(name) for name in names}
                break


def stack_per_expert_tensors(tensors: Tensors, origin: str) -> bool:
    """Convert the adapters of Transformers 4, which has a module for each expert's matrix, in place.

    As in PEFT, those of the gate and of up become one block-diagonal adapter. Returns whether there were any such.
    """
    matches = [match for name in tensors if (match := _PER_EXPERT_NAME.fullmatch(name))]
    for match in matches:
        module, is_gate = match[1], match[2] == "gate"
        matrices, expert_count = ("gate_proj", "up_proj") if is_gate else ("down_proj",), 1
        while f"{module}experts.{expert_count}.{matrices[0]}.lora_A.weight" in tensors:
            expert_count += 1
        stems = [f"{module}experts.{index}.{name}" for index in range(expert_count) for name in matrices]
        a, b = (
            _pop_stack(tensors, [f"{stem}.lora_{factor}.weight" for stem in stems], origin) for factor in "AB"
        )
        blocks = b.reshape(expert_count, len(matrices), *b.shape[1:])
        diagonal = np.einsum("emor,mn->monre", blocks, np.eye(len(matrices), dtype=np.float32))
        layer = module + (GATE_UP if is_gate else DOWN)
        tensors[f"{layer}.lora_A.weight"] = ExternalTensor.of(a.reshape(-1, a.shape[2]))
        tensors[f"{layer}.lora_B.weight"] = ExternalTensor.of(
            diagonal.reshape(len(matrices) * b.shape[1], -1)
        )
    return any(match[2] == "gate" for match in matches)


def _pop_stack(tensors: Tensors, names: list[str], origin: str) -> Array:
    for name in names:
        if name not in tensors:
            raise InputError(f"{origin}: has no tensor '{name}', but has those of other experts")
        if len(tensors[name].shape) != 2 or tensors[name].shape != tensors[names[0]].shape:
            raise InputError(f"{origin}: '{name}' has shape {tensors[name].shape}, unlike the first expert's")
    return np.stack([tensors.pop(name).whole() for name in names])


def read_gate_up_patterns(config: Config) -> tuple[int | None, float | None]:
    """Return the rank and the alpha under `GATE_UP_PATTERN`. A field with any other key is left to be rejected."""
    values = {}
    for field in _PATTERN_FIELDS:
        if isinstance(pattern := config.values.get(field), dict) and pattern.keys() == {GATE_UP_PATTERN}:
            config.skip(field)
            values[field] = pattern[GATE_UP_PATTERN]
    own = Config(values, config.origin)
    return own.get("rank_pattern", int, None), own.get("alpha_pattern", float, None)


def build_pattern[T](values: Mapping[str, T], default: T) -> dict[str, T]:
    """Return `rank_pattern` or `alpha_pattern` from the value of each layer."""
    pattern = {layer: value for layer, value in values.items() if value != default}
    gate_up_values = {value for layer, value in values.items() if layer.endswith(GATE_UP)}
    if len(gate_up_values) != 1 or default in gate_up_values:
        return pattern
    others = {layer: value for layer, value in pattern.items() if not layer.endswith(GATE_UP)}
    return others | {GATE_UP_PATTERN: gate_up_values.pop()}


def build_gate_up_override(graph: NetworkGraph, layers: Collection[str], rank: int, alpha: float) -> Sections:
    """Return the section that gives the experts' gate_up_proj another rank and alpha, where it is among `layers`."""
    adapted = [layer.removeprefix(f"{BLOCKS}.").split(".", 1) for layer in layers if layer.endswith(GATE_UP)]
    if not adapted:
        return {}
    indices = {int(index) for index, _ in adapted}
    block_count = sum(name.endswith(".block_output") for name in graph.by_name)
    keys = {"lora_rank": rank, "lora_alpha": alpha}
    return {
        adapted[0][1]: {
            key: each_copy([value if index in indices else "" for index in range(block_count)])
            for key, value in keys.items()
        }
    }
