"""GGUF's `rope.` metadata, and the tensors that hold a divisor for each rotary frequency."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from nntrainer_cli.errors import InputError
from nntrainer_cli.interchange.huggingface.family import Config, Tensors
from nntrainer_cli.interchange.huggingface.rope import ORIGINAL_LENGTH, compute_yarn_amplitude
from nntrainer_cli.interchange.ir.tensors import ExternalTensor
from nntrainer_cli.layers.rotary import RotaryLayer, compute_kept_fractions
from nntrainer_cli.ops.rotary import compute_base_frequencies

#: Llama 3's scaling is stored as the first of these tensors, and LongRoPE as the other two.
DIVISORS, SHORT_DIVISORS, LONG_DIVISORS = (
    f"rope_{name}.weight" for name in ("freqs", "factors_short", "factors_long")
)
ORIGINAL_LENGTH_KEY, AMPLITUDE_KEY = "rope.scaling.original_context_length", "rope.scaling.attn_factor"
_BETA_KEYS = {
    "beta_slow": ("rope.scaling.yarn_beta_slow", 1.0),
    "beta_fast": ("rope.scaling.yarn_beta_fast", 32.0),
}


def convert_to_fraction(count: int, total: int) -> float:
    """Return a fraction whose product with `total` gives `count` when it is truncated, as Transformers does."""
    fraction = count / total
    return fraction if int(fraction * total) == count else fraction + 1e-9


def pop_divisors(tensors: Tensors, name: str, rotary_width: int, origin: str) -> list[float]:
    """Remove the tensor `name`, and return each value as the shortest decimal that rounds to it."""
    tensor = tensors.pop(name, None)
    if tensor is None or tensor.shape != (rotary_width // 2,):
        raise InputError(f"{origin}: expected a tensor '{name}' of {rotary_width // 2} values")
    return [float(str(value)) for value in tensor.whole()]


def _infer_scaling(divisors: list[float], theta: float) -> dict[str, Any]:
    """Return Llama 3's parameters if they give `divisors`, and else LongRoPE's, with the same for every length."""
    factor = round(max(divisors), 3)
    for span in (8192, *(1 << power for power in range(3, 21))) if factor > 0 else ():
        kept = compute_kept_fractions(theta, 2 * len(divisors), (1, 4, span), "llama3")
        if np.allclose(divisors, 1 / (kept + (1 - kept) / factor), rtol=1e-4):
            bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
            return {"rope_type": "llama3", "factor": factor, **bands, ORIGINAL_LENGTH: span}
    return {
        "rope_type": "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "attention_factor": 1.0,
    }


def _read_yarn(metadata: Config, factor: float) -> dict[str, Any]:
    metadata.require("rope.scaling.yarn_ext_factor", 1)
    metadata.skip("rope.scaling.yarn_attn_factor")  # llama.cpp replaces it
    amplitude = compute_yarn_amplitude(factor) * metadata.get(AMPLITUDE_KEY, float, 1.0)
    betas = {field: metadata.get(key, float, default) for field, (key, default) in _BETA_KEYS.items()}
    return {"rope_type": "yarn", "factor": factor, "attention_factor": amplitude, **betas}


def read_rope_metadata(metadata: Config, tensors: Tensors, head_width: int) -> dict[str, Any]:
    """Return the fields of config.json, and remove the `tensors` that they stand for."""
    rotary_width = metadata.get("rope.dimension_count", int, head_width)
    theta = metadata.get("rope.freq_base", float, 10000.0)
    fields = {"rope_theta": theta}
    if rotary_width != head_width:
        fields["partial_rotary_factor"] = convert_to_fraction(rotary_width, head_width)
    scaling = metadata.get_choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear")
    factor = metadata.get("rope.scaling.factor", float, metadata.get("rope.scale_linear", float, 1.0))
    span = {ORIGINAL_LENGTH: metadata.get(ORIGINAL_LENGTH_KEY, int, metadata.get("context_length", int))}
    metadata.skip("rope.scaling.finetuned")
    if scaling == "yarn":
        fields["rope_scaling"] = _read_yarn(metadata, factor) | span
    elif scaling != "none" and factor != 1:
        fields["rope_scaling"] = {"rope_type": "linear", "factor": factor}
    elif LONG_DIVISORS in tensors:
        fields["rope_scaling"] = span | {
            "rope_type": "longrope",
            "short_factor": pop_divisors(tensors, SHORT_DIVISORS, rotary_width, metadata.origin),
            "long_factor": pop_divisors(tensors, LONG_DIVISORS, rotary_width, metadata.origin),
            "attention_factor": metadata.get(AMPLITUDE_KEY, float, 1.0),
        }
    elif DIVISORS in tensors:
        fields["rope_scaling"] = _infer_scaling(
            pop_divisors(tensors, DIVISORS, rotary_width, metadata.origin), theta
        )
    return fields


def _write_yarn(layer: RotaryLayer) -> dict[str, Any]:
    *betas, span = layer.rope_bands
    metadata = {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": layer.rope_factor,
        ORIGINAL_LENGTH_KEY: int(span),
    }
    if not math.isclose(
        gain := layer.rope_amplitude / compute_yarn_amplitude(layer.rope_factor), 1, rel_tol=1e-7
    ):
        metadata[AMPLITUDE_KEY] = gain
    pairs = zip(_BETA_KEYS.values(), betas, strict=True)
    return metadata | {key: beta for (key, default), beta in pairs if beta != default}


def write_rope_metadata(
    layer: RotaryLayer, head_width: int, tensors: Tensors, loaded_tensors: Collection[str]
) -> dict[str, Any]:
    """Return the metadata of `layer`, and add its divisors to `tensors` if they are among the `loaded_tensors`."""
    rotary_width, theta = layer.rope_width or head_width, layer.rope_theta or 10000.0
    metadata: dict[str, Any] = {"rope.dimension_count": rotary_width, "rope.freq_base": theta}
    if layer.rope_ramp == "yarn":
        metadata |= _write_yarn(layer)
    elif layer.rope_divisors and LONG_DIVISORS in loaded_tensors:
        tensors[SHORT_DIVISORS] = ExternalTensor.of(np.array(layer.rope_divisors))
        tensors[LONG_DIVISORS] = ExternalTensor.of(np.array(layer.rope_long_divisors or layer.rope_divisors))
        metadata |= {"rope.scaling.type": "longrope", AMPLITUDE_KEY: layer.rope_amplitude}
        metadata[ORIGINAL_LENGTH_KEY] = layer.rope_short_length or None
    elif layer.rope_bands and DIVISORS in loaded_tensors:
        divisors = compute_base_frequencies(theta, rotary_width) / layer.compute_frequencies(head_width)
        tensors[DIVISORS] = ExternalTensor.of(divisors)
    elif layer.rope_factor != 1:
        metadata |= {"rope.scaling.type": "linear", "rope.scaling.factor": layer.rope_factor}
    return metadata
