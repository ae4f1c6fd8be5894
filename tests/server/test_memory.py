"""At its minimum budget, the server stays inside it with every limit reached at once."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest
from PIL import Image

from nntrainer_cli.server.limits import BUDGETED_LIMITS, MAX_HEADER_COUNT
from tests.server.running import encode_files, start_server
from tests.server.support import read_rows
from tests.support import get_stated_minimum

pytestmark = pytest.mark.slow
#: The clients that are not stalled.
ACTIVE_COUNT = 10


def open_stalled_connections(server, stack):
    """Fill the other connections with the largest headers, and half of the queue with incomplete bodies."""
    headers = "".join(f"Header-{index}: {'x' * 140}\r\n" for index in range(MAX_HEADER_COUNT - 4))
    start = f"POST /predict?{'x' * 2000} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100000\r\n{headers}"
    for index in range(BUDGETED_LIMITS.max_connections - ACTIVE_COUNT):
        body = "\r\n" + " " * 8000 if index < BUDGETED_LIMITS.max_requests // 2 else ""
        with suppress(ConnectionError):
            stack.enter_context(server.open_socket()).sendall((start + body).encode())


def leave_response_unread(server, stack, body, headers):
    connection = stack.enter_context(closing(server.connect()))
    connection.request("POST", "/predict", body, headers)
    assert connection.sock.recv(12) == b"HTTP/1.1 200"


def list_json_bodies():
    """The documents whose objects are largest for their size."""
    size_bytes = BUDGETED_LIMITS.max_json_bytes
    wide_text = '"\U0001f600' + "a " * (size_bytes // 2 - 100_000) + '"'
    bodies = [
        f"[{wide_text},{','.join([item] * count)}]" for item, count in (("[]", 30000), ('{"a":1}', 16000))
    ]
    return [(body.encode(), {}) for body in (*bodies, f"[{'[[1]],' * (size_bytes // 7)}1]")]


def list_table_bodies(paths):
    header, *lines = paths[0].read_bytes().splitlines(keepends=True)
    rows = read_rows(paths[0])
    bodies = [(header + b"".join(lines) * 10_000, {"Content-Type": "text/csv"}), (rows * 3000, {})]
    return bodies + [([rows[0] | {"town": f"{n}{'x' * 7000}", f"{n}": 0}], {}) for n in range(50)]


def list_text_bodies(paths):
    return [
        (json.dumps(["the food was bad " * 30_000]).encode(), {}),
        (["bad"] * 3000, {}),
        encode_files(paths * 20),
    ]


def list_image_bodies(paths):
    bodies = [encode_files(paths[:1] * 1000)]
    for side, name in ((1700, "PNG"), (4000, "PNG"), (4000, "JPEG"), (400, "WEBP")):
        Image.fromarray(np.zeros((side, side, 3), np.uint8)).save(file := io.BytesIO(), name)
        bodies.append((file.getvalue(), {"Content-Type": "image/png"}))
    return bodies


def measure_peak(model, bodies):
    """Return the minimum budget, the peak under it, and the response to each of `bodies`."""
    budget = get_stated_minimum("serve", model, "--port=0", "--threads=1")
    with start_server(model, "--memory-budget", budget, "--timeout=600") as server, ExitStack() as stack:
        leave_response_unread(server, stack, *bodies[0])
        open_stalled_connections(server, stack)
        with ThreadPoolExecutor(4) as pool:
            responses = list(pool.map(lambda each: server.post("/predict", *each), bodies))
        return budget, server.read_peak_bytes(), responses


@pytest.mark.parametrize(
    ("name", "list_bodies"),
    [
        ("table_classification", list_table_bodies),
        ("tagger", list_text_bodies),
        ("images", list_image_bodies),
    ],
)
def test_the_peak_is_within_the_minimum_budget(get_model, name, list_bodies):
    model, paths = get_model(name)
    bodies = list_bodies(paths)
    budget, peak, responses = measure_peak(model, [*bodies, *list_json_bodies(), *bodies[-2:]])
    statuses = [response.status for response in responses]
    print(f"a peak of {peak / 2**20:.1f} MiB in {budget / 2**20:.1f}; {statuses}")
    assert peak <= budget and statuses[-1] == 200 and set(statuses) <= {200, 400, 413}
    assert not [
        each for each in responses if each.status != 200 and str(model.parent) in json.dumps(each.json())
    ]
