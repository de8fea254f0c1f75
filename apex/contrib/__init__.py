"""Libraries probe for what is absent here, and fall back to torch: see docs/compatibility.md."""

import importlib.util
import types

from apex import _needs_torch  # noqa: F401


def __getattr__(name: str) -> types.ModuleType:
    """OpenNMT-py reaches `apex.contrib.optimizers` after a bare `import apex`."""
    if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
