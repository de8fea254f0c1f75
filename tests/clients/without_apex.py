"""What a client does without apex. It looks for apex as it is imported, hence a new process."""

import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

MODULES = ["apex", *(shim.stem for shim in Path(__file__).parents[2].glob("shims/*.py"))]


def without_apex(function):
    """The result of a test module's function, which takes no argument."""
    module = f"clients.{Path(function.__code__.co_filename).stem}"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __name__, module, function.__name__]
        subprocess.run(command, cwd=folder, env=environment, check=True)
        return torch.load(Path(folder, "result.pt"))


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(MODULES))
    torch.save(getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(), "result.pt")
