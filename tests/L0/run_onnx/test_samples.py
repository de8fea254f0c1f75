"""The forms in which samples are given."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from L0.run_onnx.models import (
    RESULT,
    SOURCE,
    assert_right,
    mlp,
    normal,
    refused,
    rows,
    shrink,
    weight,
    write,
)

from apex.onnx import convert

LOOKUP = """g (int64[n] ids, float[n, 64] x) => (float[n, 64] y) {
    h = Gather(table, ids)
    y = Add(h, x)
}"""

IDS, X = np.arange(4), normal(4, 64)


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ({"idz": IDS, "x": X}, r"has \['idz', 'x'\], but the model's inputs are \['ids', 'x'\]"),
        ({"x": X}, r"inputs are \['ids', 'x'\]"),
        ({"ids": IDS * 1.0, "x": X}, "'ids' is float64, but the model takes int64"),
        ({"ids": IDS, "x": X.astype(str)}, "'x' is <U"),
        ({"ids": IDS, "x": X[:, :9]}, r"'x' has shape \[4, 9\], but the model takes \[n, ?64\]"),
        ({"ids": IDS[None], "x": X}, r"'ids' has shape \[1, 4\]"),
        ({"ids": IDS + 99, "x": X}, "Gather failed"),
    ],
)
@pytest.mark.parametrize("saved", [False, True])
def test_a_wrong_sample(sample, words, saved):
    write(LOOKUP, table=weight())
    np.savez("sample.npz", **sample)
    refused(
        ("sample.npz" if saved else r"samples\[0\]") + f".*{words}",
        samples=["sample.npz" if saved else sample],
    )


def test_samples_as_people_save_them():
    write(LOOKUP, table=weight())
    np.savez_compressed("a.npz", x=np.asfortranarray(X, np.float64), ids=IDS.astype(np.int32))
    assert shrink("a.npz", Path("a.npz"), {"x": X.astype(">f4"), "ids": IDS.tolist()}).verified
    assert_right({"ids": IDS[:3] + 9, "x": normal(3, 64)})


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_a_sample_is_never_unpickled():
    onnx.save(mlp(), SOURCE)
    np.savez("objects.npz", x=np.array([MakesAFolder()]))
    np.save("objects.npy", np.array([MakesAFolder()]))
    np.savez("cut.npz", x=X)
    os.truncate("cut.npz", 500)
    for name in ("objects.npz", "objects.npy", "cut.npz"):
        refused(f"{name} is no .npz file of plain arrays", samples=[name])


def save_protos(folder, **arrays):
    os.makedirs(folder)
    for number, (name, array) in enumerate(arrays.items()):
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name.strip("_")), f"{folder}/input_{number}.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(X), f"{folder}/output_0.pb")


@pytest.mark.parametrize(
    ("given", "number"),
    [("set", 3), ("set/*.npz", 2), ("set/c.npy", 1), ("**/b.np?", 1), ("odd [1].npy", 1)],
)
def test_folders_globs_and_single_arrays(given, number):
    onnx.save(mlp(), SOURCE)
    os.mkdir("set")
    for name in "ab":
        np.savez(f"set/{name}.npz", **rows())
    for name in ("set/c.npy", "odd [1].npy"):
        np.save(name, normal(4, 64))
    for name in ("set/notes.txt", "set/._a.npz"):
        Path(name).write_text("no sample")
    report = convert(SOURCE, RESULT, samples=given)
    assert report.verified and report.samples == number


@pytest.mark.parametrize(
    ("given", "number"), [("zoo", 2), ("zoo/test_data_set_*", 2), ("zoo/test_data_set_1", 1)]
)
def test_onnxs_own_test_data_by_name_or_by_place(given, number):
    write(LOOKUP, table=weight())
    save_protos("zoo/test_data_set_0", x=X, ids=IDS)
    save_protos("zoo/test_data_set_1", _=IDS + 1, __=X)
    report = convert(SOURCE, RESULT, samples=given)
    assert report.verified and report.samples == number


def test_a_sample_that_cannot_be_found_or_named():
    write(LOOKUP, table=weight())
    os.mkdir("empty")
    np.save("one.npy", X)
    save_protos("test_data_set_0", ids=IDS, x=X)
    Path("test_data_set_0/input_1.pb").write_bytes(b"\xff" * 9)
    refused("no sample in 'empty'", FileNotFoundError, samples="empty")
    refused(r"no sample '\*.npz'", FileNotFoundError, samples="*.npz")
    refused(r"one.npy holds one array, but the model's inputs are \['ids', 'x'\]", samples="one.npy")
    refused("input_1.pb is no TensorProto", samples="test_data_set_0")
