"""Every published form of a record gives the sample of the equivalent chat, from every source."""

import json

import numpy as np
import pytest
from arro3.core import Array, DataType, Field, list_array, struct_array

from nntrainer_cli import Model
from nntrainer_cli.data.chat_messages import parse_messages
from nntrainer_cli.data.json_text import parse_literal
from nntrainer_cli.data.text_records import RecordParser
from nntrainer_cli.errors import InputError
from tests.data.sources.formats import WRITERS
from tests.interchange.huggingface.decoders.support import imported, tuning
from tests.oracles import import_oracle
from tests.support import nntrainer


def build_messages(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


def build_sharegpt(*turns):
    return [dict(zip(("from", "value"), turn.split(" ", 1), strict=True)) for turn in turns]


CHAT = build_messages("s Be brief", "u Hi", 'a It\'s\n"é"', "u Add\n\n1 2", "a 3")
TEXT_PARTS = [{"type": "text", "text": "Add\n"}, {"type": "input_text", "text": "\n1 2"}]
ALPACA = {"instruction": "Add", "input": "1 2", "output": "3", "system": "Be brief"}
FORMS = {
    "alpaca": ALPACA | {"history": [["Hi", 'It\'s\n"é"']]},
    "sharegpt": {
        "conversations": build_sharegpt("human Hi", 'gpt It\'s\n"é"', "Human Add\n\n1 2", "chatgpt 3"),
        "system": "Be brief",
    },
    "content parts": {"messages": [*CHAT[:3], {"role": "user", "content": TEXT_PARTS}, CHAT[4]]},
    "other spellings": {"Question": "Add", "Context": "1 2", "ANSWER": 3, "history": CHAT[:3]},
}
CALL = {"name": "add", "arguments": {"a": 1}}
SCHEMA = {"name": "add", "parameters": {}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("forms")
    imported(directory)
    return tuning(directory, lora_rank=1)


def evaluate_file(model, path, *options):
    return nntrainer("eval", model, "--data", path, "--json", *options)


@pytest.fixture(scope="module")
def chat_loss(model):
    return Model.load(model).initialize().evaluate([{"messages": CHAT}]).loss


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_the_same_chat(name):
    assert RecordParser().parse_record(FORMS[name]) == {"messages": CHAT}


@pytest.mark.parametrize(
    "record",
    [
        {
            "conversations": build_sharegpt("human q", f"function_call {json.dumps(CALL)}", "observation 1"),
            "tools": json.dumps([SCHEMA]),
        },
        {
            "messages": [
                {"role": "user", "content": "q"},
                {"role": "assistant", "content": "", "function_call": CALL | {"arguments": '{"a": 1}'}},
                {"role": "function", "content": "1"},
            ],
            "functions": [SCHEMA],
        },
    ],
)
def test_function_calls_become_tool_calls(record):
    messages = build_messages("u q", "a ", "t 1")
    messages[1]["tool_calls"] = [{"type": "function", "function": CALL}]
    tools = [{"type": "function", "function": SCHEMA}]
    assert RecordParser().parse_record(record) == {"messages": messages, "tools": tools}


def test_other_speakers_need_a_role():
    messages = build_sharegpt("Customer q", "agent a")
    with pytest.raises(InputError, match="not 'customer'; the key 'roles'"):
        parse_messages(messages)
    parser = RecordParser(role_names={"customer": "user", "agent": "assistant"})
    assert parser.parse_record(messages) == {"messages": build_messages("u q", "a a")}


def test_only_a_text_that_repeats_the_other_columns_is_dropped():
    record = {"instruction": "Add", "input": "1 2", "output": "3"}
    expected = {"prompt": "Add\n\n1 2", "completion": "3"}
    assert RecordParser().parse_record(record | {"text": "### Add ### 1 2 ### 3"}) == expected
    with pytest.raises(InputError, match="'text' would not be learned"):
        RecordParser().parse_record(record | {"text": "### Add ### 3"})


PROMPT, GOOD, BAD = (build_messages(turn) for turn in ("u q", "a good", "a bad"))


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": PROMPT, "chosen": GOOD, "rejected": BAD},
        {"chosen": PROMPT + GOOD, "rejected": PROMPT + BAD},
        {"prompt": "q", "chosen": PROMPT + GOOD, "rejected": PROMPT + BAD, "messages": PROMPT + GOOD},
        {"prompt": "q", "chosen": GOOD, "rejected": BAD},
        {"conversations": build_sharegpt("human q"), "chosen": GOOD[0], "rejected": BAD[0]},
        {"prompt": PROMPT, "chosen": "good", "rejected": "bad"},
        {"input": {"messages": PROMPT}, "preferred_output": GOOD, "non_preferred_output": BAD},
    ],
)
def test_each_form_is_the_same_pair(record):
    assert RecordParser().parse_record(record) == {"prompt": PROMPT, "chosen": GOOD, "rejected": BAD}


