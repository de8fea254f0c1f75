"""Train, then export: from one layer to a pretrained model."""

import contextlib
import runpy
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from L0.amp_export.graphs import OnnxFile, assert_matches
from L0.amp_helpers import assert_identical, backward
from torch import fx, nn

from apex import amp

DEMO = Path(__file__).parents[3] / "examples" / "digits.py"


@pytest.mark.parametrize("context", [contextlib.nullcontext, amp.export_mode])
@pytest.mark.parametrize("dynamo", [True, False])
def test_export_after_a_forward_pass(dynamo, context, device, tmp_path):
    model = nn.Sequential(nn.Conv2d(1, 1, kernel_size=5, padding=2)).to(device)
    model, _ = amp.initialize(model, torch.optim.AdamW(model.parameters()), opt_level="O1")
    x, new = torch.randn(2, 1, 1, 28, 28, device=device)
    model(x)
    with context():
        torch.onnx.export(model, x, tmp_path / "amp.onnx", dynamo=dynamo)
    exported = OnnxFile(onnx.load(tmp_path / "amp.onnx"))
    assert exported.half_dtypes == {torch.float16}
    assert_matches(exported(new), model(new), torch.float16)


class LinearThenMatmul(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, X, other):
        return torch.matmul(self.linear(input=X), other)


def test_fx_with_a_keyword_call(device):
    model = amp.initialize(LinearThenMatmul().to(device), opt_level="O1")
    model(*torch.randn(2, 4, 4, device=device))
    graph = fx.Tracer().trace(model)
    graph.lint()
    new = torch.randn(2, 4, 4, device=device)
    assert_identical(fx.GraphModule(model, graph)(*new), model(*new))


def test_every_level_learns_the_digits_as_well_as_float32(device):
    demo = runpy.run_path(str(DEMO))
    training, (images, labels) = demo["digits"](device)
    scores = {
        level: demo["accuracy"](demo["train"](level, *training)(images), labels)
        for level in ("O0", "O1", "O2", "O4", "O5")
    }
    assert scores["O0"] > 97
    assert all(abs(score - scores["O0"]) <= 1 for score in scores.values()), scores


def test_the_demo():
    output = subprocess.run([sys.executable, DEMO], capture_output=True, text=True, check=True).stdout
    in_torch, in_onnx = (float(line.split()[-1][:-1]) for line in output.splitlines() if "accuracy:" in line)
    assert in_torch > 97 and abs(in_torch - in_onnx) < 0.5
    assert "fp32" in output.split("onnxruntime accuracy")[1]


@pytest.mark.download
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_distilbert(level, device):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name).to(device).train()
    model.distilbert.transformer.layer[:5].requires_grad_(False)  # 16-bit backward passes are slow on a CPU
    model.distilbert.embeddings.requires_grad_(False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5)
    model, optimizer = amp.initialize(model, optimizer, opt_level=level, max_loss_scale=256)

    def encode(*sentences):
        tokens = tokenizer(list(sentences), padding=True, return_tensors="pt").to(device)
        return tokens["input_ids"], tokens["attention_mask"]

    example = encode("A fine film.", "Dull.")
    before = model.state_dict()["classifier.weight"].clone()
    for _ in range(3):
        optimizer.zero_grad()
        backward(model(*example, labels=torch.tensor([1, 0], device=device)).loss, optimizer)
        optimizer.step()
    assert not torch.equal(model.state_dict()["classifier.weight"], before)

    axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    with amp.export_mode(strict=True):
        exported = OnnxFile.of(model.eval(), *example, dynamo=True, dynamic_shapes=(axes, axes))
    unseen = encode("I loved every minute of it.", "What a waste of time.", "Superb.")
    assert exported.half_dtypes == {torch.float16}
    assert exported(*unseen).argmax(1).tolist() == [1, 0, 1]
    assert_matches(exported(*unseen), model(*unseen).logits, torch.float16)
