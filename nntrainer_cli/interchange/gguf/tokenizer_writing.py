"""A tokenizer as GGUF's `tokenizer.` metadata. One that llama.cpp would run differently is rejected."""

import re
from collections import Counter
from typing import Any

from nntrainer_cli.data.tokenizer import Tokenizer, read_json
from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.interchange.gguf import vocabulary
from nntrainer_cli.interchange.gguf.stop_tokens import STOP_ROLES, find_stop_tokens
from nntrainer_cli.interchange.gguf.vocabulary import KEY_PREFIX
from nntrainer_cli.interchange.huggingface.tokenizer_classes import REPLACE_SPACES, SPACE
from nntrainer_cli.interchange.ir.node import UnsupportedError, require

_BYTE_TOKENS = {f"<0x{byte:02X}>": byte for byte in range(256)}


def _get_steps(content: dict[str, Any], component_name: str) -> list[dict[str, Any]]:
    """Return the steps of the `normalizer` or the `pre_tokenizer` of a tokenizer.json."""
    if not (component := content.get(component_name)):
        return []
    if component["type"] != "Sequence":
        return [component]
    children = component[f"{component_name.replace('_', '')}s"]
    return [step for child in children for step in _get_steps({component_name: child}, component_name)]


def _canonicalize_step(step: dict[str, Any]) -> dict[str, Any]:
    if step["type"] == "ByteLevel":
        return vocabulary.BYTE_LEVEL | step | {"trim_offsets": False}
    if step["type"] == "Split" and step["behavior"] == "Removed" and step.get("invert"):
        # This keeps only the matches, and those of the known patterns cover any text.
        return step | {"behavior": "Isolated", "invert": False}
    return step


def _describe_byte_level(content: dict[str, Any], merges: list[list[str]]) -> dict[str, Any]:
    steps = list(map(_canonicalize_step, _get_steps(content, "pre_tokenizer")))
    candidates = {name: each for name, each in vocabulary.PRE_TOKENIZERS.items() if each.steps == steps}
    require(candidates, f"a pre_tokenizer that is none of {', '.join(vocabulary.PRE_TOKENIZERS)}")
    normalizers = _get_steps(content, "normalizer")
    require(all(step["type"] == "NFC" for step in normalizers), "a normalizer other than NFC")
    ignores_merges = bool(content["model"].get("ignore_merges"))
    name = next((name for name, each in candidates.items() if each.ignores_merges == ignores_merges), None)
    require(name, f"ignore_merges = {ignores_merges} with the pre-tokenizer {next(iter(candidates))}")
    return {
        "model": "gpt2",
        "pre": name,
        "merges": list(map(" ".join, merges)),
        "normalizer.nfc": bool(normalizers),
    }


def _find_prepend_scheme(content: dict[str, Any], merges: list[list[str]]) -> str:
    """Return where a SentencePiece tokenizer prepends a space: always, first or never."""
    scheme, replaces_spaces = "never", False
    for step in _get_steps(content, "normalizer") + _get_steps(content, "pre_tokenizer"):
        if step == vocabulary.PREPEND_SPACE:
            scheme = "always"
        elif step == REPLACE_SPACES:
            replaces_spaces = True
        elif step["type"] == "Metaspace" and step["replacement"] == SPACE:
            if step.get("split", True) and any(right.startswith(SPACE) for _, right in merges):
                raise UnsupportedError("a Metaspace that splits, with tokens that span the splits")
            replaces_spaces = True
            if scheme == "never" and step.get("add_prefix_space", True):
                scheme = step.get("prepend_scheme", "always")
        # Gemma splits at spaces after it has replaced them all.
        elif not (
            replaces_spaces
            and step["type"] == "Split"
            and step["pattern"] == {"String": " "}
            and not step.get("invert")
        ):
            raise UnsupportedError(f"the step {step['type']} in a tokenizer with byte_fallback")
    require(replaces_spaces, f"a tokenizer with byte_fallback that does not replace spaces by {SPACE}")
    return scheme


