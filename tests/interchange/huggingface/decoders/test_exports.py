"""Merged directories, adapters and GGUF files."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import (
    adapted,
    checkpoint,
    imported,
    loss,
    reference,
    shapes,
    tuning,
)
from tests.support import nntrainer


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, "gguf") for name in tiny.CONFIGS if "windows" not in name]
    + [(name, "hf") for name in tiny.CONFIGS if "windows" not in name and name not in tiny.VARIANTS],
)
def test_a_merged_model_comes_back_the_same(name, kind, tmp_path):
    target = {"gguf": ("out.gguf",), "hf": ("out", "--format", "hf")}[kind]
    nntrainer("export", adapted(tmp_path, name), "-o", tmp_path / target[0], *target[1:])
    nntrainer("import", tmp_path / target[0], "-o", tmp_path / "back")
    found = loss(tmp_path / "back/model.ini", tmp_path / "chats.jsonl")
    assert found == pytest.approx(reference(name)["adapted_loss"], rel=1e-5)


def test_the_gguf_library_reads_it(tmp_path):
    nntrainer("export", imported(tmp_path), "-o", path := tmp_path / "out.gguf", "--quantize", "Q8_0")
    reader, source = gguf.GGUFReader(path), load_file(tmp_path / "source/model.safetensors")
    fields = {"llama.rope.freq_base": 500, "llama.attention.head_count_kv": 2, "tokenizer.ggml.pre": "gpt-2"}
    assert {key: reader.fields[key].contents() for key in fields} == fields
    assert reader.fields["tokenizer.chat_template"].contents() == tiny.TEMPLATE
    tensors, names = {t.name: t for t in reader.tensors}, gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, values in source.items():
        tensor = tensors.pop(names.get_name(name, (".weight",)))
        if heads := {"q_proj": 4, "k_proj": 2}.get(name.split(".")[-2]):
            values = values.reshape(heads, 2, -1, 64).swapaxes(1, 2).reshape(values.shape)
        np.testing.assert_array_equal(tensor.data, gguf.quantize(values, tensor.tensor_type))
    assert not tensors


def test_a_mixture_of_types_keeps_its_bytes(tmp_path):
    mixed = (
        "--set",
        "mlp.up_proj.weight_dtype=cycle(Q4_0, Q8_0)",
        "--set",
        "model.embed_tokens.weight_dtype=BF16",
    )
    nntrainer(
        "export",
        base := imported(tmp_path, "llama", "--quantize", "Q5_0"),
        "-o",
        tmp_path / "w.safetensors",
        *mixed,
    )
    nntrainer("export", base, "--weights", tmp_path / "w.safetensors", "-o", first := tmp_path / "model.gguf")
    nntrainer("import", first, "-o", tmp_path / "back")
    assert "weight_dtype = cycle(Q4_0, Q8_0)" in (tmp_path / "back/model.ini").read_text()
    nntrainer("export", tmp_path / "back/model.ini", "-o", second := tmp_path / "again/model.gguf")
    assert first.read_bytes() == second.read_bytes()


def test_merging_into_a_quantised_base(tmp_path):
    model, chats = adapted(tmp_path, "llama", "--quantize", "Q4_0"), tmp_path / "chats.jsonl"
    assert not nntrainer("export", model, "-o", tmp_path / "out.gguf").err
    nntrainer("import", tmp_path / "out.gguf", "-o", tmp_path / "back")
    assert loss(tmp_path / "back/model.ini", chats) == pytest.approx(loss(model, chats), rel=2e-4)
    assert (
        "times as far as the adapter"
        in nntrainer("export", model, "-o", tmp_path / "q.gguf", "--quantize", "Q4_0").err
    )


def test_what_another_program_would_compute_otherwise_is_rejected(tmp_path):
    source = checkpoint(tmp_path / "source", "qwen2", use_sliding_window=True, max_window_layers=1)
    nntrainer("import", source, "-o", tmp_path / "base")
    model, out = tmp_path / "base/model.ini", tmp_path / "out.gguf"
    assert "no way to say the window of" in nntrainer("export", model, "-o", out, status=2).err
    changed = nntrainer(
        "export", model, "-o", tmp_path / "hf", "--format", "hf", "--set", "self_attn.rope_theta=9", status=2
    )
    assert "the rope_theta of [model.layers.0.self_attn] is not as in" in changed.err
    assert (
        "has no adapter" in nntrainer("export", model, "-o", tmp_path / "p", "--format", "peft", status=2).err
    )


def test_a_corrupt_gguf_file(tmp_path):
    nntrainer("export", imported(tmp_path), "-o", path := tmp_path / "out.gguf")
    content = path.read_bytes()
    for corrupt in (b"", content[:3000], content[:-999], content[:8] + b"\xff" * 8 + content[16:]):
        path.write_bytes(corrupt)
        assert "not a valid GGUF file" in nntrainer("import", path, "-o", tmp_path / "back", status=2).err
    for old, new, message in (
        (b"gpt-2", b"gpt-9", "tokenizer.ggml.pre"),
        (b"rope.freq_base", b"rope.freq_bass", "freq_bass"),
    ):
        path.write_bytes(content.replace(old, new))
        assert message in nntrainer("import", path, "-o", tmp_path / "back", status=2).err


def test_rank_stabilised_scaling_is_honoured(tmp_path):
    model = adapted(tmp_path, "llama", use_rslora=True, lora_alpha=tiny.ALPHA / tiny.RANK**0.5)
    assert loss(model, tmp_path / "chats.jsonl") == pytest.approx(
        reference("llama")["adapted_loss"], rel=1e-5
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"rank_pattern": {"q_proj": 4}},
        {"alpha_pattern": {"q_proj": 4}},
        {"modules_to_save": ["lm_head"]},
    ],
    ids=str,
)
def test_an_adapter_with_more_is_rejected_by_name(settings, tmp_path):
    adapter = tiny.write_adapter(tmp_path / "peft", shapes("llama", "adapter"), **settings)
    rejection = nntrainer("import", adapter, imported(tmp_path), "-o", tmp_path / "lora", status=2)
    assert f"{next(iter(settings))} = " in rejection.err


def test_an_adapter_names_its_layers_and_its_base(tmp_path):
    imported(tmp_path)
    nntrainer("train", model := tuning(tmp_path, lora_rank=2, lora_targets="v_proj, 1.mlp.up_proj"))
    nntrainer("export", model, "-o", tmp_path / "out", "--format", "peft")
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (
        config["base_model_name_or_path"] == str(tmp_path / "source") and len(config["target_modules"]) == 3
    )
