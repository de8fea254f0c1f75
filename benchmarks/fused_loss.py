"""apex.contrib.xentropy against F.cross_entropy: 1024 x 32000 in bfloat16, smoothing 0.1, both passes."""

import functools

import torch
import torch.nn.functional as F
from bandwidth import Contest, layer_contest, parse_options, report

from apex.contrib.xentropy import SoftmaxCrossEntropyLoss

ROWS, CLASSES, SMOOTHING = 1024, 32000, 0.1


def contest(device: str, multiple: float) -> Contest:
    rows = int(ROWS * multiple)
    logits = torch.randn(rows, CLASSES, dtype=torch.bfloat16, device=device, requires_grad=True)
    labels, dlosses = torch.randint(CLASSES, (rows,), device=device), torch.rand(rows, device=device)

    def ours(logits: torch.Tensor) -> torch.Tensor:
        return SoftmaxCrossEntropyLoss.apply(logits, labels, SMOOTHING, -100)

    def peer(logits: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=SMOOTHING)

    # It reads the logits twice, and writes their gradient.
    return layer_contest((ours, [logits], dlosses), (peer, [logits], dlosses), 3 * logits.nbytes)


if __name__ == "__main__":
    options = parse_options(__doc__)
    report({"Cross-entropy, bfloat16": functools.partial(contest, options.device)}, options)
