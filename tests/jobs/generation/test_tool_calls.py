"""Tools in prompts, and their calls in outputs."""

import json

import pytest

from nntrainer_cli import InputError, Model
from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.jobs.generate import GenerationSettings, encode_prompt
from nntrainer_cli.jobs.generation.tool_calls import ToolCallFilter
from tests.interchange.huggingface.decoders import tiny
from tests.jobs.generation.support import CALL, TOOLS, dictate_output, import_tool_model
from tests.support import nntrainer

SCHEMAS = {"set-x": {"properties": {"s": {"type": "string"}, "o": {"type": "object"}}}}
ARGUMENTS = {"s": "12", "o": {"a": [True, None, 'é "q"']}}
JSON_ARGUMENTS = json.dumps(ARGUMENTS)
JSON_CALL = f'{{"name": "set-x", "arguments": {JSON_ARGUMENTS}}}'
PYTHON_CALL = "set-x(s='12', o={'a': [true, None, 'é \"q\"']})"
XML_PARAMETERS = f"<parameter=s>\n12\n</parameter>\n<parameter=o>\n{json.dumps(ARGUMENTS['o'])}\n</parameter>"
GEMMA_ARGUMENTS = '{s:<|"|>12<|"|>,o:{a:[true,null,<|"|>é "q"<|"|>]}}'
TWO_CALLS = {
    "Qwen3": f"<tool_call>\n{JSON_CALL}\n</tool_call>\n" * 2,
    "Qwen3.5": f"<tool_call>\n<function=set-x>\n{XML_PARAMETERS}\n</function>\n</tool_call>\n" * 2,
    "Granite 3": f"<|tool_call|>[{JSON_CALL}, {JSON_CALL}]",
    "Phi-4-mini": f"<|tool_call|>[{JSON_CALL}, {JSON_CALL}]<|/tool_call|>",
    "Mistral Nemo": f"[TOOL_CALLS] [{JSON_CALL}, {JSON_CALL}]",
    "Mistral Small": f"[TOOL_CALLS]set-x[CALL_ID]abc123def[ARGS]{JSON_ARGUMENTS}" * 2,
    "Ministral": f"[TOOL_CALLS]set-x[ARGS]{JSON_ARGUMENTS}" * 2,
    "LFM2": f"<|tool_call_start|>[{PYTHON_CALL}, {PYTHON_CALL}]<|tool_call_end|>",
    "OLMo 3": f"<function_calls>{PYTHON_CALL}\n{PYTHON_CALL}</function_calls>",
    "Gemma 4": f"<|tool_call>call:set-x{GEMMA_ARGUMENTS}<tool_call|>" * 2,
    "Llama 3": f"<|python_tag|>{JSON_CALL}; {JSON_CALL}".replace("arguments", "parameters"),
}


def filter_by_character(text):
    call_filter = ToolCallFilter(SCHEMAS)
    streamed = "".join(map(call_filter.filter, text))
    return streamed, *call_filter.finish()


@pytest.mark.parametrize("family", TWO_CALLS)
def test_calls_are_parsed_and_never_streamed(family):
    expected = [{"name": "set-x", "arguments": ARGUMENTS}] * 2
    assert filter_by_character(f"a < b. {TWO_CALLS[family]}") == ("a < b. ", "", expected)


def test_a_call_needs_no_marker_at_the_start():
    assert filter_by_character(f" {JSON_CALL}") == ("", "", [json.loads(JSON_CALL)])


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ann", "age": 3}',
        "[1, 2] and <tool",
        f"<tool_call>{JSON_CALL[:-9]}",
        f"<tool_call>{JSON_CALL.replace('set-x', 'other')}</tool_call> done",
        "<function_calls>set-x(s=open('f'))</function_calls>",
        "<function_calls>set-x(s={1, 2}, o=1e999)</function_calls>",
    ],
)
def test_what_is_no_valid_call_stays_text(text):
    streamed, rest, calls = filter_by_character(text)
    assert (streamed + rest, calls) == (text, [])


def render_prompt(directory, template, messages):
    tiny.write_tokenizer(directory)
    (directory / "chat_template.jinja").write_text(template)
    tokenizer = Tokenizer(directory, tiny.VOCABULARY)
    prompt = encode_prompt(tokenizer, messages, 1000, GenerationSettings(tools=TOOLS))
    return tokenizer.decode(prompt.token_ids)


@pytest.mark.parametrize("source", ["tools", "xml_tools", "messages[0].tools", "messages[0].functions"])
def test_tools_reach_a_template_where_it_reads_them(tmp_path, source):
    assert "light" in render_prompt(tmp_path, f"{{{{ {source} }}}}{tiny.TEMPLATE}", "Hi")


def test_a_template_that_ignores_tools_is_an_error(tmp_path):
    with pytest.raises(InputError, match="ignores 'tools'"):
        render_prompt(tmp_path, tiny.TEMPLATE, "Hi")


def test_earlier_calls_become_content_if_the_template_does_not_read_them(tmp_path):
    messages = [{"role": "assistant", "tool_calls": [{"function": CALL}]}, {"role": "tool", "content": "ok"}]
    text = render_prompt(tmp_path, "{{ tools }} <|tool_call|>" + tiny.TEMPLATE, messages)
    assert f"assistant\n<|tool_call|>[{json.dumps(CALL)}]<|/tool_call|>" in text


def test_the_command_and_the_api_report_calls(tmp_path, monkeypatch):
    model, tools = import_tool_model(tmp_path), tmp_path / "tools.json"
    tools.write_text(json.dumps(TOOLS), encoding="utf-8-sig")
    dictate_output(monkeypatch, model, f"OK<tool_call>{json.dumps(CALL)}</tool_call>")
    arguments = "generate", model, "Hi", "--tools", tools
    assert nntrainer(*arguments).out == f"OK\n{json.dumps(CALL)}\n"
    result = Model.load(model).generate("Hi", tools=TOOLS)
    assert (result.text, result.tool_calls) == ("OK", [CALL])
    tools.write_text('[{"function": {}}]')
    assert "tools.json: tool 1 needs a 'name'" in nntrainer(*arguments, status=2).err
