"""A server in a process of its own, on a free port of 127.0.0.1, and a client for it."""

import http.client
import json
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.support import COMMAND, ENVIRONMENT

JSON_HEADERS = {"Content-Type": "application/json"}


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    @property
    def message(self):
        return self.json()["error"]["message"]


def read_response(connection):
    response = connection.getresponse()
    return Response(response.status, response.headers, response.read())


def encode_files(files):
    """Return the body and the headers that upload `files`, which are paths or pairs of a name and content."""
    body = b""
    for file in files:
        name, content = (file.name, file.read_bytes()) if isinstance(file, Path) else file
        header = f'--BOUNDARY\r\nContent-Disposition: form-data; name="file"; filename="{name}"\r\n\r\n'
        body += header.encode() + content + b"\r\n"
    return body + b"--BOUNDARY--\r\n", {"Content-Type": "multipart/form-data; boundary=BOUNDARY"}


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class RunningServer:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        line = process.stdout.readline()
        assert line, self.read_log()
        self.summary = json.loads(line)
        self.url = self.summary["url"]
        self.port = int(self.url.rpartition(":")[2])

    def read_log(self):
        return self._log_path.read_text()

    def read_peak_bytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def open_socket(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=120)

    def request(self, method, path, body=None, headers=None):
        with closing(self.connect()) as connection:
            connection.request(method, path, body, headers or {})
            return read_response(connection)

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, value, headers=None):
        """`value` is sent as JSON, unless it is bytes."""
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        return self.request("POST", path, body, JSON_HEADERS | (headers or {}))

    def upload(self, *files):
        return self.post("/predict", *encode_files(files))

    def predict(self, value):
        response = self.post("/predict", value)
        assert response.status == 200, response.body
        return response.json()["predictions"]


@contextmanager
def start_server(model, *options, environment=None):
    """At the end, SIGTERM must stop the server with status 0, and it must have logged no traceback."""
    command = [*COMMAND, "serve", model, "--port", 0, "--threads", 1, "--json", *options]
    environment = ENVIRONMENT | {"NNTRAINER_API_KEY": ""} | (environment or {})
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, stderr=log, env=environment
        ) as process,
    ):
        try:
            server = RunningServer(process, Path(log.name))
            yield server
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0, server.read_log()
            assert "Traceback" not in server.read_log(), server.read_log()
        except BaseException:
            print(Path(log.name).read_text())
            raise
        finally:
            process.kill()
