"""The settings of generation_config.json as GGUF's `general.sampling.` metadata, and back."""

from collections.abc import Mapping
from typing import Any

from nntrainer_cli.interchange.huggingface.family import Config
from nntrainer_cli.jobs.sampling import Sampling

_PREFIX = "general.sampling."
_SUPPRESS_KEY = "tokenizer.ggml.suppress_tokens"
#: The key of each setting in GGUF.
_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
#: Parameters of samplers that have no effect while `xtc_probability` and `mirostat` are 0.
_INACTIVE_KEYS = ("xtc_threshold", "mirostat_tau", "mirostat_eta")


def _get_number(config: Config, key: str, number_type: type[float]) -> float:
    """Unlike `Config.get`, this accepts 0, and negative values, which switch a sampler off."""
    config.skip(key)
    if type(value := config.values[key]) not in (int, number_type) or not abs(value) < 2**31:
        raise config.error(key, f"expected a value of type {number_type.__name__}")
    return number_type(value)


def encode_sampling(generation: Config, context_length: int) -> dict[str, Any]:
    """Return the settings that `generate` uses. Defaults are written too, because those of llama.cpp differ."""
    sampling = Sampling.of(generation.values, {})
    if sampling.no_repeat_ngram_size:
        raise generation.error(
            "no_repeat_ngram_size", "llama.cpp has no such setting; remove it to export GGUF"
        )
    values = {key: float(getattr(sampling, name)) for name, key in _KEYS.items()} | {"top_k": sampling.top_k}
    if not sampling.temperature:
        values = {key: values[key] for key in ("temp", "penalty_repeat")}
    if sampling.repetition_penalty != 1:
        values["penalty_last_n"] = context_length
    metadata: dict[str, Any] = {_PREFIX + key: value for key, value in values.items()}
    if suppressed_ids := [token_id for token_id in sampling.suppress_tokens if token_id < 2**31]:
        metadata[_SUPPRESS_KEY] = suppressed_ids
    return metadata


def decode_sampling(metadata: Mapping[str, Any], origin: str, context_length: int) -> dict[str, Any]:
    """Return the fields of generation_config.json. A sampler that Transformers lacks is an error."""
    config = Config({key: value for key, value in metadata.items() if key.startswith(_PREFIX)}, origin)
    fields: dict[str, Any] = {
        name: max(_get_number(config, _PREFIX + key, int if key == "top_k" else float), 0)
        for name, key in _KEYS.items()
        if _PREFIX + key in metadata
    }
    if fields.get("temperature") == 0:
        del fields["temperature"]
    elif fields.keys() - {"repetition_penalty"}:
        fields["do_sample"] = True
    window_key = f"{_PREFIX}penalty_last_n"
    window = _get_number(config, window_key, int) if window_key in metadata else -1
    if window == 0:
        fields.pop("repetition_penalty", None)
    elif 0 < window < context_length and fields.get("repetition_penalty", 1) != 1:
        raise config.error(window_key, "not supported; the repetition penalty covers the whole context")
    config.skip(*(_PREFIX + key for key in _INACTIVE_KEYS))
    config.finish()
    return fields | ({"suppress_tokens": metadata[_SUPPRESS_KEY]} if metadata.get(_SUPPRESS_KEY) else {})
