"""OpenNMT-py's own training command, unedited, with `optim: fusedadam`."""

import random
import sys
import types
from unittest import mock

import pytest
import torch

pytestmark = pytest.mark.cuda

# Relative positions avoid fused attention, whose plain path refuses its masks. Glorot's weights keep the
# gradients well above eps, which the two Adams place differently.
COMMAND = """
-src_vocab words -share_vocab -world_size 1 -gpu_ranks 0 -batch_size 32 -bucket_size 32 -num_workers 0 -seed 1
-encoder_type transformer -decoder_type transformer -layers 1 -heads 2 -hidden_size 16 -word_vec_size 16
-transformer_ff 32 -pos_ffn_activation_fn gelu -layer_norm rms -dropout 0 -attention_dropout 0
-max_relative_positions 4 -param_init 0 -param_init_glorot -learning_rate 0.003 -max_grad_norm 0 -loss_scale 8
"""
DATA = ["-data", "{corpus: {path_src: text, path_tgt: text}}"]


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("APEX_DEPRECATED_FUSED_ADAM", "1")
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # its checkpoints hold a Namespace
    for name in ("spacy", "fasttext", "ahocorasick"):  # only for text filters that are not used
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    draw, words = random.Random(0), "abcdefgh"
    (tmp_path / "text").write_text("".join(" ".join(draw.choices(words, k=5)) + "\n" for _ in range(32)))
    (tmp_path / "words").write_text("".join(f"{word}\t1\n" for word in words))


def train(options, steps=6):
    from onmt.bin.train import main

    arguments = COMMAND.split() + f"{options} -train_steps {steps} -save_model model".split()
    with mock.patch("sys.argv", ["onmt_train", *DATA, *arguments]):
        main()
    weights = torch.load(f"model_step_{steps}.pt")["model"]
    return torch.cat([tensor.double().flatten() for tensor in weights.values()])


@pytest.mark.parametrize("precision", ["fp32", "fp16", "fp16 -apex_opt_level O1", "fp16 -apex_opt_level O2"])
def test_fusedadam_learns_and_resumes_as_torchs_adam_does(precision):
    start, expected = train("-optim sgd -learning_rate 0", steps=1), train("-optim adam")
    options = f"-optim fusedadam -model_dtype {precision}"
    train(options, steps=3)
    actual = train(f"{options} -train_from model_step_3.pt")
    tolerance = 1e-3 if precision == "fp32" else 2e-2
    assert (actual - expected).norm() < tolerance * (expected - start).norm()
