"""An export whose example overflows in float16, and the ways to keep a part in float32."""

import copy
import warnings

import pytest
import torch
from L0.amp_export.graphs import EVERY_TRACER, OnnxFile, assert_matches
from L0.amp_helpers import backward, batch, set_up
from torch import nn

from apex import amp

any_tracer = pytest.mark.parametrize("tracer", EVERY_TRACER.values(), ids=EVERY_TRACER)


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


def overflowing(last):
    model = nn.Sequential(nn.Tanh(), nn.Sequential(nn.Linear(8, 8)), last).eval()
    model[1][0].weight.data *= 1e6
    return model


class Bounded(nn.Module):
    def forward(self, x):
        return x.clamp(-6e4, 6e4) if x.dtype is torch.float16 else x


@pytest.mark.parametrize("last", [nn.Softmax(-1), Bounded()])
@pytest.mark.parametrize(("level", "precision"), [(None, "fp16"), ("O1", None), ("O2", None)])
@any_tracer
def test_an_overflow_of_the_example_is_told(tracer, level, precision, last):
    model = overflowing(last)
    model[1][0].weight.data.copy_(torch.eye(8) * 6e4 + torch.eye(8).roll(1, 0) * 6e4)
    if level:
        set_up(level, model)
    message = r"'1\.0' \(Linear\).*keep_fp32.*export_onnx"
    refused = pytest.raises(RuntimeError, match=f"{message}.*must not be used")
    with refused if precision else pytest.warns(UserWarning, match=message), amp.export_mode(precision):
        tracer(model, torch.full((2, 8), 3.0))


@any_tracer
def test_infinities_that_do_no_harm_are_not(tracer):
    class Masking(nn.Module):
        def forward(self, x):
            return x.masked_fill(x < 0, -torch.inf)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*overflows")
        with amp.export_mode("fp16"):
            masked = tracer(nn.Sequential(nn.Linear(8, 8), Masking()).eval(), batch(0))
        with amp.export_mode("fp16", keep_fp32=(model := overflowing(nn.Softmax(-1)))[1]):
            kept = tracer(model, batch(0))
    assert masked(batch(1)).isinf().any()
    assert_matches(kept(batch(1)), model(batch(1)))


class Labels(nn.Linear):
    def forward(self, x):
        return (super().forward(x) * 3e4 * 3e4).argmax(1)


class RootMeanSquare(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x) * 3e3
        return hidden * (hidden * hidden).mean(1, keepdim=True).rsqrt()


@pytest.mark.parametrize("kind", [Labels, RootMeanSquare])
def test_an_overflow_that_leaves_the_outputs_finite(kind):
    with pytest.raises(RuntimeError, match=f"overflows.*{kind.__name__}"), amp.export_mode("fp16"):
        torch.jit.trace(kind(8, 8), batch(0))


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        # transformers 4 would build its mask with vmap, which TorchScript cannot trace.
        mask = torch.full((8, 8), torch.finfo(torch.float32).min).triu(1).expand(2, 1, 8, 8)
        return self.model(tokens, attention_mask=mask, use_cache=False).logits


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
