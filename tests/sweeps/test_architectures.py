"""Every architecture, level and exporter. tests/L0/amp_export/test_onnx_ops.py has a few of them."""

import pytest
from L0.amp_export import architectures


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@pytest.mark.parametrize("architecture", architectures.ALL)
def test_architecture(architecture, level, dynamo):
    architectures.assert_exports(architecture, level, dynamo)
