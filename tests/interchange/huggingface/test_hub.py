"""`import hf:...` against a local HTTP server that implements the Hub's endpoints."""

import hashlib
import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from safetensors.numpy import load_file, save_file

from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import checkpoint, imported, loss, reference, shapes
from tests.support import ENVIRONMENT, nntrainer, nntrainer_process

COMMIT = "a" * 40


class HubHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def build_response(self):
        path = unquote(urlsplit(self.path).path)
        self.server.paths.append(path)
        files = {file.name: file for file in self.server.model_directory.iterdir()}
        if "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": COMMIT}
                for name, file in files.items()
            ]
            return json.dumps(entries).encode()
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            return json.dumps({"id": "owner/tiny", "sha": COMMIT, "siblings": siblings}).encode()
        return files[path.rpartition("/")[2]].read_bytes()

    def do_HEAD(self):
        body = self.build_response()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.build_response())


@pytest.fixture
def requested_paths():
    return []


@pytest.fixture
def hub_environment(tmp_path, requested_paths):
    """The environment in which the Hub serves `tmp_path / "source"`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.model_directory = tmp_path / "source"
        server.paths = requested_paths
        threading.Thread(target=server.serve_forever).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        yield ENVIRONMENT | {
            "HF_ENDPOINT": endpoint,
            "HF_HOME": str(tmp_path / "cache"),
            "NO_PROXY": "127.0.0.1",
        }
        server.shutdown()


@pytest.mark.parametrize("timeout", ["86400", "1500000000"])
def test_shards_named_by_the_index_download_with_any_timeout(timeout, hub_environment, tmp_path):
    source = checkpoint(tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    (source / "model.safetensors").unlink()
    weight_map = {name: f"weights[{index % 2}].safetensors" for index, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == shard}, source / shard)
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (source / "model-unused.safetensors").write_bytes(b"not in the index")

    environment = hub_environment | {"HF_HUB_ETAG_TIMEOUT": timeout, "HF_HUB_DOWNLOAD_TIMEOUT": timeout}
    nntrainer_process("import", "hf:owner/tiny", "-o", tmp_path / "base", env=environment)
    actual = loss(tmp_path / "base/model.ini", tiny.write_chats(tmp_path / "chats.jsonl"))
    assert actual == pytest.approx(reference("llama")["loss"], rel=1e-5)
    assert not list(tmp_path.glob("cache/**/model-unused.safetensors"))


def test_a_revision_is_pinned_and_its_commit_recorded(hub_environment, requested_paths, tmp_path):
    checkpoint(tmp_path / "source")
    nntrainer_process("import", "hf:owner/tiny@refs/pr/7", "-o", tmp_path / "base", env=hub_environment)
    unpinned_paths = {path for path in requested_paths if "owner/tiny" in path and COMMIT not in path}
    assert unpinned_paths == {"/api/models/owner/tiny/revision/refs/pr/7"}
    assert COMMIT in (tmp_path / "base/model.ini").read_text()
    config = json.loads((tmp_path / "base/config.json").read_text())
    assert (config["_name_or_path"], config["_commit_hash"]) == ("owner/tiny", COMMIT)


def test_an_empty_revision_is_rejected(tmp_path):
    assert (
        "a tag or a commit after '@'" in nntrainer("import", "hf:owner/tiny@", "-o", tmp_path, status=2).err
    )


def test_inspecting_a_repository_downloads_no_weights_and_equals_the_imported_model(
    hub_environment, requested_paths, tmp_path
):
    base = imported(tmp_path, "llama", "--quantize", "Q8_0")
    nntrainer("init", tmp_path / "chats.jsonl", "--from", base, "-o", tmp_path / "job")
    options = "--threads", 1, "--memory-budget", "1GiB", "--json"
    overrides = "--set", "model.lora_rank=2", "--set", "model.max_length=32"
    expected = nntrainer_process("inspect-memory", tmp_path / "job/model.ini", *overrides, *options).json
    assumptions = "--quantize", "q8_0", "--lora-rank", 2, "--max-length", 32
    actual = nntrainer_process(
        "inspect-memory", "hf:owner/tiny@v1", *assumptions, *options, env=hub_environment
    ).json
    for actual_plan, expected_plan in (actual, expected), (actual["inference"], expected["inference"]):
        assert actual_plan["tensors"] == expected_plan["tensors"]
        # The estimate also counts the history of each epoch, and the characters of the data keys.
        assert abs(actual_plan["minimum_budget_bytes"] - expected_plan["minimum_budget_bytes"]) < 4096
    assert not any(path.endswith(".safetensors") for path in requested_paths)


def test_a_directory_with_only_a_config_is_inspected(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIGS["llama"] | {"dtype": "bfloat16"}))
    result = nntrainer("inspect-memory", tmp_path, "--lora-rank", 0, "--json")
    sizes = {tensor["name"]: tensor["size_bytes"] for tensor in result.json["tensors"]}
    assert sizes["model.layers.0.self_attn.q_proj:weight"] == 2 * math.prod(
        shapes("llama")["model.layers.0.self_attn.q_proj.weight"]
    )
    assert "has no tokenizer.json" in result.err


def test_assumptions_are_rejected_for_a_model_file(tmp_path):
    assert "use --set" in nntrainer("inspect-memory", imported(tmp_path), "--lora-rank", 4, status=2).err
