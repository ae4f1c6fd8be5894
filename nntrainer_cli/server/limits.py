"""The limits that bound the server's memory under any load, and the estimate that follows from them."""

from dataclasses import dataclass

from nntrainer_cli.config.values import format_size
from nntrainer_cli.system import overheads
from nntrainer_cli.system.memory_estimate import MemoryOverhead

#: A socket is read and written in chunks of this size, and a longer body is kept in a temporary file.
CHUNK_BYTES = 8 << 10
MAX_HEADER_BYTES, MAX_HEADER_COUNT, MAX_URL_BYTES = 16 << 10, 100, 2 << 10
MAX_RESPONSE_BYTES = 1 << 30
#: The connections past `max_connections` that are kept open until they have read their 503.
MAX_REJECTED_CONNECTIONS = 256
#: The values of a JSON text may take this many times `max_json_bytes`, apart from their characters.
JSON_OBJECT_FACTOR = 7
#: That, and the text as bytes, as a string and as string values. A string may take 4 bytes for each byte.
_JSON_FACTOR = JSON_OBJECT_FACTOR + 1 + 4 + 4
#: A connection: its headers and one more chunk, their objects, the URL's copies, and uvicorn's two buffers.
_CONNECTION_BYTES = MAX_HEADER_BYTES + 160 * MAX_HEADER_COUNT + 3 * MAX_URL_BYTES + 5 * CHUNK_BYTES
#: A request: its body, its response, a chunk of each in flight, and its tasks and warnings.
_REQUEST_BYTES = 6 * CHUNK_BYTES


@dataclass(frozen=True)
class Limits:
    max_connections: int = 512
    #: The requests that are being received, queued, computed or sent.
    max_requests: int = 256
    max_body_bytes: int = 64 << 20
    #: Of a JSON body that is parsed at once. A list of rows is streamed instead.
    max_json_bytes: int = 8 << 20
    #: How long a client may take to send its headers, or to send or receive one chunk.
    timeout_seconds: int = 30

    def estimate_memory(self) -> list[MemoryOverhead]:
        request_bytes = self.max_connections * _CONNECTION_BYTES + self.max_requests * _REQUEST_BYTES
        return [
            MemoryOverhead("HTTP server", overheads.SERVER_BYTES),
            MemoryOverhead("connections and requests", request_bytes),
            MemoryOverhead("parsing JSON", _JSON_FACTOR * max(self.max_json_bytes, 4 * CHUNK_BYTES)),
        ]

    def describe_memory(self) -> str:
        _, requests, parsing = (format_size(each.size_bytes) for each in self.estimate_memory())
        return (
            f"a lower --max-connections and --max-requests ({requests} now), or --max-json-size ({parsing})"
        )


#: The defaults under a memory budget.
BUDGETED_LIMITS = Limits(max_connections=128, max_requests=64, max_json_bytes=1 << 20)
