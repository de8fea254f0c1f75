"""The options of export_onnx reach the converter."""

import copy

import onnx
import pytest
import torch
from L0.amp_onnx.checks import assert_matches, error, mlp, quick_export, run_reference, scaled
from torch import nn

from apex import amp
from apex.amp.export.onnx import export_onnx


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


def test_a_bf16_run_gives_a_file_that_onnxruntime_opens(path):
    model = mlp()
    reference = copy.deepcopy(model)
    report = quick_export(amp.initialize(model, opt_level="O5", verbosity=0), torch.randn(2, 64), path)
    assert report.verified and report.precision == "fp16"
    assert_matches(path, reference, torch.randn(2, 64))


def test_a_bf16_model_whose_weights_are_past_fp16_stays_bf16(path):
    model = scaled(nn.Linear(64, 64), 1e7).bfloat16()
    report = quick_export(model, torch.randn(2, 64).bfloat16(), path)
    assert report.precision == "bf16" and report.size_ratio < 0.55
    assert_matches(path, model.float(), torch.randn(2, 64), tolerance=2e-2, runners=[run_reference])


@pytest.mark.parametrize("metric", [None, "logits", "top1"])
def test_logits_far_below_zero_keep_their_choices(path, metric):
    head, x = nn.Linear(32, 256), torch.randn(500, 32)
    nn.init.constant_(head.bias, -120)
    report = quick_export(head, torch.randn(500, 32), path, metric=metric, output_names=["y"])
    assert report.verified and report.metrics == {"y": metric or "logits"}
    assert (run_reference(path, x)[0].argmax(1) == head(x).argmax(1).numpy()).mean() > 0.98
