"""Under a budget, generation reads only the selected experts and rows of the token table."""

from collections import Counter

import pytest

from nntrainer_cli.runtime.weight_store import WeightStore
from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import checkpoint
from tests.support import nntrainer


@pytest.mark.parametrize("storage", ["FP32", "BF16", "Q8_0"])
def test_a_token_reads_only_its_experts_and_its_embedding(storage, engine, tmp_path, monkeypatch):
    monkeypatch.setattr("nntrainer_cli.layers.experts._SLICE_VALUES", 3 * 64 * 64)
    nntrainer(
        "import",
        checkpoint(tmp_path / "source", "qwen3_moe"),
        "-o",
        tmp_path / "base",
        "--quantize",
        storage,
    )
    command = (
        "generate",
        tmp_path / "base/model.ini",
        tiny.PROMPT,
        "--raw",
        "--max-tokens",
        6,
        "--engine",
        engine,
        "--json",
    )
    expected = nntrainer(*command).json["tokens"]
    stream_parts, read_counts = WeightStore.stream_parts, Counter()

    def record_parts(store, name, host_view, part_count, selected):
        host_view.array.view("u1").fill(0xFF)  # NaN in every type
        read_counts["experts" if ".experts." in name else "rows"] += len(selected)
        stream_parts(store, name, host_view, part_count, selected)

    monkeypatch.setattr(WeightStore, "stream_parts", record_parts)
    assert nntrainer(*command, "--swap", tmp_path).json["tokens"] == expected
    # Each token but the last runs alone, through 2 layers of 2 projections with 3 experts each.
    assert read_counts["experts"] == (len(expected) - 1) * 2 * 2 * 3
    assert len(expected) - 1 < read_counts["rows"] <= len(expected) + len(tiny.PROMPT)
