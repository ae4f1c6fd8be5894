"""GGUF import and export, compared with llama.cpp."""

import json
import re
import subprocess

import gguf
import pytest

from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.interchange.gguf.file import open_gguf
from nntrainer_cli.interchange.gguf.vocabulary import PRE_TOKENIZERS
from nntrainer_cli.interchange.gguf.writer import write_gguf
from nntrainer_cli.interchange.ir.tensors import ExternalTensor
from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import adapted, checkpoint, shapes
from tests.oracles import find_oracle_program
from tests.support import nntrainer


def run_program(program_name, *arguments, stream="stdout"):
    command = [find_oracle_program(program_name), *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, timeout=120, stdin=subprocess.DEVNULL)
    assert process.returncode == 0, process.stderr.decode(errors="replace")[-2000:]
    return getattr(process, stream).decode(errors="replace")


@pytest.mark.peers
@pytest.mark.parametrize("name", [name for name in tiny.CONFIGS if "windows" not in name])
def test_llama_cpp_continues_a_prompt_alike(name, tmp_path):
    nntrainer("export", model := adapted(tmp_path, name), "-o", path := tmp_path / "out.gguf")
    # llama.cpp selects LongRoPE's factors by the size of its context, which is at least 256.
    options = ("--set", "self_attn.rope_short_length=1") if name == "phi3" else ()
    ours = nntrainer("generate", model, tiny.PROMPT, "--raw", "--max-tokens", 8, "--json", *options).json[
        "text"
    ]
    assert (
        run_program("llama-simple", "-m", path, "-n", 8, tiny.PROMPT).strip() == (tiny.PROMPT + ours).strip()
    )


def export_source(directory, status=0):
    """Import the checkpoint in `directory`/source as base, and export it to out.gguf."""
    nntrainer("import", directory / "source", "-o", directory / "base")
    return nntrainer("export", directory / "base/model.ini", "-o", directory / "out.gguf", status=status)


def import_tokenizer(path):
    nntrainer("import", path, "-o", path.with_name("back"))
    return Tokenizer(path.with_name("back"), tiny.VOCABULARY)


def tokenize(reader, path, text):
    if reader == "llama.cpp":
        return json.loads(run_program("llama-tokenize", "-m", path, "--ids", "-p", text))
    return import_tokenizer(path).encode(text, starts=True)


