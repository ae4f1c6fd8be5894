"""Every layer, optimizer and schedule, exported for the portable target and held to `nntrainer train`."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from nntrainer_cli.graph.layer import LAYERS
from nntrainer_cli.optimizers.rates import RATE_SCHEDULES
from nntrainer_cli.optimizers.rules import OPTIMIZERS
from tests.interchange.c.support import (
    EVERY_CASE,
    assert_close,
    dense,
    every_layer,
    export,
    run,
    trained_both_ways,
    with_samples,
)
from tests.interchange.huggingface.decoders.support import imported, tuning
from tests.layers.cases import TYPES, UnsupportedLayer, section
from tests.support import compiled, needs_native, nntrainer, write_ini

pytestmark = [needs_native, pytest.mark.filterwarnings("ignore::nntrainer_cli.errors.NNTrainerWarning")]

FALLING = "max_learning_rate=0.05 min_learning_rate=0.01 decay_steps=4"
#: The keys of [Model], of the optimizer and of the schedule.
WAYS_TO_TRAIN = [
    ("micro_batch=3", "type=sgd momentum=0.9", "type=constant learning_rate=0.1 warmup_steps=3"),
    (
        "clip_grad_by_norm=0.1",
        "type=adam",
        "type=exponential learning_rate=0.02 decay_rate=0.5 decay_steps=2",
    ),
    ("continue_train=true", "type=adamw weight_decay=0.1", f"type=cosine {FALLING}"),
    ("compute_type=BF16", "type=sgd", "type=constant learning_rate=0.1"),
    ("freeze=hidden", "type=sgd", f"type=linear {FALLING}"),
    (
        "model_tensor_type=FP16-FP16 loss_scale=1e9",
        "type=sgd",
        "type=step learning_rate=0.1,0.02 iteration=2",
    ),
]


def built_in(registry):
    return {cls for cls in registry.classes.values() if cls.__module__.startswith("nntrainer_cli.")}


def test_the_cases_cover_the_registries():
    assert {case.type for case in EVERY_CASE} == TYPES
    for_text = {cls for cls in built_in(LAYERS) if not issubclass(cls, UnsupportedLayer)} - set(
        map(LAYERS.classes.get, TYPES)
    )
    assert for_text == set(map(LAYERS.classes.get, ("text_input", "select_text", "next_token")))  # see below
    for registry, position in ((OPTIMIZERS, 1), (RATE_SCHEDULES, 2)):
        types = {way[position].split()[0].removeprefix("type=") for way in WAYS_TO_TRAIN}
        assert {registry.classes[name] for name in types} == built_in(registry)


@pytest.mark.slow
def test_every_layer_trains_and_predicts(tmp_path):
    ini = every_layer(tmp_path)
    project = export(ini).add_every_kernel().build()
    project.model("test")
    assert_close(*trained_both_ways(project, ini, epochs=1))

    weights = "--weights", tmp_path / "by_python.safetensors"
    project.model("infer", tmp_path / "inputs.dat", "-o", tmp_path / "by_c.dat", *weights)
    nntrainer(
        "infer",
        ini,
        tmp_path / "inputs.dat",
        "--no-labels",
        "-o",
        tmp_path / "y.npy",
        *weights,
        "--batch-size",
        1,
    )
    found, expected = np.fromfile(tmp_path / "by_c.dat", "<f4"), np.load(tmp_path / "y.npy").ravel()
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)

    objects = [
        path for part in ("library", "kernels") for path in project.directory.glob(f"build/{part}/**/*.o")
    ]
    symbols = [line.split()[-2:] for line in run("nm", "-g", *objects).stdout.splitlines() if " " in line]
    assert all(name.startswith("model_") for kind, name in symbols if kind != "U")
    needed = {name for kind, name in symbols if kind == "U"} - {name for kind, name in symbols if kind != "U"}
    assert not [
        name for name in needed if any(word in name for word in ("alloc", "printf", "puts", "thread"))
    ]
    assert "init_array" not in run("objdump", "-h", *objects).stdout


@pytest.mark.parametrize(
    ("model", "optimizer", "rates"), WAYS_TO_TRAIN, ids=[way[0] for way in WAYS_TO_TRAIN]
)
def test_ways_to_train(model, optimizer, rates, tmp_path):
    hidden = "weight_regularizer=l2norm weight_regularizer_constant=0.01"
    ini = with_samples(tmp_path, dense(model, optimizer, hidden) + section("LearningRateScheduler", rates))
    project = export(ini).build()
    project.model("test")
    assert_close(*trained_both_ways(project, ini), 1e-3 if "16" in model else 1e-5)
    losses = [
        nntrainer("eval", ini, "--data", tmp_path / "data.dat", "--json", "--weights", path).json["loss"]
        for path in tmp_path.glob("by_*.safetensors")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_bf16_on_a_microcontroller_takes_little_work_space_and_is_warned_of(tmp_path):
    ini, sizes = with_samples(tmp_path, dense().replace("1:1:5", "1:1:300").replace("unit=6", "unit=300")), []
    for name in ("FP32", "BF16"):
        options = "--format", "c", "--target", "portable", f"--set=model.compute_type={name}", "--json"
        outcome = nntrainer("export", ini, "-o", tmp_path / name, *options)
        sizes.append(outcome.json["arena_bytes"])
    assert sizes[1] < sizes[0] + 20_000 and "portable has no BF16 instructions" in outcome.err


def test_a_bi_encoder_with_segments_learns_from_pairs(tmp_path):
    text = "".join(
        section(*each)
        for each in (
            ("model", "loss=mse batch_size=3 max_length=12"),
            ("optimizer", "type=sgd learning_rate=0.1"),
            ("train_set", "type=file path=data.dat"),
            ("tokens", "type=text_input separator_token=3 escape_token=9"),
            ("words", "type=token_embedding vocabulary=9 unit=8"),
            ("segments", "type=token_embedding vocabulary=2 unit=8 input_layers=tokens(1)"),
            ("sum", "type=addition input_layers=words,segments"),
            ("pool", "type=token_pooling"),
            ("first", "type=select_text index=0"),
            ("second", "type=select_text index=1 input_layers=pool"),
            ("both", "type=pair_features input_layers=first,second"),
            ("out", "type=fully_connected unit=1"),
        )
    )
    ini, lengths = write_ini(tmp_path, text), np.arange(2, 12)[:, None]
    texts = np.random.default_rng(0).integers(1, 10, (10, 12)) * (np.arange(12) < lengths)
    np.hstack([texts.reshape(5, -1), lengths[:5] / 5]).astype("<f4").tofile(tmp_path / "data.dat")
    assert_close(*trained_both_ways(export(ini).build(), ini), 1e-5)


def test_an_encoder_learns_from_padded_texts(tmp_path):
    text = section("model", "loss=cross batch_size=3 max_length=40") + section(
        "optimizer", "type=sgd learning_rate=0.1"
    )
    text += section("positions", "type=text_input") + section(
        "words", "type=token_embedding vocabulary=9 unit=8"
    )
    text += section("mix", "type=self_attention num_heads=2 input_layers=words,words,words")
    text += section("pool", "type=token_pooling") + section(
        "out", "type=fully_connected unit=2 activation=softmax"
    )
    ini = write_ini(tmp_path, text + section("train_set", "type=file path=data.dat"))
    texts = np.random.default_rng(0).integers(1, 9, (5, 40)) * (np.arange(40) < [[3], [9], [1], [40], [17]])
    np.hstack([texts, np.eye(2)[[0, 1, 1, 0, 1]]]).astype("<f4").tofile(tmp_path / "data.dat")
    project = export(ini).build()
    project.model("test")
    assert_close(*trained_both_ways(project, ini), 1e-5)
    weights = "--weights", tmp_path / "by_c.safetensors"
    found = project.infer(texts, *weights)
    nntrainer(
        "infer", ini, project.directory / "inputs.dat", "--no-labels", "-o", tmp_path / "y.npy", *weights
    )
    np.testing.assert_allclose(found, np.load(tmp_path / "y.npy"), 1e-5)


def test_a_language_model_learns_from_token_ids(tmp_path):
    imported(tmp_path, "llama", "--quantize", "Q8_0")
    ini = tuning(
        tmp_path, optimizer="type = sgd\nlearning_rate = 0.1", lora_rank=2, max_length=72, batch_size=2
    )
    model, rows = compiled(ini), []
    assert any(LAYERS.classes[node.type].predicts_tokens for node in model.graph.nodes)
    data = model.data.open(0)
    text = data.sets["train"]
    for start, length, _ in text.spans.take(np.arange(text.samples)).tolist():
        stored, row = text.stored(start, length), np.full((2, 72), -1)
        row[:, : length - 1] = np.maximum(stored, ~stored)[:-1], np.maximum(stored[1:], -1)
        rows.append(row)
    data.close()
    np.array(rows, "<f4").tofile(tmp_path / "data.dat")

    project = export(ini).build()
    project.model("test")
    found, expected = trained_both_ways(project, ini, epochs=1)
    assert_close(found, expected)
    assert all("lora" in name for name in found) and any(
        found[name].any() for name in found if "loraB" in name
    )
    nntrainer("generate", ini, "the sun", "--weights", tmp_path / "by_c.safetensors", "--max-tokens", 1)
    assert load_file(tmp_path / "by_c.safetensors").keys() == expected.keys()

    rows[0][0, 1] = 10**6
    np.array(rows, "<f4").tofile(tmp_path / "data.dat")
    rejection = project.model("train", tmp_path / "data.dat", "-o", tmp_path / "x.state", status=2)
    assert "at sample 0" in rejection.stderr
    assert (
        "generation"
        in nntrainer("export", ini, "-o", tmp_path / "d", "--format", "c", "--inference-only", status=2).err
    )


def test_every_tile_of_the_scalar_matmul(tmp_path):
    """Widths below, at and past a tile and a block; one row, pairs and a remainder; weights of each storage type."""
    layers = [
        "unit=41 activation=relu input_shape=1:1:37",
        "unit=32 activation=gelu",
        "unit=35 activation=relu6 weight_dtype=FP16 trainable=false",
        "unit=7 activation=relu",
        "unit=8",
        "unit=3 activation=softmax",
    ]
    text = section("model", "loss=cross batch_size=7") + section("optimizer", "type=sgd learning_rate=0.1")
    text += "".join(section(f"dense{i}", f"type=fully_connected {keys}") for i, keys in enumerate(layers))
    ini = with_samples(tmp_path, text, 15)
    project = export(ini).build()
    project.model("test")
    assert_close(*trained_both_ways(project, ini), 1e-5)
