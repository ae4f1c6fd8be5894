"""Raw, NumPy and IDX files."""

import io
import os
import struct
import zipfile
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nntrainer_cli.data import Preprocessing
from nntrainer_cli.data.sections.registry import SECTIONS
from nntrainer_cli.errors import InputError, NNTrainerWarning
from tests.data.support import idx_bytes, load, load_all, read, sections, signature, stream

MODEL = signature("3:2:4", "3")
X = np.arange(5 * 24, dtype=np.uint8).reshape(5, 3, 2, 4)
Y = np.array([2, 0, 1, 1, 2], np.uint8)
ONE_HOT = np.eye(3, dtype=np.float32)[Y].reshape(5, 1, 1, 3)
NUMPY = {"type": "numpy", "path": "d.npz"}
RAW = {"type": "file", "path": "d.dat"}


def write_raw(path, *arrays):
    np.hstack([array.reshape(len(array), -1) for array in arrays]).astype("<f4").tofile(path)


def assert_standard(arrays):
    assert_array_equal(arrays[0], X)
    assert_array_equal(arrays[1], ONE_HOT)


def test_every_key_of_every_reader_is_documented():
    assert sorted(SECTIONS.classes) == [
        "boxes",
        "csv",
        "file",
        "files",
        "idx",
        "images",
        "masks",
        "numpy",
        "sentences",
        "sound",
        "tags",
        "text",
    ]
    assert all(key.doc for cls in SECTIONS.classes.values() for key in cls.properties().values())


def test_raw_samples_hold_every_input_and_then_every_label(tmp_path):
    arrays = [X, -X[:, :1, :1].astype(int), ONE_HOT, Y.reshape(5, 1, 1, 1)]
    write_raw(tmp_path / "d.dat", *arrays)
    with closing(sections(tmp_path, signature("3:2:4 4", "3 1", False), train=RAW).open(0)) as data:
        for found, expected in zip(read(data.sets["train"], [4, 0, 3]), arrays, strict=True):
            assert_array_equal(found, expected[[4, 0, 3]])
        assert data.preprocessing.to_keys() == {"scale": []}


def test_leftover_bytes_are_rejected_unless_allowed(tmp_path):
    write_raw(tmp_path / "d.dat", X, ONE_HOT)
    with (tmp_path / "d.dat").open("ab") as file:
        file.write(bytes(8))
    with pytest.raises(
        InputError, match=r"model\.ini:3: .*5 samples of 108 bytes and 8 left over.*allow_leftover"
    ):
        load(tmp_path, MODEL, **RAW)
    assert_standard(load(tmp_path, MODEL, **RAW, allow_leftover="true"))


def test_a_path_under_the_working_directory_is_used_with_a_warning(tmp_path, monkeypatch):
    write_raw(tmp_path / "d.dat", X, ONE_HOT)
    monkeypatch.chdir(tmp_path)
    with pytest.warns(NNTrainerWarning, match="working directory"):
        assert_standard(load(tmp_path / "models", MODEL, **RAW))


def test_a_pipe_is_rejected_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "d.dat")
    with pytest.raises(InputError, match="not a pipe"):
        load(tmp_path, MODEL, **RAW)


def test_whether_a_raw_file_has_labels_is_never_guessed(tmp_path):
    data, path = sections(tmp_path, MODEL), tmp_path / "d.dat"
    for arrays in ([X], [X, ONE_HOT]):
        write_raw(path, *arrays)
        assert_array_equal(stream(data, path)[0], X)
    np.zeros(24 * 9, np.float32).tofile(path)
    with pytest.raises(InputError, match="either 9 inputs or 8 samples with labels"):
        stream(data, path)
    assert [len(stream(data, path, labelled=labelled)[0]) for labelled in (False, True)] == [9, 8]


def test_channels_last(tmp_path):
    last = X.transpose(0, 2, 3, 1)
    write_raw(tmp_path / "d.dat", last, ONE_HOT)
    np.savez(tmp_path / "d.npz", x=last, y=Y)
    assert_standard(load(tmp_path, MODEL, **RAW, layout="nhwc"))
    assert_standard(load(tmp_path, MODEL, **NUMPY, layout="NHWC"))
    with pytest.raises(InputError, match=r"\(2, 4, 3\).*3:2:4.*layout = NHWC"):
        load(tmp_path, MODEL, **NUMPY)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", ["u1", ">i4", "f2", "f4", ">f8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_any_way_to_store_the_same_numbers(tmp_path, save, dtype, order):
    save(tmp_path / "d.npz", x=X.astype(dtype, order=order), y=Y.astype(dtype))
    assert_standard(load(tmp_path, MODEL, **NUMPY))


