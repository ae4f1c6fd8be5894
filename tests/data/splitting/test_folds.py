"""The folds of cross-validation partition the samples, and keep groups, copies and time apart."""

from contextlib import closing

import numpy as np
import pytest

from nntrainer_cli.data.splitting.folds import Fold
from nntrainer_cli.errors import InputError
from tests.data.support import read, sections, signature


def create_sections(directory, rows, inputs="1:1:1", classifies=True, **keys):
    """`rows` are (x, label, unit). The input is `x`."""
    lines = (",".join(map(str, row)) for row in rows)
    (directory / "table.csv").write_text("\n".join(["x,label,unit", *lines]))
    train = {"type": "csv", "path": "table.csv", "features": "x"} | keys
    return sections(directory, signature(inputs, "1:1:2" if classifies else "1:1:1", classifies), train=train)


def read_sides(data_sections, fold):
    """Return the inputs of each side, a row for each sample."""
    with closing(data_sections.open(0, fold=fold)) as data:
        return [read(each)[0].reshape(each.samples, -1) for each in data.sets.values()]


def read_values(data_sections, fold):
    return [set(side.ravel().tolist()) for side in read_sides(data_sections, fold)]


def test_folds_are_a_stratified_partition_with_a_validation_split_of_the_other_samples(tmp_path):
    table = create_sections(tmp_path, [(x, int(x < 11), 0) for x in range(103)], valid_split=0.2)
    tested = []
    for number in range(5):
        test, valid = (read_values(table, Fold(number, 5, part))[1] for part in ("test", "valid"))
        training, held_out = read_values(table, Fold(number, 5, "both"))
        assert len(test) in (20, 21) and sum(x < 11 for x in test) in (2, 3)
        assert len(valid) == round(0.2 * (103 - len(test)))
        assert held_out == test | valid and not test & valid and not training & held_out
        tested += test
    assert sorted(tested) == list(range(103))


def test_folds_of_the_training_part_complete_the_validation_split_without_reading_again(tmp_path):
    table = create_sections(tmp_path, [(x, x % 2, 0) for x in range(50)], valid_split=0.2)
    with closing(table.open(0)) as data:
        (tmp_path / "table.csv").unlink()
        selections = [data.sets["train"].select_fold(Fold(number, 4, "training"))[1] for number in range(4)]
        rows = [each.take(np.arange(10)) for each in (data.sets["valid"].selection, *selections)]
    assert sorted(np.ravel(rows)) == list(range(50))


def test_a_group_stays_in_one_fold(tmp_path):
    table = create_sections(tmp_path, [(x, x % 2, x % 7) for x in range(70)], group="unit")
    groups = [{x % 7 for x in read_values(table, Fold(number, 3))[1]} for number in range(3)]
    assert sorted(group for fold in groups for group in fold) == list(range(7))
    with pytest.raises(
        InputError, match="8 folds need as many groups or distinct samples, and the data has 7"
    ):
        read_sides(table, Fold(0, 8))


def test_copies_stay_in_one_fold(tmp_path):
    table = create_sections(tmp_path, [(x + 0.37, x % 2, 0) for x in range(60)] * 3)
    tested = []
    for number in range(4):
        training, test = read_values(table, Fold(number, 4))
        assert not training & test
        tested += test
    assert len(tested) == len(set(tested)) == 60


@pytest.mark.filterwarnings("ignore:.*hard to learn")
@pytest.mark.parametrize("group_count", [1, 2])
def test_a_forecast_trains_on_the_past_and_shares_no_row_with_its_fold(tmp_path, group_count):
    rows = [(1000 * unit + time, 0, unit) for unit in range(group_count) for time in range(200)]
    keys = {"label": "x", "window": 4, "horizon": 1, "group": "unit", "valid_split": 0.2}
    table = create_sections(tmp_path, rows, "1:1:4", False, **keys)
    for number in range(3):
        start = 50 * (number + 1)
        training, valid, test = (
            read_sides(table, Fold(number, 3, part))[side] % 1000
            for part, side in (("both", 0), ("valid", 1), ("test", 1))
        )
        # A label is the row after its window.
        assert (training.min(), training.max() + 1) == (0, 0.8 * start - 1)
        assert (valid[:, -1].min() + 1, valid.max() + 1) == (0.8 * start, start - 1)
        assert (test.min(), test.max() + 1) == (start, start + 49)
        assert len(test) == 46 * group_count


def test_the_latest_rows_of_each_class_are_chained_forward(tmp_path):
    table = create_sections(tmp_path, [(x, x // 90, 0) for x in range(180)], split="latest")
    training, test = read_values(table, Fold(0, 2))
    assert training == {*range(30), *range(90, 120)} and test == {*range(30, 60), *range(120, 150)}
