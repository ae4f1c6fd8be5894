"""Rendered chats, tokens and loss masks, compared with Transformers and TRL."""

import json
import re

import pytest

from nntrainer_cli.data.chat_messages import parse_messages
from nntrainer_cli.data.text_samples import Sampler
from nntrainer_cli.data.tokenizer import Tokenizer
from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import checkpoint
from tests.oracles import call_peer

pytestmark = pytest.mark.peers

PARAMETERS = {"type": "object", "properties": {"room": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "set", "description": "Sets", "parameters": PARAMETERS}}]
QUESTION = {"role": "user", "content": "Turn on the light", "tool_calls": None}
ANSWER = {"role": "assistant", "content": "It is on", "tool_calls": None}
SYSTEM = {"role": "system", "content": "Be brief"}


def build_tool_chat(arguments):
    tool_call = {"type": "function", "function": {"name": "set", "arguments": arguments}}
    call = {"role": "assistant", "content": "", "tool_calls": [tool_call]}
    return [QUESTION, call, {"role": "tool", "name": "set", "content": "done"}, ANSWER]


RECORDS = {
    "turns": {"messages": [SYSTEM, QUESTION, ANSWER, QUESTION, ANSWER]},
    "tools": {"messages": build_tool_chat({"room": "Küche"}), "tools": json.dumps(TOOLS)},
    "thinking": {"messages": [QUESTION, ANSWER | {"thinking": "Easy"}]},
    "reasoning": {"prompt": [QUESTION], "completion": [ANSWER | {"reasoning": "Easy"}]},
    "options": {"messages": [QUESTION, ANSWER], "chat_template_kwargs": {"enable_thinking": False}},
    "text": {"text": "so on"},
    "formatted text": {"text": "<|start|>so on<|end|>"},
    "formatted prompt": {"prompt": "<|start|>user\nHi<|end|>\n", "completion": "so on"},
}


def write_model(directory, template):
    tiny.add_special_affixes(checkpoint(directory))
    tiny.update_json(directory / "tokenizer_config.json", chat_template=template)
    return Tokenizer(directory, tiny.VOCABULARY)


def read_template(name):
    """Return a published template, with the tiny tokenizer's end token for its own."""
    return re.sub(
        r"<\|im_end\|>|<\|eot_id\|>|<end_of_turn>", "<|end|>", call_peer("chats:read_template", name)
    )


@pytest.mark.parametrize(
    ("template_name", "record_name"),
    [
        *(("qwen3_training", name) for name in RECORDS),
        *(
            (name, "turns")
            for name in ("qwen2_5_training", "llama3_1_training", "gemma3_training", "smollm2_training")
        ),
        *((name, "tools") for name in ("qwen2_5_training", "llama3_1_training")),
    ],
)
def test_tokens_and_loss_masks_are_those_of_trl(template_name, record_name, tmp_path):
    tokenizer, record = write_model(tmp_path, read_template(template_name)), RECORDS[record_name]
    token_ids, loss_mask = call_peer("chats:prepare_sample", tmp_path, record)
    sample = Sampler(tokenizer, 4096).of_record(record)
    assert sample.tokens == token_ids
    # No token predicts the first, and generation stops before the newline that follows an end token.
    for index, token_id in enumerate(token_ids):
        if index == 0 or (token_ids[index - 1] == 0 and tokenizer.decode([token_id]) == "\n"):
            loss_mask[index] = False
    assert sample.supervised == loss_mask


@pytest.mark.parametrize("template_name", ["qwen3", "qwen2_5", "llama3_1", "qwen3_coder"])
def test_arguments_in_a_json_string_render_as_the_object(template_name, tmp_path):
    tokenizer, arguments = write_model(tmp_path, read_template(template_name)), {"room": "Küche"}
    expected = call_peer("chats:render_chat", tmp_path, build_tool_chat(arguments), tools=TOOLS)
    assert tokenizer.render(parse_messages(build_tool_chat(json.dumps(arguments))), tools=TOOLS) == expected


@pytest.mark.parametrize(
    "template",
    [
        "{{ tools is none }} {{ documents is none }} {{ unk_token is defined }} {{ bos_token }} {{ eos_token }}",
        "{{ {'b': 'é<', 'a': 1} | tojson(true, 1, (';', '='), true) }} {{ messages | tojson(indent=2) }}",
        "{{ dict(a=1) }} {{ dict.fromkeys('aba') | list }} {{ strftime_now(format='%%') }}",
        "{% set n = namespace({'a': 1}, b=2) %}{% set n.a = n.b %}{{ n.a }}",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }} {{ '{% generation %}' }}",
        "  {% for m in messages %}\n{{ 'tool_calls' in m }}{% break %}{% endfor %}\n",
        [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}],
    ],
    ids=lambda template: str(template)[:30],
)
def test_the_template_environment_is_that_of_transformers(template, tmp_path):
    tokenizer = write_model(tmp_path, template)
    for variables in ({}, {"tools": TOOLS}):
        expected = call_peer("chats:render_chat", tmp_path, [QUESTION, ANSWER], **variables)
        assert tokenizer.render(parse_messages([QUESTION, ANSWER]), **variables) == expected
