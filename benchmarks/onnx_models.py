"""Ten models, each with an example and an unseen input of another size, and what the benchmarks share."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
import transformers
from sklearn.datasets import load_sample_images

# Exported and fetched models stay here from one run to the next.
CACHE = Path(__file__).parents[1] / "build" / "onnx-benchmarks"
EXAMPLE_TEXT = [
    "The committee met on Tuesday and agreed to repair the old bridge before winter.",
    "A dull film, saved only by its music.",
]
UNSEEN_TEXT = [
    "Translate to German: the train to the coast leaves at nine, so please do not be late for it again.",
    "What a joy this book was!",
    "Prices rose by 4.2 percent in March, the fastest pace in two years.",
]
BATCH, LENGTH = {0: "batch"}, {0: "batch", 1: "length"}


class Subject(NamedTuple):
    model: torch.nn.Module
    example: tuple[torch.Tensor, ...]
    unseen: tuple[torch.Tensor, ...]
    axes: dict[int, str]  # the dynamic axes of every input


class FirstOutput(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module, *keywords: str, **fixed: Any) -> None:
        super().__init__()
        self.inner, self.keywords, self.fixed = inner, keywords, fixed

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.inner(**dict(zip(self.keywords, inputs, strict=True)), **self.fixed)[0]


def text(kind: Any, name: str, **fixed: Any) -> Subject:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    keys = ("input_ids", "attention_mask")
    batches = [tokenizer(lines, padding=True, return_tensors="pt") for lines in (EXAMPLE_TEXT, UNSEEN_TEXT)]
    example, unseen = (tuple(batch[key] for key in keys) for batch in batches)
    model = kind.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
    return Subject(FirstOutput(model, *keys, **fixed), example, unseen, LENGTH)


def vision(kind: Any, name: str) -> Subject:
    def crops(photo: np.ndarray, count: int) -> tuple[torch.Tensor]:
        pixels = (torch.tensor(photo).permute(2, 0, 1) / 255 - 0.45) / 0.225
        return (torch.stack([pixels[:, 100:324, 120 * i + 80 : 120 * i + 304] for i in range(count)]),)

    temple, flower = load_sample_images().images
    return Subject(
        FirstOutput(kind.from_pretrained(name), "pixel_values"), crops(temple, 2), crops(flower, 3), BATCH
    )


def whisper(name: str) -> Subject:
    def chirp(pitch: float) -> tuple[torch.Tensor]:
        seconds = np.arange(5 * 16_000) / 16_000
        sound = np.sin(2 * np.pi * pitch * seconds**1.3) * np.sin(7 * seconds) ** 2
        sound += 0.02 * np.random.default_rng(int(pitch)).standard_normal(sound.shape)
        return (extractor(sound, sampling_rate=16_000, return_tensors="pt").input_features,)

    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    encoder = transformers.WhisperModel.from_pretrained(name).encoder
    return Subject(FirstOutput(encoder, "input_features"), chirp(180), chirp(310), {})


def sequences(model: torch.nn.Module, axes: dict[int, str]) -> Subject:
    return Subject(model, (torch.randn(2, 24, 256),), (torch.randn(3, 37 if 1 in axes else 24, 256),), axes)


def lstm() -> Subject:
    return sequences(FirstOutput(torch.nn.LSTM(256, 320, num_layers=2, batch_first=True), "input"), BATCH)


def transformer() -> Subject:
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    for parameter in model.parameters():  # its layers start as copies, which exporters would merge
        parameter.data += 0.01 * torch.randn_like(parameter)
    return sequences(model, LENGTH)


MODELS: dict[str, Callable[[], Subject]] = {
    "resnet-50": lambda: vision(transformers.AutoModelForImageClassification, "microsoft/resnet-50"),
    "distilbert-sst2": lambda: text(
        transformers.AutoModelForSequenceClassification,
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ),
    "distilgpt2": lambda: text(transformers.AutoModelForCausalLM, "distilbert/distilgpt2", use_cache=False),
    "dinov2-small": lambda: vision(transformers.AutoModel, "facebook/dinov2-small"),
    "t5-small": lambda: text(transformers.T5EncoderModel, "google-t5/t5-small"),
    "flan-t5-small": lambda: text(transformers.T5EncoderModel, "google/flan-t5-small"),
    "flan-t5-base": lambda: text(transformers.T5EncoderModel, "google/flan-t5-base"),
    "whisper-tiny": lambda: whisper("openai/whisper-tiny"),
    "lstm": lstm,
    "transformer": transformer,
}


def load(name: str) -> Subject:
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    subject = MODELS[name]()
    subject.model.eval()
    return subject


def half_product_share(path: Path) -> float:
    graph = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    products = [
        node for node in graph.node if node.op_type in ("Attention", "Conv", "Gemm", "LSTM", "MatMul")
    ]
    return np.mean([types.get(node.output[0]) == onnx.TensorProto.FLOAT16 for node in products])


def resident_bytes(pid: int) -> int:
    """Of a process and its children (Linux)."""
    total = 0
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = status.read_text().rpartition(")")[2].split()
            if pid in (int(status.parent.name), int(fields[1])):
                total += int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
    return total


@contextlib.contextmanager
def watching_memory(pid: int) -> Iterator[list[int]]:
    readings, done = [resident_bytes(pid)], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            readings.append(resident_bytes(pid))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()


def print_table(*rows: list[str]) -> None:
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print(f"| {' | '.join(row)} |")
    print()
