"""Personalises timm's pretrained ResNet-18 here and in PyTorch, and compares logits, accuracy and memory.

Run it with a Python that has torch, onnx, onnxscript, safetensors, pillow and huggingface_hub. It downloads the
model (45 MB) and needs GNU time. `--python` names the interpreter that has nntrainer, if that is another.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch import nn

ROOT = Path(__file__).absolute().parent.parent
CONFIGS = ROOT / "configs" / "photos"
CLASSES = ("top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
PER_CLASS = {"train": 40, "test": 100}
# The recipe of personalise.ini.
EPOCHS, BATCH_SIZE, RATES, DECAY_STEPS = 4, 8, (1e-3, 1e-5), 200
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class Block(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        stride = filters // channels
        self.conv1, self.bn1 = nn.Conv2d(channels, filters, 3, stride, 1, bias=False), nn.BatchNorm2d(filters)
        self.conv2, self.bn2 = nn.Conv2d(filters, filters, 3, 1, 1, bias=False), nn.BatchNorm2d(filters)
        shortcut = nn.Conv2d(channels, filters, 1, stride, bias=False), nn.BatchNorm2d(filters)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(64, filters // 2), filters), Block(filters, filters))
            for filters in (64, 128, 256, 512)
        )
        self.global_pool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(512, 1000)

    def frozen(self, x):
        x = self.maxpool(self.bn1(self.conv1(x)).relu())
        return self.layer4[0](self.layer3(self.layer2(self.layer1(x))))

    def trained(self, x):
        return self.fc(self.global_pool(self.layer4[1](x)).flatten(1))

    def forward(self, x):
        return self.trained(self.frozen(x))


def write_images(directory):
    for split_name, count in PER_CLASS.items():
        data = np.load(ROOT / "datasets" / "fashion" / f"{split_name}.npz")
        for position, name in enumerate(CLASSES):
            (directory / split_name / name).mkdir(parents=True, exist_ok=True)
            for index, pixels in enumerate(data["x"][data["y"] == position][:count]):
                Image.fromarray(pixels).save(directory / split_name / name / f"{index}.png")


def read_images(paths):
    images = [Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR) for path in paths]
    return (torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255 - MEAN) / STD


def features(model, directory):
    """The frozen layers are in inference mode and the images never change, so once is enough."""
    paths = sorted(directory.glob("*/*.png"))
    with torch.no_grad():
        parts = [model.frozen(read_images(paths[at : at + 8])) for at in range(0, len(paths), 8)]
    return torch.cat(parts), torch.tensor([CLASSES.index(path.parent.name) for path in paths])


def torch_accuracy(model, directory, seed):
    (x, y), (test_x, test_y) = features(model, directory / "train"), features(model, directory / "test")
    torch.manual_seed(seed)
    model.fc = nn.Linear(512, len(CLASSES))
    for weight in model.fc.parameters():
        nn.init.zeros_(weight)
    optimizer = torch.optim.Adam([*model.layer4[1].parameters(), *model.fc.parameters()], RATES[0], eps=1e-7)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, RATES[1] / RATES[0], DECAY_STEPS)
    model.layer4[1].train()
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(x)).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model.trained(x[batch]), y[batch]).backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        predicted = torch.cat([model.eval().trained(part).argmax(1) for part in test_x.split(50)])
    return (predicted == test_y).float().mean().item()


def measure(python, directory, seed):
    def nntrainer(*arguments):
        """Returns the standard output and the peak resident MiB."""
        timed = ["time", "-f", "%M", "-o", directory / "peak", python, "-m", "nntrainer_cli", *arguments]
        output = subprocess.run(list(map(str, timed)), cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        return output, int((directory / "peak").read_text()) / 1024

    state = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model = ResNet18().eval()
    model.load_state_dict(load_file(state))
    write_images(directory)
    x = read_images(directory / "test" / name / "0.png" for name in CLASSES)
    np.save(directory / "x.npy", x.numpy())
    with torch.no_grad():
        logits = model(x).numpy()
    torch.onnx.export(model, (x[:1],), directory / "resnet18.onnx", verbose=False)
    nntrainer("import", directory / "resnet18.onnx", "-o", directory / "onnx", "--verify")
    nntrainer("import", state, CONFIGS / "resnet18.ini", "-o", directory / "state")
    figures = {}
    for route in ("onnx", "state"):
        nntrainer(
            "infer",
            directory / route / "model.ini",
            directory / "x.npy",
            "--output",
            directory / f"{route}.npy",
        )
        difference = np.abs(np.load(directory / f"{route}.npy").reshape(logits.shape) - logits).max()
        figures[f"{route}_logit_difference"] = float(difference)
    paths = {
        "resnet.weights": directory / "state" / "model.safetensors",
        "train_set.path": directory / "train",
        "test_set.path": directory / "test",
        "model.save_path": directory / "photos.safetensors",
    }
    options = [f"--set={key}={path}" for key, path in paths.items()]
    output, figures["peak_mib"] = nntrainer(
        "train", CONFIGS / "personalise.ini", *options, "--memory-budget=192MiB", f"--seed={seed}", "--json"
    )
    figures["accuracy"] = json.loads(output)["test"]["accuracy"]
    figures["torch_accuracy"] = torch_accuracy(model, directory, seed)
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(options.python, Path(scratch), options.seed), indent=1))
