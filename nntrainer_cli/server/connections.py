"""The bounds that uvicorn leaves to a reverse proxy: on connections, headers, buffers and slow clients."""

import asyncio
from time import perf_counter
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from nntrainer_cli.config.values import format_size
from nntrainer_cli.server.errors import HttpError
from nntrainer_cli.server.limits import (
    CHUNK_BYTES,
    MAX_HEADER_BYTES,
    MAX_HEADER_COUNT,
    MAX_REJECTED_CONNECTIONS,
    MAX_URL_BYTES,
    Limits,
)
from nntrainer_cli.server.polling import BusyPoller

#: How long a rejected connection stays open. Closing it with unread data would reset it, and discard the response.
_LINGER_SECONDS = 2
_HEADERS_TOO_LARGE = HttpError(
    431, f"the headers are past the limit of {MAX_HEADER_COUNT} lines or {format_size(MAX_HEADER_BYTES)}"
)
_MALFORMED_REQUEST = HttpError(400, "the request is not valid HTTP/1.1")
_URL_TOO_LONG = HttpError(414, f"the URL is past the limit of {format_size(MAX_URL_BYTES)}")


def _format_response(error: HttpError) -> bytes:
    body = error.to_json()
    headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n" % len(body)
    retry = b"retry-after: 1\r\n" if error.status == 503 else b""
    return b"".join((STATUS_LINE[error.status], headers, retry, b"\r\n", body))


class _JoiningTransport:
    """Holds back a response's headers until its body follows. A second packet costs a fifth of a small request."""

    __slots__ = ("_headers", "_transport", "close", "is_closing")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._headers = transport, b""
        self.close, self.is_closing = transport.close, transport.is_closing

    def write(self, data: bytes) -> None:
        if data.startswith(b"HTTP/1.1 200") and b"\r\ncontent-length:" in data:
            self._headers = data
        else:
            self._transport.write(self._headers + data)
            self._headers = b""


class _BoundedProtocol(HttpToolsProtocol):
    #: Since the client last made progress.
    waited_seconds = 0
    #: The bytes received since the last piece of a body, and the bytes of a body since the last progress.
    header_bytes = _body_bytes = 0
    #: Set by a limit that ends parsing.
    error: HttpError | None = None
    is_pipelined = False
    has_new_request = False

    @property
    def is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    @property
    def waits_for_client(self) -> bool:
        return self.is_idle or self.cycle.more_body or self.flow.write_paused

    def _reject(self, error: HttpError) -> None:
        """An exception in a callback stops the parser."""
        self.error = error
        raise ValueError(error.message)

    def data_received(self, data: bytes | memoryview) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            if not self.is_pipelined:
                self.error = self.error or _MALFORMED_REQUEST

    def _decline_upgrade(self, remainder: bytes | memoryview) -> None:
        """Parse the request again without `Upgrade`, for which httptools skips the body. Java's client sends one."""
        lines = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        if len(lines) == len(self.headers):
            self.error = _MALFORMED_REQUEST
            return
        request_line = b"%b %b HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"".join((request_line, *lines, b"\r\n", remainder)))

    def _start_asgi_task(self, cycle: Any, app: Any) -> None:
        self.has_new_request = True
        if self.scope["method"] == "POST":
            cycle.transport = _JoiningTransport(self.transport)

    def start_request(self) -> None:
        """Run the application at once. With the body already parsed, it need not pass through the event loop."""
        self.has_new_request = False
        task = asyncio.Task(self.cycle.run_asgi(self.app), loop=self.loop, eager_start=True)
        if not task.done():
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)

    def on_message_begin(self) -> None:
        if not self.is_idle:  # Pipelined requests would pile up. A client repeats those that get no response.
            self.is_pipelined, self.cycle.keep_alive = True, False
            raise ValueError("a pipelined request")
        super().on_message_begin()

    def on_url(self, url: bytes) -> None:
        self.url += url
        if len(self.url) > MAX_URL_BYTES:
            self._reject(_URL_TOO_LONG)

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) == MAX_HEADER_COUNT:
            self._reject(_HEADERS_TOO_LARGE)
        HttpToolsProtocol.on_header(self, name, value)

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            HttpToolsProtocol.on_headers_complete(self)

    def on_body(self, body: bytes) -> None:
        HttpToolsProtocol.on_body(self, body)
        self.header_bytes = 0
        self._body_bytes += len(body)
        if self._body_bytes >= CHUNK_BYTES and not self.cycle.response_complete:
            self._body_bytes = self.waited_seconds = 0
            self.flow.pause_reading()  # until the application has taken the chunk

    def on_message_complete(self) -> None:
        self.header_bytes = self._body_bytes = self.waited_seconds = 0
        if not self.parser.should_upgrade():
            HttpToolsProtocol.on_message_complete(self)

    def on_response_complete(self) -> None:
        """`ConnectionPool` closes idle connections, which saves a timer for each request."""
        self.waited_seconds = 0
        self.headers.clear()
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def resume_writing(self) -> None:
        self.waited_seconds = 0
        super().resume_writing()


