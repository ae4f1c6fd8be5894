"""Compares `nntrainer serve` with ONNX Runtime behind FastAPI on loopback, and prints a table in Markdown.

    python -m benchmarks.serving [--peer-python PATH] [--directory DIR] [--hold SECONDS]

The model is the one that `init` writes for a table of ten numbers, two categories and a date. Each request has one row,
and wrk cycles through 1,000 different ones. The two servers take turns, and each has its best turn. The peer,
`serving_peer.py`, needs fastapi, uvicorn, uvloop, httptools and onnxruntime.

With --hold, `serve` alone is loaded for that long at 32 connections, and its resident memory is sampled.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.command_inputs import create_table
from benchmarks.processes import ENVIRONMENT, NNTRAINER, run_command, run_nntrainer
from benchmarks.speed import HERE, figure, print_heading, print_row, processor

CONNECTION_COUNTS = (1, 32)
HEADERS = {"Content-Type": "application/json"}
WRK_SCRIPT = """
local requests, index = {}, 0
function init(arguments)
  for body in io.lines(arguments[1]) do
    requests[#requests + 1] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body)
  end
end
function request()
  index = index % #requests + 1
  return requests[index]
end
"""


class Server(NamedTuple):
    pid: int
    port: int

    def read_status_bytes(self, field):
        return int(Path(f"/proc/{self.pid}/status").read_text().partition(f"{field}:")[2].split()[0]) << 10

    def read_cpu_seconds(self):
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def request_json(self, method, path, body=None):
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, path, body, HEADERS)
            return json.load(connection.getresponse())


class Turn(NamedTuple):
    requests_per_second: float
    request_count: int
    cpu_seconds: float


def prepare_model(directory):
    if (directory / "requests.jsonl").exists():
        return
    table, model = create_table(np.random.default_rng(0), 5000), directory / "model" / "model.ini"
    table.to_csv(directory / "table.csv", index=False)
    run_nntrainer("init", directory / "table.csv", "--label", "label", "-o", model.parent)
    run_nntrainer("train", model, "--epochs", 3, "--threads", 1)
    run_nntrainer("export", model, "--with-preprocessing", "-o", directory / "model.onnx")
    (directory / "requests.lua").write_text(WRK_SCRIPT)
    rows = table.drop(columns="label")[:1000].to_dict("records")
    (directory / "requests.jsonl").write_text("".join(f"{json.dumps([row])}\n" for row in rows))


@contextmanager
def start_server(*command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*map(str, command), "--port", str(port)], env=ENVIRONMENT) as process:
        try:
            server, is_ready = Server(process.pid, port), False
            while not is_ready:
                if process.poll() is not None:
                    raise RuntimeError(f"{' '.join(process.args)} ended with status {process.returncode}")
                time.sleep(0.1)
                with suppress(ConnectionError):
                    is_ready = bool(server.request_json("GET", "/health"))
            yield server
        finally:
            process.terminate()


def apply_load(server, directory, connection_count, seconds):
    start_seconds = server.read_cpu_seconds()
    options = [
        "-t1",
        f"-c{connection_count}",
        f"-d{seconds}s",
        "--timeout=60s",
        "-s",
        directory / "requests.lua",
    ]
    url = f"http://127.0.0.1:{server.port}/predict"
    report = run_command("wrk", *options, url, directory / "requests.jsonl").stdout
    if "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(f"some requests failed:\n{report}")
    rate, count = (
        float(re.search(r"Requests/sec:\s*(\S+)", report)[1]),
        int(re.search(r"(\d+) requests", report)[1]),
    )
    return Turn(rate, count, server.read_cpu_seconds() - start_seconds)


def check_agreement(servers, directory):
    for body in (directory / "requests.jsonl").read_text().splitlines()[:50]:
        ours, theirs = (each.request_json("POST", "/predict", body)["predictions"][0] for each in servers)
        np.testing.assert_allclose(ours["outputs"], theirs["outputs"], atol=1e-3)


def compare_servers(servers, directory, options):
    check_agreement(servers, directory)
    print_heading("Requests/s", "Peer's", "Ratio", "CPU µs a request", "Peer's", "Peak MiB", "Peer's")
    for connection_count in CONNECTION_COUNTS:
        turns = [
            [apply_load(server, directory, connection_count, options.seconds) for server in servers]
            for _ in range(options.rounds)
        ]
        ours, theirs = map(max, zip(*turns, strict=True))
        values = [ours.requests_per_second, theirs.requests_per_second]
        values += [
            values[0] / values[1],
            *(1e6 * each.cpu_seconds / each.request_count for each in (ours, theirs)),
        ]
        values += [server.read_status_bytes("VmHWM") / 2**20 for server in servers]
        print_row(f"{connection_count} connection(s)", *map(figure, values))


def hold_load(server, directory, seconds):
    print_heading("Requests so far", "Resident KiB")
    request_count = 0
    for step in range(1, 11):
        request_count += apply_load(server, directory, CONNECTION_COUNTS[-1], seconds // 10).request_count
        print_row(
            f"{step * (seconds // 10)} s",
            f"{request_count:,}",
            f"{server.read_status_bytes('VmRSS') >> 10:,}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--peer-python", default=sys.executable, help="an interpreter that has the peer's packages")
    add("--directory", type=Path, help="keeps the model for the next run")
    add("--seconds", type=int, default=3, help="the length of a turn")
    add("--rounds", type=int, default=5, help="how many turns each server has")
    add("--hold", type=int, metavar="SECONDS", help="checks for growth in memory instead")
    options = parser.parse_args()
    print(processor())
    with tempfile.TemporaryDirectory() as temporary:
        directory = options.directory or Path(temporary)
        directory.mkdir(exist_ok=True)
        prepare_model(directory)
        with start_server(*NNTRAINER, "serve", directory / "model" / "model.ini") as ours:
            if options.hold:
                hold_load(ours, directory, options.hold)
                return
            with start_server(
                options.peer_python, HERE / "serving_peer.py", directory / "model.onnx"
            ) as peer:
                compare_servers([ours, peer], directory, options)


if __name__ == "__main__":
    main()
