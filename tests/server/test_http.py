"""The server as its clients see it, in a process of its own on 127.0.0.1."""

import base64
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPResponse

import numpy as np
import pytest

from tests.interchange.huggingface.encoders.support import imported
from tests.oracles import import_oracle
from tests.server.running import JSON_HEADERS, read_response, start_server, wait_until
from tests.server.support import assert_close, drop_fields, read_rows, run_infer
from tests.support import ROOT, nntrainer, nntrainer_process, write_ini
from tests.tasks.test_ordinal_example import MODEL as ORDINAL_MODEL

ORIGIN = "http://localhost:3000"
HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def model(get_model):
    return get_model("table_classification")[0]


@pytest.fixture(scope="module")
def table(get_model):
    return get_model("table_classification")[1][0]


@pytest.fixture(scope="module")
def server(model):
    limits = "--max-body-size=1MiB", "--max-json-size=64KiB", "--max-requests=8", "--max-connections=16"
    with start_server(
        model, *limits, "--allow-origin", ORIGIN, "--allow-host=models.test", "--name=trees"
    ) as server:
        yield server


def read_raw_response(connection):
    with closing(HTTPResponse(connection)) as response:
        response.begin()
        return response.status, json.loads(response.read())


def begin_request(server, body):
    """Send the headers of a request, and return its connection once the server waits for `body`."""
    connection = server.open_socket()
    headers = f"Host: localhost\r\nContent-Length: {len(body)}\r\nExpect: 100-continue\r\n"
    connection.sendall(f"POST /predict HTTP/1.1\r\n{headers}\r\n".encode())
    assert connection.recv(100).startswith(b"HTTP/1.1 100")
    return connection


def test_rows_uploads_and_documents(server, model, table):
    expected = drop_fields(run_infer(model, table), "file")
    assert drop_fields(server.upload(table).json()["predictions"], "file") == expected
    raw = server.post("/predict", table.read_bytes(), {"Content-Type": "text/csv; charset=utf-8"})
    assert drop_fields(raw.json()["predictions"], "file") == expected
    assert_close(drop_fields(server.predict(read_rows(table)), "file", "row"), drop_fields(expected, "row"))
    assert server.predict([]) == []
    assert server.get("/health").json() == {"status": "ok", "weights_version": 1}
    assert [each["id"] for each in server.get("/v1/models").json()["data"]] == ["trees"]
    operation = server.get("/openapi.json").json()["paths"]["/predict"]["post"]
    row_schema = operation["requestBody"]["content"]["application/json"]["schema"]["items"]
    assert {"height", "town", "planted"} <= row_schema["properties"].keys()


def test_concurrent_clients_get_their_own_results(server, model):
    rows = read_rows(path := model.parent.parent / "train.csv")
    with ThreadPoolExecutor(5) as pool:
        results = [each for (each,) in pool.map(lambda row: server.predict([row]), rows)]
    assert_close(drop_fields(results, "file", "row"), drop_fields(run_infer(model, path), "file", "row"))


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b'[{"height": 1},\n]', {}, 400, "is not JSON: Illegal trailing comma before end of array at line 1"),
        (b"", {}, 400, "is not JSON"),
        (b'["\xff"]', {}, 400, "not UTF-8 text, at byte 2"),
        (b"[" * 2000 + b"]" * 2000, {}, 400, ""),
        (b"1" * 5000, {}, 400, "too many digits"),
        (b"7", {}, 400, "expected a JSON list"),
        (b'[{"colour": 1}]', {}, 400, "the rows: has none of the columns height"),
        (b'[{"height": 1}, 5]', {}, 400, "the rows, row 2"),
        (b'[{"height": 1e99}]', {}, 400, "the rows, row 1, column 'height'"),
        (b"[[1, 2]]", {}, 400, "last axis has the"),
        (b"height\n1\n", {"Content-Type": "text/csv"}, 400, "the upload: "),
        (b"--x\r\n", {"Content-Type": "multipart/form-data; boundary=x"}, 400, "multipart body is malformed"),
        (b"[" + b"[]," * 20000 + b"[]]", {}, 413, "too many JSON values"),
        (b" " * 70000 + b"[]", {}, 413, "past the limit of 64.0 KiB of JSON"),
        (b" " * (2**20 + 1), {}, 413, "past the limit of 1.0 MiB"),
        (b"[]", {"Content-Encoding": "gzip"}, 415, "send the body uncompressed"),
        (b"[]", {"Content-Type": "application/x-www-form-urlencoded"}, 415, "expected one of text/csv"),
        (b"[]", {"Content-Type": "text/plain"}, 415, "application/json"),
        (b"[]", {"Host": "rebound.test:8000"}, 403, "--allow-host"),
        (b"[]", {"Origin": "http://page.test"}, 403, "--allow-origin"),
        (b"[]", {"Origin": "null"}, 403, "--allow-origin"),
        (b"[]", {"Sec-Fetch-Site": "cross-site"}, 403, "a web page"),
        (b"[]", {"Cookie": "x" * 30000}, 431, "headers are past the limit"),
        (b"[]", {f"Header-{index}": "" for index in range(100)}, 431, "100 lines"),
    ],
    ids=lambda value: value if isinstance(value, str | int) else "",
)
def test_a_bad_request_names_its_cause(server, model, body, headers, status, cause):
    response = server.post("/predict", body, headers)
    assert response.status == status and cause in response.message
    assert not any(part in response.message for part in (str(model.parent.parent), "/tmp", "nntrainer-"))
    assert "access-control-allow-origin" not in response.headers


