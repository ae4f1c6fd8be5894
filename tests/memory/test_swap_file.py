import numpy as np
import pytest

from nntrainer_cli.jobs.train import TrainRequest, train
from nntrainer_cli.ops.embedding import Lookup
from nntrainer_cli.training.arrays import ArraySamples
from nntrainer_cli.training.loop import Observer
from tests.memory.test_same_bits import squeeze
from tests.support import run_of

pytestmark = pytest.mark.filterwarnings("ignore:the swap directory")


def test_an_activation_with_a_weight_s_name_has_its_own_place_in_the_swap_file(tmp_path, monkeypatch):
    monkeypatch.setattr(Lookup, "name", "Embedding")  # a kernel names its outputs
    text = "[Model]\nloss = cross\nbatch_size = 8\n[Optimizer]\ntype = adam\n"
    text += "[words]\ntype = embedding\ninput_shape = 40\nin_dim = 900\nout_dim = 16\n"
    text += "".join(f"[fc{n}]\ntype = fully_connected\nunit = 64\nactivation = tanh\n" for n in range(4))
    text += "[flat]\ntype = flatten\n[out]\ntype = fully_connected\nunit = 3\nactivation = softmax\n"

    def table(run):
        samples = ArraySamples(run.plan.model.signature, np.arange(640).reshape(16, 40), np.arange(16) % 3)
        train(run, TrainRequest(last_epoch=1), Observer(), {"train": samples})
        return run.weights.copy("words:Embedding").tobytes()

    swapping = squeeze(run_of(text, engine="numpy", swap=tmp_path), 0, -1)
    written = [
        c.reads[0].buffer for c in swapping.plan.layout.main.schedule.calls if c.kernel.name == "SwapOut"
    ]
    assert {b.kind for b in written if b.name.partition("#")[0] == "words:Embedding"} == {
        "weight",
        "activation",
    }
    assert table(swapping) == table(run_of(text, engine="numpy"))
