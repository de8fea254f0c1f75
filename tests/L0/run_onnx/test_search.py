"""What falls back to fp32 because the outputs show an error, and what is given back."""

import numpy as np
import torch
from L0.run_onnx.models import (
    RESULT,
    assert_right,
    cancelling,
    refused,
    rows,
    run_rounded,
    shrink,
    stored_types,
    types_of,
    weight,
    write,
)

from apex import amp
from apex.onnx import VerificationError


def test_a_few_weights_that_cannot_be_rounded_stay_in_fp32():
    class Head(torch.nn.Linear):
        def forward(self, x):
            return torch.cat([x[:, :1] * 0 + 4000, super().forward(x + 300).sigmoid()], 1)

    model, (example, x) = Head(32, 1), torch.randn(2, 256, 32)
    model.weight.data.normal_(0, 2).sub_(model.weight.data.mean())
    assert amp.export_onnx(model, (example,), RESULT, dynamo=False, input_names=["x"]).verified
    assert np.abs(run_rounded(RESULT, {"x": x.numpy()})[0] - model(x).detach().numpy()).max() < 2e-2


def write_chain(sensitive_columns):
    """Rounding `fragile` loses the small differences that its columns hold beside their offset."""
    write(
        """g (float[n, 64] x) => (float[n, 64] y) {
            h = MatMul(x, a)  p = MatMul(h, fragile)  mean = ReduceMean <axes = [1]> (p)  c = Sub(p, mean)
            y = MatMul(c, b)
        }""",
        a=weight(),
        fragile=30 + weight(64, sensitive_columns),
        b=weight(sensitive_columns, 64),
    )


def test_weights_are_stored_in_fp32_before_the_file_is_refused():
    write_chain(24)
    report = shrink(rows(16))
    assert report.verified and list(report.fp32_weights) == ["fragile"] and 0.55 < report.size_ratio <= 0.65
    assert stored_types() == {"a": "float16", "fragile": "float", "b": "float16"}
    assert_right()


def test_a_file_that_would_stay_too_large_is_refused():
    write_chain(256)
    refused("nor do a few weights in fp32", VerificationError, samples=[rows(16)])


def test_regions_are_given_back_around_the_one_that_needs_fp32():
    layers = [f"h{n + 1} = MatMul(h{n}, w{n})" for n in range(12)]
    layers[5] = "shifted = Add(h5, offset)  h6 = MatMul(shifted, blind)"
    weights = {f"w{n}": weight(scale=0.1 if n == 6 else 1) for n in range(12) if n != 5}
    write(
        f"g (float[n, 64] x) => (float[n, 64] h12) {{ h0 = Neg(x) {' '.join(layers)} }}",
        offset=np.float32(600),
        blind=cancelling(64),
        **weights,
    )
    report = shrink()
    assert report.verified and report.half_products >= 10 and types_of("MatMul")[5] == "float"
    assert_right()