def test_a_chunked_body_is_held_to_the_limit(server):
    assert server.request("POST", "/predict", iter([b"[", b"]"]), JSON_HEADERS).status == 200
    assert server.request("POST", "/predict", iter([b" " * 2**16] * 17), JSON_HEADERS).status == 413


def test_an_offer_to_upgrade_to_http_2_is_declined(server, table):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    assert len(server.post("/predict", read_rows(table) * 50, headers).json()["predictions"]) == 200


def test_routes_and_methods(server):
    assert "did you mean '/predict'" in server.post("/predicts", []).message
    assert server.post("/v1/chat/completions", {}).status == 404
    assert (server.get("/predict").status, server.get("/predict").headers["allow"]) == (405, "POST")
    assert server.request("HEAD", "/health").status == 200
    assert server.get("/" + "x" * 3000).status == 414


def test_cors_headers_go_only_to_an_allowed_origin(server):
    headers = {"Origin": ORIGIN, "Access-Control-Request-Headers": "content-type", "Host": "Models.test:1"}
    preflight = server.request("OPTIONS", "/predict", None, headers)
    assert (preflight.status, preflight.headers["access-control-allow-headers"]) == (204, "content-type")
    assert server.post("/predict", [], headers).headers["access-control-allow-origin"] == ORIGIN
    assert server.request("OPTIONS", "/predict", None, {"Origin": "http://localhost:3001"}).status == 403
    assert not [name for name in server.get("/health").headers if name.lower().startswith("access-control")]


def test_a_full_queue_answers_429_and_too_many_connections_503(server):
    with ExitStack() as stack:
        waiting = [stack.enter_context(begin_request(server, b"[]")) for _ in range(8)]
        response = server.post("/predict", [])
        assert (response.status, response.headers["retry-after"]) == (429, "1")
        assert server.get("/health").status == 200
        wait_until(lambda: stack.enter_context(server.open_socket()) and server.get("/health").status == 503)
        waiting[0].sendall(b"[]")
        assert read_raw_response(waiting[0]) == (200, {"predictions": []})
    wait_until(lambda: server.post("/predict", []).status == 200)


def test_pipelined_requests_do_not_pile_up(server):
    with server.open_socket() as connection:
        connection.sendall(HEALTH_REQUEST * 100)
        content = b"".join(iter(lambda: connection.recv(4096), b""))
    assert content.count(b"HTTP/1.1 200") == 1 and b"connection: close" in content


def test_a_port_in_use_is_reported(server, model):
    assert "Address already in use" in nntrainer_process("serve", model, "--port", server.port, status=1).err


