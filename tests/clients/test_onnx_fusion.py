"""onnxruntime's transformer optimizer knows BERT as transformers 4 writes it."""

import pytest
import torch
import transformers
from L0.amp_onnx.checks import Net, assert_matches, run_onnxruntime
from onnxruntime.transformers.optimizer import optimize_model

from apex import amp


@pytest.mark.parametrize(("attention", "opset"), [("eager", 14), ("eager", 17), ("sdpa", 17)])
def test_it_fuses_as_much_as_in_the_fp32_file(tmp_path, attention, opset):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128, "num_hidden_layers": 2}
    bert = transformers.BertModel(
        transformers.BertConfig(vocab_size=99, attn_implementation=attention, **sizes)
    )
    model = Net(lambda m, *inputs: m.bert(*inputs)[0], bert=bert).eval()

    def batch(*lengths):
        mask = (torch.arange(lengths[0]) < torch.tensor(lengths)[:, None]).long()
        return torch.randint(99, mask.shape), mask, torch.zeros_like(mask)

    axes = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), {0: "batch", 1: "length"})
    options = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": opset, "dynamo": False}
    paths = tmp_path / "fp32.onnx", tmp_path / "fp16.onnx"
    torch.onnx.export(model, batch(8, 5), paths[0], **options)
    assert amp.export_onnx(model, batch(8, 5), paths[1], **options).half_product_share == 1
    # At a higher level, the CPU provider first puts Casts of its own all over any fp16 file.
    full, half = (optimize_model(str(path), "bert", 4, 64, opt_level=0) for path in paths)
    assert half.get_fused_operator_statistics() == full.get_fused_operator_statistics()
    assert half.get_fused_operator_statistics()["Attention"] == 2
    assert_matches(paths[1], model, *batch(5, 2, 1), runners=[run_onnxruntime])