def test_arrays_larger_than_a_chunk(tmp_path):
    x = np.random.default_rng(0).normal(size=(301, 700))
    np.savez(tmp_path / "d.npz", x=np.asfortranarray(x), y=np.arange(301) % 3)
    indices = np.random.default_rng(1).permutation(301)
    with closing(sections(tmp_path, signature("700", "3"), train=NUMPY).open(0)) as data:
        assert_array_equal(read(data.sets["train"], indices)[0][:, 0, 0], x[indices].astype(np.float32))
        assert data.sets["train"].class_counts().tolist() == [101, 100, 100]


@pytest.mark.parametrize(
    "names", ["x y", "X Y", "images labels", "inputs labels", "x_train y_train", "arr_0 arr_1", "in0 out0"]
)
def test_the_usual_array_names(tmp_path, names):
    np.savez(tmp_path / "d.npz", **dict(zip(names.split(), (X, ONE_HOT[:, 0, 0]), strict=True)))
    assert_standard(load(tmp_path, MODEL, **NUMPY))


def test_one_archive_with_a_part_for_each_role(tmp_path):
    np.savez(tmp_path / "d.npz", x_train=X, y_train=Y, x_test=X[:2], y_test=Y[:2])
    sets, _ = load_all(tmp_path, MODEL, train=NUMPY | {"inputs": "x_train", "labels": "y_train"}, test=NUMPY)
    assert (len(sets["train"][0]), len(sets["test"][0])) == (5, 2)


def test_other_names_are_asked_for_and_then_inherited(tmp_path):
    np.savez(tmp_path / "d.npz", pixels=X, kinds=Y)
    with pytest.raises(InputError, match=r"pixels, kinds.*the key 'inputs'"):
        load(tmp_path, MODEL, **NUMPY)
    sets, _ = load_all(tmp_path, MODEL, train=NUMPY | {"inputs": "pixels", "labels": "kinds"}, test=NUMPY)
    assert_standard(sets["test"])


def test_npy_files_and_several_inputs(tmp_path):
    for name, array in {"a": X, "b": Y, "y": Y}.items():
        np.save(tmp_path / name, array)
    assert_standard(load(tmp_path, MODEL, type="numpy", path="a.npy", labels="y.npy"))
    keys = {"type": "numpy", "inputs": "a.npy, b.npy", "labels": "y.npy", "scale": "1, 0.5"}
    first, second, label = load(tmp_path, signature("3:2:4 1", "3"), **keys)
    assert_standard([first, label])
    assert_array_equal(second.ravel(), Y / 2)


def test_a_class_for_each_step_of_a_sequence(tmp_path):
    classes = np.arange(10).reshape(5, 2) % 3
    np.savez(tmp_path / "d.npz", x=X, y=classes)
    assert_array_equal(load(tmp_path, signature("3:2:4", "1:2:3"), **NUMPY)[1][:, 0], np.eye(3)[classes])


def test_other_sets_and_new_files_are_treated_as_training_was(tmp_path):
    np.savez(tmp_path / "d.npz", x=X, y=Y)
    np.save(tmp_path / "one.npy", X[3])
    keys = NUMPY | {"scale": "1/255", "mean": "0.1, 0.2, 0.3", "std": 0.5, "classes": "a, b, c"}
    sets, stored = load_all(tmp_path, MODEL, train=keys, valid=NUMPY, test=NUMPY | {"scale": 1})
    mean = np.array([0.1, 0.2, 0.3]).reshape(3, 1, 1)
    assert_allclose(sets["train"][0], (X / 255 - mean) / 0.5, atol=1e-6)
    assert_array_equal(sets["valid"][0], sets["train"][0])
    assert_allclose(sets["test"][0], (X - mean) / 0.5, atol=1e-4)
    assert stored.keys["classes"] == ("a", "b", "c")
    for data, record in ((sections(tmp_path, MODEL), stored), (sections(tmp_path, MODEL, train=keys), None)):
        assert_array_equal(stream(data, tmp_path / "one.npy", record)[0], sets["train"][0][3:4])


def test_a_corrupt_record_of_preprocessing_is_rejected():
    with pytest.raises(InputError, match=r"w\.bin: .*corrupt: std"):
        Preprocessing.from_record({"std": [0]}, "w.bin")


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, Y + 1, r"array 'y': sample 0 \(counting from 0\) is 3.*from 0 to 2"),
        (X, -Y.astype(int), "is -2"),
        (X, Y / 2, r"sample 2 .* is 0\.5"),
        (X, Y[:4], "has 4 samples.*has 5"),
        (X, np.eye(10)[Y], r"\(10,\).*1:1:3"),
        (X[:, :2], Y, r"16 values.*24 values"),
        (X.transpose(0, 1, 3, 2), Y, r"\(3, 4, 2\)"),
        (np.where(X == 30, np.nan, X), Y, r"value 6 of sample 1 .* is nan"),
        (np.where(X == 30, -np.inf, X), Y, "is -inf"),
        (X * 1e39, Y, "float32 can hold"),
        (X[:0], Y[:0], "holds no samples"),
        (X, np.array(["a"] * 5), "type <U1"),
        (X, np.array([{}] * 5), "nothing is unpickled"),
    ],
)
def test_bad_arrays_are_named(tmp_path, x, y, message):
    np.savez(tmp_path / "d.npz", x=x, y=y)
    with pytest.raises(InputError, match=rf"model\.ini:3: \[train_set\] path = d\.npz: .*{message}"):
        load(tmp_path, MODEL, **NUMPY)


