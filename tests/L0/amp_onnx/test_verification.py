"""What verification catches, and what it admits that it cannot check."""

import collections
import dataclasses
import json
import os
import sys
import types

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
)
from torch import nn

from apex.amp.export.onnx import VerificationError, export_onnx
from apex.onnx import search, worker
from apex.onnx.formats.half import writer

BATCH = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}


def test_past_the_tolerance_it_names_the_first_node_and_module(path, dynamo):
    model = Net(lambda m, x: m.body(x), body=mlp())
    with pytest.raises(VerificationError, match=r"tolerance is 1e-05.*node .*Gemm.*'body\.0'") as caught:
        export_onnx(model, torch.randn(2, 64), path, tolerance=1e-5, dynamo=dynamo)
    assert caught.value.module == "body.0"
    assert not list(path.parent.iterdir())


def test_overflow_that_onnxruntime_hides_is_seen(path, monkeypatch):
    monkeypatch.setattr(search.Search, "choose", lambda *arguments, **keywords: frozenset())
    monkeypatch.setattr(writer, "apply_rules", lambda evidence: writer.Findings())
    model = nn.Sequential(nn.Linear(64, 64), scaled(nn.Linear(64, 64), 2e5), scaled(nn.Linear(64, 64), 1e-2))
    x = torch.randn(4, 64)
    quick_export(model, x, path, metric=lambda inputs, expected, actual: 0)
    assert error(run_onnxruntime(path, x)[0], model(x)) < 1e-2
    with pytest.raises(VerificationError) as caught:
        quick_export(model, x, path)
    assert caught.value.module == "1"


def test_a_branch_fixed_by_tracing_is_caught(path):
    model = Net(lambda m, x: m.layer(x) if x.sum() > 0 else -m.layer(x), layer=nn.Linear(64, 64))
    with pytest.raises(VerificationError, match="made-up input.*Precision is not the cause"):
        quick_export(model, torch.randn(4, 64) + 0.1, path)


@pytest.mark.parametrize("example", [torch.randn(4, 8), torch.zeros(4, 8), torch.ones(4, 8).long()])
def test_an_input_that_became_a_constant_is_caught(path, example):
    model = Net(lambda m, x: m.layer(torch.tensor(x.tolist()).float()), layer=nn.Linear(8, 8))
    with pytest.raises(VerificationError, match="made-up input"):
        quick_export(model, example, path)


@pytest.mark.parametrize(
    "forward", [lambda m, x: m.layer(x) / len(x), lambda m, x: m.layer(x).reshape(len(x), 2, 4)]
)
def test_a_size_fixed_by_tracing_is_caught_at_the_second_size(path, forward):
    model = Net(forward, layer=nn.Linear(8, 8))
    assert quick_export(model, torch.randn(4, 8), path).verified
    with pytest.raises(VerificationError, match=r"shape \(2, 8\)"):
        quick_export(model, torch.randn(4, 8), path, **BATCH)


def test_a_size_fixed_by_tracing_is_caught_on_a_long_axis(path):
    model = Net(lambda m, x: m.layer(x).sum(0) / len(x), layer=nn.Linear(8, 8))
    with pytest.raises(VerificationError, match="Precision is not the cause"):
        quick_export(model, torch.randn(500, 8), path, **BATCH)


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo().min, -torch.inf])
def test_masked_logits_hide_no_error(path, fill):
    mask = torch.arange(8) > 5
    sound = Net(lambda m, x: m.layer(x).masked_fill(mask, fill), layer=nn.Linear(8, 8))
    assert 1e-5 < quick_export(sound, torch.randn(4, 8), path, **BATCH).errors["output_0"] < 2e-3
    unseen = torch.randn(5, 8)
    (actual,) = run_onnxruntime(path, unseen)
    assert error(actual[:, :6], sound(unseen)[:, :6]) < 2e-3
    assert (actual[:, 6:] == fill).all()
    faulty = Net(lambda m, x: (m.layer(x) * len(x)).masked_fill(mask, fill), layer=nn.Linear(8, 8))
    with pytest.raises(VerificationError, match="Precision is not the cause"):
        quick_export(faulty, torch.randn(4, 8), path, **BATCH)


@dataclasses.dataclass
class Condition:
    embedding: torch.Tensor


@pytest.mark.parametrize("holder", [Condition, collections.UserDict, types.SimpleNamespace])
def test_an_input_that_torch_cannot_see_is_refused(path, holder):
    model = Net(lambda m, x, condition: m.layer(x), layer=nn.Linear(8, 8))
    with pytest.raises(TypeError, match="embedding.* would become a constant"):
        quick_export(model, (torch.randn(4, 8), holder(embedding=torch.randn(4, 8)), {}), path)


def test_a_model_that_gives_only_nan_is_unverified(path):
    model = scaled(nn.Linear(8, 8), torch.nan)
    with pytest.warns(UserWarning, match="only NaN"):
        assert not quick_export(model, torch.randn(4, 8), path).verified


def test_the_example_again_is_no_unseen_input(path):
    example = torch.randn(4, 8)

    def forward(m, x):
        assert torch.equal(x, example)
        return m.layer(x)

    with pytest.warns(UserWarning, match="refused every made-up input"):
        assert not quick_export(
            Net(forward, layer=nn.Linear(8, 8)), example, path, samples=[example]
        ).verified


def test_a_ranking_of_close_scores_is_named_as_the_cause(path):
    model = Net(lambda m, x: m.layer(x).flatten().topk(2000).indices, layer=nn.Linear(64, 64))
    with pytest.raises(VerificationError, match="passes through TopK"):
        quick_export(model, torch.randn(64, 64), path)


