"""One `init` project for each kind of data: its data, its options, and the commands that read its model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.released import datasets, pretrained

MODEL_FILE = "model/model.ini"
GENERATION_COMMANDS = [
    ["generate", MODEL_FILE, "the tea", "--temperature=0", "--max-tokens=8", "--json"],
    ["generate", MODEL_FILE, "the tea", "--temperature=0", "--max-tokens=8", "--raw", "--json"],
]


@dataclass(frozen=True)
class Project:
    """Paths in its commands are relative to the directory that `write_inputs` fills."""

    write_data: Callable
    #: Of the data's path; empty for a directory.
    suffix: str
    sample_count: int
    #: Options of `init`, separated by spaces.
    options: str = ""
    #: Values for `init --set` that make the network tiny, separated by spaces.
    tiny_overrides: str = ""
    #: Writes the model for `init --from`, at `pretrained_path`.
    write_pretrained: Callable | None = None
    pretrained_path: str = "source"
    #: The model file, for a kind of model that `init` does not write.
    model_text: str = ""
    new_sample_count: int = 4

    @property
    def training_data(self):
        return f"train{self.suffix}"

    @property
    def new_data(self):
        return f"new{self.suffix}"

    @property
    def inference_input(self):
        """None for a language model."""
        if self.write_data is datasets.write_chats:
            return None
        return "new/images" if self.write_data is datasets.write_masks else self.new_data

    def write_inputs(self, directory, scale=1):
        """Write `scale` times `sample_count` training samples, the new data and the pretrained model."""
        rng = np.random.default_rng(0)
        directory.mkdir(parents=True)
        self.write_data(directory / self.training_data, scale * self.sample_count, rng)
        self.write_data(directory / self.new_data, self.new_sample_count, rng)
        if self.write_pretrained:
            self.write_pretrained(directory / self.pretrained_path)
        if self.model_text:
            (directory / "model").mkdir()
            (directory / MODEL_FILE).write_text(self.model_text)

    def get_init_command(self):
        """Only for a project without `model_text`."""
        source_options = ["--from", self.pretrained_path] if self.write_pretrained else []
        return ["init", self.training_data, "-o", "model", *self.options.split(), *source_options]

    def get_reading_commands(self):
        """Return the commands that need the trained model and the new data, but not the training data."""
        evaluation = ["eval", MODEL_FILE, "--data", self.new_data, "--json"]
        if not self.inference_input:
            return [evaluation, *GENERATION_COMMANDS]
        inference = ["infer", MODEL_FILE, self.inference_input]
        return [
            evaluation,
            [*inference, "--json"],
            [*inference, "--format=csv"],
            [*inference, "--format=text"],
        ]


TINY_DENSE = "hidden1.unit=4 hidden2.unit=4"
TINY_CONV = "conv1.filters=2"
SEVERAL_HEADS = """[Model]
epochs = 2
batch_size = 4
save_best_path = model.safetensors
save_path = last.safetensors
label_layers = kind, size, area
[Optimizer]
type = adam
learning_rate = 0.02
[train_set]
type = files
path = ../train.csv
pictures = photo
picture_mean = 0.4, 0.5, 0.6
picture_std = 0.2, 0.3, 0.25
fit = cover
label = kind
head_labels = size:size, area:area
valid_split = 0.2
[body]
type = conv2d
input_shape = 3:4:4
filters = 2
kernel_size = 3
activation = tanh
flatten = true
[kind_logits]
type = fully_connected
unit = 3
[kind]
type = cross_softmax
[size_logits]
type = fully_connected
input_layers = body
unit = 2
[size]
type = cross_softmax
[area_value]
type = fully_connected
input_layers = body
unit = 1
[area]
type = mse
loss_weight = 0.1
"""

PROJECTS = {
    "table_classification": Project(datasets.write_table, ".csv", 300, "--label kind", TINY_DENSE),
    "table_regression": Project(datasets.write_table, ".csv", 40, "--label price", TINY_DENSE),
    "grouped_windows": Project(
        datasets.write_sensor_log,
        ".csv",
        120,
        "--label condition --group device --window 4 --set train_set.stride=2",
        "conv1.filters=3 conv2.filters=3",
        new_sample_count=32,
    ),
    "forecast": Project(
        datasets.write_time_series,
        ".csv",
        60,
        "--task forecast --label temperature --horizon 2 --window 4",
        TINY_DENSE,
        new_sample_count=14,
    ),
    "anomaly": Project(
        datasets.write_sensor_log,
        ".csv",
        160,
        "--task anomaly --label condition --group device --window 4",
        "encode.unit=4 decode.unit=4",
        new_sample_count=32,
    ),
    "text": Project(
        datasets.write_reviews, ".csv", 24, "--label rating", "words.unit=4 columns_hidden.unit=2"
    ),
    "text_encoder": Project(
        datasets.write_reviews, ".csv", 24, "--label rating", write_pretrained=pretrained.write_bert
    ),
    "text_encoder_lora": Project(
        datasets.write_reviews,
        ".csv",
        24,
        "--label rating --set model.lora_rank=2",
        write_pretrained=pretrained.write_bert,
    ),
    "images": Project(datasets.write_images, "", 14, "--set train_set.flip=true", TINY_CONV),
    "image_encoder": Project(datasets.write_images, "", 14, write_pretrained=pretrained.write_vit),
    "image_tflite": Project(
        datasets.write_images,
        "",
        14,
        "--set train_set.mean=0.5 --set train_set.std=0.5",
        write_pretrained=pretrained.write_tflite,
        pretrained_path="source.tflite",
    ),
    "audio": Project(datasets.write_audio, "", 14, "", "conv1.filters=2 conv2.filters=2 conv3.filters=2"),
    "masks": Project(
        datasets.write_masks,
        "",
        12,
        "",
        " ".join(
            f"{name}_conv.filters=2"
            for name in ["down0", "down1", "down2", "down3", "bottom", "up2", "up1", "up0"]
        ),
        new_sample_count=2,
    ),
    "file_table": Project(
        datasets.write_file_table,
        ".csv",
        12,
        "--label green,high",
        "file1_conv1.filters=2 file2_conv1.filters=2 file2_conv2.filters=2 file2_conv3.filters=2 "
        "columns_hidden.unit=2 mixed.unit=4",
    ),
    "several_heads": Project(datasets.write_image_table, ".csv", 15, model_text=SEVERAL_HEADS),
    "multi_label": Project(datasets.write_multi_label_arrays, ".npz", 30, "", TINY_DENSE),
    "array_classification": Project(datasets.write_image_arrays, ".npz", 21, "--label species", TINY_CONV),
    "array_regression": Project(datasets.write_regression_arrays, ".npz", 30, "", TINY_DENSE),
    "chats": Project(
        datasets.write_chats, ".jsonl", 14, "", "model.lora_rank=2", write_pretrained=pretrained.write_llama
    ),
}