def read_metadata(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def rewrite_metadata(path, changes, token_texts=None):
    """Set the keys in `changes`, or delete those that are None. `token_texts` renames tokens by ID."""
    file, metadata = open_gguf(path)
    for token_id, text in (token_texts or {}).items():
        metadata["tokenizer.ggml.tokens"][token_id] = text
    metadata = {key: value for key, value in (metadata | changes).items() if value is not None}
    arrays = {
        name: ExternalTensor(stored.shape, file.source(name)).whole() for name, stored in file.tensors.items()
    }
    entries = {name: (array.shape, "FP32") for name, array in arrays.items()}
    with path.open("wb") as output:
        write_gguf(output, metadata, entries, lambda name: [arrays[name].reshape(-1)])


def add_token(directory, content, token_id, **flags):
    added_tokens = json.loads((directory / "tokenizer.json").read_text())["added_tokens"]
    added_tokens.append(added_tokens[0] | {"id": token_id, "content": content, "special": False} | flags)
    tiny.update_json(directory / "tokenizer.json", added_tokens=added_tokens)


@pytest.fixture
def source(tmp_path):
    return checkpoint(tmp_path / "source")


@pytest.fixture
def gguf_path(source, tmp_path):
    export_source(tmp_path)
    return tmp_path / "out.gguf"


@pytest.mark.parametrize("append_eos", [False, True])
@pytest.mark.parametrize("prepend_scheme", ["always", "never", None])
@pytest.mark.parametrize("reader", ["nntrainer", pytest.param("llama.cpp", marks=pytest.mark.peers)])
def test_the_exported_tokenizer_gives_the_same_tokens(reader, prepend_scheme, append_eos, source, tmp_path):
    if prepend_scheme:
        tiny.write_sentencepiece_tokenizer(source, prepend_scheme)
    tiny.add_special_affixes(source, append_eos)
    export_source(tmp_path)
    text = "the one then  thö\non<|end|>the"
    original = Tokenizer(tmp_path / "base", tiny.VOCABULARY)
    expected = original.encode(text, starts=True)
    if reader == "llama.cpp":
        output = run_program("llama-tokenize", "-m", tmp_path / "out.gguf", "--ids", "-p", text)
        assert json.loads(output) == expected
        return
    back = import_tokenizer(tmp_path / "out.gguf")
    assert (back.encode(text, starts=True), back.decode(expected)) == (expected, original.decode(expected))


@pytest.mark.parametrize("name", ["llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o", "smollm"])
@pytest.mark.parametrize("reader", ["nntrainer", pytest.param("llama.cpp", marks=pytest.mark.peers)])
def test_each_pre_tokenizer_gives_the_same_tokens(reader, name, source, tmp_path):
    """Each merge crosses a boundary that only some of the pre-tokenizers have."""
    model, pre_tokenizer = json.loads((source / "tokenizer.json").read_text())["model"], PRE_TOKENIZERS[name]
    model["merges"] += [["1", "2"], ["3", "4"], ["e", "T"], ["n", "'"], ["Ċ", "/"], ["x", "Ì"], ["(", "a"]]
    for token in [*map("".join, model["merges"]), "unmerged"]:
        model["vocab"].setdefault(token, len(model["vocab"]))
    steps = [
        step | {"behavior": "Removed", "invert": True}
        if name in ("dbrx", "gpt-4o") and "pattern" in step
        else step
        for step in pre_tokenizer.steps
    ]
    tiny.update_json(
        source / "tokenizer.json",
        pre_tokenizer={"type": "Sequence", "pretokenizers": steps},
        model=model | {"ignore_merges": pre_tokenizer.ignores_merges},
    )
    export_source(tmp_path)
    assert read_metadata(path := tmp_path / "out.gguf")["tokenizer.ggml.pre"] == name
    text = "unmerged 123412 theThe don't.\n/ x\u0301 (a)  \n\n on"
    if reader == "llama.cpp" and name in ("tekken", "gpt-4o"):
        text = text.replace("\u0301", "")  # its approximations of these patterns split at a combining mark
    expected = Tokenizer(source, tiny.VOCABULARY).encode(text, starts=True)
    assert tokenize(reader, path, text) == expected


@pytest.mark.parametrize("strips", [False, True])
@pytest.mark.parametrize("reader", ["nntrainer", pytest.param("llama.cpp", marks=pytest.mark.peers)])
def test_whitespace_after_added_tokens_does_not_depend_on_the_file_name(reader, strips, source, tmp_path):
    content = json.loads((source / "tokenizer.json").read_text())
    added_tokens = [token | {"rstrip": strips} for token in content["added_tokens"]]
    for token_id, token in enumerate(("</s>", "<unk>", "<s>", "<|endoftext|>"), 2):
        content["model"]["vocab"][token] = content["model"]["vocab"].pop(f"w{token_id}")
        added_tokens.append(
            added_tokens[0] | {"id": token_id, "content": token, "rstrip": strips and token_id == 2}
        )
    tiny.update_json(source / "tokenizer.json", model=content["model"], added_tokens=added_tokens)
    nntrainer("import", source, "-o", tmp_path / "base")
    path = tmp_path / ("tuned.gguf" if strips else "Phi-3.gguf")
    nntrainer("export", tmp_path / "base/model.ini", "-o", path)
    text = "<|start|>\n the<|end|> on<s> a"
    assert tokenize(reader, path, text) == Tokenizer(source, tiny.VOCABULARY).encode(text, starts=True)


def test_metaspace_first_is_written_and_read(source, tmp_path):
    tiny.write_sentencepiece_tokenizer(source, "first")
    assert "prepend_scheme" in export_source(tmp_path).err
    assert read_metadata(tmp_path / "out.gguf")["tokenizer.ggml.metaspace.prepend_scheme"] == "first"
    text = "the<|end|>the"
    expected = Tokenizer(source, tiny.VOCABULARY).encode(text, starts=True)
    assert import_tokenizer(tmp_path / "out.gguf").encode(text, starts=True) == expected


def test_a_tokenizer_of_gemma4_has_merges_instead_of_scores(source, tmp_path):
    tiny.write_sentencepiece_tokenizer(source, "never")
    export_source(tmp_path)
    merges = json.loads((source / "tokenizer.json").read_text())["model"]["merges"]
    changes = {
        "model": "gemma4",
        "merges": list(map(" ".join, merges)),
        "scores": None,
        "add_space_prefix": None,
    }
    rewrite_metadata(path := tmp_path / "out.gguf", {f"tokenizer.ggml.{k}": v for k, v in changes.items()})
    text = "the one then  thö\non"
    assert tokenize("nntrainer", path, text) == Tokenizer(source, tiny.VOCABULARY).encode(text, starts=True)


def test_a_window_that_llama_cpp_ignores_limits_the_context(tmp_path):
    checkpoint(tmp_path / "source", "mistral with windows")
    assert "limited to 5 tokens" in export_source(tmp_path).err
    assert read_metadata(tmp_path / "out.gguf")["llama.context_length"] == 5


def test_user_defined_tokens_hold_real_spaces(source, tmp_path):
    tiny.write_sentencepiece_tokenizer(source)
    token_id = len(json.loads((source / "tokenizer.json").read_text())["model"]["vocab"])
    add_token(source, "▁▁", token_id)
    export_source(tmp_path)
    metadata = read_metadata(tmp_path / "out.gguf")
    assert metadata["tokenizer.ggml.tokens"][token_id] == "  "
    assert metadata["tokenizer.ggml.token_type"][token_id] == gguf.TokenType.USER_DEFINED


@pytest.mark.parametrize(
    ("token_texts", "expected"),
    [
        (
            {5: "<|im_end|>", 6: "<|endoftext|>", 7: "<|fim_pad|>", 8: "<|file_sep|>", 9: "</s>"},
            {0, 3, 5, 6, 7, 8, 9},
        ),
        ({5: "<|return|>", 6: "<|call|>", 7: "<|fim_prefix|>"}, {3, 5, 6}),
    ],
)
@pytest.mark.parametrize("reader", ["nntrainer", pytest.param("llama.cpp", marks=pytest.mark.peers)])
def test_generation_stops_where_llama_cpp_does(reader, token_texts, expected, gguf_path):
    rewrite_metadata(gguf_path, {"tokenizer.ggml.eos_token_id": 3}, token_texts)
    if reader == "llama.cpp":
        log = run_program("llama-simple", "-m", gguf_path, "-n", 1, "a", stream="stderr")
        assert set(map(int, re.findall(r"EOG token += (\d+)", log))) == expected
    else:
        stop_tokens = import_tokenizer(gguf_path).stop_tokens
        assert (stop_tokens[0], set(stop_tokens)) == (3, expected)


def test_sampling_settings_and_templates_survive_a_round_trip(source, tmp_path):
    settings = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
    (source / "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": [0, 7, 9]}))
    templates = [
        {"name": "default", "template": tiny.TEMPLATE},
        {"name": "tool_use", "template": "{{ tools }}"},
    ]
    tiny.update_json(source / "tokenizer_config.json", chat_template=templates)
    export_source(tmp_path)
    metadata = read_metadata(tmp_path / "out.gguf")
    expected = {
        "temp": 0.6,
        "top_k": 50,
        "top_p": 0.9,
        "min_p": 0,
        "penalty_repeat": 1.1,
        "penalty_last_n": 128,
    }
    assert {key: metadata[f"general.sampling.{key}"] for key in expected} == pytest.approx(expected)
    back = import_tokenizer(tmp_path / "out.gguf")
    assert settings.items() <= back.generation.items()
    assert (back.stop_tokens, back.template, back.tool_template) == ((0, 7, 9), tiny.TEMPLATE, "{{ tools }}")


