"""Train a small CNN on scikit-learn's digits in mixed precision, export it, and run it in onnxruntime."""

import argparse
import logging
import tempfile
import warnings
from pathlib import Path

import onnxruntime
import torch
from sklearn.datasets import load_digits
from torch import nn

from apex import amp

Data = tuple[torch.Tensor, torch.Tensor]


def digits(device: str) -> tuple[Data, Data]:
    """1,200 images to train on, and 597 to test."""
    bunch = load_digits()
    order = torch.randperm(len(bunch.target), generator=torch.Generator().manual_seed(0))
    images = (torch.tensor(bunch.images, dtype=torch.float32)[order, None] / 16).to(device)
    labels = torch.tensor(bunch.target)[order].to(device)
    return (images[:1200], labels[:1200]), (images[1200:], labels[1200:])


def train(opt_level: str, images: torch.Tensor, labels: torch.Tensor, epochs: int = 8) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)),
    ).to(images.device)
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer = amp.initialize(model, optimizer, opt_level=opt_level)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=epochs * len(labels) // 50)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).split(50):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            with amp.scale_loss(loss, optimizer) as scaled_loss:
                scaled_loss.backward()
            optimizer.step()
            scheduler.step()
    return model.eval()


def accuracy(logits: torch.Tensor, labels: torch.Tensor) -> float:
    return 100 * (logits.argmax(1).cpu() == labels.cpu()).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--opt-level", default="O1", choices=["O0", "O1", "O2"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=FutureWarning)

    training, (images, labels) = digits(options.device)
    model = train(options.opt_level, *training)
    print(f"PyTorch accuracy:     {accuracy(model(images), labels):.2f}%")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "digits.onnx")
        shapes = ({0: torch.export.Dim("batch")},)
        with amp.export_mode():
            torch.onnx.export(model, (images[:2],), path, dynamic_shapes=shapes, verbose=False)
        (logits,) = onnxruntime.InferenceSession(path).run(None, {"input": images.cpu().numpy()})
        print(f"onnxruntime accuracy: {accuracy(torch.from_numpy(logits), labels):.2f}%\n")

        print(amp.export_onnx(model, (images[:2],), path, samples=[(images[2:66],)], dynamic_shapes=shapes))


if __name__ == "__main__":
    main()
