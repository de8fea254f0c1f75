"""Valid files of many makes."""

import contextlib
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from L0.run_onnx.models import (
    MLP,
    RESULT,
    SOURCE,
    assert_right,
    build,
    count,
    error,
    mlp,
    normal,
    rows,
    run,
    run_rounded,
    shrink,
    types_of,
    weight,
    write,
)
from onnx import helper, numpy_helper
from onnxruntime import quantization

from apex import amp
from apex.onnx import VerificationError, convert, source


@pytest.mark.parametrize("opset", [9, 11, 13, 21])
def test_names_axes_opset_and_metadata_are_kept(opset):
    model = mlp(opset)
    model.doc_string, model.producer_name, model.graph.output[0].doc_string = "doc", "maker", "scores"
    helper.set_model_props(model, {"labels": "cat,dog"})
    onnx.save(model, SOURCE)
    report = shrink()
    result = onnx.load(RESULT)
    for field in ("doc_string", "producer_name", "metadata_props", "opset_import"):
        assert getattr(result, field) == getattr(model, field)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    assert report.verified and report.size_ratio < 0.52 and report.casts == count("Cast") == 2
    assert report.multiply_adds == report.half_multiply_adds == 2 * 4 * 64 * 64
    assert_right()


def as_inputs(model):
    model.ir_version = 3
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, 1, t.dims) for t in model.graph.initializer
    )


def as_constants(model):
    nodes = [helper.make_node("Constant", [], [t.name], value=t) for t in model.graph.initializer]
    nodes += model.graph.node
    del model.graph.node[:], model.graph.initializer[:]
    model.graph.node.extend(nodes)


def as_sparse(model):
    dense = numpy_helper.to_array(model.graph.initializer.pop())
    values, indices = numpy_helper.from_array(dense.ravel()[::2], "b"), np.arange(0, dense.size, 2)
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(indices), dense.shape)
    )


def unnamed_and_unsorted(model):
    model.graph.node.reverse()
    for node in model.graph.node:
        node.name = ""


def with_stale_shapes(model):
    model.graph.value_info.append(helper.make_tensor_value_info("h", 1, [1, 5]))


@pytest.mark.parametrize(
    "change", [as_inputs, as_constants, as_sparse, unnamed_and_unsorted, with_stale_shapes]
)
def test_ways_of_writing_the_same_model(change):
    change(model := mlp(9 if change is as_inputs else 17))
    onnx.save(model, SOURCE)
    report = shrink()
    assert report.verified and report.size_ratio < 0.52 and types_of("MatMul") == ["float16"] * 2
    assert [value.name for value in onnx.load(RESULT).graph.input] == ["x"]
    assert_right()


def test_operators_that_an_attribute_types_and_inputs_that_stay_fp32():
    write(
        """g (float[n, 64] x) => (float[n, 128] y) <float[2] scales = {1, 2}> {
            h = MatMul(x, a)
            shape = Shape(h)
            ones = ConstantOfShape <value = float[1] {1.5}> (shape)
            positive = Greater(h, ones)
            gate = Cast <to = 1> (positive)
            zero = Mul(gate, nought)
            diagonal = EyeLike <dtype = 1> (h)
            like = CastLike(shape, h)
            total = ReduceMax(like)
            sum = Sum(h, ones, zero, diagonal, total)
            y = Resize <mode = "nearest"> (sum, "", scales)
        }""",
        a=weight(scale=30),
        nought=np.float32(0),
    )
    assert shrink().half_product_share == 1
    assert_right()


def test_branches_loops_and_scans_that_read_outer_weights():
    write(
        """g (float[n, 64] x, bool flag, int64 trips)
        => (float[n, 64] y, float[t, n, 64] all, float[64] sum) {
            h = MatMul(x, a)
            chosen = If (flag) <
                then_branch = yes () => (float[n, 64] r) { r = MatMul(h, b) },
                else_branch = no () => (float[n, 64] r) { r = MatMul(h, a) }>
            y, all = Loop (trips, "", chosen) <
                body = step (int64 i, bool on, float[n, 64] s) => (bool c, float[n, 64] q, float[n, 64] row) {
                    c = Identity(on)
                    q = MatMul(s, b)
                    row = Neg(q)
                }>
            sum = Scan (start, y) <num_scan_inputs = 1,
                body = add (float[64] total, float[64] item) => (float[64] more) { more = Add(total, item) }>
        }""",
        a=weight(),
        b=weight(),
        start=normal(64),
    )

    def feeds(flag, trips):
        return rows() | {"flag": np.array(flag), "trips": np.array(trips)}

    report = shrink(feeds(True, 2), feeds(False, 0))
    assert report.verified and report.half_products == 4 and report.size_ratio < 0.55
    for flag in (True, False):
        assert_right(feeds(flag, 3), runners=[run])


