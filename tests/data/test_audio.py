"""Directories of clips, long recordings and pipes."""

import io
import json
import re
import subprocess
import warnings

import numpy as np
import pytest
import soundfile

from nntrainer_cli import Model
from nntrainer_cli.data.decoders.audio import AudioDecoder, Windows, describe
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.errors import InputError
from tests.data.support import load, load_all, read, sections, signature
from tests.support import COMMAND, ENVIRONMENT, at_minimum, nntrainer, write_ini

RATE, LENGTH = 8000, 2000
MODEL, KEYS = signature(str(LENGTH), "2"), {"type": "sound", "path": "clips", "sample_rate": RATE}
INI = """
[model]
epochs = 6
batch_size = 4
loss = cross
save_path = w.safetensors
[optimizer]
type = adam
learning_rate = 0.02
[train_set]
type = sound
path = clips
valid_split = 0.25
[mel]
type = log_mel
input_shape = 1:1:2000
sample_rate = 8000
n_fft = 128
n_mels = 8
[mean]
type = reduce_mean
axis = 2
[level]
type = layer_normalization
axis = 3
[pitch]
type = fully_connected
unit = 2
activation = softmax
"""


def tone(hertz, seconds=LENGTH / RATE, rate=RATE):
    times = np.arange(round(seconds * rate)) / rate
    return 0.5 * np.sin(2 * np.pi * hertz * times) * np.sin(np.pi * times / seconds)


def save(path, wave, rate=RATE, subtype=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, wave, rate, subtype)
    return path


def first_clip(directory, name, wave, rate=RATE, subtype=None, **keys):
    save(directory / "clips" / "a" / name, wave, rate, subtype)
    save(directory / "clips" / "b" / "b.wav", tone(900))
    return load(directory, MODEL, **KEYS | keys)[0][0].reshape(-1)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sound")
    for n in range(8):
        save(directory / "clips" / "low" / f"{n}.wav", tone(300 + 9 * n))
        save(directory / "clips" / "high" / f"{n}.flac", tone(2500 + 9 * n, rate=44100), 44100)
    save(directory / "long.wav", np.concatenate([tone(320), tone(2520), tone(320)]))
    outcome = nntrainer("train", ini := write_ini(directory, INI), "--json")
    assert outcome.json["valid"]["accuracy"] == 1 and "warning" not in outcome.err
    return ini


def predictions(*arguments, stdin=None):
    rows = nntrainer("infer", *arguments, "--json", stdin=stdin).json["predictions"]
    return [(row["time"], row["class"]) for row in rows], np.array([row["outputs"] for row in rows])


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "channels", "tolerance"),
    [
        ("a.wav", 8000, "PCM_U8", 1, 1e-2),
        ("a.WAV", 44100, "PCM_16", 2, 1e-3),
        ("a.wav", 96000, "PCM_24", 6, 1e-3),
        ("a.wav", 4000, "FLOAT", 1, 1e-3),
        ("a.wav", 8000, "ULAW", 1, 2e-2),
        ("a.flac", 48000, "PCM_24", 2, 1e-3),
        ("a.aiff", 16000, "PCM_32", 1, 1e-3),
        ("a.ogg", 16000, "VORBIS", 1, 3e-2),
    ],
)
def test_any_rate_depth_and_channel_count(tmp_path, name, rate, subtype, channels, tolerance):
    wave = np.outer(tone(440, rate=rate), np.linspace(0.5, 1.5, channels) if channels > 1 else 1)
    np.testing.assert_allclose(first_clip(tmp_path, name, wave, rate, subtype), tone(440), atol=tolerance)


def test_a_short_clip_is_centred_and_a_long_one_cut_where_it_is_loudest(tmp_path):
    word = tone(440, 0.1)
    np.testing.assert_allclose(first_clip(tmp_path, "a.wav", word), np.pad(word, 600), atol=1e-4)
    with pytest.warns(UserWarning, match=r"1 file\(s\), such as .*a.wav, are far longer"):
        clip = first_clip(tmp_path, "a.wav", np.pad(word, (17000, 3000)))
    assert np.average(np.arange(LENGTH), weights=clip**2) == pytest.approx(LENGTH / 2, abs=LENGTH / 32)
    with warnings.catch_warnings(action="error"):
        first_clip(tmp_path, "a.wav", np.pad(word, (17000, 3000)), long_clips="loudest")


@pytest.mark.parametrize(("samples", "hop"), [(10, 3), (11, 3), (4, 2), (23, 7), (9, 1)])
@pytest.mark.parametrize("block", [1, 3, 50])
def test_windows_do_not_depend_on_the_blocks(samples, hop, block):
    ramp = np.arange(samples)[None]
    found = list(Windows(4, hop).of(ramp[:, n : n + block] for n in range(0, samples, block)))
    assert [start for start, _ in found] == sorted({*range(0, samples - 3, hop), samples - 4})
    assert all(window[0].tolist() == list(range(start, start + 4)) for start, window in found)


