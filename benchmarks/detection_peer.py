"""Times an update of a detector in PyTorch, and prints its milliseconds as JSON. `detection.py` runs this.

The model file is one that `nntrainer export -o FILE.ini` flattened. The dense targets are made before the timing, so
PyTorch does not pay for assigning them, as nntrainer does.
"""

import argparse
import configparser
import json
import re
import statistics
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch_peer import LAYERS, MIN_STEPS, WARM_UP_STEPS, Apply, Network

LAYERS |= dict.fromkeys(("input", "multiout", "activation"), lambda section, x: nn.Identity())
LAYERS["upsample2d"] = lambda section, x: nn.Upsample(scale_factor=section.getint("kernel_size"))
LAYERS["detection"] = lambda section, *inputs: Apply(lambda *logits: torch.cat(logits, 1))


def read_layers(config):
    sections = [config[name] for name in config.sections() if config[name].get("type") in LAYERS]
    for section in sections[1:]:
        section["input_layers"] = re.sub(r"\(\d+\)| ", "", section["input_layers"])
    return sections


def compute_loss(scores, boxes, score_targets, box_targets, box_weights):
    entropies = functional.binary_cross_entropy_with_logits(scores, score_targets, reduction="none")
    predicted = torch.cat([8 * (boxes[:, :2].sigmoid() - 0.5), 2 * functional.logsigmoid(boxes[:, 2:])], 1)
    score_loss = ((scores.sigmoid() - score_targets) ** 2 * entropies).sum()
    return (score_loss + (box_weights * (predicted - box_targets).abs()).sum()) / len(scores)


def create_step(config, mode):
    sections = read_layers(config)
    x = torch.rand(config["Model"].getint("batch_size"), *map(int, sections[0]["input_shape"].split(":")))
    network = Network(sections, x[:2])
    if mode != "eager":
        network.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    scores, boxes = (torch.rand_like(each) for each in network(x).split([network.output_shape[0] - 4, 4], 1))
    targets = scores, boxes, torch.rand_like(boxes)
    optimizer = torch.optim.AdamW([each for each in network.parameters() if each.requires_grad], fused=True)

    def forward():
        return compute_loss(*network(x).split([scores.shape[1], 4], 1), *targets)

    run_forward = torch.compile(forward) if mode == "compile" else forward

    def step():
        optimizer.zero_grad()
        run_forward().backward()
        optimizer.step()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--mode", choices=("eager", "channels-last", "compile"), required=True)
    parser.add_argument("--threads", type=int, required=True)
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)
    torch.set_num_threads(arguments.threads)
    config = configparser.ConfigParser()
    config.read(arguments.model, encoding="utf-8")
    step, times = create_step(config, arguments.mode), []
    for _ in range(WARM_UP_STEPS + 2 * MIN_STEPS):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    print(
        json.dumps({"version": torch.__version__, "step_ms": 1000 * statistics.median(times[WARM_UP_STEPS:])})
    )


if __name__ == "__main__":
    main()
