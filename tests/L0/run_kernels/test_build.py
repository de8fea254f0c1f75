"""What setup.py chooses, and why. Nothing is compiled here."""

import shutil
from pathlib import Path

import pytest
import torch
from L0.run_kernels.backends import run_python

ROOT = Path(__file__).parents[3]
NO_COMPILER = {"CXX": "no-such-compiler"}


@pytest.fixture
def setup(tmp_path):
    """Runs setup.py with a stand-in for torch, which may fail to import as in an isolated build."""

    def run(*flags, torch_source='__version__ = "2.10.0"\nclass version: cuda = "1.0"', **environment):
        (tmp_path / "torch.py").write_text(torch_source)
        environment = {"APEX_CPP_EXT": "", "APEX_CUDA_EXT": "", "PYTHONPATH": str(tmp_path), **environment}
        done = run_python("setup.py", "--name", *flags, cwd=ROOT, **environment)
        return done.returncode, done.stdout + done.stderr

    return run


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (NO_COMPILER, "`no-such-compiler` cannot be run"),
        ({"torch_source": "raise ImportError"}, "--no-build-isolation"),
        ({"torch_source": '__version__ = "2.9.1"'}, "too old"),
    ],
)
def test_missing_tools_are_skipped_with_the_reason(setup, options, reason):
    status, output = setup("--fast_layer_norm", **options)
    assert status == 0
    assert output.count(reason) == 2
    assert "ignoring --fast_layer_norm" in output


@pytest.mark.parametrize(
    ("flags", "environment"),
    [([], {"APEX_CPP_EXT": "1"}), ([], {"APEX_CUDA_EXT": "1"}), (["--cpp_ext"], {}), (["--cuda_ext"], {})],
)
def test_required_kernels_make_missing_tools_an_error(setup, flags, environment):
    status, output = setup(*flags, **environment, **NO_COMPILER)
    assert status != 0
    assert "requires the" in output


def test_zero_skips_and_nonsense_is_refused(setup):
    status, output = setup(APEX_CPP_EXT="0", APEX_CUDA_EXT="0")
    assert (status, output.count("_EXT=0")) == (0, 2)
    status, output = setup(APEX_CPP_EXT="maybe")
    assert status != 0
    assert "must be 0" in output


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_of_another_major_version_is_not_used(setup):
    status, output = setup(APEX_CPP_EXT="0")
    assert status == 0
    assert "but torch for 1.0" in output


@pytest.mark.skipif(not shutil.which("nvcc") or not torch.version.cuda, reason="needs nvcc and a CUDA torch")
def test_cuda_is_chosen_with_or_without_a_gpu():
    settings = {
        "APEX_CPP_EXT": "",
        "APEX_CUDA_EXT": "",
        "TORCH_CUDA_ARCH_LIST": "",
        "CUDA_VISIBLE_DEVICES": "",
    }
    output = run_python("setup.py", "--name", cwd=ROOT, **settings).stdout
    assert "building the CPU kernels" in output
    assert "building the CUDA kernels" in output or "but torch for" in output