def test_split_recordings_stay_on_one_side(tmp_path):
    for n in range(8):
        save(tmp_path / "clips" / "ab"[n % 2] / f"{n}.wav", np.full(3 * LENGTH, n / 8))
    sets, _ = load_all(tmp_path, MODEL, train=KEYS | {"long_clips": "split", "valid_split": 0.25})
    train, valid = (sets[split_name][0][:, 0, 0, 0].tolist() for split_name in ("train", "valid"))
    assert (len(train), len(valid)) == (18, 6) and not set(train) & set(valid)
    assert sets["valid"][1].sum(axis=0).ravel().tolist() == [3, 3]


def test_augmentation_is_bounded_repeatable_and_only_in_training(tmp_path):
    click = np.eye(1, LENGTH, 1000)[0] / 2
    first_clip(tmp_path, "a.wav", click)
    data = sections(tmp_path, MODEL, train=KEYS | {"time_shift": 0.01, "noise": 0.02}).open(0)
    clips = np.array([read(data.sets["train"], [0], epoch)[0].ravel() for epoch in range(60)])
    moves, levels = clips.argmax(axis=1) - 1000, clips[:, :800].std(axis=1)
    assert -80 <= moves.min() < -50 and 50 < moves.max() <= 80
    assert levels.min() < 0.004 and 0.016 < levels.max() < 0.0215
    np.testing.assert_array_equal(read(data.sets["train"], [1, 0], 7)[0][1].ravel(), clips[7])
    np.testing.assert_array_equal(read(data.sets["train"], [0])[0].ravel(), click)
    data.close()


@pytest.mark.parametrize(
    ("wave", "rate", "keys", "message"),
    [
        (np.zeros(0), RATE, {}, "a.wav: holds no audio"),
        (np.array([0, np.nan]), RATE, {}, "a.wav: holds a NaN"),
        (np.zeros(9), 20, {}, "a.wav: has 20 Hz"),
        (np.zeros(9), RATE, {"flip": "true"}, "is for images"),
        (np.zeros(9), RATE, {"time_shift": 100}, "expected seconds, less than the input's 0.25"),
    ],
)
def test_mistakes(tmp_path, wave, rate, keys, message):
    with pytest.raises(InputError, match=message):
        first_clip(tmp_path, "a.wav", wave, rate, "FLOAT", **keys)


def test_clips_and_recordings(trained):
    directory = trained.parent
    assert predictions(trained, directory / "clips" / "high")[0] == [(0, "high")] * 8
    assert predictions(trained, directory / "long.wav", "--hop", 0.25)[0] == [
        (0, "low"),
        (0.25, "high"),
        (0.5, "low"),
    ]
    lines = nntrainer("infer", trained, directory / "long.wav", "--format", "csv").out.splitlines()
    assert lines[0].startswith("file,row,time,class") and len(lines) == 10 and ",,0.25,high," in lines[5]
    assert nntrainer("eval", trained, "--data", directory / "clips", "--json").json["accuracy"] == 1


def test_a_pipe_gives_what_the_file_gives(trained):
    path = trained.parent / "long.wav"
    times, outputs = predictions(trained, path)
    wav = path.read_bytes()
    endless = wav[:4] + b"\x24\0\0\x80" + wav[8:40] + b"\0\0\0\x80" + wav[44:]  # as arecord writes it
    for stream in (wav[44:], wav + b"LIST" * 500, endless):
        found = predictions(trained, "-", stdin=stream)
        assert found[0] == times
        np.testing.assert_allclose(found[1], outputs, atol=1e-6)
    faster = (tone(2520, rate=48000) * 32767).astype("<i2").tobytes()
    assert predictions(trained, "-", "--rate", 48000, stdin=faster)[0] == [(0, "high")]
    soundfile.write(flac := io.BytesIO(), tone(300), RATE, format="FLAC")
    soundfile.write(mp3 := io.BytesIO(), tone(300), RATE, format="MP3")
    for stream, message in (
        (b"", "holds no audio"),
        (flac.getvalue(), "as a file"),
        (mp3.getvalue(), "as a file"),
        (wav[:30], "WAV header"),
    ):
        assert message in nntrainer("infer", trained, "-", stdin=stream, status=2).err


class TricklingStream(io.BytesIO):
    """Delivers an odd number of bytes at a time, which splits frames."""

    def read1(self, size):
        return super().read1(min(size, 1001))


WAV_FORMATS = [
    (container, subtype, "FILE")
    for container in ("WAV", "WAVEX", "RF64")
    for subtype in soundfile.available_subtypes(container)
    if not subtype.startswith("MPEG")  # which libsndfile cannot write into a WAV file
]


