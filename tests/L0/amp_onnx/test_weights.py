"""Sizes, names and casts."""

import numpy as np
import onnx
import pytest
import torch
from L0.amp_onnx.checks import (
    FP16,
    FP32,
    Net,
    assert_matches,
    compute_types,
    error,
    mlp,
    quick_export,
    run_onnxruntime,
    scaled,
    stored,
)
from torch import nn

from apex.amp.export.onnx import export_onnx
from apex.onnx import files


def test_every_weight_is_stored_in_16_bits_under_its_name(path, dynamo):
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(2)),
        *(nn.Linear(36, 256), nn.LayerNorm(256), nn.Linear(256, 256), nn.LayerNorm(256)),
    )
    model(torch.randn(4, 3, 8, 8))
    report = export_onnx(model, torch.randn(2, 3, 8, 8), path, dynamo=dynamo)
    tensors = stored(path)
    for name, weight in model.state_dict().items():
        if weight.is_floating_point():
            np.testing.assert_array_equal(
                onnx.numpy_helper.to_array(tensors[name]), weight.half(), strict=True
            )
    assert report.size_bytes == sum(file.stat().st_size for file in path.parent.iterdir())
    assert report.size_ratio < 0.52
    assert (report.half_products, report.products, report.kept_fp32) == (3, 3, {})
    assert sum(node.op_type == "Cast" for node in onnx.load(path).graph.node) == 2
    assert_matches(path, model.eval(), torch.randn(2, 3, 8, 8), runners=[run_onnxruntime])


@pytest.mark.parametrize("tie", ["parameter", "storage"])
def test_tied_weights_are_stored_once(path, dynamo, tie):
    model = nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 100, bias=False))
    model[1].weight = model[0].weight if tie == "parameter" else nn.Parameter(model[0].weight.data)
    report = export_onnx(model, torch.randint(100, (2, 5)), path, dynamo=dynamo, keep_fp32=[model[1]])
    (table,) = (tensor for tensor in stored(path).values() if np.prod(tensor.dims) == 3200)
    assert table.name in model.state_dict() and table.data_type == FP16
    assert list(report.kept_fp32) == ["1"]
    assert_matches(path, model, torch.randint(100, (2, 5)))


@pytest.mark.parametrize("selector", ["head", "h*", "head.0", nn.Sequential, "module"])
def test_a_module_kept_in_fp32_still_has_16_bit_weights(path, selector):
    model = Net(lambda m, x: m.head(m.body(x)), body=nn.Linear(64, 64), head=nn.Sequential(nn.Linear(64, 8)))
    keep = model.head if selector == "module" else selector
    report = quick_export(model, torch.randn(2, 3, 64), path, keep_fp32=keep)
    assert compute_types(path, "MatMul") == [FP16, FP32]
    assert {tensor.data_type for tensor in stored(path).values()} == {FP16}
    assert report.kept_fp32 == {"head.0": "keep_fp32"}
    assert_matches(path, model, torch.randn(2, 3, 64))


def test_nodes_are_traced_to_nested_repeated_and_uncalled_modules(path, dynamo):
    layers = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(2))
    model = Net(lambda m, x: m.model[1](m.model[0](m.model[0](x))), model=layers).eval()
    keep = ["model.0.linear2", "*.1.self_attn.out_proj"]
    report = export_onnx(model, torch.randn(2, 5, 16), path, dynamo=dynamo, keep_fp32=keep)
    assert set(report.kept_fp32) == {"model.0.linear2", "model.1.self_attn.out_proj"}
    assert compute_types(path, "MatMul", "Gemm").count(FP32) == 3
    assert_matches(path, model, torch.randn(2, 5, 16))


@pytest.mark.parametrize("factor", [1e7, 1e-7])
def test_a_weight_that_does_not_fit_stays_fp32_and_is_not_cast_down(path, dynamo, factor):
    first = scaled(nn.Linear(64, 64, bias=False), factor)
    model = Net(lambda m, x: m.last(m.first(x) / factor), first=first, last=nn.Linear(64, 64))
    report = export_onnx(model, torch.randn(2, 3, 64), path, dynamo=dynamo)
    assert list(report.fp32_weights) == ["first.weight"]
    assert [stored(path)[name].data_type for name in ("first.weight", "last.weight")] == [FP32, FP16]
    assert_matches(path, model, torch.randn(2, 3, 64))


def test_a_bias_near_zero_leaves_its_layer_in_16_bits(path):
    model = mlp()
    nn.init.constant_(model[0].bias, 1e-9)
    assert quick_export(model, torch.randn(2, 64), path).half_product_share == 1
    assert_matches(path, model, torch.randn(2, 64))


@pytest.mark.parametrize("external_data", [True, False])
def test_external_data_is_the_callers_choice(path, dynamo, external_data):
    model = mlp()
    export_onnx(model, torch.randn(2, 64), path, dynamo=dynamo, external_data=external_data)
    assert path.with_name("model.onnx.data").exists() == external_data
    assert_matches(path, model, torch.randn(2, 64))


def test_a_model_too_large_for_one_file_gets_external_data(path, monkeypatch):
    monkeypatch.setattr(files, "_SINGLE_FILE_LIMIT", 10_000)
    model = mlp()
    quick_export(model, torch.randn(2, 64), path, external_data=False)
    assert path.stat().st_size < 10_000 < path.with_name("model.onnx.data").stat().st_size
    assert_matches(path, model, torch.randn(2, 64))


def test_fp32_gives_a_verified_file_without_16_bit_tensors(path):
    model = mlp()
    report = quick_export(model, torch.randn(2, 64), path, precision="fp32", tolerance=1e-5)
    assert report.verified and report.half_products == 0
    assert_matches(path, model, torch.randn(2, 64), tolerance=1e-5)


def test_initializers_can_be_kept_as_inputs(path):
    model, x = mlp(), torch.randn(2, 64)
    quick_export(model, torch.randn(2, 64), path, keep_initializers_as_inputs=True)
    assert {value.name for value in onnx.load(path).graph.input} == {"input", *model.state_dict()}
    assert error(run_onnxruntime(path, x)[0], model(x)) < 1e-2


@pytest.mark.torchvision
def test_frozen_batch_norms_need_no_casts_of_their_own(path, dynamo):
    import torchvision

    model = torchvision.models.resnet18(norm_layer=torchvision.ops.FrozenBatchNorm2d).eval()
    if dynamo:  # the slower exporter
        model = nn.Sequential(model.conv1, model.bn1, model.layer1[0])
    for name, buffer in model.named_buffers():
        buffer.uniform_(*((0.5, 2) if name.endswith(("weight", "var")) else (-0.2, 0.2)))
    report = export_onnx(model, torch.randn(1, 3, 32, 32), path, dynamo=dynamo)
    assert report.casts == sum(node.op_type == "Cast" for node in onnx.load(path).graph.node) == 2
    assert report.half_product_share == 1 and report.size_ratio < 0.52
    assert_matches(path, model, torch.randn(1, 3, 32, 32), runners=[run_onnxruntime])
