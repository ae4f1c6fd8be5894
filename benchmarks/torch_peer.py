"""Builds a workload's INI file in PyTorch, times it, and prints one JSON object. `speed.py` and `gpu.py` run this.

It imports nothing of the product, so that it runs in any environment that has PyTorch.
"""

import argparse
import configparser
import json
import math
import statistics
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

SETTINGS = {"Model", "Optimizer", "LearningRateScheduler"}
ACTIVATIONS = {
    **{"relu": nn.ReLU, "relu6": nn.ReLU6, "sigmoid": nn.Sigmoid},
    **{"tanh": nn.Tanh, "gelu": nn.GELU, "swish": nn.SiLU},
}
WARM_UP_STEPS, MIN_STEPS = 2, 5


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Lstm(nn.Module):
    def __init__(self, section, x):
        super().__init__()
        self.lstm = nn.LSTM(x.shape[-1], section.getint("unit"), batch_first=True)
        self.sequences = section.getboolean("return_sequences", False)

    def forward(self, x):
        states = self.lstm(x.flatten(1, -2))[0]
        return states if self.sequences else states[:, -1]


class Attention(nn.Module):
    def __init__(self, section, *inputs):
        super().__init__()
        width = inputs[0].shape[-1]
        self.heads = section.getint("num_heads", 1)
        self.projections = nn.ModuleList(nn.Linear(x.shape[-1], width) for x in inputs)
        self.out = nn.Linear(width, width)

    def forward(self, *inputs):
        heads = [
            project(x.flatten(1, -2)).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project, x in zip(self.projections, inputs, strict=True)
        ]
        mixed = functional.scaled_dot_product_attention(*heads)
        return self.out(mixed.transpose(1, 2).flatten(2))


def pair(text):
    return tuple(map(int, text.split(",") * 2))[:2]


