"""tokenizer_config.json and its companion files, against Transformers' AutoTokenizer."""

import json

import pytest

from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.data.wordpiece import SPECIAL_TOKENS, wordpiece_json
from nntrainer_cli.errors import InputError
from nntrainer_cli.interchange.huggingface.directory import read_config
from nntrainer_cli.interchange.huggingface.tokenizer_config import read_tokenizer_files
from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import checkpoint
from tests.oracles import call_peer, download_or_skip
from tests.support import nntrainer

TEXTS = [
    "The Café the one",
    " the  one\n\non 中文 12",
    "<|end|>the <new> one<s>on [MASK] <mask>",
    "cafe\u0301 the",
]
NEW_TOKEN = {"content": "<new>", "lstrip": True, "rstrip": False, "normalized": False, "special": False}


def build_wordpiece(**options):
    return json.loads(
        wordpiece_json([*SPECIAL_TOKENS, "the", "The", "one", "cafe", "Café", "café", "中"], **options)
    )


def build_sentencepiece():
    """As older releases of Transformers saved Llama's: the normalizer prepends the space."""
    merges = ["h e", "t he", "▁ the", "o n", "▁ on"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ehnot"]
    tokens += [merge.replace(" ", "") for merge in merges]
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": merges},
    }


def build_unigram():
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁", "▁the", "the", "▁one", "on", "e"]
    model = {"type": "Unigram", "unk_id": 3, "vocab": [[token, -1.0] for token in tokens]}
    return {"version": "1.0", "added_tokens": [], "model": model}


def write_source(directory, model_type, content, settings, other_files=None):
    """With `content` None, tokenizer.json is the tiny models' byte-level BPE."""
    directory.mkdir()
    tiny.write_tokenizer(directory)
    files = {
        "config.json": {"model_type": model_type},
        "tokenizer_config.json": settings,
        **(other_files or {}),
    }
    for name, value in (files | ({"tokenizer.json": content} if content else {})).items():
        (directory / name).write_text(json.dumps(value))
    return directory


def import_tokenizer(source, target):
    target.mkdir()
    for name, content in read_tokenizer_files(source, read_config(source)).items():
        (target / name).write_bytes(content)
    return Tokenizer(target, 1 << 20)


LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
CASES = {
    "cased": ("bert", build_wordpiece(), {"do_lower_case": False}),
    "lowercase by default": ("bert", build_wordpiece(lowercase=False), {}),
    "accents": ("distilbert", build_wordpiece(), {"strip_accents": False, "tokenize_chinese_chars": False}),
    "other cls token": ("bert", build_wordpiece(), {"cls_token": "[MASK]"}),
    "generic class": (
        "bert",
        build_wordpiece(),
        {"tokenizer_class": "TokenizersBackend", "do_lower_case": False},
    ),
    "legacy": ("llama", build_sentencepiece(), LLAMA | {"legacy": True}),
    "not legacy": ("llama", build_sentencepiece(), LLAMA | {"add_bos_token": True}),
    "no prefix space": ("llama", build_sentencepiece(), LLAMA | {"add_prefix_space": False}),
    "byte-level llama": ("llama", None, LLAMA),
    "undeclared llama": ("llama", None, {"eos_token": "<new>"}),
    "gemma": ("gemma3_text", build_sentencepiece(), {}),
    "xlm-roberta": ("xlm-roberta", build_unigram(), {}),
    "roberta": ("roberta", None, {"add_prefix_space": True}),
    "gpt2": ("gpt2", None, {"add_prefix_space": True, "add_eos_token": True}),
    "qwen2": ("qwen2", None, LLAMA | {"additional_special_tokens": ["<new>"]}),
    "qwen3": ("qwen3", None, {"extra_special_tokens": {"image_token": "<new>"}}),
    "added_tokens_decoder": ("gpt2", None, {"added_tokens_decoder": {"4248": NEW_TOKEN}}),
    "generic added_tokens_decoder": ("llama", None, {"added_tokens_decoder": {"4248": NEW_TOKEN}}),
    "added_tokens.json": ("gpt2", None, {}, {"added_tokens.json": {"<new>": 4248}}),
    "special_tokens_map.json": (
        "llama",
        None,
        {"eos_token": "<|end|>"},
        {"special_tokens_map.json": {"eos_token": NEW_TOKEN, "additional_special_tokens": ["<s>"]}},
    ),
}


