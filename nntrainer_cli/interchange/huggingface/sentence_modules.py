"""The files of sentence-transformers: the modules that turn an encoder's token vectors into one embedding."""

from collections.abc import Sequence
from typing import Any

from nntrainer_cli.data.tokenizer import read_json_value
from nntrainer_cli.errors import InputError
from nntrainer_cli.interchange.huggingface.family import Config, Sections

#: By sentence-transformers' name, in its order: the suffix of the legacy field that selects it, and our name.
_POOLINGS = {
    "cls": ("cls_token", "first"),
    "max": ("max_tokens", "max"),
    "mean": ("mean_tokens", "mean"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", "mean_sqrt_len"),
}
#: The Transformer module's file is the first `sentence_NAME_config.json` that is not empty.
_TRANSFORMER_CONFIG_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_TEXT_MODALITY = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}


def read_transformer_config(config: Config) -> Config:
    """Return the Transformer module's settings, which apply only if the model has a modules.json."""
    if config.directory and (config.directory / "modules.json").exists():
        for name in _TRANSFORMER_CONFIG_NAMES:
            if (settings := config.beside(f"sentence_{name}_config.json")) and settings.values:
                return settings
    return Config({}, config.origin)


def _check_transformer(settings: Config) -> None:
    settings.require("transformer_task", "feature-extraction")
    settings.require("modality_config", _TEXT_MODALITY)
    settings.require("module_output_name", "token_embeddings")
    settings.skip("max_seq_length", "do_lower_case")  # applied to the input and to the tokenizer
    settings.skip("unpad_inputs")  # selects an attention kernel
    settings.finish()


def _describe_pooling(settings: Config, source: str) -> Sections:
    modes = [
        name for name, (field, _) in _POOLINGS.items() if settings.get(f"pooling_mode_{field}", bool, False)
    ]
    if provided := settings.values.get("pooling_mode"):
        modes = provided if isinstance(provided, list) else [provided]
    settings.skip("pooling_mode", "word_embedding_dimension", "embedding_dimension")
    settings.skip("include_prompt")  # a default prompt is rejected
    settings.finish()
    modes = modes or ["mean"]
    if not all(isinstance(mode, str) and mode in _POOLINGS for mode in modes) or len(set(modes)) < len(modes):
        raise settings.error("pooling_mode", f"expected some of {', '.join(_POOLINGS)}")
    if len(modes) == 1:
        return {"pooling": {"type": "token_pooling", "pooling": _POOLINGS[modes[0]][1]}}
    poolings: Sections = {
        f"pooling.{mode}": {"type": "token_pooling", "input_layers": source, "pooling": _POOLINGS[mode][1]}
        for mode in modes
    }
    return poolings | {"pooling": {"type": "concat", "input_layers": ", ".join(poolings), "axis": 3}}


def _describe_normalization(settings: Config | None) -> Sections:
    if settings:
        settings.require("module_input_name", "sentence_embedding")
        settings.require("module_output_name", "sentence_embedding")
        settings.finish()
    return {"normalized": {"type": "preprocess_l2norm", "epsilon": 1e-12}}


def read_model_settings(config: Config) -> Config:
    """Read config_sentence_transformers.json, and reject a prompt that would be prepended to every text."""
    settings = config.beside("config_sentence_transformers.json") or Config({}, config.origin)
    prompts = settings.get("prompts", dict, {})
    if prompts.get(settings.get("default_prompt_name", str, None)):
        raise settings.error(
            "default_prompt_name", "not supported; remove it, and put the prompt before each text"
        )
    return settings


def _describe_truncation(config: Config, width: int) -> Sections:
    """`truncate_dim` applies after the last module, so the result is not normalised again."""
    settings = read_model_settings(config)
    settings.require("model_type", "SentenceTransformer")
    settings.skip("similarity_fn_name")  # compares embeddings, and does not change them
    truncate_dim = settings.get("truncate_dim", int, width)
    settings.finish()
    if truncate_dim >= width:
        return {}
    return {"truncated": {"type": "slice", "axis": 3, "start_index": 1, "end_index": truncate_dim + 1}}


def _read_module_config(config: Config, module: Config) -> Config | None:
    directory_name = module.get("path", str)
    if "/" in directory_name or directory_name in ("", ".", ".."):
        raise module.error("path", "expected the name of a subdirectory")
    return config.beside(f"{directory_name}/config.json")


def describe_modules(config: Config, source: str, width: int) -> Sections:
    """The layers after `source`, whose token vectors have `width` values. Without modules.json, mean pooling."""
    if not (config.directory and (path := config.directory / "modules.json").exists()):
        return {"pooling": {"type": "token_pooling", "pooling": "mean"}}
    entries = read_json_value(path)
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise InputError(f"{path}: expected a list of modules")
    modules = [Config(entry, str(path)) for entry in entries]
    kinds = [module.get("type", str).rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise InputError(
            f"{path}: the modules {', '.join(kinds):.200} are not supported; expected Transformer, Pooling and "
            "perhaps Normalize"
        )
    for module in modules:
        if not module.get("type", str).startswith("sentence_transformers."):
            raise module.error("type", "a custom module is not supported")
        module.skip("idx", "name", "path")
        module.finish()
    modules[0].require("path", "")
    _check_transformer(read_transformer_config(config))
    if not (pooling_settings := _read_module_config(config, modules[1])):
        raise modules[1].error("path", "expected a directory with the pooling's config.json")
    sections = _describe_pooling(pooling_settings, source)
    width *= sum(section["type"] == "token_pooling" for section in sections.values())
    if kinds[-1] == "Normalize":
        sections |= _describe_normalization(_read_module_config(config, modules[2]))
    return sections | _describe_truncation(config, width)


def create_module_files(
    poolings: Sequence[str],
    width: int,
    normalizes: bool,
    max_length: int,
    lowercases: bool,
    truncate_dim: int | None,
) -> dict[str, Any]:
    """Return the JSON files of sentence-transformers by their relative paths. `poolings` has our names, in order."""
    names = {ours: theirs for theirs, (_, ours) in _POOLINGS.items()}
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), *[("Normalize", "2_Normalize")] * normalizes]
    return {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(modules)
        ],
        "1_Pooling/config.json": {
            "word_embedding_dimension": width,
            "pooling_mode": [names[each] for each in poolings],
        },
        "sentence_bert_config.json": {"max_seq_length": max_length, "do_lower_case": lowercases},
        "config_sentence_transformers.json": {"similarity_fn_name": "cosine", "truncate_dim": truncate_dim},
    }
