"""What the families with a mixture of experts share: the sections, and the layouts of the experts' tensors.

The layers hold the experts' matrices stacked by rows, [experts * out, in], under `NAME.weight`. Transformers has them
in memory as `NAME` [experts, out, in], and accepts that in a checkpoint too.
"""

from collections.abc import Iterator

from nntrainer_cli.errors import InputError
from nntrainer_cli.interchange.huggingface.decoder import INPUT, Decoder
from nntrainer_cli.interchange.huggingface.family import Config, Sections, Tensors
from nntrainer_cli.interchange.ir.tensors import ExternalTensor

GATE_UP, DOWN = "experts.gate_up_proj", "experts.down_proj"


def build_experts(
    decoder: Decoder, router: str, expert_count: int, hidden_width: int, normalize: bool = True
) -> Sections:
    """Build a feed-forward sublayer. `router` is a module's name, and the experts are its sibling."""
    config, module = decoder.config, router.rpartition(".")[0]
    if (top_k := config.get("num_experts_per_tok", int)) > expert_count:
        raise config.error("num_experts_per_tok", f"exceeds the number of experts, {expert_count}")
    gate_up = {"type": "expert_gate_up", "input_layers": f"{INPUT}, {router}"}
    down = {"type": "expert_down", "input_layers": f"{module}.{GATE_UP}, {router}", "unit": decoder.width}
    down["gate_activation"] = config.activation("hidden_act", "silu")
    return {
        **decoder.build_linear(router, expert_count, INPUT, type="expert_router"),
        f"{module}.{GATE_UP}": gate_up | {"unit": hidden_width, "top_k": top_k},
        f"{module}.{DOWN}": down | {"normalize_top_k": "" if normalize else "false"},
    }


def reject_auxiliary_loss(config: Config) -> None:
    """Transformers adds the load-balancing loss only under `output_router_logits`."""
    config.skip("router_aux_loss_coef")
    if config.get("output_router_logits", bool, False) and config.values.get("router_aux_loss_coef") != 0:
        raise config.error(
            "output_router_logits",
            "the load-balancing loss of router_aux_loss_coef is not supported; set this field to false, "
            "which changes no output of the model",
        )


def find_modules(tensors: Tensors, suffix: str) -> list[str]:
    """Return what comes before `suffix` in the names that end with it."""
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def flatten_experts(tensor: ExternalTensor, expert_count: int, origin: str, name: str) -> ExternalTensor:
    if len(tensor.shape) != 3 or tensor.shape[0] != expert_count:
        raise InputError(f"{origin}: '{name}' has shape {tensor.shape}; expected {expert_count} matrices")
    return tensor.reshape(expert_count * tensor.shape[1], tensor.shape[2])


def unflatten_experts(tensor: ExternalTensor, expert_count: int) -> ExternalTensor:
    return tensor.reshape(expert_count, tensor.shape[0] // expert_count, tensor.shape[1])


def split_rows(tensor: ExternalTensor, part_count: int) -> Iterator[ExternalTensor]:
    height = tensor.shape[0] // part_count
    return (tensor.rows(range(start, start + height)) for start in range(0, tensor.shape[0], height))


def import_fused_experts(config: Config, tensors: Tensors, expert_count: int) -> None:
    for projection in (GATE_UP, DOWN):
        for module in find_modules(tensors, projection):
            name = module + projection
            tensors[f"{name}.weight"] = flatten_experts(tensors.pop(name), expert_count, config.origin, name)
