"""`export_onnx` with precision="int8", judged against the PyTorch model."""

import onnx
import pytest
import torch
from L0.run_onnx.int8_models import l2
from L0.run_onnx.models import run
from torch import nn

from apex import amp


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(2000, 128), nn.LayerNorm(128)
        self.body = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))
        self.head = nn.Linear(128, 2000, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids)
        return self.head(self.norm(x + self.body(x)))


def ids(*shape):
    return torch.randint(2000, shape)


def test_a_tied_model_exports_at_a_quarter_of_its_size_with_its_dynamic_axes(path, dynamo):
    model, axes = LanguageModel(), {0: "batch", 1: "length"}
    dynamic = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": {"ids": axes}}
    samples = [(ids(2, length),) for length in range(8, 13)]
    options = {"precision": "int8", "input_names": ["ids"], "dynamo": dynamo, **dynamic}
    report = amp.export_onnx(model, (ids(2, 7),), path, samples=samples, **options)
    assert report.verified and report.int8_products == 3
    assert report.size_bytes < 0.29 * 4 * sum(parameter.numel() for parameter in model.parameters())
    other = ids(5, 21)
    assert l2(run(path, {"ids": other.numpy()})[0], model(other).detach().numpy()) < 0.03
    assert [axis.dim_param for axis in onnx.load(path).graph.input[0].type.tensor_type.shape.dim] == [
        *axes.values()
    ]


def test_a_model_that_amp_has_cast_exports_with_a_module_kept(path):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3)).eval()
    example, *samples, other = ((torch.randn(2, 3, 20, 20),) for _ in range(7))
    expected = model(*other).detach().numpy()
    model = amp.initialize(model, opt_level="O5", verbosity=0)
    options = {"precision": "int8", "keep_fp32": [model[3]], "input_names": ["x"], "dynamo": False}
    report = amp.export_onnx(model, example, path, samples=samples, **options)
    assert report.int8_products == 1 and report.kept_fp32["3"] == "keep_fp32"
    assert l2(run(path, {"x": other[0].numpy()})[0], expected) < 0.05


def test_the_example_alone_is_not_enough(path):
    with pytest.raises(ValueError, match="int8 needs real samples"):
        amp.export_onnx(LanguageModel(), (ids(2, 7),), path, precision="int8")
    assert not path.exists()


@pytest.mark.download
def test_minilm_keeps_its_embeddings(path):
    import pydoc_data.topics

    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModel.from_pretrained(name),
    )
    sentences = [text for text in pydoc_data.topics.topics["types"].split(". ") if 80 < len(text) < 200]
    example, *calls = ((tokenizer(text, return_tensors="pt").input_ids,) for text in sentences[:14])
    options = {"input_names": ["ids"], "dynamic_axes": {"ids": {1: "length"}}, "dynamo": False}
    report = amp.export_onnx(model, example, path, samples=calls[:8], precision="int8", **options)
    assert report.verified and report.size_ratio < 0.28 and report.int8_products >= 36
    for (other,) in calls[8:]:
        assert l2(run(path, {"ids": other.numpy()})[0], model(other)[0].detach().numpy()) < 0.04
