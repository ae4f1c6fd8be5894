"""What is particular to the families with a mixture of experts."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nntrainer_cli.interchange.gguf.file import open_gguf
from tests.interchange.gguf.test_gguf import run_program
from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import (
    assert_near,
    checkpoint,
    imported,
    loss,
    reference,
    saved,
    shapes,
    tuning,
)
from tests.oracles import call_peer
from tests.support import at_minimum, nntrainer

EXPERTS = "model.layers.{}.mlp.experts"
MIXED = "qwen3_moe with windows and dense layers"


def rewrite_tensors(directory, edit):
    tensors = load_file(directory / "model.safetensors")
    edit(tensors)
    save_file(tensors, directory / "model.safetensors")
    return directory


def fuse_qwen_experts(tensors):
    for module in map(EXPERTS.format, range(2)):
        gate, up, down = (
            np.stack([tensors.pop(f"{module}.{index}.{name}_proj.weight") for index in range(4)])
            for name in ("gate", "up", "down")
        )
        tensors |= {f"{module}.gate_up_proj": np.concatenate((gate, up), axis=1), f"{module}.down_proj": down}


def rename_granite_experts(tensors):
    names = {
        "input_linear.weight": "experts.gate_up_proj",
        "output_linear.weight": "experts.down_proj",
        "router.layer": "router",
    }
    for old, new in names.items():
        tensors |= {name.replace(old, new): tensors.pop(name) for name in list(tensors) if old in name}


@pytest.mark.parametrize(
    ("name", "edit"), [("qwen3_moe", fuse_qwen_experts), ("granitemoe", rename_granite_experts)]
)
def test_the_fused_layout_imports_to_the_same_weights(name, edit, tmp_path):
    expected = load_file(imported(tmp_path, name).with_suffix(".safetensors"))
    nntrainer("import", rewrite_tensors(tmp_path / "source", edit), "-o", tmp_path / "fused")
    assert_near(load_file(tmp_path / "fused/model.safetensors"), expected, 0)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "granitemoe",
            {"output_router_logits": True},
            "output_router_logits = True: the load-balancing loss",
        ),
        ("granitemoe", {"num_experts_per_tok": 6}, "exceeds the number of experts, 5"),
        ("granitemoe", {"num_local_experts": 4}, "has shape (5, 64, 64); expected 4 matrices"),
        ("granitemoe", {"shared_intermediate_size": 8}, "shared_intermediate_size = 8: not supported"),
        ("qwen3_moe", {"num_experts": 10**9}, "no tensor 'model.layers.0.mlp.experts.4.gate_proj.weight'"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "has no tensor 'model.layers.1.mlp.up_proj.weight'"),
    ],
)
def test_invalid_configs_are_rejected(name, changes, message, tmp_path):
    source = checkpoint(tmp_path / "source", name, **changes)
    assert message in nntrainer("import", source, "-o", tmp_path / "base", status=2).err


def test_an_auxiliary_loss_without_weight_is_accepted(tmp_path):
    source = checkpoint(
        tmp_path / "source", "granitemoe", output_router_logits=True, router_aux_loss_coef=0.0
    )
    nntrainer("import", source, "-o", tmp_path / "base")
    actual = loss(tmp_path / "base/model.ini", tiny.write_chats(tmp_path / "chats.jsonl"))
    assert actual == pytest.approx(reference("granitemoe")["loss"], rel=1e-5)


def test_quantizing_leaves_the_router_exact(tmp_path):
    model = imported(tmp_path, "granitemoe", "--quantize", "Q8_0")
    assert loss(model, tmp_path / "chats.jsonl") == pytest.approx(reference("granitemoe")["loss"], rel=3e-3)
    nntrainer("export", model, "-o", tmp_path / "out.gguf")
    file = open_gguf(tmp_path / "out.gguf")[0]
    router = "model.layers.1.block_sparse_moe.router.layer.weight"
    assert (file.read("blk.1.ffn_gate_inp.weight", 0, 5 * 64) == tiny.values(router, (5, 64)).ravel()).all()
    nntrainer("import", tmp_path / "out.gguf", "-o", tmp_path / "back")
    assert "model_tensor_type = Q8_0-FP32" in (tmp_path / "back/model.ini").read_text()
    assert loss(tmp_path / "back/model.ini", tmp_path / "chats.jsonl") == loss(
        model, tmp_path / "chats.jsonl"
    )


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (MIXED, {}, "needs experts in every block"),
        ("qwen3_moe", {"norm_topk_prob": False}, "the normalize_top_k of"),
    ],
)
def test_what_llama_cpp_cannot_compute_is_not_exported(name, changes, message, tmp_path):
    nntrainer("import", checkpoint(tmp_path / "source", name, **changes), "-o", tmp_path / "base")
    assert (
        message in nntrainer("export", tmp_path / "base/model.ini", "-o", tmp_path / "out.gguf", status=2).err
    )


def test_experts_and_routers_have_no_adapter_by_default(tmp_path):
    imported(tmp_path, MIXED)
    nntrainer("train", tuning(tmp_path, lora_rank=2))
    modules = {name.partition(":")[0].split(".", 3)[3] for name in saved(tmp_path)}
    attention = {f"self_attn.{letter}_proj" for letter in "qkvo"}
    assert modules == attention | {"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}


def test_the_minimum_budget_changes_no_bit(tmp_path):
    imported(tmp_path, "granitemoe", "--quantize", "BF16")
    model = tuning(tmp_path, lora_rank=2, lora_targets="q_proj, router, experts.*", max_length=80)
    nntrainer("train", model)
    expected, prompt = saved(tmp_path), ("generate", model, "hi", "--max-tokens", 8, "--json")
    at_minimum("train", model)
    assert_near(saved(tmp_path), expected, 0)
    assert at_minimum(*prompt).json["tokens"] == nntrainer(*prompt).json["tokens"]


def write_per_expert_adapter(directory):
    """As PEFT saves one with Transformers 4."""
    tensor_shapes = {}
    for name, (height, width) in ((n, s) for n, s in shapes("qwen3_moe").items() if ".mlp." in n):
        stem = f"base_model.model.{name.removesuffix('.weight')}"
        tensor_shapes |= {
            f"{stem}.lora_A.weight": (tiny.RANK, width),
            f"{stem}.lora_B.weight": (height, tiny.RANK),
        }
    targets = ["gate", "gate_proj", "up_proj", "down_proj"]
    return tiny.write_adapter(directory, tensor_shapes, target_modules=targets, task_type="CAUSAL_LM")


def test_an_adapter_for_each_expert_is_stacked(tmp_path):
    base, adapter = imported(tmp_path, "qwen3_moe"), write_per_expert_adapter(tmp_path / "peft")
    nntrainer("import", adapter, base, "-o", tmp_path / "lora")
    nntrainer("export", tmp_path / "lora/model.ini", "-o", tmp_path / "merged", "--format", "hf")
    factors, expected = (
        load_file(adapter / "adapter_model.safetensors"),
        load_file(tmp_path / "source/model.safetensors"),
    )
    for name in (name for name in expected if ".mlp." in name):
        a, b = (
            factors[f"base_model.model.{name.removesuffix('weight')}lora_{factor}.weight"] for factor in "AB"
        )
        expected[name] += tiny.ALPHA / tiny.RANK * b @ a
    assert_near(load_file(tmp_path / "merged/model.safetensors"), expected, 1e-6)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}),
        (MIXED, {"target_modules": "all-linear", "use_rslora": True}),
        ("granitemoe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
        (
            "granitemoe",
            {"target_modules": ["v_proj"], "target_parameters": ["1.block_sparse_moe.experts.down_proj"]},
        ),
    ],
    ids=str,
)
def test_adapters_go_to_and_from_peft(name, settings, tmp_path):
    base = imported(tmp_path, name)
    expected = call_peer("language_references:save_adapter", tmp_path / "source", tmp_path / "peft", settings)
    nntrainer("import", tmp_path / "peft", base, "-o", tmp_path / "lora")
    model = tmp_path / "lora/model.ini"
    assert loss(model, tmp_path / "chats.jsonl") == pytest.approx(expected, rel=1e-5)
    for kind in ("peft", "hf"):
        nntrainer("export", model, "-o", tmp_path / f"out-{kind}", "--format", kind)
    directories = (tmp_path / directory for directory in ("source", "out-peft", "out-hf", "theirs"))
    assert call_peer("language_references:load_exports", *directories) == pytest.approx(
        [expected] * 2, rel=1e-5
    )
    nntrainer("import", tmp_path / "out-peft", base, "-o", tmp_path / "again")
    assert loss(tmp_path / "again/model.ini", tmp_path / "chats.jsonl") == pytest.approx(expected, rel=1e-5)


@pytest.mark.peers
@pytest.mark.parametrize("name", ["granitemoe", "qwen3_moe"])
def test_a_mixture_of_types_from_llama_cpp(name, tmp_path):
    nntrainer("export", imported(tmp_path, name), "-o", tmp_path / "float.gguf")
    run_program("llama-quantize", tmp_path / "float.gguf", path := tmp_path / "mixed.gguf", "Q4_K_M", 1)
    nntrainer("import", path, "-o", tmp_path / "back")
    actual = loss(tmp_path / "back/model.ini", tmp_path / "chats.jsonl")
    assert actual == pytest.approx(reference(name)["loss"], rel=3e-2)
