"""On a GPU: train, export by each route, and run the file on digits that it has not seen."""

import runpy
from pathlib import Path

import onnx
import pytest
import torch
from L0.amp_export.graphs import OnnxFile, assert_matches
from torch import nn

from apex import amp

DEMO = Path(__file__).parents[3] / "examples" / "digits.py"
BATCH = ({0: torch.export.Dim("batch")},)
each_level = pytest.mark.parametrize("level", ["O1", "O2"])


def exported_by_each_route(model, images, path):
    example = images[:2]
    with amp.export_mode(strict=True):
        dynamo = OnnxFile.of(model, example, dynamo=True, dynamic_shapes=BATCH)
        traced = OnnxFile.of(model, example, dynamo=False, input_names=["x"], dynamic_axes={"x": [0]})
    amp.export_onnx(model, (example,), path, samples=[(images[2:66],)], dynamic_shapes=BATCH)
    return dynamo, traced, OnnxFile(onnx.load(path))


@pytest.mark.cuda
@each_level
def test_digits(level, tmp_path):
    demo = runpy.run_path(str(DEMO))
    (seen, answers), (unseen, labels) = demo["digits"]("cuda")
    model = demo["train"](level, seen, answers)
    expected = model(unseen)
    assert expected.is_cuda and demo["accuracy"](expected, labels) > 97
    for file in exported_by_each_route(model, seen, tmp_path / "digits.onnx"):
        assert file.half_dtypes == {torch.float16}
        assert_matches(file(unseen), expected, torch.float16)
    assert torch.equal(model(unseen), expected)


@pytest.mark.cuda(devices=2)
@each_level
def test_tensorboard_draws_a_data_parallel_model_in_mid_training(level, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    def train(draw_at):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 2)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        model, optimizer = amp.initialize(model, optimizer, opt_level=level, max_loss_scale=64, verbosity=0)
        parallel, losses = nn.DataParallel(model, [0, 1]), []
        model[0].register_forward_hook(lambda _, __, output: ran_as.add((output.device.index, output.dtype)))
        for step, images in enumerate(torch.randn(1, 8, 1, 8, 8).cuda().expand(4, -1, -1, -1, -1)):
            if step == draw_at:
                with SummaryWriter(tmp_path) as writer, amp.export_mode(strict=True):
                    writer.add_graph(parallel, images)
            ran_as.clear()
            optimizer.zero_grad()
            losses.append(parallel(images).float().square().mean())
            with amp.scale_loss(losses[-1], optimizer) as scaled_loss:
                scaled_loss.backward()
            optimizer.step()
            assert ran_as == {(0, torch.float16), (1, torch.float16)}
        assert losses[-1] < losses[0]
        return losses, model.state_dict()

    ran_as = set()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        torch.testing.assert_close(train(draw_at=2), train(draw_at=None), atol=0, rtol=0)
    ops = [node.op for node in EventAccumulator(str(tmp_path)).Reload().Graph().node]
    assert (ops.count("aten::_convolution"), ops.count("aten::linear")) == (1, 1)
