"""Tables of text pairs."""

import csv

import numpy as np

from tests.interchange.huggingface.encoders.tiny import WORDS

#: Words that are one token of the tiny encoders.
KNOWN_WORDS = [word for word in WORDS if word.isalpha()]
WORDS_OF_SCRATCH = [a + b + c for a in "bdkmt" for b in "aeiou" for c in "lnrs"]


def draw_pairs(count, words=KNOWN_WORDS, length=6):
    """Return rows of two texts of `length` words, and the number of those that they share."""
    random, rows = np.random.default_rng(0), []
    for shared_count in random.integers(length + 1, size=count):
        drawn = random.permutation(words)
        second = [*drawn[:shared_count], *drawn[length : 2 * length - shared_count]]
        rows.append((" ".join(drawn[:length]), " ".join(random.permutation(second)), int(shared_count)))
    return rows


def draw_matches(count, words=KNOWN_WORDS):
    """Return pairs whose texts share most words. Some texts recur, on either side."""
    pairs = [row[:2] for row in draw_pairs(4 * count, words) if row[2] >= 4][:count]
    for index in range(0, count - 3, 9):
        pairs[index + 1] = pairs[index][0], pairs[index + 1][1]
        pairs[index + 2] = pairs[index + 2][0], pairs[index][1]
        pairs[index + 3] = pairs[index + 3][0], pairs[index][0]
    return pairs


def write_table(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path
