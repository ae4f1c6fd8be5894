"""What is learnt of each form of text."""

import json

import pytest

from nntrainer_cli.data.text_samples import Sampler
from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.data.wordpiece import WordCounts
from tests.data.sources.formats import WRITERS
from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import imported, tuning
from tests.support import nntrainer


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return imported(tmp_path_factory.mktemp("text"))


@pytest.fixture
def model(base, tmp_path):
    """With a tokenizer of its own, which a test may change."""
    tiny.write_tokenizer(tmp_path)
    return tuning(tmp_path, base, tokenizer=".", lora_rank=1)


def set_template(model, template):
    model.with_name("tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<|end|>", "chat_template": template})
    )


def shown(model, record, *options):
    model.with_name("chats.jsonl").write_text(json.dumps(record))
    parts = nntrainer("check", model, "--sample", 1, "--json", *options).json["models"][0]["sample"]
    return "".join(f"[{part['text']}]" if part["supervised"] else part["text"] for part in parts)


def chat(*texts):
    return {
        "messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    }


def scored(model, content, *options, name="data.jsonl", status=0):
    model.with_name(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return nntrainer("eval", model, "--data", model.with_name(name), "--json", *options, status=status)


def test_each_answer_and_its_end_token(model):
    assert shown(model, chat("assistant", "assistant", "é😀", " 😀é ")) == (
        "<|start|>user\nassistant<|end|>\n<|start|>assistant\n[assistant<|end|>]\n"
        "<|start|>user\né😀<|end|>\n<|start|>assistant\n[😀é<|end|>]\n"
    )
    assert shown(model, {"prompt": "a", "completion": ""}).endswith("assistant\n[<|end|>]\n")


def test_text_gets_one_end_token(model):
    assert (
        shown(model, {"text": "so on", "id": None})
        == shown(model, {"text": "so on<|end|>"})
        == "s[o on<|end|>]"
    )


def test_a_token_across_the_end_of_a_prompt_is_learnt(model):
    set_template(model, None)
    assert shown(model, {"prompt": "go t", "completion": "he way"}) == "go[ the way<|end|>]"
    assert shown(model, {"prompt": "q\n\n", "completion": "x"}) == "q\n\n[x<|end|>]"


def test_a_template_that_rewrites_earlier_turns(model):
    set_template(
        model,
        "{% for m in messages %}{{ m.content if loop.last else m.content.split('|')[-1] }} <|end|>{% endfor %}",
    )
    assert shown(model, chat("q", "why|b", "r", "why|c")) == "q <|end|>[b <|end|>]r <|end|>[why|c <|end|>]"


def test_what_a_template_puts_between_the_prompt_and_the_answer_is_learnt(model):
    """As Qwen3's does with empty thoughts. A model that had not learnt them would go on to think aloud."""
    set_template(
        model,
        tiny.TEMPLATE.replace(
            "{{ m.content", "{{ '<>' if loop.last and not add_generation_prompt }}{{ m.content"
        ),
    )
    text = shown(model, chat("q", "a", "r", "b"))
    assert "assistant\n[a<|end|>]" in text and "assistant\n[<>b<|end|>]" in text


def test_samples_do_not_change_with_the_date(model):
    set_template(model, "{{ strftime_now('%d %b %Y') }}" + tiny.TEMPLATE)
    assert shown(model, chat("q", "a")).startswith("26 Jul 2024<|start|>")


def test_an_answer_of_weight_zero_is_only_context(model):
    record = chat("q", "wrong", "again", "right") | {"prompt": "q"}
    record["messages"][1]["weight"], record["messages"][3]["weight"] = 0, 1
    assert shown(model, record).partition("[")[2] == "right<|end|>]\n"


@pytest.mark.parametrize("name", ["developer", "tool_calls", "tools"])
def test_what_a_template_would_leave_out_is_rejected(model, name):
    record = chat("q", "a") | {"tools": [{"name": "f"}]}
    record["messages"][1]["tool_calls"] = [{"name": "f"}]
    record["messages"].insert(0, {"role": "developer", "content": "Be brief"})
    template = "{{ tools }}{% for m in messages if m.role != '' %}{{ m.content }}{{ m.tool_calls }}<|end|>{% endfor %}"
    set_template(model, template)
    assert "[a[{'name': 'f'}]<|end|>]" in shown(model, record)
    set_template(
        model, template.replace("''", "'developer'") if name == "developer" else template.replace(name, "x")
    )
    assert f"would leave out '{name}'" in scored(model, json.dumps(record), status=2).err


def test_ignored_and_empty_keys_are_dropped(model):
    record = chat("q", "a") | {"id": 1, "role": "x", "input": "", "label": True}
    record["messages"][1] |= {"id": 2, "tool_calls": None, "annotations": []}
    assert shown(model, record, "--set", "train_set.ignore=id,role") == shown(model, chat("q", "a"))


def test_init_reports_truncated_and_invalid_records_of_a_large_file(base, tmp_path, monkeypatch):
    monkeypatch.setattr("nntrainer_cli.scaffold.text._MAX_REOPENED_SAMPLES", 2)

    def run_init(last_record, status=0):
        records = [*(chat(f"q{index}", "a") for index in range(8)), last_record]
        (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
        return nntrainer("init", path, "--from", base, "-o", tmp_path / "run", "--force", status=status).err

    assert "warning" not in run_init(chat("q", "a"))
    assert "tokens, the first at line 9" in run_init(chat("q", "a b " * 999))
    assert "line 9: the chat has no message" in run_init(chat("q"), status=2)


def test_init_ignores_only_metadata(base, tmp_path):
    def run_init(extra_fields, *options, status=0):
        records = (chat(f"q{index}", "a") | {"id": index} | extra_fields for index in range(9))
        (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
        arguments = "--from", base, "-o", tmp_path / "run", "--force", "--json", *options
        return nntrainer("init", path, *arguments, status=status)

    assert list(run_init({"source": "web"}).json["left_out"]) == ["id", "source"]
    nntrainer(
        "eval",
        tmp_path / "run/model.ini",
        "--data",
        tmp_path / "chats.jsonl",
        "--weights",
        base.with_suffix(".safetensors"),
    )
    assert "--set train_set.ignore=id,notes" in run_init({"notes": "x"}, status=2).err
    run_init({"notes": "x"}, "--set", "train_set.ignore=id,notes")


@pytest.mark.parametrize("expression", ["c.arguments | tojson", "c.arguments", "'' + c.arguments + ''"])
def test_json_strings_are_parsed_for_tools_and_arguments(model, expression):
    set_template(
        model,
        "{{ tools[0].name }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "{% set c = c.function %}{{ EXPRESSION }}{% endfor %}<|end|>{% endfor %}".replace(
            "EXPRESSION", expression
        ),
    )
    record = chat("q", None) | {"tools": '[{"name": "f"}]'}
    record["messages"][1]["tool_calls"] = [{"function": {"name": "f", "arguments": '{"room": "hall"}'}}]
    assert shown(model, record) == 'fq<|end|>[{"room": "hall"}<|end|>]'


@pytest.mark.parametrize("data_key", ["thinking", "reasoning", "reasoning_content"])
@pytest.mark.parametrize("template_key", ["thinking", "reasoning_content"])
def test_reasoning_is_learned_under_each_key(model, data_key, template_key):
    set_template(
        model, tiny.TEMPLATE.replace("{{ m.content", f"{{{{ m.{template_key} if loop.last }}}}{{{{ m.content")
    )
    record = chat("q", "a", "r", "b")
    record["messages"][1][data_key] = record["messages"][3][data_key] = "why "
    assert shown(model, record).endswith(
        "[a<|end|>]\n<|start|>user\nr<|end|>\n<|start|>assistant\n[why b<|end|>]\n"
    )


@pytest.mark.parametrize("append_eos", [False, True])
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "a"}, "<|start|>[a<|end|>]"),
        ({"text": "<|start|>a<|end|>"}, "<|start|>[a<|end|>]"),
        ({"text": "<|start|>a<|end|>\n"}, "<|start|>[a<|end|>\n]"),
        ({"prompt": "<|start|>q:", "completion": "a<|end|>"}, "<|start|>q:[a<|end|>]"),
        ({"prompt": "q", "completion": "a<|end|>"}, "<|start|>q<|end|>[a<|end|>]"),
        (chat("<|start|>q", "a<|end|>\n"), "<|start|>q<|end|>[a<|end|>]"),
    ],
)
def test_no_special_token_is_doubled(model, record, expected, append_eos):
    set_template(model, "{{ bos_token }}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    tiny.add_special_affixes(model.parent, append_eos)
    assert shown(model, record) == expected


@pytest.mark.parametrize("chunks", [["the", " one"], ["<|start|>the", " on", "e<|end|>"]])
def test_chunk_boundaries_of_a_plain_file_add_no_token(model, chunks):
    tiny.write_sentencepiece_tokenizer(model.parent)
    tiny.add_special_affixes(model.parent, append_eos=True)
    tokenizer = Tokenizer(model.parent, tiny.VOCABULARY)
    (sample,) = Sampler(tokenizer, 64).of_stream(chunks)
    assert sample.tokens == tokenizer.encode("the one", starts=True)


def test_an_end_token_that_would_not_stop_the_model_is_warned_of(model):
    set_template(model, "{% for m in messages %}{{ m.content }}<|start|>{% endfor %}")
    assert "'<|start|>', which is no stop token" in scored(model, json.dumps(chat("a", "b"))).err


@pytest.mark.parametrize(
    "template",
    [
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ raise_exception('no') }}",
        "{% if %}",
        "{{ dict.clear(messages[0]) }}",
        "{{ namespace(__html__=1) }}",
        "{% for m in messages %}{{ loop._iterable.copy() }}{% endfor %}",
        "{{ namespace().__class__.mro() }}",
        "{{ 'a' * 99999999999 }}",
        "{% for _ in range(9999) %}0123456789{% endfor %}",
    ],
)
def test_a_template_runs_in_the_sandbox(model, template):
    set_template(model, template)
    assert "line 1: the chat template of" in scored(model, json.dumps(chat("a", "b")), status=2).err


