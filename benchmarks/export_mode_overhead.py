"""What `export_mode()` adds to the ONNX export of a model in which it captures nothing."""

import functools
import logging
import tempfile
import warnings
from pathlib import Path

import torch
import torchvision
from timing import median_seconds
from torch import nn

from apex import amp


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.backends.mha.set_fastpath_enabled(False)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, batch_first=True), 4)
    models = {
        "resnet18": (torchvision.models.resnet18(), torch.randn(1, 3, 64, 64)),
        "4-layer transformer": (nn.Sequential(encoder), torch.randn(2, 16, 256)),
    }
    print("| Model | Exporter | Plain, s | Added by export_mode |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, (model, x) in models.items():
            for dynamo in (True, False):
                export = functools.partial(
                    torch.onnx.export,
                    model.eval(),
                    (x,),
                    Path(folder, "m.onnx"),
                    dynamo=dynamo,
                    verbose=False,
                )
                contenders = {"plain": export, "inside": functools.partial(inside_export_mode, export)}
                times = median_seconds(contenders, rounds=7, warmup=1)
                added = times["inside"] / times["plain"] - 1
                print(f"| {name} | dynamo={dynamo} | {times['plain']:.2f} | {added:+.0%} |")


def inside_export_mode(export: functools.partial) -> None:
    with amp.export_mode(strict=True):
        export()


if __name__ == "__main__":
    main()