def _describe_sentencepiece(
    content: dict[str, Any], merges: list[list[str]], tokens: list[str]
) -> dict[str, Any]:
    """llama.cpp first joins the pair that makes the token of the highest score, so scores follow the merge ranks."""
    require(not content["model"].get("ignore_merges"), "ignore_merges in a tokenizer with byte_fallback")
    token_set = set(tokens)
    for token, byte in _BYTE_TOKENS.items():
        if token not in token_set and not (byte < 128 and chr(byte) in token_set):
            raise UnsupportedError(f"byte_fallback without the token {token}")
    scheme = _find_prepend_scheme(content, merges)
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    values = {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": scheme != "never"}
    if scheme == "first":
        values["metaspace.prepend_scheme"] = scheme
        warn(
            f"the tokenizer needs {KEY_PREFIX}metaspace.prepend_scheme; "
            "a llama.cpp that predates that key inserts a space after each special token"
        )
    return values


def _list_tokens(content: dict[str, Any], vocabulary_size: int) -> tuple[list[str], list[int]]:
    """Return the text and the type of each token."""
    has_byte_fallback = content["model"].get("byte_fallback")
    tokens = [f"[PAD{token_id}]" for token_id in range(vocabulary_size)]
    token_types = [vocabulary.UNUSED] * vocabulary_size
    for token, token_id in content["model"]["vocab"].items():
        if token_id < vocabulary_size:
            tokens[token_id] = token
            token_types[token_id] = (
                vocabulary.BYTE if has_byte_fallback and token in _BYTE_TOKENS else vocabulary.NORMAL
            )
    prepends_space = vocabulary.PREPEND_SPACE in _get_steps(content, "normalizer")
    for added in content.get("added_tokens", ()):
        token, token_id = added["content"], added["id"]
        if token_id >= vocabulary_size or token_types[token_id] == vocabulary.BYTE:
            continue
        for flag in ("lstrip", "single_word", *(["normalized"] if prepends_space else [])):
            require(not added.get(flag), f"'{flag}' of the added token {token!r:.100}")
        token_types[token_id] = vocabulary.CONTROL if added["special"] else vocabulary.USER_DEFINED
        # llama.cpp matches and prints a user-defined token verbatim.
        tokens[token_id] = token.replace(SPACE, " ") if has_byte_fallback and not added["special"] else token
    for token, count in Counter(tokens).most_common(1):
        require(count == 1, f"{count} tokens with the text {token!r:.100}")
    return tokens, token_types


def _needs_phi3_stripping(content: dict[str, Any]) -> bool:
    """Whether added tokens strip the whitespace after them. llama.cpp has only Phi-3's rule for that."""
    flags = {token["content"]: bool(token.get("rstrip")) for token in content.get("added_tokens", ())}
    exempt = vocabulary.PHI3_UNSTRIPPED_TOKENS
    stripping = [token for token, strips in flags.items() if strips]
    mismatches = [token for token, strips in flags.items() if strips == (token in exempt)]
    if len(stripping) <= len(mismatches):
        for token in stripping:
            raise UnsupportedError(f"'rstrip' of the added token {token!r:.100}")
    elif mismatches:
        warn(f"llama.cpp will treat the whitespace after {', '.join(mismatches):.200} differently ('rstrip')")
    return bool(stripping)


def _describe_special_tokens(
    tokenizer: Tokenizer, tokens: list[str], unknown_id: int | None
) -> dict[str, Any]:
    prefix_ids, suffix_ids = tokenizer.special_affixes
    if len(prefix_ids) > 1 or len(suffix_ids) > 1:
        raise UnsupportedError("a post_processor that adds several tokens at one end of a text")
    require(set(suffix_ids) <= set(tokenizer.stop_tokens), "an appended token that is no stop token")
    require(tokenizer.stop_tokens, "a model without eos_token")
    eos_id = (*suffix_ids, *tokenizer.stop_tokens)[0]
    # Tokens that llama.cpp knows by their text come last, as they need no role.
    known_ids = find_stop_tokens(tokens, {})
    other_ids = sorted((id_ for id_ in tokenizer.stop_tokens if id_ != eos_id), key=known_ids.__contains__)
    role_ids = dict(zip(STOP_ROLES, [eos_id, *other_ids], strict=False))
    for token_id in set(tokenizer.stop_tokens).difference(find_stop_tokens(tokens, role_ids)):
        raise UnsupportedError(f"the stop token {tokens[token_id]!r:.100} beside the other stop tokens")
    bos_ids = *prefix_ids, tokenizer.number_of("bos_token"), tokenizer.generation.get("bos_token_id")
    for role, candidates in (
        ("bos", bos_ids),
        ("unknown", [unknown_id]),
        ("padding", [tokenizer.number_of("pad_token")]),
    ):
        if valid_ids := [id_ for id_ in candidates if type(id_) is int and 0 <= id_ < len(tokens)]:
            role_ids[role] = valid_ids[0]
    flags = {"add_bos_token": bool(prefix_ids), "add_eos_token": bool(suffix_ids)}
    return flags | {f"{role}_token_id": token_id for role, token_id in role_ids.items()}


def _describe_tokenizer(
    tokenizer: Tokenizer, content: dict[str, Any], vocabulary_size: int
) -> dict[str, Any]:
    model = content["model"]
    require(model.get("type", "BPE") == "BPE" and "merges" in model, "a tokenizer other than BPE")
    for key in filter(model.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix")):
        raise UnsupportedError(f"a BPE model with {key}")
    tokens, token_types = _list_tokens(content, vocabulary_size)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    values = {"tokens": tokens, "token_type": token_types}
    values |= _describe_special_tokens(tokenizer, tokens, model["vocab"].get(model.get("unk_token")))
    if model.get("byte_fallback"):
        return values | _describe_sentencepiece(content, merges, tokens)
    return values | _describe_byte_level(content, merges)


def encode_tokenizer(tokenizer: Tokenizer, vocabulary_size: int, model_name: str) -> dict[str, Any]:
    """Return the metadata of `tokenizer`, for a model of `vocabulary_size` tokens.

    That includes `general.name`, on which llama.cpp's tokenization depends. It is `model_name` where possible.
    """
    tokenizer.encode("", starts=False)  # validates tokenizer.json
    path = tokenizer.directory / "tokenizer.json"
    try:
        content = read_json(path)
        values = _describe_tokenizer(tokenizer, content, vocabulary_size)
        strips = _needs_phi3_stripping(content)
    except UnsupportedError as error:
        raise InputError(f"{path}: GGUF cannot hold {error}") from None
    if strips != vocabulary.is_phi3_name(model_name):
        model_name = f"{model_name} (Phi-3)" if strips else re.sub("(?i)(phi)-?3", r"\1 3", model_name)
    metadata = {"general.name": model_name} | {KEY_PREFIX + key: value for key, value in values.items()}
    if tokenizer.template:
        metadata["tokenizer.chat_template"] = tokenizer.template
    if tokenizer.tool_template:
        metadata["tokenizer.chat_template.tool_use"] = tokenizer.tool_template
        metadata["tokenizer.chat_templates"] = ["tool_use"]
    return metadata
