"""Builds, checks and times apex on this machine's GPU, and writes what happened to one Markdown file."""

import argparse
import contextlib
import datetime
import importlib.util
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import gpu
import torch

ROOT = Path(__file__).resolve().parents[1]
SECONDS_PER_COMMAND = 570
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(filter(None, [f"{ROOT}", f"{ROOT}/shims", os.environ.get("PYTHONPATH")])),
    "PYTHONUNBUFFERED": "1",
    "HF_HUB_OFFLINE": "1",
    "APEX_CUDA_EXT": "1",  # so a module that is not built is a failure, and not a skipped test
}
# Each group is a part, so that it ends in time even in one process.
TEST_GROUPS = {
    "amp": ["run_amp"],
    "export": ["amp_export", "amp_onnx"],
    "parallel": ["run_parallel"],
}
SIMULATED_NOTICE = (
    "**Simulated: nothing here ran on a GPU, and nothing is timed.** "
    "docs/gpu-testing.md says what that can show."
)


def parts() -> dict[str, list[str]]:
    """The arguments of `python` for each part, in the order in which they run."""
    emulate = ["-c", "import torch, cuda_sim; cuda_sim.apex_kernels.library()"]
    pytest = [
        "-m",
        "pytest",
        "-q",
        "-rfEs",
        "--tb=short",
        "--disable-warnings",
        "--skip-missing",
        "-m",
        "cuda",
    ]
    if importlib.util.find_spec("xdist"):
        pytest += ["-n", "auto", "--maxprocesses", "4"]
    groups = {name: [f"tests/L0/{folder}" for folder in folders] for name, folders in TEST_GROUPS.items()}
    ignored = [f"--ignore={folder}" for folders in groups.values() for folder in folders]
    groups["others"] = ["tests/cuda_sim", "tests/L0", *ignored]
    return {
        "build": emulate if gpu.SIMULATED else ["setup.py", "-q", "build_ext", "--inplace", "--force"],
        "self-check": ["-m", "apex"],
        **{f"digits-{level}": ["examples/digits.py", "--opt-level", level] for level in ("O1", "O2")},
        **{f"tests-{name}": [*pytest, *paths] for name, paths in groups.items()},
        **{
            path.stem: [f"benchmarks/{path.name}", "--help" if gpu.SIMULATED else "--device=cuda"]
            for path in sorted(ROOT.glob("benchmarks/*.py"))
            if "__main__" in path.read_text() and _takes_device(path)
        },
    }


def _takes_device(script: Path) -> bool:
    """Whether it has that option, or gets it from a module beside it."""
    source = script.read_text()
    imported = [
        script.with_name(f"{name}.py") for name in re.findall(r"^(?:from|import) (\w+)", source, re.M)
    ]
    return '"--device"' in source or any(map(_takes_device, filter(Path.exists, imported)))


def run(arguments: list[str], seconds: float | None) -> tuple[str, str]:
    """The verdict and the output."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        options = {"stdout": log, "stderr": log, "cwd": ROOT, "env": ENVIRONMENT, "start_new_session": True}
        process = subprocess.Popen([sys.executable, *arguments], **options)
        try:
            verdict = f"FAILED with status {process.returncode}" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = f"FAILED: stopped after {seconds} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too, which would hold on to the card
            process.wait()
        log.seek(0)
        output = log.read().strip()
    missing = re.search(r"^ModuleNotFoundError: No module named '(\w+)'\Z", output, re.M)
    if missing and missing[1] != "apex":
        return f"skipped: {missing[1]} is not installed", ""
    return verdict + _skips(output), output


def _skips(output: str) -> str:
    """What pytest has skipped, for the summary."""
    skips = [(int(count), reason) for count, reason in re.findall(r"^SKIPPED \[(\d+)\](.*)", output, re.M)]
    on_two = sum(count for count, reason in skips if "needs 2 CUDA" in reason)
    others = sum(count for count, _ in skips) - on_two
    notes = [f"{on_two} tests need two devices and did not run"] * bool(on_two)
    notes += [f"{others} skipped for the reasons that its section gives"] * bool(others)
    return "".join(f"; {note}" for note in notes)


def section(name: str, arguments: list[str], verdict: str, output: str) -> str:
    if gpu.SIMULATED:
        output = re.sub(r" in [\d.]+s( \([\d:]+\))?$", "", output)  # pytest's last line
    if "--help" in arguments and verdict == "passed":
        verdict, output = "starts, not run", ""
    commit = _ask("git", "describe", "--always", "--dirty")
    fence = "```" + max(re.findall("`+", output), default="", key=len)
    text = f"## {name}: {verdict}\n\n`python {shlex.join(arguments)}` at {commit}, {datetime.date.today()}\n"
    return text + (f"\n{fence}text\n{output}\n{fence}\n" if output else "")


def machine() -> list[str]:
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        *(f"{c.name}, sm_{c.major}{c.minor}, {c.total_memory / 2**30:.0f} GiB" for c in cards),
        f"driver: {_ask('nvidia-smi', '--query-gpu=driver_version', '--format=csv,noheader')}",
        f"torch {torch.__version__}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}",
        f"nvcc: {_ask('nvcc', '--version')}",
        f"Python {platform.python_version()}, {platform.platform()}, {os.cpu_count()} cores",
    ]


def _ask(*command: str) -> str:
    """The last line that a tool prints."""
    output = (
        shutil.which(command[0]) and subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    )
    return (output or "unknown").strip().splitlines()[-1]


def report(sections: list[str]) -> str:
    verdicts = [text.splitlines()[0].removeprefix("## ") for text in sections]
    lists = ["".join(f"- {line}\n" for line in lines) for lines in (machine(), verdicts)]
    notice = [f"{SIMULATED_NOTICE}\n"] if gpu.SIMULATED else []
    return "\n".join(["# apex on a GPU\n", *notice, lists[0], "## Summary\n", lists[1], *sections])


def main(all_parts: dict[str, list[str]], argv: list[str]) -> int | str:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"default: all of {', '.join(all_parts)}; `tests` is each test part"
    )
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    options = parser.parse_args(argv)
    families = {name: {name, name.partition("-")[0]} for name in all_parts}
    if unknown := set(options.parts).difference(*families.values()):
        parser.error(f"no part is called {', '.join(sorted(unknown))}; choose from {', '.join(all_parts)}")
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} sees no GPU, so there is nothing to report. Try `make test-sim`."

    # Parts that run alone add up to one report.
    kept = options.output.with_suffix(".parts")
    kept.mkdir(parents=True, exist_ok=True)
    files = {name: kept / f"{name}.md" for name in all_parts}
    chosen = [name for name in all_parts if families[name] & set(options.parts) or not options.parts]
    for name in chosen:
        files[name].unlink(missing_ok=True)
    failed = []
    for name in chosen:
        print(f"Running {name}...", flush=True)
        verdict, output = run(all_parts[name], None if gpu.SIMULATED else SECONDS_PER_COMMAND)
        failed += [name] * verdict.startswith("FAILED")
        print(text := section(name, all_parts[name], verdict, output), flush=True)
        files[name].write_text(text)
        options.output.write_text(report([file.read_text() for file in files.values() if file.exists()]))
    print(f"Wrote {options.output}.")
    return f"Failed: {', '.join(failed)}." if failed else 0


if __name__ == "__main__":
    sys.exit(main(parts(), sys.argv[1:]))
