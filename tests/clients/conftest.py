import os
import sys
from pathlib import Path

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
OLD_CLIENTS = Path(sys.prefix, "clients")  # see old_clients.txt
sys.path.append(str(OLD_CLIENTS))


def pytest_sessionstart():
    """Runs only when this folder is asked for by name, where finding nothing to run would hide a fault."""
    if not OLD_CLIENTS.exists():
        raise pytest.UsageError("tests/clients needs the environment that `make test-cpu-torch` sets up.")


# A run over all of tests/ in the main environment passes this folder by.
collect_ignore_glob = [] if OLD_CLIENTS.exists() else ["test_*.py"]
