"""An export whose example overflows in float16, and the ways to keep a part in float32."""

import copy

import pytest
import torch
from L0.amp_export.graphs import TRACERS, OnnxFile, assert_matches
from L0.amp_helpers import backward, batch, set_up
from torch import nn

from apex import amp

any_tracer = pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)


def loud_in_the_middle():
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), nn.Linear(8, 4))
    model[1][0].weight.data *= 1e6
    model[1][1].weight.data *= 1e-6
    return model.eval()


@any_tracer
def test_the_block_raises_and_a_pattern_mends_it(tracer):
    model = loud_in_the_middle()
    with pytest.raises(RuntimeError, match="must not be used") as caught, amp.export_mode("fp16"):
        tracer(model, batch(0))
    assert "keep_fp32" in str(caught.value) and "1.0" in str(caught.value)
    with amp.export_mode("fp16", keep_fp32="1.*"):
        result = tracer(model, batch(0))
    assert_matches(result(batch(1)), model(batch(1)), torch.float16)


def test_a_run_that_only_logs_its_graph_goes_on():
    model, _ = set_up("O1", loud_in_the_middle())
    with amp.export_mode():
        traced = torch.jit.trace(model, batch(0), check_trace=False)
    torch.testing.assert_close(traced(batch(1)), model(batch(1)), equal_nan=True)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits


def gpt2_with_loud_scores(upcast):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    config = GPT2Config(**sizes, **dropout, reorder_and_upcast_attn=upcast, attn_implementation="eager")
    model = GPT2LMHeadModel(config)
    model.transformer.h[0].attn.c_attn.weight.data[:, :32] *= 1e4  # queries and keys
    return Logits(model)


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_gpt2s_upcast_attention_trains_and_exports(precision, dynamo):
    example, unseen = torch.randint(32, (2, 2, 8))
    assert not set_up("O1", gpt2_with_loud_scores(upcast=False))[0](example).isfinite().all()
    model = gpt2_with_loud_scores(upcast=True)
    reference = copy.deepcopy(model).eval()
    model, optimizer = set_up("O1", model)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(model(example).flatten(0, 1), example.flatten()))
        backward(losses[-1], optimizer)
        optimizer.step()
    assert losses[-1] < losses[0]

    reference.load_state_dict(model.state_dict())
    with amp.export_mode(precision):
        exported = OnnxFile.of(model.eval(), example, dynamo=dynamo)
    assert set(exported.product_dtypes.values()) == {torch.float16, torch.float32}
    assert_matches(exported(unseen), reference(unseen), torch.float16)
