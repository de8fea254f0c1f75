"""Many kinds of model, input and output."""

import collections
import dataclasses

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from L0.amp_onnx.checks import (
    BF16,
    FP16,
    Net,
    assert_matches,
    assert_well_formed,
    compute_types,
    error,
    mlp,
    quick_export,
    run_onnxruntime,
    run_reference,
    scaled,
    stored,
)
from torch import nn

from apex.amp.export.onnx import export_onnx


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x, scale=1.0, unused=None, shift=None, *, gate=None, flip=False):
        y = self.layer(x) * scale + shift[:, :1] - gate
        return -y if flip else y


def test_keywords_constants_and_unused_inputs(path, dynamo):
    def keywords():
        return {"gate": torch.randn(2, 8), "flip": True, "shift": torch.randn(2, 8), "unused": torch.randn(3)}

    model = Keywords()
    samples = [(torch.randn(2, 8), 3.0, {"shift": torch.randn(2, 8)})]
    assert export_onnx(
        model, (torch.randn(2, 8), 3.0), path, kwargs=keywords(), samples=samples, dynamo=dynamo
    ).verified
    given = {"x": torch.randn(2, 8), **keywords()}
    inputs = [given[value.name] for value in onnx.load(path).graph.input]
    assert error(run_reference(path, *inputs)[0], model(scale=3.0, **given)) < 1e-2


def test_a_dict_and_a_list_as_inputs(path, dynamo):
    model = Net(
        lambda m, pair, batch: m.layer(batch["b"]) - batch["a"] * pair[0] + pair[1], layer=nn.Linear(8, 8)
    )
    p, q, a, b = torch.randn(4, 2, 8)
    sample = ([q, p], {"b": a, "a": b})
    export_onnx(model, ([p, q], {"a": a, "b": b}, {}), path, samples=[sample], dynamo=dynamo)
    p, q, a, b = torch.randn(4, 2, 8)
    assert error(run_reference(path, p, q, a, b)[0], model([p, q], {"a": a, "b": b})) < 1e-2


def test_nested_integer_boolean_repeated_and_passed_through_outputs(path, dynamo):
    def many(m, x):
        y = m.layer(x)
        return {"y": y, "none": None, "more": [y.argmax(-1), (y > 0, y)], "x": x, "bias": m.layer.bias}

    model, x = Net(many, layer=nn.Linear(8, 8)), torch.randn(3, 8)
    names = ["y", "best", "positive", "again", "echo", "bias"]
    report = export_onnx(model, torch.randn(3, 8), path, dynamo=dynamo, output_names=names)
    assert list(report.errors) == [value.name for value in onnx.load(path).graph.output] == names
    y, best, positive, again, echo, bias = run_reference(path, x)
    assert max(error(y, model.layer(x)), error(again, model.layer(x)), error(bias, model.layer.bias)) < 1e-2
    np.testing.assert_array_equal(best, model.layer(x).argmax(-1), strict=True)
    np.testing.assert_array_equal(positive, model.layer(x) > 0, strict=True)
    np.testing.assert_array_equal(echo, x, strict=True)
    assert_well_formed(path)


def test_a_dataclass_output(path):
    Result = dataclasses.make_dataclass("Result", ["pair"])
    Pair = collections.namedtuple("Pair", "low high")
    model = Net(lambda m, x: Result(Pair(m.layer(x) - 1, m.layer(x) + 1)), layer=nn.Linear(8, 8))
    quick_export(model, torch.randn(2, 8), path)
    x = torch.randn(2, 8)
    assert error(run_reference(path, x)[1], model(x).pair.high) < 1e-2


def test_one_tensor_given_twice_and_written_in_place_is_two_untouched_inputs(path, dynamo):
    model, x = Net(lambda m, a, b: m.layer(a.mul_(2)) - b, layer=nn.Linear(8, 8)), torch.randn(2, 8)
    before = x.clone()
    export_onnx(model, (x, x), path, dynamo=dynamo)
    assert torch.equal(x, before)
    a, b = torch.randn(2, 2, 8)
    assert error(run_reference(path, a, b)[0], model(a.clone(), b)) < 1e-2


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(path, dynamo, kind):
    model = Net(lambda m, x: m.rnn(x)[0], rnn=kind(16, 32, num_layers=2, bidirectional=True))
    report = export_onnx(model, torch.randn(5, 2, 16), path, dynamo=dynamo)
    assert report.verified and report.half_product_share == 1
    assert {stored(path)[name].data_type for name in model.state_dict()} == {FP16}
    assert_matches(path, model, torch.randn(5, 2, 16), runners=[run_onnxruntime])


