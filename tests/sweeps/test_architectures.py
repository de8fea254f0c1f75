"""Every architecture, level and exporter. tests/L0/amp_export/test_onnx_ops.py has a few of them."""

import itertools

import pytest
import torch
from L0.amp_export import architectures
from L0.amp_export.graphs import OnnxFile

EXPORTS = list(itertools.product(architectures.ALL, [False, True]))
EXPORTS.remove((architectures.detector, True))  # the last test says why


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@pytest.mark.parametrize(("architecture", "dynamo"), EXPORTS)
def test_architecture(architecture, level, dynamo):
    architectures.assert_exports(architecture, level, dynamo)


def test_the_default_exporter_refuses_the_detector_without_amp_too():
    model, make_inputs = architectures.detector()
    with pytest.raises(torch.onnx.OnnxExporterError, match="data-dependent"):
        OnnxFile.of(model.eval(), *make_inputs(), dynamo=True)
