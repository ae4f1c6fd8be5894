"""GGUF's token types, and the parts of tokenizer.json that llama.cpp's tokenizers correspond to."""

from typing import Any, NamedTuple

from nntrainer_cli.interchange.huggingface.tokenizer_classes import SPACE, build_case_split, build_word_split

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
KEY_PREFIX = "tokenizer.ggml."
PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
_BYTES_ONLY = BYTE_LEVEL | {"use_regex": False}


class PreTokenizer(NamedTuple):
    """What llama.cpp does for a name in `tokenizer.ggml.pre`."""

    steps: list[dict[str, Any]]
    #: Whether a word that is a token skips the merges.
    ignores_merges: bool = False
    #: The defaults for a file that does not say: whether BOS is added, and whether the original applies NFC.
    adds_bos: bool = False
    is_nfc: bool = False


_GPT4_STEPS = [build_word_split("{1,3}"), _BYTES_ONLY]
_PRE_TOKENIZER_GROUPS = {
    "gpt-2": PreTokenizer([BYTE_LEVEL]),
    "smollm refact starcoder": PreTokenizer([{"type": "Digits", "individual_digits": True}, BYTE_LEVEL]),
    "llama-bpe llama3 llama-v3 lfm2": PreTokenizer(_GPT4_STEPS, ignores_merges=True, adds_bos=True),
    "dbrx smaug-bpe": PreTokenizer(_GPT4_STEPS),
    "qwen2 deepseek-r1-qwen": PreTokenizer([build_word_split(), _BYTES_ONLY], is_nfc=True),
    "qwen35": PreTokenizer([build_word_split(joins_marks=True), _BYTES_ONLY], is_nfc=True),
    "tekken pixtral": PreTokenizer([build_case_split(), _BYTES_ONLY], ignores_merges=True, adds_bos=True),
    "gpt-4o": PreTokenizer([build_case_split("{1,3}", joins_contractions=True), _BYTES_ONLY]),
}
#: The byte-level pre-tokenizers. The names of a group tokenize alike, and an export writes the first.
PRE_TOKENIZERS = {name: each for names, each in _PRE_TOKENIZER_GROUPS.items() for name in names.split()}
#: In a model that `is_phi3_name`, all added tokens but these strip the whitespace after them.
PHI3_UNSTRIPPED_TOKENS = ("<unk>", "<s>", "<|endoftext|>")


def is_phi3_name(model_name: str) -> bool:
    """Whether llama.cpp strips whitespace after special tokens for this `general.name`."""
    return "phi3" in model_name.lower() or "phi-3" in model_name.lower()
