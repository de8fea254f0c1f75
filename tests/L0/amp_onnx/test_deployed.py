"""Files that are fast once deployed: few Casts, and nothing in the way of a runtime's fusions."""

import onnx
import pytest
import torch
from L0.amp_onnx.checks import Net, assert_matches, error, mlp, quick_export, run_onnxruntime, run_reference
from torch import nn

from apex import amp
from apex.amp.export.onnx import export_onnx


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


def test_a_sample_that_masks_a_whole_row_keeps_the_mask_in_fp32(path):
    def attend(m, x, mask):
        return (30 * m.query(x) + (1.0 - mask.float()) * torch.finfo().min).softmax(-1)

    model, mask = Net(attend, query=nn.Linear(8, 8)), torch.tensor([[1], [0]]).expand(2, 8).contiguous()
    assert quick_export(model, (torch.randn(2, 8), mask), path).verified
    assert_matches(path, model, torch.randn(2, 8), mask.flip(0), tolerance=2e-2)


@pytest.mark.parametrize("as_keywords", [True, False])
def test_an_input_named_after_an_argument_is_that_argument(path, dynamo, as_keywords):
    class Difference(nn.Linear):
        def forward(self, left, right):
            return super().forward(left) - right

    model, given = Difference(8, 8), {"left": torch.randn(2, 8), "right": torch.randn(2, 8)}
    export_onnx(
        model,
        (given,) if as_keywords else tuple(given.values()),
        path,
        input_names=["right", "left"],
        dynamo=dynamo,
    )
    given = {name: torch.randn(2, 8) for name in given}
    inputs = [given[value.name] for value in onnx.load(path).graph.input]
    assert error(run_reference(path, *inputs)[0], model(**given)) < 1e-2


def test_io_and_metric_reach_the_converter(path):
    def first_row(inputs, expected, actual):
        return abs(actual["y"][0] - expected["y"][0]).max()

    model = nn.Linear(64, 64)
    report = quick_export(model, torch.randn(2, 64), path, io="fp16", metric=first_row, output_names=["y"])
    assert report.verified and report.casts == 0 and 0 < report.errors["metric"] < 1e-2
    x = torch.randn(2, 64)
    assert error(run_reference(path, x.half())[0], model(x)) < 1e-2


def test_what_initialize_keeps_in_fp32_stays_there(path):
    model, x = amp.initialize(mlp(), opt_level="O2", keep_fp32="2", verbosity=0), torch.randn(2, 64)
    assert quick_export(model, torch.randn(2, 64), path).kept_fp32 == {"2": "keep_fp32"}
    assert_matches(path, model, x)
