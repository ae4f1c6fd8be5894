"""Reading the samples of a `Dataset`."""

from contextlib import closing

import numpy as np
from numpy.testing import assert_array_equal

from tests.data.support import read, sections, signature


def test_consecutive_batches_equal_samples_read_in_reverse_order(tmp_path):
    rows = (f"{index % 97},c{index % 300},{index}\n" for index in range(2000))
    (tmp_path / "t.csv").write_text("x,city,y\n" + "".join(rows))
    keys = {"type": "csv", "path": "t.csv", "label": "y", "categories": "city:300", "valid_split": 0.2}
    model = signature("301", "1", classifies=False)
    with closing(sections(tmp_path, model, train=keys | {"normalize_labels": "true"}).open(0, None)) as data:
        for dataset in data.sets.values():
            indices = np.arange(dataset.samples)
            expected = [array[::-1] for array in read(dataset, indices[::-1])]
            for batch_size in (7, 100, 1000):  # A block holds about 430 samples.
                for batch in np.split(indices, indices[batch_size::batch_size]):
                    for actual, array in zip(read(dataset, batch), expected, strict=True):
                        assert_array_equal(actual, array[batch])
            inputs = np.empty_like(expected[0][:5])
            dataset.read(indices[:5], [inputs], [])
            assert_array_equal(inputs, expected[0][:5])
            assert_array_equal(read(dataset, indices[5:10])[1], expected[1][5:10])
