"""The scripts in examples/ that export a transformers model, run on tiny models."""

import runpy
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers
import torch
import transformers
from L0.amp_onnx.checks import error

EXAMPLES = Path(__file__).parents[3] / "examples"


def saved_tokenizer(texts, folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.train_from_iterator(texts, tokenizers.trainers.WordLevelTrainer(special_tokens=["[PAD]", "[UNK]"]))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]"
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def run_main(recipe, monkeypatch, path, *arguments):
    monkeypatch.setattr(sys, "argv", ["", "--model", str(path.parent), "--output", str(path), *arguments])
    recipe["main"]()


def test_fine_tune_and_serve(path, monkeypatch, capsys):
    recipe = runpy.run_path(str(EXAMPLES / "fine_tune_and_serve.py"))
    tokenizer = saved_tokenizer(recipe["TEXTS"], path.parent)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(
        path.parent
    )
    run_main(recipe, monkeypatch, path, "--learning-rate", "3e-3", "--epochs", "30")
    assert "unverified" not in capsys.readouterr().out
    answers = recipe["serve"](path, tokenizer)(recipe["TEXTS"])
    assert answers == ["billing"] * 8 + ["technical"] * 8


def test_decoder_with_cache(path, monkeypatch, capsys):
    monkeypatch.setattr("apex.onnx.streams._MOST_STEPS", 128)
    recipe = runpy.run_path(str(EXAMPLES / "decoder_with_cache.py"))
    tokenizer = saved_tokenizer(recipe["PROMPTS"], path.parent)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    (model := transformers.LlamaForCausalLM(config).eval()).save_pretrained(path.parent)
    run_main(recipe, monkeypatch, path)
    printed = capsys.readouterr().out
    assert "stream of" in printed and "unverified" not in printed

    tokens, logits = torch.randint(len(tokenizer), (40,)), []

    def choose(row):
        logits.append(row)
        return int(tokens[2 + len(logits)])

    steps = recipe["steps"](onnxruntime.InferenceSession(path), tokens[:3].tolist(), choose)
    assert [next(steps) for _ in tokens[3:]] == tokens[3:].tolist()
    assert error(np.array(logits), model(tokens[None]).logits[0, 2:-1]) < 1e-2
