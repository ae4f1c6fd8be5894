"""`compute_type = INT8` in a language model, from the commands."""

import pytest

from nntrainer_cli.jobs.sampling import Sampling
from nntrainer_cli.training.batching import generation
from tests.interchange.huggingface.decoders import support, tiny
from tests.support import at_minimum, needs_native, nntrainer

pytestmark = needs_native
INT8 = "--set", "model.compute_type=INT8"


def create_model(directory, family="llama"):
    return support.adapted(directory, family, "--quantize", "Q5_0")


def record_logits(monkeypatch, model, *options):
    """Return the bytes of the logits of every generated token."""
    recorded, choose = [], Sampling.choose

    def record(self, logits, *arguments):
        recorded.append(logits.tobytes())
        return choose(self, logits, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Sampling, "choose", record)
        nntrainer("generate", model, tiny.PROMPT * 2, "--raw", "--max-tokens", 3, *INT8, *options)
    assert recorded
    return recorded


@pytest.mark.parametrize("family", ["gemma2", "granitemoe"])
def test_the_loss_is_near_that_of_float32_on_both_engines(tmp_path, family):
    model, chats = create_model(tmp_path, family), tmp_path / "chats.jsonl"
    exact, native = support.loss(model, chats), support.loss(model, chats, *INT8)
    assert native != exact and native == pytest.approx(exact, rel=0.01)
    assert native == pytest.approx(support.loss(model, chats, *INT8, "--engine", "numpy"), rel=1e-3)


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_logits_do_not_depend_on_threads_or_chunks(tmp_path, monkeypatch, family):
    model = create_model(tmp_path, family)
    expected = record_logits(monkeypatch, model, "--threads", 1)
    for chunk_size, threads in ((1, 1), (7, 3)):
        monkeypatch.setattr(generation, "_MAX_INT8_CHUNK_TOKENS", chunk_size)
        assert record_logits(monkeypatch, model, "--threads", threads) == expected


@pytest.mark.slow
def test_the_minimum_budget_changes_no_bit(tmp_path):
    model = create_model(tmp_path, "granitemoe")
    for field, command in (
        ("loss", ("eval", model, "--data", tmp_path / "chats.jsonl")),
        ("tokens", ("generate", model, tiny.PROMPT, "--max-tokens", 8)),
    ):
        assert (
            at_minimum(*command, *INT8, "--json").json[field]
            == nntrainer(*command, *INT8, "--json").json[field]
        )


def test_training_steps_stay_in_float32(tmp_path):
    support.imported(tmp_path, "llama", "--quantize", "Q8_0")
    adapters = []
    for compute_type in ("FP32", "INT8"):
        nntrainer("train", support.tuning(tmp_path, lora_rank=2, epochs=2, compute_type=compute_type))
        adapters.append(support.saved(tmp_path))
        (tmp_path / "tuned.safetensors").unlink()
    support.assert_near(*adapters, 0)


@pytest.mark.parametrize(
    ("compute_type", "message"), [("INT8", "'--quantize Q8_0'"), ("FAKE_INT8", "neither FAKE_INT8 nor")]
)
def test_a_model_that_would_not_compute_in_integers_is_rejected(tmp_path, compute_type, message):
    model = support.imported(tmp_path)
    assert message in nntrainer("check", model, "--set", f"model.compute_type={compute_type}", status=2).err
