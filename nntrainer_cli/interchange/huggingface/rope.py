"""A config's RoPE parameters as keys of `causal_attention`."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from nntrainer_cli.interchange.huggingface.decoder import FULL, SLIDING
from nntrainer_cli.interchange.huggingface.family import Config

type Keys = dict[str, Any]

ORIGINAL_LENGTH = "original_max_position_embeddings"


def compute_yarn_amplitude(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _join(values: Iterable[float]) -> str:
    return ", ".join(map(str, values))


def _convert_llama3(rope: Config, max_length: int) -> Keys:
    bands = (rope.get(name, float) for name in ("low_freq_factor", "high_freq_factor", ORIGINAL_LENGTH))
    return {"rope_factor": rope.get("factor", float), "rope_bands": _join(bands)}


def _convert_yarn(rope: Config, max_length: int) -> Keys:
    span = rope.get(ORIGINAL_LENGTH, int)
    factor = rope.get("factor", float, max_length / span)
    mscales = [
        rope.get(name, float) if rope.values.get(name) else 0.0 for name in ("mscale", "mscale_all_dim")
    ]
    amplitude = compute_yarn_amplitude(factor)
    if all(mscales):
        amplitude = compute_yarn_amplitude(factor, mscales[0]) / compute_yarn_amplitude(factor, mscales[1])
    rope.skip("finetuned", "max_position_embeddings", "attn_factor")  # Transformers reads none of them
    return {
        "rope_factor": factor,
        "rope_bands": _join((rope.get("beta_slow", float, 1), rope.get("beta_fast", float, 32), span)),
        "rope_ramp": "yarn" if rope.get("truncate", bool, True) else "yarn_unrounded",
        "rope_amplitude": rope.get("attention_factor", float, amplitude),
    }


def _convert_longrope(rope: Config, max_length: int) -> Keys:
    span, pair_count = rope.get(ORIGINAL_LENGTH, int), len(rope.get("short_factor", list))
    factor = rope.get("factor", float, max_length / span)
    amplitude = math.sqrt(1 + math.log(max(factor, 1), max(span, 2)))
    short, long = (_join(rope.get_list(name, float, pair_count)) for name in ("short_factor", "long_factor"))
    keys = {"rope_divisors": short, "rope_amplitude": rope.get("attention_factor", float, amplitude)}
    return keys | ({"rope_long_divisors": long, "rope_short_length": span} if long != short else {})


def _convert_proportional(rope: Config, max_length: int) -> Keys:
    return {
        "rope_factor": rope.get("factor", float, ""),
        "rope_fraction": rope.get("partial_rotary_factor", float, ""),
    }


_CONVERTERS: dict[str, Callable[[Config, int], Keys]] = {
    "default": lambda rope, max_length: {},
    "linear": lambda rope, max_length: {"rope_factor": rope.get("factor", float)},
    "llama3": _convert_llama3,
    "yarn": _convert_yarn,
    "longrope": _convert_longrope,
    "proportional": _convert_proportional,
}


def convert_rope(
    config: Config, parameters: dict[str, Any], theta: float, head_width: int | None = None
) -> Keys:
    """Convert one `rope_parameters`, or an older `rope_scaling`. `theta` is the default of `rope_theta`.

    A family that can rotate a part of each head passes its `head_width`.
    """
    rope = Config(parameters, f"{config.origin}, in its RoPE parameters")
    max_length = rope.defaults[ORIGINAL_LENGTH] = config.get("max_position_embeddings", int)
    rope.defaults["partial_rotary_factor"] = config.get("partial_rotary_factor", float, None)
    rope.skip("type", ORIGINAL_LENGTH)
    rope_type = rope.get_choice("rope_type" if "rope_type" in parameters else "type", _CONVERTERS, "default")
    keys = {"rope_theta": rope.get("rope_theta", float, theta)} | _CONVERTERS[rope_type](rope, max_length)
    if "rope_fraction" not in keys and (fraction := rope.get("partial_rotary_factor", float, 1)) != 1:
        if not head_width:
            scope = rope if "partial_rotary_factor" in parameters else config
            raise scope.error("partial_rotary_factor", "not supported; expected 1")
        keys["rope_width"] = int(head_width * fraction)
    rope.finish()
    return keys


def get_rope_parameters(config: Config) -> dict[str, Any]:
    """The legacy `rope_scaling` replaces `rope_parameters` as a whole. A top-level original length overrides it."""
    parameters: dict[str, Any] = config.get("rope_parameters", dict, {})
    parameters = config.get("rope_scaling", dict, {}) or parameters
    original_length = config.get(ORIGINAL_LENGTH, int, None)
    return parameters | ({ORIGINAL_LENGTH: original_length} if original_length else {})


def read_rope(config: Config, theta: float = 10000, head_width: int | None = None) -> Keys:
    """Return the keys for a model whose layers all have the same parameters."""
    return convert_rope(
        config, get_rope_parameters(config), config.get("rope_theta", float, theta), head_width
    )


def read_rope_by_layer_type(
    config: Config, full_theta: float, sliding_theta: float, default: dict[str, Any] | None = None
) -> dict[str, Keys]:
    """Return the keys for each layer type. The legacy `rope_scaling` and `rope_theta` are those of full attention."""
    ropes = Config(config.get("rope_parameters", dict, default or {}), f"{config.origin}, in rope_parameters")
    scaled = ropes.get(FULL, dict, {}) | config.get("rope_scaling", dict, {})
    keys = {
        FULL: convert_rope(config, scaled, config.get("rope_theta", float, full_theta)),
        SLIDING: convert_rope(config, ropes.get(SLIDING, dict, {}), sliding_theta),
    }
    ropes.finish()
    return keys
