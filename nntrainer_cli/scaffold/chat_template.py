"""`--chat-template`: a copy of a model's tokenizer files with another chat template.

The new model file names the copy as its `tokenizer`, so generation, the server and the exports all use the template.
"""

import json
import re
from pathlib import Path

from nntrainer_cli.config.model_file import read_model_file
from nntrainer_cli.data.chat_messages import PLACEHOLDER
from nntrainer_cli.data.dataset import TextSettings
from nntrainer_cli.data.tokenizer import TOKENIZER_FILES, TOOL_TEMPLATE_FILE, Tokenizer, read_bytes, read_json
from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.formats.atomic import copy_file, get_staged_path, remove_file, write_file
from nntrainer_cli.interchange.files import check_targets
from nntrainer_cli.interchange.registry import HUB_PREFIX
from nntrainer_cli.scaffold.request import Request

_TEMPLATE_FILE, _SETTINGS_FILE = "chat_template.jinja", "tokenizer_config.json"
_PROBE_CHAT = ({"role": "user", "content": "a"}, {"role": "assistant", "content": PLACEHOLDER})


def _open_source(source: str) -> Tokenizer:
    """Return a tokenizer, of which only the templates may be used, for a file or a model."""
    if source.startswith(HUB_PREFIX):
        from nntrainer_cli.interchange.huggingface.hub import download_files

        names = _SETTINGS_FILE, _TEMPLATE_FILE, TOOL_TEMPLATE_FILE
        return Tokenizer(download_files(source.removeprefix(HUB_PREFIX), *names), 0)
    path = Path(source)
    if (
        model_path := path / "model.ini" if path.is_dir() else path
    ).suffix.lower() == ".ini" and model_path.exists():
        return Tokenizer(read_model_file(model_path).settings.tokenizer or model_path.parent, 0)
    if path.is_dir():
        return Tokenizer(path, 0)
    try:
        text = (
            read_json(path).get("chat_template")
            if path.suffix.lower() == ".json"
            else read_bytes(path).decode("utf-8-sig")
        )
    except UnicodeError:
        raise InputError(
            f"--chat-template {source}: is not UTF-8 text; expected a Jinja file or a model"
        ) from None
    tokenizer = Tokenizer(path, 0)  # No template file can lie under the path of a file.
    tokenizer.settings = {"chat_template": text}
    return tokenizer


def _create_terminator_error(source: str, terminator_description: str) -> InputError:
    return InputError(
        f"--chat-template {source}: ends an answer with {terminator_description}, so generation would not stop; "
        "write {{ eos_token }} after each assistant message"
    )


def _find_terminator(tokenizer: Tokenizer, source: str) -> str:
    """Return the first word or tag that the template of `tokenizer` writes after an answer."""
    try:
        _, answer, rest = tokenizer.render(_PROBE_CHAT).partition(PLACEHOLDER)
    except InputError as error:
        cause = error.cause.removeprefix(f"the chat template of {tokenizer.directory} ")
        raise InputError(f"--chat-template {source}: {cause}") from None
    if not answer:
        raise InputError(
            f"--chat-template {source}: is no chat template, since it does not write the messages"
        )
    if not (match := re.search(r"<[^<>]+>|\S+", rest)):
        raise _create_terminator_error(source, "no token")
    return match[0]


def write_tokenizer(request: Request, text: TextSettings) -> Path:
    """Stage the tokenizer of `text` with the template of `request`, and return its directory."""
    source_name, directory = request.chat_template or "", request.tokenizer_directory
    source, tokenizer = _open_source(source_name), Tokenizer(text.tokenizer, text.vocabulary)
    if not source.template:
        raise InputError(f"--chat-template {source_name}: has no chat template")
    templates = {"default": source.template} | (
        {"tool_use": source.tool_template} if source.tool_template else {}
    )
    tokenizer.template, tokenizer.tool_template = source.template, None
    terminator = _find_terminator(tokenizer, source_name)
    if not terminator.startswith(tokenizer.stop_texts):
        # Even if the tokenizer has the tag, the model has not learned to write it, and an adapter cannot teach that.
        if not (terminator.startswith("<") and terminator in source.template and tokenizer.stop_texts):
            raise _create_terminator_error(source_name, f"{terminator!r}, which is no stop token")
        stop_text = tokenizer.stop_texts[0]
        templates = {name: each.replace(terminator, stop_text) for name, each in templates.items()}
        warn(
            f"the model does not stop at {terminator!r}, so the chat template ends a turn with {stop_text!r}"
        )
    files = {}
    settings = {
        key: value for key, value in tokenizer.optional(_SETTINGS_FILE).items() if key != "chat_template"
    }
    if len(templates) > 1:
        settings["chat_template"] = [{"name": name, "template": each} for name, each in templates.items()]
    else:
        files[_TEMPLATE_FILE] = templates["default"]
    files[_SETTINGS_FILE] = json.dumps(settings, indent=2)
    check_targets([directory / name for name in TOKENIZER_FILES], None, [request.data], request.force)
    for name in TOKENIZER_FILES:
        if name in files:
            write_file(directory / name, files[name].encode())
        elif name != _TEMPLATE_FILE and (text.tokenizer / name).is_file():
            copy_file(text.tokenizer / name, directory / name)
        else:
            remove_file(directory / name)
    return get_staged_path(directory / _SETTINGS_FILE).parent