def test_an_opset_is_delivered_or_its_absence_told(path):
    model, x = nn.LayerNorm(8), torch.randn(4, 8)
    with pytest.raises(ValueError, match="opset_version must be"):
        export_onnx(model, x, path, opset_version=99)
    with pytest.warns(UserWarning, match="could not convert to opset 13"):
        export_onnx(model, x, path, opset_version=13)
    assert_matches(path, model, torch.randn(4, 8))


def test_an_output_of_rounding_noise_is_not_blamed_on_tracing(path):
    def forward(m, x):
        y = m.layer(x)
        return (y - y.mean(-1, keepdim=True)).mean(-1)

    with pytest.raises(VerificationError, match="all but zero"):
        quick_export(Net(forward, layer=nn.Linear(64, 64)), torch.randn(64, 64), path)


def test_the_second_size_respects_declared_limits(path):
    model = Net(lambda m, x: m.layer(x) * (1 if x.shape[0] >= 4 else 9), layer=nn.Linear(8, 8))
    shapes = (({0: torch.export.Dim("batch", min=4, max=64)},),)
    assert export_onnx(model, torch.randn(4, 8), path, dynamic_shapes=shapes).verified
    assert_matches(path, model, torch.randn(7, 8))


def test_a_model_that_refuses_other_sizes_is_reported_until_a_sample_has_one(path):
    def picky(m, x):
        assert int(x.shape[0]) in (4, 11)
        return m.layer(x)

    model = Net(picky, layer=nn.Linear(8, 8))
    with pytest.warns(UserWarning, match="second size"):
        assert not quick_export(model, torch.randn(4, 8), path, **BATCH).verified
    assert quick_export(model, torch.randn(4, 8), path, samples=[torch.randn(11, 8)], **BATCH).verified


def test_an_unseen_input_that_overflows_is_learnt_from(path):
    model = nn.Sequential(scaled(nn.Linear(64, 64), 3e5), nn.Linear(64, 64))
    assert quick_export(model, torch.zeros(4, 64), path).verified
    assert_matches(path, model, torch.randn(4, 64))


def test_a_random_output_is_compared_with_the_same_draws(path):
    model = Net(lambda m, x: (m.layer(x), m.layer(x) + torch.randn_like(x)), layer=nn.Linear(8, 8))
    report = quick_export(model, torch.randn(2, 8), path, output_names=["mean", "draw"])
    assert report.verified and 0 < report.errors["draw"] < 2e-3
    x = torch.randn(2, 8)
    mean, draw = run_onnxruntime(path, x)
    assert error(mean, model.layer(x)) < 2e-3 and (draw - mean).std() > 0.3


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def symbolic(graph, x):
        return graph.op("example::Twice", x).setType(x.type())


def test_an_operator_that_nothing_here_runs_is_unverified_and_what_follows_stays_fp32(path):
    model = Net(lambda m, x: m.last(Custom.apply(m.first(x))), first=nn.Linear(8, 8), last=nn.Linear(8, 8))
    with pytest.warns(UserWarning, match="unverified"):
        report = quick_export(model, torch.randn(2, 8), path)
    assert [check for check, status in report.checks.items() if status == "passed"] == ["onnx check"]
    assert compute_types(path, "Gemm") == [FP16, FP32] and not report.errors


def test_without_verification_the_file_is_as_safe_but_nothing_is_claimed(path):
    model = nn.Sequential(scaled(nn.Linear(64, 64), 2e5), nn.LayerNorm(64))
    report = quick_export(model, torch.randn(4, 64), path, verify=False)
    assert not report.verified and not report.errors and "passed" not in str(report)
    assert_matches(path, model, torch.randn(4, 64))


CRASH_AT_LOAD = """
import os, onnxruntime
create = onnxruntime.InferenceSession
onnxruntime.InferenceSession = lambda m, *a, **k: create(m, *a, **k) if type(m) is bytes else os.abort()
"""


def test_a_crash_of_onnxruntime_is_an_error(path, real_worker, monkeypatch):
    monkeypatch.setattr(worker, "_BOOTSTRAP", CRASH_AT_LOAD + worker._BOOTSTRAP)
    with pytest.raises(VerificationError, match="crashed .* while loading the file in onnxruntime"):
        quick_export(mlp(), torch.randn(2, 64), path)
    assert not list(path.parent.iterdir())


def test_an_error_crosses_from_the_worker_with_its_details(path, real_worker):
    with pytest.raises(VerificationError) as caught:
        quick_export(mlp(), torch.randn(2, 64), path, tolerance=1e-5, output_names=["y"])
    assert (caught.value.module, caught.value.output) == ("0", "y")


def test_the_report_prints_and_converts(path, capfd):
    model = nn.Sequential(*(scaled(nn.Linear(64, 64), 3e5 if i % 2 else 1e-1) for i in range(2)))
    report = quick_export(model, torch.randn(2, 64), path, keep_fp32="0", output_names=["y"])
    assert capfd.readouterr() == ("", "")
    for words in (
        f"{report.size_ratio:.2f} of fp32",
        "0 of 2",
        "0: keep_fp32",
        "1: values reach",
        "y: ",
        "captured",
    ):
        assert words in str(report)
    data = json.loads(json.dumps(report.to_dict()))
    assert (data["path"], data["errors"], data["verified"]) == (str(path), report.errors, True)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_shows_progress(path, monkeypatch):
    import termios

    reader, writer = os.openpty()
    termios.tcsetwinsize(writer, (24, 80)) if hasattr(termios, "tcsetwinsize") else None
    with open(writer, "w") as terminal, open(reader, "rb", buffering=0) as screen:
        monkeypatch.setattr(sys, "stderr", terminal)
        quick_export(mlp(), torch.randn(2, 64), path)
        assert b"measuring ranges" in screen.read(4096)
