"""Which layers run on the packed tokens of a `text_input`, and that they compute the same as on padded texts."""

from dataclasses import dataclass

import numpy as np
import pytest

from nntrainer_cli import Model, plugin
from nntrainer_cli.errors import InputError
from nntrainer_cli.graph.layer import LAYERS
from tests.support import ROOT, compiled, nntrainer_process, write_ini

LENGTH, WIDTH = 40, 8
TEXTS = np.random.default_rng(0).integers(1, 9, (3, LENGTH)) * (np.arange(LENGTH) < [[3], [17], [1]])
LABELS = np.random.default_rng(1).normal(size=(3, LENGTH * 2))


def format_model(keys, packed=True):
    """The layer of `keys` before a pooling, or after it. `mask` then zeroes the rows of the padding."""
    tested = "tested", keys
    unpack = "unpack", "type=token_pooling pooling=none"
    sections = [
        ("model", f"loss=mse batch_size=3 max_length={LENGTH}"),
        ("optimizer", "type=sgd learning_rate=0.5"),
        ("tokens", "type=text_input"),
        ("words", f"type=token_embedding vocabulary=9 unit={WIDTH}"),
        ("is_token", "type=compare relation=equal input_layers=words,words"),
        ("mask", "type=token_pooling pooling=none"),
        ("mix", "type=self_attention num_heads=2 input_layers=words,words,words"),
        *((tested, unpack) if packed else (unpack, tested)),
        ("head", f"type=fully_connected unit={WIDTH}"),
        ("masked", "type=multiply input_layers=head,mask"),
        ("out", "type=fully_connected unit=2"),
    ]
    return "".join(f"[{name}]\n" + "\n".join(text.split()) + "\n" for name, text in sections)


@dataclass(frozen=True)
class Reverse(plugin.Kernel):
    def run(self, x, y):
        y[...] = x[..., ::-1]

    def gradient(self, call, dy):
        return [self(dy)]


class DeclaredReverse(Reverse):
    row_wise = True


def center_heads(ctx, x):
    heads = plugin.Permute((0, 1, 3, 2))(x.reshape(x.shape[0], x.shape[2], 2, -1))
    return plugin.combine("subtract", heads, plugin.mean_to(heads, (*heads.shape[:3], 1))).reshape(*x.shape)


FORWARDS = {
    "declared": lambda ctx, x: DeclaredReverse()(x),
    "heads": center_heads,
    "halves": lambda ctx, x: plugin.concat(plugin.split(x, 3, [3, 5])[::-1], 3),
    "undeclared": lambda ctx, x: Reverse()(x),
    "token_rows": lambda ctx, x: DeclaredReverse()(x.reshape(x.shape[0], -1)).reshape(*x.shape),
    "text_mean": lambda ctx, x: plugin.combine("add", x, plugin.mean_to(x, (x.shape[0], 1, 1, WIDTH))),
    "batch_mean": lambda ctx, x: plugin.combine("add", x, plugin.mean_to(x, (1, *x.shape[1:]))),
    "positions": lambda ctx, x: plugin.combine("add", x, ctx.weight("table").reshape(1, 1, -1, WIDTH)),
    "length_scale": lambda ctx, x: plugin.Affine(1 / x.shape[2])(x),
    "fixed_length": lambda ctx, x: x.reshape(x.shape[0], 1, LENGTH, WIDTH),
}


class Custom(plugin.Layer):
    function: str = plugin.prop(doc="A key of FORWARDS.")

    def finalize(self, ctx):
        if self.function == "positions":
            ctx.request_weight("table", (LENGTH, WIDTH))

    def forward(self, ctx, x):
        return FORWARDS[self.function](ctx, x)


@pytest.fixture(autouse=True)
def _register_custom_layer(monkeypatch):
    monkeypatch.setitem(LAYERS.classes, "custom", Custom)


@pytest.mark.parametrize(
    "keys",
    [
        "type=custom function=declared",
        "type=custom function=heads",
        "type=custom function=halves",
        "type=fully_connected unit=5 distribute=true activation=softmax",
        "type=linear unit=5 lora_rank=2 lora_alpha=3",
        "type=rms_normalization group_width=4",
        "type=clip min=-0.1 max=0.1",
        "type=reduce_mean axis=3",
        "type=log_softmax",
    ],
)
def test_packed_tokens_train_like_padded_texts(tmp_path, keys):
    packed, padded = (
        Model.load(write_ini(tmp_path, format_model(keys, each)), threads=1).initialize()
        for each in (True, False)
    )
    initial = packed.get_weights()
    padded.set_weights(initial)
    for model in (packed, padded):
        model.train(TEXTS, LABELS, epochs=2, shuffle=False)
    assert not np.array_equal(packed.get_weights()["words:weight.0"], initial["words:weight.0"])
    for name, expected in padded.get_weights().items():
        np.testing.assert_allclose(packed.get_weights()[name], expected, atol=1e-6)
    np.testing.assert_allclose(packed.infer(TEXTS), padded.infer(TEXTS), atol=1e-6)


def test_the_example_plugin_trains_like_on_padded_texts(tmp_path):
    np.hstack([TEXTS, LABELS]).astype("<f4").tofile(tmp_path / "data.dat")
    losses = []
    for packed in (True, False):
        ini = write_ini(
            tmp_path, format_model("type=prelu", packed) + "[train_set]\ntype=file\npath=data.dat"
        )
        options = "--plugin", ROOT / "examples" / "plugin.py", "--epochs", 3, "--json"
        losses.append(nntrainer_process("train", ini, *options).json["train"]["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ("type=custom function=undeclared", "kernel Reverse may mix tokens .*declare 'row_wise = True'"),
        ("type=custom function=token_rows", "kernel DeclaredReverse depends on"),
        ("type=custom function=text_mean", "kernel SumTo depends on"),
        ("type=custom function=batch_mean", "kernel SumTo depends on"),
        ("type=custom function=positions", "kernel Binary depends on a token's position"),
        ("type=custom function=length_scale", "depends on the number of tokens"),
        ("type=custom function=fixed_length", "needs a fixed number of tokens"),
        ("type=dropout dropout_rate=0.1", "kernel Dropout depends on"),
        ("type=positional_encoding max_timestep=40", "kernel AddSinusoids depends on"),
        ("type=layer_normalization axis=2", "kernel Permute depends on"),
        ("type=lstm unit=8 return_sequences=true", "kernel Recurrence depends on"),
        ("type=position_embedding max_timestep=40 distribute=true", "'distribute' hides"),
        ("type=addition input_layers=mix,mask", "also reads a layer that is not packed"),
    ],
)
def test_a_layer_that_depends_on_the_rows_is_rejected(keys, reason):
    with pytest.raises(
        InputError, match=rf"\[tested\] cannot work on the packed tokens .*{reason}.*pooling = none"
    ):
        compiled(format_model(keys))


@pytest.mark.parametrize(
    ("keys", "message"),
    [("type=flatten", "does not have one row for each token"), ("type=identity", "cannot be an output")],
)
def test_a_model_without_pooling_is_rejected(keys, message):
    text = "[model]\n[tokens]\ntype=text_input\n[words]\ntype=token_embedding\nvocabulary=9\nunit=8\n[last]\n"
    with pytest.raises(InputError, match=message):
        compiled(text + keys)
