"""The ASGI application: it checks a request, receives its body, and sends what the service writes."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Mapping, Sized
from functools import partial
from typing import Any

from nntrainer_cli.config.values import format_size
from nntrainer_cli.errors import suggest
from nntrainer_cli.server.errors import ErrorReporter, HttpError
from nntrainer_cli.server.guard import Guard, Headers
from nntrainer_cli.server.job import Job
from nntrainer_cli.server.limits import CHUNK_BYTES
from nntrainer_cli.server.model_thread import ModelThread
from nntrainer_cli.server.openapi import create_document
from nntrainer_cli.server.service import Service

type Message = Mapping[str, Any]
type Receive = Callable[[], Awaitable[Message]]
type Send = Callable[[Message], Awaitable[None]]
type HeaderList = list[tuple[bytes, bytes]]

_JSON_HEADER = (b"content-type", b"application/json")
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_HEADERS_BY_STATUS = {401: [(b"www-authenticate", b"Bearer")], 429: [(b"retry-after", b"1")]}


class _Response:
    __slots__ = ("_send", "headers", "is_started")

    def __init__(self, send: Send) -> None:
        self._send, self.is_started = send, False
        self.headers: HeaderList = []

    def start(self, status: int, *headers: tuple[bytes, bytes]) -> Awaitable[None]:
        self.is_started = True
        return self._send(
            {"type": "http.response.start", "status": status, "headers": (*headers, *self.headers)}
        )

    def start_json(self, status: int, size_bytes: int) -> Awaitable[None]:
        return self.start(status, _JSON_HEADER, (b"content-length", b"%d" % size_bytes))

    def write(self, body: bytes, has_more: bool = False) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": body, "more_body": has_more})


class Application:
    def __init__(
        self, service: Service, thread: ModelThread, guard: Guard, reporter: ErrorReporter, connections: Sized
    ) -> None:
        self._connections = connections
        self._service, self._thread, self._guard, self._reporter = service, thread, guard, reporter
        self._limits = service.options.limits
        self._request_count = 0
        self._weights_version = 0
        #: The body of each GET route.
        self._documents: dict[str, bytes] = {}

    def update_documents(self) -> None:
        """Describe the weights that the service has just been bound to."""
        self._weights_version += 1
        name = self._service.options.name
        model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "nntrainer"}
        documents = {
            "/health": {"status": "ok", "weights_version": self._weights_version},
            "/v1/models": {"object": "list", "data": [model]},
            f"/v1/models/{name}": model,
            "/openapi.json": create_document(
                name, self._service.describe_operations(), self._guard.requires_key
            ),
        }
        self._documents = {path: json.dumps(document).encode() for path, document in documents.items()}

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        response, headers, path = _Response(send), dict(scope["headers"]), scope["path"]
        try:
            if origin := self._guard.check_sender(headers):
                response.headers += [(b"access-control-allow-origin", origin), (b"vary", b"origin")]
                if scope["method"] == "OPTIONS":
                    await _send_preflight(headers, response)
                    return
            if path != "/health":
                self._guard.check_key(headers)
            if scope["method"] == "POST" and path in self._service.paths:
                await self._handle_job(self._create_job(scope, headers), receive, response)
            else:
                await _send_document(self._get_document(scope["method"], path, response), response)
        except Exception as exception:
            error = self._reporter.convert_error(exception, {})
            if not response.is_started:
                await _send_error(error, response)

    def _get_document(self, method: str, path: str, response: _Response) -> bytes:
        document = self._documents.get(path)
        if document and method in ("GET", "HEAD"):
            return document
        if not document and path not in self._service.paths:
            hint = suggest(path, (*self._documents, *self._service.paths))
            raise HttpError(404, f"this model has no route {path!r:.100}; {hint}", code="not_found")
        allowed = "GET" if document else "POST"
        response.headers.append((b"allow", allowed.encode()))
        raise HttpError(405, f"{path} takes {allowed}, not {method}")

    def _create_job(self, scope: Message, headers: Headers) -> Job:
        if (encoding := headers.get(b"content-encoding", b"identity").lower()) != b"identity":
            name = encoding.decode("latin-1")
            raise HttpError(415, f"Content-Encoding {name!r:.40} is not accepted; send the body uncompressed")
        self._check_body_size(int(headers.get(b"content-length", 0)))
        if self._request_count >= self._limits.max_requests:
            message = f"the queue is full, with {self._request_count} requests; try again"
            raise HttpError(429, message, code="queue_full")
        content_type = headers.get(b"content-type", b"application/json")[:256].decode("latin-1")
        return Job(scope["path"], content_type, self._limits, self._reporter)

    def _check_body_size(self, size_bytes: int) -> None:
        if size_bytes > (max_bytes := self._limits.max_body_bytes):
            limit = f"{format_size(max_bytes)} ({max_bytes} bytes)"
            raise HttpError(413, f"the body is past the limit of {limit}; see the option --max-body-size")

    async def _handle_job(self, job: Job, receive: Receive, response: _Response) -> None:
        self._request_count += 1
        try:
            while True:
                message = await receive()
                if message["type"] == "http.disconnect":
                    return
                self._check_body_size(job.body.size_bytes + len(message["body"]))
                job.body.write(message["body"])
                if not message["more_body"]:
                    break
            self._thread.submit(job)
            if len(self._connections) > 1:
                await asyncio.sleep(0)  # The other requests that have arrived join the batch.
            self._thread.dispatch()
            if job.is_finished and job.response.is_in_memory and not (job.error or job.is_stream):
                await response.start_json(200, job.response.size_bytes)
                await response.write(job.response.read_chunk(0))
            else:
                await _relay_response(job, receive, response)
        finally:
            self._request_count -= 1
            job.is_cancelled = True
            job.body.close()
            job.response.close()


async def _relay_response(job: Job, receive: Receive, response: _Response) -> None:
    """Send what the model thread writes. It returns only when `job` has finished, so that the queue stays bounded."""
    updated = asyncio.Event()
    wake = partial(asyncio.get_running_loop().call_soon_threadsafe, updated.set)
    watcher = asyncio.create_task(_cancel_on_disconnect(job, receive))
    sent_bytes, is_finished = 0, False
    try:
        while not is_finished:
            updated.clear()
            job.on_update = wake
            is_finished = job.is_finished
            if job.is_stream and not response.is_started:
                await response.start(200, *_STREAM_HEADERS)
            elif is_finished and not job.is_stream:
                if job.error:
                    await _send_error(job.error, response)
                    return
                await response.start_json(200, job.response.size_bytes)
            while response.is_started and sent_bytes < job.response.size_bytes and not job.is_cancelled:
                chunk = job.response.read_chunk(sent_bytes)
                sent_bytes += len(chunk)
                await response.write(chunk, has_more=True)
            if not is_finished:
                await updated.wait()
        if not job.is_cancelled:
            await response.write(b"data: %b\n\n" % job.error.to_json() if job.error else b"")
    finally:
        job.on_update = None
        watcher.cancel()


async def _cancel_on_disconnect(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.is_cancelled = True


async def _send_document(body: bytes, response: _Response, status: int = 200) -> None:
    await response.start_json(status, len(body))
    for start in range(0, len(body), CHUNK_BYTES):
        await response.write(body[start : start + CHUNK_BYTES], start + CHUNK_BYTES < len(body))


async def _send_error(error: HttpError, response: _Response) -> None:
    response.headers += _HEADERS_BY_STATUS.get(error.status, ())
    await _send_document(error.to_json(), response, error.status)


async def _send_preflight(headers: Headers, response: _Response) -> None:
    await response.start(
        204,
        (b"access-control-allow-methods", b"GET, POST"),
        (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"")[:1024]),
        (b"access-control-max-age", b"600"),
    )
    await response.write(b"")
