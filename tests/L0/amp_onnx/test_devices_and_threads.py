"""An export on a GPU, under torch's precision flags, and beside other threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from L0.amp_onnx.checks import Net, assert_matches, error, mlp, quick_export, run_onnxruntime
from torch import nn

from apex import amp
from apex.amp.export.onnx import export_onnx


@pytest.mark.parametrize("form", ["eager", "scripted"])
def test_a_made_up_index_never_ends_the_cuda_context(path, device, form):
    class Calendar(nn.Module):
        def __init__(self):
            super().__init__()
            self.hours, self.weekdays = nn.Embedding(24, 6), nn.Embedding(7, 6)

        def forward(self, times):  # month, weekday, hour, minute
            return self.weekdays(times[:, 1]) * self.hours(times[:, 2])

    model = Calendar().to(device)
    times = torch.tensor([[3, 6, 14, 45], [11, 0, 9, 30]], device=device)
    assert quick_export(torch.jit.script(model) if form == "scripted" else model, times, path).verified
    assert_matches(path, model, torch.tensor([[1, 2, 23, 5], [1, 5, 0, 0]], device=device))


def precision_flags():
    backends = torch.backends
    owners = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    return {owner: owner.fp32_precision for owner in owners}


LOWER_PRECISION = {
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "fp32_precision": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
}


@pytest.mark.parametrize("api", LOWER_PRECISION)
def test_the_reference_is_true_fp32_and_the_flags_never_change(path, device, api):
    model = nn.Sequential(nn.Conv1d(64, 64, 1), nn.Linear(64, 64)).to(device)
    seen, before = [], precision_flags()
    model.register_forward_hook(lambda *_: seen.append(precision_flags()))
    try:
        LOWER_PRECISION[api]()
        chosen = precision_flags()
        x = torch.randn(2, 64, 64, device=device)
        assert quick_export(model, x, path, precision="fp32", tolerance=1e-5).verified
        assert all(flags == chosen for flags in (*seen, precision_flags()))
    finally:
        torch.set_float32_matmul_precision("highest")
        for owner, value in before.items():
            owner.fp32_precision = value
    assert_matches(path, model.cpu(), torch.randn(2, 64, 64), tolerance=1e-5)


@pytest.mark.cuda(devices=2)
def test_a_data_parallel_moves_the_example_as_it_would_a_batch(path, dynamo):
    model = mlp().cuda()
    assert export_onnx(nn.DataParallel(model), torch.randn(4, 64), path, dynamo=dynamo).verified
    assert_matches(path, model, torch.randn(4, 64).cuda())


@pytest.mark.parametrize("as_child", [False, True])
def test_the_module_of_an_exported_program(path, dynamo, as_child):
    model = mlp().eval()
    module = torch.export.export(model, (torch.randn(2, 64),)).module()
    given = nn.Sequential(module) if as_child else module
    assert export_onnx(given, torch.randn(2, 64), path, dynamo=dynamo).verified
    assert_matches(path, model, torch.randn(2, 64))


def test_t5_with_its_default_attention(path):
    config = transformers.T5Config(d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, vocab_size=99)
    model = transformers.T5EncoderModel(config).eval()
    example, unseen = torch.randint(99, (2, 2, 7))
    assert export_onnx(model, example, path).verified
    assert error(run_onnxruntime(path, unseen)[0], model(unseen).last_hidden_state) < 1e-2


def test_a_compiled_function_is_run_as_written(path):
    def never(graph, inputs):
        pytest.fail("it was compiled")

    double = torch.compile(lambda x: x * 2, backend=never)
    model = Net(lambda m, x: double(m.body(x)), body=mlp())
    assert export_onnx(model, torch.randn(2, 64), path).verified
    assert_matches(path, lambda x: model.body(x) * 2, torch.randn(2, 64))


def test_another_thread_trains_as_it_would_alone(path):
    def training():
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        while True:
            assert torch.backends.mha.get_fastpath_enabled() and torch.is_grad_enabled()
            optimizer.zero_grad()
            loss = model(torch.randn(4, 8)).square().mean()
            loss.backward()
            optimizer.step()
            yield loss.item()

    def forward(m, x):
        losses.append(other_thread.submit(next, steps).result())
        return m.body(x)

    model, x, steps = Net(forward, body=mlp()), torch.randn(2, 64), training()
    with ThreadPoolExecutor(1) as other_thread:
        losses = [other_thread.submit(next, steps).result()]
        quick_export(model, x, path)
        losses.append(other_thread.submit(next, steps).result())
    assert len(losses) > 4 and losses == [loss for _, loss in zip(losses, training(), strict=False)]


def test_threads_export_at_once(tmp_path):
    shared, start = amp.initialize(mlp(), opt_level="O3", verbosity=0), threading.Barrier(3)
    models = [shared, shared, mlp()]

    def export(index):
        start.wait()
        return export_onnx(models[index], torch.randn(2, 64), tmp_path / f"{index}.onnx", dynamo=index == 0)

    with ThreadPoolExecutor(3) as threads:
        reports = list(threads.map(export, range(3)))
    assert shared.training and shared[0].weight.dtype == torch.float16
    for report, model in zip(reports, models, strict=True):
        assert_matches(report.path, model, torch.randn(2, 64))