def test_packed_sequences_with_sorted_lengths(path):
    def encode(m, x, lengths):
        return nn.utils.rnn.pad_packed_sequence(m.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths))[0])[0]

    model = Net(encode, rnn=nn.LSTM(8, 8))
    axes = {"input_names": ["x", "n"], "dynamic_axes": {"x": {0: "time", 1: "batch"}, "n": {0: "batch"}}}
    assert quick_export(model, (torch.randn(6, 3, 8), torch.tensor([6, 4, 1])), path, **axes).verified
    assert_matches(path, model, torch.randn(9, 2, 8), torch.tensor([9, 2]), runners=[run_onnxruntime])


@pytest.mark.parametrize(("norm_first", "keep"), [(False, ()), (True, "*.1.self_attn")])
def test_a_transformer_encoder_loads_in_onnxruntime(path, real_worker, norm_first, keep):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, norm_first=norm_first)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first)
    model = Net(lambda m, x, padding: m.encoder(x, src_key_padding_mask=padding), encoder=encoder).eval()
    padding = torch.arange(6) >= torch.tensor([[6], [4]])
    axes = {"input_names": ["x", "padding"], "dynamic_axes": {"x": {0: "batch"}, "padding": {0: "batch"}}}
    assert quick_export(model, (torch.randn(2, 6, 32), padding), path, keep_fp32=keep, **axes).verified
    assert_matches(path, model, torch.randn(3, 6, 32), padding[[1, 0, 1]])


def test_no_batch_transpose_before_a_product_crashes_onnxruntime(path, real_worker):
    def products(m, x):
        y = m.first(x)
        turned = [y.permute(order) for order in ((1, 0, 2), (1, 2, 0))]
        others = (m.first.bias, m.first.weight, torch.stack([y, -y]))
        return tuple(a @ b for t in turned for other in others for a, b in ((t, other), (other, t)))

    model = Net(products, first=nn.Linear(4, 4))
    assert quick_export(model, torch.randn(4, 4, 4), path).half_product_share == 1
    assert_matches(path, model, torch.randn(4, 4, 4))


def test_a_graph_network_with_two_dynamic_sizes(path):
    def gather_neighbours(m, x, edges):
        return torch.zeros_like(x).scatter_add(0, edges[1][:, None].expand(-1, 64), m.body(x)[edges[0]])

    model = Net(gather_neighbours, body=mlp())
    axes = {"input_names": ["x", "edges"], "dynamic_axes": {"x": {0: "nodes"}, "edges": {1: "edges"}}}
    assert quick_export(model, (torch.randn(6, 64), torch.randint(6, (2, 20))), path, **axes).verified
    assert_matches(path, model, torch.randn(9, 64), torch.randint(9, (2, 31)), runners=[run_onnxruntime])


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.quiet, self.loud = nn.Linear(32, 32), scaled(nn.Linear(32, 32), 3e5)

    def forward(self, x):
        x = self.quiet(x)
        return torch.cond(x[0, 0] > 50, lambda x: self.loud(x), lambda x: self.quiet(x).tanh(), (x,))


class ScriptedBranches(Branches):
    def forward(self, x):
        x = self.quiet(x)
        if x[0, 0] > 50:
            return self.loud(x)
        for _ in range(x.shape[0]):
            x = self.quiet(x).tanh()
        return x


def test_subgraphs_are_converted_and_a_branch_never_taken_stays_fp32(path, dynamo):
    model = Branches() if dynamo else torch.jit.script(ScriptedBranches())
    with pytest.warns(UserWarning, match="no sample takes a branch"):
        report = export_onnx(model, torch.randn(3, 32), path)
    assert not report.verified and (report.half_products, report.products) == (2, 3)
    assert report.kept_fp32["loud"] == "no sample reaches it"
    assert {stored(path)[name].data_type for name in model.state_dict()} == {FP16}
    assert_matches(path, model, torch.randn(3, 32))
    assert_matches(path, model, 40 * model.quiet.weight[0].detach().sign().repeat(3, 1))


