"""Fine-tune a transformers model in mixed precision, export it, and serve it in onnxruntime.

python examples/fine_tune_and_serve.py
python examples/fine_tune_and_serve.py --precision int8
"""

import argparse
from collections.abc import Callable
from typing import Any

import onnxruntime
import torch
import transformers

from apex import amp

# Put your own data here. A few dozen lines are enough only because the task is easy.
EXAMPLES = {
    "billing": [
        "I was charged twice this month.",
        "Please send me a copy of my last invoice.",
        "Why has the price of my plan gone up?",
        "I would like a refund.",
        "Can I pay by bank transfer instead of by card?",
        "There is a fee on my statement that I do not recognise.",
        "When is my next payment due?",
        "The discount was not applied to my bill.",
    ],
    "technical": [
        "The app crashes as soon as I open it.",
        "I cannot log in since the last update.",
        "Uploads stop at ninety percent.",
        "The page stays blank in my browser.",
        "I get an error when I save a file.",
        "Search is very slow today, and sometimes it finds nothing at all.",
        "My notifications have stopped working.",
        "The screen freezes when I play a video.",
    ],
}
QUESTIONS = ["You took too much money from my account.", "The program shows an error and closes."]
TEXTS = [text for texts in EXAMPLES.values() for text in texts]
LABELS = torch.tensor([label for label, texts in enumerate(EXAMPLES.values()) for _ in texts])


def encode(tokenizer: Any, texts: list[str]) -> dict[str, torch.Tensor]:
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    return {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}


def fine_tune(model: Any, tokenizer: Any, opt_level: str, learning_rate: float, epochs: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    model, optimizer = amp.initialize(model.train(), optimizer, opt_level=opt_level, verbosity=0)
    for _ in range(epochs):
        for batch in torch.randperm(len(TEXTS)).split(8):
            optimizer.zero_grad()
            loss = model(**encode(tokenizer, [TEXTS[n] for n in batch]), labels=LABELS[batch]).loss
            with amp.scale_loss(loss, optimizer) as scaled_loss:
                scaled_loss.backward()
            optimizer.step()


def export(model: Any, tokenizer: Any, path: str, precision: str) -> None:
    """The samples are real batches of several lengths, from every class."""
    example, *samples = (encode(tokenizer, TEXTS[first::8]) for first in range(8))
    report = amp.export_onnx(
        model,
        (example,),
        path,
        samples=[(sample,) for sample in samples],
        precision=precision,
        output_names=["logits"],
        dynamic_shapes={name: {0: "batch", 1: "length"} for name in example},
    )
    print(report)


def serve(path: str, tokenizer: Any) -> Callable[[list[str]], list[str]]:
    """A server needs only this part: onnxruntime and the tokenizer, without torch or apex."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def classify(texts: list[str]) -> list[str]:
        batch = tokenizer(texts, padding=True, return_tensors="np")
        (logits,) = session.run(None, {value.name: batch[value.name] for value in session.get_inputs()})
        return [list(EXAMPLES)[best] for best in logits.argmax(1)]

    return classify


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model",
        default="sentence-transformers/all-MiniLM-L6-v2",
        help="a name on the model hub, or a folder",
    )
    parser.add_argument("--opt-level", default="O4", help="O4 trains in bf16, and O1 in fp16")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--precision", choices=("fp16", "int8"), default="fp16")
    parser.add_argument("--output", default="classifier.onnx")
    args = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        args.model, num_labels=len(EXAMPLES), dtype=torch.float32
    )
    fine_tune(model, tokenizer, args.opt_level, args.learning_rate, args.epochs)
    export(model, tokenizer, args.output, args.precision)
    for question, answer in zip(QUESTIONS, serve(args.output, tokenizer)(QUESTIONS), strict=True):
        print(f"{answer}: {question}")


if __name__ == "__main__":
    main()