def test_files_as_people_save_them(model):
    lines = [json.dumps(chat("grüß", "a\u2028b"), ensure_ascii=False), json.dumps({"text": "c d"})]
    clean = scored(model, "\n".join(lines) + "\n").json
    for content in ("\ufeff" + "\r\n".join(lines), "\n\n".join(lines) + "\n \n", "\r".join(lines)):
        assert scored(model, content).json == clean
    assert scored(model, "\ufeffa b\r\nc", name="a.txt").json == scored(model, "a b\nc", name="b.txt").json


def test_a_plain_file_loses_no_token(model):
    result = scored(model, "xy z " * 5000, "--set", "model.max_length=128", name="long.txt")
    assert result.json["tokens"] == 25000 and "cut" not in result.err


def test_json_lines_under_another_name_are_not_taken_for_plain_text(model):
    assert "name it .jsonl" in scored(model, json.dumps(chat("a", "b")), name="chats.txt", status=2).err


def test_truncation_is_counted(model):
    content = "\n".join(map(json.dumps, [chat("a", "b"), chat("a", "b" * 99), chat("a" * 9999, "b")]))
    result = scored(model, content, "--set", "model.max_length=32")
    assert result.json["samples"] == 2
    assert (
        "2 sample(s) are cut to max_length = 32 tokens, the first at line 2; 1 with nothing to learn"
        in result.err
    )
    assert "left out, the first at line 3" in result.err
    assert (
        "no sample has an answer within"
        in scored(model, content, "--set", "model.max_length=4", status=2).err
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"', "line 2 is not JSON"),
        ("[" * 100_000, "line 2 is not JSON"),
        ('["a"]', "line 2: message 1 needs a 'role'"),
        ('{"prompt": "a", "reaction": "b"}', "line 2: expected an object with"),
        ('{"text": "a", "prompt": "a", "completion": "b"}', "line 2: 'text' would not be learned"),
        ('{"system": "a", "text": "b"}', "line 2: 'system' would not be learned"),
        ('{"question": "a", "answer": "b", "solution": "c"}', "both 'answer' and 'solution' could be the"),
        ('{"prompt": "a", "chosen": "b", "rejected": "c"}', "needs 'objective = dpo'"),
        ('{"prompt": "a", "completion": "b", "history": [["c"]]}', "each item of 'history' must be a pair"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "part of type 'image_url'"),
        ('{"conversations": [{"from": "function_call", "value": "{}"}]}', "message 1 needs a 'name'"),
        ('{"messages": [{"role": "assistant", "content": "a", "weight": 2}]}', "must be 0 or 1"),
        ('{"text": "a\0"}', "line 2 is not UTF-8 text, as it holds a zero byte"),
        ('{"prompt": "a", "completion": "b", "label": false}', "line 2: 'label' is false"),
        ('{"prompt": "a", "note": "c", "completion": "b"}', "write 'prompt = prompt,note'"),
        ('{"text": "a", "output": "b"}', "line 2: 'output' would not be learned"),
        ('{"text": "a", "id": 0}', "write 'ignore = id' in the data section"),
        ('{"text": "a", "tools": [{}]}', "line 2: 'tools' is for a chat template"),
        ('{"prompt": "b", "messages": [{"role": "assistant", "content": "a"}]}', "'prompt' would not be"),
        ('{"tools": "[", "prompt": "a", "completion": "b"}', "'tools' is a string that is not valid JSON"),
        ('{"tools": ["f"], "prompt": "a", "completion": "b"}', "'tools' must be a list of objects"),
        ('{"chat_template_kwargs": {"x": 1}, "prompt": "a", "completion": "b"}', "'x' in 'chat_template_kw"),
        ('{"messages": [{"role": "assistant", "content": "a", "thinking": "b"}]}', "leave out 'thinking'"),
        ('{"messages": [{"role": "assistant", "content": "a", "train": false}]}', "leave out 'train'"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{"arguments": "{"}]}]}', "not valid JSON"),
        ('{"text": "a", "text": "b"}', "line 2: the key 'text' occurs more than once"),
        ("[", "line 2 is not JSON: it starts an array"),
        ("```json", "line 2 is not JSON: it starts a Markdown code fence"),
        ('{"text": [3]}', "line 2: 'text' must be text"),
        ('{"text": "\\ud800"}', "line 2: the text holds a character that is not valid"),
        ('{"messages": [{"role": "bot", "content": "a"}]}', "line 2: message 1 needs a 'role'"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "line 2: the chat has no message of the role"),
        ('{"text": "é"}', "line 2 is not UTF-8"),
        ("x" * 300_000, "line 2 has over"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_line_is_named(model, line, message):
    assert message in scored(model, f'{{"text": "ab"}}\n{line}\n'.encode("latin-1"), status=2).err


@pytest.mark.parametrize("suffix", [".json", ".jsonl.xz", ".csv", ".parquet"])
def test_every_format_gives_the_same_samples(base, model, tmp_path, suffix):
    columns = {"prompt": ["One, two", 'Say "a"'] * 4, "completion": ["three\nfour", "a"] * 4}
    expected = scored(model, WRITERS[".jsonl"](columns)).json["loss"]
    assert scored(model, WRITERS[suffix](columns), name=f"data{suffix}").json["loss"] == expected
    nntrainer("init", model.parent / f"data{suffix}", "--from", base, "-o", tmp_path / "run")
    assert "lora_rank" in (tmp_path / "run/model.ini").read_text()


def test_template_without_tool_calls_is_named_as_the_cause(model):
    record = chat("q", None)
    record["messages"][1]["tool_calls"] = [{"name": "f"}]
    set_template(model, "{% for m in messages %}{{ m.role + m.content }}<|end|>{% endfor %}")
    assert "chat template does not support" in scored(model, json.dumps(record), status=2).err


def test_words_are_counted_alike_with_and_without_astral_characters():
    counts = WordCounts()
    counts.add(f"It's «né» 中文 {'x' * 101}")
    counts.add("né\U00010100né\U00020000\U0001f600")
    words = {"it", "'", "s", "«", "né", "»", "中", "文", "\U00010100", "\U00020000", "\U0001f600"}
    assert counts._counts == dict.fromkeys(words, 1) | {"né": 3} and counts.longest == 9
