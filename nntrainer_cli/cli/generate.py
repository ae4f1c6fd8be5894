"""`nntrainer generate`."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from nntrainer_cli.cli.generate_session import HINT_BY_STOP_REASON, Session
from nntrainer_cli.cli.options import COUNT, FILE, Common, model_argument, run_options, weights_option
from nntrainer_cli.cli.output import print_diagnostic, print_fragment
from nntrainer_cli.config.limits import MAX_INTEGER
from nntrainer_cli.data.tokenizer import read_json, read_json_value
from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.jobs.generate import (
    ContextLengthError,
    GenerationSettings,
)
from nntrainer_cli.jobs.generation.request import DEFAULT_MAX_TOKENS, Generation
from nntrainer_cli.jobs.generation.tools import Tools, create_message_call, get_tool_schemas, parse_tools

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


@click.command("generate")
@model_argument
@click.argument(
    "prompt",
    required=False,
    help="Generate a completion of this text, or of all of standard input for `-`. Without it, standard input is "
    "read as a conversation.",
)
@weights_option
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@click.option("--system", metavar="TEXT", help="Start the chat with this system message.")
@click.option(
    "--max-tokens",
    type=COUNT,
    default=DEFAULT_MAX_TOKENS,
    metavar="N",
    help="Generate at most N tokens for each completion. The default is 256.",
)
@click.option(
    "--context-length",
    type=click.IntRange(2, MAX_INTEGER),
    metavar="N",
    help="Limit a prompt with its completion to N tokens. The default is the model's number of positions, and at "
    "most 4096 in a conversation.",
)
@click.option(
    "--stop",
    "stop_strings",
    multiple=True,
    metavar="TEXT",
    help="End a completion before TEXT, in which \\n is a line break. This option can be repeated.",
)
@click.option(
    "--tools", "tools_path", type=FILE, help="Offer the tools of this JSON file, and report their calls."
)
@click.option(
    "--json-schema", "schema_path", type=FILE, help="Generate JSON that follows the schema in this file."
)
@click.option(
    "--prompts",
    "prompts_path",
    type=FILE,
    help="Complete each line or record of this file, --batch-size of them at a time (16 by default).",
)
@click.option(
    "--temperature",
    type=float,
    metavar="T",
    help="Sample at temperature T, where 0 selects greedy decoding. The default is the model's value.",
)
@click.option("--top-k", type=int, metavar="K", help="Sample from the K most probable tokens.")
@click.option(
    "--top-p",
    type=float,
    metavar="P",
    help="Sample from the most probable tokens whose cumulative probability reaches P.",
)
@click.option(
    "--repetition-penalty",
    type=float,
    metavar="R",
    help="Penalise tokens that have already occurred. A value above 1 makes them less probable.",
)
@run_options
def command(
    common: Common,
    model: Path,
    prompt: str | None,
    weights: Path | None,
    raw: bool,
    system: str | None,
    max_tokens: int,
    context_length: int | None,
    stop_strings: tuple[str, ...],
    tools_path: Path | None,
    schema_path: Path | None,
    prompts_path: Path | None,
    **sampling: Any,
) -> None:
    """Answer a prompt with a language model. Without one, each line of the input is a turn of a conversation."""
    if prompts_path and prompt is not None:
        raise click.UsageError("--prompts cannot go with a PROMPT")
    if common.batch_size and not prompts_path:
        warn("--batch-size has no effect on generate without --prompts")
    settings = GenerationSettings(
        raw,
        max_tokens,
        sampling,
        common.seed,
        [re.sub(r"\\([nrt\\])", lambda match: _ESCAPES[match[1]], each) for each in stop_strings],
        _read_tools(tools_path) if tools_path else (),
        json_schema=read_json(schema_path) if schema_path else None,
    )
    session = Session(common, model, weights, settings, system, context_length)
    if prompts_path:
        _complete_file(session, prompts_path)
    elif prompt is None:
        _run_conversation(session)
    else:
        encoded = session.encode(_read_all(session.max_characters) if prompt == "-" else prompt)
        generator = session.create_generator(len(encoded.token_ids))
        session.complete(generator, encoded)


def _read_tools(path: Path) -> Tools:
    value = read_json_value(path)
    try:
        return parse_tools(value)
    except InputError as error:
        raise InputError(error.cause, location=path) from None


def _complete_file(session: Session, path: Path) -> None:
    """All prompts are checked and tokenized into a temporary file first, which gives the size of the KV cache."""
    from nntrainer_cli.data.object_spool import ObjectSpool
    from nntrainer_cli.jobs.generation.prompt_file import (
        estimate_reader_bytes,
        parse_prompt_entry,
        read_prompt_entries,
    )

    with ExitStack() as files:
        spool, prompt_count, max_length, cut_count = ObjectSpool(files), 0, 0, 0
        for number, entry in read_prompt_entries(path):
            try:
                record = parse_prompt_entry(entry)
                prompt = session.encode(record.prompt, record.tools, record.template_variables)
            except InputError as error:
                raise InputError(str(error), location=f"{path}:{number}") from None
            schemas = get_tool_schemas(record.tools or session.settings.tools)
            seed = session.settings.seed if record.seed is None else record.seed
            spool.append({"prompt": prompt, "tool_schemas": schemas, "seed": seed})
            prompt_count, max_length = prompt_count + 1, max(max_length, len(prompt.token_ids))
        if not prompt_count:
            raise InputError("has no prompts", location=path)
        generator = session.create_generator(max_length, prompt_count, estimate_reader_bytes(path))
        for result in generator.generate_all(replace(session.request, **fields) for fields in spool):
            print_fragment(_format_line(result, session.common.as_json) + "\n")
            cut_count += result.stopped_by in HINT_BY_STOP_REASON
    if cut_count and not session.common.as_json:
        print_diagnostic(f"note: {cut_count} of {prompt_count} completions were cut off; --json tells which")


def _format_line(result: Generation, as_json: bool) -> str:
    if as_json:
        return json.dumps(result.to_json())
    return result.text.replace("\n", "\\n") + (json.dumps(result.tool_calls) if result.tool_calls else "")


def _run_conversation(session: Session) -> None:
    generator = session.create_generator()
    #: A user's message and its answer for each turn.
    history: list[dict[str, Any]] = []
    capacity = generator.context_length - min(session.settings.max_tokens, generator.context_length // 4)
    for line in _read_lines(session.max_characters):
        message = {"role": "user", "content": line}
        try:
            if len(line) > session.max_characters:
                raise ContextLengthError(
                    f"over {session.max_characters} characters", generator.context_length
                )
            prompt = session.encode(line)
        except InputError as error:
            if not _is_typed():
                raise
            print_diagnostic(f"error: {error}")  # who is typing can try again
            continue
        while history:
            with suppress(ContextLengthError):
                if len((whole := session.encode([*history, message])).token_ids) <= capacity:
                    prompt = whole
                    break
            del history[:2]
            print_diagnostic("note: the conversation has filled the context, so its oldest turn is forgotten")
        result = session.complete(generator, prompt)
        if session.is_chat:
            calls = [create_message_call(call) for call in result.tool_calls]
            history += [message, {"role": "assistant", "content": result.text, "tool_calls": calls or None}]


def _read_all(max_characters: int) -> str:
    """Return standard input without its last line break. A longer text is cut to just over `max_characters`."""
    with _decoding_input():
        text = sys.stdin.read(2 * max_characters + 8).removeprefix("\ufeff").replace("\r\n", "\n")
    if not text.strip():
        raise InputError("standard input is empty; expected a prompt")
    return text.removesuffix("\n")


def _is_typed() -> bool:
    return sys.stdin.isatty()


def _read_lines(max_characters: int) -> Iterator[str]:
    """Yield the input's lines, except blank ones. A longer line is truncated to just over `max_characters`."""
    read_limit = max_characters + len("\r\n")
    while True:
        if _is_typed():
            click.echo("> ", nl=False, err=True)
        if not (chunk := _read_chunk(read_limit)):
            return
        line = chunk.rstrip("\r\n")
        if line.strip() or len(line) > max_characters:
            yield line
        while len(chunk) == read_limit and not chunk.endswith("\n"):  # discard the rest of a truncated line
            chunk = _read_chunk(read_limit)


def _read_chunk(max_characters: int) -> str:
    with _decoding_input():
        return sys.stdin.readline(max_characters)


@contextmanager
def _decoding_input() -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise InputError(f"the input is not {sys.stdin.encoding} text") from None
