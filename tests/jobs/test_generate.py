"""Sampling, stopping, streaming and conversations."""

import json

import numpy as np
import pytest

from nntrainer_cli import InputError, Model
from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.jobs.generation.output_text import Detokenizer
from nntrainer_cli.jobs.sampling import Sampling
from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import checkpoint, imported, reference
from tests.jobs.generation.support import dictate_output
from tests.support import nntrainer

GREEDY = reference("llama3")["greedy"]


@pytest.fixture
def model(tmp_path):
    return imported(tmp_path, "llama3")


def generated(model, *options):
    return nntrainer("generate", model, tiny.PROMPT, "--raw", "--json", *options).json


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        (Sampling(), [0, 1, 0, 0]),
        (Sampling(1), [0.1, 0.4, 0.2, 0.3]),
        (Sampling(0.5), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (Sampling(1, top_k=3), [0, 4 / 9, 2 / 9, 3 / 9]),
        (Sampling(1, top_p=0.6), [0, 4 / 7, 0, 3 / 7]),
        (Sampling(1, top_k=3, top_p=0.5), [0, 4 / 7, 0, 3 / 7]),
        (Sampling(1, top_p=0), [0, 1, 0, 0]),
        (Sampling(1, top_p=0.8, min_p=0.6), [0, 4 / 7, 0, 3 / 7]),
        (Sampling(repetition_penalty=2), [0, 0, 0, 1]),
    ],
    ids=str,
)
def test_tokens_are_drawn_in_their_shares(sampling, shares):
    draws = [sampling.choose(np.log([0.1, 0.4, 0.2, 0.3], dtype=np.float32), [1], 0, n) for n in range(2000)]
    assert np.bincount(draws, minlength=4) / 2000 == pytest.approx(shares, abs=0.03)


@pytest.mark.parametrize(("top_k", "top_p"), [(7, 1), (1000, 0.02), (2000, 0.02), (0, 0.02)])
def test_a_large_vocabulary_is_sampled_as_a_full_sort_would(top_k, top_p):
    logits = np.random.default_rng(0).normal(size=5003).astype(np.float32)
    logits[-1] = 3.5
    candidates = np.argsort(-logits)[: top_k or None]
    masses = np.cumsum(np.exp(logits[candidates]))
    expected = candidates[: np.searchsorted(masses, top_p * masses[-1]) + 1]
    assert {Sampling(1, top_k, top_p).choose(logits, [], 0, draw) for draw in range(150)} == set(expected)


def test_a_stop_string_is_never_streamed_in_part(model, monkeypatch):
    dictate_output(monkeypatch, model, "a EN b\nEND c<|start|>d")
    api, chunks = Model.load(model), []
    result = api.generate("x", stop=["END", "b\nEX"], stream=chunks.append)
    assert (chunks, result.stopped_by) == (["a", " ", "EN ", "b\n"], "stop_string")
    assert api.generate("x", stop="<|start|>").text == "a EN b\nEND c"
    assert api.generate("x", stop="ENX", max_tokens=4).text == "a EN"
    assert generated(model, "--stop", "zz", "--stop", r"\n")["text"] == "a EN b"
    assert "'stop' takes" in nntrainer("generate", model, "x", "--stop", "", status=2).err


def test_sampling_is_seeded(model):
    first, again, other = (
        generated(model, "--temperature", 1, "--max-tokens", 9, "--seed", s) for s in (1, 1, 2)
    )
    assert first["tokens"] == again["tokens"] != other["tokens"]
    assert "temperature must be" in nntrainer("generate", model, "hi", "--temperature", "nan", status=2).err


def test_what_stops_it(model):
    result = generated(model, "--context-length", 20)
    assert (result["tokens"], result["stopped_by"]) == (GREEDY[: 20 - result["prompt_tokens"]], "max_length")
    assert "leaves no room" in nntrainer("generate", model, "x" * 200, status=2).err
    model.with_name("generation_config.json").write_text(json.dumps({"eos_token_id": [7, GREEDY[3]]}))
    result = generated(model)
    assert (result["tokens"], result["stopped_by"]) == (GREEDY[: GREEDY.index(GREEDY[3]) + 1], "stop_token")


