"""The forms in which samples are given."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from L0.run_onnx.models import (
    SOURCE,
    assert_right,
    mlp,
    normal,
    refused,
    shrink,
    weight,
    write,
)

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
