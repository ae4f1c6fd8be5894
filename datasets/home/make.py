"""Writes train.jsonl and test.jsonl: requests to a home assistant, each with the command that it stands for."""

import json
import random
from pathlib import Path

ROOMS = ["hall", "kitchen", "bedroom", "garage", "office", "bathroom", "attic", "living room"]
#: These appear in the test set alone.
NEW_ROOMS = ["cellar", "nursery", "dining room"]
#: For each device and action, ways to ask for it. The last is kept for the test set.
REQUESTS = {
    ("light", "on"): [
        "Turn on the {} light",
        "It's too dark in the {}",
        "Lights on in the {}, please",
        "Could you switch the {} light on?",
    ],
    ("light", "off"): [
        "Turn off the {} light",
        "Kill the lights in the {}",
        "Nobody needs light in the {} now",
        "Please switch the {} light off",
    ],
    ("fan", "on"): [
        "Start the {} fan",
        "It's stuffy in the {}",
        "Fan on in the {}",
        "Turn on the fan in the {}",
    ],
    ("fan", "off"): [
        "Stop the {} fan",
        "The fan in the {} is too loud",
        "Fan off in the {}",
        "Turn the {} fan off",
    ],
    ("blinds", "open"): [
        "Open the {} blinds",
        "Let the sun into the {}",
        "Raise the blinds in the {}",
        "Can you open the blinds in the {}?",
    ],
    ("blinds", "close"): [
        "Close the {} blinds",
        "The sun is blinding me in the {}",
        "Lower the blinds in the {}",
        "I'd like the {} blinds closed",
    ],
    ("heating", None): [
        "Set the {} to {} degrees",
        "Heat the {} to {}",
        "Make the {} {} degrees warm",
        "I want the {} at {} degrees",
    ],
}


def lines(rooms: list[str], ways: slice, draw: random.Random) -> list[str]:
    made = []
    for (device, action), requests in REQUESTS.items():
        for request, room in ((request, room) for request in requests[ways] for room in rooms):
            degrees = 16 + int(draw.random() * 9)
            command = {"device": device, "room": room, "set": action or degrees}
            turns = ("user", request.format(room, degrees)), ("assistant", json.dumps(command))
            made.append(
                json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}) + "\n"
            )
    return sorted(made, key=lambda _: draw.random())


if __name__ == "__main__":
    draw, directory = random.Random(0), Path(__file__).parent
    (directory / "train.jsonl").write_text("".join(lines(ROOMS, slice(-1), draw)))
    (directory / "test.jsonl").write_text("".join(lines(NEW_ROOMS + ROOMS[:1], slice(-1, None), draw)))
