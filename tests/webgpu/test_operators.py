"""ONNX's own operator tests, each behind an identity MatMul so that the operator meets 16-bit operands."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx.backend.test.case.node import collect_testcases

from apex.onnx import convert

pytestmark = [pytest.mark.usefixtures("worker_in_process"), pytest.mark.filterwarnings("ignore")]

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = {case.name: case for case in collect_testcases(None) if case.model and case.data_sets}


def behind_products(case):
    """The model and its feeds, or None if no input can take a product."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph, feeds, products = model.graph, {}, []
    for value, array in zip(graph.input, case.data_sets[0][0], strict=False):
        array = onnx.numpy_helper.to_array(array) if isinstance(array, onnx.TensorProto) else array
        array = np.asarray(array) if isinstance(array, np.generic) else array
        is_float = value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        if is_float and array.size:
            name, eye = value.name, np.eye(1, dtype=np.float32)
            constants = {"eye": eye, "column": np.array([-1, 1]), "shape": np.array(array.shape, np.int64)}
            graph.initializer.extend(
                onnx.numpy_helper.from_array(x, f"{name}_{k}") for k, x in constants.items()
            )
            products += [
                helper.make_node("Reshape", [f"{name}_in", f"{name}_column"], [f"{name}_flat"]),
                helper.make_node("MatMul", [f"{name}_flat", f"{name}_eye"], [f"{name}_product"]),
                helper.make_node("Reshape", [f"{name}_product", f"{name}_shape"], [name]),
            ]
            value.name += "_in"
        feeds[value.name] = array
    nodes = [*products, *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)
    if not any(opset.domain == "" for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 17))
    return (model, feeds) if products else None


def run(model, feeds):
    onnxruntime.set_default_logger_severity(4)
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, feeds)


def is_close(actual, expected, tolerance):
    if isinstance(expected, list):
        pairs = zip(actual, expected, strict=False)
        return len(actual) == len(expected) and all(is_close(*pair, tolerance) for pair in pairs)
    expected = onnx.numpy_helper.to_array(expected) if isinstance(expected, onnx.TensorProto) else expected
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape or expected.dtype.kind not in "fiu":
        return np.array_equal(actual, expected)
    scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0) or 1
    return np.allclose(actual.astype(float), expected.astype(float), 0, tolerance * scale, equal_nan=True)


def passing_in_fp32():
    for name, case in CASES.items():
        try:
            model, feeds = behind_products(case)
            is_recent = all(opset.version >= 9 for opset in model.opset_import if opset.domain == "")
            if is_recent and is_close(
                run(model.SerializeToString(), feeds), list(case.data_sets[0][1]), 1e-3
            ):
                yield pytest.param(model, feeds, list(case.data_sets[0][1]), id=name)
        except Exception:  # onnxruntime does not run it in fp32
            continue


@pytest.mark.parametrize(("model", "feeds", "expected"), list(passing_in_fp32()))
def test_operator(tmp_path, monkeypatch, model, feeds, expected):
    monkeypatch.setattr(
        "apex.onnx.streams._MOST_STEPS", 8
    )  # a lone Add looks like a state, and takes seconds
    onnx.save(model, tmp_path / "in.onnx")
    convert(tmp_path / "in.onnx", tmp_path / "out.onnx", samples=[feeds])
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    assert is_close(run(tmp_path / "out.onnx", feeds), expected, 2e-2)
