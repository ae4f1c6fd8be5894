"""Transformers' tokenizer classes, each as the edit that it makes to a tokenizer.json.

Such a class reads only the vocabulary from that file, and builds the pipeline from tokenizer_config.json.
A component that already behaves as the class's is left unchanged, so that the file keeps its checksum.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from nntrainer_cli.data.wordpiece import SPECIAL_TOKENS
from nntrainer_cli.interchange.huggingface.family import Config

type Json = dict[str, Any]

_SEQUENCE_KEYS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "decoder": "decoders"}
#: SentencePiece's symbol for a space.
SPACE = "▁"
REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
STRIP_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER_CASE, _LOWER_CASE = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SENTENCEPIECE_DECODERS: list[Json] = [
    {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]


class TokenizerClass(NamedTuple):
    #: The kind of vocabulary that it reads, as `detect_vocabulary_kind` names it.
    vocabulary_kind: str
    #: Edits the content of tokenizer.json in place, from tokenizer_config.json and the named special tokens.
    apply: Callable[[Json, Config, Mapping[str, str]], None]
    default_tokens: Mapping[str, str]
    #: The names of the special tokens that it puts before and after a text, if it overrides the post-processor.
    enclosing_tokens: tuple[str, str] | None = None


def _list_steps(content: Json, component: str) -> list[Json]:
    value = content.get(component)
    if not value:
        return []
    return list(value[_SEQUENCE_KEYS[component]]) if value["type"] == "Sequence" else [value]


def _canonicalize_step(step: Json) -> Json:
    """Fill in the defaults that older files omit, and drop the keys that do not affect token ids."""
    if step["type"] == "ByteLevel":
        return {"use_regex": True} | step | {"trim_offsets": True}
    if step["type"] == "Metaspace":
        scheme = step.get("prepend_scheme", "always" if step.get("add_prefix_space", True) else "never")
        return build_metaspace(scheme, step.get("split", True)) | {"replacement": step["replacement"]}
    return step


def _set_steps(content: Json, component: str, steps: list[Json]) -> None:
    actual = _list_steps(content, component)
    if list(map(_canonicalize_step, actual)) == list(map(_canonicalize_step, steps)):
        return
    if len(steps) > 1:
        content[component] = {"type": "Sequence", _SEQUENCE_KEYS[component]: steps}
    else:
        content[component] = steps[0] if steps else None


def _set_model_options(content: Json, **options: Any) -> None:
    """An absent option equals null, false and the empty string."""
    model = content["model"]
    model |= {key: value for key, value in options.items() if (model.get(key) or None) != (value or None)}


def _set_bpe_options(content: Json, byte_fallback: bool, unk_token: str | None = None) -> None:
    _set_model_options(content, dropout=None, continuing_subword_prefix=None, end_of_word_suffix=None)
    _set_model_options(content, ignore_merges=False, byte_fallback=byte_fallback, fuse_unk=byte_fallback)
    if unk_token:
        _set_model_options(content, unk_token=unk_token)


def _build_byte_level(settings: Config, use_regex: bool) -> Json:
    step = {"type": "ByteLevel", "add_prefix_space": settings.get("add_prefix_space", bool, False)}
    return step | {"trim_offsets": True, "use_regex": use_regex}


def build_metaspace(prepend_scheme: str, split: bool) -> Json:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": prepend_scheme, "split": split}


def _build_split(*alternatives: str) -> Json:
    pattern = {"Regex": "|".join((*alternatives, _WHITESPACE))}
    return {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}


def build_word_split(digit_quantifier: str = "", joins_marks: bool = False) -> Json:
    """Return the split of Llama 3 and Qwen. With `joins_marks`, combining marks count as letters."""
    letters = r"\p{L}\p{M}" if joins_marks else r"\p{L}"
    word = f"{_WORD_PREFIX}[{letters}]+" if joins_marks else f"{_WORD_PREFIX}{letters}+"
    return _build_split(
        _CONTRACTION, word, rf"\p{{N}}{digit_quantifier}", rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    )


def build_case_split(digit_quantifier: str = "", joins_contractions: bool = False) -> Json:
    """Return the split of Tekken and GPT-4o, in which a word also ends where lower case turns to upper case."""
    suffix = f"{_CONTRACTION}?" if joins_contractions else ""
    words = (
        f"{_WORD_PREFIX}{_UPPER_CASE}{upper}{_LOWER_CASE}{lower}{suffix}" for upper, lower in ("*+", "+*")
    )
    return _build_split(*words, rf"\p{{N}}{digit_quantifier}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*")


def has_tekken_split(content: Json) -> bool:
    return build_case_split() in _list_steps(content, "pre_tokenizer")


def _apply_bert(content: Json, settings: Config, tokens: Mapping[str, str]) -> None:
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": settings.get("tokenize_chinese_chars", bool, True),
        "strip_accents": settings.get("strip_accents", bool, None),
        "lowercase": settings.get("do_lower_case", bool, True),
    }
    _set_steps(content, "normalizer", [normalizer])
    _set_steps(content, "pre_tokenizer", [{"type": "BertPreTokenizer"}])
    _set_model_options(
        content, unk_token=tokens["unk_token"], continuing_subword_prefix="##", max_input_chars_per_word=100
    )


def _apply_gpt2(content: Json, settings: Config, tokens: Mapping[str, str]) -> None:
    """Unlike Transformers, keeps a Digits step: SmolLM2 was trained with it, and llama.cpp applies it."""
    digits = [step for step in _list_steps(content, "pre_tokenizer") if step["type"] == "Digits"]
    _set_steps(content, "normalizer", [])
    _set_steps(content, "pre_tokenizer", [*digits, _build_byte_level(settings, use_regex=True)])
    _set_bpe_options(content, byte_fallback=False)


def _apply_qwen(
    content: Json, settings: Config, tokens: Mapping[str, str], joins_marks: bool = False
) -> None:
    _set_steps(content, "normalizer", [{"type": "NFC"}])
    _set_steps(
        content,
        "pre_tokenizer",
        [build_word_split(joins_marks=joins_marks), _build_byte_level(settings, use_regex=False)],
    )
    _set_bpe_options(content, byte_fallback=False)


def _apply_llama(content: Json, settings: Config, tokens: Mapping[str, str]) -> None:
    scheme = "always" if settings.get("legacy", bool, False) else "first"
    decoders = [*SENTENCEPIECE_DECODERS, STRIP_FIRST_SPACE]
    if not settings.get("add_prefix_space", bool, True):
        scheme = "never"
        decoders = SENTENCEPIECE_DECODERS
    _set_steps(content, "normalizer", [])
    _set_steps(content, "pre_tokenizer", [build_metaspace(scheme, split=False)])
    _set_steps(content, "decoder", decoders)
    _set_bpe_options(content, byte_fallback=True)


def _apply_gemma(content: Json, settings: Config, tokens: Mapping[str, str]) -> None:
    split = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
    _set_steps(content, "normalizer", [REPLACE_SPACES])
    if _list_steps(content, "pre_tokenizer"):  # the normalizer leaves no space, so the split has no effect
        _set_steps(content, "pre_tokenizer", [split])
    _set_steps(content, "decoder", SENTENCEPIECE_DECODERS)
    _set_bpe_options(content, byte_fallback=True, unk_token=tokens.get("unk_token"))


def _apply_xlm_roberta(content: Json, settings: Config, tokens: Mapping[str, str]) -> None:
    precompiled = [step for step in _list_steps(content, "normalizer") if step["type"] == "Precompiled"]
    scheme = "always" if settings.get("add_prefix_space", bool, True) else "never"
    _set_steps(content, "normalizer", precompiled[:1])
    _set_steps(content, "pre_tokenizer", [{"type": "WhitespaceSplit"}, build_metaspace(scheme, split=True)])
    _set_model_options(content, unk_id=3, byte_fallback=False)


def prepend_lowercase(content: Json) -> None:
    """Lowercase the text first, unless the normalizer already lowercases it."""
    steps = _list_steps(content, "normalizer")
    if not any(step["type"] == "Lowercase" or step.get("lowercase") for step in steps):
        _set_steps(content, "normalizer", [{"type": "Lowercase"}, *steps])


def detect_vocabulary_kind(content: Json) -> str:
    """Older files omit the model's type."""
    model = content["model"]
    if "merges" in model:
        is_byte_level = any(step["type"] == "ByteLevel" for step in _list_steps(content, "pre_tokenizer"))
        return "byte-level BPE" if is_byte_level else "BPE"
    return str(model.get("type", "Unigram" if isinstance(model["vocab"], list) else "WordPiece"))


