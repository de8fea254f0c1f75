"""Export a language model with its key-value cache, and generate text from the file in onnxruntime.

python examples/decoder_with_cache.py
python examples/decoder_with_cache.py --precision int8
"""

import argparse
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers

from apex import amp

PROMPTS = [
    "The old bridge was closed for repairs, so",
    "To make a good loaf of bread, you need",
    "In 1969, the first people landed on the moon and",
    "She opened the letter and read:",
    "Prices rose by four percent in March, the",
    "def main():",
]


class CachedDecoder(torch.nn.Module):
    """ONNX has no cache object, so the keys and the values of each layer go in and come out as tensors."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.keywords = model, list(inspect.signature(model.forward).parameters)
        self.cache_names = [
            f"{n}.{kind}" for n in range(model.config.num_hidden_layers) for kind in ("key", "value")
        ]
        self.input_names = [
            "input_ids",
            "attention_mask",
            "position_ids",
            *(f"past.{n}" for n in self.cache_names),
        ]
        self.output_names = ["logits", *(f"present.{name}" for name in self.cache_names)]

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        past: list[torch.Tensor],
    ) -> list[torch.Tensor]:
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        return self._run(input_ids, cache, attention_mask=attention_mask, position_ids=position_ids)

    def _run(self, input_ids: torch.Tensor, cache: Any, **more: torch.Tensor) -> list[torch.Tensor]:
        """The logits, and the cache that the call has extended. Its keyword depends on the release."""
        keyword = "cache" if "cache" in self.keywords else "past_key_values"
        logits = self.model(input_ids, use_cache=True, **{keyword: cache}, **more).logits
        return [logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))]

    def sample(self, tokens: torch.Tensor, new: int) -> tuple[Any, ...]:
        """The arguments for the last `new` tokens, with those before them in the cache."""
        with torch.no_grad():
            _, *past = self._run(tokens[:, :-new], transformers.DynamicCache())
        positions = torch.arange(tokens.shape[1]).expand_as(tokens)[:, -new:]
        past = [x.contiguous() for x in past]
        return tokens[:, -new:].contiguous(), torch.ones_like(tokens), positions.contiguous(), past

    def export_options(self) -> dict[str, Any]:
        tokens, cache = {0: "batch", 1: "new"}, [{0: "batch", 2: "past"}] * len(self.cache_names)
        return {
            "input_names": self.input_names,
            "output_names": self.output_names,
            "dynamic_shapes": (tokens, {0: "batch", 1: "total"}, tokens, cache),
        }


def steps(
    session: onnxruntime.InferenceSession, prompt: list[int], choose: Callable[[np.ndarray], int]
) -> Iterator[int]:
    """The tokens that follow the prompt, without end. `choose` takes the logits of each."""
    past = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in session.get_inputs()[3:]}
    tokens, total = prompt, len(prompt)
    while True:
        feeds = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(total - len(tokens), total)[None],
        }
        logits, *present = session.run(None, feeds | past)
        past, tokens, total = dict(zip(past, present, strict=True)), [choose(logits[0, -1])], total + 1
        yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a name on the model hub, or a folder"
    )
    parser.add_argument("--precision", choices=("fp16", "int8"), default="fp16")
    parser.add_argument("--output", default="decoder.onnx")
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, attn_implementation="eager"
    )
    decoder = CachedDecoder(model).eval()

    # torch takes an axis of size 0 or 1 for a fixed one, so the example has two of everything.
    texts = [tokenizer(prompt, return_tensors="pt").input_ids for prompt in PROMPTS]
    example = decoder.sample(texts[0].repeat(2, 1), 3)
    samples = [decoder.sample(tokens, 1 + number % 2) for number, tokens in enumerate(texts[1:])]
    print(
        amp.export_onnx(
            decoder,
            example,
            args.output,
            samples=samples,
            precision=args.precision,
            **decoder.export_options(),
        )
    )

    session, prompt = onnxruntime.InferenceSession(args.output), tokenizer("The weather today is").input_ids
    following = steps(session, prompt, lambda logits: int(logits.argmax()))
    print(tokenizer.decode(prompt + [next(following) for _ in range(12)]))


if __name__ == "__main__":
    main()