def test_a_pattern_reaches_into_the_function_that_it_names():
    write(
        """g (float[n, 64] x) => (float[n, 64] y) {
            [body] h = local.Layer(x, a)
            [head] y = local.Layer(h, b)
        }
        <domain: "local", opset_import: ["": 17]>
        Layer (v, w) => (r) { p = MatMul(v, w)
            r = Tanh(p) }""",
        domains=', "local": 1',
        a=weight(),
        b=weight(),
    )
    assert shrink(keep_fp32="he*").size_ratio < 0.55 and types_of("MatMul") == ["float16", "float"]
    assert_right()


def test_outputs_that_are_inputs_constants_or_sequences():
    write(
        """g (float[n, 64] x, seq(float[]) more) => (float[n, 64] x, float[64, 64] a, seq(float[]) parts) {
            h = MatMul(x, a)
            parts = SequenceInsert(more, h)
        }""",
        a=weight(),
    )
    assert shrink(rows() | {"more": [normal(64)]}).verified
    feeds = rows() | {"more": [normal(64), normal(64)]}
    (x, a, parts), (_, right_a, right_parts) = run(RESULT, feeds), run(SOURCE, feeds)
    assert (x == feeds["x"]).all() and max(map(error, [a, *parts], [right_a, *right_parts])) < 1e-2


def test_operators_of_onnxruntime_and_of_classical_learning():
    write(
        """g (float[n, 64] x) => (float[n, 64] y) {
            h = MatMul(x, a)
            g = com.microsoft.Gelu(h)
            k = MatMul(g, b)
            s = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (k)
            y = MatMul(s, b)
        }""",
        domains=', "com.microsoft": 1, "ai.onnx.ml": 1',
        a=weight(),
        b=weight(),
    )
    report = shrink()
    assert report.verified and report.half_products == 3 and report.casts == 4
    assert_right(runners=[run])


def test_a_classifier_that_returns_maps():
    body = "p = MatMul(x, a) y = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 5]> (p)"
    text = f"g (float[n, 64] x) => (seq(map(int64, float)) y) {{ {body} }}"
    write(text, domains=', "ai.onnx.ml": 2', a=weight(64, 2))
    assert shrink().verified and onnx.load(RESULT).graph.output == onnx.load(SOURCE).graph.output
    feeds = rows()
    actual, expected = (np.array([row[5] for row in run(path, feeds)[0]]) for path in (RESULT, SOURCE))
    assert 0 < error(actual, expected) < 1e-2


def test_an_unknown_operator_leaves_the_other_outputs_checked():
    write(
        """g (float[n, 64] x) => (float[n, 64] y, float[n, 64] z) {
            h = MatMul(x, a)
            u = example.Twice(h)
            y = MatMul(u, b)
            z = MatMul(h, a)
        }""",
        domains=', "example": 1',
        a=weight(),
        b=weight(),
    )
    with pytest.warns(UserWarning, match="unverified"):
        report = shrink()
    assert "example::Twice" in report.checks["rounded run"] and list(report.errors) == ["z"]
    assert report.half_products == 2 and report.size_ratio < 0.55
    onnx.checker.check_model(RESULT, full_check=True)


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("route", ["fp16", "bf16", "autocast"])
def test_a_file_that_mixes_precisions_shrinks(route, dynamo):
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(3))).eval()
    mixing = (
        torch.autocast("cpu", torch.half)
        if route == "autocast"
        else amp.export_mode(route, keep_fp32=model[2])
    )
    with mixing:
        torch.onnx.export(
            model, torch.randn(4, 128), SOURCE, input_names=["x"], dynamo=dynamo, do_constant_folding=False
        )
    report = shrink({"x": normal(4, 128)})
    assert report.size_ratio < 0.55 and report.half_products == (3 if route == "autocast" else 2)
    assert onnx.load(RESULT).graph.output == onnx.load(SOURCE).graph.output
    x = normal(4, 128)
    assert error(run_rounded(RESULT, {"x": x})[0], model(torch.tensor(x)).detach().numpy()) < 1e-2


def test_a_quantised_file_keeps_its_integer_products():
    onnx.save(mlp(), "float.onnx")
    quantization.quantize_dynamic("float.onnx", SOURCE, nodes_to_quantize=["first"])
    report = shrink()
    assert report.verified and report.size_ratio < 0.7 and count("MatMulInteger") == 1
    assert_right(runners=[run])


