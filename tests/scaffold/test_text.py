"""`init` for a language model: the roles of the columns, preferences, and `--chat-template`."""

import json

import pytest

from nntrainer_cli.config.model_file import read_model_file
from nntrainer_cli.data.tokenizer import Tokenizer
from tests.data.sources.formats import WRITERS
from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import checkpoint, imported
from tests.support import nntrainer


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return imported(tmp_path_factory.mktemp("init"))


def run_init(base, directory, names, *options, status=0, title=b""):
    """The columns `id` and `score` hold numbers, and all others text."""
    columns = {
        name: [index if name in ("id", "score") else f"{name} {index}" for index in range(6)]
        for name in names.split()
    }
    (path := directory / "data.csv").write_bytes(title + WRITERS[".csv"](columns))
    return nntrainer("init", path, "--from", base, "-o", directory / "run", *options, status=status)


def read_data_keys(directory):
    entries = read_model_file(directory / "run/model.ini").data["train"].entries
    return {key: entry.text for key, entry in entries.items() if key not in ("type", "path", "valid_split")}


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        ("output input instruction", "", {"prompt": "instruction, input", "completion": "output"}),
        ("id Frage Antwort score", "", {"prompt": "Frage", "completion": "Antwort", "ignore": "id, score"}),
        ("a b", "--label a", {"prompt": "b", "completion": "a"}),
        ("text summary", "--label summary", {"prompt": "text", "completion": "summary"}),
        ("source target", "", {"prompt": "source", "completion": "target"}),
        ("id body", "", {"text": "body", "ignore": "id"}),
        ("id text", "", {"text": "text", "ignore": "id"}),
        (
            "a b c d",
            "--label d --set train_set.prompt=b,a",
            {"prompt": "b,a", "completion": "d", "ignore": "c"},
        ),
        (
            "problem answer solution",
            "--label solution",
            {"prompt": "problem", "completion": "solution", "ignore": "answer"},
        ),
        (
            "prompt chosen rejected",
            "--label chosen",
            {"prompt": "prompt", "completion": "chosen", "ignore": "rejected"},
        ),
    ],
)
def test_the_roles_of_the_columns_are_written(base, tmp_path, names, options, expected):
    run_init(base, tmp_path, names, *options.split())
    assert read_data_keys(tmp_path) == expected


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ("a b c", "", "which of the columns a, b, c is the prompt and which the completion"),
        ("a b c", "--label c", "which of the columns a, b is the prompt; pass --set train_set.prompt"),
        ("problem answer solution", "", "both 'answer' and 'solution' could be the completion"),
        ("question answer notes", "", "'notes' would not be learned"),
        ("question answer", "--label answr", "has no column 'answr'; did you mean 'answer'"),
        ("a b c", "--task preference", "has no columns 'chosen' and 'rejected' among a, b, c"),
    ],
)
def test_an_ambiguous_table_is_rejected_with_the_cause(base, tmp_path, names, options, message):
    assert message in run_init(base, tmp_path, names, *options.split(), status=2).err


def test_a_title_is_skipped_and_a_guess_by_order_is_warned_of(base, tmp_path):
    result = run_init(base, tmp_path, "q a", title=b"Questions\n\n")
    assert "6 samples" in result.out and "by their order, 'q' is the prompt" in result.err


def test_a_file_without_records_is_rejected(base, tmp_path):
    (path := tmp_path / "empty.jsonl").touch()
    assert "holds no text" in nntrainer("init", path, "--from", base, "-o", tmp_path / "run", status=2).err


@pytest.mark.parametrize(
    ("names", "options"),
    [
        ("question chosen rejected", ""),
        ("q good bad", "--task preference --label good --set train_set.rejected=bad"),
    ],
)
def test_preferences_are_trained_by_dpo(base, tmp_path, names, options):
    run_init(base, tmp_path, names, *options.split(), "--set", "model.epochs=1")
    assert read_data_keys(tmp_path)["prompt"] == names.split()[0]
    nntrainer("train", tmp_path / "run/model.ini")
    assert nntrainer("eval", tmp_path / "run/model.ini", "--json").json["reward_accuracy"] == 1