@pytest.mark.parametrize(("container", "subtype", "endian"), [*WAV_FORMATS, ("WAV", "FLOAT", "BIG")])
def test_every_wav_format_decodes_alike_from_a_file_and_a_pipe(container, subtype, endian, tmp_path):
    path, origin = tmp_path / "a.wav", Origin("a.wav")
    samples = np.stack([tone(300), tone(700)][: 1 if subtype.startswith(("G", "NMS")) else 2], axis=1)
    soundfile.write(path, samples, RATE, subtype, endian, container)
    expected, content = soundfile.read(path, dtype="float32", always_2d=True)[0].T, path.read_bytes()
    listener, streams, offset = AudioDecoder(len(expected), RATE), [content], content.index(b"data") + 4
    if container != "RF64":
        for size in (bytes(4), b"\xff" * 4):
            streams.append(content[:4] + size + content[8:offset] + size + content[offset + 4 :])
    for stream in streams:
        path.write_bytes(stream)
        assert describe(path, origin) == (RATE, expected.shape[1] / RATE)
        for blocks in (listener.file(path, origin), listener.pipe(TricklingStream(stream), None, origin)):
            np.testing.assert_array_equal(np.hstack(list(blocks)), expected)


def test_metadata_after_an_empty_data_chunk_is_not_audio():
    soundfile.write(wav := io.BytesIO(), np.zeros(0), RATE, format="WAV")
    content = wav.getvalue() + b"LIST\4\0\0\0INFO"
    stream = io.BytesIO(content[:4] + (len(content) - 8).to_bytes(4, "little") + content[8:])
    with pytest.raises(InputError, match="holds no audio"):
        list(AudioDecoder(1, RATE).pipe(stream, None, Origin("pipe")))


@pytest.mark.parametrize("container", ["RAW", "WAV"])
def test_a_live_pipe_is_answered_before_it_ends(container, trained):
    subtype = "PCM_16" if container == "RAW" else "FLOAT"
    soundfile.write(stream := io.BytesIO(), tone(320), RATE, subtype, "LITTLE", container)
    content = re.sub(rb"(?s)data....", b"data\xff\xff\xff\xff", stream.getvalue(), count=1)
    command = [*COMMAND, "infer", str(trained), "-", "--format", "jsonl"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(content)
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["class"] == "low"
        process.stdin.close()
    assert process.returncode == 0


def test_options_and_rates_that_cannot_apply_are_rejected(trained):
    path = trained.parent / "long.wav"
    assert "a file states its own" in nntrainer("infer", trained, path, "--rate", 8000, status=2).err
    changed = nntrainer("infer", trained, path, "--set", "mel.sample_rate=16000", status=2)
    assert "trained at 8000 Hz" in changed.err


def test_cached_spectrograms_change_no_number(trained, tmp_path):
    plain, cached = (
        nntrainer("train", trained, "--save", tmp_path / "w.bin", "--json", *more).json
        for more in ((), ("--set", "model.cache_features=true"))
    )
    assert plain["valid"] == cached["valid"]


def test_within_the_stated_minimum(trained, tmp_path):
    long = save(tmp_path / "long.ogg", np.zeros((48000 * 20, 2)), 48000)
    at_minimum("train", trained, "--save", tmp_path / "w.bin", "--epochs", 1, "--set", "train_set.noise=0.1")
    at_minimum("infer", trained, long, trained.parent / "clips")


@pytest.mark.parametrize("gains", [(1, -1), (1, 0), (0, 1), (1, -1, 1, -1), (0, 1, -1)])
def test_cancelling_and_silent_channels_give_the_mono_recording(gains, tmp_path):
    mono = np.random.default_rng(0).uniform(-0.5, 0.5, 20_000).astype(np.float32)
    soundfile.write(path := tmp_path / "a.wav", np.outer(mono, gains), RATE, "FLOAT")
    decoder = AudioDecoder(1, RATE)
    for blocks in (
        decoder.file(path, Origin("a")),
        decoder.pipe(io.BytesIO(path.read_bytes()), None, Origin("a")),
    ):
        np.testing.assert_array_equal(np.hstack(list(blocks))[0], mono)


def test_unrelated_channels_are_averaged(tmp_path):
    stereo = np.random.default_rng(0).uniform(-0.5, 0.5, (20_000, 2)).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", stereo, RATE, "FLOAT")
    blocks = AudioDecoder(1, RATE).file(tmp_path / "a.wav", Origin("a"))
    np.testing.assert_array_equal(np.hstack(list(blocks))[0], stereo.mean(axis=1))


def test_floats_at_the_scale_of_integers_are_rejected(trained, tmp_path):
    samples = np.sin(np.arange(LENGTH)) * 9000
    soundfile.write(path := tmp_path / "a.wav", samples, RATE, "FLOAT")
    for data in (path, samples):
        with pytest.raises(InputError, match=r"has a sample of .*, but full scale is 1"):
            Model.load(trained).predict(data)
        assert len(Model.load(trained, {"train_set.max_amplitude": 32768}).predict(data)) == 1
