"""Decoding under a JSON schema."""

import json

import pytest

from nntrainer_cli import InputError, Model
from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.jobs.sampling import Sampling
from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import checkpoint
from tests.jobs.generation.support import PARAMETERS, TOOLS, follows_parameters, import_tool_model
from tests.support import nntrainer


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return import_tool_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("is_sentencepiece", [False, True])
def test_random_weights_write_json_of_the_schema(tmp_path, is_sentencepiece):
    source = checkpoint(tmp_path / "source")
    if is_sentencepiece:
        tiny.write_sentencepiece_tokenizer(source)
    nntrainer("import", source, "-o", tmp_path / "base")
    schema, prompts = tmp_path / "schema.json", tmp_path / "prompts.jsonl"
    schema.write_text(json.dumps({"$defs": {"light": PARAMETERS}, "$ref": "#/$defs/light"}))
    prompts.write_text("".join(f'{{"prompt": "Hi", "seed": {seed}}}\n' for seed in range(12)))
    options = "--json-schema", schema, "--prompts", prompts, "--temperature", 50, "--top-k", 0
    values = list(
        map(json.loads, nntrainer("generate", tmp_path / "base/model.ini", *options).out.splitlines())
    )
    assert len(values) == 12 and all(map(follows_parameters, values))
    assert {value["room"] for value in values} == {"hall", "küche"}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"items": {"$ref": "schema.json"}}, "only a reference within the schema"),
        ({"type": "array", "uniqueItems": True}, "not supported: .*uniqueItems"),
        ({"not": {"type": "null"}, "x-guidance": {"lenient": True}}, "not supported: .*not"),
        ({"const": "x" * 70_000}, "the limit is 65536"),
    ],
)
def test_an_unusable_schema_is_rejected_with_the_cause(model, schema, message):
    with pytest.raises(InputError, match=message):
        Model.load(model).generate("Hi", json_schema=schema)


def test_a_strict_tool_constrains_the_call_that_the_model_starts(model, monkeypatch):
    token_ids, choose = (
        Tokenizer(model.parent, tiny.VOCABULARY).encode("x<tool_call>", False),
        Sampling.choose,
    )

    def start_call(self, logits, earlier, seed, draw):
        if draw < len(token_ids):
            return token_ids[draw]
        return 0 if logits.min() > -1e30 else choose(self, logits, earlier, seed, draw)

    monkeypatch.setattr(Sampling, "choose", start_call)
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    result = Model.load(model).generate("Hi", tools=tools)
    [call] = result.tool_calls
    assert result.text == "x" and follows_parameters(call["arguments"])
