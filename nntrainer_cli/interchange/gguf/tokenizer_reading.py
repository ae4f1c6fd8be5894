"""GGUF's `tokenizer.` metadata as the files of Transformers. Each key is applied, has no effect, or is rejected."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from nntrainer_cli.interchange.gguf import vocabulary
from nntrainer_cli.interchange.gguf.stop_tokens import INFILL_ROLES, STOP_ROLES, find_stop_tokens
from nntrainer_cli.interchange.gguf.vocabulary import KEY_PREFIX
from nntrainer_cli.interchange.huggingface import tokenizer_classes
from nntrainer_cli.interchange.huggingface.family import Config

#: The IDs that llama.cpp assumes where the metadata has none, by `tokenizer.ggml.model`.
_DEFAULT_ROLE_IDS = {"gpt2": {"bos": 11, "eos": 11}, "llama": {"bos": 1, "eos": 2}, "gemma4": {}}
#: Keys that llama.cpp uses only for other kinds of tokenizer or for other tasks. `decode_sampling` reads the last.
_UNUSED_KEYS = """
    pre scores merges add_space_prefix normalizer.nfc token_type_count add_sep_token remove_extra_whitespaces
    precompiled_charsmap clean_spaces normalizer.lowercase normalizer.strip_accents dna_auto_tags suppress_tokens
"""
_SCHEME_KEY = f"{KEY_PREFIX}metaspace.prepend_scheme"


def _get_list(
    metadata: Config, name: str, item_types: tuple[type, ...], length: int | None = None
) -> list[Any]:
    items: list[Any] = metadata.get(KEY_PREFIX + name, list)
    if length not in (None, len(items)) or not all(type(item) in item_types for item in items):
        raise metadata.error(
            KEY_PREFIX + name, f"expected {length or 'some'} values of type {item_types[0].__name__}"
        )
    return items


def _derive_merges(
    tokens: list[str], scores: list[float], token_ids: dict[str, int]
) -> Iterator[tuple[str, str]]:
    """Yield each pair of tokens that makes another token, in descending order of that token's score."""
    for token_id in sorted(token_ids.values(), key=lambda token_id: -scores[token_id]):
        token = tokens[token_id]
        pairs = ((token[:length], token[length:]) for length in range(1, min(len(token), 256)))
        yield from ((left, right) for left, right in pairs if left in token_ids and right in token_ids)


def _build_sentencepiece(metadata: Config, tokens: list[str], token_ids: dict[str, int]) -> dict[str, Any]:
    """A `llama` tokenizer has a score for each token, and a `gemma4` one its merges."""
    has_scores = metadata.values[f"{KEY_PREFIX}model"] == "llama"
    merges: list[Any]
    if has_scores:
        merges = list(
            _derive_merges(tokens, _get_list(metadata, "scores", (float, int), len(tokens)), token_ids)
        )
    else:
        merges = _get_list(metadata, "merges", (str,))
    normalizers: list[dict[str, Any]] = [tokenizer_classes.REPLACE_SPACES]
    pre_tokenizer = None
    decoders = list(tokenizer_classes.SENTENCEPIECE_DECODERS)
    if metadata.get(f"{KEY_PREFIX}add_space_prefix", bool, has_scores):
        decoders.append(tokenizer_classes.STRIP_FIRST_SPACE)
        if metadata.values.get(_SCHEME_KEY) == "first":
            normalizers = []
            pre_tokenizer = tokenizer_classes.build_metaspace("first", split=False)
        else:
            normalizers.insert(0, vocabulary.PREPEND_SPACE)
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": pre_tokenizer,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": token_ids, "merges": merges},
    }


def _get_pre_tokenizer(metadata: Config) -> vocabulary.PreTokenizer:
    return vocabulary.PRE_TOKENIZERS[metadata.get_choice(f"{KEY_PREFIX}pre", vocabulary.PRE_TOKENIZERS)]


def _build_byte_level(metadata: Config, token_ids: dict[str, int]) -> dict[str, Any]:
    pre_tokenizer = _get_pre_tokenizer(metadata)
    merges = _get_list(metadata, "merges", (str,))
    is_nfc = metadata.get(f"{KEY_PREFIX}normalizer.nfc", bool, pre_tokenizer.is_nfc)
    return {
        "normalizer": {"type": "NFC"} if is_nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizer.steps},
        "decoder": vocabulary.BYTE_LEVEL,
        "model": {
            "type": "BPE",
            "ignore_merges": pre_tokenizer.ignores_merges,
            "vocab": token_ids,
            "merges": merges,
        },
    }


def _build_added_tokens(tokens: list[str], token_types: list[int], model_name: str) -> list[dict[str, Any]]:
    flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    return [
        {
            "id": token_id,
            "content": token,
            "special": token_type != vocabulary.USER_DEFINED,
            "rstrip": vocabulary.is_phi3_name(model_name) and token not in vocabulary.PHI3_UNSTRIPPED_TOKENS,
            **flags,
        }
        for token_id, (token, token_type) in enumerate(zip(tokens, token_types, strict=True))
        if token_type in (vocabulary.UNKNOWN, vocabulary.CONTROL, vocabulary.USER_DEFINED)
    ]


