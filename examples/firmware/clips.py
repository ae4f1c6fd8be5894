"""Appends audio files to what the emulated board's microphone gives: 16-bit clips, each with its class index or -1.

python examples/firmware/clips.py MODEL.ini READINGS.dat [--enroll] CLIP.wav...

With --enroll, a clip's class is the name of its directory, and the classes take turns. Of a long recording, the
loudest window is used.
"""

import argparse
from collections import defaultdict
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np

from nntrainer_cli import Model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("readings", type=Path)
parser.add_argument("--enroll", action="store_true")
parser.add_argument("clips", type=Path, nargs="+")
options = parser.parse_args()

model = Model.load(options.model, threads=1)
preprocessing = model.preprocessing
if any(preprocessing.get(key) not in (None, 1, [], ()) for key in ("scale", "mean", "std")):
    parser.error("the model scales its clips, so Model.preprocess does not give a microphone's samples")
clips_by_class = defaultdict(list)
for path in options.clips:
    class_index = preprocessing["classes"].index(path.parent.name) if options.enroll else -1
    clips_by_class[class_index].append((path, class_index))
with options.readings.open("ab") as file:
    for path, class_index in filter(None, chain.from_iterable(zip_longest(*clips_by_class.values()))):
        loudest = max(model.preprocess(path), key=np.linalg.norm)
        samples = np.rint(32768 * loudest).clip(-32768, 32767)
        file.write(samples.astype("<i2").tobytes() + np.array(class_index, "<f4").tobytes())