@pytest.mark.parametrize("value", [CHAT, [{"a": None, "b": True, "c": "\\n \x00 😀 ü None } {"}]])
def test_a_python_repr_is_read_as_its_value(value):
    assert parse_literal(repr(value)) == parse_literal(str(np.array(value))) == value


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet", ".json", ".jsonl.xz"])
@pytest.mark.parametrize("name", ["alpaca", "sharegpt"])
def test_each_source_gives_the_same_sample(model, chat_loss, tmp_path, name, suffix):
    cells = {key: [each if isinstance(each, str) else json.dumps(each)] for key, each in FORMS[name].items()}
    (path := tmp_path / f"data{suffix}").write_bytes(WRITERS[suffix](cells))
    assert evaluate_file(model, path).json["loss"] == chat_loss


@pytest.mark.parametrize("name", ["alpaca", "sharegpt"])
def test_a_data_frame_and_its_csv_file_give_the_same_sample(model, chat_loss, tmp_path, name):
    pandas = import_oracle("pandas")
    frame = pandas.DataFrame([FORMS[name] | {"note": None}])
    frame.to_csv(tmp_path / "data.csv")
    assert evaluate_file(model, tmp_path / "data.csv").json["loss"] == chat_loss
    assert Model.load(model).initialize().evaluate(frame).loss == chat_loss


def test_nested_columns_of_parquet_are_read(model, chat_loss, tmp_path):
    roles, contents = (Array([message[key] for message in CHAT], DataType.string()) for key in CHAT[0])
    fields = [Field(name, DataType.string()) for name in ("from", "value")]
    chats = list_array(
        Array([0, len(CHAT)], DataType.int32()), struct_array([roles, contents], fields=fields)
    )
    (path := tmp_path / "data.parquet").write_bytes(WRITERS[".parquet"]({"conversations": chats}))
    assert evaluate_file(model, path).json["loss"] == chat_loss


def test_chats_in_memory_train_as_their_file_does(model):
    chats = [json.loads(line) for line in model.with_name("chats.jsonl").read_text().splitlines()]
    overrides = {"model.save_path": None}
    expected = Model.load(model, overrides).train(epochs=2).train.loss
    for data in (chats, (chat["messages"] for chat in chats)):
        assert Model.load(model, overrides).train(data, epochs=2).train.loss == expected
    with pytest.raises(InputError, match="row 2: 'note' would not be learned"):
        Model.load(model, overrides).train([chats[0], ALPACA | {"note": "x"}])


def test_json_in_a_cell_stays_text_and_an_empty_answer_is_counted(model, tmp_path):
    answer = '[{"room": "hall"}]'
    (path := tmp_path / "data.csv").write_bytes(
        WRITERS[".csv"]({"question": ["a", "b"], "answer": [answer, ""]})
    )
    result = evaluate_file(model, path)
    assert (result.json["tokens"], result.json["skipped_rows"]) == (len(answer) + 1, 1)
    assert "the first at row 3, where 'answer' is empty" in result.err


def test_each_file_of_a_directory_is_a_document(model, tmp_path):
    (tmp_path / "more").mkdir()
    for name, text in {"a.md": "# xy", "more/b.TXT": "xyz", "c.png": "", ".hidden.md": "x"}.items():
        (tmp_path / name).write_text(text)
    result = evaluate_file(model, tmp_path)
    assert (result.json["samples"], result.json["tokens"]) == (2, 7)
    assert "passed over 1 file(s)" in result.err and "c.png" in result.err
