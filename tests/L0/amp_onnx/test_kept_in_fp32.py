"""Overflow, underflow, lost accuracy and invalid types: each is found, and only it is kept in fp32."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from L0.amp_onnx.checks import (
    FP16,
    FP32,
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


def loud_in_the_middle(factor):
    layers = nn.Linear(64, 64), scaled(nn.Linear(64, 64), factor), nn.LayerNorm(64), nn.Linear(64, 64)
    return nn.Sequential(*layers)


def test_an_overflowing_layer_is_kept_and_named(path, dynamo):
    model = loud_in_the_middle(2e5)
    report = export_onnx(model, torch.randn(4, 64), path, dynamo=dynamo)
    assert set(report.kept_fp32) == {"1", "2"} and "values reach" in report.kept_fp32["1"]
    assert compute_types(path, "Gemm") == [FP16, FP32, FP16]
    assert stored(path)["1.weight"].data_type == FP16
    assert_matches(path, model, torch.randn(4, 64))


def test_there_is_headroom_for_louder_inputs(path):
    model = loud_in_the_middle(2e4)
    quick_export(model, torch.randn(4, 64), path)
    assert_matches(path, model, 6 * torch.randn(4, 64))


def test_samples_reveal_what_the_example_does_not(path):
    model = loud_in_the_middle(100)
    assert quick_export(model, torch.randn(4, 64), path).half_products == 3
    assert quick_export(model, torch.randn(4, 64), path, samples=[1e3 * torch.randn(4, 64)]).half_products < 3
    assert_matches(path, model, 1e3 * torch.randn(4, 64))


def test_a_neuron_that_no_sample_fires_is_foreseen(path, dynamo):
    def gated(m, x):
        h = F.layer_norm(x, (256,))
        return m.last(F.layer_norm(x + m.down(m.gate(h).relu() * m.up(h)), (256,)))

    model = Net(gated, **{name: nn.Linear(256, 256) for name in ("gate", "up", "down", "last")})
    direction = F.normalize(torch.randn(256), dim=0)
    with torch.no_grad():
        model.gate.weight[0] = model.up.weight[0] = 8 * direction
        model.down.weight[0, 0] = 8
    report = export_onnx(model, torch.randn(2, 256), path, dynamo=dynamo)
    assert "rare inputs" in report.kept_fp32["down"] and report.half_products == 3
    assert_matches(path, model, direction.repeat(2, 1) + 0.01 * torch.randn(2, 256))


def decomposed_norm(m, x):
    x = m.first(x)
    x = x - x.mean(-1, keepdim=True)
    return m.last(x / torch.sqrt((x * x).mean(-1, keepdim=True) + 1e-12))


def test_a_decomposed_norm_survives_large_and_zero_rows_that_no_sample_had(path, dynamo):
    model = Net(decomposed_norm, first=nn.Linear(64, 64, bias=False), last=nn.Linear(64, 64))
    report = export_onnx(model, torch.randn(3, 64), path, dynamo=dynamo)
    assert report.half_products == 2
    assert_matches(path, model, torch.randn(3, 64) * torch.tensor([[0.0], [1.0], [400.0]]))


def test_the_epsilon_of_normalize_is_not_lost(path, dynamo):
    model = Net(lambda m, x: F.normalize(m.layer(x)), layer=nn.Linear(64, 64, bias=False))
    export_onnx(model, torch.randn(2, 64), path, dynamo=dynamo)
    assert_matches(path, model, torch.randn(2, 64) * torch.tensor([[0.0], [1.0]]))


LOWEST = torch.finfo(torch.float32).min
MASKINGS = {
    "fill": lambda scores, mask: scores.masked_fill(mask == 0, LOWEST),
    "add": lambda scores, mask: scores + (1.0 - mask.float()) * LOWEST,
    "where": lambda scores, mask: torch.where(mask.bool(), scores, torch.full_like(scores, -1e9)),
}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("masking", MASKINGS)
def test_a_fully_masked_row_is_not_nan_though_the_example_masks_nothing(path, masking, precision):
    def attend(m, x, mask):
        return MASKINGS[masking](m.query(x) @ x.transpose(1, 2) / 4, mask[:, None]).softmax(-1) @ x

    model = Net(attend, query=nn.Linear(16, 16))
    report = quick_export(model, (torch.randn(2, 4, 16), torch.ones(2, 4).long()), path, precision=precision)
    assert report.half_products == 3
    mask = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0]])
    assert_matches(path, model, torch.randn(2, 4, 16), mask, tolerance=2e-2, runners=[run_reference])


def test_an_additive_mask_given_as_an_input_stays_fp32(path):
    model = Net(lambda m, x, bias: (m.layer(x) + bias).softmax(-1) @ m.layer.weight, layer=nn.Linear(8, 8))
    quick_export(model, (torch.randn(2, 8), torch.zeros(2, 8)), path)
    assert_matches(path, model, torch.randn(2, 8), torch.tensor([[0.0], [LOWEST]]).expand(2, 8).contiguous())


def test_rotary_angles_are_right_far_beyond_the_example(path, dynamo):
    def rotate(m, x, positions):
        return m.layer(x) * (positions.float()[:, None] @ m.frequencies[None]).cos()

    model = Net(rotate, layer=nn.Linear(16, 16))
    model.register_buffer("frequencies", torch.exp(-torch.arange(16) * math.log(1e4) / 16))
    export_onnx(model, (torch.randn(4, 16), torch.arange(4)), path, dynamo=dynamo)
    assert_matches(path, model, torch.randn(4, 16), torch.arange(4093, 4097))


def test_the_log_of_a_softmax_does_not_underflow(path):
    model = Net(lambda m, x: m.layer(x).softmax(-1).log(), layer=nn.Linear(16, 16))
    quick_export(model, torch.randn(4, 16), path, optimize=False)
    assert_matches(path, model, 15 * torch.randn(4, 16))


def test_cancellation_is_found_by_search_and_costs_only_its_own_layer(path, dynamo):
    shifted = nn.Linear(64, 64)
    nn.init.constant_(shifted.bias, 1000)
    model = Net(
        lambda m, x: m.after(m.shifted(m.before(x)) - 1000), before=mlp(), shifted=shifted, after=mlp()
    )
    report = export_onnx(model, torch.randn(4, 64), path, dynamo=dynamo)
    assert "accuracy" in report.kept_fp32["shifted"] and not report.fp32_weights
    assert compute_types(path, "Gemm") == [FP16, FP16, FP32, FP16, FP16]
    assert_matches(path, model, torch.randn(4, 64))


def test_a_weight_whose_rounding_is_magnified_stays_fp32(path):
    model = Net(lambda m, x: m.body(x - m.centre), centre=nn.Parameter(1000 + torch.rand(64)), body=mlp())
    report = quick_export(model, 1000 + torch.rand(4, 64), path)
    assert list(report.fp32_weights) == ["centre"] and report.half_products == 2
    assert_matches(path, model, 1000 + torch.rand(4, 64))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_resize_keeps_fp32_scales(path, dynamo, mode):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Upsample(scale_factor=2.0, mode=mode), nn.Conv2d(4, 4, 1))
    export_onnx(model, torch.randn(1, 3, 4, 4), path, dynamo=dynamo)
    assert compute_types(path, "Resize") == [FP16]
    assert_matches(path, model, torch.randn(1, 3, 4, 4))


def test_a_scalar_parameter_and_an_fp32_operand_meet_16_bit_tensors(path, dynamo):
    def mix(m, x):
        return torch.cat([m.layer(x) * m.gain, x]) + m.layer(x).clamp(max=0.5).sum() * m.gain.exp() / 100

    model = Net(mix, layer=nn.Linear(8, 8), gain=nn.Parameter(torch.tensor(1.7)))
    export_onnx(model, torch.randn(2, 8), path, dynamo=dynamo)
    assert_matches(path, model, torch.randn(2, 8))


@pytest.mark.download
def test_flan_t5_small(path, real_worker):
    name = "google/flan-t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.T5EncoderModel.from_pretrained(name, attn_implementation="eager")
    example = tokenizer(["A short example.", "And a somewhat longer one."], padding=True, return_tensors="pt")
    unseen = tokenizer(
        ["Translate to German: the train leaves at nine, so do not be late.", "No", "Why not?"],
        padding=True,
        return_tensors="pt",
    )
    shapes = {key: {0: "batch", 1: "length"} for key in example}
    report = export_onnx(model, (), path, kwargs=example, dynamic_shapes=shapes)
    assert report.verified and report.size_ratio <= 0.55 and report.half_product_share >= 0.75
    assert any(module.endswith("DenseReluDense.wo") for module in report.kept_fp32)
    (actual,) = run_reference(path, unseen["input_ids"], unseen["attention_mask"])
    assert error(actual, model(**unseen).last_hidden_state) <= 2e-2
    assert_well_formed(path)


def test_a_noise_schedule_is_exact_at_steps_that_no_sample_takes(path, dynamo):
    model = Net(lambda m, x, t: m.layer(x) / (1 - m.alphas[t]).sqrt(), layer=nn.Linear(64, 64))
    model.register_buffer("alphas", torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000), 0))
    report = export_onnx(model, (torch.randn(1, 64), torch.tensor([500])), path, dynamo=dynamo)
    assert list(report.fp32_weights) == ["alphas"]
    last_step = torch.randn(1, 64), torch.tensor([0])
    assert error(run_onnxruntime(path, *last_step)[0], model(*last_step)) < 2e-3


def test_a_sample_that_masks_a_whole_row_keeps_the_mask_in_fp32(path):
    def attend(m, x, mask):
        return (30 * m.query(x) + (1.0 - mask.float()) * torch.finfo().min).softmax(-1)

    model, mask = Net(attend, query=nn.Linear(8, 8)), torch.tensor([[1], [0]]).expand(2, 8).contiguous()
    assert quick_export(model, (torch.randn(2, 8), mask), path).verified
    assert_matches(path, model, torch.randn(2, 8), mask.flip(0), tolerance=2e-2)
