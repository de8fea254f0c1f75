"""What `make gpu-report` does when things go wrong. `make test-sim` runs its real parts."""

import gpu
import gpu_report
import pytest
import torch

PARTS = {
    "crash": ["-c", "print('``` <b>'); raise SystemExit(3)"],
    "figure": ["-c", "print('1.5 times')"],
}


def test_without_a_gpu_it_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "sees no GPU" in gpu_report.main(PARTS, ["--output", str(tmp_path / "report.md")])
    assert not any(tmp_path.iterdir())


@pytest.mark.cuda
@pytest.mark.parametrize("runs", [[[]], [["figure"], ["crash"]]], ids=["together", "alone"])
def test_a_failure_is_reported_beside_the_other_parts(runs, tmp_path):
    for chosen in runs:
        status = gpu_report.main(PARTS, [*chosen, "--output", str(tmp_path / "report.md")])
    report = (tmp_path / "report.md").read_text()
    assert status == "Failed: crash."
    assert "- crash: FAILED with status 3\n- figure: passed\n" in report
    assert "``````text\n``` <b>\n``````" in report and "\n1.5 times\n" in report
    assert torch.cuda.get_device_name() in report and torch.__version__ in report
    assert ("Simulated" in report) == gpu.SIMULATED


def test_a_part_that_hangs_is_stopped_with_its_workers():
    program = "import os, time; print('so far'); os.fork(); time.sleep(600)"
    assert gpu_report.run(["-c", program], seconds=2) == ("FAILED: stopped after 2 s", "so far")


def test_a_missing_package_skips_a_part_and_a_missing_apex_fails_it():
    assert gpu_report.run(["-c", "import absent"], 60)[0] == "skipped: absent is not installed"
    assert gpu_report.run(["-c", "import apex.absent"], 60)[0].startswith("FAILED")


def test_the_summary_counts_the_tests_that_did_not_run(tmp_path):
    (tmp_path / "test_at_import.py").write_text("import absent")
    (tmp_path / "test_in_a_call.py").write_text(
        "import pytest\n"
        "def test_runs(): pass\n"
        "def test_lacks(): import absent.part\n"
        "def test_two(): pytest.skip('needs 2 CUDA device(s)')\n"
    )
    options = ["-q", "-rs", "-p", "conftest", "-c", str(gpu_report.ROOT / "pyproject.toml"), "--skip-missing"]
    verdict, output = gpu_report.run(["-m", "pytest", *options, str(tmp_path)], 300)
    assert verdict.startswith("passed; 1 tests need two devices and did not run; 2 skipped"), output
    assert output.count("needs the package absent") == 2


def test_benchmarks_that_take_a_device_are_parts():
    assert {"amp_speed", "fused_norms"} <= set(gpu_report.parts())
    assert "timing" not in gpu_report.parts()
