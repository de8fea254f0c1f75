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
    refused,
    rows,
    shrink,
    weight,
)

from apex.onnx import VerificationError, convert, files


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


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"keep_fp32": ["frist"]}, ValueError, "named like 'frist'.*'first', 'second'"),
        ({"keep_fp32": [3]}, TypeError, "patterns"),
        ({"samples": ["absent.npz"]}, FileNotFoundError, "absent.npz"),
        ({"samples": [normal(4, 64)]}, TypeError, "map input names"),
        ({"precision": "int4"}, ValueError, "'fp16', 'bf16' or 'int8'"),
        ({"metric": "top5"}, ValueError, "no metric 'top5'.*top1"),
        ({"metric": "z=top1"}, ValueError, r"given for 'z', but the model's outputs are \['y'\]"),
        ({"metric": ["top1", "cosine"]}, ValueError, "two metrics for every output"),
        ({"metric": "absent.module:function"}, ValueError, "cannot be imported"),
        ({"tolerance": {"z": 0.1}}, ValueError, "tolerance is given for 'z'"),
        ({"provider_options": {"device_id": 1}}, ValueError, "need a provider"),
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


def test_too_many_nodes_are_refused_before_any_is_read(monkeypatch):
    monkeypatch.setattr(files, "MAX_NODES", 2)
    monkeypatch.setattr(files.ir, "from_proto", lambda proto: pytest.fail("the graph was read"))
    onnx.save(mlp(), SOURCE)
    refused("more than 2 nodes")


def test_a_file_past_the_limit_of_its_format_is_not_read():
    Path(SOURCE).touch()
    os.truncate(SOURCE, 1 << 31)
    refused("past 2 GiB")
