import importlib.metadata
import os

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_sessionstart():
    """Runs only when this folder is asked for by name, where finding nothing to run would hide a fault."""
    if not _has_pinned_clients():
        raise pytest.UsageError("tests/clients needs `pip install -r tests/clients/requirements.txt`.")


def _has_pinned_clients():
    try:
        return importlib.metadata.version("transformers") == "4.57.1"
    except importlib.metadata.PackageNotFoundError:
        return False


# A run over all of tests/ in the main environment passes this folder by.
collect_ignore_glob = [] if _has_pinned_clients() else ["test_*.py"]
