"""Transformers and PEFT load what is exported, and still give the numbers in references.json."""

import pytest

from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import adapted, reference
from tests.oracles import call_peer, download_or_skip
from tests.support import nntrainer

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_peft_and_transformers_load_what_is_exported(name, tmp_path):
    model = adapted(tmp_path, name)
    for kind in ("peft", "hf"):
        nntrainer("export", model, "-o", tmp_path / f"out-{kind}", "--format", kind)
    directories = (tmp_path / directory for directory in ("source", "out-peft", "out-hf", "theirs"))
    losses = call_peer("language_references:load_exports", *directories)
    assert losses == pytest.approx([reference(name)["adapted_loss"]] * 2, rel=1e-5)
    nntrainer("import", tmp_path / "out-hf", "-o", tmp_path / "merged")
    nntrainer("import", tmp_path / "theirs", tmp_path / "base/model.ini", "-o", tmp_path / "again")
    assert (tmp_path / "again/model.safetensors").read_bytes() == (
        tmp_path / "lora/model.safetensors"
    ).read_bytes()


@pytest.mark.parametrize("name", [*tiny.CONFIGS, *(name for name in tiny.PUBLISHED if "360M" not in name)])
def test_the_reference_is_what_the_libraries_give(name, tmp_path):
    """The largest model takes minutes in float64, so only the script that writes the references runs it."""
    if name in tiny.CONFIGS:
        actual = call_peer("language_references:reference", tiny.CONFIGS[name], tmp_path)
    else:
        actual = call_peer("language_references:published", download_or_skip(name))
    assert actual.keys() == reference(name).keys()
    for key, expected in reference(name).items():
        if not isinstance(expected, dict):
            assert actual[key] == (pytest.approx(expected, rel=1e-5) if "loss" in key else expected), key
            continue
        assert actual[key].keys() == expected.keys()
        for tensor, (shape, norm, projection) in expected.items():
            assert actual[key][tensor][0] == shape
            assert actual[key][tensor][1:] == pytest.approx([norm, projection], abs=1e-4 * norm + 1e-7), (
                tensor
            )
