"""`nntrainer serve`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from nntrainer_cli.cli.options import COUNT, FILE, SIZE, Common, model_argument, run_options, weights_option
from nntrainer_cli.cli.output import print_diagnostic, print_json
from nntrainer_cli.config.limits import MAX_INTEGER
from nntrainer_cli.errors import BudgetError, InputError
from nntrainer_cli.server import API_KEY_VARIABLE
from nntrainer_cli.server.limits import BUDGETED_LIMITS, CHUNK_BYTES, Limits
from nntrainer_cli.system.extras import require_extra
from nntrainer_cli.tasks.outputs import OutputOptions


@click.command("serve")
@model_argument
@weights_option
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    metavar="N",
    help="Listen on this port, where 0 selects a free one. The default is 8000.",
)
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    help="Listen on this address. The default is 127.0.0.1, and any but a loopback address requires an API key.",
)
@click.option(
    "--api-key-file",
    type=FILE,
    help=f"Require the API key in this file. The default is the environment variable {API_KEY_VARIABLE}.",
)
@click.option(
    "--allow-host",
    "hosts",
    multiple=True,
    metavar="NAME",
    help="Accept this name in the Host header. This option can be repeated.",
)
@click.option(
    "--allow-origin",
    "origins",
    multiple=True,
    metavar="URL",
    help="Accept requests from web pages of this origin, with CORS headers. This option can be repeated.",
)
@click.option("--name", help="Call the model by this id. The default is the name of its file or directory.")
@click.option(
    "--top", type=COUNT, metavar="K", help="Return the K most probable classes instead of all outputs."
)
@click.option(
    "--embeddings",
    is_flag=True,
    help="Return the embedding that the model's head reads, instead of the predictions.",
)
@click.option(
    "--context-length",
    type=click.IntRange(2, MAX_INTEGER),
    metavar="N",
    help="Limit a language model's prompt with its completion to N tokens. The default is at most 4096.",
)
@click.option("--no-reload", is_flag=True, help="Keep the first weights when their file changes.")
@click.option(
    "--max-connections",
    type=COUNT,
    metavar="N",
    help="Answer 503 beyond N connections. The default is 512, or 128 under a memory budget.",
)
@click.option(
    "--max-requests",
    type=COUNT,
    metavar="N",
    help="Answer 429 beyond N queued or running requests. The default is 256, or 64 under a memory budget.",
)
@click.option(
    "--max-body-size",
    "max_body_bytes",
    type=SIZE,
    help="Answer 413 to a body over this size. The default is 64MiB.",
)
@click.option(
    "--max-json-size",
    "max_json_bytes",
    type=SIZE,
    help="Answer 413 to JSON over this size, except a list of rows. The default is 8MiB, or 1MiB under a budget.",
)
@click.option(
    "--timeout",
    "timeout_seconds",
    type=COUNT,
    metavar="SECONDS",
    help="Disconnect a client that is idle or stalled for this long. The default is 30.",
)
@run_options
def command(
    common: Common,
    model: Path,
    weights: Path | None,
    port: int,
    host: str,
    api_key_file: Path | None,
    hosts: tuple[str, ...],
    origins: tuple[str, ...],
    name: str | None,
    top: int | None,
    embeddings: bool,
    context_length: int | None,
    no_reload: bool,
    **limit_options: Any,
) -> None:
    """Serve a model over HTTP: predictions at /predict, and OpenAI's protocol under /v1."""
    for module in ("uvicorn", "uvloop", "httptools", "multipart"):
        require_extra(module)
    if embeddings and top:
        raise click.UsageError("--embeddings excludes --top")
    compiled = common.compile(model)
    if context_length:
        compiled.require_text_settings("--context-length needs a language model")
    target, memory_options = common.target(compiled), common.memory_options(compiled)
    # `common` has measured the process by now. The estimate has a fixed size for these modules.
    from nntrainer_cli.server.guard import Guard
    from nntrainer_cli.server.process import Server, bind_socket, resolve_address
    from nntrainer_cli.server.service import ServiceOptions

    address = resolve_address(host)
    guard = Guard(address, _read_api_key(api_key_file), (host, *hosts), origins)
    with bind_socket(address, port) as listener:
        options = ServiceOptions(
            name or _get_default_name(model),
            common.seed,
            memory_options,
            common.batch_size,
            _create_limits(memory_options.budget_bytes is not None, limit_options),
            OutputOptions(top, embeddings),
            context_length,
        )
        server = Server(compiled, options, weights, not no_reload, print_diagnostic)
        try:
            run = common.begin(server.create_plan(target), server.weights)
        except BudgetError as error:
            raise BudgetError(
                f"{error}\n  - {options.limits.describe_memory()}", error.minimum_budget_bytes
            ) from None

        def report_ready() -> None:
            url = _format_url(*listener.getsockname()[:2])
            print_diagnostic(f"serving {options.name} at {url}")
            if common.as_json:
                peak_bytes = run.plan.layout.predicted_peak_rss_bytes
                print_json({"url": url, "model": options.name, "predicted_peak_rss_bytes": peak_bytes})

        server.serve(run, listener, guard, report_ready)


def _read_api_key(path: Path | None) -> str | None:
    if path is None:
        return os.environ.get(API_KEY_VARIABLE, "").strip() or None
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            key = file.read(CHUNK_BYTES).strip()
    except OSError as error:
        raise InputError(f"--api-key-file {path}: {error.strerror}") from None
    if not key:
        raise InputError(f"--api-key-file {path}: the file is empty")
    return key


def _create_limits(is_budgeted: bool, options: dict[str, int | None]) -> Limits:
    provided = {name: value for name, value in options.items() if value is not None}
    limits = replace(BUDGETED_LIMITS if is_budgeted else Limits(), **provided)
    if not (limits.max_body_bytes and limits.max_json_bytes):
        raise click.UsageError("--max-body-size and --max-json-size must be above 0")
    return limits


def _get_default_name(model: Path) -> str:
    """`init` and `import` call every file model.ini, so its directory tells the models apart."""
    path = Path(os.path.abspath(model))
    return path.parent.name or path.stem if path.stem == "model" else path.stem


def _format_url(address: str, port: int) -> str:
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
