"""What has no 16-bit form in ONNX or onnxruntime. tests/sweeps/export.py tries all ops."""

import pytest
import torch
import torch.nn.functional as F
from L0.amp_export import architectures
from L0.amp_export.architectures import Applied
from L0.amp_export.graphs import OnnxFile, assert_matches
from L0.amp_helpers import HALF, batch, set_up
from torch import nn

from apex import amp

both_exporters = pytest.mark.parametrize("dynamo", [False, True])
SHAPE = (4, 4, 4)


@torch.no_grad()
def exported(call, level, dynamo, **options):
    """`call` gets a linear layer and its 16-bit result."""
    model = Applied(nn.Linear(4, 4), lambda layer, x: call(layer, layer(x))).eval()
    expected = model(batch(1, shape=SHAPE))
    set_up(level, model)
    with amp.export_mode():
        file = OnnxFile.of(model, batch(0, shape=SHAPE), dynamo=dynamo, **options)
    assert_matches(file(batch(1, shape=SHAPE)), expected, HALF[level])
    assert set(file.product_dtypes.values()) == {HALF[level]}
    return file


@pytest.mark.parametrize(
    ("architecture", "level", "dynamo"),
    [
        (architectures.bert, "O2", False),
        (architectures.llama, "O2", True),
        (architectures.t5, "O5", False),
        pytest.param(architectures.detector, "O1", False, marks=pytest.mark.torchvision),
        pytest.param(architectures.detector, "O2", False, marks=pytest.mark.torchvision),
    ],
)
def test_architecture(architecture, level, dynamo):
    architectures.assert_exports(architecture, level, dynamo)


@both_exporters
def test_ops_without_a_16_bit_form(dynamo):
    def call(layer, y):
        index = torch.zeros(SHAPE, dtype=torch.int64)
        sums = torch.zeros_like(y)
        sums.scatter_add_(0, index, y)
        F.celu(y, inplace=True)
        return layer(sums + y + torch.arange(y.shape[-1], dtype=y.dtype))

    axes = {"input_names": ["x"], "dynamic_axes": {"x": {2: "width"}}}
    exported(call, "O2", dynamo, **({} if dynamo else axes))


def test_other_ops_get_no_casts():
    file = exported(lambda layer, y: F.gelu(y * 2).softmax(-1).sin().cumsum(0) + y, "O2", dynamo=False)
    assert sum(node.op_type == "Cast" for node in file.proto.graph.node) == 2


def test_a_result_goes_into_out():
    exported(lambda layer, y: torch.sin(y, out=torch.zeros_like(y)), "O5", dynamo=True)


@pytest.mark.parametrize("level", ["O1", "O5"])
@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.ones(4, 4).tril(-1) > 0},  # the first row attends to nothing
        {"attn_mask": torch.eye(4)},
    ],
    ids=["causal", "boolean", "float32"],
)
def test_attention_stays_in_16_bits(options, level):
    exported(lambda layer, y: layer(F.scaled_dot_product_attention(y, y, y, **options)), level, dynamo=False)


def test_bfloat16_with_a_traced_size():
    exported(lambda layer, y: y / y.size(0) * (y.new_ones(4) > 0), "O5", dynamo=False)


@both_exporters
def test_onnxruntime_survives_a_transposed_factor(dynamo):
    def products(layer, y):
        turned = y.transpose(0, 1).contiguous(), y.permute(1, 2, 0)
        return sum(layer(t) + layer.weight @ t + t @ layer.bias for t in turned)

    exported(products, "O2", dynamo)


def test_onnxruntime_survives_an_encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, _ = set_up("O2", nn.Sequential(nn.Linear(8, 8), nn.TransformerEncoder(layer, 2)).eval())
    axes = {"input_names": ["x"], "dynamic_axes": {"x": [0, 1]}}
    with amp.export_mode():
        file = OnnxFile.of(model, batch(0, shape=(2, 3, 8)), dynamo=False, **axes)
    assert_matches(file(new := batch(1, shape=(2, 3, 8))), model(new), torch.float16)


@both_exporters
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_part_of_a_16_bit_model(dtype, dynamo):
    stem = nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.Conv1d(4, 4, 1)).eval()
    expected = stem(new := batch(1, shape=SHAPE))
    set_up("O2", nn.Sequential(stem, nn.ReLU()))
    with amp.export_mode():
        file = OnnxFile.of(stem, batch(0, shape=SHAPE).to(dtype), dynamo=dynamo)
    assert set(file.product_dtypes.values()) == {torch.float16}
    assert_matches(file(new.to(dtype)), expected, torch.float16)


def test_cond_keeps_its_operands():
    def call(layer, y):
        return torch.cond(
            y.sum() > 0, lambda y, z: layer(y) + z, lambda y, z: layer(y) - z, (y, y.float() * 2)
        )

    exported(call, "O2", dynamo=True)


def test_an_opset_without_bfloat16_is_refused():
    with pytest.raises(ValueError, match="opset_version of 13"):
        exported(lambda layer, y: y, "O4", dynamo=False, opset_version=12)