def test_a_product_of_dequantised_operands_is_left_for_the_runtime_to_fuse():
    codes = (
        np.rint(normal(64, 64, scale=2))
        .clip(-8, 7)
        .astype(helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4))
    )
    write(
        MLP.replace("[first]", "a = DequantizeLinear(codes, scale) [first]"),
        21,
        codes=codes,
        scale=np.float32(0.0613),
        b=weight(),
    )
    assert shrink().verified and types_of("MatMul") == ["float", "float16"]
    assert_right(runners=[run])


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_fp16_inputs_and_outputs(precision):
    onnx.save(mlp(), SOURCE)
    assert shrink(io="fp16", precision=precision).casts == (0 if precision == "fp16" else 2)
    feeds = rows()
    (actual,) = run_rounded(RESULT, {"x": feeds["x"].astype(np.float16)})
    assert actual.dtype == np.float16 and error(actual, run(SOURCE, feeds)[0]) < 2e-2


def test_the_standard_domain_by_its_other_name():
    text = "g (float[n, 4, 64] x) => (float[n, 4, 64] y) { h = MatMul(x, w) y = Softmax<axis=1>(h) }"
    model = build(text, 11, w=weight())
    model.opset_import[0].domain = "ai.onnx"
    onnx.save(model, SOURCE)
    assert shrink({"x": normal(2, 4, 64)}).verified
    assert_right({"x": normal(3, 4, 64)}, runners=[run])


def test_the_source_itself_has_the_last_word(monkeypatch):
    def spoil(model):
        next(node for node in model.graph if node.op_type == "Relu").op_type = "Abs"

    write("g (float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, w) y = Relu(h) }", w=weight())
    monkeypatch.setattr(source, "fold_weights", spoil)
    with pytest.raises(VerificationError, match="the source differs"):
        shrink()
    assert os.listdir() == [SOURCE]


def test_a_functions_node_is_kept_by_its_name_in_the_report():
    text = """g (float[n, 64] x) => (float[n, 64] y) { h = local.F(x, w)  y = local.F(h, w) }
        <domain: "local", opset_import: ["": 17]> F (a, b) => (c) { c = MatMul(a, b) }"""
    write(text, domains=', "local": 1', w=weight())
    name = shrink().layers[1].name
    assert shrink(keep_fp32=[name]).kept_fp32 == {name: "keep_fp32"}


def test_casts_that_differ_in_saturate_stay_two():
    write(
        """g (float[n, 64] x) => (float[n, 64] y, float[n, 64] z) {
            free = Cast <to = 17, saturate = 0> (x)  held = Cast <to = 17, saturate = 1> (x)
            y = Cast <to = 1> (free)  z = Cast <to = 1> (held)
        }""",
        19,
    )
    shrink()
    y, z = run(RESULT, {"x": np.full((1, 64), 1000, np.float32)})
    assert np.isnan(y).all() and (z == 448).all()


@pytest.mark.parametrize("has_samples", [True, False])
def test_a_map_as_an_input(has_samples):
    write(
        """g (map(string, float) features) => (float[1, 64] y) {
            x = ai.onnx.ml.DictVectorizer <string_vocabulary = ["age", "size"]> (features)  y = MatMul(x, a)
        }""",
        domains=', "ai.onnx.ml": 1',
        a=weight(2),
    )
    samples = [{"features": {"age": 3, "size": 0.5}}, {"features": {"age": 7}}]
    with contextlib.nullcontext() if has_samples else pytest.warns(UserWarning, match="no samples"):
        report = convert(SOURCE, RESULT, samples=samples if has_samples else [])
    assert report.verified == has_samples and onnx.load(RESULT).graph.input == onnx.load(SOURCE).graph.input
    assert_right({"features": {"size": 2.0}}, runners=[run])


def test_an_exporters_stack_traces_are_dropped_and_other_notes_stay():
    model, trace = mlp(), 'File "model.py", line 7, in forward\n' * 100
    for node in model.graph.node:
        node.doc_string = trace
        node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
        node.metadata_props.add(key="owner", value="me")
    onnx.save(model, SOURCE)
    assert shrink().size_bytes < 2 * 2 * 64 * 64 + 1000
    assert b"model.py" not in Path(RESULT).read_bytes() and Path(RESULT).read_bytes().count(b"owner") == 3
    assert_right()


def test_verified_needs_a_sample_for_each_branch():
    write(
        """g (float[n, 64] x, bool flag) => (float[n, 64] y) {
            [choice] y = If (flag) <
                then_branch = yes () => (float[n, 64] r) { r = MatMul(x, a) },
                else_branch = no () => (float[n, 64] s) { s = MatMul(x, b) }>
        }""",
        a=weight(),
        b=weight(),
    )
    with pytest.warns(UserWarning, match="no sample takes a branch of 'choice'"):
        report = shrink(rows() | {"flag": np.array(True)})
    assert not report.verified and report.half_products == 1 and report.size_ratio < 0.55
    assert_right(rows(scale=1e5) | {"flag": np.array(False)})