def test_a_compiled_function_still_compiles_after_the_export(path):
    graphs = []
    squash = torch.compile(lambda x: x.tanh() * 2, backend=lambda graph, _: graphs.append(graph) or graph)
    # torch 2.10 cannot trace a compiled function.
    model = Net(
        lambda m, x: (squash.__wrapped__ if torch.compiler.is_exporting() else squash)(m.body(x)), body=mlp()
    )
    assert export_onnx(model, torch.randn(3, 64), path).verified
    graphs.clear()
    squash(torch.randn(5))
    assert len(graphs) == 1
    assert_matches(path, model, torch.randn(3, 64))


class Accumulates(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = scaled(nn.Linear(16, 16), 2e5)

    def forward(self, x):
        rows = []
        for index in range(x.shape[0]):
            rows.append(self.layer(x[index]) / 1e5)
        return torch.stack(rows)


def test_overflow_inside_a_loop_is_found(path):
    model = torch.jit.script(Accumulates())
    report = export_onnx(model, torch.randn(3, 16), path, input_names=["x"], dynamic_axes={"x": {0: "n"}})
    assert report.verified and "values reach" in report.kept_fp32["layer"]
    assert_matches(path, model, torch.randn(5, 16))


@pytest.mark.parametrize("freeze", [False, True])
def test_traced_and_frozen_modules(path, freeze):
    model = mlp().eval()
    traced = torch.jit.trace(model, torch.randn(2, 64))
    report = export_onnx(torch.jit.freeze(traced) if freeze else traced, torch.randn(2, 64), path)
    assert report.verified and report.size_ratio < 0.55
    assert_matches(path, model, torch.randn(2, 64))


def test_a_scripted_child(path):
    model = Net(lambda m, x: m.child(x) + 1, child=torch.jit.script(mlp()))
    report = quick_export(model, torch.randn(2, 64), path, keep_fp32="child.0")
    assert report.kept_fp32 == {"child.0": "keep_fp32"} and model.state_dict().keys() <= stored(path).keys()
    assert_matches(path, model, torch.randn(2, 64))


def test_assorted_layers(path, dynamo):
    def forward(m, x):
        y = m.up(m.act(m.instance(m.group(m.conv(F.pad(x, (1, 1, 1, 1), value=0.5))))))
        grid = y[:, :2].permute(0, 2, 3, 1).tanh()
        return F.grid_sample(y, grid, align_corners=False), F.max_pool2d(F.gelu(y), 2).flatten(1).cumsum(1)

    parts = {
        "conv": nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 8, 3)),
        "up": nn.ConvTranspose2d(8, 4, 2),
    }
    model = Net(forward, group=nn.GroupNorm(2, 8), instance=nn.InstanceNorm2d(8), act=nn.PReLU(8), **parts)
    assert export_onnx(model, torch.randn(2, 3, 6, 6), path, dynamo=dynamo).half_product_share == 1
    assert_matches(path, model, torch.randn(2, 3, 6, 6), runners=[run_onnxruntime])


def test_bf16_is_checked_by_rounding_and_not_called_verified(path):
    model = nn.Sequential(nn.Conv1d(4, 16, 1), scaled(nn.Linear(8, 8), 1e6))
    report = export_onnx(model, torch.randn(2, 4, 8), path, precision="bf16")
    assert compute_types(path, "Conv", "MatMul") == [BF16, BF16]
    assert report.checks["rounded run"] == "passed" and 1e-3 < max(report.errors.values()) <= 2e-2
    assert report.checks["onnxruntime"].startswith("unverified") and not report.verified
    assert_matches(path, model, torch.randn(2, 4, 8), tolerance=2e-2, runners=[run_reference])


def test_an_opset_without_bf16_conv_says_so(path):
    report = quick_export(nn.Sequential(nn.Conv1d(4, 16, 1)), torch.randn(2, 4, 8), path, precision="bf16")
    assert "no 16-bit Conv" in report.kept_fp32["0"] and stored(path)["0.weight"].data_type == BF16