def assert_agrees_with_transformers(source, target, texts):
    tokenizer = import_tokenizer(source, target)
    token_ids, decodings, eos_token = call_peer("configs:tokenize", source, texts)
    assert [tokenizer.encode(text, True) for text in texts] == token_ids
    assert tokenizer.named("eos_token") == eos_token
    if read_config(source).values["model_type"] in ("llama", "gemma3_text", "gpt2"):
        assert [tokenizer.decode(ids, special=True) for ids in token_ids] == decodings


@pytest.mark.peers
@pytest.mark.parametrize("case", CASES)
def test_token_ids_match_transformers(case, tmp_path):
    source = write_source(tmp_path / "source", *CASES[case])
    assert_agrees_with_transformers(source, tmp_path / "imported", TEXTS)


@pytest.mark.peers
@pytest.mark.parametrize(
    "repository",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        "sentence-transformers/all-MiniLM-L6-v2",
        "google-bert/bert-base-uncased",
        "intfloat/e5-small-v2",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_published_tokenizers_match_and_keep_their_checksum(repository, tmp_path):
    source = download_or_skip(repository, "config.json", "*token*.json")
    assert_agrees_with_transformers(source, tmp_path / "imported", TEXTS)
    assert Tokenizer(tmp_path / "imported", 0).checksum == Tokenizer(source, 0).checksum


@pytest.mark.parametrize(
    ("case", "text", "expected"),
    [
        ("cased", "The Café", "[CLS] The Café [SEP]"),
        ("lowercase by default", "The Café", "[CLS] the cafe [SEP]"),
        ("legacy", "<s>the", "<s> ▁the"),
        ("not legacy", "<s>the", "<s> the"),
    ],
)
def test_settings_override_tokenizer_json(case, text, expected, tmp_path):
    tokenizer = import_tokenizer(write_source(tmp_path / "source", *CASES[case]), tmp_path / "imported")
    vocabulary = CASES[case][1]["model"]["vocab"]
    assert tokenizer.encode(text, True) == [vocabulary[token] for token in expected.split()]


@pytest.mark.parametrize(
    "settings",
    [
        {"split_special_tokens": True},
        {"fix_mistral_regex": True},
        {
            "tokenizer_class": "CustomTokenizer",
            "auto_map": {"AutoTokenizer": ["custom.CustomTokenizer", None]},
        },
        {"tokenizer_class": "CodeLlamaTokenizer"},
        {"tokenizer_class": "BertTokenizer"},
        {"eos_token": 3},
    ],
)
def test_unsupported_settings_are_rejected_by_name(settings, tmp_path):
    source = checkpoint(tmp_path / "source")
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    error = nntrainer("import", source, "-o", tmp_path / "base", status=2).err
    assert f"tokenizer_config.json: {next(iter(settings))} = " in error


def test_left_truncation_is_rejected_for_an_encoder(tmp_path):
    source = write_source(tmp_path / "source", "bert", build_wordpiece(), {"truncation_side": "left"})
    with pytest.raises(InputError, match="truncation_side = 'left'"):
        import_tokenizer(source, tmp_path / "imported")


def test_the_tool_template_is_imported(tmp_path):
    source = write_source(tmp_path / "source", "llama", None, {"chat_template": "replaced"})
    (source / "chat_template.jinja").write_text("without tools")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("with tools")
    tokenizer = import_tokenizer(source, tmp_path / "imported")
    assert (tokenizer.template, tokenizer.tool_template) == ("without tools", "with tools")
