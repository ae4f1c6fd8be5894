"""Granite MoE: Granite with a mixture of experts in each block."""

from nntrainer_cli.interchange.huggingface import experts
from nntrainer_cli.interchange.huggingface.decoder import Decoder
from nntrainer_cli.interchange.huggingface.families.granite import describe_granite
from nntrainer_cli.interchange.huggingface.family import Config, Family, Sections, Tensors

#: Transformers' names in a saved checkpoint, and in memory.
_SAVED_NAMES = {
    "input_linear.weight": experts.GATE_UP,
    "output_linear.weight": experts.DOWN,
    "router.layer.weight": "router.weight",
}


def _count_experts(config: Config) -> int:
    return int(config.get("num_local_experts", int, 8))


def _build_experts(decoder: Decoder) -> Sections:
    config = decoder.config
    config.defaults["num_experts_per_tok"] = 2
    experts.reject_auxiliary_loss(config)
    hidden_width = config.get("intermediate_size", int)
    return experts.build_experts(decoder, "block_sparse_moe.router", _count_experts(config), hidden_width)


def _import_tensors(config: Config, tensors: Tensors) -> None:
    for saved_name, name in _SAVED_NAMES.items():
        for module in experts.find_modules(tensors, saved_name):
            if module + name not in tensors:  # else the import reports one of the two as unused
                tensors[module + name] = tensors.pop(module + saved_name)
    experts.import_fused_experts(config, tensors, _count_experts(config))


def _export_tensors(config: Config, tensors: Tensors) -> None:
    for saved_name, name in _SAVED_NAMES.items():
        is_stack = name in (experts.GATE_UP, experts.DOWN)
        suffix = f"{name}.weight" if is_stack else name
        for module in experts.find_modules(tensors, suffix):
            tensor = tensors.pop(module + suffix)
            tensors[module + saved_name] = (
                experts.unflatten_experts(tensor, _count_experts(config)) if is_stack else tensor
            )


FAMILY = Family(
    "GraniteMoeForCausalLM",
    lambda config: describe_granite(config, _build_experts),
    "granitemoe",
    import_tensors=_import_tensors,
    export_tensors=_export_tensors,
)
