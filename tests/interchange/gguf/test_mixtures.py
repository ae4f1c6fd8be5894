"""`--quantize Q4_K_M`, and the files that llama-quantize writes."""

from collections import Counter

import gguf
import numpy as np
import pytest

from nntrainer_cli.quantization.mixtures import select_storages
from tests.interchange.gguf.test_gguf import run_program
from tests.interchange.huggingface.decoders import support, tiny
from tests.support import nntrainer


def read_types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def read_values(path):
    return {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}


def export_model(directory, model, name, *options):
    nntrainer("export", model, "-o", directory / name, *options)
    return directory / name


def run_llama_quantize(source, mixture):
    run_program("llama-quantize", source, path := source.with_name("theirs.gguf"), mixture, 1)
    return path


def list_matrices(block_count):
    roles = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")
    return ["token_embd.weight", *(f"blk.{i}.{role}.weight" for i in range(block_count) for role in roles)]


def test_the_sensitive_blocks_get_more_bits():
    storages = select_storages("Q4_K_M", list_matrices(16), {})
    blocks = [0, 1, 4, 7, 10, 13, 14, 15]
    expected = {
        "token_embd.weight",
        *(f"blk.{i}.{role}.weight" for i in blocks for role in ("attn_v", "ffn_down")),
    }
    assert {name for name, storage in storages.items() if storage != "Q4_K"} == expected
    assert {storages[name] for name in expected} == {"Q6_K"}


def test_an_untied_embedding_and_eight_experts():
    storages = select_storages("Q4_K_M", [*list_matrices(8), "output.weight"], {"num_local_experts": 8})
    assert (storages["token_embd.weight"], storages["output.weight"]) == ("Q4_K", "Q6_K")
    assert Counter(storages.values()) == {"Q8_0": 16, "Q5_K": 8, "Q6_K": 5, "Q4_K": 21}


def test_import_and_export_choose_the_same_types(tmp_path):
    model = support.imported(tmp_path, "granitemoe")
    exported = export_model(tmp_path, model, "exported.gguf", "--quantize", "q4_k_m")
    nntrainer("import", tmp_path / "source", "-o", tmp_path / "mixed", "--quantize", "Q4_K_M")
    assert read_types(export_model(tmp_path, tmp_path / "mixed/model.ini", "kept.gguf")) == read_types(
        exported
    )
    assert {"Q5_0", "Q8_0", "F32"} <= set(read_types(exported).values())
    for name in ("out.safetensors", "out.ini"):
        assert (
            "one type"
            in nntrainer("export", model, "-o", tmp_path / name, "--quantize", "Q4_K_M", status=2).err
        )


@pytest.mark.peers
@pytest.mark.parametrize("family", ["llama3", "qwen3_moe", "phi3", "lfm2", "qwen3_5", "gpt2"])
def test_each_tensor_gets_the_type_that_llama_quantize_picks(tmp_path, family):
    model = support.imported(tmp_path, family)
    expected = read_types(run_llama_quantize(export_model(tmp_path, model, "plain.gguf"), "Q4_K_M"))
    assert read_types(export_model(tmp_path, model, "exported.gguf", "--quantize", "Q4_K_M")) == expected
    nntrainer("import", tmp_path / "source", "-o", tmp_path / "mixed", "--quantize", "Q4_K_M")
    # Reordering heads that are narrower than a block requantizes their matrix.
    expected |= {name: "Q8_0" for name in expected if "ssm_out" in name}
    assert read_types(export_model(tmp_path, tmp_path / "mixed/model.ini", "kept.gguf")) == expected


@pytest.mark.peers
@pytest.mark.parametrize("mixture", ["Q2_K", "Q3_K_M", "Q4_K_M", "IQ4_XS"])
def test_rows_of_256_values_load_and_round_as_in_llama_cpp(tmp_path, mixture):
    sizes = {64: 256, 32: 128, 96: 512}
    shapes = {
        name: [sizes.get(size, size) for size in shape] for name, shape in support.shapes("llama").items()
    }
    config = tiny.CONFIGS["llama"] | {"hidden_size": 256, "intermediate_size": 512}
    nntrainer("import", tiny.write_model(tmp_path / "source", config, shapes), "-o", tmp_path / "base")
    plain = export_model(tmp_path, tmp_path / "base/model.ini", "plain.gguf")
    theirs = run_llama_quantize(plain, mixture)
    nntrainer("import", theirs, "-o", tmp_path / "back")
    expected = read_values(theirs)
    np.testing.assert_equal(
        read_values(export_model(tmp_path, tmp_path / "back/model.ini", "back.gguf")), expected
    )
    if mixture == "Q4_K_M":
        ours = read_values(
            export_model(tmp_path, tmp_path / "base/model.ini", "ours.gguf", "--quantize", mixture)
        )
        for name, exact in read_values(plain).items():
            assert np.linalg.norm(ours[name] - exact) <= 1.005 * np.linalg.norm(expected[name] - exact), name