def test_preferences_continue_from_a_tuned_adapter(base, tmp_path):
    run_init(base, tmp_path, "q a", "--set", "model.lora_rank=3", "--set", "model.lora_targets=v_proj")
    nntrainer("train", tmp_path / "run/model.ini", "--steps", 2)
    (directory := tmp_path / "dpo").mkdir()
    assert "export it with --format hf" in run_init(tmp_path / "run", directory, "q a", status=2).err
    run_init(tmp_path / "run", directory, "prompt chosen rejected")
    options = "--weights", tmp_path / "run/model.safetensors", "--json"
    assert nntrainer("eval", directory / "run/model.ini", *options).json["reward_margin"] == 0


def test_preferences_may_be_longer_than_the_samples_of_their_adapter(base, tmp_path):
    run_init(base, tmp_path, "q a", "--set", "model.max_length=40")
    nntrainer("train", tmp_path / "run/model.ini", "--steps", 1)
    (directory := tmp_path / "dpo").mkdir()
    run_init(tmp_path / "run", directory, "prompt chosen rejected")
    settings = read_model_file(directory / "run/model.ini").settings
    assert settings.max_length == read_model_file(base).settings.max_length > 40


def test_a_directory_of_text_files_is_recognised_unless_it_is_mostly_tables(base, tmp_path):
    (data := tmp_path / "notes").mkdir()
    for index in range(4):
        (data / f"{index}.md").write_text(f"# Note {index}")
    arguments = "init", data, "--from", base, "-o", tmp_path / "run", "--force"
    assert "continue the text" in nntrainer(*arguments).out
    (data / "part-0.jsonl").write_text('{"text": "a"}\n' * 9)
    assert "holds more in tables" in nntrainer(*arguments, status=2).err


@pytest.fixture(scope="module")
def plain_checkpoint(tmp_path_factory):
    directory = checkpoint(tmp_path_factory.mktemp("plain"))
    tiny.update_json(directory / "tokenizer_config.json", chat_template=None)
    return directory


@pytest.mark.parametrize("source_name", ["model.ini", ".", "tokenizer_config.json"])
def test_the_template_of_another_model_is_stored(base, plain_checkpoint, tmp_path, source_name):
    assert not run_init(
        plain_checkpoint, tmp_path, "question answer", "--chat-template", base.parent / source_name
    ).err
    model = tmp_path / "run/model.ini"
    assert Tokenizer(read_model_file(model).settings.tokenizer, 0).template == tiny.TEMPLATE
    assert "<|start|>assistant\n[[answer 0<|end|>]]" in nntrainer("check", model, "--sample", 1).out


@pytest.mark.parametrize("terminator", ["<|start|>", "<|im_end|>"], ids=["special_token", "unknown_tag"])
def test_generation_and_exports_use_a_template_file(plain_checkpoint, tmp_path, terminator):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}END{% endfor %}"
    (path := tmp_path / "t.jinja").write_text(template.replace("END", terminator))
    assert (
        f"does not stop at {terminator!r}"
        in run_init(plain_checkpoint, tmp_path, "q a", "--chat-template", path).err
    )
    model = tmp_path / "run/model.ini"
    nntrainer("train", model, "--steps", 1)
    assert (
        nntrainer("generate", model, "x", "--max-tokens", 1, "--json").json["prompt_tokens"]
        == len("user: x") + 1
    )
    for format_name in ("hf", "peft"):
        nntrainer("export", model, "-o", tmp_path / format_name, "--format", format_name)
        tokenizer = Tokenizer(tmp_path / format_name, tiny.VOCABULARY)
        assert (tokenizer.template, tokenizer.stop_tokens) == (template.replace("END", "<|end|>"), (0,))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jinja", "chatml", "does not write the messages"),
        ("t.jinja", "{% if %}", "t.jinja: failed"),
        ("t.jinja", "{{ messages[-1].content }}", "ends an answer with no token"),
        ("t.jinja", "{{ messages[-1].content }} END", "with 'END', which is no stop token"),
        ("t.json", json.dumps({}), "has no chat template"),
    ],
)
def test_a_bad_template_is_rejected(base, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    assert message in run_init(base, tmp_path, "q a", "--chat-template", tmp_path / name, status=2).err