def _build_post_processor(
    metadata: Config, tokens: list[str], role_ids: dict[str, int]
) -> dict[str, Any] | None:
    """Return the step that adds BOS and EOS to a text, or None if neither is added."""
    adds_bos = metadata.values[f"{KEY_PREFIX}model"] != "gpt2" or _get_pre_tokenizer(metadata).adds_bos
    special_tokens, affixes = {}, {}
    for role, default in (("bos", adds_bos), ("eos", False)):
        if metadata.get(f"{KEY_PREFIX}add_{role}_token", bool, default) and role in role_ids:
            token = tokens[role_ids[role]]
            special_tokens[token] = {"id": token, "ids": [role_ids[role]], "tokens": [token]}
            affixes[role] = [{"SpecialToken": {"id": token, "type_id": 0}}]
    single = [*affixes.get("bos", ()), {"Sequence": {"id": "A", "type_id": 0}}, *affixes.get("eos", ())]
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    processor = {"type": "TemplateProcessing", "single": single, "pair": pair}
    return processor | {"special_tokens": special_tokens} if affixes else None


def _read_role_ids(metadata: Config, model_type: str, token_count: int) -> dict[str, int]:
    """Return the ID of each special token by its role. As in llama.cpp, an ID out of range is ignored."""
    roles = "bos", "unknown", "padding", *STOP_ROLES, *INFILL_ROLES
    provided = [(role, metadata.values.get(f"{KEY_PREFIX}{role}_token_id")) for role in roles]
    pairs = *_DEFAULT_ROLE_IDS[model_type].items(), *provided
    return {
        role: token_id for role, token_id in pairs if type(token_id) is int and 0 <= token_id < token_count
    }


def _read_templates(metadata: Config) -> str | list[dict[str, str]] | None:
    template: str | None = metadata.get("tokenizer.chat_template", str, None)
    if not (tool_template := metadata.get("tokenizer.chat_template.tool_use", str, None)):
        return template
    templates = {"default": template, "tool_use": tool_template}
    return [{"name": name, "template": source} for name, source in templates.items() if source]


def decode_tokenizer(values: Mapping[str, Any], origin: str, sampling: Mapping[str, Any]) -> dict[str, bytes]:
    """Return the contents of a tokenizer's files, by name. `sampling` goes into generation_config.json."""
    metadata = Config({key: value for key, value in values.items() if key.startswith("tokenizer.")}, origin)
    model_type = metadata.get_choice(f"{KEY_PREFIX}model", _DEFAULT_ROLE_IDS)
    schemes = ("never", "always", "first") if model_type == "llama" else ("never", "always")
    metadata.get_choice(_SCHEME_KEY, schemes, "never")
    tokens = [
        token or f"[EMPTY_{index}]" for index, token in enumerate(_get_list(metadata, "tokens", (str,)))
    ]
    if len(set(tokens)) < len(tokens):
        raise metadata.error(f"{KEY_PREFIX}tokens", "expected each token only once")
    token_types = [vocabulary.NORMAL] * len(tokens)
    if f"{KEY_PREFIX}token_type" in values:
        token_types = list(_get_list(metadata, "token_type", (int,), len(tokens)))
    role_ids = _read_role_ids(metadata, model_type, len(tokens))
    # llama.cpp overrides the type of those that it knows by text.
    for token_id in find_stop_tokens(tokens, {}):
        token_types[token_id] = vocabulary.CONTROL
    token_ids = {
        token: index for index, token in enumerate(tokens) if token_types[index] != vocabulary.UNUSED
    }
    if model_type == "gpt2":
        content = _build_byte_level(metadata, token_ids)
    else:
        content = _build_sentencepiece(metadata, tokens, token_ids)
    content["added_tokens"] = _build_added_tokens(tokens, token_types, str(values.get("general.name", "")))
    content["post_processor"] = _build_post_processor(metadata, tokens, role_ids)
    settings: dict[str, Any] = {
        "chat_template": _read_templates(metadata),
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    for role, name in (("bos", "bos"), ("eos", "eos"), ("unknown", "unk"), ("padding", "pad")):
        is_provided = f"{KEY_PREFIX}{role}_token_id" in values
        if role in role_ids and (is_provided or token_types[role_ids[role]] == vocabulary.CONTROL):
            settings[f"{name}_token"] = tokens[role_ids[role]]
    metadata.skip(*(KEY_PREFIX + name for name in _UNUSED_KEYS.split()))
    metadata.skip(*(key for key in values if key.endswith("_token_id") or not key.startswith(KEY_PREFIX)))
    metadata.finish()
    files = {
        "tokenizer.json": {"version": "1.0", **content},
        "tokenizer_config.json": settings,
        "generation_config.json": {"eos_token_id": find_stop_tokens(tokens, role_ids), **sampling},
    }
    return {name: json.dumps(value, separators=(",", ":")).encode() for name, value in files.items()}
