"""Applies tokenizer_config.json and its companion files at import, as Transformers does each time it loads them.

The imported tokenizer.json then determines the token ids by itself.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nntrainer_cli.data.tokenizer import TOKENIZER_FILES, TOOL_TEMPLATE_FILE, read_bytes, read_json
from nntrainer_cli.data.wordpiece import wordpiece_json
from nntrainer_cli.errors import InputError
from nntrainer_cli.interchange.huggingface.family import Config, Family, any_family_of
from nntrainer_cli.interchange.huggingface.multimodal import MULTIMODAL_FIELD
from nntrainer_cli.interchange.huggingface.sentence_modules import read_transformer_config
from nntrainer_cli.interchange.huggingface.tokenizer_classes import (
    BERT_CLASS,
    DEFAULT_CLASS_NAMES,
    OVERRIDING_MODEL_TYPES,
    TOKENIZER_CLASSES,
    Json,
    TokenizerClass,
    detect_vocabulary_kind,
    has_tekken_split,
    prepend_lowercase,
)

#: In the order in which Transformers assigns ids to those that the vocabulary lacks.
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_GENERIC_CLASS_NAMES = ("PreTrainedTokenizer", "TokenizersBackend", "PythonBackend")
#: Read when the model runs, or by the description of an encoder.
_READ_ELSEWHERE = "chat_template model_max_length max_len"
#: Options of some classes, which the other classes ignore.
_CLASS_OPTIONS = "do_lower_case strip_accents tokenize_chinese_chars add_prefix_space legacy"
#: Metadata; options of batches, offsets and response parsing; and those that a tokenizer.json overrides.
_WITHOUT_EFFECT = """
    name_or_path processor_class backend is_local local_files_only files_loaded verbose
    padding_side pad_to_multiple_of pad_token_type_id model_input_names trim_offsets response_template
    response_schema chat_control_tokens max_length stride truncation_strategy
    add_bos_token add_eos_token do_basic_tokenize never_split errors use_default_system_prompt sp_model_kwargs
    spaces_between_special_tokens vocab_size from_slow use_fast full_tokenizer_file special_tokens_map_file
    tokenizer_file vocab_file merges_file pretokenize_regex auto_map
