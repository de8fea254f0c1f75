"""Real inputs for the converter's benchmarks. The samples come first, and then the inputs to judge on."""

import pydoc_data.topics
import re

import numpy as np
import skimage
import transformers
from sklearn.datasets import load_sample_image

Arrays = dict[str, np.ndarray]

SAMPLE_PHOTOGRAPHS = ("china.jpg", "chelsea", "rocket", "camera", "immunohistochemistry", "grass")
OTHER_PHOTOGRAPHS = (
    *("flower.jpg", "astronaut", "coffee", "stereo_motorcycle", "coins"),
    *("hubble_deep_field", "retina", "brick", "clock", "gravel"),
)


def sentences(*shape: int) -> list:
    """Different sentences from Python's language reference, in nested lists."""
    prose = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z]+ [\w ,’()-]{25,160}\.(?= )", prose)))
    return np.random.default_rng(0).choice(found, shape, replace=False).tolist()


def token_batches(model: str, count: int) -> list[Arrays]:
    """Pairs of sentences, padded to one length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return [dict(tokenizer(pair, padding=True, return_tensors="np")) for pair in sentences(count, 2)]


def crops(names: tuple[str, ...], count: int) -> list[Arrays]:
    """Each photograph in turn: first as much of it as fits a square, and then less and less of it."""

    def crop(name: str, part: float) -> Arrays:
        photo = load_sample_image(name) if "." in name else getattr(skimage.data, name)()
        photo = photo[0] if isinstance(photo, tuple) else photo
        photo = skimage.color.gray2rgb(photo) if photo.ndim == 2 else photo
        side = int(min(photo.shape[:2]) * part)
        top, left = ((size - side) // 2 for size in photo.shape[:2])
        pixels = skimage.transform.resize(photo[top : top + side, left : left + side], (224, 224))
        pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        return {"pixel_values": pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C")}

    return [crop(names[number % len(names)], 0.6 ** (number // len(names))) for number in range(count)]


def photographs(samples: int, others: int) -> list[Arrays]:
    """No photograph is both in a sample and in another input."""
    return crops(SAMPLE_PHOTOGRAPHS, samples) + crops(OTHER_PHOTOGRAPHS, others)
