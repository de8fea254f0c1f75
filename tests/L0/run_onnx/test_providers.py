"""Finding a provider and running on it, as far as that needs no GPU."""

import contextlib

import onnx
from L0.run_onnx.models import (
    SOURCE,
    assert_right,
    mlp,
    shrink,
)

from apex.onnx.runtimes import providers


def test_a_quantised_file_that_the_providers_fusions_change_is_compared_there(monkeypatch):
    onnx.save(mlp(), SOURCE)
    open_file = providers.Provider.open_file

    @contextlib.contextmanager
    def fusing(*arguments):
        with open_file(*arguments) as run:
            yield lambda feeds: {name: 1.05 * output for name, output in run(feeds).items()}

    monkeypatch.setattr(providers.Provider, "open_file", fusing)
    assert shrink().verified
    assert_right()
