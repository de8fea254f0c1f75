"""Each bad input gets one message, and the old output stays whole."""

import os
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from L0.run_onnx.models import (
    MLP,
    RESULT,
    SOURCE,
    assert_right,
    build,
    mlp,
    normal,
    rows,
    shrink,
    weight,
    write,
)

from apex.onnx import VerificationError, convert, files


def refused(words, kind=ValueError, **options):
    Path(RESULT).write_bytes(b"earlier")
    before = set(os.listdir())
    with pytest.raises(kind, match=words) as caught:
        convert(SOURCE, RESULT, **options)
    assert Path(RESULT).read_bytes() == b"earlier" and set(os.listdir()) == before
    assert "\n" not in str(caught.value)


def with_short_tensor():
    model = mlp()
    model.graph.initializer[0].raw_data = b"1234"
    return model


def nested(depth):
    body = "y = Neg(x)"
    for level in range(depth):
        inner = re.sub(r"\by\b", f"y{level}", body)
        other = f"no () => (float[1] n{level}) {{ n{level} = Neg(x) }}"
        taken = f"yes () => (float[1] y{level}) {{ {inner} }}"
        body = f"y = If (flag) <then_branch = {taken}, else_branch = {other}>"
    return build(f"g (float[1] x, bool flag) => (float[1] y) {{ {body} }}")


def with_functions(depth, last):
    function = '<domain: "f", opset_import: ["": 17, "f": 1]> F{} (v) => (r) {{ {} }}'
    bodies = [f"a = f.F{n}(v) b = f.F{n}(a) r = f.F{n}(b)" for n in range(1, depth)] + [last]
    functions = " ".join(function.format(*pair) for pair in enumerate(bodies))
    return build(f"g (float[1] x) => (float[1] y) {{ y = f.F0(x) }} {functions}", domains=', "f": 1')


BROKEN = {
    "truncated": (lambda: mlp().SerializeToString()[:9000], "truncated"),
    "empty": (lambda: b"", "no ONNX file"),
    "pointer": (lambda: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "short tensor": (with_short_tensor, "broken data for the tensor 'a'"),
    "no weight": (lambda: build(MLP, a=weight()), "not valid ONNX"),
    "wrong shapes": (lambda: build(MLP, a=weight(63), b=weight()), "not valid ONNX"),
    "wrong types": (lambda: build(MLP, a=np.ones((64, 64), np.int64), b=weight()), "not valid ONNX"),
    "no such operator": (
        lambda: build(MLP.replace("Relu", "Nope"), a=weight(), b=weight()),
        "not valid ONNX",
    ),
    "cycle": (lambda: build(MLP.replace("Relu(h)", "Relu(y)"), a=weight(), b=weight()), "not valid ONNX"),
    "old opset": (lambda: mlp(8), "opset 8"),
    "deep": (lambda: nested(files.MAX_NESTING + 1), "more than 24"),
    "recursive": (lambda: with_functions(2, "r = f.F0(v)"), "more than 24"),
    "exponential": (lambda: with_functions(20, "r = Neg(v)"), "1,000,000 nodes"),
    "huge input": (
        lambda: build("g (float[99999, 99999] x) => (float[99999, 99999] y) { y = Neg(x) }"),
        "samples",
    ),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_file(fault):
    make, words = BROKEN[fault]
    made = make()
    Path(SOURCE).write_bytes(made if isinstance(made, bytes) else made.SerializeToString())
    refused(f"{SOURCE} .*{words}")


@settings(max_examples=100)
@given(place=st.integers(0, 999), byte=st.integers(0, 255))
def test_a_damaged_byte_gives_a_valid_file_or_a_message(place, byte):
    body = "k = Constant <value = float {2}> () h = MatMul(x, a) y = Mul(h, k)"
    text = f"g (float[n, 2] x) => (float[n, 2] y) {{ {body} }}"
    data = bytearray(build(text, a=np.eye(2, dtype=np.float32)).SerializeToString())
    data[place % len(data)] = byte
    Path(SOURCE).write_bytes(data)
    try:
        with warnings.catch_warnings(record=True):
            report = convert(SOURCE, RESULT)
    except ValueError as error:
        assert str(error).startswith(SOURCE)
    else:
        if report.checks["onnx check"] == "passed":
            onnx.checker.check_model(RESULT, full_check=True)


def test_nesting_up_to_the_limit_works():
    onnx.save(nested(files.MAX_NESTING), SOURCE)
    assert shrink({"x": normal(1), "flag": np.array(True)}).verified
    assert_right({"x": normal(1), "flag": np.array(True)})


def locate_data_at(location):
    model = onnx.load(SOURCE, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    Path(SOURCE).write_bytes(model.SerializeToString())


@pytest.fixture
def data(tmp_path, monkeypatch):
    """The model has a folder of its own, and a copy of its data lies outside."""
    (tmp_path / "model").mkdir()
    monkeypatch.chdir("model")
    onnx.save(mlp(), SOURCE, save_as_external_data=True, location="data")
    (tmp_path / "outside").write_bytes(Path("data").read_bytes())
    return Path("data")


@pytest.mark.parametrize(
    "location", ["../outside", "sub/../../outside", "..\\outside", "absolute", "link", "up/outside"]
)
def test_external_data_outside_the_folder(data, location):
    os.symlink("../outside", "link")
    os.symlink("..", "up")
    locate_data_at(str(data.absolute()) if location == "absolute" else location)
    refused(f"{SOURCE} keeps its external data at .* outside")


def test_missing_or_truncated_external_data(data):
    os.truncate(data, 20_000)
    refused(f"{SOURCE} .*'data'.* truncated")
    data.unlink()
    refused(f"{SOURCE} needs its external data, 'data'", FileNotFoundError)


def test_the_sources_data_is_never_overwritten(data):
    data.rename(f"{RESULT}.data")
    locate_data_at(f"{RESULT}.data")
    refused("is the external data of")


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
    np.save("array.npy", X)
    np.savez("cut.npz", x=X)
    os.truncate("cut.npz", 500)
    for name in ("objects.npz", "array.npy", "cut.npz"):
        refused(f"{name} is no .npz file of plain arrays", samples=[name])


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"keep_fp32": ["frist"]}, ValueError, "named like 'frist'.*'first', 'second'"),
        ({"keep_fp32": [3]}, TypeError, "patterns"),
        ({"samples": ["absent.npz"]}, FileNotFoundError, "absent.npz"),
        ({"samples": [X]}, TypeError, "map input names"),
        ({"precision": "int8"}, ValueError, "'fp16' or 'bf16'"),
        ({"precision": "bf16"}, ValueError, "opset 11, and bf16 needs 13"),
        ({"io": "half"}, ValueError, "'fp32' or 'fp16'"),
        ({"tolerance": -1}, ValueError, "positive"),
        ({"metric": 0.1}, TypeError, "function"),
        ({"provider": "vodoo"}, ValueError, "no provider 'vodoo'.*cuda"),
        ({"provider": "CANNExecutionProvider"}, VerificationError, "not available. To get it"),
        ({"tolerance": 1e-6, "samples": [rows()]}, VerificationError, "tolerance is 1e-06"),
    ],
)
def test_a_wrong_argument(options, kind, words):
    onnx.save(mlp(11), SOURCE)
    refused(words, kind, **options)
