"""The server's life: planning, listening, serving, and finishing what is running."""

import asyncio
import gc
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType
from typing import Any, cast

import uvicorn

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data.disk_arrays import get_spool_directory
from nntrainer_cli.engines.target import Target
from nntrainer_cli.errors import InputError, RunError
from nntrainer_cli.jobs.persistence.weights import default_weights, trained_weights
from nntrainer_cli.memory.plan import MemoryOptions, Plan, make_plan
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.server.application import Application
from nntrainer_cli.server.connections import ConnectionPool
from nntrainer_cli.server.errors import ErrorReporter
from nntrainer_cli.server.guard import Guard
from nntrainer_cli.server.limits import MAX_REJECTED_CONNECTIONS, Limits
from nntrainer_cli.server.model_thread import ModelThread
from nntrainer_cli.server.registry import create_service
from nntrainer_cli.server.reloading import WeightWatcher
from nntrainer_cli.server.service import ServiceOptions

_LISTEN_BACKLOG = 512


def resolve_address(host: str) -> str:
    """Return the IP address of `host`, of version 4 if it has one."""
    try:
        addresses = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {host!r}: {getattr(error, 'strerror', error)}") from None
    return str(min(addresses, key=lambda each: each[0] != socket.AF_INET)[4][0])


def bind_socket(address: str, port: int) -> socket.socket:
    """Reserve the port. Connections are refused until the model is loaded."""
    listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((address, port))
    except OSError as error:
        listener.close()
        raise RunError(f"cannot listen on {address}, port {port}: {error.strerror}") from None
    return listener


def _raise_file_limit(limits: Limits) -> None:
    """A request may have a temporary file for its body, and one for its response."""
    needed = (
        limits.max_connections + MAX_REJECTED_CONNECTIONS + _LISTEN_BACKLOG + 2 * limits.max_requests + 64
    )
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < needed:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))


def _list_private_directories(model: CompiledModel, weights: Path | None) -> list[Path]:
    """Return the directories that a message about a request may name."""
    paths = [weights, *(each for each in vars(model.settings).values() if isinstance(each, Path))]
    paths += [backbone.weights for backbone in model.graph.pretrained]
    directories = [path if path.is_dir() else path.parent for path in filter(None, paths)]
    return [model.file.path.parent, Path.cwd(), Path(get_spool_directory()), *directories]


class _UvicornServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, pool: ConnectionPool, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._pool, self._on_ready = pool, on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._timeouts = asyncio.create_task(self._pool.enforce_timeouts())
        gc.freeze()
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn would raise the signal again after a clean shutdown. A second signal cancels what is running."""
        if self.should_exit:
            signal.signal(sig, signal.SIG_DFL)
            signal.raise_signal(sig)
        self.should_exit = True


class Server:
    """`weights` is a file to use instead of the one that training saves. `log` takes the lines for the operator."""

    def __init__(
        self,
        model: CompiledModel,
        options: ServiceOptions,
        weights: Path | None,
        reloads: bool,
        log: Callable[[str], None],
    ) -> None:
        self._service = create_service(model, options)
        self._watcher = WeightWatcher(model, weights, log) if reloads else None
        path = weights or default_weights(model)
        self._reporter = ErrorReporter(_list_private_directories(model, path), log)
        self.weights = (
            self._watcher.load_copy(path) if self._watcher and path else trained_weights(model, path)
        )

    def create_plan(self, target: Target) -> Plan:
        service = self._service
        memory_overheads = [*self.weights.memory_overheads, *service.options.limits.estimate_memory()]
        if self._watcher:
            memory_overheads.append(self._watcher.estimate_memory())

        def plan_workload(workload: Workload, memory_options: MemoryOptions) -> Plan:
            return make_plan(service.model, workload.needing(*memory_overheads), target, memory_options)

        return service.create_plan(self.weights.preprocessing, plan_workload)

    def serve(self, run: Run, listener: socket.socket, guard: Guard, on_ready: Callable[[], None]) -> None:
        """Answer requests until SIGTERM or SIGINT, and then finish those that have begun."""
        service, limits = self._service, self._service.options.limits
        thread, pool = ModelThread(service), ConnectionPool(limits)
        application = Application(service, thread, guard, self._reporter, pool.accepted)

        def bind_service() -> None:
            service.bind(run)
            application.update_documents()

        run.allocate()
        bind_service()
        _raise_file_limit(limits)
        config = uvicorn.Config(
            application,
            loop="uvloop",
            http=cast(Any, pool.create_connection),
            ws="none",
            lifespan="off",
            interface="asgi3",
            backlog=_LISTEN_BACKLOG,
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
        )
        with ExitStack() as threads:
            thread.start()
            threads.callback(thread.stop)
            if self._watcher:
                self._watcher.start(run, self.weights, service, thread, bind_service)
                threads.callback(self._watcher.stop)
            del self.weights  # Their copy is deleted when they are replaced.
            _UvicornServer(config, pool, on_ready).run([listener])