def test_an_attention_mask_may_hold_minus_infinity(tmp_path):
    np.savez(tmp_path / "d.npz", x0=X, x1=np.full((5, 2), -np.inf), y=Y)
    assert np.isneginf(load(tmp_path, signature("3:2:4 2", "3"), **NUMPY)[1]).all()


def test_more_outputs_than_classes_gives_both_sizes(tmp_path):
    np.savez(tmp_path / "d.npz", x=X, y=Y)
    with pytest.warns(NNTrainerWarning, match="10 outputs.* 3 classes"):
        load(tmp_path, signature("3:2:4", "10"), **NUMPY)
    with pytest.raises(InputError, match="from 0 to 1"):
        load(tmp_path, signature("3:2:4", "1"), **NUMPY)


@pytest.mark.parametrize("copies", [1, 100])
def test_a_flipped_bit_in_an_archive_is_noticed(tmp_path, monkeypatch, copies):
    monkeypatch.delattr(zipfile.ZipExtFile, "seek")  # In some versions of Python it turns the check off.
    np.savez(tmp_path / "d.npz", x=np.tile(X, (copies, 1, 1, 1)), y=np.tile(Y, copies))
    content = (tmp_path / "d.npz").read_bytes()
    (tmp_path / "d.npz").write_bytes(content.replace(bytes(range(60, 64)), bytes(4)))
    with pytest.raises(InputError, match="CRC"):
        load(tmp_path, MODEL, **NUMPY)


def test_the_fingerprint_follows_the_contents_and_not_the_packing(tmp_path):
    def fingerprint(save, y):
        save(tmp_path / "d.npz", x=X, y=y)
        with closing(sections(tmp_path, MODEL, train=NUMPY).open(0)) as data:
            return data.sets["train"].fingerprint()

    first, changed = fingerprint(np.savez, Y), fingerprint(np.savez, Y[::-1])
    assert fingerprint(np.savez_compressed, Y) == first
    assert [key for key in first if first[key] != changed[key]] == ["label out0"]


def test_a_file_cut_short_during_the_run_is_an_error(tmp_path):
    write_raw(tmp_path / "d.dat", X, ONE_HOT)
    with closing(sections(tmp_path, MODEL, train=RAW).open(0)) as data:
        os.truncate(tmp_path / "d.dat", 200)
        with pytest.raises(InputError, match="became shorter"):
            read(data.sets["train"])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "i2", "f4"])
def test_idx(tmp_path, packed, dtype):
    (tmp_path / "a-images-idx4-ubyte").write_bytes(idx_bytes(X.astype(dtype), packed))
    (tmp_path / "a-labels-idx1-ubyte").write_bytes(idx_bytes(Y, packed))
    assert_standard(load(tmp_path, MODEL, type="idx", path="a-images-idx4-ubyte"))
    assert_standard(
        load(tmp_path, MODEL, type="idx", images="a-images-idx4-ubyte", labels="a-labels-idx1-ubyte")
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (idx_bytes(X)[:-1], "promises 120 bytes of values, but 119 follow"),
        (idx_bytes(X, True)[:-9], "gzip file is corrupt"),
        (b"<html>", "not an IDX file"),
        (struct.pack(">HBB3I", 0, 8, 3, 2**32 - 1, 2**20, 2**20), "past the limit"),
    ],
)
def test_bad_idx(tmp_path, content, message):
    (tmp_path / "x").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path, MODEL, type="idx", path="x", labels="y")


def test_an_archive_past_the_limits_is_rejected_before_it_is_unpacked(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 24)}
    )
    with zipfile.ZipFile(tmp_path / "d.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(InputError, match="past the limit"):
        load(tmp_path, MODEL, **NUMPY)
    with zipfile.ZipFile(tmp_path / "d.npz", "w") as archive:
        for index in range(3000):
            archive.writestr(f"{index}.npy", b"")
    with pytest.raises(InputError, match="list of arrays is past the limit"):
        load(tmp_path, MODEL, **NUMPY)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", ["x.npy", "d.npz"])
def test_a_file_that_is_saved_again_during_the_run_is_an_error(tmp_path, name, dtype):
    def save(x):
        np.save(tmp_path / "x.npy", x)
        np.savez(tmp_path / "d.npz", x=x)

    save(X.astype("f4"))
    np.save(tmp_path / "y.npy", Y)
    os.utime(tmp_path / name, (0, 0))
    with closing(sections(tmp_path, MODEL, train=NUMPY | {"path": name, "labels": "y.npy"}).open(0)) as data:
        save(X[::-1].astype(dtype))
        with pytest.raises(InputError, match="changed while it was in use"):
            read(data.sets["train"])
