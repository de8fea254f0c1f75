"""`python tests/cuda_sim ARGUMENTS` is `python ARGUMENTS` with two simulated GPUs, child processes included.

autoload/ holds the entry point through which `import torch` starts a device back end.
"""

import os
import sys
from pathlib import Path

here = Path(__file__).resolve().parent
path = [os.environ.get("PYTHONPATH"), str(here.parent), str(here / "autoload")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