def test_a_key_and_a_shutdown_that_finishes_what_is_running(model, table, tmp_path):
    (tmp_path / "key").write_text("test-key\r\n")
    headers = JSON_HEADERS | {"Authorization": "Bearer test-key"}
    with (
        start_server(model, "--api-key-file", tmp_path / "key") as server,
        closing(server.connect()) as connection,
    ):
        assert "is missing" in server.get("/v1/models").message and server.get("/health").status == 200
        assert server.post("/predict", [], {"Authorization": "Bearer test-ke"}).status == 401
        body = json.dumps(read_rows(table)).encode()
        connection.request("POST", "/predict", body[:10], headers | {"Content-Length": len(body)})
        with server.open_socket() as idle:
            idle.sendall(HEALTH_REQUEST)
            assert read_raw_response(idle)[0] == 200
            server.process.send_signal(signal.SIGTERM)
            assert idle.recv(1) == b""
        connection.send(body[10:])
        assert len(read_response(connection).json()["predictions"]) == 4
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_stalled_clients_are_disconnected(model):
    with start_server(model, "--timeout=1") as server, begin_request(server, b"[]") as stalled:
        with server.open_socket() as silent:
            silent.sendall(HEALTH_REQUEST[:10])
            assert silent.recv(1) == b""
        assert read_raw_response(stalled)[0] == 408


@pytest.mark.slow
def test_the_openai_client_gets_embeddings(tmp_path):
    openai, model, texts = (
        import_oracle("openai"),
        imported(tmp_path, "bert, mean"),
        ["the food was good", "bad"],
    )
    expected = np.float32(
        [each["outputs"] for each in run_infer(model, *(f"--text={each}" for each in texts))]
    )
    with (
        start_server(model, environment={"NNTRAINER_API_KEY": "test-key"}) as server,
        openai.OpenAI(
            base_url=f"{server.url}/v1",
            api_key="test-key",
            http_client=openai.DefaultHttpxClient(trust_env=False),
        ) as client,
    ):
        (listed,) = client.models.list()
        assert client.models.retrieve(listed.id).id == "base"
        for options in ({}, {"encoding_format": "float"}):
            result = client.embeddings.create(model=listed.id, input=texts, **options)
            np.testing.assert_array_equal(np.float32([each.embedding for each in result.data]), expected)
            assert (result.usage.total_tokens, [each.index for each in result.data]) == (9, [0, 1])
        (encoded,) = client.embeddings.create(model=listed.id, input=texts[1], encoding_format="base64").data
        np.testing.assert_allclose(
            np.frombuffer(base64.b64decode(encoded.embedding), "<f4"), expected[1], atol=1e-6
        )
        for options in ({"input": [[1, 2]]}, {"input": []}, {"input": "a", "dimensions": 3}):
            with pytest.raises(openai.BadRequestError) as error:
                client.embeddings.create(model=listed.id, **options)
            assert error.value.param == list(options)[-1]
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()


@pytest.mark.slow
def test_the_task_of_a_plugin(tmp_path):
    rows = "a,b,stars\n" + "".join(f"{n % 5},{n % 3},{n % 5}\n" for n in range(20))
    for name in ("train.csv", "valid.csv"):
        (path := tmp_path / name).write_text(rows)
    model, plugin = write_ini(tmp_path, ORDINAL_MODEL), ("--plugin", ROOT / "examples/ordinal.py")
    nntrainer_process("train", model, *plugin, "--threads=1")
    expected = nntrainer_process("infer", model, path, *plugin, "--threads=1", "--json").json["predictions"]
    with start_server(model, *plugin) as server:
        assert drop_fields(server.upload(path).json()["predictions"], "file") == drop_fields(expected, "file")
        assert_close(
            drop_fields(server.predict(read_rows(path)), "file", "row"), drop_fields(expected, "file", "row")
        )


def test_bad_options_are_rejected(model, tmp_path):
    (tmp_path / "key").write_text("\n")
    assert "the file is empty" in nntrainer("serve", model, "--api-key-file", tmp_path / "key", status=2).err
    assert "expected a scheme and a host" in nntrainer("serve", model, "--allow-origin=*", status=2).err