def test_the_api_streams_the_same_text(model):
    api, pieces = Model.load(model), []
    result = api.generate(tiny.PROMPT, raw=True, max_tokens=24, stream=pieces.append)
    assert result.tokens == GREEDY and "".join(pieces) == result.text and len(pieces) > 10
    assert nntrainer("generate", model, tiny.PROMPT, "--raw", "--max-tokens", 24).out == result.text + "\n"
    with pytest.raises(InputError, match="needs a 'role'"):
        api.generate([{"content": "hi"}])


def test_a_chat_prompt_ends_with_the_generation_prompt(model):
    api = Model.load(model)
    expected = api.generate("<|start|>user\nHi<|end|>\n<|start|>assistant\n", raw=True, max_tokens=3)
    for prompt in ("Hi", "Hi<|end|>"):
        result = api.generate(prompt, max_tokens=3)
        assert (result.prompt_tokens, result.tokens) == (expected.prompt_tokens, expected.tokens)


def test_a_raw_prompt_gets_one_bos(tmp_path):
    tiny.add_special_affixes(source := checkpoint(tmp_path / "source"))
    nntrainer("import", source, "-o", tmp_path / "base")
    model = tmp_path / "base/model.ini"
    for prompt in ("x", "<|start|>x"):
        assert Model.load(model).generate(prompt, raw=True, max_tokens=1).prompt_tokens == 2


@pytest.mark.parametrize(("prompt", "raw", "expected"), [("the", True, " on on"), ("the", False, "on on")])
def test_only_a_continuation_keeps_its_leading_space(tmp_path, monkeypatch, prompt, raw, expected):
    tiny.write_sentencepiece_tokenizer(source := checkpoint(tmp_path / "source"))
    nntrainer("import", source, "-o", tmp_path / "base")
    model = tmp_path / "base/model.ini"
    (token_id,) = Tokenizer(model.parent, tiny.VOCABULARY).encode("on", starts=False)
    monkeypatch.setattr(Sampling, "choose", lambda *_: token_id)
    assert Model.load(model).generate(prompt, raw=raw, max_tokens=2).text == expected


@pytest.mark.parametrize(
    ("data", "expected"),
    [("é😀".encode(), "é😀 on"), (b"\n\xff", "\n\ufffd on"), (b"\xf0\x9f", "\ufffd\ufffd on")],
)
def test_streaming_decodes_byte_fallback(tmp_path, data, expected):
    tiny.write_tokenizer(tmp_path)
    tiny.write_sentencepiece_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path, tiny.VOCABULARY)
    token_ids = [byte + len(tiny.SPECIAL) for byte in data] + tokenizer.encode("on", starts=False)
    assert detokenize(tokenizer, token_ids) == expected
    assert detokenize(tokenizer, token_ids[:-1]) == expected.removesuffix(" on")


def detokenize(tokenizer, token_ids):
    detokenizer = Detokenizer(tokenizer, is_continued=False)
    return "".join(map(detokenizer.add_token, token_ids)) + detokenizer.flush()


def test_a_conversation_is_answered_as_its_whole_history_would_be(model):
    options = "--json", "--max-tokens", 3, "--system", "Be brief", "--set", "model.max_length=150"
    outcome = nntrainer("generate", model, *options, stdin="one\n\ntwo\nthree\nfour\nfive\n")
    first, second, *rest = map(json.loads, outcome.out.splitlines())
    turns = ("system", "Be brief"), ("user", "one"), ("assistant", first["text"]), ("user", "two")
    whole = Model.load(model).generate(
        [{"role": role, "content": text} for role, text in turns], max_tokens=3
    )
    assert (second["tokens"], second["prompt_tokens"]) == (whole.tokens, whole.prompt_tokens)
    assert len(rest) == 3 and "oldest turn is forgotten" in outcome.err


def test_a_line_that_is_too_long_costs_a_typed_conversation_nothing(model, monkeypatch):
    asking, lines = ("generate", model, "--json", "--max-tokens", 2), f"one\n{'x' * 200}\ntwo\n"
    assert "forgotten" not in nntrainer(*asking, stdin=lines, status=2).err
    expected = nntrainer(*asking, stdin="one\ntwo\n")
    monkeypatch.setattr("nntrainer_cli.cli.generate._is_typed", lambda: True)
    outcome = nntrainer(*asking, stdin=lines)
    found, requested = (
        [json.loads(line)["tokens"] for line in each.out.splitlines()] for each in (outcome, expected)
    )
    assert found == requested and "leaves no room" in outcome.err
