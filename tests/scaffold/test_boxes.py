"""`init` for images with boxes."""

import shutil

import pytest

from tests.data import box_formats as formats
from tests.support import compiled, nntrainer


def create_model(directory, *options, data="data"):
    return nntrainer("init", directory / data, "-o", directory / "run", "--json", *options)


@pytest.mark.parametrize("write_layout", formats.SPLIT_LAYOUTS + formats.UNDIVIDED_LAYOUTS)
def test_every_layout_is_recognised_with_its_splits(tmp_path, write_layout):
    write_layout(tmp_path / "data")
    outcome = create_model(tmp_path)
    decided = outcome.json["decided"]
    assert decided["data"].startswith("3 images with 3 boxes") and decided["task"].endswith(": cat, dog")
    assert ("15%" in decided["validation"]) == (write_layout in formats.UNDIVIDED_LAYOUTS)
    assert not outcome.err


def test_a_data_yaml_and_an_unlabelled_test_set(tmp_path):
    formats.write_roboflow_yolo(tmp_path / "data")
    formats.write_images(tmp_path / "data/test/images")
    with (tmp_path / "data/data.yaml").open("a") as file:
        file.write("test: ../test/images\n")
    result = create_model(tmp_path, "--task", "locate", data="data/data.yaml").json
    assert result["left_out"] == {str(tmp_path / "data/test/images"): "which has no annotations"}
    assert compiled(tmp_path / "run/model.ini").data.split_names == ("train", "valid")


def test_roboflow_s_augmented_copies_stay_on_one_side(tmp_path):
    for number in range(30):
        name = f"photo{number // 3}_jpg.rf.{number:032x}"
        formats.write_file(tmp_path / f"data/train/labels/{name}.txt", formats.format_yolo("a"))
        (tmp_path / "data/train/images").mkdir(exist_ok=True)
        formats.draw_image("a").save(tmp_path / f"data/train/images/{name}.png")
    assert "by name prefix" in create_model(tmp_path).json["decided"]["validation"]


def test_other_images_are_not_taken_for_detection_data(tmp_path):
    for name in ("cat", "dog"):
        formats.write_images(tmp_path / "data" / name, name)
    formats.write_file(tmp_path / "data/counts.txt", "1 2 3 4 5\n")
    assert create_model(tmp_path).json["decided"]["task"].startswith("classify")
    shutil.rmtree(tmp_path / "run")
    outcome = nntrainer("init", tmp_path / "data", "-o", tmp_path / "run", "--task", "detect", status=2)
    assert "found no images with annotations" in outcome.err