def convolution(section, x):
    kernel, stride = pair(section["kernel_size"]), pair(section.get("stride", "1,1"))
    # For odd kernels, even padding gives the sizes and the work of `same` without a padded copy.
    named = {"valid": (0, 0), "same": tuple(size // 2 for size in kernel)}
    text = section.get("padding", "valid")
    padding = named.get(text) or pair(text)
    filters, groups = section.getint("filters"), section.getint("groups", 1)
    return nn.Conv2d(x.shape[1], filters, kernel, stride, padding, groups=groups, bias=has_bias(section))


def pooling(section, x):
    if section["pooling"] == "global_average":
        return nn.AdaptiveAvgPool2d(1)
    kind = {"max": nn.MaxPool2d, "average": nn.AvgPool2d}[section["pooling"]]
    padding = section.get("padding", "0")
    return kind(pair(section["pool_size"]), pair(section.get("stride", "1,1")), pair(padding))


def has_bias(section):
    return not section.getboolean("disable_bias", False)


LAYERS = {
    "fully_connected": lambda section, x: nn.Linear(x.shape[-1], section.getint("unit"), has_bias(section)),
    "conv2d": convolution,
    "pooling2d": pooling,
    "batch_normalization": lambda section, x: nn.BatchNorm2d(x.shape[1], eps=1e-3, momentum=0.01),
    "layer_normalization": lambda section, x: nn.LayerNorm(x.shape[-1], eps=1e-3),
    "dropout": lambda section, x: nn.Dropout(section.getfloat("dropout_rate")),
    "flatten": lambda section, x: nn.Flatten(),
    "addition": lambda section, *inputs: Apply(lambda first, *rest: sum(rest, first)),
    "lstm": Lstm,
    "multi_head_attention": Attention,
}


class Network(nn.Module):
    """The layers in file order. A closing softmax is left to the loss, as is usual in PyTorch."""

    def __init__(self, sections, sample):
        super().__init__()
        self.layers, self.sources = nn.ModuleList(), []
        names, values = [sections[0].name], [sample]
        for section in sections[1:]:
            sources = [names.index(name) for name in section.get("input_layers", names[-1]).split(",")]
            inputs = [values[source] for source in sources]
            layer = nn.ModuleList([LAYERS[section["type"]](section, *inputs)])
            if section.get("activation", "softmax") != "softmax":
                layer.append(ACTIVATIONS[section["activation"]]())
            if not section.getboolean("trainable", True):
                layer.requires_grad_(False).eval()
            self.layers.append(layer)
            self.sources.append(sources)
            names.append(section.name)
            with torch.no_grad():
                values.append(layer[0](*inputs))
        self.output_shape = values[-1].shape[1:]
        self.last_use = {source: i for i, sources in enumerate(self.sources) for source in sources}

    def forward(self, x):
        values = [x]
        for position, (layer, sources) in enumerate(zip(self.layers, self.sources, strict=True)):
            inputs = [values[source] for source in sources]
            for source in sources:  # hold on to nothing that a hand-written model would let go
                if self.last_use[source] == position:
                    values[source] = None
            for module in layer:
                inputs = [module(*inputs)]
            values.append(inputs[0])
        return values[-1]


def training_step(config, network, x, compiled, captured, autocast):
    if config["Model"]["loss"] == "cross":
        loss, label = functional.cross_entropy, torch.randint(math.prod(network.output_shape), (len(x),))
    else:
        loss, label = functional.mse_loss, torch.rand(len(x), *network.output_shape)
    optimizer = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[config["Optimizer"]["type"]](
        [weight for weight in network.parameters() if weight.requires_grad],
        lr=config["LearningRateScheduler"].getfloat("learning_rate"),
        fused=True,
        **({"capturable": True} if captured and config["Optimizer"]["type"] == "adam" else {}),
    )

    def forward():
        with torch.autocast(x.device.type, torch.bfloat16) if autocast else nullcontext():
            return loss(network(x), label)

    run_forward = torch.compile(forward) if compiled else forward

    def step():
        optimizer.zero_grad()
        run_forward().backward()
        optimizer.step()

    return step


def as_graph(step):
    """The same step, recorded once as a CUDA graph and then replayed without Python."""
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda step=step: graph.replay()  # `step` owns the tensors that the graph accesses


def export(config, network, x, path):
    closing = nn.Softmax(-1) if config["Model"]["loss"] == "cross" else nn.Identity()
    torch.onnx.export(nn.Sequential(network, closing).eval(), (x,), path, dynamo=False)


def build(arguments):
    config = configparser.ConfigParser()
    config.read_string(arguments.model.read_text(encoding="utf-8"))
    sections = [config[name] for name in config.sections() if name not in SETTINGS]
    has_images = any(section["type"] == "conv2d" for section in sections)
    shape = [int(size) for size in sections[0]["input_shape"].split(":")]
    while not has_images and len(shape) > 1 and shape[0] == 1:
        del shape[0]
    network = Network(sections, torch.rand(2, *shape))
    x = torch.rand(1 if arguments.onnx else config["Model"].getint("batch_size"), *shape)
    if arguments.onnx:
        return export(config, network, x, arguments.onnx)
    if has_images and "channels-last" in arguments.mode:
        network.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    compiled, captured = "compile" in arguments.mode, "graph" in arguments.mode
    step = training_step(config, network, x, compiled, captured, "autocast" in arguments.mode)
    return as_graph(step) if captured else step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument(
        "--mode",
        default="eager",
        help="eager, or some of channels-last, compile, autocast and graph, joined by +",
    )
    parser.add_argument("--cuda", action="store_true", help="on the GPU, in float32 without TF32")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--onnx", type=Path, metavar="FILE", help="only export the network, at batch 1")
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)
    torch.set_num_threads(arguments.threads)

    if arguments.cuda:
        torch.set_default_device("cuda")
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True

    step = build(arguments)
    if arguments.onnx:
        return print("{}")
    torch.set_default_device(None)  # it would look at every call
    step()
    first_step_at = time.time()
    for _ in range(WARM_UP_STEPS - 1):
        step()
    times, end = [], time.perf_counter() + arguments.seconds
    steps_between_waits = 10 if arguments.cuda else 1
    while len(times) < MIN_STEPS or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(steps_between_waits):
            step()
        if arguments.cuda:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / steps_between_waits)
    status = Path("/proc/self/status").read_text()
    report = {
        "version": torch.__version__,
        "step_ms": 1000 * statistics.median(times),
        "first_step_at": first_step_at,
        "peak_rss_bytes": 1024 * int(status.partition("VmHWM:")[2].split()[0]),
        "device_bytes": torch.cuda.max_memory_allocated() if arguments.cuda else 0,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
