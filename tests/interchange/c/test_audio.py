"""On a microcontroller, `log_mel` reads its clip from the caller, one frame at a time."""

import numpy as np
import pytest

from nntrainer_cli import Model
from tests.interchange.c.support import assert_close, export, run, trained_both_ways, with_samples
from tests.layers.cases import section
from tests.support import needs_native, write_ini

pytestmark = needs_native

#: Predicts the clip on stdin from floats, from 16-bit samples and from a stream, which must give the same bits.
MAIN = r"""
#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include "model.h"

static model_arena arena;
static int16_t samples[MODEL_INPUT_SIZE];
static float values[MODEL_INPUT_SIZE], outputs[3][MODEL_OUTPUT_SIZE];
static size_t position, available = MODEL_INPUT_SIZE;

static bool read_stream(void *context, size_t sample, size_t first, size_t count, float *to) {
    assert(first == position && sample == 0 && context == values);
    if ((position += count) > available) return false;
    memcpy(to, values + first, count * sizeof *to);
    return true;
}

int main(void) {
    assert(fread(samples, sizeof samples, 1, stdin) == 1 && MODEL_SAMPLE_RATE == 8000 && !model_self_test(&arena));
    for (size_t i = 0; i < MODEL_INPUT_SIZE; i++) values[i] = samples[i] / 32768.0f;
    assert(!model_predict(&arena, values, outputs[0]) && !model_predict_pcm16(&arena, samples, outputs[1]));
    assert(!model_predict_from(&arena, read_stream, values, outputs[2]) && position == MODEL_INPUT_SIZE);
    assert(!memcmp(outputs[0], outputs[1], sizeof *outputs) && !memcmp(outputs[0], outputs[2], sizeof *outputs));
    for (size_t i = 0; i < MODEL_OUTPUT_SIZE; i++) printf("%.9g\n", outputs[0][i]);

    position = 0, available--;
    assert(model_predict_from(&arena, read_stream, values, outputs[2]) == MODEL_READ_FAILED);
    values[MODEL_INPUT_SIZE - 1] = NAN;
    assert(model_predict(&arena, values, outputs[0]) == MODEL_BAD_SAMPLE);
    assert(model_predict_pcm16(&arena, NULL, outputs[0]) == MODEL_BAD_ARGUMENT);
}
"""


@pytest.mark.parametrize(
    ("shape", "keys", "front"),
    [
        ("1:1:8000", "n_fft=256 hop_length=160 n_mels=20", "identity"),
        ("3:1:333", "n_fft=32 win_length=21 hop_length=45 n_mels=3 f_min=300 f_max=3500", "identity"),
        ("2:1:301", "n_fft=64 hop_length=7 n_mels=5", "negative"),
    ],
    ids=["overlapping frames", "gaps between frames", "after another layer"],
)
def test_floats_pcm16_and_a_stream_give_the_spectrogram(shape, keys, front, tmp_path):
    text = section("model", "batch_size=1") + section("front", f"type={front} input_shape={shape}")
    ini = write_ini(tmp_path, text + section("mel", f"type=log_mel sample_rate=8000 {keys}"))
    project = export(ini, "--inference-only").build(goal="libmodel.a")
    size = int(project.constant("INPUT_SIZE"))
    samples = np.random.default_rng(0).integers(-32768, 32768, size).astype("<i2")
    samples.tofile(tmp_path / "clip.dat")
    (tmp_path / "main.c").write_text(MAIN)
    inputs = tmp_path / "main.c", project.directory / "libmodel.a"
    run("cc", f"-I{project.directory}/include", *inputs, "-lm", "-o", tmp_path / "main")
    with (tmp_path / "clip.dat").open() as clip:
        actual = np.array(run(tmp_path / "main", stdin=clip).stdout.split(), float)
    expected = Model.load(ini, threads=1).infer((samples / 32768).reshape(1, *map(int, shape.split(":"))))
    np.testing.assert_allclose(actual, expected.ravel(), rtol=0, atol=1e-5)
    if front == "identity":  # Besides the output, the arena holds the scratch of one frame, and not the clip.
        assert project.metadata["arena_bytes"] < 4 * expected.size + 3200


@pytest.mark.parametrize("settings", ["", "micro_batch=3"])
def test_training_reads_and_scales_each_clip(settings, tmp_path):
    text = section("model", f"loss=cross batch_size=4 {settings}") + section(
        "optimizer", "type=sgd learning_rate=0.001"
    )
    text += section("mel", "type=log_mel input_shape=2:1:200 n_fft=64 hop_length=40 n_mels=4 flatten=true")
    ini = with_samples(tmp_path, text + section("out", "type=fully_connected unit=3 activation=softmax"))
    ini.write_text(ini.read_text() + "scale = 0.5\nmean = 0.1, -0.2\nstd = 2, 3\n")
    project = export(ini).build()
    project.model("test")
    assert_close(*trained_both_ways(project, ini), 1e-5)

    samples = np.fromfile(tmp_path / "data.dat", "<f4").reshape(11, -1)
    samples[6, 250] = np.inf
    samples.tofile(tmp_path / "bad.dat")
    error = project.model("train", tmp_path / "bad.dat", "-o", tmp_path / "bad.state", status=2).stderr
    assert "at sample 6" in error
