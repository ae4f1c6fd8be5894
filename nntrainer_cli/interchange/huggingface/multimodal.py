"""The text model inside a multimodal checkpoint, whose encoders of images and audio are left out."""

from nntrainer_cli.interchange.huggingface.family import Config, Tensors, families, family_of

#: In the config of a text model that was extracted: the `model_type` of the multimodal model.
MULTIMODAL_FIELD = "_multimodal_type"
_MODULE = "model.language_model."
#: The prefixes of the text model's names in a checkpoint, and what replaces each. Older ones have the last two.
_PREFIXES = {
    _MODULE: "model.",
    "lm_head.": "lm_head.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
}
#: Fields of the whole model that override those of its `text_config`.
_INHERITED_FIELDS = ("tie_word_embeddings", "eos_token_id", "quantization_config", "tokenizer_class")


def extract_text_config(config: Config) -> Config:
    """Return the config of the text model alone, or `config` if it is not of a known multimodal model."""
    model_type = config.values.get("model_type")
    if not isinstance(text_values := config.values.get("text_config"), dict):
        return config
    known = {name: family for name, family in families().items() if model_type in family.multimodal_types}
    if not known:
        return config
    text_config = Config(text_values, f"{config.origin}, in text_config")
    text_type = text_config.get_choice("model_type", known, min(known, key=len))  # mistral, not ministral3
    values = {
        "tie_word_embeddings": True,
        **text_values,
        **{key: config.values[key] for key in _INHERITED_FIELDS if config.values.get(key) is not None},
        "model_type": text_type,
        "architectures": [known[text_type].architecture],
        MULTIMODAL_FIELD: model_type,
    }
    return Config(values, config.origin, config.directory)


def select_text_tensors(tensors: Tensors, outer_prefix: str = "") -> Tensors:
    """Return the tensors of the text model, under the names that they have without the multimodal model.

    `outer_prefix` leads all names. Transformers keeps the nested names when it saves the text model of a multimodal
    checkpoint, so they count whatever the config is. Tensors without such names are returned unchanged.
    """
    if not any("language_model." in name for name in tensors):
        return tensors
    return {
        outer_prefix + new + name.removeprefix(outer_prefix + old): tensor
        for name, tensor in tensors.items()
        for old, new in _PREFIXES.items()
        if name.startswith(outer_prefix + old)
    }


def has_nested_names(config: Config) -> bool:
    """Whether AutoModelForCausalLM makes a multimodal model of the checkpoint that `config` was imported from."""
    return MULTIMODAL_FIELD in config.values and not family_of(config).loads_text_model_alone


def get_nested_name(name: str) -> str:
    """Return the name that a module or a parameter of the text model has in a multimodal model."""
    return _MODULE + name.removeprefix("model.") if name.startswith("model.") else name
