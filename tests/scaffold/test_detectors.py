"""The networks that `init` writes for images with boxes."""

from pathlib import Path

import numpy as np
import pytest

from nntrainer_cli.config.values import Dims
from nntrainer_cli.errors import InputError
from nntrainer_cli.scaffold.detectors import BoxStatistics, create_detectors, select_geometry
from nntrainer_cli.scaffold.request import Request
from nntrainer_cli.scaffold.template import ModelTemplate
from tests.interchange.huggingface.encoders.support import checkpoint
from tests.interchange.support import random_weights
from tests.layers.cases import section
from tests.support import compiled, nntrainer, write_ini


def create_statistics(image_dims, *sides):
    return BoxStatistics(200, 2, 70, Dims(*image_dims), np.repeat(np.array(sides, float), 20).reshape(-1, 2))


def compile_detectors(directory, statistics, **options):
    def create_data_template():
        return ModelTemplate("A detector.", sections={"train_set": {}})

    for template in create_detectors(Request(Path(), directory, **options), statistics, create_data_template):
        del template.sections["train_set"]
        yield compiled(write_ini(directory, template.content().decode(), "detector.ini"))


@pytest.mark.parametrize(
    ("image_dims", "sides", "finds_boxes", "expected"),
    [
        ((3, 480, 640), (0.08, 0.3), True, ((3, 192, 256), 8, 16)),
        ((3, 480, 640), (0.08, 0.8), True, ((3, 192, 256), 8, 32)),
        ((3, 3000, 3000), (0.05, 0.1), True, ((3, 320, 320), 8, 16)),
        ((3, 3000, 3000), (0.01, 0.1), True, ((3, 416, 416), 4, 16)),
        ((1, 64, 64), (0.3, 0.5), True, ((1, 64, 64), 8, 16)),
        ((1, 64, 64), (0.05, 0.1), True, ((1, 128, 128), 4, 16)),
        ((1, 10, 4000), (0.3, 0.3), True, ((1, 32, 4000), 8, 16)),
        ((3, 480, 640), (0.18, 0.18), False, ((3, 96, 128), 8, 16)),
        ((3, 480, 640), (0.05, 0.05), False, ((3, 96, 128), 4, 8)),
        ((3, 480, 480), (0.6, 0.6), False, ((3, 64, 64), 8, 16)),
    ],
)
def test_the_input_and_the_strides_follow_the_box_sizes(image_dims, sides, finds_boxes, expected):
    assert select_geometry(create_statistics(image_dims, *sides), finds_boxes) == expected


@pytest.mark.parametrize(("task", "channel_count"), [("detect", 6), ("locate", 2)])
@pytest.mark.parametrize("sides", [(0.02, 0.02), (0.1, 0.9)])
def test_each_detector_compiles_and_is_no_larger_than_the_one_before(tmp_path, task, channel_count, sides):
    models = list(compile_detectors(tmp_path, create_statistics((3, 300, 500), *sides), task=task))
    sizes = [each.settings.batch_size * each.signature.inputs["input"].size for each in models]
    assert sizes == sorted(set(sizes), reverse=True)
    assert {each.graph.outputs[0].output_dims[0].channel for each in models} == {channel_count}
    assert models[0].signature.labels == {"output": (1, 140, 6)}


def test_a_backbone_is_cut_after_the_top_stride_and_frozen_up_to_stride_four(tmp_path):
    text = section("model", "save_path=backbone.safetensors") + section(
        "input", "type=input input_shape=3:64:64"
    )
    for index in range(5):
        text += section(
            f"stage{index}.conv", "type=conv2d filters=4 kernel_size=3 stride=2 padding=1 activation=relu"
        )
    path = write_ini(tmp_path, text, "backbone.ini")
    random_weights(path, tmp_path / "backbone.safetensors")
    options = {"pretrained": str(path), "overrides": {"train_set.mean": "0.5"}}
    graph = next(compile_detectors(tmp_path, create_statistics((1, 64, 96), 0.3), **options)).graph
    trains = {
        name: each.trainable for name, each in graph.weights.items() if "stage" in name and each.is_filter
    }
    assert trains == {f"pretrained/stage{index}.conv:filter": index > 1 for index in range(4)}
    assert graph.inputs[0].model_input_dims == (3, 64, 96)


def test_a_transformer_is_rejected_as_a_backbone(tmp_path):
    nntrainer("import", checkpoint(tmp_path, "vit"), "-o", tmp_path / "base")
    with pytest.raises(InputError, match="needs a feature map at stride 8"):
        next(
            compile_detectors(
                tmp_path, create_statistics((3, 64, 64), 0.3), pretrained=str(tmp_path / "base")
            )
        )