@pytest.mark.parametrize("key", ["no_repeat_ngram_size", "num_beams"])
def test_a_generation_setting_that_gguf_lacks_is_rejected(key, source, tmp_path):
    (source / "generation_config.json").write_text(json.dumps({key: 3}))
    assert f"{key} = 3" in export_source(tmp_path, status=2).err


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.attention.causal", False),
        ("llama.rope.scaling.type", "dynamic"),
        ("general.sampling.mirostat", 2),
        ("general.sampling.temp", "warm"),
        ("tokenizer.ggml.metaspace.prepend_scheme", "first"),
        ("tokenizer.ggml.unheard_of", True),
    ],
)
def test_unsupported_metadata_is_rejected_by_name(key, value, gguf_path, tmp_path):
    rewrite_metadata(gguf_path, {key: value})
    error = nntrainer("import", gguf_path, "-o", tmp_path / "back", status=2).err
    assert f"{key.removeprefix('llama.')} = " in error


@pytest.mark.peers
@pytest.mark.parametrize(
    "changes",
    [
        {"llama.rope.scaling.factor": 4.0},
        {"llama.rope.scale_linear": 4.0},
        {
            "llama.rope.scaling.factor": 4.0,
            "llama.rope.scaling.type": "yarn",
            "llama.rope.scaling.attn_factor": 1.3,
        },
        {"llama.rope.scaling.factor": 4.0, "llama.rope.scaling.type": "none"},
        {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": None},
    ],
    ids=str,
)
def test_the_defaults_of_llama_cpp_apply(changes, gguf_path, tmp_path):
    rewrite_metadata(gguf_path, changes)
    nntrainer("import", gguf_path, "-o", tmp_path / "back")
    result = nntrainer(
        "generate", tmp_path / "back/model.ini", tiny.PROMPT, "--raw", "--max-tokens", 8, "--json"
    )
    output = run_program("llama-simple", "-m", gguf_path, "-n", 8, tiny.PROMPT)
    assert output.partition(tiny.PROMPT)[2].strip() == result.json["text"].strip()


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("gemma3", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
    ],
)
def test_a_model_that_llama_cpp_cannot_load_is_rejected(name, config, message, tmp_path):
    tensor_shapes = shapes(name)
    for tensor_name, (rows, *columns) in shapes(name).items():
        if "attention_bias" in config and re.search("[qkvo]_proj", tensor_name):
            tensor_shapes[tensor_name.replace("weight", "bias")] = [rows]
        elif "head_dim" in config and re.search("[qkv]_proj", tensor_name):
            tensor_shapes[tensor_name] = [2 * rows, *columns]
        elif "head_dim" in config and "o_proj" in tensor_name:
            tensor_shapes[tensor_name] = [rows, 2 * columns[0]]
    tiny.write_model(tmp_path / "source", tiny.CONFIGS[name] | config, tensor_shapes)
    assert message in export_source(tmp_path, status=2).err
    assert not (tmp_path / "out.gguf").exists()


@pytest.mark.parametrize("feature", ["rstrip", "Lowercase", "stop token"])
def test_a_tokenizer_that_llama_cpp_would_run_differently_is_rejected(feature, source, tmp_path):
    if feature == "rstrip":
        add_token(source, "w9", 9, rstrip=True)
    elif feature == "Lowercase":
        tiny.write_sentencepiece_tokenizer(source, "first")
        tiny.update_json(source / "tokenizer.json", normalizer={"type": feature})
    else:
        (source / "generation_config.json").write_text('{"eos_token_id": [0, 5, 6, 7]}')
    assert feature in export_source(tmp_path, status=2).err