"""


def read_tokenizer_files(
    directory: Path, config: Config, base_directory: Path | None = None
) -> dict[str, bytes]:
    """Return the contents of the TOKENIZER_FILES in `directory`, for the model that `config` describes.

    `base_directory` supplies the files that an adapter's `directory` does not replace.
    A file that needs no change keeps its bytes.
    """
    paths = _locate_files(directory, base_directory)
    files = {name: read_bytes(path) for name, path in paths.items() if name in TOKENIZER_FILES}
    if not paths.keys() & {"tokenizer.json", "vocab.txt"}:
        return files
    saved_settings, special_tokens_map = (
        read_json(paths[name]) if name in paths else {}
        for name in ("tokenizer_config.json", "special_tokens_map.json")
    )
    overrides = {} if "added_tokens_decoder" in saved_settings else special_tokens_map
    settings = Config(saved_settings | overrides, str(directory / "tokenizer_config.json"))
    if "tokenizer.json" not in files:
        files["tokenizer.json"] = _convert_wordpiece_vocabulary(paths["vocab.txt"], settings, config)
    path = paths.get("tokenizer.json")
    content = read_json(path) if path else json.loads(files["tokenizer.json"])
    try:
        original = content | {"model": dict(content["model"])}
        named_tokens = _apply_settings(content, settings, config, paths.get("added_tokens.json"))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        cause = f"not a valid tokenizer, with its tokenizer_config.json: {error!r:.100}"
        raise InputError(f"{directory / 'tokenizer.json'}: {cause}") from None
    if content != original:
        files["tokenizer.json"] = json.dumps(content, separators=(",", ":")).encode()
    loaded_settings = special_tokens_map | saved_settings
    changes: Json = {
        name: named_tokens.get(name)
        for name in _NAMED_TOKENS
        if named_tokens.get(name) != _get_content(loaded_settings.get(name))
    }
    if (
        config.values.get(MULTIMODAL_FIELD) in OVERRIDING_MODEL_TYPES
    ):  # an export has only the text model's type
        changes["tokenizer_class"] = _get_class_name(settings, config)[0]
    if TOOL_TEMPLATE_FILE in paths:
        # The imported directory has no subdirectory, so both go into the settings.
        templates = {
            "default": files.pop("chat_template.jinja", b""),
            "tool_use": read_bytes(paths[TOOL_TEMPLATE_FILE]),
        }
        changes["chat_template"] = [
            {"name": name, "template": source.decode("utf-8-sig", "replace")}
            for name, source in templates.items()
            if source
        ]
    elif "chat_template.jinja" in paths and isinstance(saved_settings.get("chat_template"), list):
        changes["chat_template"] = None  # the file replaces every template of the list
    if changes:
        files["tokenizer_config.json"] = json.dumps(saved_settings | changes, indent=2).encode()
    return files


def list_tokenizer_changes(model_path: Path, files: Mapping[str, bytes]) -> dict[Path, bytes | None]:
    """Return `files` by their paths beside `model_path`, and None for each stale file that would mix with them."""
    stale = [
        name
        for name in TOKENIZER_FILES
        if files and name not in files and model_path.with_name(name).exists()
    ]
    return {model_path.with_name(name): files.get(name) for name in (*files, *stale)}


def _locate_files(directory: Path, base_directory: Path | None) -> dict[str, Path]:
    names = (*TOKENIZER_FILES, TOOL_TEMPLATE_FILE, "added_tokens.json", "vocab.txt")
    paths = {name: directory / name for name in names if (directory / name).exists()}
    if base_directory is None:
        return paths
    inherited = _locate_files(base_directory, None)
    if "tokenizer_config.json" in paths:
        # A saved tokenizer is complete: it inherits no template or special token.
        kept = inherited.keys() & {"tokenizer.json", "generation_config.json"}
        inherited = {name: inherited[name] for name in kept}
    return inherited | paths | {"config.json": base_directory / "config.json"}


def _get_content(token: Any) -> Any:
    """A special token is saved as its text, or as an object with flags."""
    return token.get("content") if isinstance(token, dict) else token


def _get_class_name(settings: Config, config: Config) -> tuple[str, bool]:
    """Return the name of the class that AutoTokenizer selects, and whether the files declare it."""
    declared = settings.get("tokenizer_class", str, config.get("tokenizer_class", str, ""))
    model_type = config.get(MULTIMODAL_FIELD, str, config.values.get("model_type", ""))
    if not declared or model_type in OVERRIDING_MODEL_TYPES:
        return DEFAULT_CLASS_NAMES.get(model_type, "TokenizersBackend"), False
    return declared.removesuffix("Fast"), True


def _select_class(content: Json, settings: Config, config: Config) -> TokenizerClass | None:
    """Return None if tokenizer.json defines the pipeline."""
    name, is_declared = _get_class_name(settings, config)
    if name in _GENERIC_CLASS_NAMES:
        return None
    hint = "to use tokenizer.json unchanged, set tokenizer_class to TokenizersBackend"
    if name not in TOKENIZER_CLASSES:
        raise settings.error("tokenizer_class", f"{name:.100} is not supported; {hint}")
    kind = detect_vocabulary_kind(content)
    if kind == TOKENIZER_CLASSES[name].vocabulary_kind:
        return TOKENIZER_CLASSES[name]
    if is_declared and (name, kind) != ("LlamaTokenizer", "byte-level BPE"):
        raise settings.error(
            "tokenizer_class", f"cannot read the {kind} vocabulary of tokenizer.json; {hint}"
        )
    return None


def _convert_wordpiece_vocabulary(path: Path, settings: Config, config: Config) -> bytes:
    """An older BERT has a vocab.txt instead of a tokenizer.json."""
    if TOKENIZER_CLASSES.get(_get_class_name(settings, config)[0]) is not BERT_CLASS:
        raise settings.error(
            "tokenizer_class", "needs a tokenizer.json; Transformers' save_pretrained writes one"
        )
    special = [
        _get_content(settings.values.get(name)) or token for name, token in BERT_CLASS.default_tokens.items()
    ]
    tokens = [line.decode("utf-8-sig", "replace") for line in read_bytes(path).splitlines()]
    if missing := [token for token in special[:4] if token not in tokens]:
        raise InputError(f"{path}: has no line {missing[0]!r}")
    return wordpiece_json(
        tokens,
        [str(token) for token in special],
        settings.get("do_lower_case", bool, True),
        settings.get("strip_accents", bool, None),
        settings.get("tokenize_chinese_chars", bool, True),
    )


def _apply_settings(
    content: Json, settings: Config, config: Config, added_tokens_path: Path | None
) -> dict[str, str]:
    """Edit `content`, that of tokenizer.json, in place. Return the text of each named special token."""
    tokenizer_class = _select_class(content, settings, config)
    special_tokens = _list_special_tokens(settings, tokenizer_class.default_tokens if tokenizer_class else {})
    named_tokens = {name: _get_content(token) for name, token in special_tokens.items()}
    added_tokens = _list_added_tokens(content, settings, added_tokens_path, set(named_tokens.values()))
    if tokenizer_class is None:
        added_tokens = [*content.get("added_tokens", ()), *added_tokens]
    token_ids = _add_tokens(content, added_tokens, special_tokens)
    if tokenizer_class:
        tokenizer_class.apply(content, settings, named_tokens)
    if tokenizer_class and tokenizer_class.enclosing_tokens:
        start, end = (named_tokens[name] for name in tokenizer_class.enclosing_tokens)
        _set_enclosing_tokens(content, (start, token_ids[start]), (end, token_ids[end]))

    if isinstance(any_family_of(config), Family):
        _check_decoding(content, settings)
    else:
        _check_truncation(content, settings)
        if read_transformer_config(config).get("do_lower_case", bool, False):
            prepend_lowercase(content)
    settings.skip(*_READ_ELSEWHERE.split(), *_CLASS_OPTIONS.split(), *_WITHOUT_EFFECT.split())
    settings.skip("truncation_side", "clean_up_tokenization_spaces")
    if has_tekken_split(content):
        settings.skip("fix_mistral_regex")  # which would set that split
    settings.finish()
    return named_tokens


def _check_decoding(content: Json, settings: Config) -> None:
    """Transformers ignores clean_up_tokenization_spaces for BPE."""
    if settings.get("clean_up_tokenization_spaces", bool, False) and "merges" not in content["model"]:
        raise settings.error("clean_up_tokenization_spaces", "not supported")


def _check_truncation(content: Json, settings: Config) -> None:
    default_side = (content.get("truncation") or {}).get("direction", "right").lower()
    if settings.get("truncation_side", str, default_side) != "right":
        raise settings.error("truncation_side", "truncation on the left is not supported; expected right")


def _list_special_tokens(settings: Config, default_tokens: Mapping[str, str]) -> dict[str, Any]:
    """Return the special tokens by name. One without a name has its index as the key."""
    values = {**default_tokens, **settings.values}
    custom_names = [
        name for name, value in values.items() if name.endswith("_token") and isinstance(value, str)
    ]
    tokens = {name: values.get(name) for name in (*_NAMED_TOKENS, *custom_names)}
    extra = values.get("extra_special_tokens") or values.get("additional_special_tokens") or []
    tokens |= values.get("model_specific_special_tokens") or {}
    tokens |= extra if isinstance(extra, dict) else {str(index): token for index, token in enumerate(extra)}
    settings.skip(
        *tokens, "extra_special_tokens", "additional_special_tokens", "model_specific_special_tokens"
    )
    for name, token in tokens.items():
        if token is not None and not isinstance(_get_content(token), str):
            raise settings.error(name, "expected the text of a token")
    return {name: token for name, token in tokens.items() if _get_content(token)}


def _list_added_tokens(
    content: Json, settings: Config, path: Path | None, special_texts: set[str]
) -> list[Json]:
    """In id order: `added_tokens_decoder` or, in its absence, added_tokens.json at `path` and tokenizer.json."""
    if "added_tokens_decoder" in settings.values:
        by_id = {int(key): token for key, token in settings.get("added_tokens_decoder", dict, {}).items()}
    else:
        saved_ids = read_json(path) if path else {}
        by_id = {id_: {"content": text, "special": text in special_texts} for text, id_ in saved_ids.items()}
        by_id |= {token["id"]: token for token in content.get("added_tokens", ())}
    return [by_id[token_id] for token_id in sorted(by_id)]


def _add_tokens(content: Json, added_tokens: list[Json], special_tokens: Mapping[str, Any]) -> dict[str, int]:
    """Replace the added tokens of `content`, and return their ids. A token outside the vocabulary gets the next id."""
    by_text = {token["content"]: token for token in added_tokens}
    for token in special_tokens.values():
        flags = token if isinstance(token, dict) else {"content": token}
        by_text.setdefault(flags["content"], flags | {"special": True})
    vocabulary = content["model"]["vocab"]
    is_mapping = isinstance(vocabulary, dict)
    pairs = vocabulary.items() if is_mapping else ((row[0], n) for n, row in enumerate(vocabulary))
    token_ids = {text: token_id for text, token_id in pairs if text in by_text}
    new_texts = [text for text in by_text if text not in token_ids]
    token_ids |= {text: token_id for token_id, text in enumerate(new_texts, len(vocabulary))}

    def build_entry(token: Json) -> Json:
        is_special = token.get("special", False)
        defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not is_special}
        flags = {name: token.get(name, default) for name, default in defaults.items()}
        text = token["content"]
        return {"id": token_ids[text], "content": text, **flags, "special": is_special}

    entries = {text: build_entry(token) for text, token in by_text.items()}
    if entries != {token["content"]: token for token in content.get("added_tokens", ())}:
        content["added_tokens"] = sorted(entries.values(), key=lambda entry: entry["id"])
    return token_ids


def _set_enclosing_tokens(content: Json, start: tuple[str, int], end: tuple[str, int]) -> None:
    """`start` and `end` are the text and the id of the tokens around each text."""
    processor = content.get("post_processor") or {}
    if processor.get("type") == "TemplateProcessing":
        actual: list[list[int]] = [
            processor["special_tokens"][chunk["SpecialToken"]["id"]]["ids"] if "SpecialToken" in chunk else []
            for chunk in processor["single"]
        ]
    else:
        actual = [processor.get("cls", [])[1:], [], processor.get("sep", [])[1:]]
    if actual != [[start[1]], [], [end[1]]]:
        content["post_processor"] = {"type": "BertProcessing", "cls": list(start), "sep": list(end)}
