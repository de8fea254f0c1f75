"""fairseq's Trainer, unedited, on a tiny language model."""

import dataclasses
import functools
from unittest import mock

import pytest
import torch
from clients.without_apex import without_apex

pytestmark = pytest.mark.cuda

COMMAND = """
--task dummy_lm --dict-size 28 --tokens-per-sample 8 --batch-size 4 --distributed-world-size 1
--arch transformer_lm --decoder-layers 1 --decoder-embed-dim 16 --decoder-input-dim 16 --decoder-output-dim 16
--decoder-ffn-embed-dim 32 --decoder-attention-heads 2 --activation-fn gelu --dropout 0
--optimizer adam --adam-eps 1e-12 --lr 0.01 --weight-decay 0.1 --clip-norm 0.1 --fp16-init-scale 8
"""
PRECISIONS = ["", "--fp16", "--memory-efficient-fp16"]


def import_fairseq():
    """Its settings have dataclasses as defaults, which Python 3.11 and later take only if they hash."""
    with mock.patch("dataclasses.dataclass", functools.partial(dataclasses.dataclass, unsafe_hash=True)):
        import fairseq.options
        import fairseq.trainer
    return fairseq


def new_trainer(precision, seed=0):
    fairseq = import_fairseq()
    arguments = f"{COMMAND} {precision}".split()
    options = fairseq.options.parse_args_and_arch(fairseq.options.get_training_parser(), arguments)
    config = fairseq.dataclass.utils.convert_namespace_to_omegaconf(options)
    task = fairseq.tasks.setup_task(config.task)
    torch.manual_seed(seed)
    return fairseq.trainer.Trainer(
        config, task, task.build_model(config.model), task.build_criterion(config.criterion)
    )


def losses(trainer, steps):
    tokens = torch.randint(4, 32, (4, 9), generator=torch.Generator().manual_seed(0))
    batch = {"net_input": {"src_tokens": tokens[:, :-1]}, "target": tokens[:, 1:].clone(), "ntokens": 32}
    logging = import_fairseq().logging
    found = []
    for _ in range(steps):
        with logging.metrics.aggregate(new_root=True):
            found.append(trainer.train_step([batch])["loss"])
    return found


def train_each():
    return {precision: losses(new_trainer(precision), 6) for precision in PRECISIONS}


@pytest.fixture(scope="module")
def expected():
    return without_apex(train_each)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_it_trains_and_resumes_as_it_does_without_apex(precision, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # its checkpoints hold a Namespace
    first, second = new_trainer(precision), new_trainer(precision, seed=1)
    found = losses(first, 3)
    first.consolidate_optimizer()
    first.save_checkpoint(str(tmp_path / "last.pt"), {"train_iterator": {"epoch": 1}})
    second.load_checkpoint(str(tmp_path / "last.pt"))
    found += losses(second, 3)
    assert found == pytest.approx(expected[precision], abs=5e-3 if precision else 1e-3)  # it logs 3 decimals
    assert found[-1] < 0.8 * found[0]


def test_the_optimizer_norm_and_loss_that_it_picks():
    from apex.normalization import FusedLayerNorm
    from apex.optimizers import FusedAdam

    trainer = new_trainer("")
    assert isinstance(trainer.optimizer.optimizer, FusedAdam)
    assert isinstance(trainer.model.decoder.layers[0].final_layer_norm, FusedLayerNorm)
    assert "xentropy" not in import_fairseq().modules.cross_entropy.__globals__