def _name_tokens(**tokens: str) -> dict[str, str]:
    return {f"{name}_token": token for name, token in tokens.items()}


_END = "<|endoftext|>"
_BERT_TOKENS = _name_tokens(**dict(zip(("pad", "unk", "cls", "sep", "mask"), SPECIAL_TOKENS, strict=True)))
_LLAMA_TOKENS = _name_tokens(bos="<s>", eos="</s>", unk="<unk>")
_ROBERTA_TOKENS = _LLAMA_TOKENS | _name_tokens(sep="</s>", cls="<s>", pad="<pad>", mask="<mask>")
_QWEN_TOKENS = _name_tokens(eos=_END, unk=_END, pad=_END)
_GEMMA_TOKENS = _name_tokens(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
BERT_CLASS = TokenizerClass("WordPiece", _apply_bert, _BERT_TOKENS, ("cls_token", "sep_token"))
TOKENIZER_CLASSES = {
    "BertTokenizer": BERT_CLASS,
    "DistilBertTokenizer": BERT_CLASS,
    "RobertaTokenizer": TokenizerClass(
        "byte-level BPE", _apply_gpt2, _ROBERTA_TOKENS, ("cls_token", "sep_token")
    ),
    "XLMRobertaTokenizer": TokenizerClass(
        "Unigram", _apply_xlm_roberta, _ROBERTA_TOKENS, ("bos_token", "eos_token")
    ),
    "GPT2Tokenizer": TokenizerClass(
        "byte-level BPE", _apply_gpt2, _name_tokens(bos=_END, eos=_END, unk=_END)
    ),
    "Qwen2Tokenizer": TokenizerClass("byte-level BPE", _apply_qwen, _QWEN_TOKENS),
    "Qwen3_5Tokenizer": TokenizerClass(
        "byte-level BPE", partial(_apply_qwen, joins_marks=True), _QWEN_TOKENS
    ),
    "LlamaTokenizer": TokenizerClass("BPE", _apply_llama, _LLAMA_TOKENS),
    "GemmaTokenizer": TokenizerClass("BPE", _apply_gemma, _GEMMA_TOKENS),
}
#: The class of a model whose files declare none, by `model_type`. Llama's default uses tokenizer.json unchanged.
DEFAULT_CLASS_NAMES = {
    "bert": "BertTokenizer",
    "distilbert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "gpt2": "GPT2Tokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
}
#: For these, AutoTokenizer ignores the class that the files declare, and uses the default.
OVERRIDING_MODEL_TYPES = (
    *("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"),
    *("granite", "granitemoe", "olmo2", "olmo3", "phi3"),
    *("mistral", "mistral3", "ministral", "ministral3"),
)
