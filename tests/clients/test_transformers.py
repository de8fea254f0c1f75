"""transformers' Trainer and T5, unedited."""

import importlib.util
import sys

import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file
from transformers import T5Config, T5ForConditionalGeneration, Trainer, TrainerCallback, TrainingArguments
from transformers.models.t5 import modeling_t5

from apex import amp
from apex.normalization import FusedRMSNorm
from apex.optimizers import FusedAdam

each_level = pytest.mark.parametrize("level", ["O1", "O2"])
STEPS = 12


def tiny_t5(kind=T5ForConditionalGeneration, seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    # A smooth activation: one ReLU that rounding tips over changes a gradient by percents.
    return kind(
        T5Config(
            **sizes,
            feed_forward_proj="gated-gelu",
            dropout_rate=0.0,
            decoder_start_token_id=0,
            use_cache=False,
        )
    )


def tokens(seed, count=4):
    return torch.randint(2, 32, (count, 6), generator=torch.Generator().manual_seed(seed))


def trainer(folder, level, model=None, callbacks=None, **options):
    # The checkpoint falls on an epoch's end: Trainer resumes midway through one with another order of data.
    copying = [{"input_ids": row, "labels": row} for row in tokens(0, 4 * STEPS // 2)]
    precision = {"fp16": True, "half_precision_backend": "apex", "optim": "adamw_apex_fused"}
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        **({**precision, "fp16_opt_level": level} if level else {"optim": "adamw_torch"}),
        max_steps=STEPS,
        save_steps=STEPS // 2,
        logging_steps=1,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    model = tiny_t5() if model is None else model
    return Trainer(model, arguments, train_dataset=copying, eval_dataset=copying, callbacks=callbacks)


def losses(finished):
    return [entry["loss"] for entry in finished.state.log_history if "loss" in entry]


class StartScale(TrainerCallback):
    """Trainer keeps no loss scale in its checkpoints. From this one no step overflows."""

    def on_train_begin(self, *args, **kwargs):
        amp.load_state_dict({"loss_scaler0": {"loss_scale": 256.0, "unskipped": 0}})


@each_level
@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}])
def test_training_follows_float32(tmp_path, level, options):
    reference = trainer(tmp_path, None, **options)
    reference.train()
    mixed, seen = trainer(tmp_path, level, callbacks=[StartScale], **options), set()
    mixed.model.lm_head.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    mixed.train()
    assert seen == {torch.float16}
    assert isinstance(getattr(mixed.optimizer, "optimizer", mixed.optimizer), FusedAdam)
    # With apex, Trainer sums the losses of accumulated batches where it otherwise averages them.
    means = [loss / mixed.args.gradient_accumulation_steps for loss in losses(mixed)]
    assert means == pytest.approx(losses(reference), rel=2e-2)


@each_level
def test_resuming_is_exact(tmp_path, level):
    whole = trainer(tmp_path / "whole", level, callbacks=[StartScale])
    whole.train()
    amp.reset()
    resumed = trainer(tmp_path / "resumed", level, tiny_t5(seed=1), [StartScale])
    resumed.train(resume_from_checkpoint=str(tmp_path / "whole" / f"checkpoint-{STEPS // 2}"))
    assert losses(resumed) == losses(whole)
    first, second = (
        load_file(tmp_path / run / f"checkpoint-{STEPS}/model.safetensors") for run in ("whole", "resumed")
    )
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert {tensor.dtype for tensor in first.values()} == {torch.float32}


@each_level
@pytest.mark.parametrize("dynamo", [False, True])
def test_train_resume_evaluate_and_export(tmp_path, level, dynamo):
    first = trainer(tmp_path, level)
    untrained = first.evaluate()["eval_loss"]
    first.train()
    resumed = trainer(tmp_path, level, tiny_t5(seed=1))
    resumed.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{STEPS // 2}"))
    assert resumed.evaluate()["eval_loss"] < 0.9 * untrained
    resumed.save_model(tmp_path / "final")

    example, other = ({"input_ids": tokens(s), "decoder_input_ids": tokens(s + 1)} for s in (1, 3))
    path = tmp_path / "t5.onnx"
    amp.export_onnx(resumed.model, (), path, kwargs=example, input_names=list(example), dynamo=dynamo)
    amp.reset()
    expected = T5ForConditionalGeneration.from_pretrained(tmp_path / "final")(**other).logits
    logits = onnxruntime.InferenceSession(path).run(None, {k: v.numpy() for k, v in other.items()})[0]
    assert (torch.tensor(logits) - expected).abs().max() < 1e-2 * expected.abs().max()
    assert onnx.TensorProto.FLOAT16 in {weight.data_type for weight in onnx.load(path).graph.initializer}


@pytest.fixture(scope="module")
def t5_without_apex():
    """A second copy of the module, imported while apex cannot be."""
    spec = importlib.util.spec_from_file_location(f"{modeling_t5.__name__}_plain", modeling_t5.__file__)
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, spec.name, module)
        with pytest.MonkeyPatch.context() as hidden:
            hidden.setitem(sys.modules, "apex.normalization", None)
            spec.loader.exec_module(module)
        yield module.T5ForConditionalGeneration


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)]
)
def test_t5_is_the_same_with_our_norm(tmp_path, t5_without_apex, dtype, tolerance):
    source = tiny_t5()
    for name, param in source.named_parameters():
        if "layer_norm" in name:
            torch.nn.init.uniform_(param, 0.5, 1.5)
    source.save_pretrained(tmp_path)
    results = []
    # from_pretrained keeps some layers of a float16 T5 in float32, so the norms see mixed dtypes.
    for kind in (T5ForConditionalGeneration, t5_without_apex):
        model = kind.from_pretrained(tmp_path, dtype=dtype)
        assert isinstance(model.encoder.final_layer_norm, FusedRMSNorm) == (kind is not t5_without_apex)
        output = model(input_ids=tokens(1), labels=tokens(2))
        output.loss.backward()
        results.append([output.logits, torch.cat([p.grad.float().flatten() for p in model.parameters()])])
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype is theirs.dtype
        assert (ours.float() - theirs.float()).norm() < tolerance * theirs.float().norm()
