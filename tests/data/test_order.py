from contextlib import closing

import numpy as np
import pytest

from nntrainer_cli.data import epoch_order
from nntrainer_cli.errors import InputError
from tests.data.support import load_all, read, sections, signature


@pytest.mark.parametrize("samples", [1, 2, 3, 17, 1000, 2048, 5003])
def test_an_epoch_visits_each_sample_once_whatever_the_batch(samples):
    whole = epoch_order(samples, 7, 1, 0, samples)
    assert sorted(whole) == list(range(samples))
    batches = [epoch_order(samples, 7, 1, start, 37) for start in range(0, samples, 37)]
    assert np.array_equal(np.concatenate(batches), whole)


def test_the_order_depends_on_seed_and_epoch():
    orders = {tuple(epoch_order(50, seed, epoch, 0, 50)) for seed in range(4) for epoch in range(4)}
    assert len(orders) == 16


def test_every_sample_is_as_likely_to_come_first():
    firsts = np.bincount([epoch_order(20, 0, epoch, 0, 1)[0] for epoch in range(800)], minlength=20)
    assert ((firsts - 40) ** 2 / 40).sum() < 43.8  # chi-squared with 19 degrees of freedom, p = 0.001


def test_a_batch_of_sorted_data_is_well_mixed():
    order = epoch_order(100_000, 0, 0, 0, 10_000)
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.04
    assert np.ptp(np.bincount(order // 10_000)) < 160


def test_the_largest_set_needs_no_table():
    assert len(set(epoch_order(2**32 - 1, 0, 0, 2**31, 64))) == 64


def split(directory, labels, fraction, seed=0, stored=None):
    np.savez(directory / "d.npz", x=np.arange(len(labels)), y=labels)
    keys = {"type": "numpy", "path": "d.npz", "valid_split": fraction}
    sets, preprocessing = load_all(directory, signature("1", "3"), seed, stored, train=keys)
    return sets["train"][0].ravel().astype(int), sets["valid"][0].ravel().astype(int), preprocessing


def test_a_split_is_stratified_seeded_and_complete(tmp_path):
    labels = np.repeat([0, 1, 2], [9000, 900, 10])
    train, valid, stored = split(tmp_path, labels, 0.2)
    assert np.bincount(labels[valid]).tolist() == [1800, 180, 2]
    assert sorted([*train, *valid]) == list(range(len(labels)))
    assert not np.array_equal(split(tmp_path, labels, 0.2, seed=1)[1], valid)
    assert np.array_equal(split(tmp_path, labels, 0.2, seed=1, stored=stored)[1], valid)


def test_a_split_leaves_a_class_its_only_sample_and_neither_side_empty(tmp_path):
    labels = np.array([0, 1, 1, 1, 2])
    assert labels[split(tmp_path, labels, 0.01)[1]].tolist() == [1]
    assert labels[split(tmp_path, labels, 0.4)[1]].tolist() == [1, 1]
    assert len(split(tmp_path, labels, 0.99)[0]) >= 1


def test_a_split_and_a_validation_section_exclude_each_other(tmp_path):
    keys = {"type": "numpy", "path": "d.npz"}
    with pytest.raises(InputError, match=r"valid_split = 0\.1: there is also a validation section"):
        sections(tmp_path, signature("1", "3"), train=keys | {"valid_split": 0.1}, valid=keys)


def test_augmentation_is_for_training_and_repeats_in_any_batch(tmp_path):
    x = np.arange(40 * 20, dtype=np.float32).reshape(40, 1, 4, 5)
    np.savez(tmp_path / "d.npz", x=x, y=np.arange(40) % 2)
    keys = {"type": "numpy", "path": "d.npz", "flip": "true"}
    with closing(sections(tmp_path, signature("1:4:5", "2"), train=keys).open(0)) as data:
        train = data.sets["train"]
        assert np.array_equal(read(train)[0], x)
        first = read(train, epoch=1)[0]
        mirrored = (first == x[..., ::-1]).all(axis=(1, 2, 3))
        assert np.array_equal(first[~mirrored], x[~mirrored])
        assert 10 < mirrored.sum() < 30
        assert np.array_equal(read(train, [31, 4], epoch=1)[0], first[[31, 4]])
        assert not np.array_equal(read(train, epoch=2)[0], first)


def test_a_shift_moves_the_image_and_repeats_its_edge(tmp_path):
    image = np.arange(20, dtype=np.float32).reshape(4, 5)
    np.savez(tmp_path / "d.npz", x=np.tile(image, (100, 1, 1)), y=np.arange(100) % 2)
    keys = {"type": "numpy", "path": "d.npz", "shift": 1}
    with closing(sections(tmp_path, signature("1:4:5", "2"), train=keys).open(0)) as data:
        moved = {sample.tobytes() for sample in read(data.sets["train"], epoch=1)[0]}
    padded = np.pad(image, 1, mode="edge")
    assert moved == {
        padded[top : top + 4, left : left + 5].tobytes() for top in range(3) for left in range(3)
    }
