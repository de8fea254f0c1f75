"""What falls back to fp32 because the outputs show an error, and what is given back."""

import numpy as np
import torch
from L0.run_onnx.models import (
    RESULT,
    run_rounded,
)

from apex import amp


def test_a_few_weights_that_cannot_be_rounded_stay_in_fp32():
    class Head(torch.nn.Linear):
        def forward(self, x):
            return torch.cat([x[:, :1] * 0 + 4000, super().forward(x + 300).sigmoid()], 1)

    model, (example, x) = Head(32, 1), torch.randn(2, 256, 32)
    model.weight.data.normal_(0, 2).sub_(model.weight.data.mean())
    assert amp.export_onnx(model, (example,), RESULT, dynamo=False, input_names=["x"]).verified
    assert np.abs(run_rounded(RESULT, {"x": x.numpy()})[0] - model(x).detach().numpy()).max() < 2e-2
