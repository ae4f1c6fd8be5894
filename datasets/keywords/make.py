"""Writes the keyword clips beside this file. Needs the program espeak-ng, and the extra `sound`."""

import io
import subprocess
from pathlib import Path

import numpy as np
import soundfile
import soxr

HERE, RATE = Path(__file__).parent, 16000
OTHERS = [
    "left",
    "right",
    "up",
    "down",
    "house",
    "tree",
    "seven",
    "water",
    "hello",
    "window",
    "music",
    "three",
]
ACCENTS = ("en-us", "en-gb", "en-gb-scotland", "en-029", "en-gb-x-rp")
#: No voice of the test set is heard in training.
VOICES = {
    "train": ["m1", "m2", "m3", "m4", "m5", "f1", "f2", "f3", "klatt", "klatt2"],
    "test": ["m6", "m7", "f4", "f5"],
}
CLIPS = {"train": 50, "test": 12}
random = np.random.default_rng(0)


def hiss(samples: int) -> np.ndarray:
    width = random.integers(1, 12)
    noise = np.convolve(random.normal(size=samples), np.ones(width) / width**0.5, "same")
    return noise * 10 ** random.uniform(-4, -2)


def spoken(word: str, voice: str) -> np.ndarray:
    if word == "quiet":
        return hiss(RATE)
    word = random.choice(OTHERS) if word == "other" else word
    options = ["-v", f"{random.choice(ACCENTS)}+{voice}", "-s", random.integers(110, 190)]
    options += ["-p", random.integers(25, 75)]
    said = subprocess.run(
        ["espeak-ng", "--stdout", *map(str, options), word], capture_output=True, check=True
    )
    wave, rate = soundfile.read(io.BytesIO(said.stdout))
    wave = soxr.resample(wave, rate, RATE)
    wave = wave[: np.flatnonzero(np.abs(wave) > 0.01)[-1]]
    return wave * random.uniform(0.1, 0.8) / np.abs(wave).max()


def save(path: Path, wave: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, wave, RATE, format="OGG", subtype="OPUS", compression_level=0.95)


for part, voices in VOICES.items():
    for word in ("yes", "no", "stop", "other", "quiet"):
        for number in range(CLIPS[part]):
            save(HERE / part / word / f"{number:02}.opus", spoken(word, voices[number % len(voices)]))

recording = random.normal(0, 0.002, 7 * RATE)
for second, word, voice in zip((1.5, 3.5, 5.5), ("yes", "stop", "no"), VOICES["test"], strict=False):
    wave = spoken(word, voice)
    start = int(second * RATE) - len(wave) // 2
    recording[start : start + len(wave)] += wave
soundfile.write(HERE / "recording.wav", recording, RATE, "PCM_16")
