"""Writes notes about trips, with the spans of their people, cities and days: python make.py DIRECTORY

The sentences are model-written templates. Each name in the test set is one that training never sees.
"""

import json
import random
import re
import sys
from pathlib import Path

TEMPLATES = [
    "{person} flies to {city} on {day}.",
    "Book a hotel in {city} for {person}, please.",
    "On {day}, {person} meets {person} in {city}.",
    "Is there a train from {city} to {city} on {day}?",
    "{person} has cancelled, so the room in {city} is free.",
    "Ask {person} whether the meeting can move to {day}.",
    "The office is closed, and nobody travels this week.",
]
DAYS = ["Monday", "Tuesday", "Friday", "Sunday", "3 May", "14 June", "21 October", "New Year's Eve"]
SYLLABLES = ["al", "be", "cor", "da", "el", "fi", "gan", "ka", "lo", "mi", "nor", "ra", "sen", "to", "vi"]


def draw_name(draw: random.Random, syllable_count: int) -> str:
    return "".join(draw.choices(SYLLABLES, k=syllable_count)).title()


def create_record(draw: random.Random, syllable_count: int) -> dict[str, object]:
    text, spans = "", []
    for index, part in enumerate(re.split("[{}]", draw.choice(TEMPLATES))):
        if index % 2:
            names = [draw_name(draw, syllable_count) for _ in range(1 + (part == "person"))]
            value = draw.choice(DAYS) if part == "day" else " ".join(names)
            spans.append([len(text), len(text + value), part])
            text += value
        else:
            text += part
    return {"text": text, "label": spans}


if __name__ == "__main__":
    draw, directory = random.Random(0), Path(sys.argv[1])
    directory.mkdir(parents=True, exist_ok=True)
    for name, count, syllable_counts in ("train", 300, (2, 4)), ("test", 60, (3,)):
        records = (create_record(draw, draw.choice(syllable_counts)) for _ in range(count))
        lines = dict.fromkeys(
            json.dumps(record) + "\n" for record in records if record["label"] or name == "train"
        )
        (directory / f"{name}.jsonl").write_text("".join(lines))
