"""llama.cpp's mixtures, such as Q4_K_M: one storage type for most matrices, and more bits for the sensitive ones."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from nntrainer_cli.errors import InputError
from nntrainer_cli.quantization.types import MIXTURES

#: The ends of the names of matrices by their role, in a GGUF file and among the layers.
_ROLE_PATTERNS = {
    "head": r"^output|^lm_head",
    "embedding": r"token_embd|embed_tokens(_per_layer)?|wte",
    "key": r"attn_k|k_proj",
    "value": r"attn_v|attn_qkv|v_proj|in_proj_qkv|c_attn",
    "attention_output": r"attn_output|o_proj|self_attn\.out_proj",
    "down": r"ffn_down\w*|down_proj|mlp\.c_proj|w2",
}
#: llama.cpp spends more bits on the attention of models of Mixtral's and Llama 70B's shapes.
_MIXTRAL_EXPERT_COUNT, _LLAMA_70B_BLOCK_COUNT = 8, 80


def _get_role(name: str) -> str | None:
    stem = name.removesuffix(".weight")
    return next((role for role, end in _ROLE_PATTERNS.items() if re.search(f"({end})$", stem)), None)


def _get_block_index(name: str) -> int:
    match = re.search(r"\.(\d+)\.", name)
    return int(match[1]) if match else -1


def _is_sensitive(index: int, count: int) -> bool:
    """True for the first and the last eighth, and for every third in between."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def reject_mixture(requested: str | None) -> None:
    """For a file that stores all matrices in one type."""
    if requested in MIXTURES:
        raise InputError(
            f"--quantize {requested} is a mixture of types, for 'import' or a .gguf file; "
            f"this format takes one type, such as {MIXTURES[requested].storage}"
        )


def select_storages(requested: str, names: Collection[str], config: Mapping[str, Any]) -> dict[str, str]:
    """Return the type of each of a model's matrices under `requested`, which is a type or a mixture.

    `config` is that of Transformers. A matrix whose rows are not whole blocks still needs the type's fallback.
    """
    if requested not in MIXTURES:
        return dict.fromkeys(names, requested)
    roles = {name: _get_role(name) for name in names}
    block_count = max(map(_get_block_index, names)) + 1
    values = sorted((name for name in names if roles[name] == "value"), key=_get_block_index)
    by_role: dict[str | None, str] = {"head" if "head" in roles.values() else "embedding": "Q6_K"}
    if block_count == _LLAMA_70B_BLOCK_COUNT:
        by_role["value"] = "Q5_K"
    if (config.get("num_local_experts") or config.get("num_experts")) == _MIXTRAL_EXPERT_COUNT:
        by_role |= {"key": "Q8_0", "value": "Q8_0", "attention_output": "Q5_K"}
    storages = {name: by_role.get(role, MIXTURES[requested].storage) for name, role in roles.items()}
    sensitive = [name for index, name in enumerate(values) if _is_sensitive(index, len(values))]
    sensitive += [
        name for name in names if roles[name] == "down" and _is_sensitive(_get_block_index(name), block_count)
    ]
    return storages | {name: "Q6_K" for name in sensitive if storages[name] != "Q8_0"}
