"""Published models against what Transformers and PEFT make of them. They skip where the Hub rejects."""

import pytest
from safetensors.numpy import load_file

from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import reference, shapes, tuning
from tests.interchange.huggingface.decoders.test_families import DESCENT, assert_gradients
from tests.oracles import download_or_skip
from tests.support import measured, needs_native, nntrainer


@needs_native
@pytest.mark.slow
@pytest.mark.parametrize("name", tiny.PUBLISHED)
def test_greedy_tokens_and_an_adapters_gradients(name, tmp_path):
    download_or_skip(name)
    _, peak_bytes = measured("import", f"hf:{name}", "-o", tmp_path / "base")
    assert peak_bytes < 256 << 20
    base, expected = tmp_path / "base/model.ini", reference(name)
    result = nntrainer("generate", base, tiny.PROMPT, "--max-tokens", len(expected["greedy"]), "--json")
    assert result.json["tokens"] == expected["greedy"]

    adapter = tiny.write_adapter(tmp_path / "peft", shapes(name, "adapter"), lora_alpha=tiny.MILD_ALPHA)
    nntrainer("import", adapter, base, "-o", tmp_path / "lora")
    (tmp_path / "chats.jsonl").write_text(f'{{"text": "{tiny.PROMPT}"}}')
    model = tuning(tmp_path, "lora/model.ini", DESCENT, batch_size=1, max_length=8)
    result = nntrainer("train", model, "--weights", tmp_path / "lora/model.safetensors", "--json")
    assert result.json["train"]["loss"] == pytest.approx(expected["adapted_loss"], rel=1e-5)
    nntrainer("export", model, "-o", tmp_path / "out", "--format", "peft")
    assert_gradients(load_file(tmp_path / "out/adapter_model.safetensors"), expected["adapter"])