class _Connection(asyncio.BufferedProtocol):
    """Reads `CHUNK_BYTES` at a time. A plain protocol, as uvicorn's is, gets up to 250 KiB."""

    def __init__(self, pool: ConnectionPool, arguments: dict[str, Any]) -> None:
        self._pool, self._arguments = pool, arguments
        #: None once the connection is rejected.
        self.protocol: _BoundedProtocol | None = None
        self._linger_seconds = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if not self._pool.admit(self):
            count = self._pool.limits.max_connections
            self._reject(HttpError(503, f"the server has its limit of {count} connections; try again"))
            return
        self.transport.set_write_buffer_limits(CHUNK_BYTES // 2)
        self.protocol = _BoundedProtocol(**self._arguments)
        self.protocol.connection_made(self.transport)

    def _reject(self, error: HttpError) -> None:
        protocol, self.protocol = self.protocol, None
        self._pool.accepted.discard(self)
        if protocol:
            has_response = protocol.cycle and protocol.cycle.response_started and protocol.cycle.more_body
            protocol.connection_lost(ConnectionAbortedError())
            if has_response:
                self.transport.abort()
                return
        if len(self._pool.rejected) == MAX_REJECTED_CONNECTIONS:
            self.transport.abort()
            return
        self._pool.rejected.add(self)
        self.transport.write(_format_response(error))
        self.transport.write_eof()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._pool.read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        protocol = self.protocol
        if protocol is None or protocol.is_pipelined:
            return
        arrival_time = perf_counter()
        protocol.header_bytes += nbytes
        protocol.data_received(self._pool.read_buffer[:nbytes])
        if protocol.error or (protocol.header_bytes > MAX_HEADER_BYTES and not protocol.is_pipelined):
            self._reject(protocol.error or _HEADERS_TOO_LARGE)
        elif protocol.has_new_request:
            protocol.start_request()
            self._pool.poller.record_request(arrival_time)

    def pause_writing(self) -> None:
        if self.protocol:
            self.protocol.pause_writing()

    def resume_writing(self) -> None:
        if self.protocol:
            self.protocol.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._pool.accepted.discard(self)
        self._pool.rejected.discard(self)
        if protocol := self.protocol:
            self.protocol = None
            protocol.connection_lost(exc)

    def count_second(self) -> None:
        """Close the connection if its client has made no progress for too long."""
        protocol, timeout_seconds = self.protocol, self._pool.limits.timeout_seconds
        if protocol is None:
            self._linger_seconds += 1
            if self._linger_seconds > _LINGER_SECONDS:
                self.transport.abort()
        elif protocol.waits_for_client:
            protocol.waited_seconds += 1
            if protocol.waited_seconds <= timeout_seconds:
                return
            if protocol.is_idle or protocol.cycle.response_started:
                self.transport.abort()
            else:
                self._reject(HttpError(408, f"the body stalled for more than {timeout_seconds} seconds"))


class ConnectionPool:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.accepted: set[_Connection] = set()
        self.rejected: set[_Connection] = set()
        #: Shared, because each read is parsed before the next.
        self.read_buffer = memoryview(bytearray(CHUNK_BYTES))
        self.poller = BusyPoller()

    def create_connection(self, **arguments: Any) -> asyncio.BufferedProtocol:
        """Replaces uvicorn's protocol class."""
        return _Connection(self, arguments)

    def admit(self, connection: _Connection) -> bool:
        """At the limit, the connection that has been idle for longest is closed, if that is over a second."""
        if len(self.accepted) >= self.limits.max_connections:
            oldest = max(self.accepted, key=_get_idle_seconds)
            if _get_idle_seconds(oldest) < 2:
                return False
            self.accepted.remove(oldest)
            oldest.transport.abort()
        self.accepted.add(connection)
        return True

    async def enforce_timeouts(self) -> None:
        while True:
            await asyncio.sleep(1)
            for connection in (*self.accepted, *self.rejected):
                connection.count_second()


def _get_idle_seconds(connection: _Connection) -> int:
    protocol = connection.protocol
    return protocol.waited_seconds if protocol and protocol.is_idle else 0
