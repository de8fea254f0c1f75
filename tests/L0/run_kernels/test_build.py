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


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(("version", "required"), [("2.10.0", 0), ("2.14.1", 1)])
def test_a_compiler_without_cxx20_serves_only_an_older_torch(setup, tmp_path, version, required):
    old = script(tmp_path / "old", 'case "$*" in *c++20*) echo "unrecognized option"; exit 1;; esac')
    check = "import build_toolchain; build_toolchain.find_compiler()"
    source = f'__version__ = "{version}"\nclass version: cuda = None'
    (tmp_path / "torch.py").write_text(source)
    assert run_python("-c", check, cwd=ROOT, CXX=old, PYTHONPATH=str(tmp_path)).returncode == required
    if required:
        status, output = setup(torch_source=source, CXX=old)
        assert status == 0
        assert "skipping the CPU kernels" in output and "knows C++20" in output


@pytest.mark.parametrize(
    ("cards", "setting", "verdict"),
    [
        ([(6, 1), (8, 6)], "", "for 8.6+PTX (the visible GPUs), skipping 6.1,"),
        ([(8, 9), (13, 0)], "native", "for 8.6;9.0+PTX (the visible GPUs)\n"),
        ([(6, 1)], "", "Unavailable: nvcc has no target for 6.1 (the visible GPUs)"),
        (
            [],
            "Pascal 7.0;8.0 9.0a+PTX",
            "for 8.0;9.0a+PTX (from TORCH_CUDA_ARCH_LIST), skipping Pascal, 7.0,",
        ),
        ([], "", "for 8.0;9.0+PTX (no GPU is visible"),
    ],
)
def test_architectures_that_nvcc_lacks_are_skipped(tmp_path, cards, setting, verdict):
    tool = script(tmp_path / "bin/nvcc", "echo release 13.0 sm_75 sm_80 sm_86 sm_90 sm_120")
    (tmp_path / "torch.py").write_text(f"""
__version__ = "2.14.1"
class version: cuda = "13.0"
class cuda:
    is_available = device_count = {cards}.__len__
    get_device_capability = {cards}.__getitem__
    get_arch_list = ["sm_70", "sm_80", "sm_90", "compute_90"].copy
""")
    environment = {"CUDA_HOME": str(tmp_path), "PYTHONPATH": str(tmp_path), "TORCH_CUDA_ARCH_LIST": setting}
    check = "import build_toolchain; print(build_toolchain.find_nvcc())"
    done = run_python("-c", check, cwd=ROOT, CXX=tool, **environment)
    assert verdict in done.stdout + done.stderr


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
