"""Writes log_mel.npz: what librosa gives for the cases of test_log_mel.py. Run it where librosa is installed."""

from pathlib import Path

import librosa
import numpy as np

CASES = {
    "sample_rate=16000 n_fft=512 win_length=400 hop_length=160 n_mels=40 f_min=0 f_max=8000": 2000,
    "sample_rate=44100 n_fft=1024 win_length=1024 hop_length=441 n_mels=24 f_min=125 f_max=7500": 2500,
    "sample_rate=8000 n_fft=128 win_length=77 hop_length=200 n_mels=9 f_min=300 f_max=4000": 1000,
}
NAMES = {"sample_rate": "sr", "f_min": "fmin", "f_max": "fmax"}

arrays = {"version": librosa.__version__}
for keys, samples in CASES.items():
    sweep = np.sin(1.5 * np.arange(samples) ** 2 / samples)
    x = (0.5 * sweep + np.random.default_rng(0).normal(0, 0.02, samples)).astype(np.float32)
    options = {NAMES.get(key, key): int(value) for key, value in (word.split("=") for word in keys.split())}
    mel = librosa.feature.melspectrogram(y=x.astype(float), center=False, htk=True, norm=None, **options)
    arrays |= {f"x {keys}": x, f"y {keys}": np.log(mel.T + 1e-6).astype(np.float32)}
np.savez(Path(__file__).with_name("log_mel.npz"), **arrays)
